"""2,000 streams at once, with and without a tenth that never read. Stand-in engines."""

import asyncio
import contextlib
import itertools
import time
from statistics import median

import aiohttp
import uvloop

from bench.speed import client
from bench.speed.report import Report, percentile
from bench.speed.rig import Rig, Target, peak_mib
from tests.support.paced_engine import Pacing

STREAMS, DEAF, HOSTS = 2000, 200, 8
# Slow, since one machine has to play the engines, the agents and the clients too.
SPEED, SECONDS, RAMP_SECONDS = 1, 60, 20


def with_deaf_clients(report: Report) -> None:
    rows = []
    for deaf in (0, DEAF):
        with Rig() as rig:
            target = rig.outrider([Pacing(SPEED, clock="separate")] * HOSTS, STREAMS // HOSTS)
            rows.append(uvloop.run(_load(target, deaf)))
    report.table(
        f"{STREAMS:,} open streams at {SPEED} token/s (stand-in engines)",
        ("Not reading", "Dropped", "Whole answers", "Median s", "p99 late, ms", "Proxy's peak MiB"),
        rows,
    )
    report.at_most(f"{STREAMS:,} streams, a tenth not reading: the proxy's MiB", rows[1][5], 400)
    assert rows[1][1] > rows[0][1] == 0, "nobody fell far enough behind to test anything"
    report.at_most("What that adds to the others' p99 lateness, ms", rows[1][4] - rows[0][4], 20)


async def _load(target: Target, deaf: int) -> tuple[int, int, int, float, float, float]:
    body = client.chat(f"say:{SPEED * SECONDS}")
    gaps, seconds = [], []
    # Until then, opening them takes all of a small machine.
    all_open_at = time.monotonic() + RAMP_SECONDS + 2

    async def read(number: int) -> None:
        await asyncio.sleep(RAMP_SECONDS * number / (STREAMS - deaf))
        streamed = await client.stream(sessions[number % len(sessions)], target, body)
        assert len(streamed.pieces) == SPEED * SECONDS
        pairs = itertools.pairwise(streamed.arrivals)
        gaps.extend(later - earlier for earlier, later in pairs if earlier > all_open_at)
        seconds.append(streamed.arrivals[-1] - streamed.arrivals[0])

    async with contextlib.AsyncExitStack() as stack:
        # One address may have only so many connections.
        connectors = [aiohttp.TCPConnector(limit=0, local_addr=(f"127.0.0.{n}", 0)) for n in (2, 3)]
        sessions = [await stack.enter_async_context(client.session(each)) for each in connectors]
        # They outlast the others, with events so large that the kernel's buffers soon fill.
        endless = client.chat("say:1000", stream=True, logprobs=True, top_logprobs=20)
        readers = asyncio.gather(*map(read, range(STREAMS - deaf)))
        for _ in range(deaf):
            stack.enter_context(client.never_reading(target, endless))
            await asyncio.sleep(RAMP_SECONDS / deaf)
        await readers
        dropped = sum(line["status"] == 499 for line in target.cluster.proxy.log("request"))
    tail = 1000 * (percentile(gaps, 0.99) - 1 / SPEED)
    return deaf, dropped, len(seconds), median(seconds), tail, peak_mib(target.proxy[0])
