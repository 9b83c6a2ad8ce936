"""The fleet at one moment. What is unknown has no series."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import get_args

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outrider_proxy.fleet.hosts import Device, Host, HostState
from outrider_proxy.fleet.measurements import CPU, Quarantine, throughput_key
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica, ReplicaState
from outrider_proxy.fleet.snapshot import Demand, Fleet
from outrider_proxy.health import states
from outrider_proxy.health.degradation import baseline_key

Labels = Mapping[str, str]
# By the field that is read: the metric, its meaning, and the factor to a base unit.
Readings = Mapping[str, tuple[str, str, float]]

_MIB = 1 << 20
_DEVICE_STATES = ("healthy", "degraded", "frozen", "lost", "unusable", "suspect", "offline")
_HOST: Readings = {
    "cpu_percent": ("host_cpu_busy_ratio", "Of all cores.", 0.01),
    "ram_total_mib": ("host_memory_size_bytes", "RAM.", _MIB),
    "ram_free_mib": ("host_memory_free_bytes", "RAM that is available.", _MIB),
    "max_ram_mib": ("host_memory_limit_bytes", "Its --max-ram-mib.", _MIB),
    "disk_free_mib": ("host_disk_free_bytes", "Where downloads go.", _MIB),
}
_PATH: Readings = {
    "round_trip_ms": ("pool_path_round_trip_seconds", "Through a tunnel.", 0.001),
    "mbps": ("pool_path_bandwidth_bytes_per_second", "Towards the peer.", 1e6 / 8),
    "relayed": ("pool_path_relayed", "1 if it goes through a proxy.", 1),
}
_DEVICE: Readings = {
    "total_mib": ("device_memory_size_bytes", "GPU memory.", _MIB),
    "free_mib": ("device_memory_free_bytes", "GPU memory that is free.", _MIB),
    "peak_bandwidth_gbps": ("device_peak_bandwidth_bytes_per_second", "Nominal.", 1e9),
}
_SENSORS: Readings = {
    "busy_percent": ("device_busy_ratio", "Time spent computing.", 0.01),
    "memory_busy_percent": ("device_memory_busy_ratio", "Time spent on memory traffic.", 0.01),
    "clock_mhz": ("device_clock_hertz", "The core clock.", 1e6),
    "max_clock_mhz": ("device_max_clock_hertz", "The highest core clock.", 1e6),
    "memory_clock_mhz": ("device_memory_clock_hertz", "The memory clock.", 1e6),
    "power_watts": ("device_power_watts", "Power drawn.", 1),
    "power_limit_watts": ("device_power_limit_watts", "The power limit.", 1),
    "temperature_celsius": ("device_temperature_celsius", "The GPU's temperature.", 1),
    "ecc_corrected": ("device_ecc_corrected_errors", "As the driver counts them.", 1),
    "ecc_uncorrected": ("device_ecc_uncorrected_errors", "As the driver counts them.", 1),
    "pcie_generation": ("device_pcie_generation", "Of the link.", 1),
    "pcie_width": ("device_pcie_lanes", "Of the link.", 1),
    "system_memory_used_mib": ("device_system_memory_used_bytes", "RAM mapped for it.", _MIB),
}
_REPLICA: Readings = {
    "active": ("replica_active_requests", "Requests that it is serving.", 1),
    "tokens_per_second": ("replica_tokens_per_second", "Of a request that runs alone.", 1),
    "prompt_tokens_per_second": ("replica_prompt_tokens_per_second", "Reading a prompt.", 1),
}


class Gauges(Collector):
    def __init__(self, fleet: Fleet, now: float) -> None:
        self._fleet = fleet
        self._now = now
        self._families: dict[str, GaugeMetricFamily] = {}

    def collect(self) -> Iterable[Metric]:
        self._families = {}
        quarantines = states.quarantines(self._fleet, self._now)
        for host in self._fleet.hosts.values():
            self._host(host, [each for each in quarantines if each.host == host.name])
        for model in self._fleet.models.values():
            self._model(model)
        return self._families.values()

    def _host(self, host: Host, quarantines: list[Quarantine]) -> None:
        labels = {"host": host.name}
        state = states.of_host(self._fleet, host, quarantines)
        self._state("host", labels, state, (*get_args(HostState), "reconnecting"))
        self._set("host_quarantines", "Quarantines in force.", labels, len(quarantines))
        self._bandwidth("host_cpu", labels, throughput_key(host.name, CPU))
        # A silent host's last report is out of date, so it gives no readings.
        is_reporting = not host.is_away and host.state != "frozen"
        if is_reporting:
            self._set("host_info", "Always 1.", labels | {"version": host.version}, 1)
            self._read(_HOST, labels, host.reading)
            for path in host.reading.pool.paths if host.reading.pool else ():
                to = labels | {"peer": path.host}
                self._set("pool_path_up", "1 while a tunnel gets there.", to, not path.problem)
                if not path.problem:
                    self._read(_PATH, to, path)
            for server in host.reading.attached:
                at = labels | {"url": server.url}
                self._set("attached_up", "1 while it can be used.", at, not server.problem)
                about = {"kind": server.kind, "version": server.version}
                self._set("attached_info", "Always 1.", at | about, 1)
        for device in host.reading.devices:
            named = labels | {"device": device.id}
            state = states.of_device(self._fleet, host, device, quarantines)
            self._state("device", named, state, _DEVICE_STATES)
            about = {"name": device.name, "vendor": device.vendor}
            about["driver"] = device.driver_version or ""
            self._set("device_info", "Always 1.", named | about, 1)
            self._bandwidth("device", named, throughput_key(host.name, device.id))
            if is_reporting:
                self._sensors(named, device)

    def _sensors(self, labels: Labels, device: Device) -> None:
        age, sensors = device.reading_age_seconds, device.sensors
        self._set("device_reading_age_seconds", "Since its sensors answered.", labels, age)
        if device.is_stale:
            return
        self._read(_DEVICE, labels, device)
        self._read(_SENSORS, labels, sensors)
        for reason in set(sensors.throttle_reasons):
            self._set("device_throttled", "1 while it is.", {**labels, "reason": reason}, 1)
        if sensors.xids:
            self._set("device_last_xid", "NVIDIA's latest error number.", labels, sensors.xids[-1])

    def _model(self, model: Model) -> None:
        fleet, labels = self._fleet, {"model": model.name}
        waiting = fleet.demand.get(model.name, Demand()).waiting
        self._set("model_queued_requests", "Requests that wait for a slot.", labels, waiting)
        self._set("model_wanted_replicas", "Its --replicas.", labels, model.settings.replicas)
        replicas = fleet.replicas_by_model.get(model.name, ())
        counts = Counter(each.status.state if each.wanted else "stopping" for each in replicas)
        for state in get_args(ReplicaState):
            self._set("model_replicas", "By state.", labels | {"state": state}, counts[state])
        for replica in replicas:
            if replica.status.state == "ready":
                self._replica(model, replica)

    def _replica(self, model: Model, replica: Replica) -> None:
        host, layout = self._fleet.hosts[replica.host], replica.spec.layout
        labels = {"model": model.name, "host": host.name, "replica": replica.id}
        place = {"engine": layout.build, "devices": ",".join(layout.devices)}
        self._set("replica_info", "Always 1.", labels | place | {"offload": replica.offload}, 1)
        for name, held in layout.by_host(host.name).items():
            part = labels | {"part_host": name, "devices": ",".join(held.devices)}
            self._set("replica_part_layers", "The layers on each of its hosts.", part, held.layers)
        self._set("replica_slots", "Requests at once.", labels, replica.spec.config.slots)
        self._read(_REPLICA, labels, replica.status)
        if replica.spec.attached:
            others = replica.status.attached.other_requests
            self._set("replica_other_requests", "Of its server's other clients.", labels, others)
        usual = self._fleet.measurements.baselines.get(baseline_key(model.files_id, host, replica))
        if usual:
            name = "replica_baseline_tokens_per_second"
            self._set(name, "Its usual speed in this place.", labels, usual.speed)

    def _bandwidth(self, part: str, labels: Labels, key: str) -> None:
        if found := self._fleet.measurements.throughputs.get(key):
            name = f"{part}_bandwidth_bytes_per_second"
            self._set(name, "Weights read while generating.", labels, found.bandwidth_gbps * 1e9)

    def _state(self, part: str, labels: Labels, state: str, possible: Iterable[str]) -> None:
        for each in dict.fromkeys([*possible, state]):
            named = {**labels, "state": each}
            self._set(f"{part}_state", "1 for the present state.", named, each == state)

    def _read(self, readings: Readings, labels: Labels, source: object) -> None:
        for field, (name, meaning, factor) in readings.items():
            if (value := getattr(source, field)) is not None:
                self._set(name, meaning, labels, value * factor)

    def _set(self, name: str, meaning: str, labels: Labels, value: float) -> None:
        if name not in self._families:
            self._families[name] = GaugeMetricFamily(f"outrider_{name}", meaning, labels=[*labels])
        self._families[name].add_metric([*labels.values()], value)
