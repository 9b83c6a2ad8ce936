"""The two kinds that are Python packages. Each runs in a worker under its own Python."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from outrider_agent.engines import binding_flags, listing
from outrider_agent.engines.engine import Launch
from outrider_agent.engines.llama_cpp import speculation, tuning
from outrider_protos.errors import OutriderError
from outrider_protos.v1.model_pb2 import FILE_ROLE_PROJECTOR

_COMPONENTS = {FILE_ROLE_PROJECTOR: "mmproj.path"}
RUN = str(Path(__file__).parent / "workers" / "run.py")
_FLASH_ATTENTION = {"auto": "auto", "on": "enabled", "off": "disabled"}
_ANSWER = re.compile(r"^listing: (.*)$", re.MULTILINE)


async def list_devices(kind: str, python: Path, environment: Mapping[str, str]) -> listing.Listing:
    output = await listing.run([str(python), RUN, kind, "list"], environment)
    found = _ANSWER.search(output.text)
    if not found:
        raise OutriderError(
            f"{kind} does not work in {python}: {output.last_line}. "
            f"Install it with `{python} -m pip install --upgrade {kind}`, or for a GPU with "
            "`outrider engine install`."
        )
    answer = json.loads(found[1])
    devices = [listing.listed_device(**device) for device in answer["devices"]]
    return listing.Listing(answer["version"], devices, output.gpu_error)


def xllamacpp_argv(python: Path, launch: Launch) -> list[str]:
    """Settings are attributes of xllamacpp's CommonParams."""
    defaults = {
        "cpuparams.n_threads": launch.threads,
        "cpuparams_batch.n_threads": launch.threads,
        "n_ctx_checkpoints": tuning.CHECKPOINTS_PER_SLOT,
    }
    plan = {
        **_shared_plan(launch),
        "model.path": str(launch.weights),
        **{name: str(launch.components.get(role, "")) for role, name in _COMPONENTS.items()},
        **{f"speculative.{each.attribute}": each.value for each in speculation.settings(launch)},
        "mmproj_use_gpu": bool(launch.devices),
        "verbosity": tuning.VERBOSITY,
        "fit_params": launch.is_dry_run,
        "n_parallel": launch.config.slots,
        # The engine's cache in RAM is common to all keys, so the agent saves slots in its place.
        "cache_ram_mib": 0,
        "slot_save_path": f"{launch.socket.parent}/",
        "cache_type_k": launch.config.kv_type,
        "cache_type_v": launch.config.kv_type,
        "embedding": launch.embeds,
        "ctx_shift": False,
        "ui": False,
        # The only sign of life while it holds back a tool call, or an answer that is not streamed.
        "endpoint_slots": True,
    }
    if not launch.devices:
        # Metal cannot be hidden, and would otherwise be lent the large batches.
        plan["no_op_offload"] = True
    own = binding_flags.for_xllamacpp(launch.flags)
    return _argv("xllamacpp", python, launch, defaults, own | plan)


def llama_cpp_python_argv(python: Path, launch: Launch) -> list[str]:
    """Settings are fields of llama.h's llama_model_params and llama_context_params."""
    if FILE_ROLE_PROJECTOR in launch.components:
        raise OutriderError(
            "The llama-cpp-python engine cannot read images. "
            "Run this model on xllamacpp or llama-server, or give it `--projector none`."
        )
    if launch.config.pooling == "rank":
        raise OutriderError(
            "The llama-cpp-python engine cannot rerank. Use xllamacpp or llama-server."
        )
    defaults = {"n_threads": launch.threads, "n_threads_batch": launch.threads, "swa_full": False}
    plan = {
        **_shared_plan(launch),
        "type_k": launch.config.kv_type,
        "type_v": launch.config.kv_type,
        "embeddings": launch.embeds,
    }
    if not launch.devices:
        plan["op_offload"] = False
    own = binding_flags.for_llama_cpp_python(launch.flags)
    return _argv("llama-cpp-python", python, launch, defaults, own | plan)


def _shared_plan(launch: Launch) -> dict[str, object]:
    batch, ubatch = launch.batch_sizes
    return {
        "n_ctx": launch.config.context * launch.config.slots,
        "n_batch": batch,
        "n_ubatch": ubatch,
        "n_gpu_layers": sum(launch.layer_split),
        "flash_attn_type": _FLASH_ATTENTION[launch.flash_attention],
        "pooling_type": launch.config.pooling or "unspecified",
    }


def _argv(
    kind: str,
    python: Path,
    launch: Launch,
    defaults: Mapping[str, object],
    plan: Mapping[str, object],
) -> list[str]:
    experts = "|".join(map(str, range(launch.layout.cpu_expert_layers)))
    job: dict[str, object] = {
        "weights": str(launch.weights),
        "adapters": [str(path) for path in launch.adapters],
        "socket": str(launch.socket),
        "chat_template": str(launch.chat_template or ""),
        "layer_split": launch.layer_split,
        # The tensors that llama-server's --n-cpu-moe keeps in RAM.
        "cpu_tensors": experts and rf"blk\.({experts})\.ffn_(up|down|gate|gate_up)_(ch|)exps",
        # The operator overrides the defaults, but not the model's flags or the plan.
        "settings": {**defaults, **dict(_setting(kind, a) for a in launch.arguments), **plan},
    }
    if launch.rpc and launch.servers:
        job["rpc"] = (str(launch.rpc.path), [each.endpoint for each in launch.servers])
    return [str(python), RUN, kind, "serve", json.dumps(job)]


def _setting(kind: str, argument: str) -> tuple[str, object]:
    name, equals, text = argument.partition("=")
    if not equals or not re.fullmatch(r"[a-z][\w.]*", name):
        raise OutriderError(
            f"The {kind} engine cannot take the argument {argument!r}. "
            "Write it as name=value, such as rope_freq_scale=0.5; flags are for llama-server."
        )
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text
