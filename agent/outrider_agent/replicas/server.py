"""A ready engine's slots. The agent alone grants them, so that proxies need no lock."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

import msgspec
import structlog

from outrider_agent.engines import tokenizer
from outrider_agent.engines.client import EngineClient, EngineError
from outrider_agent.engines.system_messages import SystemMessages
from outrider_agent.replicas.answer import Answer
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.pace import Pace
from outrider_agent.replicas.watchdog import Watchdog, Work
from outrider_protos.runtime import Interruptible
from outrider_protos.v1 import relay_pb2 as pb
from outrider_protos.v1.replica_pb2 import FAILURE_KIND_FROZEN

Body = bytes | bytearray
Send = Callable[[pb.Chunk], Awaitable[None]]

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 1.0
_PULSE_AFTER_SECONDS = 0.5
# A tick that is this late means that the host slept or stood still, and not the engine.
_JUMP_SECONDS = 1.0
_BYTES_PER_TOKEN = 2
_TEMPLATE_TOKENS = 32
_RECENT_SECONDS = 2
# Between readings of such an engine: still smooth to the eye; and if no client is watching.
_REST_SECONDS, _MERGED_REST_SECONDS = 0.08, 0.25
# A refused proxy asks again after 50 ms, and keeps its place in line for this long.
_PLACE_SECONDS = 0.25

log = structlog.get_logger()


class _Rerank(msgspec.Struct):
    query: msgspec.Raw
    documents: list[msgspec.Raw]


def _repeated_tokens(rerank: Body) -> int:
    """The engine reads the query, and perhaps a template, once for each document."""
    asked = msgspec.json.decode(rerank, type=_Rerank)
    return len(asked.documents) * (len(asked.query) // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS)


class Server:
    def __init__(
        self,
        client: EngineClient,
        slots: int,
        watchdog: Watchdog,
        was_killed: Callable[[], Awaitable[bool]],
    ) -> None:
        self.watchdog = watchdog
        self.pace = Pace(watchdog.timing.speed)
        self.idle = asyncio.Event()
        self.idle.set()
        self.idle_since = -math.inf
        # Set by the examiner while it needs the engine to itself.
        self.is_closed = False
        # Reasons for a probe, which the examiner clears.
        self.has_slept = False
        self.has_repeated = False
        # Set by the examiner: all that the host does besides is then at the engine's expense.
        self.takes_all_cores = False
        # The prompts that the slots may still hold, in tokens.
        self.cached: deque[int] = deque([0] * slots, maxlen=slots)
        self._client = client
        self._was_killed = was_killed
        self._system_messages = SystemMessages(client)
        self._slots = slots
        self._calls: dict[Interruptible, pb.Begin] = {}
        # When each proxy that waits for a slot last asked, in the order in which they began to.
        self._line: dict[object, float] = {}
        self._has_work = asyncio.Event()
        self._was_stalled_by_requests = False

    @property
    def active(self) -> int:
        return len(self._calls)

    def grants_slot_to(self, proxy: object) -> bool:
        """A proxy that was refused goes first, or one with a queue would keep every slot."""
        now = time.monotonic()
        self._line = {each: at for each, at in self._line.items() if now - at < _PLACE_SECONDS}
        ahead = list(self._line).index(proxy) if proxy in self._line else len(self._line)
        if self.active + ahead < self._slots and not (self.is_closed or self.watchdog.stalled):
            self._line.pop(proxy, None)
            return True
        self._line[proxy] = now
        return False

    @property
    def had_requests(self) -> bool:
        is_recent = time.monotonic() - self.idle_since < _RECENT_SECONDS
        return bool(self._calls) or is_recent or self._was_stalled_by_requests

    async def serve(self, begin: pb.Begin, body: bytearray, send: Send) -> pb.End:
        images = body.count(b'"url":"data:image/')
        tokens = min(len(body), 2**16 if images else 2**31) // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS
        if begin.endpoint == pb.ENDPOINT_RERANK:
            tokens += _repeated_tokens(body)
        work, call = Work(tokens, begin.whole, images), Interruptible()
        runs_model = begin.endpoint not in tokenizer.ENDPOINTS
        self._calls[call] = begin
        self.idle.clear()
        try:
            async with call:
                with self.in_hand(work, runs_model=runs_model):
                    answer = self._whole if begin.whole else self._stream
                    end = await answer(begin, await self._system_messages.fit(body), send, work)
        except EngineError as error:
            if error.code == "engine_lost" and await self._was_killed():
                error.code = "engine_killed"
            raise
        finally:
            del self._calls[call]
            if not self._calls:
                self.idle_since = time.monotonic()
                self.idle.set()
        if runs_model:
            self.cached.append(end.prompt_tokens + end.completion_tokens)
        log.info("served", replica=begin.replica, tokens=end.completion_tokens)
        return end

    @contextlib.contextmanager
    def in_hand(self, work: Work, *, runs_model: bool = True) -> Iterator[None]:
        """An engine whose GPU hangs still tokenizes, so that is no sign of life."""
        self.watchdog.begin(work, time.monotonic())
        self._has_work.set()
        finished = False
        try:
            yield
            finished = True
            if runs_model:
                self.watchdog.progress(time.monotonic())
        except EngineError:
            finished = True
            raise
        finally:
            self.watchdog.end(work, finished=finished)

    def abandon(self, error: EngineError) -> None:
        for call in self._calls:
            call.interrupt(error)

    def pause_movable(self) -> None:
        """Hand those requests back that the proxy can resume."""
        for call, begin in self._calls.items():
            if begin.movable:
                call.interrupt(EngineError(503, "paused", "The replica is being examined."))

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Raises when the engine has frozen."""
        watchdog, was_stalled = self.watchdog, False
        pulse = asyncio.create_task(self._feel_pulse())
        try:
            while True:
                await self._tick()
                now = time.monotonic()
                if watchdog.is_frozen(now):
                    silence = f"The engine made no progress for {watchdog.silence(now):.0f} s."
                    raise ReplicaError(FAILURE_KIND_FROZEN, silence)
                if watchdog.stalled != was_stalled:
                    was_stalled = watchdog.stalled
                    self._was_stalled_by_requests = was_stalled and bool(self._calls)
                    on_change()
        finally:
            pulse.cancel()

    async def _tick(self) -> None:
        # The wall clock, because the monotonic one stands still while the host is suspended.
        began, is_busy = time.time(), self.watchdog.has_work or self.watchdog.stalled
        await asyncio.sleep(_TICK_SECONDS if is_busy else _IDLE_TICK_SECONDS)
        if abs(time.time() - began) > _JUMP_SECONDS + (0 if is_busy else _IDLE_TICK_SECONDS):
            self.watchdog.forgive(time.monotonic())
            self.has_slept = True

    async def _feel_pulse(self) -> None:
        """An engine can be silent and at work: it holds back the text of a call that it parses."""
        before = None
        while await self._has_work.wait():
            await asyncio.sleep(2 * _TICK_SECONDS)
            if not self.watchdog.has_work:
                self._has_work.clear()
            if self.watchdog.silence(time.monotonic()) < _PULSE_AFTER_SECONDS:
                before = None
            elif self._calls:
                pulse = await self._client.pulse()
                if before and pulse and pulse != before:
                    self.watchdog.progress(time.monotonic())
                before = pulse

    async def _whole(self, begin: pb.Begin, body: Body, send: Send, work: Work) -> pb.End:
        if endpoint := tokenizer.ENDPOINTS.get(begin.endpoint):
            reply = await endpoint(self._client, body)
        else:
            reply = await self._client.whole(begin.endpoint, body)
        work.blocked = True
        await send(pb.Chunk(data=reply))
        return pb.End()

    def _rest_seconds(self, begin: pb.Begin) -> float:
        """No rest, unless several tokens would gather in it."""
        seconds = _MERGED_REST_SECONDS if begin.merged else _REST_SECONDS
        return seconds if self.takes_all_cores and seconds * self.watchdog.timing.speed > 2 else 0

    async def _stream(self, begin: pb.Begin, body: Body, send: Send, work: Work) -> pb.End:
        answer, watchdog = Answer(begin), self.watchdog
        token_at, shared_by = 0.0, 0
        bursts = self._client.bursts(begin.endpoint, body, self._rest_seconds(begin))
        async with contextlib.aclosing(bursts):
            async for events in bursts:
                now, chunks = time.monotonic(), answer.add(events)
                watchdog.progress(now)
                if (added := answer.generated - work.generated) > 0:
                    work.generated += added
                    work.prompt_tokens = answer.timings.prompt_tokens
                    sharing = watchdog.generating
                    if sharing and sharing == shared_by:
                        depth = work.prompt_tokens + work.generated
                        self.pace.add(added, now - token_at, sharing=sharing, depth=depth)
                    token_at, shared_by = now, sharing
                if answer.has_repeated:
                    self.has_repeated, answer.has_repeated = True, False
                work.blocked = True
                for chunk in chunks:
                    await send(chunk)
                work.blocked = False
        for chunk in answer.held_chunks():
            await send(chunk)
        return answer.end()
