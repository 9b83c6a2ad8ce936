"""Verdicts on a replica, from how its status differs from the one before. They write nothing."""

from collections.abc import Mapping

from msgspec import structs

from outrider_proxy.cluster import effects
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.measurements import Measurements
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica, ReplicaStatus
from outrider_proxy.health import attached, degradation
from outrider_proxy.store.state import State


def judge(
    state: State,
    hosts: Mapping[str, Host],
    before: Replica,
    status: ReplicaStatus,
    policy: Policy,
    now: float,
) -> tuple[Replica, list[effects.Effect]]:
    """Return the replica as it is with this status, and what the leader should record."""
    host = hosts[before.host]
    replica, was = structs.replace(before, status=status), before.status
    workload = workload_of(state, replica)
    found: list[effects.Effect] = []
    if workload and status.checksums:
        found.append(effects.FilesHashed(workload.model, status.checksums))
    if status.failure:
        if was.failure is None or was.failure.kind != status.failure.kind:
            found.append(effects.ReplicaFailed(replica, status.failure, was.state != "pending"))
        return structs.replace(replica, wanted=False, evacuating=True), found
    if status.stalled != was.stalled:
        found.append(effects.StallChanged(replica))
    if status.state != "ready":
        return structs.replace(replica, wanted=replica.wanted and status.state != "stopping"), found
    if replica.spec.part_of:
        return structs.replace(replica, ready_at=replica.ready_at or now), found
    if is_new := was.state != "ready":
        replica = structs.replace(replica, ready_at=now)
        found.append(effects.ReplicaReady(replica))
    if status.postponed or (not is_new and status.probe == was.probe):
        return replica, found
    is_new = is_new or was.postponed is not None
    model = state.models.get(replica.spec.model)
    if replica.spec.attached and model and model.digest == replica.spec.model_digest:
        usual = state.baselines.rows.get(degradation.baseline_key(model.files_id, host, replica))
        slowdown = attached.judge(host, replica, usual, policy)
        found.append(effects.AttachedJudged(replica, model, slowdown))
        replica = structs.replace(replica, degraded=slowdown.verdict if slowdown else "")
    elif workload:
        known = Measurements(throughputs=state.throughputs.rows, baselines=state.baselines.rows)
        key = degradation.baseline_key(workload.model.files_id, host, replica)
        starved = degradation.starved(host, replica, known.baselines.get(key), policy)
        replica = structs.replace(replica, starved=starved)
        slowdown = degradation.judge(workload, host, replica, known, policy, hosts)
        found.append(effects.SpeedJudged(replica, workload, slowdown, is_new))
        replica = structs.replace(replica, degraded=slowdown.verdict if slowdown else "")
    # The probe that a replica brings along to a restarted proxy may be older than the fault.
    if was.state != "pending" or replica.spec.trial:
        found.append(effects.ProbePassed(replica))
    return replica, found


def is_speed_accepted(state: State, host: Host, replica: Replica) -> bool:
    """Whether the operator has accepted a speed that the replica reaches."""
    model, probe = state.models.get(replica.spec.model), replica.status.probe
    key = degradation.baseline_key(model.files_id, host, replica) if model else ""
    baseline = state.baselines.rows.get(key)
    return bool(baseline and probe and baseline.accepted and baseline.speed <= probe.speed)


def workload_of(state: State, replica: Replica) -> Workload | None:
    """Return what the replica runs, or None if that is unknown or the model has changed."""
    model = state.models.get(replica.spec.model)
    if model and model.digest == replica.spec.model_digest and not replica.spec.attached:
        return Workload(model, replica.spec.config)
    return None
