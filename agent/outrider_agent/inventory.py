"""What this host has: its GPUs, its engine builds, and which can drive which."""

import asyncio
import itertools
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

from outrider_agent.devices import integrated
from outrider_agent.devices.host import default_threads, read_host
from outrider_agent.devices.monitor import DeviceMonitor
from outrider_agent.devices.names import UNNAMED
from outrider_agent.engines import discovery, rpc, visibility
from outrider_agent.engines.attached.server import AttachedServer
from outrider_agent.engines.engine import Engine, EngineDevice
from outrider_agent.engines.install.advice import remedy
from outrider_agent.engines.install.environments import installed
from outrider_agent.engines.llama_cpp.slots.limits import prompt_limits
from outrider_agent.engines.matching import match
from outrider_agent.pool.host import PoolHost
from outrider_agent.prompts.carrying import Carrier
from outrider_agent.prompts.store import PromptStore
from outrider_agent.settings import AgentSettings, EngineChoice
from outrider_protos.errors import OutriderError
from outrider_protos.v1 import host_pb2 as pb

_CPU = "cpu"


@dataclass(frozen=True)
class Build:
    """One engine, as far as one backend is concerned."""

    id: str
    engine: Engine
    backend: str
    # By the id of each GPU that it drives.
    devices: dict[str, EngineDevice]

    def correct(self, listed: EngineDevice, address: str) -> None:
        """Learn where a device really is. Twins are listed alike, so their order was a guess."""
        if address in self.devices:
            guessed = next(each for each, device in self.devices.items() if device == listed)
            self.devices[guessed], self.devices[address] = self.devices[address], listed


class Inventory:
    def __init__(self, settings: AgentSettings, monitor: DeviceMonitor) -> None:
        self.threads = settings.threads or default_threads()
        self.monitor = monitor
        monitor.is_shared = settings.sharing.is_on
        self.builds: dict[str, Build] = {}
        # By URL, while the agent runs.
        self.attached: dict[str, AttachedServer] = {}
        self.settings = settings
        self.pool = PoolHost(lambda: self.settings)
        store = PromptStore(lambda: prompt_limits(self.settings))
        self.prompts = Carrier(store, lambda: self.settings.carries_prompts)
        # GPUs as the engines list them, for those that no sensor reads.
        self._listed: dict[str, pb.Device] = {}
        # By --gpus. A card that turns up later is not among them.
        self._chosen: set[str] | None = None
        self._problems: list[str] = []
        self._catch = _what_would_defeat_a_remedy(settings)

    def adopt(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.threads = settings.threads or default_threads()

    async def discover(self) -> None:
        engines, _ = await asyncio.gather(self._probe_engines(), self.monitor.refresh())
        sensed = self.monitor.devices()
        for choice, probed in engines:
            engine = await rpc.detect(probed, self.settings)
            self._add_builds(engine, sensed, choice.left_out)
        # Between equals the proxy takes the first, and a vendor's own backend beats Vulkan.
        self.builds = dict(sorted(self.builds.items(), key=lambda b: b[1].backend == "vulkan"))
        if self.settings.gpus is not None:
            devices = self.devices()
            self._chosen = {_find(devices, wanted) for wanted in self.settings.gpus}

    def devices(self) -> list[pb.Device]:
        devices = {device.id: device for device in self.monitor.devices()}
        for listed in self._listed.values():
            device = devices.setdefault(listed.id, pb.Device())
            if not device.id:
                device.CopyFrom(listed)
            elif not device.HasField("total_mib"):
                if listed.HasField("total_mib"):
                    device.total_mib = listed.total_mib
                if not device.HasField("sensors") and not device.fault:
                    device.name, device.integrated = listed.name, listed.integrated
            elif integrated.shares_ram(device) and (sizes := self._engines_sizes(device.id)):
                integrated.resize(device, min(sizes))
            if device.name == UNNAMED:
                device.name = listed.name
        driven = {device for build in self.builds.values() for device in build.devices}
        for device in devices.values():
            if device.id not in driven:
                device.undriven = f"No engine here can drive it. {remedy(device)}{self._catch}"
        return [devices[each] for each in sorted(devices) if self._is_chosen(each)]

    def reading(self) -> pb.HostReading:
        settings = self.settings
        reading = read_host(settings.data_dir, self._metal_mib())
        reading.MergeFrom(
            pb.HostReading(
                cpu_threads=self.threads,
                devices=self.devices(),
                builds=[self._describe(build) for build in self.builds.values()],
                reserve_mib=settings.reserve_mib,
                max_gpus_per_replica=settings.max_gpus_per_replica,
                problems=self._problems + self.monitor.problems() + self._pool_problems(),
                pool=self.pool.reading(),
                max_ram_mib=settings.max_ram_mib,
                shared=settings.sharing.is_on,
                attached=[each.reading for each in self.attached.values()],
            )
        )
        return reading

    def _pool_problems(self) -> list[str]:
        able = [each for each in self.builds.values() if each.engine.rpc]
        if self.pool.is_open and not able:
            return [f"No engine here can take part in the pool. {rpc.REMEDY}"]
        driven = {device for each in self.builds.values() for device in each.devices}
        lacking = filter(self._is_chosen, driven.difference(*(each.devices for each in able)))
        if self.pool.is_open and (names := ", ".join(sorted(lacking))):
            return [f"The engine of GPU {names} cannot take part in the pool. {rpc.REMEDY}"]
        return [self.pool.problem] if self.pool.problem else []

    def _engines_sizes(self, device: str) -> list[int]:
        listed = (build.devices.get(device) for build in self.builds.values())
        return [each.total_mib for each in listed if each and each.total_mib]

    def _metal_mib(self) -> int:
        listed = (each for build in self.builds.values() for each in build.devices.items())
        metal = (each for name, each in listed if each.backend == "metal" and self._is_chosen(name))
        return max((each.total_mib or 0 for each in metal), default=0)

    def _is_chosen(self, device: str) -> bool:
        return self._chosen is None or device in self._chosen

    def _describe(self, build: Build) -> pb.EngineBuild:
        return pb.EngineBuild(
            id=build.id,
            kind=build.engine.kind,
            version=build.engine.version,
            backend=build.backend,
            devices=sorted(filter(self._is_chosen, build.devices)),
            rpc_version=build.engine.rpc.version if build.engine.rpc else None,
            **vars(build.engine.capabilities),
        )

    async def _probe_engines(self) -> list[tuple[EngineChoice, Engine]]:
        """Probes the builds. Those that the operator named must work; of others, one is enough."""
        settings = self.settings
        choices = settings.engines or (
            EngineChoice("xllamacpp"),
            *(
                EngineChoice(each.kind, each.python, each.left_out)
                for each in installed(settings.data_dir)
            ),
        )
        probes = (
            discovery.probe(each.kind, each.path, settings.engine_environment, self.monitor)
            for each in choices
        )
        engines = []
        results = await asyncio.gather(*probes, return_exceptions=True)
        for choice, result in zip(choices, results, strict=True):
            if isinstance(result, Engine):
                engines.append((choice, result))
                if result.gpu_error:
                    self._problems.append(f"{result.kind} cannot use its GPUs: {result.gpu_error}")
            elif isinstance(result, OutriderError) and not settings.engines:
                self._problems.append(str(result))
            else:
                raise result
        if not engines:
            problems, self._problems = self._problems, []
            raise OutriderError(" ".join(problems))
        return engines

    def _add_builds(
        self, engine: Engine, sensed: Sequence[pb.Device], left_out: Sequence[str]
    ) -> None:
        for backend in dict.fromkeys([*(each.backend for each in engine.devices), _CPU]):
            pairs = match([each for each in engine.devices if each.backend == backend], sensed)
            driven: dict[str, EngineDevice] = {}
            for device, listed in pairs:
                is_anonymous = device not in sensed and not listed.pci
                known = pb.Device()
                known.CopyFrom(device)
                known.id = self._id_by_name(device, driven) if is_anonymous else device.id
                known.name = listed.description
                known.integrated = device.integrated or listed.integrated
                if listed.total_mib is not None:
                    known.total_mib = listed.total_mib
                self._listed[known.id] = known
                driven[known.id] = listed
            name = f"{engine.kind}/{backend}"
            alike = sum(each.partition("#")[0] == name for each in self.builds)
            name += f"#{alike + 1}" if alike else ""
            driven = {device: listed for device, listed in driven.items() if device not in left_out}
            self.builds[name] = Build(name, engine, backend, driven)

    def _id_by_name(self, device: pb.Device, taken: Container[str]) -> str:
        """An id for a GPU without sensors or address. Only its name tells if it is known."""
        for known in self._listed.values():
            if known.name == device.name and known.id not in taken:
                return known.id
        ids = (device.id + f"-{count}" * (count > 1) for count in itertools.count(1))
        return next(each for each in ids if each not in self._listed)


def _what_would_defeat_a_remedy(settings: AgentSettings) -> str:
    notes = ""
    if settings.engines:
        notes += " Leave out --engine, which hides the installed engines."
    if variables := visibility.restrictions(settings.engine_environment):
        notes += f" Check first that {' or '.join(variables)} does not hide it."
    return notes


def _find(devices: Sequence[pb.Device], wanted: str) -> str:
    # lspci leaves the domain out, and nvidia-smi gives it eight digits.
    name = wanted.lower()
    if address := re.fullmatch(r"(?:([0-9a-f]+):)?([0-9a-f]{2}:[0-9a-f]{2}\.\d)", name):
        name = f"{int(address[1] or '0', 16):04x}:{address[2]}"
    for index, device in enumerate(devices):
        if name in (str(index), device.id.lower(), device.uuid.lower() or None):
            return device.id
    known = ", ".join(f"{i} or {each.id} ({each.name})" for i, each in enumerate(devices))
    raise OutriderError(f"--gpus names {wanted!r}, but this host has {known or 'no GPU'}.")
