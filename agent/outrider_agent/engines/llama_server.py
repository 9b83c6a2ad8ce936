"""The `llama-server` kind: the operator's own binary."""

import re
from collections.abc import Mapping
from pathlib import Path

from outrider_agent.engines import listing
from outrider_agent.engines.engine import Launch
from outrider_agent.engines.llama_cpp import speculation, tuning
from outrider_agent.engines.visibility import pinned_names
from outrider_protos.engine_flags import FLAGS, words_of
from outrider_protos.errors import OutriderError
from outrider_protos.v1.model_pb2 import FILE_ROLE_PROJECTOR

_DEVICE = re.compile(r"^ +(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
_NOT_GPUS = ("BLAS", "CPU", "RPC")


async def list_devices(path: Path, environment: Mapping[str, str]) -> listing.Listing:
    output = await listing.run([str(path), "--list-devices"], environment)
    if output.status != 0 or "Available devices" not in output.text:
        raise OutriderError(
            f"{path} --list-devices failed: {output.last_line}. "
            "Repair that build of llama-server, or use a newer one."
        )
    devices = [
        listing.listed_device(name, description, int(total), int(free), None, False)
        for name, description, total, free in _DEVICE.findall(output.text)
        if not name.startswith(_NOT_GPUS)
    ]
    about = await listing.run([str(path), "--version"], environment)
    version = re.search(r"^version: (.+)$", about.text, re.MULTILINE)
    return listing.Listing(version[1] if version else "unknown", devices, output.gpu_error)


async def lacking_flags(path: Path, environment: Mapping[str, str]) -> tuple[str, ...]:
    """Those of a model's flags that this build is too old or too new for."""
    output = await listing.run([str(path), "--help"], environment)
    entries = re.findall(r"(?m)^-[\w-]+(?:, +-[\w-]+)*", output.text)
    known = set(re.split(r"[, ]+", " ".join(entries)))
    if "--ctx-size" not in known:
        return ()
    no_draft = () if speculation.NEWEST_FLAG in known else (speculation.OPTION,)
    return (*(flag for flag in FLAGS if flag not in known), *no_draft)


def argv(path: Path, launch: Launch) -> list[str]:
    config = launch.config
    batch, ubatch = launch.batch_sizes
    remote = [f"RPC{index}" for index in range(sum(each.devices for each in launch.servers))]
    defaults = {
        "--threads": launch.threads,
        "--ctx-checkpoints": tuning.CHECKPOINTS_PER_SLOT,
    }
    plan = {
        "--model": launch.weights,
        "--mmproj": launch.components.get(FILE_ROLE_PROJECTOR),
        **{each.flag: each.value for each in speculation.settings(launch)},
        "--lora": ",".join(map(_csv_field, launch.adapters)) or None,
        "--override-kv": _longer_context(launch),
        "--chat-template-file": launch.chat_template,
        "--host": launch.socket,
        "--verbosity": tuning.VERBOSITY,
        "--fit": "off",
        "--ctx-size": config.context * config.slots,
        "--parallel": config.slots,
        # The engine's cache in RAM is common to all keys, so the agent saves slots in its place.
        "--cache-ram": 0,
        "--slot-save-path": f"{launch.socket.parent}/",
        "--batch-size": batch,
        "--ubatch-size": ubatch,
        "--cache-type-k": config.kv_type,
        "--cache-type-v": config.kv_type,
        "--flash-attn": launch.flash_attention,
        "--pooling": config.pooling or None,
        # Before --device, which names the devices that it adds.
        "--rpc": ",".join(each.endpoint for each in launch.servers) or None,
        "--device": ",".join([*remote, *pinned_names(launch.devices)]) or "none",
        "--n-gpu-layers": sum(launch.layer_split),
        "--tensor-split": ",".join(map(str, launch.layer_split)) or None,
        "--n-cpu-moe": launch.layout.cpu_expert_layers or None,
    }
    switches = ["--jinja", "--no-webui", "--no-context-shift"]
    if launch.embeds:
        switches.append("--embeddings")
    if FILE_ROLE_PROJECTOR in launch.components and not launch.devices:
        switches.append("--no-mmproj-offload")
    own = [word for flag in launch.flags.items() for word in words_of(*flag)]
    # The last of a repeated flag wins: the operator overrides the defaults, but not the plan.
    return [str(path), *_flags(defaults), *launch.arguments, *own, *_flags(plan), *switches]


def _longer_context(launch: Launch) -> str | None:
    """Overrides for older builds, which cut a slot to the trained context even under YaRN."""
    if launch.header is None:
        return None
    values = {each.key: int(each.numbers[0]) for each in launch.header.values if each.numbers}
    trained, original = values.get("context_length", 0), "rope.scaling.original_context_length"
    if launch.config.context <= trained:
        return None
    # YaRN's original context would otherwise follow the new one.
    changed = {"context_length": launch.config.context, original: values.get(original, trained)}
    return ",".join(f"{launch.header.architecture}.{k}=int:{v}" for k, v in changed.items())


def _csv_field(path: Path) -> str:
    return '"{}"'.format(str(path).replace('"', '""')) if "," in str(path) else str(path)


def _flags(values: Mapping[str, object]) -> list[str]:
    return [
        word for flag, value in values.items() if value is not None for word in (flag, str(value))
    ]
