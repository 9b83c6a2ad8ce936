"""The wait for the first token of a long chat whose engine has gone since its last turn."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import uvloop

from bench.speed import client
from bench.speed.cold_start import OTHER, OllamaHost, OutriderHost, with_room_for_one
from bench.speed.report import Report, interleaved, shown, with_range
from bench.speed.rig import MODEL, Rig, Target
from tests.support.cluster import until
from tests.support.smol import smol_gguf

ROUNDS = 3
UNLOAD, SWAP, MOVE = "An unload", "A swap", "A planned move"
# Each turn adds about 20 tokens, so a chat has about 2,000 halfway through the rounds.
_WORDS = 1940
# A new chat, in the same situation: its wait is the load's alone.
_SHORT = "Short"
_numbers = itertools.count(1)


class Turn(NamedTuple):
    seconds: float
    tokens: int
    cached: int


# A case, a contestant's name, and its turn.
Timed = tuple[str, str, Turn]


class Chat:
    def __init__(self, text: str) -> None:
        self._messages = [
            {"role": "system", "content": "You are a helpful assistant."},
            {"role": "user", "content": f"{text}\n\nWhy is the sky blue?"},
        ]

    def turn(self, target: Target, model: str = MODEL) -> Turn:
        body = {"model": model, "messages": self._messages, "max_tokens": 4, "temperature": 0}

        async def ask() -> client.Streamed:
            async with client.session() as http:
                usage = {"stream_options": {"include_usage": True}}
                return await client.stream(http, target, body | usage)

        began = time.monotonic()
        answer = uvloop.run(ask())
        # An empty answer's first token is the one that ends it.
        seconds = min(answer.arrivals, default=time.monotonic()) - began
        self._messages += [
            {"role": "assistant", "content": "".join(answer.pieces)},
            {"role": "user", "content": "Tell me more."},
        ]
        assert answer.usage is not None
        cached = answer.usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        return Turn(seconds, answer.usage["prompt_tokens"], cached)


def _long_chat() -> Chat:
    return Chat(client.filler(random.Random(0), _WORDS))


def _short_chat() -> Chat:
    """Each differs from the earlier ones, or it would find their saved prompts."""
    return Chat(f"{next(_numbers)}.")


def first_token(report: Report) -> None:
    turns: dict[str, dict[str, list[Turn]]] = defaultdict(lambda: defaultdict(list))
    for case, name, turn in _all_returns():
        turns[case][name].append(turn)
    rows = []
    for case, by_name in turns.items():
        ours, theirs, short = (by_name[each] for each in ("Outrider", "Ollama", _SHORT))
        ratios = [a.seconds / b.seconds for a, b in zip(ours, theirs, strict=True)]
        tokens = (round(median(each.tokens for each in one)) for one in (theirs, ours))
        cached = round(median(each.cached for each in ours))
        seconds = (with_range([each.seconds for each in one]) for one in (theirs, ours, short))
        rows.append((case, *tokens, cached, *seconds, with_range(ratios)))
        spread = f"rounds from {shown(min(ratios))} to {shown(max(ratios))}"
        what = f"Return after {case.lower()}: first token ÷ Ollama's ({spread})"
        report.at_most(what, median(ratios), 0.15)
    report.table(
        f"The first token of a long chat's next turn, SmolLM2-135M Q8_0, {ROUNDS} rounds "
        "(real engines)",
        (
            *("After", "Ollama's prompt", "Outrider's prompt", "From cache"),
            *("Ollama, s", "Outrider, s", "Outrider, a new short chat, s", "Outrider ÷ Ollama"),
        ),
        rows,
    )


def _all_returns() -> Iterator[Timed]:
    with Rig() as rig:
        files = {MODEL: smol_gguf()}
        outrider, ollama = OutriderHost(rig, files), OllamaHost(rig, files)
        chats = {each: _long_chat() for each in (outrider, ollama)}
        for each, chat in chats.items():
            chat.turn(each.target)
        room_mib = outrider.probed(MODEL)["parts"][0]["ram_mib"] * 11 // 10
        yield from _unloads(outrider, ollama, chats)
        yield from _moves(outrider, ollama, chats)
    yield from _swaps(room_mib)


def _unloads(
    outrider: OutriderHost, ollama: OllamaHost, chats: dict[OutriderHost | OllamaHost, Chat]
) -> Iterator[Timed]:
    for each in chats:
        each.unload(MODEL)
    for each in interleaved([outrider, ollama, None], ROUNDS):
        if each is None:
            yield UNLOAD, _SHORT, _short_chat().turn(outrider.target)
        else:
            yield UNLOAD, each.target.name, chats[each].turn(each.target)
        (each or outrider).unload(MODEL)


def _moves(
    outrider: OutriderHost, ollama: OllamaHost, chats: dict[OutriderHost | OllamaHost, Chat]
) -> Iterator[Timed]:
    """Ollama has no moves. It stands for a second host, which has the model loaded already."""
    cluster = outrider.cluster
    cluster.admin("PATCH", "models", MODEL, body={"replicas": 1})
    cluster.ready(MODEL)
    cluster.start_agent("second")
    for each in interleaved([outrider, ollama], ROUNDS):
        if each is ollama:
            _short_chat().turn(ollama.target)
            yield MOVE, "Ollama", chats[ollama].turn(ollama.target)
            ollama.unload(MODEL)
        else:
            _move(outrider)
            yield MOVE, "Outrider", chats[outrider].turn(outrider.target)
            yield MOVE, _SHORT, _short_chat().turn(outrider.target)


def _move(outrider: OutriderHost) -> None:
    cluster = outrider.cluster
    old = cluster.ready(MODEL)[0]["host"]
    cluster.admin("POST", "hosts", old, "drain")
    until(lambda: all(each["host"] != old for each in cluster.replicas(MODEL)))
    cluster.admin("POST", "hosts", old, "undrain")
    outrider.probed(MODEL)


def _swaps(room_mib: int) -> Iterator[Timed]:
    """Each has room for one model, and the other has just answered when the chat returns."""
    with Rig() as rig:
        outrider, ollama = with_room_for_one(rig, room_mib)
        for model in (MODEL, OTHER):
            _short_chat().turn(outrider.target, model)
            outrider.probed(model)
        chats = {each: _long_chat() for each in (outrider, ollama)}
        for each, chat in chats.items():
            chat.turn(each.target)
        for each in interleaved([outrider, ollama, None], ROUNDS):
            host = each or outrider
            _short_chat().turn(host.target, OTHER)
            turn = (chats[each] if each else _short_chat()).turn(host.target)
            assert host.loaded() == [MODEL], "there was no swap"
            yield SWAP, each.target.name if each else _SHORT, turn
            if host is outrider:
                # Probes that were postponed would run while Ollama is timed.
                outrider.probed(MODEL)
