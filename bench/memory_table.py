"""The memory estimate beside llama-fit-params and published logs: python -m bench.memory_table

The models are hollow: real headers over a sparse body, which llama.cpp sizes as it would the real
files. The differences that are expected:

- b9222 loads the prediction block of qwen3.6-27b-mtp, which the default engine skips.
- On the CPU, b9222 counts its compute buffer twice, so half of its figure is taken.
- A CPU makes no f16 copy of a quantised cache, which the estimate allows for CUDA.
- The gpt-oss log counts the token embedding, and the Qwen3.6 log's tensor types are unknown.
"""

import tempfile

from outrider_proxy.fleet.models import RunConfig
from tests.support import hollow
from tests.support import memory_references as references


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |")


def heading(*cells: str) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))


def pair(ours: float, theirs: float) -> str:
    return f"{int(ours):,} / {int(theirs):,}"


def settings(config: RunConfig) -> str:
    flash = "on" if config.flash_attention else "off"
    return f"{config.slots} x {config.context:,}, {config.kv_type}, flash {flash}"


def against_fit_params(directory: str) -> None:
    configs = references.configurations("llama3-8b-q4_k_m")
    heading("Model", "Weights", *(f"KV: {settings(c)}" for c in configs), "Compute, same settings")
    for name in hollow.MODELS:
        path = hollow.write(name, directory)
        runs = [
            (references.estimate_on_cpu(name, config), references.engine_on_cpu(path, config))
            for config in references.configurations(name)
        ]
        row(
            name,
            pair(runs[0][0].weights, runs[0][1].weights),
            *(pair(ours.kv, engine.kv) for ours, engine in runs),
            "; ".join(pair(ours.compute, engine.compute) for ours, engine in runs),
        )


def against_public_logs() -> None:
    heading("Model", "Settings", "Weights", "KV", "Compute", "Total", "Difference")
    for log in references.PUBLIC_LOGS:
        ours = references.estimate_for_log(log)
        weights, kv, compute = map(pair, ours, log.usage)
        row(
            log.title,
            settings(log.config),
            f"{log.usage.weights:,} (from the log)" if log.unknown_mix else weights,
            kv,
            compute,
            pair(sum(ours), sum(log.usage)),
            f"{sum(ours) / sum(log.usage) - 1:+.1%}",
        )


def main() -> None:
    print("MiB, estimate / llama-fit-params\n")
    with tempfile.TemporaryDirectory() as directory:
        against_fit_params(directory)
    print("\nMiB, estimate / public log\n")
    against_public_logs()


if __name__ == "__main__":
    main()
