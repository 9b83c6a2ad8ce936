"""Which replicas should give way to a model that needs their memory."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.placement.layouts import Option
from outrider_proxy.scheduling.replica_set import why_place_is_lost


class EvictionPolicy:
    """Which replicas must give up their memory to one model, and when."""

    def __init__(self, model: Model, fleet: Fleet, policy: Policy, now: float) -> None:
        self._model = model
        self._fleet = fleet
        self._policy = policy
        self._now = now
        demand = fleet.demand.get(model.name)
        self._waited = now - demand.unserved_since if demand else None

    def candidates(self, *, kept_too: bool) -> list[Replica]:
        """The replicas that will give way sooner or later, in the order in which they should."""
        candidates = [
            replica
            for replica in self._fleet.replicas.values()
            if replica.wanted
            and (not self._is_own(replica) or self._why_broken(replica))
            and (kept_too or self._outranks(replica) or not self._is_kept(replica))
        ]
        fleet = self._fleet
        return sorted(
            candidates, key=lambda r: (self._is_kept(r), fleet.is_busy(r), fleet.last_used(r))
        )

    def reason_to_evict(self, replica: Replica) -> str | None:
        """Why the replica must give way right now, if it must."""
        name, policy = self._model.name, self._policy
        if replica.spec.model == name:
            why = self._why_broken(replica) or "its settings or files changed"
            return f"{why}, and the new replica needs its memory"
        if self._outranks(replica) and not self._is_owed_a_turn(replica):
            return f"{name} has a higher priority and needs its memory"
        if replica.ready_at is None:
            return None
        idle = self._now - self._fleet.last_used(replica)
        in_use = self._fleet.is_busy(replica) or replica.spec.model in self._fleet.demand
        enough = policy.turn_seconds if self._waited is None else policy.breath_seconds
        # A request that came while it was idle already is most likely its own client's next one.
        was_idle = self._waited is not None and idle > self._waited
        if not in_use and not self._is_kept(replica) and (was_idle or idle >= enough):
            return f"it has been idle for {idle:.0f} s and {name} needs its memory"
        if min(self._waited or 0, self._now - replica.ready_at) >= policy.turn_seconds:
            return f"{name} has waited {self._waited:.0f} s for its memory"
        return None

    def _is_own(self, replica: Replica) -> bool:
        spec = replica.spec
        return (spec.model, spec.model_digest) == (self._model.name, self._model.digest)

    def _why_broken(self, replica: Replica) -> str | None:
        """Why a span must be placed again. Its other parts hold memory that the next may need."""
        return why_place_is_lost(replica, self._fleet) if replica.spec.layout.parts else None

    def _outranks(self, replica: Replica) -> bool:
        other = self._fleet.models.get(replica.spec.model)
        return other is None or self._model.settings.priority > other.settings.priority

    def _is_owed_a_turn(self, replica: Replica) -> bool:
        """Whether it is a starving model's start. Stopping those would starve every model."""
        demand = self._fleet.demand.get(replica.spec.model)
        waited = self._now - demand.unserved_since if demand else 0
        return replica.ready_at is None and waited >= self._policy.turn_seconds

    def _is_kept(self, replica: Replica) -> bool:
        """Whether its model would fall below --replicas without it."""
        other = self._fleet.models.get(replica.spec.model)
        if other is None or other.name == self._model.name:
            return False
        siblings = [each for each in self._fleet.replicas_by_model[other.name] if each.wanted]
        siblings.sort(key=lambda each: (-self._fleet.last_used(each), each.id))
        return replica in siblings[: other.settings.replicas]


def fewest_victims(
    candidates: Sequence[Replica], without: Callable[[Sequence[Replica]], Option | None]
) -> list[Replica]:
    """The fewest of the first candidates whose eviction gives as good a placement as all."""
    best = without(candidates)
    if best is None:
        return []

    def suffice(victims: Sequence[Replica]) -> bool:
        option = without(victims)
        return option is not None and option.tier <= best.tier

    count = bisect_left(range(len(candidates)), True, key=lambda n: suffice(candidates[:n]))
    hosts = (without(candidates[:count]) or best).hosts
    victims = [each for each in candidates[:count] if each.spec.layout.hosts(each.host) & hosts]
    for spared in reversed(victims.copy()):
        rest = [each for each in victims if each is not spared]
        if suffice(rest):
            victims = rest
    return victims
