"""Carries one job to a replica and its answer back, and to another replica if that one fails."""

import asyncio
import dataclasses
import time
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import msgspec
import structlog

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.errors import ApiError
from outrider_proxy.link.calls import Call
from outrider_proxy.routing.caller import caller
from outrider_proxy.routing.dispatcher import Dispatcher
from outrider_proxy.routing.grammar.screening import has_grammar
from outrider_proxy.routing.job import Job, RefusedError, Sink
from outrider_proxy.routing.offload import off_loop, off_loop_if_large
from outrider_proxy.routing.poison_requests import STALLS, WEIGHTS, FailureScore, PoisonRequests
from outrider_proxy.routing.prompt_length import fit_to_context, may_be_too_long
from outrider_proxy.routing.replica_load import Slot
from outrider_proxy.routing.request_checks import screen
from outrider_proxy.routing.request_stats import Work, work_of
from outrider_proxy.routing.requirements import Requirements
from outrider_proxy.routing.transcript import Transcript
from outrider_proxy.store.event_log import EventLog

_MOST_ATTEMPTS, _MOST_WITHOUT_PROGRESS = 20, 5
# Larger bodies are prepared off the event loop.
_QUICK_BYTES, _QUICK_GRAMMAR_BYTES = 128 * 1024, 8 * 1024

log = structlog.get_logger()


class Router:
    def __init__(self, dispatcher: Dispatcher, events: EventLog) -> None:
        self.dispatcher = dispatcher
        self.events = events
        self.poison_requests = PoisonRequests()
        # By model. Requests that fell together go on one by one, until each has shown a token:
        # if one of them was the cause, it then takes no other with it a second time.
        self.single_file: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, job: Job, sink: Sink) -> pb.End:
        """Runs a job to its end. Cancelling this stops the engine's work."""
        if (base := self.dispatcher.served_by(job.model)) != job.model:
            job = msgspec.structs.replace(job, model=base)
        prepared = await _prepared(job, self.dispatcher.context_of(job.model))
        attempts, end = _Attempts(self, prepared, sink), None
        try:
            return (end := await attempts.run())
        finally:
            made, own = end or attempts.so_far(), caller()
            own.prompt_tokens += made.prompt_tokens
            own.completion_tokens += made.completion_tokens


class _Prepared(NamedTuple):
    job: Job
    encoded: bytes
    work: Work
    may_stall: bool


async def _prepared(job: Job, context: int | None) -> _Prepared:
    """Checks and encodes a job, off the event loop if its body or its schemas are large."""
    encoded = await off_loop_if_large(msgspec.json.encode, job.body)
    if len(encoded) < (_QUICK_GRAMMAR_BYTES if has_grammar(job.body) else _QUICK_BYTES):
        return _prepare(job, encoded, context)
    return await off_loop(_prepare, job, encoded, context)


def _prepare(job: Job, encoded: bytes, context: int | None) -> _Prepared:
    body = job.body
    if context and may_be_too_long(len(encoded), context):
        body = fit_to_context(job.endpoint, body, context)
    screened = screen(body)
    if screened.body is not job.body:
        job = msgspec.structs.replace(job, body=screened.body)
        encoded = msgspec.json.encode(job.body)
    work = work_of(job.endpoint, job.body, len(encoded))
    return _Prepared(job, encoded, work, screened.may_stall)


class _Attempts:
    """The attempts at one job, each on one replica."""

    def __init__(self, router: Router, prepared: _Prepared, sink: Sink) -> None:
        self._router = router
        self._job, self._original, self._work, self._may_stall = prepared
        self._sink = sink
        self._transcript = Transcript(self._job)
        self._failure_score = FailureScore()
        self._requirements: Requirements | None = None
        self._attempts = 0
        self._without_progress = 0
        self._furthest = 0
        self._has_queued = False
        self._engine_fell = False
        self._has_the_turn = False
        # The wait includes time in single file, and time in which agents answer "busy".
        self._waiting_since = time.time()

    async def run(self) -> pb.End:
        self._router.poison_requests.check(self._job.model, self._original)
        while True:
            slot, last = await self._attempt()
            if last.HasField("end"):
                return self._transcript.finish(last.end)
            if last.HasField("error") and (end := self._after_failure(slot, last.error)):
                return end

    def so_far(self) -> pb.End:
        return self._transcript.cut_short()

    @property
    def _is_committed(self) -> bool:
        """Whether the client has seen part of the answer."""
        return self._sink.is_live and not self._transcript.is_empty

    @property
    def _can_go_on(self) -> bool:
        return not self._is_committed or self._transcript.can_be_continued

    async def _attempt(self) -> tuple[Slot, pb.Frame]:
        job, dispatcher = self._job, self._router.dispatcher
        if self._has_queued and not self._is_committed:
            self._transcript = Transcript(job)
        request = self._transcript.next_request()
        body, work = self._original, self._work
        if request is not job.body:
            body = msgspec.json.encode(request)
            work = work_of(job.endpoint, request, len(body))
        if self._engine_fell:
            await self._router.single_file[job.model].acquire()
            self._has_the_turn = True
        try:
            # After a failure, a client is waiting in mid-answer.
            slot = await dispatcher.acquire(
                job.model,
                work,
                self._waiting_since,
                is_retry=self._has_queued,
                may_hold_out=not self._attempts,
                requirements=self._requirements,
            )
            call, self._has_queued = Call(), True
            try:
                caller().begin_work()
                return slot, await self._relay(slot, call, body)
            finally:
                slot.relay.hang_up(call)
                self._release(slot, call.last)
        finally:
            self._pass_the_turn()

    async def _relay(self, slot: Slot, call: Call, body: bytes) -> pb.Frame:
        job, sink, transcript = self._job, self._sink, self._transcript
        # What an attached server has begun, perhaps no replica can continue.
        is_resumable = not sink.is_live or (
            transcript.can_be_continued and not slot.replica.spec.attached
        )
        begin = pb.Begin(
            replica=slot.replica.id,
            endpoint=job.endpoint,
            request_id=job.request_id,
            event_prefix=job.event_prefix,
            choice=job.choice,
            whole=job.whole,
            names_stop_text=job.names_stop_text,
            raw_vectors=job.raw_vectors,
            owner=caller().owner,
            cache_prompt=job.body.get("cache_prompt") is not False,
            prompt_id=slot.prompt_id,
            last_turn=slot.last_turn,
            merged=not sink.is_live,
            movable=is_resumable and not self._may_stall,
        )
        is_untold_retry = self._attempts > 0
        if not is_untold_retry:
            sink.begin(slot.replica.host, is_retry=False)
        slot.leave = partial(self._leave, slot, call)
        await slot.relay.send(call, begin, body)
        while True:
            chunks, last = await call.receive(), call.last
            # A busy replica is asked again many times a second, and those are no attempts.
            if is_untold_retry and not (last and last.HasField("busy")):
                sink.begin(slot.replica.host, is_retry=True)
                is_untold_retry = False
            if data := transcript.add(chunks, is_complete=bool(last and last.HasField("end"))):
                slot.made = transcript.latest_tokens
                await sink.write(data)
            if last:
                return last
            if self._has_the_turn:
                self._pass_the_turn()

    def _release(self, slot: Slot, last: pb.Frame | None) -> None:
        if last and last.HasField("end"):
            self._router.dispatcher.release(slot, last.end)
        else:
            rest = last is not None and (last.HasField("busy") or last.error.status >= 500)
            self._router.dispatcher.release(slot, self._transcript.latest_attempt(), rest=rest)

    def _pass_the_turn(self) -> None:
        if self._has_the_turn:
            self._has_the_turn = False
            self._router.single_file[self._job.model].release()

    def _leave(self, slot: Slot, call: Call, code: str, why: str) -> bool:
        """Gives up a suspect replica, if the request stands to lose nothing by that."""
        if self._may_stall and code in STALLS:
            return False
        # Only a stream moves on a guess, and only once. Any other answer would begin anew.
        if code == "engine_silent" and (self._attempts or not self._sink.is_live):
            return False
        is_safe = code not in WEIGHTS or self._failure_score.can_afford(
            code, self._transcript.tokens
        )
        has_attempts = self._attempts < _MOST_ATTEMPTS // 2 and self._without_progress < 2
        if call.last or not (is_safe and has_attempts and self._can_go_on):
            return False
        if not self._is_served_elsewhere(slot, self._requirements_now()):
            return False
        call.abort(code, why)
        return True

    def _requirements_now(self, **changes: Any) -> Requirements:
        unfinished = self._transcript.unfinished if self._is_committed else ()
        return dataclasses.replace(
            self._requirements or Requirements(), unfinished=unfinished, **changes
        )

    def _is_served_elsewhere(self, slot: Slot, requirements: Requirements) -> bool:
        replicas = self._router.dispatcher.replicas_of(self._job.model)
        return any(
            r.id != slot.replica.id and r.is_ready and requirements.are_met_by(r) for r in replicas
        )

    def _may_suit_another(self, slot: Slot, error: pb.Error) -> bool:
        """Whether a request that an attached server has refused goes on to another replica."""
        is_too_long = error.code == "context_length_exceeded"
        if not slot.replica.spec.attached or not (is_too_long or error.code == "unsupported"):
            return False
        requirements = self._requirements_now(error=RefusedError(error))
        requirements = dataclasses.replace(
            requirements,
            refused_by=(*requirements.refused_by, slot.replica.id),
            least_context=slot.replica.context + 1 if is_too_long else requirements.least_context,
        )
        self._requirements = requirements
        return self._is_served_elsewhere(slot, requirements)

    def _after_failure(self, slot: Slot, error: pb.Error) -> pb.End | None:
        """Raises if the request is over, and gives its end if nothing is left to generate."""
        job, transcript = self._job, self._transcript
        if self._may_suit_another(slot, error):
            return None
        if self._is_committed and (
            transcript.is_at_limit or error.code == "context_length_exceeded"
        ):
            return transcript.cut_short()
        if error.status < 500:
            if self._is_committed and self._attempts:
                raise ApiError(502, "resume_failed", f"The answer cannot go on. {error.message}")
            raise RefusedError(error)
        if self._may_stall and error.code in STALLS:
            raise self._router.poison_requests.suspect(job.model, self._original)
        if not self._can_go_on:
            cannot = "An answer under a raw grammar, or a text completion's schema, cannot resume."
            raise ApiError(error.status, error.code, f"{error.message} {cannot} Send it again.")
        if self._is_committed:
            cannot = "No other replica can continue the answer. Send the request again."
            self._requirements = self._requirements_now(
                error=ApiError(502, "resume_failed", f"{error.message} {cannot}")
            )
        self._engine_fell = error.code in WEIGHTS
        if self._engine_fell:
            self._failure_score.add(slot.replica.id, error.code, transcript.tokens)
            if self._failure_score.is_over_limit:
                message = f"request {job.request_id} brought down engines of {job.model}"
                self._router.events.about(slot.replica, "request_refused", message, trouble=True)
                raise self._router.poison_requests.convict(job.model, self._original)
        self._attempts += 1
        self._waiting_since = time.time()
        has_progressed = transcript.tokens > self._furthest
        self._without_progress = 0 if has_progressed else self._without_progress + 1
        self._furthest = max(self._furthest, transcript.tokens)
        if self._attempts == _MOST_ATTEMPTS or self._without_progress == _MOST_WITHOUT_PROGRESS:
            raise ApiError(error.status, error.code, error.message)
        log.info("moving on", code=error.code, host=slot.replica.host, tokens=transcript.tokens)
        return None
