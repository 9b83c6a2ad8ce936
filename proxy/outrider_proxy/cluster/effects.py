"""What a verdict on a host or a replica asks to have recorded.

Every proxy reaches the same verdicts, and routes by them. Only the leader records their effects.
"""

from msgspec import Struct

from outrider_proxy.estimate.workload import Workload
from outrider_proxy.fleet.hosts import Device
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica, ReplicaFailure
from outrider_proxy.health.degradation import Slowdown


class Effect(Struct, frozen=True):
    """Each is about one host, which is passed along with it."""


class HostEvent(Effect, frozen=True):
    kind: str
    message: str
    trouble: bool = False
    evidence: dict[str, object] = {}


class HostReported(Effect, frozen=True):
    was_away: bool


class HostDisconnected(Effect, frozen=True):
    """Its agent may or may not have said that it would."""


class ReplicasLost(Effect, frozen=True):
    """The host has fallen silent or left with these replicas and parts. It may bring them back."""

    replicas: list[Replica]


class AgentStarted(Effect, frozen=True):
    """This proxy has not met this run of the agent before."""


class HostHung(Effect, frozen=True):
    """It fell silent with this replica at work, and has rebooted since."""

    replica: Replica


class CardLost(Effect, frozen=True):
    device: Device
    was_seen_well: bool


class FilesHashed(Effect, frozen=True):
    model: Model
    checksums: tuple[str, ...]


class ReplicaFailed(Effect, frozen=True):
    replica: Replica
    failure: ReplicaFailure
    # False for one that a restarted proxy finds failed, and that may have been counted already.
    is_news: bool


class PartFailed(Effect, frozen=True):
    """The replica failed because of this remote part, whose host may be another."""

    replica: Replica
    part: Replica
    failure: ReplicaFailure
    is_news: bool


class SpanFailed(Effect, frozen=True):
    """A replica with remote parts failed, and nothing tells which part is at fault."""

    replica: Replica
    failure: ReplicaFailure


class StallChanged(Effect, frozen=True):
    replica: Replica


class ReplicaReady(Effect, frozen=True):
    replica: Replica


class SpeedJudged(Effect, frozen=True):
    # Its `degraded` is still the verdict before this one.
    replica: Replica
    workload: Workload
    slowdown: Slowdown | None
    is_first: bool


class AttachedJudged(Effect, frozen=True):
    """As SpeedJudged, for a replica on an attached server."""

    replica: Replica
    model: Model
    slowdown: Slowdown | None


class ProbePassed(Effect, frozen=True):
    replica: Replica


class ReplicasChanged(Effect, frozen=True):
    """Requests for this model may now go to other replicas than before."""

    model: str
