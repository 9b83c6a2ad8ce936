"""Whether a replica is as fast as it should be."""

import enum
from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from outrider_proxy.estimate import from_reports, gpu_ratings
from outrider_proxy.estimate.workload import MIB, Workload
from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.measurements import (
    CPU,
    Baseline,
    Measurements,
    speed_key,
    throughput_key,
)
from outrider_proxy.fleet.models import digest_of
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Layout, Probe, Replica
from outrider_proxy.health.diagnosis import Scope, diagnose, starvation, versions

# A degraded replica has recovered once it is this far above the limit.
_RECOVERY, _CLEAR_OF_CPU = 1.5, 1.2
# The limit is lowered by this factor against a card's rating, and more so with experts, or where
# the card's name tells little.
_CLASS_LENIENCY, _ROUGH_LENIENCY = 0.6, 0.3
# Sharing its cores is no fault of an engine's, until it gets less than this of the time it wants.
_LEAST_CPU_SHARE = 0.3
# A probe that is this much faster than an accepted speed replaces it.
_CLEARLY_FASTER = 1.2
# A baseline rises by this share of a gain. It never falls, or a slow decline would be the norm.
_RISE, _WORTH_STORING, _AS_FAST = 0.3, 1.02, 0.85


class Fitness(enum.IntEnum):
    FIT = 0
    # It serves when no better replica can.
    UNHEALTHY = 1
    # It gets no requests, and those that it has should leave.
    UNFIT = 2


class Slowdown(Struct, frozen=True):
    speed: float
    expected: float
    # The share that it reaches of the speed that placement takes the place to have.
    share: float
    # "baseline", "twins", "class" or "cpu".
    against: str
    scope: Scope
    # One sentence: both speeds, and what explains the gap.
    verdict: str


class _Reference(Struct, frozen=True):
    """A speed that a probe is compared with."""

    name: str
    speed: float
    # The share of it below which a replica is degraded.
    limit: float
    phrase: str
    # What the place should reach, where `speed` is only a floor.
    potential: float = 0


def fitness(host: Host, replica: Replica) -> Fitness:
    if not replica.is_ready or replica.status.stalled or host.state == "frozen" or host.leaving:
        return Fitness.UNFIT
    return (
        Fitness.UNHEALTHY
        if replica.degraded or lost_card(host, replica.spec.layout)
        else Fitness.FIT
    )


def lost_card(host: Host, layout: Layout) -> str | None:
    devices = (host.device(each) for each in layout.devices)
    return next((each.id for each in devices if each and each.fault), None)


def solo_speed(probe: Probe) -> float:
    """What the probe would have made without the neighbours that shared its card."""
    return probe.speed * (1 + probe.neighbours)


def twin_key(files_id: str, host: Host, replica: Replica) -> str:
    """A key that is equal for the same model, laid out alike on the same kinds of hardware."""
    layout, config, reading = replica.spec.layout, replica.spec.config, host.reading
    if attached := replica.spec.attached:
        return digest_of(files_id, host.name, attached.url, attached.model, attached.revision)
    build = host.build(layout.build)
    return digest_of(
        *(files_id, config.kv_type, config.flash_attention, config.pooling),
        build and (build.kind, build.backend),
        sorted(each.name for each in reading.devices if each.id in layout.devices),
        (layout.cpu_layers, layout.cpu_expert_layers),
        layout.offload != "gpu" and (reading.cpu_name, reading.cpu_threads),
        *filter(None, (*replica.spec.engine_args, config.draft)),
        *([host.name, layout.combination] if layout.parts else ()),
    )


def baseline_key(files_id: str, host: Host, replica: Replica) -> str:
    """The key of a replica's baseline. Another card or number of threads starts a new one."""
    place = speed_key(files_id, host.name, replica.spec.layout)
    return f"{place} {twin_key(files_id, host, replica)}"


def judge(
    workload: Workload,
    host: Host,
    replica: Replica,
    measurements: Measurements,
    policy: Policy,
    hosts: Mapping[str, Host] | None = None,
) -> Slowdown | None:
    """How far the replica's latest probe falls short, or None if it is fast enough."""
    probe = replica.status.probe
    if probe is None or not policy.degraded_below:
        return None
    baseline = measurements.baselines.get(baseline_key(workload.model.files_id, host, replica))
    # A speed that is scaled up for neighbours is too rough to prove a recovery.
    speed = probe.speed if replica.degraded else solo_speed(probe)
    cpu_share = 1 if replica.degraded else _cpu_share(host, replica, probe)
    for reference in _references(workload, host, replica, baseline, measurements, policy):
        if speed < limit_for(replica, reference.limit) * reference.speed * cpu_share:
            scope, causes = diagnose(host, replica, baseline, hosts or {})
            against = reference.phrase.format(figure(reference.speed))
            verdict = f"it makes {figure(probe.speed)} tokens/s {against}, and {causes}"
            share = speed / max(reference.speed, reference.potential)
            return Slowdown(speed, reference.speed, share, reference.name, scope, verdict)
    return None


def limit_for(replica: Replica, limit: float) -> float:
    """The share of a speed that it must reach. It is higher for one that is to recover."""
    return min(limit * _RECOVERY, max(limit, 0.9)) if replica.degraded else limit


def starved(host: Host, replica: Replica, baseline: Baseline | None, policy: Policy) -> str:
    """An explanation, if other programs' use of the CPU keeps the replica well below its speed."""
    probe, cause = replica.status.probe, starvation(host, replica)
    if not (probe and baseline and cause and probe.speed < policy.degraded_below * baseline.speed):
        return ""
    usual = f"against its usual {figure(baseline.speed)}"
    return f"it makes {figure(probe.speed)} tokens/s {usual}, and {cause}"


def raised_baseline(
    files_id: str, host: Host, replica: Replica, earlier: Baseline | None, now: float
) -> Baseline | None:
    """The baseline after a healthy probe, if that changes it."""
    probe = replica.status.probe
    if probe is None or probe.speed <= 0:
        return None
    current = versions(host, replica)
    if earlier is None or (earlier.accepted and probe.speed > _CLEARLY_FASTER * earlier.speed):
        return Baseline(probe.speed, now, current, twin_key(files_id, host, replica))
    speed = earlier.speed + _RISE * max(0, probe.speed - earlier.speed)
    is_proven = current != earlier.versions and probe.speed >= _AS_FAST * earlier.speed
    if is_proven or speed > _WORTH_STORING * earlier.speed:
        return structs.replace(earlier, speed=speed, time=now, versions=current)
    return None


def _cpu_share(host: Host, replica: Replica, probe: Probe) -> float:
    """The share of its usual speed that other programs' use of the CPU leaves an engine there."""
    if replica.spec.layout.offload == "gpu" or not starvation(host, replica):
        return 1
    used = probe.engine_cpu_percent or 0
    share = used / (used + (probe.engine_wait_percent or 0) or 1)
    return share if share >= _LEAST_CPU_SHARE else 1


def _references(
    workload: Workload,
    host: Host,
    replica: Replica,
    baseline: Baseline | None,
    measurements: Measurements,
    policy: Policy,
) -> Iterator[_Reference]:
    limit, layout = policy.degraded_below, replica.spec.layout
    if baseline:
        yield _Reference("baseline", baseline.speed, limit, "against its usual {}")
    speed = replica.status.tokens_per_second
    is_comparable = (
        layout.offload == "gpu" and speed and from_reports.is_bandwidth_bound(workload, speed)
    )
    if not is_comparable or layout.parts or (baseline and baseline.accepted):
        return

    key = twin_key(workload.model.files_id, host, replica)
    if twins := [each.speed for each in measurements.baselines.values() if each.twin_key == key]:
        yield _Reference("twins", max(twins), limit, "where the same kind of card makes {}")

    gigabytes = workload.whole.read[-1] * MIB / 1e9
    devices = [each for each in host.reading.devices if each.id in layout.devices]
    ratings = [
        gpu_ratings.rate(each.name, each.integrated, each.peak_bandwidth_gbps) for each in devices
    ]
    rated = min((each.bandwidth_gbps for each in ratings), default=0) / gigabytes
    cpu = measurements.throughputs.get(throughput_key(host.name, CPU))
    if cpu and not any(each.integrated for each in devices):
        on_cpu = cpu.bandwidth_gbps / gigabytes
        card = from_reports.achieved(workload, replica.status, 0)
        if from_reports.is_slower(workload, card, cpu):
            both = f"where its class should make {figure(rated)} and the host's CPU {{}}"
            yield _Reference("cpu", on_cpu, _CLEAR_OF_CPU if replica.degraded else 1, both, rated)

    phrase = "where its class should make {}"
    on_cpu = (cpu or gpu_ratings.rate_cpu(host.reading.cpu_threads)).bandwidth_gbps / gigabytes
    if (speed or 0) < on_cpu:
        phrase += f" and the host's CPU about {figure(on_cpu)}"
    is_vague = any(each.integrated or each.virtual_slice for each in devices)
    is_rough = workload.has_experts or is_vague or any(map(gpu_ratings.is_guess, ratings))
    leniency = _ROUGH_LENIENCY if is_rough else _CLASS_LENIENCY
    yield _Reference("class", rated, limit * leniency, phrase)
