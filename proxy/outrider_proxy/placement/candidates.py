"""The filter: which hosts and GPUs one workload may use, with their free memory and speed."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct

from outrider_proxy.estimate import from_reports, gpu_ratings
from outrider_proxy.estimate.overhead import Overheads
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.figures import figure
from outrider_proxy.fleet.file_holders import file_ids, lenders
from outrider_proxy.fleet.hosts import Device, EngineBuild, Host
from outrider_proxy.fleet.measurements import CPU, Quarantine, device_kind, throughput_key
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet, is_stuck

# How much of a card a neighbour is expected to take from a new replica.
_BUSY_NEIGHBOUR, _IDLE_NEIGHBOUR = 1.0, 0.25
_WEAK_INTEGRATED_GBPS = 100
# A card that reaches less than this share of what its class does is faulty.
_FAR_BELOW_CLASS = 0.15

# A backend, and the arguments of `gpu_ratings.rate`.
_Kind = tuple[str, str, bool, float | None]


class UsableGpu(Struct, frozen=True, gc=False):
    """A GPU that the workload may use. Sizes are MiB."""

    device: Device
    free: float
    # The room is what is left for the bare estimate; the tight room, if the overhead errs high.
    room: float
    tight_room: float
    rating: gpu_ratings.Rating
    # How many ways its time would be shared, from 1.
    contention: float
    # The bandwidth that a newcomer would get, in GB/s.
    gbps: float
    # An integrated GPU that is little faster than its CPU. It counts as a fallback.
    weak: bool

    @property
    def overhead(self) -> float:
        return self.free - self.room


class Candidate(Struct, frozen=True):
    """One host, with only those GPUs and engine builds that the workload may use."""

    host: Host
    # A split stays within one engine build. Each build's fastest GPUs come first.
    gpus_by_build: list[tuple[EngineBuild, list[UsableGpu]]]
    cpu_builds: Sequence[EngineBuild]
    cpu: gpu_ratings.Rating
    cpu_contention: float
    ram_free: float
    # The host's quarantines. Those of a combination of GPUs are applied to each layout.
    quarantines: Sequence[Quarantine]
    # Other replicas of the same model.
    siblings: Sequence[Replica]
    # Why the host, or some of its devices, are left out.
    notes: list[str]

    @property
    def gpu_limit(self) -> int:
        return self.host.reading.max_gpus_per_replica or len(self.host.reading.devices)


@dataclass(slots=True)
class _Reserved:
    """What our own replicas take from one GPU, or from RAM."""

    mib: float = 0
    # Reserved, but not yet visible in the free memory that the host reports.
    coming: float = 0
    contention: float = 1


_NOTHING = _Reserved()
_SPEED_THEN_ROOM = attrgetter("gbps", "room")


@dataclass
class CandidateFinder:
    """Makes a candidate of each host, as it will be once the replicas in `gone` have stopped."""

    workload: Workload
    fleet: Fleet
    now: float
    gone: Collection[str] | None = None

    def __post_init__(self) -> None:
        model = self.workload.model
        self._overheads = Overheads(self.workload, self.fleet.measurements, self.now)
        is_path = model.manifest is not None and model.manifest.is_path
        # Once its files are pinned, any host can get them from one that holds them.
        hosts = self.fleet.hosts.values()
        self._needs_path = is_path and not lenders(file_ids(model.manifest), hosts)
        self._throughputs = self.fleet.measurements.throughputs
        self._kinds: dict[tuple[str, _Kind], tuple[float, float, gpu_ratings.Rating]] = {}
        self._quarantines = _closed_places(model.name, self.fleet, self.now)
        self._pins: defaultdict[str, set[str]] = defaultdict(set)
        for pin in model.settings.on:
            host, _, gpu = pin.partition(":")
            self._pins[host].add(gpu.lower())

    def why_no_files(self, host: Host) -> str:
        """Why the host can neither open the model's path nor get a copy."""
        if not self._needs_path:
            return ""
        return host.paths.get(self.workload.model.settings.sources, "it has not found the file yet")

    def candidate(self, host: Host, *, needs_files: bool = True) -> Candidate:
        reading = host.reading
        quarantines = self._quarantines.get(host.name, ())
        cpu = self._rating(host, CPU, gpu_ratings.rate_cpu(reading.cpu_threads))
        if why_not := self._why_not_host(host, quarantines, needs_files=needs_files):
            return Candidate(host, [], (), cpu, 1, 0, (), (), [why_not])

        replicas = self.fleet.replicas_by_host.get(host.name, ())
        reserved = self._reserved(host, replicas) if replicas or reading.attached else {}
        ram = reserved.get(CPU, _NOTHING)
        ram_free = min(reading.ram_free_mib - ram.coming, reading.ram_total_mib - ram.mib)
        notes = [f"{each.id}: {each.undriven}" for each in reading.devices if each.undriven]
        if (cap := reading.max_ram_mib) is not None:
            left = cap - (ram.mib - reading.attached_mib()[1])
            if left < ram_free:
                ram_free = left
                notes.append(f"its --max-ram-mib is {cap:,}")
        devices = self._pinned(host, notes) if self._pins else reading.devices
        by_build, cpu_builds = [], []
        for build in reading.builds:
            if build.max_slots and build.max_slots < self.workload.config.slots:
                notes.append(f"{build.kind} serves only {build.max_slots} request at a time")
            elif why_not := self._why_not_build(build):
                notes.append(why_not)
            elif build.backend != CPU:
                if gpus := self._usable_gpus(host, build, devices, reserved, cpu, ram_free, notes):
                    by_build.append((build, gpus))
            elif quarantine := next((q for q in quarantines if q.covers(build.id, ())), None):
                notes.append(quarantine.reason)
            elif not self._pins or "" in self._pins[host.name]:
                cpu_builds.append(build)
        siblings = [each for each in replicas if self._is_sibling(each)] if replicas else ()
        return Candidate(
            host, by_build, cpu_builds, cpu, ram.contention, ram_free, quarantines, siblings, notes
        )

    def _why_not_build(self, build: EngineBuild) -> str | None:
        header = self.workload.model.header
        if self.workload.config.pooling == "rank" and not build.reranks:
            return f"{build.kind} cannot rerank: use another engine"
        if header and header.projector and not build.reads_images:
            return f"{build.kind} cannot read images (see --projector none): use another engine"
        return why_not_settings(self.workload.model, build)

    def _why_not_host(
        self, host: Host, quarantines: Sequence[Quarantine], *, needs_files: bool
    ) -> str | None:
        model = self.workload.model
        if host.state != "healthy":
            return f"it is {host.condition}"
        if self._pins and host.name not in self._pins:
            return f"the model is pinned to {', '.join(model.settings.on)}"
        if needs_files and self._needs_path and (trouble := self.why_no_files(host)):
            return trouble
        for quarantine in quarantines:
            if quarantine.build is None and quarantine.devices is None:
                return quarantine.reason
        return None

    def _pinned(self, host: Host, notes: list[str]) -> Sequence[Device]:
        devices, pins = host.reading.devices, self._pins[host.name]
        if "" in pins:
            return devices
        names = host.reading.device_ids()
        for unknown in sorted(pins - names.keys()):
            known = ", ".join(each.id for each in devices) or "none"
            notes.append(f"--on names GPU {unknown}, but its GPUs are: {known}")
        pinned = {names.get(pin) for pin in pins}
        return [each for each in devices if each.id in pinned]

    def _usable_gpus(
        self,
        host: Host,
        build: EngineBuild,
        devices: Sequence[Device],
        reserved: Mapping[str, _Reserved],
        cpu: gpu_ratings.Rating,
        ram_free: float,
        notes: list[str],
    ) -> list[UsableGpu]:
        """The GPUs that a build may use, fastest first. This is most of what a placement costs."""
        gpus, keep_free = [], host.reading.reserve_mib
        quarantines = self._quarantines.get(host.name, ())
        for device in devices:
            if device.id not in build.devices:
                continue
            kind = (build.backend, device.name, device.integrated, device.peak_bandwidth_gbps)
            known = self._kinds.get((build.kind, kind))
            overhead, doubt, rated = known or self._rate_kind(build.kind, kind, device)
            rating = self._rating(host, device.id, rated)
            trouble = _why_not_gpu(device, build, quarantines)
            if not trouble and rating is not rated:
                trouble = self._why_too_slow(host, device, rating, rated, cpu)
            if trouble:
                notes.append(f"{device.id}: {trouble}")
                continue
            taken = reserved.get(device.id, _NOTHING)
            free = (device.total_mib or 0) - taken.mib
            if device.free_mib is not None and device.free_mib - taken.coming < free:
                free = device.free_mib - taken.coming
            weak = False
            if device.integrated:
                free = min(free, ram_free - self.workload.base_ram_mib)
                # Even Apple's smallest GPU beats the CPU beside it.
                weak = rating.bandwidth_gbps < _WEAK_INTEGRATED_GBPS and device.vendor != "apple"
            free -= keep_free
            room, gbps = free - overhead, rating.bandwidth_gbps / taken.contention
            gpu = UsableGpu(device, free, room, room + doubt, rating, taken.contention, gbps, weak)
            gpus.append(gpu)
        gpus.sort(key=_SPEED_THEN_ROOM, reverse=True)
        return gpus

    def _why_too_slow(
        self,
        host: Host,
        device: Device,
        measured: gpu_ratings.Rating,
        rated: gpu_ratings.Rating,
        cpu: gpu_ratings.Rating,
    ) -> str | None:
        """Why the CPU is better than this card. A guess at the CPU counts against no sound card."""
        if device.integrated or measured.bandwidth_gbps >= cpu.bandwidth_gbps:
            return None
        guess = gpu_ratings.rate_cpu(host.reading.cpu_threads)
        is_faulty = measured.bandwidth_gbps < _FAR_BELOW_CLASS * rated.bandwidth_gbps
        if is_faulty or (cpu is not guess and from_reports.is_slower(self.workload, measured, cpu)):
            return (
                f"it was measured at {figure(measured.bandwidth_gbps)} GB/s, slower than the CPU's "
                f"{figure(cpu.bandwidth_gbps)}; its class should reach {rated.bandwidth_gbps:.0f}"
            )
        return None

    def _rate_kind(
        self, engine: str, kind: _Kind, device: Device
    ) -> tuple[float, float, gpu_ratings.Rating]:
        overhead, doubt = self._overheads.on(device_kind(device, backend=kind[0]), engine)
        self._kinds[engine, kind] = (overhead, doubt, gpu_ratings.rate(*kind[1:]))
        return self._kinds[engine, kind]

    def _rating(self, host: Host, part: str, rated: gpu_ratings.Rating) -> gpu_ratings.Rating:
        """What the GPU or CPU has been measured at, or else `rated` itself."""
        found = self._throughputs.get(throughput_key(host.name, part))
        if found is None or (found.until is not None and found.until <= self.now):
            return rated
        return gpu_ratings.Rating(found.bandwidth_gbps, found.teraflops or rated.teraflops)

    def _reserved(self, host: Host, replicas: Sequence[Replica]) -> dict[str, _Reserved]:
        reserved: defaultdict[str, _Reserved] = defaultdict(_Reserved)
        # Free memory shows what attached servers hold, but not mapped weights or an unread card.
        on_gpus, reserved[CPU].mib = host.reading.attached_mib()
        for each in host.reading.devices:
            if each.free_mib is None or len(host.reading.devices) == 1:
                reserved[each.id].mib = on_gpus
        for replica in (each for each in replicas if not each.spec.attached):
            layout, status = replica.spec.layout, replica.status
            shared = 0
            for share in layout.shares:
                device = host.device(share.device)
                unmeasured = max(share.total_mib, status.allocated_mib.get(share.device, 0))
                size = status.measured_mib.get(share.device, unmeasured)
                seen = device.sensors.process_mib.get(status.pid or 0) if device else None
                on_gpu = reserved[share.device]
                self._reserve(on_gpu, replica, max(size, seen or 0), seen, runs=True)
                shared += size if device and device.integrated else 0
            on_cpu = layout.main.offload != "gpu"
            self._reserve(reserved[CPU], replica, layout.ram_mib + shared, None, runs=on_cpu)
        return reserved

    def _reserve(
        self, taken: _Reserved, replica: Replica, size: float, seen: int | None, *, runs: bool
    ) -> None:
        state = replica.status.state
        loaded = state in ("checking", "ready", "stopping")
        if self.gone is not None and replica.whole_id in self.gone:
            taken.coming -= size if loaded else seen or 0
        elif state != "failed":
            taken.mib += size
            # Part of a load under way may be counted twice; looking ahead forgives that.
            if not loaded and not (state == "loading" and self.gone is not None and seen is None):
                taken.coming += size - (seen or 0)
            if runs:
                is_busy = self.fleet.is_busy(replica)
                taken.contention += _BUSY_NEIGHBOUR if is_busy else _IDLE_NEIGHBOUR

    def _is_sibling(self, replica: Replica) -> bool:
        replica = self.fleet.whole(replica)
        model, spec = self.workload.model, replica.spec
        current = spec.model == model.name and replica.wanted and spec.model_digest == model.digest
        current &= not spec.attached
        return current and not is_stuck(replica) and replica.whole_id not in (self.gone or ())


def why_not_settings(model: Model, build: EngineBuild) -> str | None:
    """Why the build cannot run the model with its engine, engine arguments and adapters."""
    settings = model.settings
    # A fleet file need not name its engines.
    if build.kind and settings.engine not in (None, build.kind):
        return f"the model's --engine is {settings.engine}, not {build.kind}"
    if not build.takes_settings and (
        settings.engine_args or (model.header and model.header.adapters)
    ):
        return "its agent is too old for adapters and engine arguments: upgrade it"
    if settings.draft and not build.takes_settings:
        return "its agent is too old for --draft: upgrade it"
    if settings.draft and "--draft" in build.lacks_flags:
        return f"its {build.kind} cannot speculate: use another engine, or --draft none"
    for argument in settings.engine_args:
        if (flag := argument.partition(" ")[0]) in build.lacks_flags:
            return f"its {build.kind} cannot take {flag}: use another engine"
    return None


def _closed_places(model: str, fleet: Fleet, now: float) -> Mapping[str, list[Quarantine]]:
    """By host: the model's quarantines, suspect cards, and wherever a start of it is stuck."""
    closed = defaultdict(list)
    for each in fleet.measurements.quarantines.values():
        if (each.suspect or each.holds(now)) and each.model in (None, model):
            closed[each.host].append(each)
    for replica in filter(is_stuck, fleet.replicas_by_model.get(model, ())):
        parts: list[tuple[str, ...]] = [(each,) for each in replica.spec.layout.devices]
        for devices in parts or [()]:
            stuck = Quarantine(replica.host, None, None, devices, "a start is stuck there", 0, 0)
            closed[replica.host].append(stuck)
    return closed


def _why_not_gpu(
    device: Device, build: EngineBuild, quarantines: Sequence[Quarantine]
) -> str | None:
    if device.fault:
        return device.fault
    if device.total_mib is None:
        return "its memory size is unknown"
    if device.is_stale:
        return f"its sensors last answered {device.reading_age_seconds:.0f} s ago"
    for quarantine in quarantines:
        if quarantine.covers(build.id, (device.id,)):
            return ("it is suspect: " if quarantine.suspect else "") + quarantine.reason
    return None
