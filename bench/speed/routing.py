"""Who gets the most from replicas of speeds 8:3:1. Stand-in engines, which only sleep.

So every contestant has three of its own, and all are sent the same requests at the same moments.
"""

import asyncio
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import aiohttp
import uvloop

from bench.speed import client
from bench.speed.report import Report, percentile, with_range
from bench.speed.rig import Rig, Target
from tests.support.paced_engine import Pacing

WEIGHTS, SLOTS, LOAD = (8, 3, 1), 4, 0.7
ENGINES = [Pacing(50 * weight, 1000 * weight, sharing_cost=0.25) for weight in WEIGHTS]
ROUNDS, REQUESTS = 3, 300
SATURATING_CLIENTS, WARMING_SECONDS, SATURATED_SECONDS = 96, 15, 45
# Its other policies need a routing key from the client, or have one worker.
SMG_POLICIES = ("cache_aware", "least_load", "power_of_two", "prefix_hash", "round_robin", "random")
# Ten requests, as tokens of prompt. Answers have 20 to 140 tokens, which nobody is told.
_PROMPTS = (100,) * 6 + (1000,) * 3 + (4000,)
_MEAN_PROMPT, _MEAN_ANSWER = sum(_PROMPTS) / len(_PROMPTS), 80


def mixed_speeds(report: Report) -> None:
    with Rig() as rig:
        alone = [Target("alone", f"http://{each}") for each in rig.engines(ENGINES, SLOTS)]
        targets = [rig.outrider(ENGINES, SLOTS), *_peers(rig)]
        uvloop.run(_compare(report, targets, alone))


def _peers(rig: Rig) -> Iterator[Target]:
    for name, method, weights in (
        ("weighted round robin", "", WEIGHTS),
        ("least connections", "least_conn;", ()),
        ("weighted least connections", "least_conn;", WEIGHTS),
    ):
        yield rig.nginx(f"nginx, {name}", rig.engines(ENGINES, SLOTS), method, weights)
    for policy in SMG_POLICIES:
        yield rig.smg(f"SMG, {policy}", rig.engines(ENGINES, SLOTS), "--policy", policy)


async def _compare(report: Report, targets: list[Target], alone: list[Target]) -> None:
    medians, tails = defaultdict(list), defaultdict(list)
    async with client.session() as http:
        capacity = sum(await asyncio.gather(*(_saturate(http, e, 2 * SLOTS) for e in alone)))
        for seed in range(ROUNDS):
            runs = await asyncio.gather(*(_arrive(http, e, LOAD * capacity, seed) for e in targets))
            for target, seconds in zip(targets, runs, strict=True):
                medians[target.name].append(median(seconds))
                tails[target.name].append(percentile(seconds, 0.95))
        rates = await asyncio.gather(*(_saturate(http, e, SATURATING_CLIENTS) for e in targets))
    ours, *theirs = (median(tails[each.name]) for each in targets)
    report.table(
        f"Replicas of speeds 8:3:1, which make {capacity:.1f} requests/s when each is saturated "
        "alone (stand-in engines)",
        ("Through", "Median s at 70%", "p95 s at 70%", "Saturated ÷ sum"),
        [
            (each.name, median(medians[each.name]), with_range(tails[each.name]), rate / capacity)
            for each, rate in zip(targets, rates, strict=True)
        ],
    )
    report.at_most("Speeds 8:3:1 at 70% load: p95 ÷ the best peer's", ours / min(theirs), 0.8)
    report.at_least("The same, saturated: throughput ÷ the sum", rates[0] / capacity, 0.95)


def _requests(seed: int) -> Iterator[client.Json]:
    chance = random.Random(seed)
    while True:
        for words in chance.sample(_PROMPTS, len(_PROMPTS)):
            answer = chance.randint(_MEAN_ANSWER - 60, _MEAN_ANSWER + 60)
            yield client.chat(f"{client.filler(chance, words)} say:{answer}", max_tokens=1024)


async def _arrive(
    http: aiohttp.ClientSession, target: Target, rate: float, seed: int
) -> list[float]:
    """Poisson arrivals. One that is overdue counts with the time that it has taken so far."""
    chance, began = random.Random(seed), time.monotonic()
    moments = list(itertools.accumulate(chance.expovariate(rate) for _ in range(REQUESTS)))

    async def one(moment: float, body: client.Json) -> float:
        await asyncio.sleep(began + moment - time.monotonic())
        try:
            async with asyncio.timeout(moments[-1] - moment + 10):
                await client.ask(http, target, body)
        except TimeoutError:
            assert not target.cluster, "only a peer may have its time cut short"
        return time.monotonic() - began - moment

    return await asyncio.gather(*map(one, moments, _requests(seed)))


async def _saturate(http: aiohttp.ClientSession, target: Target, clients: int) -> float:
    """Average requests per second, by the work that each took, so that the mix cannot flatter."""
    bodies, ends = _requests(ROUNDS), []

    async def repeat() -> None:
        for body in bodies:
            used = (await client.ask(http, target, body))["usage"]
            ends.append((time.monotonic(), _work(used["prompt_tokens"], used["completion_tokens"])))

    tasks = [asyncio.create_task(repeat()) for _ in range(clients)]
    start = time.monotonic() + WARMING_SECONDS
    failed, _ = await asyncio.wait(tasks, timeout=WARMING_SECONDS + SATURATED_SECONDS)
    for task in tasks:
        task.result() if task in failed else task.cancel()
    done = sum(work for at, work in ends if at > start)
    return done / _work(_MEAN_PROMPT, _MEAN_ANSWER) / SATURATED_SECONDS


def _work(prompt: float, answer: float) -> float:
    """Seconds of the fastest engine, when it is full."""
    engine = ENGINES[0]
    step = (1 + engine.sharing_cost * (SLOTS - 1)) / engine.speed
    return prompt / engine.prompt_speed + answer * step / SLOTS
