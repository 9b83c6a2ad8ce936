"""Feeds the watchdog with a serving engine's work and progress, and acts on its verdict."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from outrider_agent.engines.adapter import EngineAdapter, EngineError
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.health.probe import SENTENCE_TOKENS, TOKENS, Timing, probe
from outrider_agent.replicas.health.watchdog import Watchdog, Work
from outrider_agent.ticks import until_tick
from outrider_protos.runtime import race, wait_for_event
from outrider_protos.v1.replica_pb2 import FAILURE_KIND_FROZEN

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 1.0
_POLL_AFTER_SECONDS = 0.5
# A tick that is this late means that the host slept or stood still, and not the engine.
_JUMP_SECONDS = 1.0


class ProgressMonitor:
    def __init__(
        self, engine: EngineAdapter, watchdog: Watchdog, has_requests: Callable[[], bool]
    ) -> None:
        # The host's clock has jumped. The health checker clears this with a probe.
        self.has_slept = False
        self.was_stalled_by_requests = False
        self._engine = engine
        self._watchdog = watchdog
        self._has_requests = has_requests
        self._has_work = asyncio.Event()

    @contextlib.contextmanager
    def watching(self, work: Work, *, runs_model: bool = True) -> Iterator[None]:
        """Watches some work. Its end is progress if it `runs_model`: a hung GPU still tokenizes."""
        self._watchdog.begin(work, time.monotonic())
        self._has_work.set()
        finished = False
        try:
            yield
            finished = True
            if runs_model:
                self._watchdog.progress(time.monotonic())
        except EngineError:
            finished = True
            raise
        finally:
            self._watchdog.end(work, finished=finished)

    async def probe(
        self, on_token: Callable[[], None] = lambda: None, tokens: int = TOKENS, sentences: int = 2
    ) -> Timing:
        """Runs a probe under the watchdog."""
        work = Work((sentences + 1) * SENTENCE_TOKENS, whole=sentences > 2)

        def note_token() -> None:
            work.generated += 1
            self._watchdog.progress(time.monotonic())
            on_token()

        with self.watching(work):
            return await probe(self._engine, sentences, note_token, tokens)

    async def run(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` when a suspicion changes, and raises when the engine has frozen."""
        await race(self._watch_silence(on_change), self._poll_progress())

    async def _watch_silence(self, on_change: Callable[[], None]) -> None:
        watchdog, before = self._watchdog, (False, False)
        while True:
            is_on_time = await self._tick()
            now = time.monotonic()
            # An agent that was held up itself may have tokens yet to read.
            if is_on_time:
                watchdog.check_rhythm(now)
            if watchdog.is_frozen(now):
                silence = f"The engine made no progress for {watchdog.silence(now):.0f} s."
                raise ReplicaError(FAILURE_KIND_FROZEN, silence)
            if (watchdog.silent, watchdog.stalled) != before:
                if watchdog.is_suspect != any(before):
                    self.was_stalled_by_requests = watchdog.is_suspect and self._has_requests()
                before = watchdog.silent, watchdog.stalled
                on_change()

    async def _tick(self) -> bool:
        """Waits a moment, and returns whether that took no longer than it should."""
        # The wall clock, because the monotonic one stands still while the host is suspended.
        began, is_busy = time.time(), self._has_work.is_set() or self._watchdog.is_suspect
        if is_busy:
            await asyncio.sleep(until_tick(_TICK_SECONDS))
        else:
            await wait_for_event(self._has_work, _IDLE_TICK_SECONDS)
        took = abs(time.time() - began)
        if took > _JUMP_SECONDS + (0 if is_busy else _IDLE_TICK_SECONDS):
            self._watchdog.forgive(time.monotonic())
            self.has_slept = True
        return took < 2 * _TICK_SECONDS

    async def _poll_progress(self) -> None:
        """Asks a silent engine whether it works: it may hold back the text of a tool call."""
        watchdog, before = self._watchdog, None
        while await self._has_work.wait():
            await asyncio.sleep(until_tick(_TICK_SECONDS))
            if not watchdog.has_work:
                self._has_work.clear()
            # Two answers must be in before held-back text could pass for a lost rhythm.
            usual = _TICK_SECONDS + watchdog.token_gap if watchdog.generating else math.inf
            if watchdog.silence(time.monotonic()) < min(usual, _POLL_AFTER_SECONDS):
                before = None
            elif self._has_requests():
                mark = await self._engine.progress_mark()
                if before and mark and mark != before:
                    watchdog.progress(time.monotonic())
                before = mark
