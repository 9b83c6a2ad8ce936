"""The agent's HTTP client, against servers that answer byte for byte as a test says."""

import asyncio
import contextlib
import socket
import tempfile
from pathlib import Path

import pytest

from outrider_agent.engines.adapter import EngineError
from outrider_agent.engines.llama_cpp import connection
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_protos.v1 import relay_pb2 as pb

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory) / "e.sock"


@contextlib.asynccontextmanager
async def client_of(address, engine):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            await engine(reader, writer)

    async with await asyncio.start_unix_server(serve, address):
        client = EngineClient(address)
        try:
            yield client
        finally:
            await client.close()


def saying(reply):
    async def engine(_reader, writer):
        writer.write(reply)
        await writer.drain()

    return engine


def token(number):
    return b'data: {"timings": {"predicted_n": %d}}\n\n' % number


async def code_of(call):
    with pytest.raises(EngineError) as caught:
        await call
    return caught.value.code


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"Content-Length: 5\r\n\r\nhello",
        CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        OK + b"\r\nhello",
    ],
)
async def test_a_reply_ends_at_its_length_at_its_last_chunk_or_else_at_the_hang_up(address, reply):
    async with client_of(address, saying(reply)) as client:
        assert await client.whole(pb.ENDPOINT_CHAT, b"{}") == b"hello"


@pytest.mark.parametrize(
    "reply",
    [b"", OK, OK + b"Content-Length: 6\r\n\r\nhello", CHUNKED + b"2\r\nhe\r\n", b"hello\r\n"],
)
async def test_a_reply_that_breaks_off_or_is_not_http_means_a_lost_engine(address, reply):
    async with client_of(address, saying(reply)) as client:
        assert await code_of(client.whole(pb.ENDPOINT_CHAT, b"{}")) == "engine_lost"


async def test_headers_without_an_end_are_not_read_for_ever(address):
    async def engine(reader, writer):
        writer.write(OK + b"Long: " + b"x" * 200_000)
        await reader.read()

    async with client_of(address, engine) as client:
        assert await code_of(client.whole(pb.ENDPOINT_CHAT, b"{}")) == "engine_lost"


async def test_an_engine_that_is_not_there_never_had_the_request(address):
    client = EngineClient(address)
    assert not await client.is_up()
    assert await code_of(client.whole(pb.ENDPOINT_CHAT, b"{}")) == "engine_unreachable"
    await client.close()


async def test_a_large_body_arrives_whole(address):
    body = bytes(range(256)) * 20_000

    async def engine(reader, writer):
        writer.write(OK + b"\r\n" + await reader.readexactly(len(body)))
        await writer.drain()

    async with client_of(address, engine) as client:
        assert await client.whole(pb.ENDPOINT_CHAT, body) == body


async def test_a_refusal_is_heard_though_the_engine_did_not_read_the_whole_body(address):
    fault = b'{"error": {"message": "too large"}}'
    refusal = b"HTTP/1.1 413 No\r\nContent-Length: %d\r\n\r\n%b" % (len(fault), fault)
    async with client_of(address, saying(refusal)) as client:
        with pytest.raises(EngineError, match="too large"):
            await client.whole(pb.ENDPOINT_CHAT, bytes(5_000_000))


@pytest.mark.skipif(not hasattr(socket, "SOCK_NONBLOCK"), reason="only Linux lets a caller wait")
async def test_requests_wait_for_room_in_an_engines_backlog(address):
    async def engine(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(OK + b"\r\nhello")
        writer.close()

    async with await asyncio.start_unix_server(engine, address, backlog=1):
        client = EngineClient(address)
        replies = await asyncio.gather(*(client.whole(pb.ENDPOINT_CHAT, b"{}") for _ in range(8)))
        await client.close()
    assert replies == [b"hello"] * 8


@pytest.mark.parametrize("body", [b"{}", bytes(5_000_000)], ids=["reading", "sending"])
@pytest.mark.parametrize("ending", ["closing", "silence"])
async def test_closing_or_long_silence_ends_a_request(address, monkeypatch, body, ending):
    has_request, is_over = asyncio.Event(), asyncio.Event()

    async def engine(_reader, _writer):
        has_request.set()
        await is_over.wait()

    if ending == "silence":
        monkeypatch.setattr(connection, "_SILENT_SECONDS", 0.01)
    async with client_of(address, engine) as client:
        call = asyncio.create_task(client.whole(pb.ENDPOINT_CHAT, body))
        if ending == "closing":
            await has_request.wait()
            await client.close()
        assert await code_of(call) == "engine_lost"
        is_over.set()


async def test_a_cancelled_request_hangs_up_on_the_engine(address):
    has_request, has_hung_up = asyncio.Event(), asyncio.Event()

    async def engine(reader, _writer):
        has_request.set()
        await reader.read()
        has_hung_up.set()

    async with client_of(address, engine) as client:
        call = asyncio.create_task(client.whole(pb.ENDPOINT_CHAT, b"{}"))
        await has_request.wait()
        call.cancel()
        await has_hung_up.wait()


async def test_many_streams_that_share_wakings_each_get_every_token_in_order(address):
    async def engine(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(OK + b"\r\n")
        for number in range(1, 31):
            writer.write(token(number))
            await asyncio.sleep(0.001)

    async def numbers(client):
        return [each.timings.predicted_n async for each in client.stream(pb.ENDPOINT_CHAT, b"{}")]

    async with client_of(address, engine) as client:
        for streams in (12, 1):
            heard = await asyncio.gather(*(numbers(client) for _ in range(streams)))
            assert heard == [list(range(1, 31))] * streams
