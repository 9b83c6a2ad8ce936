"""Which of a round's actions still hold, since the fleet went on changing while it decided.

Only what an action rests on is compared, or a large fleet would never be still for long enough.
"""

from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.health.degradation import fitness
from outrider_proxy.scheduling.actions import Action, Start, Stop, Wait


def still_valid(actions: list[Action], then: Fleet, now: Fleet) -> list[Action]:
    """Those of the actions, decided on the first snapshot, that are safe on the second."""
    changes = _Changes(then, now)
    # A stop does not say for which model it makes room.
    evicts_in_vain = any(
        isinstance(each, Wait) and each.for_rivals and not changes.is_same_model(each.model)
        for each in actions
    )

    def holds(action: Action) -> bool:
        match action:
            case Start():
                return changes.allow_start(action)
            case Stop():
                return not evicts_in_vain and changes.allow_stop(action)
            case Wait():
                is_refuted = action.hopeless and changes.give_hope()
                return changes.is_same_model(action.model) and not is_refuted

    return list(filter(holds, actions))


class _Changes:
    def __init__(self, then: Fleet, now: Fleet) -> None:
        self._then = then
        self._now = now
        self._gives_hope: bool | None = None

    def is_same_model(self, name: str) -> bool:
        return self._then.models.get(name) == self._now.models.get(name)

    def allow_start(self, start: Start) -> bool:
        then, now = self._then, self._now
        hosts = start.layout.hosts(start.host)
        # A host that came back may have brought replicas along.
        neighbours = [each for name in hosts for each in now.replicas_by_host.get(name, ())]
        relevant = (*neighbours, *now.replicas_by_model.get(start.model, ()))
        replaced = now.replicas.get(start.replaces)
        return (
            self.is_same_model(start.model)
            and all(_offer(then.hosts[name]) == _offer(now.hosts.get(name)) for name in hosts)
            and all(_find(then, each.id) for each in relevant)
            and (not start.replaces or bool(replaced and replaced.wanted))
            and not any(
                each != then.measurements.quarantines.get(key)
                and each.applies(start.host, start.model, start.layout)
                for key, each in now.measurements.quarantines.items()
            )
        )

    def allow_stop(self, stop: Stop) -> bool:
        then, now = self._then, self._now
        before, replica = _find(then, stop.replica), _find(now, stop.replica)
        if not (before and replica and replica.wanted):
            return False
        model = replica.spec.model
        # It may be stopped only because another works, or because it does not work itself.
        siblings = (each for each in then.replicas_by_model.get(model, ()) if each.wanted)
        was_idle = not then.is_busy(before)
        is_used = now.is_busy(replica) or now.use.get(replica.id) != then.use.get(replica.id)
        return (
            self.is_same_model(model)
            and fitness(then.hosts[before.host], before)
            == fitness(now.hosts[replica.host], replica)
            and not any(map(self._has_worsened, siblings))
            and not (was_idle and is_used and not stop.evacuate)
        )

    def give_hope(self) -> bool:
        """Whether a model that fitted nowhere might now."""
        if self._gives_hope is None:
            then, now = self._then, self._now
            self._gives_hope = bool(
                then.replicas.keys() - now.replicas.keys()
                or then.measurements.quarantines.keys() - now.measurements.quarantines.keys()
                or any(_is_news(then.hosts.get(name), host) for name, host in now.hosts.items())
            )
        return self._gives_hope

    def _has_worsened(self, before: Replica) -> bool:
        replica = self._now.replicas.get(before.id)
        if replica is None or not replica.wanted:
            return True
        was = fitness(self._then.hosts[before.host], before)
        return fitness(self._now.hosts[replica.host], replica) > was


def _find(fleet: Fleet, key: str) -> Replica | None:
    return fleet.replicas.get(key) or fleet.parts.get(key)


def _offer(host: Host | None) -> object:
    """What a host offers, without the readings that differ in every report."""
    if host is None:
        return None
    reading = host.reading
    cards = [(each.id, each.fault, each.is_stale) for each in reading.devices]
    return host.state, host.leaving, reading.withdrawn, reading.builds, cards


def _is_news(before: Host | None, host: Host) -> bool:
    if before is host or host.state != "healthy":
        return False
    return before is None or _access(before) != _access(host)


def _access(host: Host) -> object:
    return host.state, host.paths, host.files, host.reading.withdrawn, host.reading.attached
