"""Which of a model's replicas can serve a request. Attached servers differ in what they can do."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.replicas import Replica


@dataclass(frozen=True)
class Requirements:
    # The unfinished answer that it must continue: see `AttachedStatus.continues`.
    unfinished: Collection[str] = ()
    # The ids of the replicas that have refused it.
    refused_by: Collection[str] = ()
    least_context: int = 0
    # What the client is told if no replica can.
    error: ApiError | None = None

    def are_met_by(self, replica: Replica) -> bool:
        has_room = replica.context >= self.least_context
        return has_room and replica.id not in self.refused_by and replica.continues(self.unfinished)

    def may_be_met(self, replicas: Iterable[Replica]) -> bool:
        """Whether one of them meets the requirements, or is starting and may."""
        return any(r.wanted and (not r.is_ready or self.are_met_by(r)) for r in replicas)
