"""Whatever an engine sends, and wherever the reads end, gives an answer or a clear error."""

import asyncio
import itertools
import json
from pathlib import Path
from unittest.mock import AsyncMock, Mock, patch

from hypothesis import example, given, settings
from hypothesis import strategies as st

from outrider_agent.engines.adapter import EngineError
from outrider_agent.engines.llama_cpp import client as client_module
from outrider_agent.engines.llama_cpp.answer import Answer
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_agent.engines.llama_cpp.events import EventSplitter
from outrider_agent.engines.workers.tool_text import CALL, CALL_END, ChatParser, merge
from outrider_protos.v1 import relay_pb2 as pb
from tests.support.cluster import events_in

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
PREFIX = b'data: {"choices":['

cuts = st.lists(st.integers(0, 600), max_size=8)
anything = st.sampled_from([None, True, -1, 2**40, 10**30, 1.5, "", "x", [], [1], {}, {"a": 1}])
counts = st.sampled_from([-1, 0, 1, 7, 2**31, 2**32, 2**63 - 1])


def fields(**usual):
    """An object with some of these fields. Now and then one is of another type."""
    sound = st.fixed_dictionaries({}, optional=usual)
    odd = st.tuples(sound, st.sampled_from(list(usual)), anything)
    return st.one_of(sound, sound, odd.map(lambda each: each[0] | {each[1]: each[2]}))


texts = st.text('a "%\\\n\r\0é猫🦊\u2028', max_size=5)
calls = st.lists(fields(index=counts, id=texts, function=fields(name=texts, arguments=texts)))
choices = fields(
    delta=fields(content=texts, reasoning_content=texts, tool_calls=calls),
    text=texts,
    logprobs=fields(content=st.lists(fields(token=texts, logprob=st.floats()), max_size=2)),
    finish_reason=st.sampled_from(["stop", "length"]),
)
events = fields(
    choices=st.lists(choices, max_size=2),
    timings=fields(cache_n=counts, prompt_n=counts, predicted_n=counts, predicted_ms=counts),
).map(lambda event: b"data: %b\n\n" % json.dumps(event).encode())
faults = fields(code=st.sampled_from([400, 500, "x"]), message=texts).map(
    lambda fault: b"data: %b\n\n" % json.dumps({"error": fault}).encode()
)
scraps = st.sampled_from([b"\n", b"\r\n", b"\r", b"data:", b"error:", b":", b"[DONE]", b"\xff"])
streams = st.lists(st.one_of(events, events, events, faults, scraps, st.binary()), max_size=5)
FINISH = b'\n\ndata: {"choices":[{"finish_reason":"stop"}]}\n\n'


def split(data, positions):
    edges = [0, *sorted(positions), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges) if data[start:end]]


async def outcome(pieces, begin):
    """The real client and `Answer`, with these reads in place of a socket's."""
    reply = Mock(request=AsyncMock(return_value=200), read=AsyncMock(side_effect=[*pieces, b""]))
    with patch.multiple(client_module, Connections=Mock(), Connection=lambda _: reply):
        return await _outcome(EngineClient(Path("nowhere")), begin)


async def _outcome(client, begin):
    answer, chunks = Answer(begin), []
    try:
        async for burst in client.bursts(begin.endpoint, b"{}"):
            chunks += answer.add(burst).chunks
        chunks += answer.last_step().chunks
        end = answer.end()
    except EngineError as error:
        return error.status, error.code
    assert all("choices" in each for each in events_in(b"".join(each.data for each in chunks)))
    return "".join(each.text for each in chunks), "".join(each.reasoning for each in chunks), end


@quick
@given(streams, cuts, st.sampled_from([pb.ENDPOINT_CHAT, pb.ENDPOINT_COMPLETION]), st.booleans())
@example([b'data: {"timings":{"predicted_n":4294967296}}'], [], pb.ENDPOINT_CHAT, False)
@example([b'data: {"choices":[{"logprobs":{"content":[1]}}]}'], [], pb.ENDPOINT_COMPLETION, False)
@example([b'data: {"prompt_progress":{"a":' + b"[" * 100_000], [], pb.ENDPOINT_CHAT, False)
def test_any_bytes_in_any_split_give_one_answer_or_one_error(parts, positions, endpoint, merged):
    data = b"".join(parts) + FINISH
    begin = pb.Begin(endpoint=endpoint, event_prefix=PREFIX, merged=merged)

    async def both():
        return await outcome([data], begin), await outcome(split(data, positions), begin)

    whole, in_pieces = asyncio.run(both())
    assert whole == in_pieces


@quick
@given(st.lists(texts, max_size=5), st.sampled_from(["\n", "\r\n"]), cuts)
def test_well_formed_events_come_out_whole_wherever_the_reads_end(words, newline, positions):
    sent = [json.dumps(each, ensure_ascii=False) for each in words]
    data = "".join(f": ping{newline}data: {each}{newline}{newline}" for each in sent).encode()
    splitter = EventSplitter()
    found = [event for piece in split(data, positions) for event in splitter.feed(piece)]
    assert [json.loads(each) for each in found] == words


@quick
@given(st.lists(st.sampled_from([b"data: ", b"\n\ndata: ", b"\n", b"\r", b" ", b"x"]), max_size=8))
def test_whole_events_in_one_read_are_cut_as_they_are_byte_by_byte(parts):
    data, slowly = b"data: %b\n\n" % b"".join(parts), EventSplitter()
    expected = [event for byte in data for event in slowly.feed(bytes([byte]))]
    assert EventSplitter().feed(data) == expected


bits = [CALL, CALL_END, "<tool", "\n", "Hi", "{", '{"name": "t"}', '{"name": []}', "[]"]


@quick
@given(st.lists(st.sampled_from(bits), max_size=8), st.lists(st.integers(0, 60), max_size=8))
@example([CALL, '{"name": "t", "arguments": {"a": "\\ud83d"}}', CALL_END], [])
def test_calls_written_as_text_are_read_the_same_in_any_split(parts, positions):
    def read(pieces):
        parser, said = ChatParser(["t"], may_think=False, thinking=False), {}
        for piece in pieces:
            merge(said, parser.feed(piece))
        merge(said, parser.feed("", final=True))
        calls = [call["function"]["arguments"].encode() for call in said.get("tool_calls", ())]
        return said.get("content"), calls

    text = "".join(parts)
    assert read(split(text, positions)) == read([text])
