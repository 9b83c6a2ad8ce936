"""The replicas that take requests, each with the requests that this proxy has on it."""

import math

from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.health.degradation import Fitness, fitness, lost_card
from outrider_proxy.routing.early_moves import move_cheap_streams
from outrider_proxy.routing.replica_load import ReplicaLoad, speed_of
from outrider_proxy.routing.request_stats import RequestStats
from outrider_proxy.routing.requirements import Requirements

# A stream that moves has its prompt read again, so it leaves a slow replica only for this gain.
_WORTH_MOVING = 1.5


class ReplicaPool:
    """Follows the cluster. Its counts of requests are only hints: the agents have the true ones."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By replica id: every replica that has taken requests and is not gone.
        self._loads: dict[str, ReplicaLoad] = {}
        # By model: the replicas that take requests now.
        self._serving: dict[str, list[ReplicaLoad]] = {}

    def __contains__(self, replica_id: object) -> bool:
        return replica_id in self._cluster.replicas

    def serves(self, model: str) -> bool:
        return model in self._serving

    def replicas_of(self, model: str) -> list[Replica]:
        """All of a model's replicas, also those that start or stop."""
        return [each for each in self._cluster.replicas.values() if each.spec.model == model]

    def in_flight(self) -> dict[str, int]:
        return {key: len(load.held) for key, load in self._loads.items()}

    def candidates(self, model: str, requirements: Requirements | None = None) -> list[ReplicaLoad]:
        """The replicas that a request may choose from; none, unless one has a free slot."""
        loads = self._serving.get(model, [])
        if requirements:
            loads = [each for each in loads if requirements.are_met_by(each.replica)]
        if not (free := with_free_slots(loads)):
            return []
        for load in loads:
            load.from_other_proxies = self._others_on(load.replica)
            for peer in self._cluster.role.peers.values():
                if use := peer.use.get(load.replica.id):
                    load.from_other_proxies += use.in_flight
        # An unhealthy replica yields to a free healthy one even if it is on record as faster: its
        # speed may date from before it lost a card.
        return [
            load
            for load in loads
            if not load.is_unhealthy or all(e.is_unhealthy or e.speed < load.speed for e in free)
        ]

    def refresh(self) -> None:
        """Catch up with the cluster, and move requests off the replicas that are in trouble."""
        cluster, replicas = self._cluster, self._cluster.replicas
        self._loads = {k: v for k, v in self._loads.items() if k in replicas or v.held}
        stats = {load.replica.spec.model: load.stats for load in self._loads.values()}
        self._serving = {}
        for replica in replicas.values():
            fit, model = fitness(cluster.hosts[replica.host], replica), replica.spec.model
            if fit != Fitness.UNFIT and (relay := cluster.sessions[replica.host].relay):
                if (load := self._loads.get(replica.id)) is None:
                    load = ReplicaLoad(replica, relay, stats.setdefault(model, RequestStats()))
                load.follow(replica, relay)
                load.is_unhealthy, self._loads[replica.id] = fit == Fitness.UNHEALTHY, load
                self._serving.setdefault(model, []).append(load)
        for loads in self._serving.values():
            loads[:] = [each for each in loads if not each.replica.status.silent] or loads
        for key, load in self._loads.items():
            if load.held and key in replicas:
                self._evacuate(replicas[key], load)

    def _others_on(self, replica: Replica) -> int:
        """The requests of an attached server's other clients, as of the latest report."""
        return self._cluster.replicas.get(replica.id, replica).status.attached.other_requests

    def _evacuate(self, replica: Replica, load: ReplicaLoad) -> None:
        """Move as many requests off a replica that is in trouble as better ones have room for."""
        host = self._cluster.hosts[replica.host]
        others = self._serving.get(replica.spec.model, ())
        if host.state == "frozen":
            code, room = "host_frozen", math.inf if others else 0
        elif replica.status.stalled:
            code, room = "engine_stalled", math.inf if others else 0
        elif replica.status.failure:
            # The agent ends these requests itself, and only its error counts a crash against one.
            return
        elif replica.status.silent:
            move_cheap_streams(load, others)
            return
        elif replica.evacuating or host.leaving or lost_card(host, replica.spec.layout):
            code, room = "moved", sum(each.free_slots for each in others if not each.is_unhealthy)
        elif replica.degraded:
            worth_it = _WORTH_MOVING * speed_of(replica)
            faster = (each for each in others if not each.is_unhealthy and each.speed > worth_it)
            code, room = "moved", sum(each.free_slots for each in faster)
        else:
            return
        for slot in load.held:
            if room > 0 and slot.leave(code, f"The replica on {host.name} could not go on."):
                room -= 1


def with_free_slots(loads: list[ReplicaLoad]) -> list[ReplicaLoad]:
    return [each for each in loads if each.free_slots]
