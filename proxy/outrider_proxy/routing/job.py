"""What the router carries, and where it delivers the answer."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct

from outrider_protos.v1 import relay_pb2 as pb


class Job(Struct, frozen=True):
    """One generation or one batch of embeddings, in the engine's terms."""

    model: str
    endpoint: pb.Endpoint.ValueType
    body: Mapping[str, Any]
    request_id: str
    event_prefix: bytes = b""
    choice: int = 0
    whole: bool = False


class Sink(Protocol):
    @property
    def is_live(self) -> bool:
        """Whether what is written reaches the client at once, and so cannot be taken back."""

    def begin(self, host: str, *, is_retry: bool) -> None:
        """An attempt starts on this host. A sink that is not live drops what it has."""

    async def write(self, data: bytes) -> None:
        """Must not wait for a client."""
