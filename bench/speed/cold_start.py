"""The wait for the first token of a model that is on disk and not loaded."""

import json
import re
import signal
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from statistics import median

import psutil
import uvloop

from bench.speed import client
from bench.speed.report import Report, interleaved, with_range
from bench.speed.rig import MODEL, Rig, Target, as_target
from tests.support.cluster import until
from tests.support.real_ollama import Ollama
from tests.support.smol import smol_gguf

ROUNDS, FIRST_ROUNDS = 7, 3
FIRST, AGAIN, SWAP = "First ever", "Loaded before", "Swap"
# An engine zeroes its KV cache as it starts, and Outrider's default one is eight times Ollama's.
ALIKE = "Loaded before, with Ollama's context"
_OLLAMAS_CONTEXT = {"context": 4096, "slots": 1}
OTHER = "other"
_POLL_SECONDS = 0.005
# For what follows an unload to be over before the next start is timed.
_SETTLE_SECONDS = 0.3
# Ollama does not run a file's own template. With this one it reads the same prompt as the others.
_CHATML = '''TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""'''
_QUESTION = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "Why is the sky blue?"},
]

# A case, a contestant's name, and its seconds.
Timed = tuple[str, str, float]


class OutriderHost:
    """A new proxy and agent that have hashed the files, as `ollama create` does."""

    def __init__(self, rig: Rig, files: Mapping[str, Path], *options: object) -> None:
        cluster = self.cluster = rig.cluster()
        cluster.start_agent("host", *options)
        for name, file in files.items():
            cluster.add_model(name, file)
            assert cluster.run("model", "pull", name).returncode == 0
        self.target = as_target(cluster)

    def loaded(self) -> list[str]:
        return [each["name"] for each in self.cluster.status()["models"] if each["replicas"]]

    def unload(self, model: str) -> None:
        self.cluster.admin("POST", "models", model, "unload")
        until(lambda: not self.loaded())
        time.sleep(_SETTLE_SECONDS)

    def probed(self, model: str) -> client.Json:
        """The model's replica, once its postponed probes are over."""
        until(lambda: not self.cluster.ready(model)[0]["probes_postponed"], 300)
        return self.cluster.ready(model)[0]


class OllamaHost:
    def __init__(self, rig: Rig, files: Mapping[str, Path], **variables: str) -> None:
        ollama = Ollama(rig.home("ollama"), rig.home("store"), **variables)
        self.ollama = rig.enter_context(ollama.running())
        for name, file in files.items():
            ollama.create(name, f"FROM {file}", _CHATML)
        self.target = Target("Ollama", ollama.url)

    def loaded(self) -> list[str]:
        return [row.partition(":")[0] for row in self.ollama.run("ps").stdout.splitlines()[1:]]

    def unload(self, model: str) -> None:
        self.ollama.run("stop", model)
        until(lambda: not self.loaded())
        time.sleep(_SETTLE_SECONDS)


def with_room_for_one(rig: Rig, room_mib: int) -> tuple[OutriderHost, OllamaHost]:
    """Each has the files of two models, and can load only one at a time."""
    files = {MODEL: smol_gguf(), OTHER: _changed_copy(smol_gguf(), rig.home("other"))}
    outrider = OutriderHost(rig, files, "--max-ram-mib", room_mib)
    return outrider, OllamaHost(rig, files, OLLAMA_MAX_LOADED_MODELS="1")


def first_token(report: Report) -> None:
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case, name, taken in _all_starts():
        seconds[case][name].append(taken)
    rows = []
    for case, by_name in seconds.items():
        ours, theirs, bare = (by_name[each] for each in ("Outrider", "Ollama", "Engine"))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        figures = (with_range(each) if each else None for each in (bare, theirs, ours, ratios))
        rows.append((case, len(ratios), *figures))
        report.at_most(f"Cold start ÷ Ollama's: {case}", median(ratios), 1)
    report.table(
        "Seconds to the first token of SmolLM2-135M Q8_0, not loaded (real engines)",
        ("Start", "Rounds", "Bare engine", "Ollama", "Outrider", "Outrider ÷ Ollama"),
        rows,
    )


def _all_starts() -> Iterator[Timed]:
    files = {MODEL: smol_gguf()}
    for kind in interleaved([OutriderHost, OllamaHost], FIRST_ROUNDS):
        with Rig() as rig:
            target = kind(rig, files).target
            yield FIRST, target.name, _first_token(target, MODEL, time.monotonic())
    with Rig() as rig:
        outrider, ollama = OutriderHost(rig, files), OllamaHost(rig, files)
        ram_mib = yield from _restarts(AGAIN, rig, outrider, ollama)
        outrider.cluster.admin("PATCH", "models", MODEL, body=_OLLAMAS_CONTEXT)
        yield from _restarts(ALIKE, rig, outrider, ollama)
    yield from _swaps(room_mib=ram_mib * 11 // 10)


def _restarts(
    case: str, rig: Rig, outrider: OutriderHost, ollama: OllamaHost
) -> Generator[Timed, None, int]:
    """Loads the model once, and times the loads after that. Returns the MiB that it takes."""
    for each in (ollama, outrider):
        _first_token(each.target, MODEL, 0)
    replica = outrider.probed(MODEL)
    engine = psutil.Process(replica["pid"])
    command, environment = engine.cmdline(), engine.environ()
    for each in (ollama, outrider):
        each.unload(MODEL)
    for each in interleaved([outrider, ollama, None], ROUNDS):
        if each is None:
            yield case, "Engine", _bare_start(rig, command, environment)
        else:
            yield case, each.target.name, _first_token(each.target, MODEL, time.monotonic())
            each.unload(MODEL)
    return replica["parts"][0]["ram_mib"]


def _swaps(room_mib: int) -> Iterator[Timed]:
    """Each has room for one model, and is asked for the other as soon as an answer has ended."""
    with Rig() as rig:
        outrider, ollama = with_room_for_one(rig, room_mib)
        for model in (MODEL, OTHER):
            _first_token(outrider.target, model, 0)
            outrider.probed(model)
        outrider.unload(OTHER)
        for each in interleaved([outrider, ollama], ROUNDS):
            _first_token(each.target, OTHER, 0)
            yield SWAP, each.target.name, _first_token(each.target, MODEL, time.monotonic())
            assert each.loaded() == [MODEL], "there was no swap"
            each.unload(MODEL)


def _bare_start(rig: Rig, command: list[str], environment: dict[str, str]) -> float:
    """Starts an agent's engine without the agent, and asks it as soon as it listens."""
    *program, given = command
    job = json.loads(given) | {"socket": "127.0.0.1"}
    job["settings"] |= {"port": 0, "slot_save_path": f"{rig.home('slots')}/"}
    began = time.monotonic()
    engine = rig.start("engine", [*program, json.dumps(job)], environment)
    while not (listening := re.search(r"listening on (http:\S+)\n", engine.stderr)):
        assert engine.process.poll() is None, engine.stderr
        time.sleep(_POLL_SECONDS)
    seconds = _first_token(Target("Engine", listening[1]), MODEL, began)
    engine.stop(signal.SIGKILL)
    return seconds


def _first_token(target: Target, model: str, since: float) -> float:
    async def ask() -> client.Streamed:
        body = {"model": model, "messages": _QUESTION, "max_tokens": 4, "temperature": 0}
        async with client.session() as http:
            return await client.stream(http, target, body)

    return uvloop.run(ask()).arrivals[0] - since


def _changed_copy(file: Path, directory: Path) -> Path:
    """The same model with another checksum: Ollama shares an engine between equal files."""
    copy, content = directory / "other.gguf", bytearray(file.read_bytes())
    content[-4] ^= 1  # the lowest bit of one weight
    copy.write_bytes(content)
    return copy
