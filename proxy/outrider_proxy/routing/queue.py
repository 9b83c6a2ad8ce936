"""The order in which requests wait for one model."""

import asyncio
import bisect
import math
import time
from dataclasses import dataclass, field

from outrider_proxy.errors import ApiError
from outrider_proxy.routing.replica_load import Slot
from outrider_proxy.routing.request_stats import Work
from outrider_proxy.routing.requirements import Requirements

# Each step of priority is a head start of this long, so no request waits for ever.
_HEAD_START_SECONDS = 10


@dataclass(eq=False, slots=True)
class Waiter:
    granted: asyncio.Future[Slot | ApiError]
    work: Work
    since: float
    key: str
    priority: int
    # A retry has had a slot before. It goes first, and outlasts a moment without a replica.
    is_retry: bool
    # Whether it may let a free slot go by for the sake of a better one, and when it first did.
    may_hold_out: bool
    # For a request that only some replicas can serve.
    requirements: Requirements | None = None
    declined_at: float | None = None
    rank: float = -math.inf
    # Among equal priorities, each key has one request in each round.
    round: int = 0

    def fail(self, error: ApiError) -> None:
        if not self.granted.done():
            self.granted.set_result(error)


@dataclass
class Queue:
    waiters: list[Waiter] = field(default_factory=list)
    since: float = field(default_factory=time.time)
    served_at: float = 0
    # The timer that dispatches again, while a request holds out for a better replica.
    recheck: asyncio.TimerHandle | None = None

    # By priority, the round of the request that was served last.
    _rounds: dict[int, int] = field(default_factory=dict)

    def join(self, waiter: Waiter) -> None:
        """Insert a request by priority, with keys taking turns. The busiest key's comes last."""
        if not waiter.is_retry:
            waiter.rank = waiter.since - _HEAD_START_SECONDS * waiter.priority
            equals = [w for w in self.waiters if w.priority == waiter.priority and not w.is_retry]
            waiter.round = 1 + self._last_round(waiter, equals)
            if passed := next((each for each in equals if each.round > waiter.round), None):
                waiter.rank = passed.rank
                self.waiters.insert(self.waiters.index(passed), waiter)
                return
        bisect.insort(self.waiters, waiter, key=lambda each: each.rank)

    def serve(self, waiter: Waiter, slot: Slot, now: float) -> None:
        waiter.granted.set_result(slot)
        self.waiters.remove(waiter)
        self.served_at = now
        if not waiter.is_retry:
            self._rounds[waiter.priority] = waiter.round

    def drop_last(self, error: ApiError) -> None:
        self.waiters.pop().fail(error)

    def leave(self, waiter: Waiter) -> None:
        """Remove an unserved request. Its key's later ones move up, so the key keeps its turn."""
        vacant = self.waiters.index(waiter)
        rank, round_ = waiter.rank, waiter.round
        for place in () if waiter.is_retry else range(vacant + 1, len(self.waiters)):
            later = self.waiters[place]
            if (later.key, later.priority) == (waiter.key, waiter.priority):
                later.rank, later.round, rank, round_ = rank, round_, later.rank, later.round
                self.waiters[vacant], vacant = later, place
        del self.waiters[vacant]

    def _last_round(self, waiter: Waiter, equals: list[Waiter]) -> int:
        """The round of its key's last request in line, or else the round that is being served."""
        if own := [each for each in equals if each.key == waiter.key]:
            return own[-1].round
        served = self._rounds.get(waiter.priority, 0)
        # One from far back may have taken a slot that those ahead of it declined.
        return min(served, equals[0].round) if equals else served
