"""The state of a host, a card or a replica, in the one word that people are shown."""

from outrider_proxy.fleet.hosts import Device, Host
from outrider_proxy.fleet.measurements import Quarantine
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet

_STATE_OF_CAUSE = {"lost": "lost", "frozen": "frozen", "wedged": "frozen", "no_kernels": "unusable"}


def quarantines(fleet: Fleet, now: float) -> list[Quarantine]:
    """The quarantines that are shown: those in force, and those of whole cards not tested since."""
    return [
        each
        for each in fleet.measurements.quarantines.values()
        if each.host in fleet.hosts and each.kind != "unreliable"
        if each.holds(now)
        or (each.needs_trial and each.model is None and each.devices and each.retest_at is None)
    ]


def blames_cards(quarantine: Quarantine) -> bool:
    return bool(quarantine.devices) and (quarantine.model is None or quarantine.kind == "slow")


def of_host(fleet: Fleet, host: Host, quarantines: list[Quarantine]) -> str:
    """The host's state, given its own quarantines."""
    if host.is_excused:
        return "offline"
    if host.state != "healthy":
        return host.condition
    is_slow = any(each.degraded for each in fleet.replicas_by_host.get(host.name, ()))
    # A card that no engine can use is a lasting fact of many a sound host.
    cards = {of_device(fleet, host, each, quarantines) for each in host.reading.devices}
    has_faulty_card = bool(cards - {"healthy", "unusable"})
    has_slow_place = any(quarantine.kind == "slow" for quarantine in quarantines)
    return "degraded" if is_slow or has_faulty_card or has_slow_place else "healthy"


def of_drain(fleet: Fleet, host: Host) -> str | None:
    """How far the operator's drain has come, whatever else the host's state is."""
    if host.name not in fleet.drains:
        return None
    return "draining" if fleet.replicas_by_host.get(host.name) else "drained"


def of_device(fleet: Fleet, host: Host, device: Device, quarantines: list[Quarantine]) -> str:
    if host.is_excused or host.state == "offline":
        return "offline"
    if host.is_away or host.state == "frozen":
        return "frozen" if host.state == "frozen" else "lost"
    replicas = [
        each
        for each in fleet.replicas_by_host.get(host.name, ())
        if device.id in each.spec.layout.devices
    ]
    if any(each.status.failure and each.status.failure.kind == "wedged" for each in replicas):
        return "frozen"
    if device.fault:
        return "lost"
    if device.is_stale or any(each.status.stalled for each in replicas):
        return "frozen"
    if device.undriven:
        return "unusable"
    for quarantine in quarantines:
        if device.id in (quarantine.devices or ()) and blames_cards(quarantine):
            return _STATE_OF_CAUSE.get(quarantine.kind, "degraded")
    if any(each.degraded for each in replicas):
        return "degraded"
    untested = fleet.awaiting_a_test.get(host.name, ())
    is_suspect = any(device.id in (q.devices or ()) and blames_cards(q) for q in untested)
    return "suspect" if is_suspect else "healthy"


def of_replica(host: Host, replica: Replica) -> str:
    if host.is_excused:
        return "offline"
    if replica.status.stalled or host.state == "frozen":
        return "frozen"
    return "degraded" if replica.degraded else "healthy"
