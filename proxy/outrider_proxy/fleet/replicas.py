"""Replicas. `replica.proto` describes the fields that cross the link."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct, structs

from outrider_proxy.fleet.attached import AttachedStatus, Attachment, is_server
from outrider_proxy.fleet.hosts import Device
from outrider_proxy.fleet.models import Manifest, RunConfig

ReplicaState = Literal[
    "pending",
    "downloading",
    "hashing",
    "converting",
    "loading",
    "checking",
    "ready",
    "stopping",
    "failed",
]
FailureKind = Literal[
    "other",
    "files",
    "load",
    "out_of_memory",
    "misplaced",
    "crashed",
    "frozen",
    "wedged",
    "no_kernels",
    "garbage",
    "disconnected",
]
Output = Literal["unknown", "recited", "text", "garbage"]
Offload = Literal["gpu", "partial", "cpu"]

_AND_A_PART = ", and a part on "


class DeviceShare(Struct, frozen=True):
    device: str
    layers: int = 0
    weights_mib: int = 0
    total_mib: int = 0


class RemotePart(Struct, frozen=True):
    # Empty until it is ordered.
    id: str
    host: str
    layout: "Layout"


class PartOf(Struct, frozen=True):
    replica: str
    host: str


class Layout(Struct, frozen=True):
    """Its other fields describe the main part alone, where it has remote `parts`."""

    build: str
    shares: tuple[DeviceShare, ...] = ()
    cpu_layers: int = 0
    cpu_expert_layers: int = 0
    ram_mib: int = 0
    parts: tuple[RemotePart, ...] = ()

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(share.device for share in self.shares)

    @property
    def layers(self) -> int:
        return self.cpu_layers + sum(share.layers for share in self.shares)

    @property
    def gpus(self) -> int:
        """Of all its parts."""
        own = len(self.shares)
        return own + sum(each.layout.gpus for each in self.parts) if self.parts else own

    @property
    def main(self) -> "Layout":
        return structs.replace(self, parts=()) if self.parts else self

    def all_parts(self, host: str) -> tuple[RemotePart, ...]:
        """The main part, which is on this host, and then the remote ones."""
        return (RemotePart("", host, self.main), *self.parts)

    def by_host(self, main: str) -> dict[str, "Layout"]:
        """All that each host holds, in whichever of its parts. The main part's host is first."""
        held = {main: self.main}
        for part in self.parts:
            other = held.get(part.host, Layout(part.layout.build))
            held[part.host] = structs.replace(
                other,
                shares=other.shares + part.layout.shares,
                cpu_layers=other.cpu_layers + part.layout.cpu_layers,
                ram_mib=other.ram_mib + part.layout.ram_mib,
            )
        return held

    def with_part_ids(self, replica_id: str) -> "Layout":
        parts = (structs.replace(p, id=f"{replica_id}-{n}") for n, p in enumerate(self.parts, 1))
        return structs.replace(self, parts=tuple(parts))

    def hosts(self, main: str) -> set[str]:
        return {main, *(each.host for each in self.parts)}

    @property
    def combination(self) -> str:
        """The build and the places of any remote parts. Speeds are filed under it."""
        places = (f"{p.host}:{'+'.join(sorted(p.layout.devices)) or 'cpu'}" for p in self.parts)
        return _AND_A_PART.join([self.build, *sorted(places)]) if self.parts else self.build

    @property
    def offload(self) -> Offload:
        if self.parts:
            kinds = {self.main.offload, *(each.layout.offload for each in self.parts)}
            return kinds.pop() if len(kinds) == 1 else "partial"
        if not self.shares:
            return "cpu"
        return "partial" if self.cpu_layers or self.cpu_expert_layers else "gpu"

    def describe(self) -> str:
        if is_server(self.build):
            return f"the server at {self.build}"
        if self.parts:
            remote = (f"{each.layout.describe()} of {each.host}" for each in self.parts)
            return ", and ".join([self.main.describe(), *remote])
        if not self.shares:
            return "the CPU"
        where = f"GPU{'s' * (len(self.shares) > 1)} {' + '.join(self.devices)}"
        if self.cpu_layers:
            return f"{where}, with {self.cpu_layers} of {self.layers} layers on the CPU"
        if self.cpu_expert_layers:
            return f"{where}, with the experts of {self.cpu_expert_layers} layers on the CPU"
        return where


def any_combination_with(host: str) -> str:
    """Stands for every `Layout.combination` that has a part on this host."""
    return f"any build{_AND_A_PART}{host}"


def remote_hosts(combination: str) -> list[str]:
    """The hosts of the remote parts that a `Layout.combination` names."""
    return [each.partition(":")[0] for each in combination.split(_AND_A_PART)[1:]]


class ReplicaSpec(Struct, frozen=True):
    id: str
    model: str
    model_digest: str
    manifest: Manifest
    config: RunConfig
    layout: Layout
    chat_template: str | None = None
    reason: str = ""
    replaces: str = ""
    trial: bool = False
    usual_output: Output = "unknown"
    attached: Attachment | None = None
    engine_args: tuple[str, ...] = ()
    part_of: PartOf | None = None
    may_postpone_probes: bool = False


class ReplicaFailure(Struct, frozen=True):
    kind: FailureKind = "other"
    message: str = ""
    under_requests: bool = False
    engine_alive: bool = False
    part: str = ""


class Probe(Struct, frozen=True):
    number: int = 0
    speed: float = 0
    output: Output = "unknown"
    neighbours: int = 0
    engine_cpu_percent: float | None = None
    host_cpu_percent: float | None = None
    devices: tuple[Device, ...] = ()
    engine_wait_percent: float | None = None


class PostponedProbes(Struct, frozen=True):
    """The speeds to route by until a replica's own are measured."""

    speed: float = 0
    prompt_speed: float = 0


class ReplicaStatus(Struct, frozen=True):
    id: str
    state: ReplicaState = "pending"
    done_bytes: int = 0
    total_bytes: int = 0
    pid: int | None = None
    active: int = 0
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    failure: ReplicaFailure | None = None
    checksums: tuple[str, ...] = ()
    measured_mib: dict[str, int] = {}
    stalled: bool = False
    silent: bool = False
    probe: Probe | None = None
    runtime: str = ""
    allocated_mib: dict[str, int] = {}
    without_flash_attention: bool = False
    cpu_steps: int = 0
    postponed: PostponedProbes | None = None
    attached: AttachedStatus = AttachedStatus()


class Replica(Struct, frozen=True):
    """A replica as its main part's host reports it, or, with `spec.part_of`, one remote part."""

    host: str
    spec: ReplicaSpec
    status: ReplicaStatus
    # Whether it is in the host's orders. One that is not finishes its requests and stops.
    wanted: bool = True
    ready_at: float | None = None
    # The verdict, while it is well below the speed that it should have.
    degraded: str = ""
    # The explanation, while it is slow only because other programs hold the CPU.
    starved: str = ""
    # It is no longer wanted, and its requests should move rather than finish there.
    evacuating: bool = False
    # A remote part has been blamed for its failure, and the other parts' reports add nothing.
    is_judged: bool = False

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def whole_id(self) -> str:
        """The id of the replica that it is, or is a part of."""
        return self.spec.part_of.replica if self.spec.part_of else self.spec.id

    @property
    def is_ready(self) -> bool:
        return self.wanted and self.status.state == "ready"

    @property
    def context(self) -> int:
        """Tokens per request. It is 0 while an attached server has not told."""
        return self.status.attached.context or self.spec.config.context

    def with_parts(self) -> list["Replica"]:
        """Itself, and each of its remote parts as it is ordered."""
        spec, part_of = self.spec, PartOf(self.id, self.host)
        shared = (spec.model, spec.model_digest, spec.manifest, spec.config)
        return [self] + [
            Replica(
                each.host,
                ReplicaSpec(each.id, *shared, each.layout, trial=spec.trial, part_of=part_of),
                ReplicaStatus(each.id),
            )
            for each in spec.layout.parts
        ]

    def continues(self, answer: Collection[str]) -> bool:
        """Whether it can go on with an unfinished answer: see `AttachedStatus.continues`."""
        return not self.spec.attached or all(
            each in self.status.attached.continues for each in answer
        )

    @property
    def offload(self) -> Offload:
        """As it really runs, which may be less on its GPUs than was laid out."""
        if self.spec.attached:
            held = self.status.attached
            return "gpu" if not held.ram_mib else "partial" if held.gpu_mib else "cpu"
        return "partial" if self.status.cpu_steps else self.spec.layout.offload

    @property
    def where(self) -> str:
        steps, where = self.status.cpu_steps, self.spec.layout.describe()
        if steps:
            return f"{where}, with {steps} steps of each token on the CPU for lack of a kernel"
        return where

    def describe(self) -> str:
        what = f"the part of {self.spec.model}" if self.spec.part_of else self.spec.model
        return f"{what} on {self.host} ({self.where})"
