"""Hosts and their GPUs. `host.proto` describes the fields that agents report."""

from functools import cached_property
from typing import Literal

from msgspec import Struct

from outrider_proxy.fleet.attached import AttachedServer

HostState = Literal["healthy", "degraded", "frozen", "lost", "draining", "offline"]

_STALE_SECONDS = 10


# Readings are replaced every second and can be in no cycle, so `gc=False` hides them from the
# collector. In a large fleet they would be most of its work, during which every stream stops.
class Sensors(Struct, frozen=True, gc=False):
    busy_percent: float | None = None
    memory_busy_percent: float | None = None
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    temperature_celsius: float | None = None
    throttle_reasons: tuple[str, ...] = ()
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    xids: tuple[int, ...] = ()
    pcie_generation: int | None = None
    pcie_width: int | None = None
    system_memory_used_mib: int | None = None
    process_mib: dict[int, int] = {}


class Device(Struct, frozen=True, gc=False):
    id: str
    name: str = ""
    vendor: str = "other"
    uuid: str | None = None
    total_mib: int | None = None
    free_mib: int | None = None
    integrated: bool = False
    virtual_slice: bool = False
    driver_version: str | None = None
    architecture: str | None = None
    peak_bandwidth_gbps: float | None = None
    sensors: Sensors = Sensors()
    reading_age_seconds: float = 0
    fault: str | None = None
    undriven: str | None = None
    resting: bool = False

    @property
    def is_stale(self) -> bool:
        """Whether its sensors have stopped answering."""
        return self.reading_age_seconds > _STALE_SECONDS


class EngineBuild(Struct, frozen=True, gc=False):
    id: str
    kind: str = ""
    version: str = ""
    backend: str = "cpu"
    devices: tuple[str, ...] = ()
    max_slots: int | None = None
    reranks: bool = True
    reads_images: bool = True
    takes_settings: bool = True
    lacks_flags: tuple[str, ...] = ()
    rpc_version: str | None = None


class PoolPath(Struct, frozen=True, gc=False):
    """The defaults stand for a path that has not been measured: wired gigabit Ethernet."""

    host: str = ""
    round_trip_ms: float = 0.5
    mbps: float = 1000
    relayed: bool = False
    problem: str = ""


_WITHIN_A_HOST = PoolPath(round_trip_ms=0.1, mbps=5000)


class Pool(Struct, frozen=True, dict=True):
    paths: tuple[PoolPath, ...] = ()

    @cached_property
    def by_host(self) -> dict[str, PoolPath]:
        return {each.host: each for each in self.paths}


class HostReading(Struct, frozen=True, gc=False):
    cpu_name: str = ""
    cpu_threads: int = 0
    cpu_percent: float | None = None
    ram_total_mib: int = 0
    ram_free_mib: int = 0
    disk_free_mib: int | None = None
    devices: tuple[Device, ...] = ()
    builds: tuple[EngineBuild, ...] = ()
    reserve_mib: int = 0
    max_gpus_per_replica: int | None = None
    problems: tuple[str, ...] = ()
    stage_room_mib: int = 0
    shared: bool = False
    withdrawn: str | None = None
    attached: tuple[AttachedServer, ...] = ()
    pool: Pool | None = None
    max_ram_mib: int | None = None

    def attached_mib(self) -> tuple[int, int]:
        """What this host's own attached servers hold on its GPUs, and in its RAM."""
        local = (each for each in self.attached if each.is_local)
        loaded = [model for each in local for model in each.models if model.is_loaded]
        # Without a GPU, a model is in RAM whatever its server tells.
        in_ram = (each.ram_mib or (0 if self.devices else each.size >> 20) for each in loaded)
        return sum(each.gpu_mib for each in loaded), sum(in_ram)

    def device_ids(self) -> dict[str, str]:
        """Each GPU's id, by the names that --on takes, in lower case: id, UUID and index."""
        names = {str(index): each.id for index, each in enumerate(self.devices)}
        names |= {each.uuid.lower(): each.id for each in self.devices if each.uuid}
        return names | {each.id.lower(): each.id for each in self.devices}


class Host(Struct, frozen=True, gc=False):
    name: str
    state: HostState = "healthy"
    reading: HostReading = HostReading()
    version: str = ""
    reported_at: float = 0
    # The ids of the model files that it holds: see `file_holders.file_ids`.
    files: frozenset[str] = frozenset()
    # For sources that are paths: why this host cannot open each, or "" if it can.
    paths: dict[str, str] = {}
    # Its agent is about to stop, and takes no new requests.
    leaving: bool = False
    # What its network is taken for, towards hosts to which no path has been measured.
    link: PoolPath = PoolPath()
    # The proxy has only just started, and this host has yet to report. It is handled as lost.
    is_awaited: bool = False

    @property
    def is_away(self) -> bool:
        return self.state in ("lost", "offline")

    @property
    def is_excused(self) -> bool:
        """Whether its owner has taken it. It is handled as its `state` says, but is no fault."""
        is_silent = self.state in ("frozen", "lost", "offline")
        return bool(self.reading.withdrawn) or (self.reading.shared and is_silent)

    @property
    def condition(self) -> str:
        """Its state, for a sentence."""
        if self.reading.withdrawn:
            return f"offline ({self.reading.withdrawn})"
        if self.is_excused:
            return "offline"
        return "reconnecting" if self.is_awaited else self.state

    def measured_path_to(self, other: "Host") -> PoolPath | None:
        return self.reading.pool.by_host.get(other.name) if self.reading.pool else None

    def path_to(self, other: "Host") -> PoolPath:
        """The path as measured, or else as the worse of both hosts' networks."""
        if other.name == self.name:
            return _WITHIN_A_HOST
        return self.measured_path_to(other) or PoolPath(
            other.name,
            max(self.link.round_trip_ms, other.link.round_trip_ms),
            min(self.link.mbps, other.link.mbps),
        )

    def device(self, device_id: str) -> Device | None:
        return next((each for each in self.reading.devices if each.id == device_id), None)

    def server(self, url: str) -> AttachedServer | None:
        return next((each for each in self.reading.attached if each.url == url), None)

    def build(self, build_id: str) -> EngineBuild | None:
        return next((each for each in self.reading.builds if each.id == build_id), None)
