"""The live state: hosts, their connections and their replicas. It is held in memory only."""

from collections import ChainMap
from collections.abc import Callable, Mapping

from msgspec import structs

from outrider_proxy.fleet.hosts import Host, HostReading
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Demand, Fleet, Moves, Use
from outrider_proxy.ha.role import Role
from outrider_proxy.link.session import Session
from outrider_proxy.store.state import State


class Cluster:
    def __init__(self, state: State, policy: Policy, role: Role | None = None) -> None:
        self.role = role or Role(state)
        self.policy = policy
        self.sessions: dict[str, Session] = {}
        self.hosts = {
            name: Host(
                name,
                "offline" if name in state.clean_shutdowns.rows else "lost",
                HostReading(shared=name in state.shared.rows),
                is_awaited=name not in state.clean_shutdowns.rows,
            )
            for name in state.enrolments.rows
        }
        self.replicas: dict[str, Replica] = {}
        # The replicas' remote parts, by their own ids; and both together.
        self.parts: dict[str, Replica] = {}
        self.with_parts: Mapping[str, Replica] = ChainMap(self.replicas, self.parts)
        # By model name.
        self.moves: dict[str, Moves] = {}
        # Called after any change that routing or scheduling may care about.
        self.listeners: list[Callable[[], None]] = []
        self._state = state
        # Each host's replicas and parts by id, in the order of their start.
        self._by_host: dict[str, dict[str, Replica]] = {}
        self.role.begin()

    def snapshot(self, demand: Mapping[str, Demand], use: Mapping[str, Use]) -> Fleet:
        models, measurements = dict(self._state.models), self._state.measurements()
        hosts, replicas = dict(self.hosts), dict(self.replicas)
        moves, parts = dict(self.moves), dict(self.parts)
        drains = dict(self._state.drains.rows)
        return Fleet(hosts, models, replicas, demand, use, measurements, moves, parts, drains)

    def changed(self) -> None:
        for listener in self.listeners:
            listener()

    def update_host(self, name: str, **changes: object) -> Host:
        host = self.hosts[name] = structs.replace(self.hosts[name], **changes)
        return host

    def found_path(self, host: str, source: str, trouble: str) -> None:
        """Remember why a host cannot open a source that is a path, or "" if it can."""
        if known := self.hosts.get(host):
            self.update_host(host, paths=known.paths | {source: trouble})

    def replicas_on(self, host: str) -> list[Replica]:
        return list(self._by_host.get(host, {}).values())

    def put_replica(self, replica: Replica, **changes: object) -> None:
        replica = self._table(replica)[replica.id] = structs.replace(replica, **changes)
        self._by_host.setdefault(replica.host, {})[replica.id] = replica

    def remove_replica(self, replica: Replica) -> None:
        del self._table(replica)[replica.id], self._by_host[replica.host][replica.id]

    def update_all_parts(self, replica: Replica, **changes: object) -> set[str]:
        """Change every part of the replica that this is, or is a part of. Return their hosts."""
        main = self.replicas.get(replica.whole_id, replica)
        ids = (main.id, *(each.id for each in main.spec.layout.parts))
        parts = [self.with_parts[each] for each in ids if each in self.with_parts]
        for part in parts:
            self.put_replica(part, **changes)
        return {each.host for each in parts}

    def _table(self, replica: Replica) -> dict[str, Replica]:
        return self.parts if replica.spec.part_of else self.replicas
