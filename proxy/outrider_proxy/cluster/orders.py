"""Turns the scheduler's decisions into orders, and sends them to the agents."""

import secrets

from msgspec import structs

from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.model_status import ModelStatusWriter
from outrider_proxy.fleet.replicas import Replica, ReplicaSpec, ReplicaStatus
from outrider_proxy.scheduling import moves
from outrider_proxy.scheduling.actions import Start, Stop
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import State


class Orders:
    def __init__(self, state: State, cluster: Cluster, events: EventLog) -> None:
        self._state = state
        self._cluster = cluster
        self._events = events
        self._model_status = ModelStatusWriter(state, cluster, events)

    def start(self, action: Start) -> None:
        model = self._state.models[action.model]
        assert model.manifest is not None
        if not action.attached:
            self._model_status.choose_context(model, action.config.context)
        # Engine arguments, such as a RoPE scale, can change what the same files answer.
        usual = None if model.settings.engine_args else self._state.outputs.rows.get(model.files_id)
        replica_id = secrets.token_hex(6)
        quarantines = [
            each
            for each in self._state.quarantines.rows.values()
            if each.applies(action.host, model.name, action.layout)
        ]
        spec = ReplicaSpec(
            id=replica_id,
            model=model.name,
            model_digest=model.digest,
            manifest=model.manifest,
            config=action.config,
            layout=action.layout.with_part_ids(replica_id),
            chat_template=model.settings.chat_template,
            engine_args=model.settings.engine_args,
            reason=action.reason,
            replaces=action.replaces,
            trial=not action.attached and any(each.needs_trial for each in quarantines),
            may_postpone_probes=action.is_awaited and not quarantines,
            usual_output=usual.output if usual and not action.attached else "unknown",
            attached=action.attached,
        )
        replica = Replica(action.host, spec, ReplicaStatus(spec.id))
        for each in replica.with_parts():
            self._cluster.put_replica(each)
        if (moved := self._cluster.moves.get(model.name)) and moved.is_restarting:
            self._cluster.moves[model.name] = structs.replace(moved, is_restarting=False)
        message = f"starting {replica.describe()}: {spec.reason}"
        self._events.about(replica, "replica_placed", message)
        self.send_all(spec.layout.hosts(action.host))

    def stop(self, action: Stop) -> None:
        cluster = self._cluster
        replica = cluster.with_parts[action.replica]
        model = replica.spec.model
        hosts = cluster.update_all_parts(replica, wanted=False, evacuating=action.evacuate)
        if action.restart:
            moved = moves.counted(cluster.moves.get(model), cluster.policy, self._events.clock())
            cluster.moves[model] = structs.replace(moved, is_restarting=True)
        if successor := cluster.replicas.get(action.successor):
            origin = f"{replica.host} ({replica.spec.layout.describe()})"
            message = f"{successor.describe()} has taken over from {origin}: {action.reason}"
            self._events.about(successor, "replica_moved", message, origin=replica.host)
        else:
            message = f"stopping {replica.describe()}: {action.reason}"
            self._events.about(replica, "replica_stopping", message)
        self._model_status.grow_context(model)
        self.send_all(hosts)

    def send_all(self, hosts: set[str]) -> None:
        for host in sorted(hosts):
            self.send(host)

    def send(self, host: str) -> None:
        """Tell a host every replica that it should run. Only the leader does."""
        cluster = self._cluster
        if cluster.role.is_leading:
            specs = [each.spec for each in cluster.replicas_on(host) if each.wanted]
            cluster.sessions[host].order(cluster.role.epoch, specs)
