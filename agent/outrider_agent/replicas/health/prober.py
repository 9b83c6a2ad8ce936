"""Measures one engine by probes, and publishes the results. `checker.py` decides when."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable

import psutil

from outrider_agent.devices.host import usable_cpus
from outrider_agent.engines.adapter import EngineAdapter, EngineError
from outrider_agent.engines.process import EngineProcess
from outrider_agent.inventory import Inventory
from outrider_agent.replicas.device_activity import DeviceActivity
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.health.probe import SENTENCE_TOKENS, TOKENS, Timing, probe, warm_up
from outrider_agent.replicas.health.progress import ProgressMonitor
from outrider_agent.replicas.health.watchdog import Work
from outrider_protos.runtime import wait_for_event
from outrider_protos.v1 import replica_pb2 as pb
from outrider_protos.v1.model_pb2 import FILE_ROLE_ADAPTER

# A run below this share of the best so far is repeated: a hiccup is not a slowdown.
_POOR, _RUNS = 0.7, 3
_SLOW = 0.5
# A short prompt measures latency, not speed. A long one is timed only where that is quick.
_LONG_PROMPT_TOKENS, _LONG_PROMPT_SECONDS = 256, 1.5
# CUDA and Vulkan choose kernels by the size of a batch, and compile each at its first use: there is
# one for each size up to 8, and then one for each power of two.
_WARM_UP_WORDS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 24, 48, 96, 192, 384, 512)
_SHORT_PROBE_TOKENS = 8
_TRIAL_SECONDS = 3.0
_ALL_CORES_PERCENT = 75
_EXIT_REPORT_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the probes of a load have shown, for a later load in the same place to go by."""

    timing: Timing
    probe_seconds: float
    is_slowed_by_streaming: bool


class Prober:
    def __init__(
        self,
        spec: pb.ReplicaSpec,
        engine: EngineAdapter,
        process: EngineProcess | None,
        inventory: Inventory,
        activity: DeviceActivity,
        publish: Callable[[pb.ReplicaStatus], None],
    ) -> None:
        # None for an attached server, which may have other clients instead.
        self._process = process
        self.other_requests: Callable[[], int] = lambda: 0
        self.timing = Timing(None, None)
        # Set once the replica serves. Probes then run under its watchdog.
        self.progress: ProgressMonitor | None = None
        self.best_speed = self.latest_speed = 0.0
        self.probed_at = 0.0
        # It serves, and `admit` is still to run.
        self.is_postponed = False
        self.has_admitted = asyncio.Event()
        self.quickest_seconds = float("inf")
        # Whether sending each token slows the engine: it takes all cores, or this agent carries
        # its traffic to remote parts.
        self.is_slowed_by_streaming = bool(spec.layout.parts)
        self._spec = spec
        self._engine = engine
        self._inventory = inventory
        self._activity = activity
        self._publish = publish
        self._usual_output = spec.usual_output
        self._has_gpu = bool(spec.layout.shares) or any(p.layout.shares for p in spec.layout.parts)
        self._count = 0

    async def admit(self) -> None:
        """Warms the engine up and times it. A first run pays for compiling, so it never counts."""
        config = self._spec.config
        self.best_speed = (await self._probe_at_start(2, _SHORT_PROBE_TOKENS)).speed
        timing, result = await self._best_run()
        self.timing = timing
        affordable = _LONG_PROMPT_SECONDS * (timing.prompt_tokens_per_second or 0)
        # A vocabulary of bytes takes four times the usual tokens for the probe's two sentences.
        per_sentence = max(SENTENCE_TOKENS, timing.prompt_tokens // 2)
        sentences = int(min(_LONG_PROMPT_TOKENS, affordable, config.context // 2) / per_sentence)
        if self._has_gpu:
            words = min(affordable, config.context // 2) * SENTENCE_TOKENS / per_sentence
            await self._warm_up(int(words))
        if sentences > 2:
            if self._has_gpu:
                await self._fill_slots(sentences)
            self.timing = await self._probe_at_start(sentences)
            self.best_speed = max(self.best_speed, self.timing.tokens_per_second or 0)
        deadline = time.monotonic() + _TRIAL_SECONDS
        while self._spec.trial and time.monotonic() < deadline:
            await self._fill_slots(max(2, sentences))
        if self._spec.trial or self._is_poor(timing):
            timing, result = await self._best_run()
        self.is_postponed = False
        self._record(timing, result)
        self.has_admitted.set()

    async def postpone(self, earlier: Findings | None) -> bool:
        """Leaves `admit` to the first `measure`, if that is safe. Returns whether it is.

        A GPU can go wrong with nothing changed, so it needs earlier findings and a short probe
        that agrees with them. For the CPU either one is enough.
        """
        if self._has_gpu and not earlier:
            return False
        if earlier and self._usual_output == pb.OUTPUT_UNKNOWN:
            self._usual_output = earlier.timing.output
        if self._has_gpu or not earlier:
            began = time.monotonic()
            if not (
                timing := await self._short_run(_SLOW * earlier.timing.speed if earlier else 0)
            ):
                return False
            earlier = earlier or Findings(timing, time.monotonic() - began, False)
        self.timing, self.is_slowed_by_streaming = earlier.timing, earlier.is_slowed_by_streaming
        self.best_speed = self.latest_speed = speed = self.timing.speed
        self.probed_at, self.quickest_seconds = time.monotonic(), earlier.probe_seconds
        self.is_postponed = True
        prompt_speed = self.timing.prompt_tokens_per_second or 0
        speeds = pb.PostponedProbes(speed=speed, prompt_speed=prompt_speed)
        self._publish(pb.ReplicaStatus(postponed=speeds))
        return True

    def findings(self) -> Findings:
        timing = dataclasses.replace(self.timing, output=self._usual_output)
        return Findings(timing, self.quickest_seconds, self.is_slowed_by_streaming)

    async def measure(self) -> None:
        """Runs a full probe, repeated if it is poor. Raises on garbage, or if the engine fails."""
        if self.is_postponed:
            await self.admit()
        else:
            self._record(*await self._best_run())

    async def is_unchanged(self) -> bool:
        """Whether a short probe finds the engine about as fast as before, and its output sound."""
        timing, _ = await self._run_once(explain=False, tokens=_SHORT_PROBE_TOKENS)
        self.probed_at = time.monotonic()
        return timing.speed >= _SLOW * self.latest_speed and not self._is_garbage(timing.output)

    @property
    def was_slow(self) -> bool:
        return self.latest_speed < _SLOW * self.best_speed

    def neighbours(self) -> int:
        """How many others are at work or loading on its devices."""
        is_beside_a_load = self.progress and self._activity.is_loading_on(self._spec.layout)
        busy = self._activity.busy_neighbours(self._spec) + self.other_requests()
        return busy + bool(is_beside_a_load)

    def _note_answer(self) -> None:
        if self._process:
            self._process.note_answer()

    def _cpu_times(self) -> tuple[float, float]:
        """The seconds for which the engine has run, and has waited for a core."""
        process = self._process
        return (process.cpu_seconds(), process.waited_seconds()) if process else (0, 0)

    async def _fill_slots(self, sentences: int) -> None:
        # Once it serves, the slots that hold conversations are left alone.
        free = self._engine.cached_tokens.count(0) if self.is_postponed else self._spec.config.slots
        await asyncio.gather(*(self._probe_at_start(sentences) for _ in range(free)))

    async def _warm_up(self, most_words: int) -> None:
        """Has the usual kernels compiled now, and not while a client waits."""
        for words in sorted({min(each, max(1, most_words)) for each in _WARM_UP_WORDS}):
            work = Work(words, whole=True)
            with self.progress.watching(work) if self.progress else contextlib.nullcontext():
                await warm_up(self._engine, words)
            self._note_answer()

    async def _probe_at_start(self, sentences: int, tokens: int = TOKENS) -> Timing:
        timing = await self._probe(self._note_answer, tokens, sentences)
        self._note_answer()
        return timing

    async def _short_run(self, least_speed: float) -> Timing | None:
        """A short probe, if it is sound and fast enough. It gets two tries: the first compiles."""
        for _ in range(2):
            timing = await self._probe_at_start(2, _SHORT_PROBE_TOKENS)
            if self._is_garbage(timing.output):
                return None
            if timing.speed > least_speed:
                return timing
        return None

    async def _best_run(self) -> tuple[Timing, pb.Probe]:
        runs = [await self._run_once(explain=not self._count)]
        while len(runs) < _RUNS and self._is_poor(runs[-1][0]):
            runs.append(await self._run_once(explain=True))
        if all(self._is_garbage(timing.output) for timing, _ in runs):
            self._blame_settings()
            raise ReplicaError(
                pb.FAILURE_KIND_GARBAGE,
                f"The engine answered {_RUNS} probes with garbage. Suspect the driver, the build, "
                "or the link between the cards of a split.",
            )
        timing, result = max(
            runs, key=lambda run: (not self._is_garbage(run[0].output), run[0].speed)
        )
        if not result.devices:
            result.devices.extend(runs[-1][1].devices)
        return timing, result

    def _record(self, timing: Timing, result: pb.Probe) -> None:
        self._count += 1
        self.probed_at = time.monotonic()
        self.best_speed, self.latest_speed = max(self.best_speed, timing.speed), timing.speed
        if self._usual_output != pb.OUTPUT_RECITED:
            self._usual_output = timing.output
        self.timing = dataclasses.replace(self.timing, tokens_per_second=timing.tokens_per_second)
        self.is_slowed_by_streaming |= (
            result.engine_cpu_percent > _ALL_CORES_PERCENT * usable_cpus()
        )
        if (url := self._spec.attached.url) and self._inventory.attached[url].reading.is_local:
            # Its process is not known, so the whole host's load stands for it.
            self.is_slowed_by_streaming = result.host_cpu_percent > _ALL_CORES_PERCENT
        result.number = self._count
        self._publish(
            pb.ReplicaStatus(
                probe=result,
                tokens_per_second=self.timing.tokens_per_second,
                prompt_tokens_per_second=self.timing.prompt_tokens_per_second,
            )
        )

    async def _run_once(self, *, explain: bool, tokens: int = TOKENS) -> tuple[Timing, pb.Probe]:
        began, host_before, before = time.monotonic(), psutil.cpu_times(), self._cpu_times()
        result = pb.Probe(neighbours=self.neighbours())
        reading: list[asyncio.Task[None]] = []

        async def read_sensors() -> None:
            devices = await self._inventory.monitor.fresh_devices()
            ours = (share.device for share in self._spec.layout.shares)
            result.devices.extend(devices[each] for each in ours if each in devices)

        def on_token() -> None:
            result.neighbours = max(result.neighbours, self.neighbours())
            self._note_answer()
            # Reads the sensors now: a card at rest has low clocks however healthy it is.
            if explain and not reading:
                reading.append(asyncio.create_task(read_sensors()))

        try:
            timing = await self._probe(on_token, tokens)
            seconds, host_after = time.monotonic() - began, psutil.cpu_times()
            if self._process:
                used, waited = self._cpu_times()
                result.engine_cpu_percent = max(0, 100 * (used - before[0]) / seconds)
                result.engine_wait_percent = max(0, 100 * (waited - before[1]) / seconds)
            if reading:
                await asyncio.wait(reading, timeout=1)
        finally:
            for task in reading:
                task.cancel()
        if tokens == TOKENS:
            self.quickest_seconds = min(self.quickest_seconds, seconds)
        if total := sum(host_after) - sum(host_before):
            result.host_cpu_percent = 100 * (1 - (host_after.idle - host_before.idle) / total)
        result.speed, result.output = timing.speed, timing.output
        return timing, result

    async def _probe(self, on_token: Callable[[], None], tokens: int, sentences: int = 2) -> Timing:
        if self.progress is None:
            return await probe(self._engine, sentences, on_token, tokens)
        try:
            return await self.progress.probe(on_token, tokens, sentences)
        except EngineError as error:
            if self._process:
                # If it has died, its exit says more than our failed request does.
                await wait_for_event(self._process.exited, 1)
                await asyncio.sleep(_EXIT_REPORT_SECONDS)
            raise ReplicaError(
                pb.FAILURE_KIND_CRASHED, f"The engine failed a probe. {error}"
            ) from error

    def _blame_settings(self) -> None:
        """Spare the card if a model with adapters or flags has never been seen to work."""
        spec = self._spec
        has_adapter = any(file.role == FILE_ROLE_ADAPTER for file in spec.manifest.files)
        if (has_adapter or spec.engine_args) and self._usual_output == pb.OUTPUT_UNKNOWN:
            raise ReplicaError(
                # As a failed load with the engine still alive, it would make the card suspect.
                pb.FAILURE_KIND_OTHER,
                "The engine answers with garbage. Check the model's --adapter and --engine-arg.",
            )

    def _is_poor(self, timing: Timing) -> bool:
        return timing.speed < _POOR * self.best_speed or self._is_garbage(timing.output)

    def _is_garbage(self, output: pb.Output.ValueType) -> bool:
        if self._usual_output == pb.OUTPUT_UNKNOWN:
            # What a model says on the CPU is what it is meant to say, however odd.
            return output == pb.OUTPUT_GARBAGE and self._has_gpu
        return output > self._usual_output
