"""One replica's life: fetch, load, serve, stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from outrider_agent.engines.adapter import EngineError
from outrider_agent.engines.process import EngineProcess
from outrider_agent.inventory import Inventory
from outrider_agent.models.storage.components import LocalModel
from outrider_agent.models.storage.library import ModelLibrary
from outrider_agent.models.storage.progress import Phase
from outrider_agent.replicas.admission import Admission
from outrider_agent.replicas.device_activity import DeviceActivity
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.health.checker import HealthChecker
from outrider_agent.replicas.health.file_watch import FileWatch
from outrider_agent.replicas.health.prober import Prober
from outrider_agent.replicas.health.silence import excuse_preparation, watch_start
from outrider_agent.replicas.health.start_watch import StartWatch
from outrider_agent.replicas.health.watchdog import Watchdog
from outrider_agent.replicas.loading import EngineLauncher, LoadedEngine, batch_tokens
from outrider_agent.replicas.saving import begin_saving
from outrider_agent.replicas.serving.gate import RequestGate, files_changed
from outrider_agent.replicas.serving.server import Server
from outrider_agent.replicas.tenant import Tenant
from outrider_protos.errors import OutriderError
from outrider_protos.runtime import race, wait_for_event
from outrider_protos.v1 import replica_pb2 as pb

# The longest that a replica which is no longer wanted goes on with its requests.
DRAIN_SECONDS = 1800
# The longest that it goes on when the host's owner is waiting for the card.
HANDOVER_SECONDS = 3
_STATE_OF_PHASE = {
    "downloading": pb.REPLICA_STATE_DOWNLOADING,
    "hashing": pb.REPLICA_STATE_HASHING,
    "converting": pb.REPLICA_STATE_CONVERTING,
}

log = structlog.get_logger()


class Replica:
    def __init__(
        self,
        spec: pb.ReplicaSpec,
        inventory: Inventory,
        library: ModelLibrary,
        launcher: EngineLauncher,
        activity: DeviceActivity,
        *,
        is_caused_by_owner: Callable[[], Awaitable[bool]],
        on_change: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.unwanted = asyncio.Event()
        self.withdrawn = asyncio.Event()
        # Set while its GPUs are unusable because its failed engine still holds them.
        self.wedge = ""
        # Set before it runs, if it may not.
        self.refusal: ReplicaError | None = None
        self._inventory = inventory
        self._library = library
        self._launcher = launcher
        self._activity = activity
        self._is_caused_by_owner = is_caused_by_owner
        self._on_change = on_change
        self._status = pb.ReplicaStatus(id=spec.id)
        self._engine: LoadedEngine | None = None
        self._server: Server | None = None
        self._gate: RequestGate | None = None
        self._files: FileWatch | None = None
        self._start = StartWatch(spec, inventory.settings.frozen_seconds)
        self._admission = Admission(spec, inventory, launcher.proofs)
        self._is_gone = False
        self._log = log.bind(model=spec.model, replica=spec.id)

    @property
    def server(self) -> RequestGate | None:
        """The gate for its requests, while it takes any."""
        return self._gate if self._status.state == pb.REPLICA_STATE_READY else None

    @property
    def _is_stalled(self) -> bool:
        return self._server.watchdog.stalled if self._server else self._start.stalled

    def notices(self) -> list[str]:
        return list(self._files.notices.values()) if self._files and self.server else []

    def status(self) -> pb.ReplicaStatus:
        status = pb.ReplicaStatus()
        status.CopyFrom(self._status)
        if self._engine:
            status.MergeFrom(self._engine.logged_status())
        status.active = self._server.active if self._server else 0
        status.stalled = self._is_stalled
        status.silent = self._server is not None and self._server.watchdog.silent
        process = self._engine and self._engine.process
        if process and not process.exited.is_set():
            status.pid = process.pid
        return status

    def tenants(self) -> dict[str, Tenant] | None:
        """Its part in each GPU. None before its engine starts, and once the memory is back."""
        engine, server = self._engine, self._server
        if engine is None or engine.process is None or self._is_gone:
            return None
        is_at_work = server is None or server.watchdog.has_work
        held = {each: self._admission.grown(each, mib) for each, mib in engine.measured_mib.items()}
        return {
            share.device: Tenant(
                pids=engine.pids or (engine.process.pid,),
                planned_mib=share.total_mib,
                measured_mib=held.get(share.device),
                is_settled=server is not None and not engine.process.is_ending,
                worked_at=server.idle_since if server and not is_at_work else time.monotonic(),
                is_slowed=bool(
                    server and (server.stream_speed.is_suspect or server.watchdog.stalled)
                ),
            )
            for share in self.spec.layout.shares
        }

    async def until_idle(self) -> None:
        if self._server:
            await self._server.idle.wait()

    async def run(self) -> None:
        """Run until it is unwanted and gone. Cancelling stops its engine at once."""
        try:
            with self._launcher.engine_for(self.spec) as engine:
                self._engine = engine
                await self._live(engine)
        except OSError as error:
            self._note_failure(error)
        if self._status.HasField("failure"):
            self._enter(pb.REPLICA_STATE_FAILED)
        await self.unwanted.wait()

    async def _live(self, engine: LoadedEngine) -> None:
        failure = None
        try:
            if self.refusal:
                raise self.refusal
            await race(self._serve(engine), self._drain_when_unwanted(), self._hand_over())
            await engine.slots.save_all()
        except Exception as error:
            engine.slots.saved.discard()
            failure = await self._explained(error, engine.process)
            failure = engine.parts.blame(failure) if isinstance(failure, ReplicaError) else failure
            if self._server:
                # Its requests move now, because stopping the engine can take long.
                is_own = await self._note_if_own(failure)
                self._server.abandon(_as_engine_error(failure) if is_own else _withdrawal())
                self._enter(pb.REPLICA_STATE_STOPPING)
        finally:
            await engine.unload()
        is_released = await engine.until_released()
        self._is_gone = True
        if failure and not self._server:
            await self._note_if_own(failure)
        if self._status.HasField("failure"):
            await self._admission.forget_proof()
        # The owner's program may take the memory as fast as it comes back.
        has_frozen = self._status.failure.kind == pb.FAILURE_KIND_FROZEN
        is_memory_stuck = has_frozen and not self.withdrawn.is_set()
        if not is_released and (is_memory_stuck or self.status().HasField("pid")):
            await self._stay_wedged(engine)

    async def _serve(self, engine: LoadedEngine) -> None:
        if not self._admission.has_run_here:
            await engine.check_architecture()
        model = await self._fetch()
        files = self._files = await asyncio.to_thread(FileWatch, model)
        self._status.checksums[:] = model.checksums
        self._enter(pb.REPLICA_STATE_LOADING)
        await race(self._run_engine(engine, model, files), files.run(), engine.parts.watch())

    async def _load(self, engine: LoadedEngine, model: LocalModel) -> Prober:
        start, is_checked = self._start, asyncio.Event()

        async def check(process: EngineProcess) -> Prober:
            start.progress()
            start.is_checking = True
            self._enter(pb.REPLICA_STATE_CHECKING)
            prober = Prober(
                self.spec,
                engine.adapter,
                process,
                self._inventory,
                self._activity,
                self._on_checked,
            )
            await self._admission.admit(prober, model, process.family())
            start.progress()
            is_checked.set()
            return prober

        loading = asyncio.ensure_future(engine.load(model, check))
        monitor = self._inventory.monitor
        await race(loading, watch_start(start, engine, monitor, is_checked, self._on_change))
        return loading.result()

    async def _run_engine(self, engine: LoadedEngine, model: LocalModel, files: FileWatch) -> None:
        spec, settings = self.spec, self._inventory.settings
        prober = await self._load(engine, model)
        if changed := await files.failure():
            raise changed
        files.is_loaded = True
        process = engine.process
        assert process is not None
        self._status.MergeFrom(
            pb.ReplicaStatus(measured_mib=engine.measured_mib, runtime=process.runtime())
        )
        watchdog = Watchdog(prober.timing, batch_tokens(spec), settings.frozen_seconds)
        server = self._server = Server(
            engine.adapter, spec.config.slots, watchdog, process.was_killed
        )
        health_checker = HealthChecker(spec.layout, prober, server, self._inventory, self._activity)
        self._gate = RequestGate(server, health_checker, files, process.output.requests)
        engine.parts.on_excuse = lambda: watchdog.excuse(time.monotonic())
        engine.parts.has_requests = lambda: not server.idle.is_set()
        begin_saving(engine, spec, model.checksums, watchdog)
        process.output.begin_serving()
        self._enter(pb.REPLICA_STATE_READY)
        with self._activity.serving(spec, lambda: watchdog.has_work):
            await race(
                engine.until_exited(),
                server.watch(self._on_change),
                health_checker.run(),
                self._admission.keep_proof(prober, engine),
                excuse_preparation(watchdog, engine.pids, has_gpu=bool(spec.layout.shares)),
            )
        raise ReplicaError(pb.FAILURE_KIND_CRASHED, f"The engine {process.describe_exit()}.")

    async def _explained(self, error: Exception, process: EngineProcess | None) -> Exception:
        """The failure with its cause, as far as the files and the engine's end tell."""
        # A changed file shows as a crash, a freeze or garbage, and no hardware is to blame.
        if self._files and (changed := await self._files.failure()):
            self._start.progress()
            return changed
        if process is None or not isinstance(error, ReplicaError) or error.part:
            return error
        if error.kind == pb.FAILURE_KIND_CRASHED:
            if (cause := await process.crash_cause()) is None:
                error.is_engine_alive = True
            else:
                error = ReplicaError(error.kind, f"The engine {process.describe_exit()}.")
                error.last_output = cause
        elif error.kind == pb.FAILURE_KIND_LOAD and self._start.is_checking:
            error.is_engine_alive = not process.exited.is_set()
        return error

    async def _drain_when_unwanted(self) -> None:
        await self.unwanted.wait()
        self._enter(pb.REPLICA_STATE_STOPPING)
        if self._server:
            await wait_for_event(self._server.idle, DRAIN_SECONDS)
        # A stall is waited out, since a frozen engine may have wedged its card.
        while self._is_stalled or (self._server and self._server.watchdog.silent):
            await asyncio.sleep(0.1)

    async def _hand_over(self) -> None:
        await self.withdrawn.wait()
        self._enter(pb.REPLICA_STATE_STOPPING)
        if self._server and not await wait_for_event(self._server.idle, HANDOVER_SECONDS):
            self._server.abandon(_withdrawal())

    async def _note_if_own(self, error: Exception) -> bool:
        """Record a failure, unless the host's owner caused it. Returns whether it was recorded."""
        if await self._is_caused_by_owner():
            self._enter(pb.REPLICA_STATE_STOPPING)
            return False
        self._note_failure(error)
        return True

    async def _stay_wedged(self, engine: LoadedEngine) -> None:
        what = "survived SIGKILL" if self.status().HasField("pid") else "left its memory taken"
        self.wedge = f"An engine hung and {what}. The host needs a reboot, or a power cycle."
        self._note_failure(ReplicaError(pb.FAILURE_KIND_WEDGED, self.wedge))
        self._enter(pb.REPLICA_STATE_FAILED)
        while not await engine.until_released(0):
            await asyncio.sleep(1)
        self.wedge = ""

    def _on_checked(self, results: pb.ReplicaStatus) -> None:
        self._status.ClearField("probe")
        self._status.ClearField("postponed")
        self._status.MergeFrom(results)
        self._on_change()

    async def _fetch(self) -> LocalModel:
        def on_progress(phase: Phase, done: int, total: int) -> None:
            self._enter(_STATE_OF_PHASE[phase])
            self._status.done_bytes, self._status.total_bytes = done, total

        try:
            return await self._library.fetch(self.spec.manifest, on_progress)
        except OutriderError as error:
            raise ReplicaError(pb.FAILURE_KIND_FILES, str(error)) from error

    def _enter(self, state: pb.ReplicaState.ValueType) -> None:
        if state != self._status.state:
            self._status.state = state
            self._status.done_bytes = self._status.total_bytes = 0
            self._log.debug(pb.ReplicaState.Name(state).removeprefix("REPLICA_STATE_").lower())
            self._on_change()

    def _note_failure(self, error: Exception) -> None:
        expected = isinstance(error, OutriderError | OSError)
        failure = self._status.failure
        failure.kind, failure.message = pb.FAILURE_KIND_OTHER, str(error)
        if isinstance(error, ReplicaError):
            failure.kind, failure.engine_alive = error.kind, error.is_engine_alive
            failure.part = error.part
            if error.last_output:
                failure.message += f" Its last output: {error.last_output}"
        exception = None if expected else error
        self._log.warning("replica failed", reason=failure.message, exc_info=exception)
        failure.under_requests = self._server is not None and self._server.had_requests


def _withdrawal() -> EngineError:
    return EngineError(503, "withdrawn", "The host's owner needed the machine back.")


def _as_engine_error(error: Exception) -> EngineError:
    kind = error.kind if isinstance(error, ReplicaError) else pb.FAILURE_KIND_OTHER
    if kind == pb.FAILURE_KIND_FILES:
        return files_changed()
    codes = {pb.FAILURE_KIND_FROZEN: "engine_frozen", pb.FAILURE_KIND_CRASHED: "engine_lost"}
    codes[pb.FAILURE_KIND_DISCONNECTED] = "engine_lost"
    return EngineError(502, codes.get(kind, "engine_error"), str(error))
