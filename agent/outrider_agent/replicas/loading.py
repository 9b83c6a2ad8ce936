"""Starts an engine, verifies where its memory went, and waits for that memory to come back."""

import asyncio
import contextlib
import math
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from outrider_agent.engines import binding_flags, dry_run, kinds, rpc
from outrider_agent.engines.adapter import EngineAdapter, EngineError
from outrider_agent.engines.engine import Command, Launch
from outrider_agent.engines.llama_cpp.adapter import LlamaCppAdapter
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_agent.engines.llama_cpp.slots.table import SlotTable
from outrider_agent.engines.process import EngineProcess
from outrider_agent.inventory import Build, Inventory
from outrider_agent.models.sources import ollama_layouts
from outrider_agent.models.storage.components import LocalModel
from outrider_agent.models.storage.local_files import read_local_header
from outrider_agent.replicas import verify
from outrider_agent.replicas.device_activity import DeviceActivity
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.logs import EngineLogs
from outrider_agent.replicas.memory_release import MemoryRelease
from outrider_agent.replicas.parts.remote_parts import RemoteParts
from outrider_agent.replicas.proofs import Proofs
from outrider_protos import ollama_names
from outrider_protos.engine_flags import parse_flags
from outrider_protos.errors import OutriderError
from outrider_protos.runtime import race, wait_for_event
from outrider_protos.v1 import replica_pb2 as pb
from outrider_protos.v1.host_pb2 import Device
from outrider_protos.v1.model_pb2 import FILE_ROLE_PROJECTOR, FileRole, ModelHeader

T = TypeVar("T")

_POLL_SECONDS, _LAST_POLL_SECONDS = 0.05, 0.005
# Drivers give a dead process's memory back late, and the next load would find it missing.
_MEMORY_RETURN_SECONDS = 15.0
# Streams pause while the engine reads one batch of another request's prompt.
_GPU_BATCH, _CPU_BATCH = 512, 128


def batch_tokens(spec: pb.ReplicaSpec) -> int:
    usual = spec.config.ubatch or (_GPU_BATCH if spec.layout.shares else _CPU_BATCH)
    return int(parse_flags(spec.engine_args).get("--batch-size", usual))


def components_to_load(model: LocalModel, config: pb.RunConfig) -> dict[FileRole.ValueType, Path]:
    """Choose the files to load beside the weights. The proxy's estimate counts the same ones."""
    # Only text is embedded or ranked, and with a projector older engines cannot erase a slot.
    unused = [FILE_ROLE_PROJECTOR] if config.HasField("pooling") else []
    return {role: path for role, path in model.components.items() if role not in unused}


class EngineLauncher:
    """Gives each engine of this host a private directory, and keeps their logs and proofs."""

    def __init__(self, inventory: Inventory, activity: DeviceActivity, scratch: Path) -> None:
        self.logs = EngineLogs()
        self.proofs = Proofs(inventory.settings.data_dir)
        self._inventory = inventory
        self._activity = activity
        self._scratch = scratch

    @contextlib.contextmanager
    def engine_for(self, spec: pb.ReplicaSpec) -> Iterator["LoadedEngine"]:
        """Yield an engine that is yet to load. Its GPUs are kept awake for the block's length."""
        with (
            tempfile.TemporaryDirectory(dir=self._scratch, prefix="") as directory,
            self._inventory.monitor.holding(share.device for share in spec.layout.shares),
        ):
            yield LoadedEngine(spec, self._inventory, self._activity, self.logs, Path(directory))


class LoadedEngine:
    """One engine process for one spec, from its launch until its memory is back."""

    def __init__(
        self,
        spec: pb.ReplicaSpec,
        inventory: Inventory,
        activity: DeviceActivity,
        logs: EngineLogs,
        directory: Path,
    ) -> None:
        self.process: EngineProcess | None = None
        self.client = EngineClient(directory / "engine.sock")
        self.slots = SlotTable(self.client, spec.config.slots, inventory.prompts)
        self.adapter: EngineAdapter = LlamaCppAdapter(
            self.client,
            spec.config,
            (*inventory.settings.engine_arguments, *binding_flags.for_adapter(spec.engine_args)),
            self.slots,
            infill_markers=lambda: self.process.log.infill_markers if self.process else {},
        )
        self.parts = RemoteParts(spec.layout, inventory.pool, inventory.settings)
        self.launch: Launch | None = None
        self.measured_mib: dict[str, int] = {}
        # The process and its children, once it has loaded.
        self.pids: tuple[int, ...] = ()
        self._device_names: tuple[str, ...] = ()
        self._release = MemoryRelease({}, ())
        # As they were when it started: the GPUs, and what other engines held on them.
        self._before: Mapping[str, Device] = {}
        self._neighbours: Mapping[EngineProcess, Mapping[str, int]] = {}
        self._spec = spec
        self._inventory = inventory
        self._activity = activity
        self._logs = logs
        self._directory = directory

    async def check_architecture(self) -> None:
        """Refuse an architecture that this build lacks. Another host may have inspected it."""
        try:
            await dry_run.check_architecture(
                self._spec.manifest.architecture, [self.build().engine]
            )
        except OutriderError as error:
            raise ReplicaError(pb.FAILURE_KIND_LOAD, str(error)) from error

    async def load(self, model: LocalModel, check: Callable[[EngineProcess], Awaitable[T]]) -> T:
        """Start the engine, run `check` on it, and verify where its bytes are."""
        layout, build = self._spec.layout, self.build()

        header = None
        if self._spec.engine_args:
            header = await asyncio.to_thread(read_local_header, model.weights)

        async def come_up(process: EngineProcess) -> T:
            while not await self.adapter.is_up():
                if process.has_loaded.is_set():
                    await asyncio.sleep(_LAST_POLL_SECONDS)
                await wait_for_event(process.has_loaded, _POLL_SECONDS)
            return await check(process)

        async with self._activity.loading_on(layout):
            launch = self._launch(build, model, header)
            self.launch = launch
            command = await self.parts.start(kinds.command(build.engine, launch))
            process = await self.start(command)
            self.parts.on_progress = process.note_answer
            checked = asyncio.ensure_future(come_up(process))
            try:
                await race(checked, self._watch_load(process))
            except (EngineError, ChildProcessError) as error:
                raise await _load_failure(process, error, self._spec.manifest.source) from error
            finally:
                for listed, name in zip(launch.devices, command.device_names, strict=True):
                    if address := process.log.pci.get(name):
                        build.correct(listed, address)
            verify.check_engine_log(
                layout, command.device_names, process.log, self.parts.buffer_names
            )
            verify.check_attention(self._spec.config, layout, process.log)
            verify.check_draft(self._spec.config, process.log)
            # Measured after the first computation, which allocates too.
            await self.measure()
        await self.parts.verify(process.log)
        return checked.result()

    async def start(self, command: Command) -> EngineProcess:
        self._device_names = command.device_names
        self._neighbours = dict(self._activity.held_mib)
        self._before = await self._inventory.monitor.fresh_devices()
        process = self.process = await EngineProcess.start(command)
        # From the start: an engine whose load fails gives its memory back during the next load.
        planned = {share.device: share.total_mib for share in self._spec.layout.shares}
        self._activity.held_mib[process] = planned
        self._logs.add(self._spec, command.shown_argv, process)
        return process

    async def measure(self, *, is_logged_elsewhere: bool = False) -> None:
        """Verify by the sensors where its bytes are. A remote part's are logged by its main."""
        assert self.process is not None
        after = await self._inventory.monitor.fresh_devices()
        self.pids = tuple(self.process.family())
        self.measured_mib = verify.measure(
            self._spec.layout,
            self.pids,
            self._before,
            after,
            self.process.log,
            _vacated(self._neighbours),
            is_logged_elsewhere,
        )
        self._activity.held_mib[self.process] |= self.measured_mib
        self._release = MemoryRelease(self.measured_mib, self.pids)
        self._release.note(after.values())

    def logged_status(self) -> pb.ReplicaStatus:
        """What the engine's log says of its load so far, even of one that has failed."""
        if self.process is None:
            return pb.ReplicaStatus()
        spec, log = self._spec, self.process.log
        buffers = log.buffers_mib
        named = zip(spec.layout.shares, self._device_names, strict=True)
        return pb.ReplicaStatus(
            allocated_mib={
                share.device: math.ceil(buffers[name]) for share, name in named if name in buffers
            },
            without_flash_attention=log.without_flash_attention,
            cpu_steps=verify.cpu_steps(spec.config, spec.layout, log),
        )

    async def until_exited(self) -> None:
        assert self.process is not None
        while self.measured_mib and not await wait_for_event(self.process.exited, 1):
            self._release.note(self._inventory.monitor.devices())
        await self.process.exited.wait()

    async def unload(self) -> None:
        await self.adapter.stop()
        try:
            if self.process and not self.process.exited.is_set():
                self._release.note(self._inventory.monitor.devices())
            if self.process:
                await self.process.stop()
        finally:
            await self.parts.stop()

    async def until_released(self, seconds: float = _MEMORY_RETURN_SECONDS) -> bool:
        """Whether, within this time, the process is gone and its GPUs have its memory back."""
        deadline = time.monotonic() + seconds
        while not (is_released := await self._is_released()) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self.process:
            self._activity.held_mib.pop(self.process, None)
        return is_released

    async def _is_released(self) -> bool:
        if self.process is None or not self._spec.layout.shares:
            return True
        devices = await self._inventory.monitor.fresh_devices()
        return self.process.exited.is_set() and self._release.is_complete(devices)

    def build(self) -> Build:
        layout = self._spec.layout
        build = self._inventory.builds.get(layout.build)
        if build is None or any(share.device not in build.devices for share in layout.shares):
            raise ReplicaError(pb.FAILURE_KIND_LOAD, "This host no longer has that engine or GPU.")
        if (layout.parts or self._spec.HasField("part_of")) and not build.engine.rpc:
            raise ReplicaError(pb.FAILURE_KIND_LOAD, f"The engine lacks RPC. {rpc.REMEDY}")
        return build

    def _launch(self, build: Build, model: LocalModel, header: ModelHeader | None) -> Launch:
        spec, settings = self._spec, self._inventory.settings
        template = None
        if spec.HasField("chat_template"):
            template = self._directory / "template.jinja"
            template.write_text(spec.chat_template, encoding="utf-8")
        return Launch(
            weights=model.weights,
            components=components_to_load(model, spec.config),
            adapters=model.adapters,
            flags=parse_flags(spec.engine_args),
            header=header,
            socket=self._directory / "engine.sock",
            chat_template=template,
            config=spec.config,
            layout=spec.layout,
            devices=tuple(build.devices[share.device] for share in spec.layout.shares),
            threads=self._inventory.threads,
            batch=batch_tokens(spec),
            arguments=settings.engine_arguments,
            environment=settings.engine_environment,
            servers=self.parts.servers,
            rpc=build.engine.rpc,
        )

    async def _watch_load(self, process: EngineProcess) -> None:
        limit = self._inventory.settings.stuck_load_seconds
        seen, idle_seconds = process.load_progress(), 0
        # Ticks are counted in place of the clock, so that a host which slept is not stuck.
        while not await wait_for_event(process.exited, 1):
            progress = process.load_progress()
            seen, idle_seconds = progress, idle_seconds + 1 if progress == seen else 0
            if idle_seconds >= limit:
                raise ReplicaError(
                    pb.FAILURE_KIND_FROZEN,
                    f"The load made no progress for {limit:g} s. Check the host's disk and driver.",
                )
        raise ChildProcessError


async def _load_failure(process: EngineProcess, error: Exception, source: str) -> ReplicaError:
    exited = await wait_for_event(process.exited, 1)
    what = process.describe_exit() if exited else f"failed its first request ({error})"
    message = f"The engine {what}: {await process.last_words()}"
    if process.log.no_kernels:
        remedy = (
            "This build has no code for the card: `outrider engine install` picks one that has."
        )
        return ReplicaError(pb.FAILURE_KIND_NO_KERNELS, f"{message}. {remedy}")
    if process.log.out_of_memory:
        return ReplicaError(pb.FAILURE_KIND_OUT_OF_MEMORY, message)
    if exited and "requires Flash Attention" in message:
        return ReplicaError(pb.FAILURE_KIND_LOAD, f"{message}. {verify.UNQUANTISED_CACHE}")
    if exited and source.startswith(ollama_names.PREFIX):
        why = "Some of Ollama's blobs are in a layout that llama.cpp cannot load."
        return ReplicaError(pb.FAILURE_KIND_LOAD, f"{message}. {why} {ollama_layouts.REMEDY}")
    return ReplicaError(
        pb.FAILURE_KIND_LOAD,
        f"{message}. Check the model's file and settings; a new architecture needs a newer engine.",
    )


def _vacated(held_mib: Mapping[EngineProcess, Mapping[str, int]]) -> Counter[str]:
    """The memory on each GPU of those engines that have exited."""
    gone = (Counter(held) for process, held in held_mib.items() if process.exited.is_set())
    return sum(gone, Counter[str]())
