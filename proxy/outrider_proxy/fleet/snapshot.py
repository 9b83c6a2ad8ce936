"""Everything that a scheduling decision may look at, at one moment."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.measurements import Measurements, Quarantine
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica


class Demand(Struct, frozen=True):
    """One model's queue."""

    waiting: int = 0
    # Since when the queue has not been empty.
    queued_since: float = 0
    # Since when requests have waited with none getting a slot.
    unserved_since: float = 0


class KeepAlive(Struct, frozen=True):
    """How long a client wants a replica to stay loaded unused. The latest counts."""

    at: float = 0
    idle_seconds: float | None = None


class Use(Struct, frozen=True):
    """One replica's traffic."""

    in_flight: int = 0
    last_used: float = 0
    keep_alive: KeepAlive = KeepAlive()


class Moves(Struct, frozen=True):
    """One model's latest attempts to move."""

    last_at: float
    in_a_row: int = 1
    # Its replica was stopped in order to start in a better place, and has yet to.
    is_restarting: bool = False


def is_stuck(replica: Replica) -> bool:
    """Whether it is a start that shows no sign of life."""
    return replica.status.stalled and replica.ready_at is None


class Fleet(Struct, frozen=True, dict=True):
    hosts: Mapping[str, Host] = {}
    models: Mapping[str, Model] = {}
    replicas: Mapping[str, Replica] = {}
    # By model name; only for models that have requests waiting.
    demand: Mapping[str, Demand] = {}
    # By replica id.
    use: Mapping[str, Use] = {}
    measurements: Measurements = Measurements()
    # By model name.
    moves: Mapping[str, Moves] = {}
    # The remote parts of replicas, by their own ids.
    parts: Mapping[str, Replica] = {}
    # When the operator drained each host. That lasts through any state of the host.
    drains: Mapping[str, float] = {}

    @cached_property
    def replicas_by_host(self) -> Mapping[str, list[Replica]]:
        """Remote parts included."""
        grouped = defaultdict(list)
        for replica in (*self.replicas.values(), *self.parts.values()):
            grouped[replica.host].append(replica)
        return dict(grouped)

    @cached_property
    def replicas_by_model(self) -> Mapping[str, list[Replica]]:
        grouped = defaultdict(list)
        for replica in self.replicas.values():
            grouped[replica.spec.model].append(replica)
        return dict(grouped)

    @cached_property
    def awaiting_a_test(self) -> Mapping[str, list[Quarantine]]:
        """By host: suspect cards, and places whose quarantine was lifted."""
        grouped = defaultdict(list)
        for quarantine in self.measurements.quarantines.values():
            if quarantine.retest_at is not None and quarantine.host in self.hosts:
                grouped[quarantine.host].append(quarantine)
        return dict(grouped)

    def whole(self, replica: Replica) -> Replica:
        """The replica that a remote part belongs to, if that is known; or else itself."""
        return self.replicas.get(replica.whole_id, replica) if replica.spec.part_of else replica

    def parts_of(self, replica: Replica) -> list[Replica]:
        """Its remote parts, as far as their hosts are connected and report them."""
        return [self.parts[each.id] for each in replica.spec.layout.parts if each.id in self.parts]

    def is_busy(self, replica: Replica) -> bool:
        replica = self.whole(replica)
        return bool(replica.status.active or self.use.get(replica.id, Use()).in_flight)

    def last_used(self, replica: Replica) -> float:
        return max(self.use.get(replica.id, Use()).last_used, replica.ready_at or 0)

    def idle_seconds(self, replica: Replica) -> float:
        asked = self.use.get(replica.id, Use()).keep_alive.idle_seconds
        return self.models[replica.spec.model].settings.idle_seconds if asked is None else asked
