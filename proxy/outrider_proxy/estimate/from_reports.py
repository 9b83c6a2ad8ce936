"""Turns a replica's report into the measurements that later placements use."""

import math
from collections.abc import Iterator

from outrider_proxy.estimate.gpu_ratings import Rating
from outrider_proxy.estimate.overhead import RUNTIME_MIB
from outrider_proxy.estimate.workload import MIB, Workload
from outrider_proxy.fleet.hosts import Device, Host
from outrider_proxy.fleet.measurements import CPU, Footprint, Throughput, device_kind
from outrider_proxy.fleet.replicas import Layout, Replica, ReplicaStatus

_SMALL_LAYER_MIB, _QUICK_LAYER_SECONDS = 48, 0.0005
# The shape of the request by which a card and a CPU are compared.
_PROMPT_TOKENS_PER_ANSWER_TOKEN = 4


def footprints(workload: Workload, host: Host, replica: Replica, now: float) -> list[Footprint]:
    """A loaded replica's footprint on each kind of card. Of like cards, the worst one counts."""
    status, worst = replica.status, dict[str, Footprint]()
    if replica.spec.layout.parts:  # its buffers differ from those of a replica in one process
        return []
    unlogged = round(sum(each.unlogged for each in workload.estimate.components.values()) / MIB)
    for device, kind, need in _shares(workload, host, replica):
        allocated = status.allocated_mib.get(device.id)
        if allocated and device.id == replica.spec.layout.devices[0]:
            allocated += unlogged
        # Where no sensor tells, the engine's own figure is the best there is.
        measured = status.measured_mib.get(device.id, allocated and allocated + RUNTIME_MIB)
        if measured is None:
            continue
        overhead = math.ceil(measured - need)
        if kind not in worst or overhead > worst[kind].overhead_mib:
            worst[kind] = Footprint(
                *(workload.model.files_id, workload.config, kind, overhead, now),
                engine_mib=round(allocated - need) if allocated else 0,
                without_flash_attention=status.without_flash_attention,
            )
    return list(worst.values())


def out_of_memory(
    workload: Workload, host: Host, replica: Replica, now: float, whole: Layout | None = None
) -> Footprint | None:
    """A footprint so large that the fullest card of the failed layout no longer fits it.

    For a remote part, `whole` is the layout of its replica.
    """
    planned = {share.device: share.total_mib for share in replica.spec.layout.shares}
    misses = []
    for device, kind, need in _shares(workload, host, replica, whole):
        free = device.total_mib if device.free_mib is None else device.free_mib
        had = max((free or 0) - host.reading.reserve_mib, planned[device.id])
        misses.append((had - need, need, kind))
    if not misses:
        return None
    spare, need, kind = min(misses)
    overhead = math.ceil(spare + max(256, 0.03 * need))
    return Footprint(
        *(workload.model.files_id, workload.config, kind, overhead, now),
        out_of_memory=True,
        without_flash_attention=replica.status.without_flash_attention,
    )


def throughput(workload: Workload, replica: Replica, now: float) -> tuple[str, Throughput] | None:
    """The throughput of the GPU or CPU that runs the whole replica, if there is one."""
    layout, status = replica.spec.layout, replica.status
    if not status.tokens_per_second or len(layout.shares) > 1 or replica.offload == "partial":
        return None
    # Fewer threads, for example, say nothing of other models, nor a span of one device.
    if replica.spec.engine_args or workload.config.draft or layout.parts:
        return None
    if layout.shares and not is_bandwidth_bound(workload, status.tokens_per_second):
        return None
    return (layout.devices[0] if layout.shares else CPU), achieved(workload, status, now)


def achieved(workload: Workload, status: ReplicaStatus, now: float) -> Throughput:
    gigabytes = workload.whole.read[-1] * MIB / 1e9 * (status.tokens_per_second or 0)
    flop = 2 * workload.estimate.active_parameters * (status.prompt_tokens_per_second or 0)
    return Throughput(gigabytes, flop / 1e12 or None, now)


def is_slower(workload: Workload, card: Throughput | Rating, cpu: Throughput | Rating) -> bool:
    """Whether the card generates more slowly than the CPU, and prompts do not make up for it."""
    if card.bandwidth_gbps >= cpu.bandwidth_gbps:
        return False
    if not (card.teraflops and cpu.teraflops):
        return True
    gigabytes = workload.whole.read[-1] * MIB / 1e9
    teraflop = _PROMPT_TOKENS_PER_ANSWER_TOKEN * 2 * workload.estimate.active_parameters / 1e12
    lost = gigabytes * (1 / card.bandwidth_gbps - 1 / cpu.bandwidth_gbps)
    return lost > teraflop * (1 / cpu.teraflops - 1 / card.teraflops)


def is_bandwidth_bound(workload: Workload, tokens_per_second: float) -> bool:
    """Whether this speed reflects the card's bandwidth. With small, quick layers it does not."""
    read, layers = workload.whole.read[-1], workload.whole.layers
    is_quick = 1 / tokens_per_second / layers < _QUICK_LAYER_SECONDS
    return not is_quick or read / layers >= _SMALL_LAYER_MIB


def _shares(
    workload: Workload, host: Host, replica: Replica, whole: Layout | None = None
) -> Iterator[tuple[Device, str, float]]:
    """Each GPU of a replica, with its kind and its bare estimate."""
    layout = replica.spec.layout
    if build := host.build(layout.build):
        needs = workload.bare_needs(whole, replica.id) if whole else workload.bare_needs(layout)
        for share, need in zip(layout.shares, needs, strict=True):
            if device := host.device(share.device):
                yield device, device_kind(device, build.backend), need
