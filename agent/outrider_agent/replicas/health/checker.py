"""Decides when a serving engine is probed: when idle, after a rest, and under suspicion."""

import asyncio
import time

from outrider_agent.inventory import Inventory
from outrider_agent.replicas.device_activity import DeviceActivity
from outrider_agent.replicas.health.probe_schedule import ProbeSchedule
from outrider_agent.replicas.health.prober import Prober
from outrider_agent.replicas.health.stream_speed import StreamSpeed
from outrider_agent.replicas.serving.server import Server
from outrider_agent.ticks import until_tick
from outrider_protos.runtime import race, wait_for_event
from outrider_protos.v1 import replica_pb2 as pb

_TICK_SECONDS, _SENSORS_SECONDS = 0.25, 1.0
# A replica that has not generated for this long gets a short probe before it serves.
_UNCHECKED_SECONDS = 45
# A probe takes a slot, and with it a conversation's cache. Put it off if all are dear to refill.
_DEAR_CACHE_SECONDS, _PUT_OFF_SECONDS = 2.0, 300
# For requests to end by themselves; then for those that cannot be handed back.
_CLEARING_SECONDS, _UNMOVABLE_SECONDS = 2.0, 10.0
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 15, 900
# Postponed probes wait for a pause between requests: for this long, and longer to spare a cache.
_OVERDUE_SECONDS, _LONG_OVERDUE_SECONDS = 120, 900
_QUIET_SECONDS, _LONGEST_QUIET_SECONDS = 1.0, 16.0


class HealthChecker:
    def __init__(
        self,
        layout: pb.Layout,
        prober: Prober,
        server: Server,
        inventory: Inventory,
        activity: DeviceActivity,
        *,
        may_unload: bool = False,
    ) -> None:
        """`prober` has let the engine serve. One that `may_unload` is not kept loaded by probes."""
        self._layout = layout
        self._prober = prober
        self._server = server
        self._inventory = inventory
        self._activity = activity
        self._schedule = ProbeSchedule(time.monotonic(), may_unload=may_unload)
        self._is_wanted = asyncio.Event()
        self._began_at = self._asked_at = time.monotonic()
        self._quiet_seconds = _QUIET_SECONDS
        prober.progress = server.progress
        self._apply_results()

    def clears_for_use(self) -> bool:
        """Whether a request may enter now. If not, the check that it waits for has begun."""
        self._asked_at = time.monotonic()
        if self._is_unchecked(self._asked_at):
            self._is_wanted.set()
        return not self._is_wanted.is_set()

    @property
    def lets_unload(self) -> bool:
        """Whether the engine has been idle for so long that nothing should keep it loaded."""
        return self._schedule.lets_unload(time.monotonic())

    async def run(self) -> None:
        """Raises if the engine's output has turned to garbage, or if it fails a probe."""
        await race(self._probe_when_needed(), self._follow_sensors())

    async def _follow_sensors(self) -> None:
        ours = {share.device for share in self._layout.shares}
        while ours:
            devices = (each for each in self._inventory.monitor.devices() if each.id in ours)
            self._schedule.note_sensors(devices, time.monotonic())
            await asyncio.sleep(_SENSORS_SECONDS)
        await asyncio.Future()

    async def _probe_when_needed(self) -> None:
        server, rest, rested_at = self._server, _FIRST_REST_SECONDS, 0.0
        while True:
            await wait_for_event(self._is_wanted, until_tick(_TICK_SECONDS))
            now = time.monotonic()
            self._schedule.note_use(now if server.active else server.idle_since)
            if server.watchdog.stalled or server.progress.has_slept:
                self._schedule.wake(now)
            # After a clock jump an idle replica is probed at once, since that interrupts nobody.
            woke_idle = server.progress.has_slept and not server.active
            if self._is_wanted.is_set():
                await self._check_before_use()
            elif server.watchdog.is_suspect:
                # Its requests may have been moved away, and without work it cannot clear itself.
                if not server.active:
                    await self._probe()
            elif self._is_suspect(now) and (now >= rested_at or woke_idle):
                await self._probe_alone()
                rested_at, rest = time.monotonic() + rest, min(2 * rest, _LONGEST_REST_SECONDS)
            elif self._is_due(now):
                await race(self._probe(), self._until_busy())
                # Postponed probes that gave way wait for a longer pause.
                longer = min(2 * self._quiet_seconds, _LONGEST_QUIET_SECONDS)
                self._quiet_seconds = longer if self._prober.is_postponed else _QUIET_SECONDS
            elif now - rested_at > _LONGEST_REST_SECONDS:
                rest = _FIRST_REST_SECONDS

    def _is_unchecked(self, now: float) -> bool:
        """Whether a fault may have begun unseen. Its garbage would pass for an answer."""
        if self._server.active:
            return False
        unseen = now - max(self._prober.probed_at, self._server.idle_since)
        is_long = unseen > max(_UNCHECKED_SECONDS, 2 * self._usual_interval)
        return self._server.progress.has_slept or (is_long and not self._would_evict())

    async def _check_before_use(self) -> None:
        """Runs a short probe, and a full one only if something has changed."""
        if self._is_unchecked(time.monotonic()):
            if not await self._prober.is_unchanged():
                await self._probe()
            self._server.progress.has_slept = False
        self._is_wanted.clear()

    def _would_evict(self) -> bool:
        """Whether a probe would take the place of a conversation that is dear to read again."""
        speed = self._prober.timing.prompt_tokens_per_second or 1
        return min(self._server.engine.cached_tokens) / speed > _DEAR_CACHE_SECONDS

    def _is_suspect(self, now: float) -> bool:
        server, prober = self._server, self._prober
        if server.progress.has_slept or server.has_repeated or server.stream_speed.is_suspect:
            return True
        if prober.is_postponed:
            # By the latest request's arrival, so that a long first one is left in peace.
            limit = _LONG_OVERDUE_SECONDS if self._would_evict() else _OVERDUE_SECONDS
            return self._asked_at - self._began_at > limit
        # Under constant load only a probe shows a recovery, or the speed of a model that embeds.
        needs_probes = prober.was_slow or prober.timing.tokens_per_second is None
        return needs_probes and now - prober.probed_at > 2 * self._interval

    def _is_due(self, now: float) -> bool:
        since = now - self._prober.probed_at
        if self._server.active or (since < self._interval and not self._prober.is_postponed):
            return False
        # A probe would spoil the first measurement of the replica that is loading.
        if self._activity.is_loading_on(self._layout):
            return False
        quiet = (
            _PUT_OFF_SECONDS if self._would_evict() else min(self._quiet_seconds, self._interval)
        )
        is_quiet = now - max(self._server.idle_since, self._began_at) >= quiet
        return is_quiet and (since > 2 * self._interval or not self._prober.neighbours())

    @property
    def _interval(self) -> float:
        return self._schedule.interval(self._usual_interval, time.monotonic())

    @property
    def _usual_interval(self) -> float:
        # Where one probe takes seconds, probing must not become the engine's main work.
        return self._inventory.settings.probe_seconds * max(1, self._prober.quickest_seconds)

    async def _probe_alone(self) -> None:
        server = self._server
        server.is_closed = True
        try:
            if not await wait_for_event(server.idle, _CLEARING_SECONDS):
                server.pause_movable()
            if await wait_for_event(server.idle, _UNMOVABLE_SECONDS):
                await self._probe()
                server.stream_speed = StreamSpeed.after(self._prober.timing)
        finally:
            server.is_closed = False

    async def _probe(self) -> None:
        await self._prober.measure()
        self._apply_results()

    def _apply_results(self) -> None:
        server, prober = self._server, self._prober
        self._schedule.note_speed(prober.latest_speed / (prober.best_speed or 1), prober.probed_at)
        server.is_slowed_by_streaming = prober.is_slowed_by_streaming
        server.watchdog.timing = prober.timing
        server.progress.has_slept = server.has_repeated = False

    async def _until_busy(self) -> None:
        """Returns when a request comes, so that a routine probe can give way to it."""
        while not self._server.active:
            await asyncio.sleep(0.02)
