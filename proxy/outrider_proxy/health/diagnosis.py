"""What explains a slow probe. Speed decides that something is wrong; sensors only say what."""

from collections.abc import Iterator, Mapping
from typing import Literal

from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import Device, Host
from outrider_proxy.fleet.measurements import Baseline
from outrider_proxy.fleet.replicas import Layout, Probe, Replica

# What the evidence points at: this model in this place, these devices, or the whole host.
Scope = Literal["combination", "host"] | tuple[str, ...]

_LOW_CLOCK = 0.5
_SPILL_MIB = 512
# An engine that drives a GPU keeps one core busy by waiting for it.
_ONE_CORE_AND_A_HALF = 150
# Shares of the CPU time that an engine needs: what it gets, and what it waits for.
_STARVED, _WAITING = 0.6, 0.5
# The threads of an engine on the CPU work in step, so one that waits holds up all the others.
_WAITING_THREAD = 0.25
_HOST_BUSY_PERCENT = 90


def versions(host: Host, replica: Replica) -> dict[str, str]:
    layout = replica.spec.layout
    build = host.build(layout.build) or host.server(layout.build)
    drivers = {d.driver_version or "" for d in host.reading.devices if d.id in layout.devices}
    found = {
        "driver": ", ".join(sorted(filter(None, drivers))),
        "runtime": replica.status.runtime,
        "engine": build.version if build else "",
    }
    return {part: version for part, version in found.items() if version}


def upgrades(host: Host, replica: Replica, baseline: Baseline | None) -> list[str]:
    now, then = versions(host, replica), baseline.versions if baseline else {}
    return [
        f"the {part} went from {then[part]} to {version}"
        for part, version in now.items()
        if then.get(part, version) != version
    ]


def diagnose(
    host: Host, replica: Replica, baseline: Baseline | None, hosts: Mapping[str, Host]
) -> tuple[Scope, str]:
    probe = replica.status.probe or Probe()
    causes = [f"the suspect is that {each}" for each in upgrades(host, replica, baseline)]
    for device in probe.devices:
        causes += symptoms(device)
    if cpu_symptom := starvation(host, replica) or _cpu_symptom(host, replica, probe):
        causes.append(cpu_symptom)
    for part in (each for each in replica.spec.layout.parts if each.host in hosts):
        causes += _part_symptoms(host, hosts[part.host], part.layout)
    scope: Scope = throttled(probe) or ("host" if starvation(host, replica) else "combination")
    return scope, "; ".join(causes) or "no sensor explains it"


def throttled(probe: Probe) -> tuple[str, ...]:
    return tuple(each.id for each in probe.devices if _throttling(each))


def starvation(host: Host, replica: Replica) -> str:
    """An explanation, if other programs kept the engine from the CPU during its latest probe."""
    probe = replica.status.probe or Probe()
    used, waited, cores = probe.engine_cpu_percent, probe.engine_wait_percent, _cores(host, replica)
    if used is None or probe.neighbours:
        return ""
    is_busy, is_short = is_cpu_busy(probe.host_cpu_percent), used < _STARVED * 100 * cores
    if replica.spec.layout.main.offload == "gpu":
        # It also uses little CPU while it waits for a slow GPU: only a wait for a core counts.
        is_starved = is_busy and is_short and (waited or 0) >= _WAITING * 100
    elif waited:
        is_starved = waited >= _WAITING_THREAD * 100 * (1 if is_busy else cores)
    else:
        # Not every system tells how long a thread has waited.
        is_starved = is_busy and is_short and not replica.spec.layout.parts
    return f"other programs hold the CPU: {_cpu_share(used, cores)}" if is_starved else ""


def is_cpu_busy(percent: float | None) -> bool:
    return (percent or 0) >= _HOST_BUSY_PERCENT


def _throttling(device: Device) -> list[str]:
    # Healthy cards hit their power cap whenever they are busy.
    return [each for each in device.sensors.throttle_reasons if each != "power_cap"]


def symptoms(device: Device) -> Iterator[str]:
    sensors, gpu = device.sensors, f"GPU {device.id}"
    if reasons := _throttling(device):
        heat = sensors.temperature_celsius
        degrees = f" at {heat:.0f} °C" if heat is not None else ""
        yield f"{gpu} is throttled ({', '.join(reasons).replace('_', ' ')}){degrees}"
    clock, top = sensors.clock_mhz, sensors.max_clock_mhz
    if clock is not None and top and clock < _LOW_CLOCK * top:
        yield f"{gpu} runs at {clock:,} of {top:,} MHz"
    if not device.integrated and (spilt := sensors.system_memory_used_mib or 0) > _SPILL_MIB:
        yield f"{spilt:,} MiB for {gpu} are in system memory"


def _part_symptoms(main: Host, host: Host, layout: Layout) -> Iterator[str]:
    """From the latest report of a remote part's host. Its clocks may be those of an idle card."""
    for device in filter(None, map(host.device, layout.devices)):
        if reasons := _throttling(device):
            why = ", ".join(reasons).replace("_", " ")
            yield f"GPU {device.id} of {host.name}, which holds a part, is throttled ({why})"
    if not layout.shares and is_cpu_busy(host.reading.cpu_percent):
        yield f"the CPU of {host.name}, which holds a part, is busy"
    if path := main.measured_path_to(host):
        yield f"a round trip to its part on {host.name} takes {figure(path.round_trip_ms)} ms"


def _cpu_symptom(host: Host, replica: Replica, probe: Probe) -> str:
    used, cores = probe.engine_cpu_percent, _cores(host, replica)
    if used is None or replica.spec.layout.parts:
        return ""
    if replica.spec.layout.offload != "gpu":
        return _cpu_share(used, cores) if used < _STARVED * 100 * cores else ""
    if used > _ONE_CORE_AND_A_HALF:
        return f"the engine keeps {used / 100:.1f} cores busy, so work falls to the CPU"
    return ""


def _cores(host: Host, replica: Replica) -> int:
    return 1 if replica.spec.layout.main.offload == "gpu" else max(1, host.reading.cpu_threads)


def _cpu_share(used: float, cores: int) -> str:
    return f"the engine gets {used / cores:.0f}% of the CPU time that it needs"
