"""Runs requests on a ready engine. The agent alone grants slots, so that proxies need no lock."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import msgspec
import structlog

from outrider_agent.engines.adapter import Body, EngineAdapter, EngineError, Step, UnexplainedError
from outrider_agent.replicas.health.progress import ProgressMonitor
from outrider_agent.replicas.health.stream_speed import StreamSpeed
from outrider_agent.replicas.health.watchdog import Watchdog, Work
from outrider_agent.replicas.serving.unexplained_failures import UnexplainedFailures
from outrider_protos.runtime import Interruptible, race
from outrider_protos.v1 import relay_pb2 as pb

Send = Callable[[pb.Chunk], Awaitable[None]]

_BYTES_PER_TOKEN = 2
_TEMPLATE_TOKENS = 32
_RECENT_SECONDS = 2
# How long tokens may gather in an engine that streaming slows: briefly enough to look smooth, and
# longer if no client is watching.
_PERIOD_SECONDS, _MERGED_PERIOD_SECONDS = 0.08, 0.25
# A refused proxy asks again after 50 ms, and keeps its place in line for this long.
_PLACE_SECONDS = 0.25
_TOKENIZER_ENDPOINTS = (
    pb.ENDPOINT_COUNT,
    pb.ENDPOINT_TRUNCATE,
    pb.ENDPOINT_TOKENIZE,
    pb.ENDPOINT_DETOKENIZE,
)

log = structlog.get_logger()


class _Rerank(msgspec.Struct):
    query: msgspec.Raw
    documents: list[msgspec.Raw]


def _work_of(begin: pb.Begin, body: Body) -> Work:
    """An upper bound on what the engine must read for a request."""
    # Counted as bytes, because parsing would hold up every stream for one more pass over the body.
    images = body.count(b'"url":"data:image/')
    tokens = min(len(body), 2**16 if images else 2**31) // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS
    if begin.endpoint == pb.ENDPOINT_RERANK:
        # The engine reads the query, and perhaps a template, once for each document.
        asked = msgspec.json.decode(body, type=_Rerank)
        tokens += len(asked.documents) * (len(asked.query) // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS)
    return Work(tokens, begin.whole, images)


class Server:
    def __init__(
        self,
        engine: EngineAdapter,
        slots: int,
        watchdog: Watchdog,
        was_killed: Callable[[], Awaitable[bool]],
    ) -> None:
        self.engine = engine
        self.watchdog = watchdog
        self.progress = ProgressMonitor(engine, watchdog, lambda: bool(self._calls))
        self.stream_speed = StreamSpeed.after(watchdog.timing)
        self.idle = asyncio.Event()
        self.idle.set()
        self.idle_since = -math.inf
        # The health checker sets this while it needs the engine to itself.
        self.is_closed = False
        # An answer has repeated one token. The health checker clears this with a probe.
        self.has_repeated = False
        # The health checker sets this if each event that the agent sends slows the engine.
        self.is_slowed_by_streaming = False
        self._slots = slots
        self._was_killed = was_killed
        self._failures = UnexplainedFailures(self.progress, slots)
        self._calls: dict[Interruptible, pb.Begin] = {}
        # When each proxy that waits for a slot last asked, in the order in which they began to.
        self._line: dict[object, float] = {}

    @property
    def active(self) -> int:
        return len(self._calls)

    def grants_slot_to(self, proxy: object) -> bool:
        """Whether a slot is free for it. Proxies that were refused go first, so none starves."""
        now = time.monotonic()
        self._line = {each: at for each, at in self._line.items() if now - at < _PLACE_SECONDS}
        ahead = list(self._line).index(proxy) if proxy in self._line else len(self._line)
        has_room = self.active + ahead < self._slots
        if has_room and not (self.is_closed or self.watchdog.is_suspect):
            self._line.pop(proxy, None)
            return True
        self._line[proxy] = now
        return False

    @property
    def had_requests(self) -> bool:
        is_recent = time.monotonic() - self.idle_since < _RECENT_SECONDS
        return bool(self._calls) or is_recent or self.progress.was_stalled_by_requests

    async def serve(self, begin: pb.Begin, body: bytearray, send: Send) -> pb.End:
        work, call = _work_of(begin, body), Interruptible()
        runs_model = begin.endpoint not in _TOKENIZER_ENDPOINTS
        self._calls[call] = begin
        self.idle.clear()
        try:
            async with call:
                try:
                    with self.progress.watching(work, runs_model=runs_model):
                        answer = self._reply if begin.whole else self._stream
                        end = await answer(begin, body, send, work)
                except UnexplainedError as error:
                    raise await self._failures.explain(
                        error, begin.request_id, had_tokens=work.generated > 0
                    ) from error
        except EngineError as error:
            if error.code == "engine_lost" and await self._was_killed():
                error.code = "engine_killed"
            raise
        finally:
            del self._calls[call]
            if not self._calls:
                self.idle_since = time.monotonic()
                self.idle.set()
        log.info("served", replica=begin.replica, tokens=end.completion_tokens)
        return end

    def abandon(self, error: EngineError) -> None:
        for call in self._calls:
            call.interrupt(error)

    def pause_movable(self) -> None:
        """Hands those requests back that the proxy can resume."""
        for call, begin in self._calls.items():
            if begin.movable:
                call.interrupt(EngineError(503, "paused", "The replica is being probed."))

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Raises when the engine has frozen, or has failed a request and then a probe."""
        await race(self.progress.run(on_change), self._failures.run())

    async def _reply(self, begin: pb.Begin, body: Body, send: Send, work: Work) -> pb.End:
        if begin.endpoint == pb.ENDPOINT_COUNT:
            reply = await self.engine.count(body)
        elif begin.endpoint == pb.ENDPOINT_TRUNCATE:
            reply = await self.engine.truncate(body)
        elif begin.endpoint == pb.ENDPOINT_TOKENIZE:
            reply = await self.engine.tokenize(body)
        elif begin.endpoint == pb.ENDPOINT_DETOKENIZE:
            reply = await self.engine.detokenize(body)
        else:
            reply = await self.engine.reply(begin, body)
        work.blocked = True
        await send(pb.Chunk(data=reply))
        return pb.End()

    async def _stream(self, begin: pb.Begin, body: Body, send: Send, work: Work) -> pb.End:
        watchdog, token_at, shared_by = self.watchdog, 0.0, 0

        async def on_step(step: Step) -> None:
            nonlocal token_at, shared_by
            watchdog.progress(now := time.monotonic())
            if (added := step.generated - work.generated) > 0:
                work.prompt_tokens, work.generated = step.prompt_tokens, step.generated
                sharing = watchdog.generating
                if sharing and sharing == shared_by:
                    depth = work.prompt_tokens + work.generated
                    self.stream_speed.add(added, now - token_at, sharing=sharing, depth=depth)
                token_at, shared_by = now, sharing
            if step.has_repeated:
                self.has_repeated = True
            work.blocked = True
            for chunk in step.chunks:
                await send(chunk)
            work.blocked = False

        return await self.engine.generate(begin, body, on_step, self._period(begin))

    def _period(self, begin: pb.Begin) -> float:
        """The seconds for which tokens may gather. It is 0 unless several would."""
        seconds = _MERGED_PERIOD_SECONDS if begin.merged else _PERIOD_SECONDS
        would_gather = seconds * self.watchdog.timing.speed > 2
        return seconds if self.is_slowed_by_streaming and would_gather else 0
