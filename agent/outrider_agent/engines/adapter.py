"""The one interface between a replica and its engine.

Requests come in OpenAI's form, as `relay.proto` describes them. An engine's own fields, routes and
error texts stay behind its adapter, and so does keeping each owner's cached prompts private.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from outrider_protos.v1 import relay_pb2 as pb

Body = bytes | bytearray

# On a slow device a probe stops early, once it has timed this much.
PROBE_ENOUGH_SECONDS, PROBE_ENOUGH_TOKENS = 1.0, 4
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Capabilities:
    """What a build can do. The proxy places models by this, and never by an engine's name."""

    max_slots: int | None = None
    reranks: bool = True
    reads_images: bool = True
    # It applies a model's LoRA adapters and engine arguments, except these flags.
    takes_settings: bool = True
    lacks_flags: tuple[str, ...] = ()


class Step(Struct):
    """A sign of progress in a streamed answer. It may have nothing to send."""

    chunks: list[pb.Chunk]
    # Both count from the start of the request.
    prompt_tokens: int
    generated: int
    # One token has just come many times in a row.
    has_repeated: bool = False


OnStep = Callable[[Step], Awaitable[None]]


@dataclass(frozen=True)
class ProbeRun:
    """The speeds and the output of one probe."""

    # None for a model that embeds or reranks.
    tokens_per_second: float | None
    prompt_tokens_per_second: float | None
    prompt_tokens: int = 0
    # The text that was generated, token by token.
    pieces: Sequence[str] = ()
    # For a model that embeds or reranks: whether its vector or its scores make sense.
    has_valid_numbers: bool | None = None
    # The most tokens that the engine guesses for one step. The speeds are without any.
    draft_tokens: int = 0


class EngineError(Exception):
    """A failed request. `Error` in `relay.proto` explains the fields."""

    def __init__(
        self, status: int, code: str, message: str, cause: pb.Cause.ValueType = pb.CAUSE_UNKNOWN
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.cause = cause

    def to_message(self) -> pb.Error:
        message = str(self)[:_LONGEST_MESSAGE]
        return pb.Error(status=self.status, code=self.code, message=message, cause=self.cause)


class UnexplainedError(EngineError):
    """The engine failed, and did not say whether it or the request was at fault."""

    def __init__(self, reason: str, cause: pb.Cause.ValueType = pb.CAUSE_UNKNOWN) -> None:
        super().__init__(502, "engine_error", f"The engine failed: {reason}", cause)
        self.reason = reason


class EngineAdapter(Protocol):
    """One running engine with one model. A call that fails raises `EngineError`.

    Cancelling a call stops its work. Callers run no more requests at once than there are slots.
    """

    @property
    def cached_tokens(self) -> list[int]:
        """The tokens that each slot holds for a later request."""

    async def is_up(self) -> bool:
        """Whether it has loaded its model."""

    async def generate(
        self, begin: pb.Begin, body: Body, on_step: OnStep, period: float = 0
    ) -> pb.End:
        """Streams a chat, a completion or an infill. Steps may be gathered for `period` seconds."""

    async def reply(self, begin: pb.Begin, body: Body) -> bytes:
        """The whole JSON reply to a generation, or to texts to embed or rerank."""

    async def count(self, chat: Body) -> bytes:
        """The reply to ENDPOINT_COUNT."""

    async def truncate(self, body: Body) -> bytes:
        """The reply to ENDPOINT_TRUNCATE."""

    async def tokenize(self, body: Body) -> bytes:
        """The reply to ENDPOINT_TOKENIZE."""

    async def detokenize(self, body: Body) -> bytes:
        """The reply to ENDPOINT_DETOKENIZE."""

    async def probe(self, text: str, tokens: int, on_token: Callable[[], None]) -> ProbeRun:
        """Times the model on a text, without sampling or cache, in the slot cheapest to lose."""

    async def progress_mark(self) -> bytes | None:
        """A value that changes with each token, sent or not. None if the engine cannot tell."""

    async def stop(self) -> None:
        """Hangs up. Whoever started a process ends it."""
