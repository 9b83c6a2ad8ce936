"""From the fleet as it is to the steps that bring it closer to what is wanted."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import structs

from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica, ReplicaSpec, ReplicaStatus
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.health.degradation import Fitness, fitness
from outrider_proxy.placement import pool_hints, reasons, sizing
from outrider_proxy.placement.layouts import Option
from outrider_proxy.placement.place import place
from outrider_proxy.scheduling import moves, retests
from outrider_proxy.scheduling.actions import Action, Start, Stop, Wait
from outrider_proxy.scheduling.attached import reconcile_attached
from outrider_proxy.scheduling.eviction import EvictionPolicy, fewest_victims
from outrider_proxy.scheduling.replica_set import ReplicaSet

T = TypeVar("T")

_REASONS_SHOWN = 4
_DEGRADED_PER_ROUND = 4
# A long round delays the next, so after this many starts a model's further replicas wait.
_STARTS_PER_ROUND = 8
# A replica that was stopped in order to start elsewhere is owed that start for this long.
_RESTART_SECONDS = 60


def reconcile(fleet: Fleet, policy: Policy, now: float) -> list[Action]:
    actions, own = reconcile_attached(fleet, policy, now)
    return actions + _Round(own, policy, now).decide()


class _Round:
    """One round of decisions. Each is recorded in a private snapshot, which the next one sees."""

    def __init__(self, fleet: Fleet, policy: Policy, now: float) -> None:
        self._fleet = fleet
        self._policy = policy
        self._now = now
        self._actions: list[Action] = []
        self._starts = 0

    def decide(self) -> list[Action]:
        for replica in self._fleet.replicas.values():
            if replica.wanted and replica.spec.model not in self._fleet.models:
                self._stop(replica, "its model was removed")
            elif replica.wanted and replica.id in self._fleet.models[replica.spec.model].unloaded:
                self._stop(replica, "the operator unloaded it")
        for part in self._fleet.parts.values():
            main = self._fleet.replicas.get(part.whole_id)
            if part.wanted and not (main and main.wanted):
                self._stop(part, "its main part has gone")
        for model in self._fleet.models.values():
            self._finish_moves(model)
            self._scale_down(model)
        for model in sorted(self._fleet.models.values(), key=self._urgency):
            try:
                self._scale_up(model)
            except ValueError as error:
                self._actions.append(Wait(model.name, str(error), hopeless=True))
        self._consider_moves()
        return self._actions

    def _urgency(self, model: Model) -> tuple[float, int, float]:
        """A sort key. Starving models come first, or an evicted one would take its place back."""
        demand = self._fleet.demand.get(model.name)
        since = demand.unserved_since if demand else math.inf
        starving = self._now - since >= self._policy.turn_seconds
        return (since if starving else math.inf, -model.settings.priority, since)

    def _replica_set(self, model: Model) -> ReplicaSet:
        return ReplicaSet.of(model, self._fleet, is_restarting=self._is_restarting(model))

    def _is_restarting(self, model: Model) -> bool:
        moved = self._fleet.moves.get(model.name)
        return bool(moved and moved.is_restarting and self._now - moved.last_at < _RESTART_SECONDS)

    def _replicas(self, model: Model) -> list[Replica]:
        return self._replica_set(model).members

    def _works(self, replica: Replica) -> bool:
        return fitness(self._fleet.hosts[replica.host], replica) != Fitness.UNFIT

    def _finish_moves(self, model: Model) -> None:
        for current, replacement in self._replica_set(model).moves:
            # Another replacement may have just beaten it.
            is_there = self._works(self._fleet.replicas[current.id])
            # A stall ends within seconds, one way or the other. Until then, both stay.
            if not (is_there and self._works(replacement)):
                continue
            outcome = moves.compare(model, current, replacement, self._fleet)
            if outcome.replacement_wins:
                reason = outcome.reason
                self._stop(current, reason, evacuate=bool(current.degraded), to=replacement)
            else:
                reason = f"it is no better than the one on {current.host}: {outcome.reason}"
                self._stop(replacement, reason, evacuate=True)

    def _consider_moves(self) -> None:
        fleet, now = self._fleet, self._now
        replica_sets = [(model, self._replica_set(model)) for model in fleet.models.values()]
        under_way = sum(len(replica_set.moves) for _, replica_set in replica_sets)
        candidates = [
            (model, replica)
            for model, replica_set in replica_sets
            if replica_set.is_settled
            for replica in replica_set.members
            if moves.may_move(replica, fleet, self._policy, now)
        ]
        degraded = [each for each in candidates if each[1].degraded]
        healthy = [each for each in candidates if not each[1].degraded]
        moved: set[str] = set()
        # Each proposal costs a placement, so in a large fleet replicas take turns by the second.
        due = _in_turn(degraded, now, _DEGRADED_PER_ROUND) + _in_turn(healthy, now, 1)
        for model, replica in due:
            if under_way + len(moved) >= self._policy.most_moves or model.name in moved:
                continue
            if proposal := moves.propose(model, replica, self._fleet, now):
                self._start(*proposal)
                moved.add(model.name)
            elif reason := moves.reason_to_restart(model, replica, self._fleet, now):
                self._stop(replica, reason, restart=True)
                moved.add(model.name)
        self._consider_retest(r for m, r in replica_sets if r.is_settled and m.name not in moved)

    def _consider_retest(self, settled: Iterable[ReplicaSet]) -> None:
        """Test one suspect card or lifted quarantine, with a model that is not on the move."""
        for quarantine in _in_turn(retests.due(self._fleet, self._now), self._now, 1):
            serving = [each for replica_set in settled for each in replica_set.members]
            if proposal := retests.propose(quarantine, serving, self._fleet, self._now):
                self._start(*proposal)

    def _stop_displaced(
        self, model: Model, successors: Sequence[Replica], *, ready_too: bool
    ) -> None:
        newest = max(successors, key=lambda each: each.ready_at or 0, default=None)
        for replica, why in self._replica_set(model).displaced:
            # A frozen host would not get the order, and may yet come back.
            is_frozen = self._fleet.hosts[replica.host].state == "frozen"
            if not is_frozen and (ready_too or not replica.is_ready):
                is_move = replica.is_ready and replica.spec.model_digest == model.digest
                self._stop(replica, why, evacuate=is_move, to=newest if is_move else None)

    def _scale_down(self, model: Model) -> None:
        fleet, settings = self._fleet, model.settings
        replica_set = self._replica_set(model)
        replicas = replica_set.members
        working = list(filter(self._works, replicas))
        self._stop_displaced(model, working, ready_too=len(working) >= replica_set.needed)

        most = settings.most_replicas
        if len(replicas) > most:
            # This happens when a host comes back with a replica that has been replaced.
            replicas = moves.best_first(model, replicas, self._works)
            for replica in replicas[most:]:
                self._stop(replica, f"the model has more than {most} replicas")
            del replicas[most:]
        replicas.sort(key=lambda r: (fitness(fleet.hosts[r.host], r), -fleet.last_used(r)))
        for replica in replicas[replica_set.needed :]:
            idle = self._now - fleet.last_used(replica)
            if (
                replica.is_ready
                and not fleet.is_busy(replica)
                and not self._is_irreplaceable(replica)
                and idle >= max(fleet.idle_seconds(replica), self._policy.breath_seconds)
            ):
                self._stop(replica, f"it has been idle for {idle:.0f} s")

    def _is_irreplaceable(self, replica: Replica) -> bool:
        """Whether its card's driver is silent: what runs there works, but nothing new can start."""
        return moves.has_silent_card(replica, self._fleet)

    def _scale_up(self, model: Model) -> None:
        if model.manifest is None:
            return
        while len(replicas := self._replicas(model)) < self._replica_set(model).needed:
            # Until the first host has reported the checksums, a second could get other bytes.
            is_early = not model.manifest.is_pinned or self._starts >= _STARTS_PER_ROUND
            if (replicas and is_early) or not self._add(model):
                return
            model = self._fleet.models[model.name]
            assert model.manifest is not None
        if self._has_standing_queue(model, replicas):
            context = model.context or replicas[0].spec.config.context
            choice = sizing.choose(model, context, self._fleet, self._now)
            option = choice.option
            on_gpus = any(each.spec.layout.offload == "gpu" for each in replicas)
            if option and not option.siblings_on_devices and not (option.fallback and on_gpus):
                self._start(choice, f"{self._fleet.demand[model.name].waiting} requests are queued")

    def _has_standing_queue(self, model: Model, replicas: Sequence[Replica]) -> bool:
        demand = self._fleet.demand.get(model.name)
        if demand is None or len(replicas) >= model.settings.most_replicas:
            return False
        since = max(demand.queued_since, *(each.ready_at or math.inf for each in replicas))
        return self._now - since >= self._policy.standing_queue_seconds

    def _add(self, model: Model) -> bool:
        """Start one more replica, or make room for it, or say why neither can be done."""
        fleet, now = self._fleet, self._now
        context = sizing.choose_context(model, fleet, now)
        choice = sizing.choose(model, context, fleet, now)
        running = (*fleet.replicas.values(), *fleet.parts.values())
        leaving = {each.whole_id for each in running if not fleet.whole(each).wanted}
        soon = sizing.choose(model, context, fleet, now, leaving) if running else choice
        if _is_better(soon.option, choice.option) or self._awaits_own_memory(model):
            if soon.option:
                self._reserve(soon)
            self._actions.append(Wait(model.name, "memory is being given back"))
            return False
        if choice.option is None and (stuck := self._replica_set(model).stuck):
            self._actions.append(Wait(model.name, f"its start on {stuck[0].host} is stuck"))
            return False
        is_poor = choice.option is None or choice.option.tier[0] > 0
        if is_poor and self._make_room(model, choice, leaving):
            return False
        if choice.option is None:
            self._actions.append(Wait(model.name, self._why_nowhere(choice), hopeless=True))
            if any(map(self._works, self._replicas(model))):
                self._stop_displaced(model, (), ready_too=True)
            return False
        replica_set = self._replica_set(model)
        replaced = replica_set.displaced + [(r, "its start got stuck") for r in replica_set.stuck]
        whys = (f"replacing the replica on {each.host}, because {why}" for each, why in replaced)
        self._start(choice, next(whys, ""))
        return True

    def _awaits_own_memory(self, model: Model) -> bool:
        """Whether it is to start again, and its last replica has yet to end on a healthy host."""
        fleet = self._fleet
        return self._is_restarting(model) and any(
            each.spec.model == model.name
            and not each.wanted
            and each.status.state != "failed"
            and fleet.hosts[each.host].state == "healthy"
            for each in (*fleet.replicas.values(), *fleet.parts.values())
        )

    def _make_room(self, model: Model, choice: sizing.Choice, leaving: set[str]) -> bool:
        """Whether a better place can be had by eviction, now or when the holder's turn is over."""
        fleet, now = self._fleet, self._now
        context = choice.workload.config.context
        least = sizing.workload_of(model, context, model.settings.slots or 1)

        def without(victims: Sequence[Replica]) -> Option | None:
            return place(least, fleet, now, leaving | {each.id for each in victims})

        eviction = EvictionPolicy(model, fleet, self._policy, now)
        # A replica that is meant to stay loaded yields only to a model with nowhere else to go.
        evictable = eviction.candidates(kept_too=choice.option is None)
        evictable = [each for each in evictable if not self._is_irreplaceable(each)]
        if self._replicas(model):
            # A second replica evicts none that is in use.
            evictable = [each for each in evictable if not fleet.is_busy(each)]
        due = {each.id: why for each in evictable if (why := eviction.reason_to_evict(each))}
        evictable_now = [each for each in evictable if each.id in due]
        if choice.option and not choice.option.fallback:
            # A span, or trying a suspect card, is quicker than waiting for a turn.
            evictable = evictable_now
        if not evictable or not _is_better(without(evictable), choice.option):
            return False
        if _is_better(without(evictable_now), choice.option):
            victims = fewest_victims(evictable_now, without)
            for victim in victims:
                self._stop(victim, due[victim.id])
            self._reserve(sizing.Choice(least, without(victims)))
        else:
            victims = fewest_victims(evictable, without)
        holders = ", ".join(each.describe() for each in victims)
        reason, ids = f"it is waiting for the memory of {holders}", tuple(r.id for r in victims)
        self._actions.append(Wait(model.name, reason, for_rivals=True, holders=ids))
        return True

    def _why_nowhere(self, choice: sizing.Choice) -> str:
        fleet, now = self._fleet, self._now
        rejections = reasons.rejections(choice.workload, fleet, now, None, _REASONS_SHOWN)
        if not rejections:
            return "No host has joined. Start one with `outrider agent`."
        rejections.sort(key=lambda each: fleet.hosts[each.host].state != "healthy")
        parts = [f"{each.host}: {each.reason.rstrip('.')}." for each in rejections]
        if len(fleet.hosts) > _REASONS_SHOWN:
            parts.append(f"`outrider plan` shows more of the {len(fleet.hosts):,} hosts.")
        # Ideas cost dozens of placements, in every round.
        is_small = len(fleet.hosts) <= reasons.MOST_EXPLAINED
        if is_small and (ideas := sizing.what_would_fit(choice, fleet, now)):
            parts.append(f"It would fit with {', or '.join(ideas)}.")
        if is_small and (hint := pool_hints.hint(choice.workload, fleet, now, None)):
            parts.append(hint)
        return " ".join(parts)

    def _start(self, choice: sizing.Choice, cause: str = "", replaces: str = "") -> None:
        model, fleet, now = choice.workload.model, self._fleet, self._now
        if replaces:
            vacated = moves.vacated(fleet, fleet.replicas[replaces])
            choice = sizing.with_grown_context(choice, vacated, now)
        elif all(r.spec.config.context > (model.context or 0) for r in self._replicas(model)):
            # Beside a replica that stays as it is, a larger context would serve nobody.
            choice = sizing.with_grown_context(choice, fleet, now)
        workload, option = choice.workload, choice.option
        assert option is not None
        self._starts += 1
        reason = reasons.why_chosen(workload, fleet, now, option)
        reason = f"{cause}; {reason}" if cause else reason
        start = Start(model.name, option.host, workload.config, option.layout, reason, replaces)
        if model.name in fleet.demand and not replaces:
            start = structs.replace(
                start, is_awaited=not any(map(self._works, self._replicas(model)))
            )
        self._actions.append(start)
        self._reserve(choice)

    def _reserve(self, choice: sizing.Choice) -> None:
        """Keep the models that come later in this round away from the memory."""
        model, config, option = choice.workload.model, choice.workload.config, choice.option
        assert option is not None
        assert model.manifest is not None
        name = f"planned {len(self._fleet.replicas)}"
        layout = option.layout.with_part_ids(name)
        spec = ReplicaSpec(name, model.name, model.digest, model.manifest, config, layout)
        for each in Replica(option.host, spec, ReplicaStatus(name)).with_parts():
            self._record(each)
        sized = structs.replace(model, chosen_context=model.context or config.context)
        self._fleet = structs.replace(self._fleet, models={**self._fleet.models, model.name: sized})

    def _stop(
        self,
        replica: Replica,
        reason: str,
        *,
        evacuate: bool = False,
        to: Replica | None = None,
        restart: bool = False,
    ) -> None:
        if not replica.id.startswith("planned "):
            self._actions.append(Stop(replica.id, reason, evacuate, to.id if to else "", restart))
        for each in (replica, *self._fleet.parts_of(replica)):
            self._record(structs.replace(each, wanted=False))

    def _record(self, replica: Replica) -> None:
        fleet, added = self._fleet, {replica.id: replica}
        if replica.spec.part_of:
            self._fleet = structs.replace(fleet, parts={**fleet.parts, **added})
        else:
            self._fleet = structs.replace(fleet, replicas={**fleet.replicas, **added})


def _is_better(option: Option | None, than: Option | None) -> bool:
    return option is not None and (than is None or option.tier < than.tier)


def _in_turn(items: Sequence[T], now: float, count: int) -> list[T]:
    return [items[(int(now) * count + n) % len(items)] for n in range(min(count, len(items)))]
