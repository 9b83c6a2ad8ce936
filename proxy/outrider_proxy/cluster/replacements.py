"""Records that a model runs again after a fault took its replica, so the two can be connected."""

from collections.abc import Iterable

from outrider_proxy.cluster import effects
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.store.event_log import EventLog

# A later start is an ordinary load.
_REMEMBERED_SECONDS = 3600


class ReplacementRecorder:
    def __init__(self, cluster: Cluster, events: EventLog) -> None:
        self._cluster = cluster
        self._events = events
        # By model and host: the latest replica that was lost there, and when.
        self._losses: dict[tuple[str, str], tuple[Replica, float]] = {}

    def follow(self, effect: effects.Effect) -> None:
        match effect:
            case effects.ReplicasLost(replicas):
                self._lost(each for each in replicas if each.wanted)
            case effects.ReplicaFailed() | effects.PartFailed() | effects.SpanFailed():
                self._lost([effect.replica])
            case effects.ReplicaReady(replica):
                self._ready(replica)

    def _lost(self, replicas: Iterable[Replica]) -> None:
        now = self._events.clock()
        self._losses = {
            key: loss for key, loss in self._losses.items() if now - loss[1] < _REMEMBERED_SECONDS
        }
        for replica in replicas:
            whole = self._cluster.replicas.get(replica.whole_id, replica)
            if whole.ready_at is not None:
                self._losses[whole.spec.model, whole.host] = whole, now

    def _ready(self, replica: Replica) -> None:
        if replica.spec.replaces:
            return
        now = self._events.clock()
        keys = [key for key in self._losses if key[0] == replica.spec.model]
        for key in sorted(keys, key=lambda each: self._losses[each][0].id != replica.id):
            lost, when = self._losses.pop(key)
            if lost.id == replica.id:
                # It has come back with its host.
                return
            if now - when < _REMEMBERED_SECONDS and not self._serves(lost):
                message = f"{replica.describe()} replaces the replica that was lost on {lost.host}"
                self._events.about(replica, "replica_replaced", message, origin=lost.host)
                return

    def _serves(self, replica: Replica) -> bool:
        present, hosts = self._cluster.replicas.get(replica.id), self._cluster.hosts
        names = replica.spec.layout.hosts(replica.host)
        are_there = all(n in hosts and hosts[n].state in ("healthy", "draining") for n in names)
        return bool(present and present.is_ready and are_there)
