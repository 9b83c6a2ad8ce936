"""What the scheduler can decide."""

from msgspec import Struct

from outrider_proxy.fleet.attached import Attachment
from outrider_proxy.fleet.models import RunConfig
from outrider_proxy.fleet.replicas import Layout


class Start(Struct, frozen=True):
    model: str
    host: str
    config: RunConfig
    layout: Layout
    reason: str
    # The id of the replica whose place it takes, if it turns out better.
    replaces: str = ""
    attached: Attachment | None = None
    # Requests wait for it, and no other replica serves them.
    is_awaited: bool = False


class Stop(Struct, frozen=True):
    """The replica takes no more requests, finishes those that it has, and unloads.

    So do its remote parts. One whose replica has gone is stopped by its own id.
    """

    replica: str
    reason: str
    # Its requests move to other replicas, if they can, and do not finish here.
    evacuate: bool = False
    # The id of the replica that has taken its place.
    successor: str = ""
    # Its model starts again, in a better place that needs its memory.
    restart: bool = False


class Wait(Struct, frozen=True):
    """The model lacks a replica that cannot start now."""

    model: str
    reason: str
    # Nothing that the scheduler can do will help, so requests should not wait for it.
    hopeless: bool = False
    # Other models hold the memory, and will give it up in turn.
    for_rivals: bool = False
    # The ids of the replicas that hold it.
    holders: tuple[str, ...] = ()


Action = Start | Stop | Wait
