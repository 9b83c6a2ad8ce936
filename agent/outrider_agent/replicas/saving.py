"""Lets a ready engine save prompts, and restore those of engines that are like it."""

import hashlib
import re
import time
from collections.abc import Sequence

import msgspec

from outrider_agent.engines.engine import Engine
from outrider_agent.engines.llama_cpp.load_log import LoadLog
from outrider_agent.engines.llama_cpp.slots.saved_prompts import ReadyEngine
from outrider_agent.replicas.health.watchdog import Watchdog
from outrider_agent.replicas.loading import LoadedEngine
from outrider_protos.v1 import replica_pb2 as pb

# Arguments that differ from host to host, and change nothing that an engine computes.
_HARMLESS = re.compile(
    r"(?<!\S)(?:(?:-cram|--cache-ram|-tb?|--threads(?:-batch)?) |cache_ram_mib=|\S+\.n_threads=)\S+"
)


def begin_saving(
    engine: LoadedEngine, spec: pb.ReplicaSpec, checksums: Sequence[str], watchdog: Watchdog
) -> None:
    assert engine.process is not None
    assert engine.launch is not None
    # llama-server also takes its arguments from variables.
    variables = [f"{k}={v}" for k, v in engine.launch.environment.items() if "LLAMA_ARG_" in k]
    arguments = [*engine.launch.arguments, *sorted(variables)]
    log, config = engine.process.log, spec.config
    # A saved slot lacks the draft's own cache, and the engine fails the request that meets the gap.
    kv_mib = 0 if config.draft in ("model", "mtp") else log.kv_mib
    engine.slots.open(
        ReadyEngine(
            fingerprint(spec, checksums, engine.build().engine, arguments, log),
            config.context,
            bytes_per_token=kv_mib * 2**20 / (config.context * config.slots),
            seconds_per_token=lambda: 1 / (watchdog.timing.prompt_tokens_per_second or 1),
            excuse=lambda: watchdog.excuse(time.monotonic()),
        )
    )


def fingerprint(
    spec: pb.ReplicaSpec,
    checksums: Sequence[str],
    engine: Engine,
    arguments: Sequence[str],
    log: LoadLog,
) -> bytes:
    """Equal for engines that can use each other's state. `arguments` are the operator's.

    llama.cpp restores other weights' state in silence, so a setting counts unless it is known not
    to matter.
    """
    config, manifest = pb.RunConfig(), spec.manifest
    config.CopyFrom(spec.config)
    config.ubatch = 0
    arguments = _HARMLESS.sub("", " ".join(arguments)).split()
    # The context matters only in that LongRoPE switches to other factors beyond the original one.
    if log.original_context and not (spec.engine_args or arguments):
        config.context = int(config.context > log.original_context)
    parts = (
        checksums if checksums and all(checksums) else spec.id,
        [each.role for each in manifest.files],
        (manifest.convert_to, manifest.converter),
        (engine.kind, engine.version),
        config.SerializeToString(deterministic=True),
        log.without_flash_attention,
        list(spec.engine_args),
        arguments,
    )
    return hashlib.sha256(msgspec.json.encode(parts)).digest()
