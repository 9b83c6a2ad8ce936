"""Whether a replica on an attached server is as fast as it should be, and what its fault costs."""

from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.measurements import Baseline, Quarantine
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica, ReplicaFailure
from outrider_proxy.health.degradation import Slowdown, limit_for, solo_speed
from outrider_proxy.health.diagnosis import upgrades
from outrider_proxy.health.quarantine_policy import FORGIVEN_SECONDS

# Trying a server again costs a few probes, so it never waits long. Wrong output seldom passes.
_MOST_DOUBLINGS, _WRONG_OUTPUT_FACTOR = 1, 20


def judge(
    host: Host, replica: Replica, baseline: Baseline | None, policy: Policy
) -> Slowdown | None:
    """Its hardware is unknown, so it is held to its own usual speed and to what it admits."""
    probe = replica.status.probe
    if probe is None or not policy.degraded_below:
        return None
    speed = probe.speed if replica.degraded else solo_speed(probe)
    causes = [f"the suspect is that {each}" for each in upgrades(host, replica, baseline)]
    causes += filter(None, [admission(replica)])
    why = "; ".join(causes) or "the server does not say why"
    if baseline and speed < limit_for(replica, policy.degraded_below) * baseline.speed:
        usual = f"against its usual {figure(baseline.speed)}"
        verdict = f"it makes {figure(probe.speed)} tokens/s {usual}, and {why}"
        return Slowdown(
            speed, baseline.speed, speed / baseline.speed, "baseline", "combination", verdict
        )
    if is_off_its_gpu(host, replica) and not (baseline and baseline.accepted):
        verdict = f"it makes {figure(probe.speed)} tokens/s, and {why}, although its host has a GPU"
        return Slowdown(speed, speed, 1, "cpu", "combination", verdict)
    return None


def admission(replica: Replica) -> str:
    """What the server says of the model's memory, if that is not all on GPUs."""
    held = replica.status.attached
    if not held.ram_mib:
        return ""
    share = max(1, round(100 * held.ram_mib / (held.ram_mib + held.gpu_mib)))
    return f"the server says that {share}% of it is on the CPU"


def is_off_its_gpu(host: Host, replica: Replica) -> bool:
    server = host.server(replica.spec.layout.build)
    has_card = any(not each.integrated for each in host.reading.devices)
    return bool(server and server.is_local and has_card and replica.offload == "cpu")


def for_failure(
    host: Host,
    replica: Replica,
    failure: ReplicaFailure,
    earlier: Quarantine | None,
    policy: Policy,
    now: float,
) -> Quarantine:
    """The record of a failure. It closes the server only if trying again could fail at once."""
    assert replica.spec.attached
    url, revision = replica.spec.attached.url, replica.spec.attached.revision
    count = earlier.count + 1 if earlier and now - earlier.until < FORGIVEN_SECONDS else 1
    seconds = policy.quarantine_seconds * 2 ** min(count - 1, _MOST_DOUBLINGS)
    server = host.server(url)
    if failure.kind == "garbage":
        seconds *= _WRONG_OUTPUT_FACTOR
    elif (
        failure.kind == "files" or (server and server.problem) or (replica.ready_at and count == 1)
    ):
        seconds = 0
    place = (host.name, replica.spec.model, url, ())
    return Quarantine(
        *place, failure.message, now, now + seconds, count, failure.kind, software=revision
    )


def for_slowdown(replica: Replica, slowdown: Slowdown, now: float) -> Quarantine:
    """It closes nothing. The operator can accept the speed under its id."""
    place = (replica.host, replica.spec.model, replica.spec.layout.build, ())
    return Quarantine(
        *place,
        slowdown.verdict,
        now,
        now,
        kind="slow",
        speed_share=slowdown.share,
        needs_trial=True,
    )
