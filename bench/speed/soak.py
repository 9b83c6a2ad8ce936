"""Half an hour of mixed load, to see whether anything grows. Stand-in engines."""

import asyncio
import contextlib
import itertools
import random
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from statistics import median

import aiohttp
import psutil
import uvloop

from bench.speed import client
from bench.speed.report import Report
from bench.speed.rig import MODEL, Rig, Target, resident_mib
from tests.support.cluster import Daemon
from tests.support.paced_engine import Pacing

MINUTES, CLIENTS, SLOTS = 30, 16, 4
_ENGINES = [Pacing(speed, 50 * speed, sharing_cost=0.25) for speed in (800, 400, 200)]
_PERIODS, _SAMPLES = 6, 5
_MEASURES = ("MiB", "tasks", "descriptors")
# Prints its number of tasks on a signal, and is otherwise the `outrider` command.
_COUNTING = """
import asyncio, signal
from outrider_cli.main import main
signal.signal(signal.SIGUSR2, lambda *_: print("tasks", len(asyncio.all_tasks()), flush=True))
main()
"""


def mixed_load(report: Report) -> None:
    with Rig() as rig:
        program = rig.directory / "outrider"
        program.write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", _COUNTING])} "$@"\n'
        )
        program.chmod(0o755)
        target = rig.outrider(_ENGINES, SLOTS, str(program))
        periods, done = uvloop.run(_run(target))
    names = [f"{who} {what}" for who in ("Proxy's", "Agent's") for what in _MEASURES]
    report.table(
        f"{MINUTES} minutes of mixed load (stand-in engines): "
        + ", ".join(f"{count:,} {kind}" for kind, count in done.most_common()),
        ("Until minute", *names),
        [(MINUTES * (index + 1) / _PERIODS, *each) for index, each in enumerate(periods)],
    )
    # The first period fills the caches and the logs, which are bounded.
    for name, early, late in zip(names, periods[1], periods[-1], strict=True):
        report.at_most(f"{name}, last period ÷ second", late / early, 1.02)


async def _run(target: Target) -> tuple[list[list[float]], Counter[str]]:
    done, chance, periods = Counter[str](), random.Random(0), []
    cluster = target.cluster

    async def repeat(until: float) -> None:
        while time.monotonic() < until:
            (kind,) = chance.choices(list(_KINDS), [weight for weight, _ in _KINDS.values()])
            await _KINDS[kind][1](http, target, chance)
            done[kind] += 1

    for period in range(_PERIODS):
        samples = []
        for sample in range(_SAMPLES):
            until = time.monotonic() + 60 * MINUTES / _PERIODS / _SAMPLES - 1
            async with client.session() as http:
                load = asyncio.gather(*(repeat(until) for _ in range(CLIENTS)))
                if sample == 1:
                    await asyncio.sleep(1)
                    replicas = await asyncio.to_thread(cluster.replicas, MODEL, "ready")
                    psutil.Process(replicas[period % len(replicas)]["pid"]).kill()
                    done["killed engines"] += 1
                await load
            # In a lull, so that the counts are of what stays behind.
            await asyncio.sleep(1)
            samples.append([figure for each in cluster.daemons[:2] for figure in _sample(each)])
        periods.append([median(column) for column in zip(*samples, strict=True)])
    return periods, done


def _sample(daemon: Daemon) -> tuple[float, int, int]:
    earlier, pid = daemon.stdout, daemon.process.pid
    daemon.process.send_signal(signal.SIGUSR2)
    tasks = int(daemon.until(lambda: daemon.stdout.removeprefix(earlier)).split()[-1])
    return resident_mib([pid]), tasks, psutil.Process(pid).num_fds()


def _question(chance: random.Random, tokens: int) -> client.Json:
    return client.chat(f"{client.filler(chance, chance.choice((20, 200, 1500)))} say:{tokens}")


async def _whole(http: aiohttp.ClientSession, target: Target, chance: random.Random) -> None:
    reply = await client.ask(http, target, _question(chance, 20) | {"n": chance.choice((1, 1, 3))})
    assert all(len(each["message"]["content"].split()) == 20 for each in reply["choices"])


async def _streamed(http: aiohttp.ClientSession, target: Target, chance: random.Random) -> None:
    body = _question(chance, 0) | {"max_tokens": 30, "ignore_eos": True}
    assert len((await client.stream(http, target, body)).pieces) == 30


async def _abandoned(http: aiohttp.ClientSession, target: Target, chance: random.Random) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(chance.uniform(0, 0.3)):
            await chance.choice((client.ask, client.stream))(http, target, _question(chance, 5000))


async def _translated(http: aiohttp.ClientSession, target: Target, chance: random.Random) -> None:
    body = _question(chance, 20) | {"max_tokens": 100, "stream": chance.random() < 0.5}
    async with client.post(http, target, body, chance.choice(("/v1/messages", "/api/chat"))) as r:
        assert b"w0" in await r.read(), r.status


async def _refused(http: aiohttp.ClientSession, target: Target, chance: random.Random) -> None:
    fault = chance.choice(({"model": f"m{chance.random()}"}, {"messages": 1}, {"max_tokens": 0}))
    async with client.post(http, target, client.chat("Hi") | fault) as response:
        assert response.status in (400, 404)


async def _looked_at(http: aiohttp.ClientSession, target: Target, chance: random.Random) -> None:
    key = {"Authorization": f"Bearer {target.cluster.admin_key}", "Connection": "close"}
    async with http.get(target.url + next(_PAGES), headers=key) as response:
        assert response.status == 200, await response.read()


_PAGES = itertools.cycle(("/metrics", "/admin/api/status", "/v1/models"))
_Ask = Callable[[aiohttp.ClientSession, Target, random.Random], Awaitable[None]]
_KINDS: dict[str, tuple[int, _Ask]] = {
    "whole answers": (6, _whole),
    "streams": (6, _streamed),
    "in other dialects": (3, _translated),
    "abandoned": (2, _abandoned),
    "refused": (2, _refused),
    "looks at the status": (1, _looked_at),
}
