"""The requests by which llama.cpp's server is probed."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from outrider_agent.engines.adapter import (
    PROBE_ENOUGH_SECONDS,
    PROBE_ENOUGH_TOKENS,
    EngineError,
    ProbeRun,
)
from outrider_agent.engines.llama_cpp.client import EngineClient, UnparsedError
from outrider_agent.engines.llama_cpp.events import Timings
from outrider_agent.engines.llama_cpp.speculation import PLAIN_TOKENS
from outrider_protos.v1 import relay_pb2 as pb

T = TypeVar("T")

_REQUEST = {
    "ignore_eos": True,
    "stream": True,
    "timings_per_token": True,
    "temperature": 0,
    # The model's file or the operator may set these, and a penalty would stop the recital.
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "mirostat": 0,
    "samplers": ["top_k", "temperature"],
}
# Some builds fail a request whose answer is not valid UTF-8. This grammar avoids that.
_ASCII_ONLY = "root ::= [ -~]*"
_PLAIN_STEPS = 7


async def generate(
    client: EngineClient, text: str, tokens: int, on_token: Callable[[], None]
) -> ProbeRun:
    request = _REQUEST | {"prompt": text, "max_tokens": tokens}
    pieces: list[str] = []
    try:
        timings = await _time(client, request, pieces, on_token)
    except UnparsedError:
        # It is judged by what it said until then, and timed on an answer that the engine accepts.
        timings = await _time(client, request | {"grammar": _ASCII_ONLY}, [], on_token)
    # The first token comes with the prompt, and takes none of the time.
    speed = _rate(timings.predicted_n - 1, timings.predicted_ms)
    prompt_speed = _rate(timings.prompt_n, timings.prompt_ms)
    return ProbeRun(speed, prompt_speed, timings.prompt_tokens, pieces)


async def generate_with_draft(
    client: EngineClient, draft_tokens: int, text: str, tokens: int, on_token: Callable[[], None]
) -> ProbeRun:
    """Probes an engine that speculates, and times only steps in which it guesses nothing.

    A recital is all guessed, so its speed is not the device's. Speculation cannot be switched off
    for a request, but the last token of an answer is never guessed.
    """
    run = await generate(client, text, tokens, on_token)
    if run.tokens_per_second is None:
        return run
    request = _REQUEST | {"prompt": " the", "max_tokens": PLAIN_TOKENS, "grammar": _ASCII_ONLY}
    steps: list[float] = []
    while len(steps) < _PLAIN_STEPS and sum(steps) <= 1000 * PROBE_ENOUGH_SECONDS:
        steps.append((await _time(client, request, [], on_token)).predicted_ms)
    speed = _rate(PLAIN_TOKENS - 1, statistics.median(steps))
    return dataclasses.replace(run, tokens_per_second=speed, draft_tokens=draft_tokens)


async def _time(
    client: EngineClient, request: object, pieces: list[str], on_token: Callable[[], None]
) -> Timings:
    """Adds the answer to `pieces` as it comes."""
    timings = Timings()
    events = client.stream(pb.ENDPOINT_COMPLETION, msgspec.json.encode(request))
    async with contextlib.aclosing(events):
        async for event in events:
            on_token()
            timings = event.timings or timings
            pieces += [choice.text for choice in event.choices if choice.text]
            if (
                timings.predicted_n >= PROBE_ENOUGH_TOKENS
                and timings.predicted_ms > 1000 * PROBE_ENOUGH_SECONDS
            ):
                break
    if timings.predicted_n <= 0:
        raise EngineError(502, "engine_error", "The engine generated nothing.")
    return timings


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Vector(msgspec.Struct):
    # NaN arrives as null.
    embedding: list[float | None]


class _Embedded(msgspec.Struct):
    data: tuple[_Vector]
    usage: _Usage


async def embed(client: EngineClient, text: str) -> ProbeRun:
    reply, milliseconds = await _timed(client, pb.ENDPOINT_EMBEDDING, {"input": text}, _Embedded)
    vector, speed = reply.data[0].embedding, _rate(reply.usage.prompt_tokens, milliseconds)
    return ProbeRun(None, speed, has_valid_numbers=any(vector) and None not in vector)


class _Score(msgspec.Struct):
    relevance_score: float | None


class _Ranked(msgspec.Struct):
    results: tuple[_Score, _Score]
    usage: _Usage


async def rank(client: EngineClient, text: str) -> ProbeRun:
    request = {"query": "river", "documents": [text, "Tea."]}
    reply, milliseconds = await _timed(client, pb.ENDPOINT_RERANK, request, _Ranked)
    scores = {each.relevance_score for each in reply.results} - {None}
    speed = _rate(reply.usage.prompt_tokens, milliseconds)
    return ProbeRun(None, speed, has_valid_numbers=len(scores) == 2)


async def _timed(
    client: EngineClient, endpoint: pb.Endpoint.ValueType, request: object, kind: type[T]
) -> tuple[T, float]:
    """The reply, and the milliseconds that it took."""
    began = time.monotonic()
    reply = await client.whole(endpoint, msgspec.json.encode(request))
    milliseconds = 1000 * (time.monotonic() - began)
    return msgspec.json.decode(reply, type=kind), milliseconds


def _rate(tokens: int, milliseconds: float) -> float | None:
    return 1000 * tokens / milliseconds if tokens > 0 and milliseconds > 0 else None
