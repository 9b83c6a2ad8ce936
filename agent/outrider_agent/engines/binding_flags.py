"""A model's llama-server flags as the settings of a Python binding, after llama.cpp's arg.cpp."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from outrider_agent.engines.llama_cpp import speculation
from outrider_protos.engine_flags import FLAGS, Flags

_ROPE = {
    "--rope-scaling": "rope_scaling_type",
    "--rope-freq-scale": "rope_freq_scale",
    "--rope-freq-base": "rope_freq_base",
    "--yarn-orig-ctx": "yarn_orig_ctx",
    "--yarn-ext-factor": "yarn_ext_factor",
    "--yarn-attn-factor": "yarn_attn_factor",
    "--yarn-beta-fast": "yarn_beta_fast",
    "--yarn-beta-slow": "yarn_beta_slow",
}
# In the order of their bits in `user_sampling_config`. Without its bit, the model file's own
# recommendation overrides a setting.
_ALSO_IN_FILES = {
    "--samplers": "sampling.samplers",
    "--top-k": "sampling.top_k",
    "--top-p": "sampling.top_p",
    "--min-p": "sampling.min_p",
    "--xtc-probability": "sampling.xtc_probability",
    "--xtc-threshold": "sampling.xtc_threshold",
    "--temp": "sampling.temp",
    "--repeat-last-n": "sampling.penalty_last_n",
    "--repeat-penalty": "sampling.penalty_repeat",
    "--mirostat": "sampling.mirostat",
    "--mirostat-ent": "sampling.mirostat_tau",
    "--mirostat-lr": "sampling.mirostat_eta",
}
_XLLAMACPP = {
    **_ALSO_IN_FILES,
    "--typical": "sampling.typ_p",
    "--presence-penalty": "sampling.penalty_present",
    "--frequency-penalty": "sampling.penalty_freq",
    "--dry-multiplier": "sampling.dry_multiplier",
    "--dry-base": "sampling.dry_base",
    "--dry-allowed-length": "sampling.dry_allowed_length",
    "--dry-penalty-last-n": "sampling.dry_penalty_last_n",
    "--dynatemp-range": "sampling.dynatemp_range",
    "--dynatemp-exp": "sampling.dynatemp_exponent",
    "--n-predict": "n_predict",
    "--reasoning-format": "reasoning_format",
    "--reasoning-budget": "sampling.reasoning_budget_tokens",
    "--reasoning-budget-message": "sampling.reasoning_budget_message",
    "--cache-reuse": "n_cache_reuse",
    "--numa": "numa",
    "--no-repack": "no_extra_bufts",
}
_LOAD_MODES = {"mmap+mlock": "mmap_mlock", "dio": "direct_io"}
_IN_BOTH = (
    *(*_ROPE, "--rope-scale", "--threads", "--threads-batch"),
    *("--load-mode", "--mlock", "--no-mmap"),
)
# The agent makes infill prompts itself, so no binding needs this.
_FOR_ADAPTER = ("--spm-infill",)
# Every engine gets these from `Launch.batch_sizes`.
IN_PLAN = ("--batch-size", "--ubatch-size")

LLAMA_CPP_PYTHON_LACKS = (
    *(flag for flag in FLAGS if flag not in (*_IN_BOTH, *_FOR_ADAPTER, *IN_PLAN)),
    speculation.OPTION,
)


def for_adapter(arguments: Iterable[str]) -> list[str]:
    return [each for each in arguments if each in _FOR_ADAPTER]


def for_xllamacpp(flags: Flags) -> dict[str, Any]:
    settings = _shared(flags, "cpuparams.n_threads", "cpuparams_batch.n_threads")
    settings |= _renamed(flags, _XLLAMACPP)
    if given := sum(1 << bit for bit, flag in enumerate(_ALSO_IN_FILES) if flag in flags):
        settings["sampling.user_sampling_config"] = given
    if "--seed" in flags:
        settings["sampling.seed"] = flags["--seed"] % 2**32
    if "--no-warmup" in flags:
        settings["warmup"] = False
    variables = json.loads(flags.get("--chat-template-kwargs", "{}"))
    if (reasoning := flags.get("--reasoning", "auto")) != "auto":
        variables["enable_thinking"] = reasoning == "on"
        settings["enable_reasoning"] = int(reasoning == "on")
    if "--reasoning-effort" in flags:
        variables["reasoning_effort"] = flags["--reasoning-effort"]
    if variables:
        settings["default_template_kwargs"] = {k: json.dumps(v) for k, v in variables.items()}
    return settings


def for_llama_cpp_python(flags: Flags) -> dict[str, Any]:
    return _shared(flags, "n_threads", "n_threads_batch")


def _shared(flags: Flags, threads: str, batch_threads: str) -> dict[str, Any]:
    settings = _renamed(flags, _ROPE)
    if "--rope-scale" in flags:
        settings["rope_freq_scale"] = 1 / flags["--rope-scale"]
    for flag, names in (
        ("--threads", (threads, batch_threads)),
        ("--threads-batch", (batch_threads,)),
    ):
        if flag in flags:
            settings |= dict.fromkeys(names, flags[flag] if flags[flag] > 0 else os.cpu_count())
    if "--load-mode" in flags:
        settings["load_mode"] = _LOAD_MODES.get(flags["--load-mode"], flags["--load-mode"])
    elif "--no-mmap" in flags:
        settings["load_mode"] = "mlock" if "--mlock" in flags else "none"
    elif "--mlock" in flags:
        settings["load_mode"] = "mmap_mlock"
    return settings


def _renamed(flags: Flags, names: Mapping[str, str]) -> dict[str, Any]:
    return {name: flags[flag] for flag, name in names.items() if flag in flags}
