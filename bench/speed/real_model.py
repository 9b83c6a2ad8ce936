"""A real engine through Outrider, against a second one with the same command, called directly."""

import asyncio
import math
import time
from statistics import geometric_mean, harmonic_mean, median, stdev

import aiohttp
import uvloop

from bench.speed import client
from bench.speed.report import Report, interleaved
from bench.speed.rig import MODEL, Rig, Target, as_target
from tests.support.smol import smol_gguf

# In each pair the two take turns, since a machine's speed drifts within seconds.
PAIRS, TURNS, TOKENS, SLOTS = 10, 3, 128, 4
# Student's t for a 95% interval from ten pairs.
_T = 2.262


def throughput(report: Report) -> None:
    with Rig() as rig:
        cluster = rig.cluster()
        # It would probe its idle engine while the other is being timed, on the same cores.
        cluster.start_agent("host", "--probe-seconds", 3600)
        (replica,) = cluster.load_model(MODEL, smol_gguf(), slots=SLOTS, context=1024)
        targets = [Target("Engine", f"http://{rig.twin(replica['pid'])}"), as_target(cluster)]
        rows = [
            uvloop.run(compare(report, targets, clients, is_streamed, "Real model", least))
            for is_streamed, least in ((True, 0.97), (False, 0.98))
            for clients in (1, 4)
        ]
    report.table(
        f"Tokens/s of SmolLM2-135M Q8_0 on the CPU, {PAIRS} pairs (real engine)",
        ("Clients", "Answers", "Direct", "Outrider", "Ratio", "95% interval"),
        rows,
    )


async def compare(
    report: Report,
    targets: list[Target],
    clients: int,
    is_streamed: bool,
    title: str,
    least: float = 0.97,
) -> tuple[object, ...]:
    async def one(http: aiohttp.ClientSession, target: Target, number: int, tokens: int) -> None:
        body = client.chat(f"Tell story number {number}.", max_tokens=tokens, ignore_eos=True)
        body |= {"seed": number}
        if is_streamed:
            body |= {"stream_options": {"include_usage": True}}
            used = (await client.stream(http, target, body)).usage
        else:
            used = (await client.ask(http, target, body))["usage"]
        assert used["completion_tokens"] == tokens

    async def speed(target: Target, tokens: int) -> float:
        async with client.session() as http:
            began = time.monotonic()
            await asyncio.gather(*(one(http, target, each, tokens) for each in range(clients)))
            return clients * tokens / (time.monotonic() - began)

    for target in targets:
        await speed(target, 16)
    turns: dict[str, list[float]] = {each.name: [] for each in targets}
    for target in interleaved(targets, PAIRS * TURNS):
        turns[target.name].append(await speed(target, TOKENS // min(clients, 2)))
    speeds = {
        name: [harmonic_mean(each[pair * TURNS :][:TURNS]) for pair in range(PAIRS)]
        for name, each in turns.items()
    }
    ratios = [ours / direct for direct, ours in zip(*speeds.values(), strict=True)]
    ratio, kind = geometric_mean(ratios), "streamed" if is_streamed else "whole"
    margin = math.exp(_T * stdev(map(math.log, ratios)) / math.sqrt(PAIRS))
    interval = f"{ratio / margin:.3f} to {ratio * margin:.3f}"
    what = f"{title}, {clients} at once, {kind}: tokens/s ÷ direct (95% interval {interval})"
    report.at_least(what, ratio, least)
    return clients, kind, *map(median, speeds.values()), ratio, interval
