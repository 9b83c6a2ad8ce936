"""How much of a conversation's history is read from an engine's cache, on four replicas."""

import asyncio
import random
from dataclasses import dataclass
from statistics import mean
from time import monotonic

import uvloop

from bench.speed import client
from bench.speed.report import Report, shown
from bench.speed.rig import MODEL, Rig, Target, as_target
from tests.support.paced_engine import Pacing
from tests.support.smol import smol_gguf

REPLICAS, SLOTS, CHATS = 4, 4, 12
SYSTEM_WORDS = 300
_HEADER = ("Through", "Reusable tokens", "From cache", "Worst to best chat", "Mean seconds a turn")


@dataclass(frozen=True)
class Script:
    turns: int
    # The least and the most of each.
    question_words: tuple[int, int]
    answer_tokens: tuple[int, int]
    # Between an answer and the next question, on average.
    thinking_seconds: float
    # Of a system prompt that all the chats share.
    system_words: int = 0


@dataclass(frozen=True)
class Outcome:
    name: str
    # For each chat, over all its turns.
    reusable: list[int]
    cached: list[int]
    seconds_a_turn: float

    @property
    def share(self) -> float:
        return sum(self.cached) / sum(self.reusable)

    @property
    def spread(self) -> str:
        shares = [found / most for found, most in zip(self.cached, self.reusable, strict=True)]
        return f"{shown(min(shares))} to {shown(max(shares))}"

    def row(self) -> tuple[object, ...]:
        return self.name, sum(self.reusable), self.share, self.spread, self.seconds_a_turn


def on_real_engines(report: Report) -> None:
    with Rig() as rig:
        # Four engines share this machine's cores, so each would seem to have fallen ill.
        cluster = rig.cluster("--degraded-below", 0)
        for index in range(REPLICAS):
            cluster.start_agent(f"host{index}", "--threads", 1, "--probe-seconds", 3600)
        replicas = cluster.load_model(MODEL, smol_gguf(), REPLICAS, slots=SLOTS, context=1024)
        # An agent turns the engine's own cache off. The peer's have it, at its default size.
        twins = [rig.twin(each["pid"], cache_ram_mib=8192) for each in replicas]
        targets = [as_target(cluster), rig.smg("SMG", twins)]
        for seed, (case, words) in enumerate((("no", 0), ("a shared", SYSTEM_WORDS))):
            script = Script(5, (10, 50), (10, 30), 1, words)
            ours, theirs = (uvloop.run(_talk(each, script, seed)) for each in targets)
            title = f"{CHATS} chats of {script.turns} turns, {case} system prompt (real engines)"
            report.table(title, _HEADER, [ours.row(), theirs.row()])
            what = f"Real chats, {case} system prompt: share from cache (chats from {ours.spread})"
            report.at_least(what, ours.share, 0.98)


def on_stand_ins(report: Report) -> None:
    script = Script(12, (20, 300), (20, 140), 1)
    engines = [Pacing(speed, 20 * speed, sharing_cost=0.25) for speed in (104, 101, 99, 96)]

    async def all_at_once() -> list[Outcome]:
        return await asyncio.gather(*(_talk(each, script, 0) for each in targets))

    with Rig() as rig:
        targets = [
            rig.outrider(engines, SLOTS),
            rig.smg("SMG", rig.engines(engines, SLOTS)),
            rig.nginx("nginx", rig.engines(engines, SLOTS)),
        ]
        outcomes = uvloop.run(all_at_once())
    rows = [each.row() for each in outcomes]
    report.table(f"{CHATS} chats of {script.turns} turns (stand-in engines)", _HEADER, rows)
    what = f"Chats on stand-in engines: share from cache (chats from {outcomes[0].spread})"
    report.at_least(what, outcomes[0].share, 0.9)


async def _talk(target: Target, script: Script, seed: int) -> Outcome:
    """Reusable is a turn's history: the last prompt, and the answer to it.

    The system prompt's words are left out of both counts: every replica soon has them.
    """
    reusable, cached, seconds = [0] * CHATS, [0] * CHATS, []
    system = client.filler(random.Random(seed), script.system_words)

    async def chat(number: int) -> None:
        chance, words = random.Random(number), random.Random(f"{seed} {number}")
        messages, history = [{"role": "system", "content": system}] if system else [], 0
        for _ in range(script.turns):
            await asyncio.sleep(chance.expovariate(1 / script.thinking_seconds))
            question = client.filler(words, chance.randint(*script.question_words))
            messages.append({"role": "user", "content": question})
            length = {"max_tokens": chance.randint(*script.answer_tokens), "ignore_eos": True}
            body = {"model": target.model, "messages": messages, "temperature": 0}
            began = monotonic()
            reply = await client.ask(http, target, body | length)
            seconds.append(monotonic() - began)
            used = reply["usage"]
            found = used["prompt_tokens_details"]["cached_tokens"] - script.system_words
            reusable[number] += history
            cached[number] += min(history, max(found, 0))
            history = used["total_tokens"] - script.system_words
            answer = reply["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": answer})

    async with client.session() as http:
        await asyncio.gather(*map(chat, range(CHATS)))
    return Outcome(target.name, reusable, cached, mean(seconds))
