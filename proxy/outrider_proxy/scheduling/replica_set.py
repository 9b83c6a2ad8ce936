"""One model's replicas, by the part that each plays."""

from msgspec import Struct

from outrider_proxy.fleet.bench import copy_name
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet, is_stuck
from outrider_proxy.health.degradation import lost_card


class ReplicaSet(Struct, frozen=True):
    # How many members it must have.
    needed: int
    members: list[Replica]
    # These must go, for the reason given, but serve as well as they can until they are replaced.
    displaced: list[tuple[Replica, str]]
    # The moves under way: a member, and the replacement that was started to take its place.
    moves: list[tuple[Replica, Replica]]
    # Starts that show no sign of life. They may yet go on, but nothing waits for them.
    stuck: list[Replica]

    @classmethod
    def of(cls, model: Model, fleet: Fleet, *, is_restarting: bool = False) -> "ReplicaSet":
        kept, displaced, stuck = {}, [], []
        for replica in fleet.replicas_by_model.get(model.name, ()):
            if replica.wanted and (why := _why_displaced(model, replica, fleet)):
                displaced.append((replica, why))
            elif replica.wanted and is_stuck(replica):
                stuck.append(replica)
            elif replica.wanted:
                kept[replica.id] = replica
        members = [each for each in kept.values() if each.spec.replaces not in kept]
        moves = [
            (kept[each.spec.replaces], each) for each in kept.values() if each.spec.replaces in kept
        ]
        is_in_use = model.name in fleet.demand or any(fleet.is_busy(r) for r, _ in displaced)
        is_in_use |= is_restarting
        kept_loaded = model.settings.replicas - bool(_lent_replica(model, fleet))
        return cls(max(kept_loaded, is_in_use), members, displaced, moves, stuck)

    @property
    def is_settled(self) -> bool:
        return not self.moves and all(each.is_ready for each in self.members)


def _why_displaced(model: Model, replica: Replica, fleet: Fleet) -> str | None:
    """Why a replica must go, in the past tense: its successor shows this as long as it runs."""
    if replica.spec.model_digest != model.digest:
        return "its settings or files changed"
    if replica.spec.config.context < (model.context or 0):
        return "the model's context grew"
    if replica.id == _lent_replica(model, fleet):
        return "`outrider bench` needed its memory"
    return why_place_is_lost(replica, fleet)


def _lent_replica(model: Model, fleet: Fleet) -> str:
    """The id of the replica whose memory a benchmark's copies take, if there is one."""
    copy = fleet.models.get(copy_name(model.name))
    return copy.bench.borrows if copy and copy.bench else ""


def why_place_is_lost(replica: Replica, fleet: Fleet) -> str | None:
    """What has become of one of its parts, or of its host or card, in the past tense."""
    for part in replica.spec.layout.all_parts(replica.host):
        name = part.host if part.host == replica.host else f"{part.host}, which held a part,"
        if (host := fleet.hosts.get(part.host)) is None:
            return f"{name} was removed"
        if host.state != "healthy":
            return f"{name} was {host.condition}"
        if card := lost_card(host, part.layout):
            return f"GPU {card} of {name} was lost"
    for remote in fleet.parts_of(replica):
        if not (remote.wanted or remote.status.failure):
            return f"its part on {remote.host} was stopped while {replica.host} was away"
    return None
