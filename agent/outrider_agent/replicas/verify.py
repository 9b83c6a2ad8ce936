"""Checks that a loaded model's bytes and work are on the layout's GPUs, and on no others."""

from collections.abc import Mapping, Sequence

from outrider_agent.engines.engine import all_shares
from outrider_agent.engines.llama_cpp.load_log import LoadLog
from outrider_agent.replicas.failure import ReplicaError
from outrider_protos.v1 import replica_pb2 as pb
from outrider_protos.v1.host_pb2 import Device

UNQUANTISED_CACHE = "Set the model's --kv-type to f16."
# The least share of the planned weights on a GPU. Backends keep types that they lack on the host.
_LEAST_SHARE = 0.7
# Merely listing a GPU can leave a few MiB on it.
_STRAY_MIB = 64
_FRESH_SECONDS = 5
# The most times that a token returns to the first GPU from one layer on the CPU.
_RETURNS_PER_CPU_LAYER = 2
# A missing kernel costs a step in every layer of a kind. Some healthy graphs have a stray step.
_LEAST_CPU_STEPS, _LAYERS_PER_CPU_STEP = 2, 8
# From this many tokens at once, the first GPU takes over most operations of layers on the CPU.
_GPU_ASSIST_BATCH = 32


def check_engine_log(
    layout: pb.Layout, names: Sequence[str], log: LoadLog, remote_names: Sequence[str] = ()
) -> None:
    """Refuse a load whose log shows weights in the wrong place. A clean log proves nothing."""
    check_weights(layout.shares, names, log)
    given = (*names, *remote_names, "CPU")
    if strays := [name for name, mib in log.weights_mib.items() if mib and name not in given]:
        raise _misplaced(f"The engine also used {', '.join(strays)}, which it was not given.")


def check_weights(shares: Sequence[pb.DeviceShare], names: Sequence[str], log: LoadLog) -> None:
    weights = log.weights_mib
    for share, name in zip(shares, names, strict=True):
        address = log.pci.get(name)
        if address and ":" in share.device and not share.device.startswith(address):
            raise _misplaced(f"The engine took GPU {address} in place of {share.device}.")
        if weights and weights.get(name, 0) < _LEAST_SHARE * share.weights_mib:
            raise _misplaced(
                f"The engine put {weights.get(name, 0):,.0f} MiB of weights on GPU {share.device}, "
                f"not {share.weights_mib:,}: the rest fell to the CPU."
            )


def cpu_steps(config: pb.RunConfig, layout: pb.Layout, log: LoadLog) -> int:
    """How often each token leaves the GPUs unplanned, for an operation that has no kernel there.

    The engine does that in silence. It shows only in the number of splits of its graph: one for
    the embedding, one for each GPU, and two for each step on the CPU.
    """
    if not layout.shares or log.graph_splits is None:
        return 0
    if layout.cpu_layers and config.slots >= _GPU_ASSIST_BATCH:
        return 0
    planned = layout.cpu_expert_layers + _RETURNS_PER_CPU_LAYER * layout.cpu_layers
    shares = all_shares(layout)
    steps = (log.graph_splits - 1 - len(shares)) // 2 - planned
    layers = sum(share.layers for share in shares)
    return steps if steps >= max(_LEAST_CPU_STEPS, layers // _LAYERS_PER_CPU_STEP) else 0


def check_attention(config: pb.RunConfig, layout: pb.Layout, log: LoadLog) -> None:
    """Refuses attention on the CPU, which copies the whole cache there for every token.

    A quantised cache needs flash attention, so the engine keeps that even where it has no kernel.
    """
    if config.kv_type.startswith(("q", "iq")) and (steps := cpu_steps(config, layout, log)):
        raise ReplicaError(
            pb.FAILURE_KIND_LOAD,
            f"Attention would run on the CPU in {steps} layers: this GPU has no flash attention "
            f"for this model with a {config.kv_type} cache. {UNQUANTISED_CACHE}",
        )


def check_draft(config: pb.RunConfig, log: LoadLog) -> None:
    """Refuses an engine that has dropped the draft, which it does with only a line in its log."""
    if config.draft and log.no_speculation:
        raise ReplicaError(
            pb.FAILURE_KIND_OTHER,
            f"The engine cannot speculate with this model ({log.no_speculation}). Give the model "
            "another --draft, or `none`.",
        )


def measure(
    layout: pb.Layout,
    pids: Sequence[int],
    before: Mapping[str, Device],
    after: Mapping[str, Device],
    log: LoadLog,
    vacated: Mapping[str, int],
    is_logged_elsewhere: bool = False,
) -> dict[str, int]:
    """The memory that the sensors find on each GPU. One without a clean figure is left out.

    `vacated` is the most that other replicas can have given back between the two readings.
    """
    planned = {share.device: share for share in layout.shares}
    for device in after.values():
        if device.id not in planned and (held := _held(device, pids) or 0) > _STRAY_MIB:
            raise _misplaced(f"The engine holds {held:,} MiB on GPU {device.id}, unplanned.")
    measured = {}
    for share in layout.shares:
        now = after.get(share.device)
        found = _found(pids, before.get(share.device), now)
        uncertain_mib = vacated.get(share.device, 0) if now and _held(now, pids) is None else 0
        if found is None and not (log.weights_mib or is_logged_elsewhere):
            raise _misplaced(
                f"Neither a sensor nor the engine shows what is on GPU {share.device}."
            )
        if found is not None and found + uncertain_mib < _LEAST_SHARE * share.weights_mib:
            raise _misplaced(
                f"GPU {share.device} holds {max(found, 0):,} MiB of the model, whose weights there "
                f"come to {share.weights_mib:,}: it runs on the CPU, whatever the engine says."
            )
        if found is not None and not uncertain_mib:
            measured[share.device] = found
    return measured


def _found(pids: Sequence[int], before: Device | None, after: Device | None) -> int | None:
    if after is None or after.reading_age_seconds > _FRESH_SECONDS:
        return None
    if (held := _held(after, pids)) is not None:
        return held
    # An integrated GPU's free memory is the host's, which moves with everything else.
    if (
        before
        and before.HasField("free_mib")
        and after.HasField("free_mib")
        and not after.integrated
    ):
        return before.free_mib - after.free_mib
    return None


def _held(device: Device, pids: Sequence[int]) -> int | None:
    sizes = [device.sensors.process_mib[pid] for pid in pids if pid in device.sensors.process_mib]
    return sum(sizes) if sizes else None


def _misplaced(what: str) -> ReplicaError:
    return ReplicaError(
        pb.FAILURE_KIND_MISPLACED,
        f"{what} Check the driver, and the builds that `outrider engine ls` shows on that host.",
    )
