"""How much of a conversation's history is read from an engine's cache, on four replicas."""

import asyncio
import random
from dataclasses import dataclass
from statistics import mean
from time import monotonic

import uvloop

from bench.speed import client
from bench.speed.report import Report
from bench.speed.rig import MODEL, Rig, Target, as_target
from tests.support.paced_engine import Pacing
from tests.support.smol import smol_gguf

REPLICAS, SLOTS, CHATS = 4, 4, 12
_HEADER = ("Through", "Reusable tokens", "From cache", "Mean seconds a turn")


@dataclass(frozen=True)
class Script:
    turns: int
    # The least and the most of each.
    question_words: tuple[int, int]
    answer_tokens: tuple[int, int]
    # Between an answer and the next question, on average.
    thinking_seconds: float


def on_real_engines(report: Report) -> None:
    script = Script(5, (10, 50), (10, 30), 1)
    with Rig() as rig:
        # Four engines share this machine's cores, so each would seem to have fallen ill.
        cluster = rig.cluster("--degraded-below", 0)
        for index in range(REPLICAS):
            cluster.start_agent(f"host{index}", "--threads", 1, "--probe-seconds", 3600)
        replicas = cluster.load_model(MODEL, smol_gguf(), REPLICAS, slots=SLOTS, context=1024)
        twins = [rig.twin(each["pid"]) for each in replicas]
        targets = [as_target(cluster), rig.smg("SMG", twins), rig.nginx("nginx", twins)]
        # With other words for each, or the second peer would find the first one's prompts cached.
        rows = [uvloop.run(_talk(each, script, seed)) for seed, each in enumerate(targets)]
    report.table(f"{CHATS} chats of {script.turns} turns (real engines)", _HEADER, rows)
    report.at_least("Chats on real engines: share from cache", rows[0][2], 0.9)


def on_stand_ins(report: Report) -> None:
    script = Script(12, (20, 300), (20, 140), 1)
    engines = [Pacing(speed, 20 * speed, sharing_cost=0.25) for speed in (104, 101, 99, 96)]

    async def all_at_once() -> list[tuple[str, int, float, float]]:
        return await asyncio.gather(*(_talk(each, script, 0) for each in targets))

    with Rig() as rig:
        targets = [
            rig.outrider(engines, SLOTS),
            rig.smg("SMG", rig.engines(engines, SLOTS)),
            rig.nginx("nginx", rig.engines(engines, SLOTS)),
        ]
        rows = uvloop.run(all_at_once())
    report.table(f"{CHATS} chats of {script.turns} turns (stand-in engines)", _HEADER, rows)
    report.at_least("Chats on stand-in engines: share from cache", rows[0][2], 0.9)


async def _talk(target: Target, script: Script, seed: int) -> tuple[str, int, float, float]:
    """Reusable is a turn's whole history: the last prompt, and the answer to it."""
    reusable, cached, seconds = [], [], []

    async def chat(number: int) -> None:
        chance, words = random.Random(number), random.Random(f"{seed} {number}")
        messages, history = [], 0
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
            reusable.append(history)
            cached.append(min(history, used["prompt_tokens_details"]["cached_tokens"]))
            history = used["total_tokens"]
            answer = reply["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": answer})

    async with client.session() as http:
        await asyncio.gather(*map(chat, range(CHATS)))
    return target.name, sum(reusable), sum(cached) / sum(reusable), mean(seconds)
