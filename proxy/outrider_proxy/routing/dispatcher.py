"""Gives each request a slot on the replica that should finish it first, now or after a wait."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.catalog.lookup import ModelLookup
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Demand, KeepAlive, Use
from outrider_proxy.routing.caller import caller
from outrider_proxy.routing.idle_times import IdleTimes
from outrider_proxy.routing.last_turns import LastTurn, LastTurns
from outrider_proxy.routing.queue import Queue, Waiter
from outrider_proxy.routing.replica_load import Forecast, ReplicaLoad, Slot
from outrider_proxy.routing.replica_pool import ReplicaPool, with_free_slots
from outrider_proxy.routing.request_stats import NO_WORK, Work
from outrider_proxy.routing.requirements import Requirements

# How long a replica that answered "busy" is left alone: another proxy holds its slots.
_BUSY_SECONDS = 0.05
# How often a request that waits for a better replica than the free one looks again.
_RECHECK_SECONDS = 0.25
# A free slot is considered for this many requests at the head of a queue.
_MOST_CONSIDERED = 128
# How long a request that no replica can serve waits for the scheduler to start another.
_UNMET_SECONDS = 7
# For a key's holder. The full reason names servers' addresses, key files and other models.
_NO_SERVER = "No attached server can serve it now. The admin's `outrider status` says why."

_cost = attrgetter("cost")


@dataclass(frozen=True)
class QueueLimits:
    length: int = 128
    seconds: float = 600


class Dispatcher:
    """Owns the models' queues. `ReplicaPool` owns the replicas' loads."""

    def __init__(
        self, cluster: Cluster, limits: QueueLimits, catalog: ModelLookup | None = None
    ) -> None:
        # Called when a request waits for a model that has no replica to serve it.
        self.on_starved: Callable[[], None] = lambda: None
        self._catalog = catalog
        self.limits = limits
        self._queues: dict[str, Queue] = {}
        self._pool = ReplicaPool(cluster)
        self._idle_times = IdleTimes()
        self._cluster = cluster
        self._last_turns = LastTurns()
        cluster.listeners.append(self.refresh)

    async def acquire(
        self,
        model: str,
        work: Work = NO_WORK,
        since: float | None = None,
        *,
        is_retry: bool = False,
        may_hold_out: bool = True,
        requirements: Requirements | None = None,
    ) -> Slot:
        """Wait for a slot, which the caller must `release`. `since` is when the wait began."""
        if self._is_removed(model):
            raise _removed(model)
        now = time.time()
        since = since or now
        if is_retry and now - since > self.limits.seconds:
            raise self._timed_out(model)
        work.last_turn = self._last_turns.before(model, work.prompt)
        queue = self._queues.get(model)
        if queue is None and (loads := self._pool.candidates(model, requirements)):
            best = min([load.forecast(work, now) for load in loads], key=_cost)
            if best.load.free_slots:
                return self._take(work, best, now)
        granted, own = asyncio.get_running_loop().create_future(), caller()
        waiter = Waiter(granted, work, since, own.key, own.terms.priority, is_retry, may_hold_out)
        waiter.requirements = requirements
        if is_retry:
            # Its time to hold out does not begin anew each time that a replica answers "busy".
            waiter.declined_at = since
        queue = queue or self._queues.setdefault(model, Queue())
        queue.join(waiter)
        self._dispatch(model)
        if len(queue.waiters) > self.limits.length and not (is_retry or granted.done()):
            self._shed_the_last(model, queue, now)
        if not self._pool.serves(model):
            self.on_starved()
        return await self._wait(model, queue, waiter)

    def release(self, slot: Slot, end: pb.End | None = None, *, rest: bool = False) -> None:
        """Give a slot back. With `rest`, the replica gets no request for a moment."""
        load, model, now = slot.load, slot.replica.spec.model, time.time()
        load.give_back(slot, end, now)
        if end and end.prompt_tokens and slot.prompt_id:
            key, replica = (model, slot.work.prompt.marks[-1]), slot.replica
            tokens = end.prompt_tokens + end.completion_tokens
            turn = LastTurn(key, replica.host, replica.id, slot.prompt_id, tokens)
            self._last_turns.add(turn, replaces=slot.work.last_turn)
        self._idle_times.touch(slot.replica.id, now)
        if rest and not load.is_backing_off:
            load.is_backing_off = True
            asyncio.get_running_loop().call_later(_BUSY_SECONDS, self._end_back_off, load, model)
        if queue := self._queues.get(model):
            # Finishing a request counts as being served, so a draining model does not starve.
            queue.served_at = now
            self._dispatch(model)

    def replicas_of(self, model: str) -> list[Replica]:
        return self._pool.replicas_of(model)

    def keep(self, model: str, seconds: float) -> None:
        """Let the replicas that a model has now stay loaded for this long without a request."""
        for replica in self._pool.replicas_of(model):
            self._idle_times.keep(replica.id, KeepAlive(time.time(), seconds))

    def refuse(self, model: str, reason: str, patience: float = 30) -> None:
        """Fail the requests for a model that has no replica and can get none.

        A request that is resuming first waits for `patience` seconds.
        """
        queue = self._queues.get(model)
        if queue is None or any(each.wanted for each in self._pool.replicas_of(model)):
            return
        known = self._catalog.models.get(model) if self._catalog else None
        is_private = known is not None and known.settings.is_attached
        for waiter in queue.waiters:
            if not (waiter.is_retry and time.time() - waiter.since < patience):
                told = _NO_SERVER if is_private and waiter.key else reason
                message = f"{model} cannot be loaded. {told}"
                waiter.fail(ApiError(503, "model_unavailable", message, retry_after=15))

    def refresh(self) -> None:
        """Catch up with the cluster's replicas and the catalog's models."""
        self._pool.refresh()
        self._idle_times.forget_all_but(self._pool)
        for model, queue in list(self._queues.items()):
            for waiter in queue.waiters if self._is_removed(model) else ():
                waiter.fail(_removed(model))
            self._fail_the_unmet(model, queue)
            self._dispatch(model)

    def served_by(self, name: str) -> str:
        """The name that a model's replicas go by, which for a variant is its base's."""
        model = self._catalog.models.get(name) if self._catalog else None
        return model.served_by if model else name

    def context_of(self, name: str) -> int | None:
        """The most tokens that a replica of this model can hold for one request, if known."""
        model = self._catalog.models.get(name) if self._catalog else None
        if model is None or model.header is None:
            return None
        return model.context or model.longest_context

    def demand(self) -> dict[str, Demand]:
        return {
            model: Demand(len(queue.waiters), queue.since, max(queue.since, queue.served_at))
            for model, queue in self._queues.items()
        }

    def use(self) -> dict[str, Use]:
        return self._idle_times.use(self._pool.in_flight())

    async def _wait(self, model: str, queue: Queue, waiter: Waiter) -> Slot:
        granted = waiter.granted
        try:
            await asyncio.wait([granted], timeout=waiter.since + self.limits.seconds - time.time())
        except asyncio.CancelledError:
            if granted.done() and isinstance(slot := granted.result(), Slot):
                self.release(slot)
            raise
        finally:
            if waiter in queue.waiters:
                queue.leave(waiter)
                self._dispatch(model)
        if not granted.done():
            raise self._timed_out(model)
        if isinstance(outcome := granted.result(), ApiError):
            raise outcome.fresh()
        return outcome

    def _shed_the_last(self, model: str, queue: Queue, now: float) -> None:
        """Shorten a full queue: serve its last request on any free replica, or refuse it."""
        last = queue.waiters[-1]
        free = with_free_slots(self._pool.candidates(model, last.requirements))
        if free and not last.granted.done():
            best = min((load.forecast(last.work, now) for load in free), key=_cost)
            queue.serve(last, self._take(last.work, best, now), now)
        else:
            queue.drop_last(_queue_full(model, len(queue.waiters) - 1))
        self._dispatch(model)

    def _fail_the_unmet(self, model: str, queue: Queue) -> None:
        """Ends the requests that none of the model's working replicas can serve."""
        for waiter in queue.waiters if self._pool.serves(model) else ():
            requirements = waiter.requirements
            is_overdue = time.time() - waiter.since > _UNMET_SECONDS
            if (
                requirements
                and requirements.error
                and is_overdue
                and not requirements.may_be_met(self.replicas_of(model))
            ):
                waiter.fail(requirements.error)

    def _is_removed(self, model: str) -> bool:
        return self._catalog is not None and model not in self._catalog.models

    def _timed_out(self, model: str) -> ApiError:
        doing = "busy" if self._pool.serves(model) else "still loading"
        message = f"{model} is {doing} after {self.limits.seconds:g} s. See `outrider status`."
        return ApiError(503, "queue_timeout", message, retry_after=10)

    def _end_back_off(self, load: ReplicaLoad, model: str) -> None:
        load.is_backing_off = False
        self._dispatch(model)

    def _dispatch(self, model: str) -> None:
        """Hand out the free slots in queue order. One that holds out is booked on its replica."""
        queue, now = self._queues.get(model), time.time()
        if queue is None:
            return
        if queue.recheck:
            queue.recheck.cancel()
        booked: dict[ReplicaLoad, float] = {}
        loads = self._pool.candidates(model)
        for waiter in queue.waiters[:_MOST_CONSIDERED] if loads else ():
            requirements = waiter.requirements
            able = self._pool.candidates(model, requirements) if requirements else loads
            if waiter.granted.done() or not able:
                continue
            # A request holds out for a better replica for at most half of its timeout.
            may_wait = waiter.may_hold_out and now - waiter.since < self.limits.seconds / 2
            choice = _choose(waiter, able if may_wait else with_free_slots(able), booked, now)
            if not choice.load.free_slots:
                engine_seconds = choice.read + choice.answer / choice.load.slots
                booked[choice.load] = booked.get(choice.load, 0) + engine_seconds
                continue
            queue.serve(waiter, self._take(waiter.work, choice, now), now)
            if not (loads := self._pool.candidates(model)):
                break
        if not queue.waiters:
            del self._queues[model]
        elif loads:
            loop = asyncio.get_running_loop()
            queue.recheck = loop.call_later(_RECHECK_SECONDS, self._dispatch, model)

    def _take(self, work: Work, choice: Forecast, now: float) -> Slot:
        self._idle_times.touch(choice.load.replica.id, now)
        slot = choice.load.take(work, choice, now)
        if work.prompt.marks and not slot.replica.spec.attached:
            slot.prompt_id = secrets.token_bytes(16)
            if work.last_turn:
                slot.last_turn = work.last_turn.offer_to(slot.replica, self._cluster)
        return slot


def _choose(
    waiter: Waiter, loads: list[ReplicaLoad], booked: dict[ReplicaLoad, float], now: float
) -> Forecast:
    """The replica that would finish the request first, which may be a busy one."""
    forecasts = [load.forecast(waiter.work, now, booked.get(load, 0)) for load in loads]
    best = min(forecasts, key=_cost)
    best_free = min((each for each in forecasts if each.load.free_slots), key=_cost)
    if best is best_free:
        return best_free
    # A forecast can be wrong, so nobody holds out for longer than that could have gained.
    waiter.declined_at = waiter.declined_at or now
    most_gain = best_free.cost - (best.cost - best.wait)
    return best if now - waiter.declined_at < most_gain else best_free


def _queue_full(model: str, ahead: int) -> ApiError:
    remedy = "Retry shortly, or raise its --slots or --max-replicas."
    message = f"{ahead} requests are already waiting for {model}. {remedy}"
    return ApiError(429, "queue_full", message, retry_after=2)


def _removed(model: str) -> ApiError:
    message = f"The model {model} was removed. Use one that /v1/models lists."
    return ApiError(404, "model_not_found", message, param="model")
