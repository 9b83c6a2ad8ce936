"""The agent's end of a relay, with the proxy's commands given by hand."""

import asyncio
import gc
import weakref
from types import SimpleNamespace as Stub

from outrider_agent.link.relay import Relay, _as_message
from outrider_protos.link import PIECE_BYTES
from outrider_protos.runtime import Interruptible
from outrider_protos.v1 import relay_pb2 as pb

MIB = 1024 * 1024


def relay_to(serve=None):
    server = Stub(grants_slot_to=lambda *_: True, serve=serve)
    return Relay(Stub(server=lambda replica: server))


def is_admitted(relay, number, size):
    relay._obey(pb.Command(call=number, begin=pb.Begin(body_size=size)))
    return number in relay._calls


async def test_all_proxies_share_one_budget_for_bodies_and_small_ones_still_pass():
    one, other = relay_to(), relay_to()
    admitted = [is_admitted(each, number, 60 * MIB) for number in (1, 2) for each in (one, other)]
    assert admitted == [True, True, False, False]
    assert await anext(one._outbox.batches()) == [pb.Frame(call=2, busy={})]
    assert is_admitted(one, 3, MIB)
    one._obey(pb.Command(call=1, cancel={}))
    assert is_admitted(other, 4, 60 * MIB)
    for relay, number in ((one, 3), (other, 1), (other, 4)):
        relay._obey(pb.Command(call=number, cancel={}))


async def test_a_large_reply_goes_in_pieces_and_a_token_overtakes_it():
    reply = bytes(range(256)) * (16 * MIB // 256)

    async def serve(begin, body, send):
        await send(pb.Chunk(data=reply if body == b"L" else b"token"))
        return pb.End()

    relay, frames = relay_to(serve), []
    for number, body in ((1, b"L"), (2, b"S")):
        assert is_admitted(relay, number, 1)
        relay._obey(pb.Command(call=number, body=body))
    async for batch in relay._outbox.batches():
        frames += _as_message(batch).frames
        if sum(each.HasField("end") for each in frames) == 2:
            break
        await asyncio.sleep(0)
    pieces = [each.chunk for each in frames if each.call == 1][:-1]
    assert b"".join(each.data for each in pieces) == reply
    assert [each.partial for each in pieces] == [True] * (len(reply) // PIECE_BYTES - 1) + [False]
    assert [each.call for each in frames].index(2) <= MIB // PIECE_BYTES


async def test_an_abandoned_call_is_freed_without_the_collector():
    held = []

    async def serve(begin, body, send):
        async with (call := Interruptible()):
            held.append(weakref.ref(call))
            await asyncio.Event().wait()

    relay = relay_to(serve)
    assert is_admitted(relay, 1, 1)
    relay._obey(pb.Command(call=1, body=b"x"))
    await asyncio.sleep(0)
    gc.disable()
    try:
        relay._obey(pb.Command(call=1, cancel={}))
        for _ in range(4):
            await asyncio.sleep(0)
        assert held[0]() is None
    finally:
        gc.enable()
