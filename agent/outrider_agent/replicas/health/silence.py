"""Loops that look at a silent engine from outside, while it starts and while it serves."""

import asyncio
import sys
import time
from collections.abc import Callable

from outrider_agent.devices.monitor import DeviceMonitor
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.health.activity import Activity
from outrider_agent.replicas.health.start_watch import StartWatch
from outrider_agent.replicas.health.watchdog import Watchdog
from outrider_agent.replicas.loading import LoadedEngine
from outrider_agent.ticks import until_tick
from outrider_protos.v1 import replica_pb2 as pb

_LOOK_SECONDS = 0.5


async def watch_start(
    start: StartWatch,
    engine: LoadedEngine,
    monitor: DeviceMonitor,
    is_over: asyncio.Event,
    on_change: Callable[[], None],
) -> None:
    """Raises when the start has frozen. Without /proc, only the limit on a stuck load applies."""
    activity, seen, was_stalled = Activity(), None, False
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if engine.process is None or is_over.is_set() or sys.platform != "linux":
            continue
        start.note_links(monitor.devices())
        # Counts turns, not the clock, so that a host which slept has not been stuck.
        start.observe(activity.look(engine.process.family()), _LOOK_SECONDS)
        if (progress := engine.process.load_progress()) != seen:
            seen = progress
            start.progress()
        if start.is_frozen:
            what = "at its first generations" if start.is_checking else "while it loaded"
            raise ReplicaError(
                pb.FAILURE_KIND_FROZEN,
                f"The engine made no progress for {start.silence:.0f} s {what}. See `dmesg` on "
                "the host: a card that stays frozen needs a reboot or a power cycle.",
            )
        if start.stalled != was_stalled:
            was_stalled = start.stalled
            on_change()


async def excuse_preparation(watchdog: Watchdog, pids: tuple[int, ...], *, has_gpu: bool) -> None:
    """Tells the watchdog when the engine compiles a kernel, or reads evicted weights again."""
    activity = Activity()
    while True:
        await asyncio.sleep(until_tick(_LOOK_SECONDS))
        now = time.monotonic()
        is_silent = watchdog.has_work and watchdog.since_progress(now) > _LOOK_SECONDS
        if not is_silent:
            activity.reset()
        # A GPU engine is also looked at before it is silent: a compiler shows most as it begins.
        if is_silent or (has_gpu and watchdog.has_work):
            signs = activity.look(pids)
            if is_silent and (signs.reads_disk or (has_gpu and signs.compiles)):
                watchdog.excuse(now)
