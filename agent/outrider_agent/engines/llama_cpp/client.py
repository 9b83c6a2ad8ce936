"""Talks to one engine over its Unix socket. All engine kinds speak the same protocol."""

import asyncio
import contextlib
import copy
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from outrider_agent.engines.adapter import Body, EngineError, UnexplainedError
from outrider_agent.engines.llama_cpp.connection import Connection, Connections, UnreachableError
from outrider_agent.engines.llama_cpp.events import Event, EventSplitter, Fault, NativeEvent
from outrider_protos.v1 import relay_pb2 as pb

T = TypeVar("T")
Bursts = AsyncGenerator[list[Event]]

_PATHS = {
    pb.ENDPOINT_CHAT: "/v1/chat/completions",
    pb.ENDPOINT_COMPLETION: "/v1/completions",
    # For a model with a projector, /v1/completions takes no token ids.
    pb.ENDPOINT_INFILL: "/completion",
    pb.ENDPOINT_EMBEDDING: "/v1/embeddings",
    pb.ENDPOINT_RERANK: "/v1/rerank",
}
_LONGEST_REPLY = 64 * 1024 * 1024
_LARGE_BODY, _PAUSE_SECONDS = 1024 * 1024, 0.003
_LARGE_BURST = 32 * 1024
_HEALTH_SECONDS = 2
# How llama.cpp says that its parser refused the model's answer, now and formerly.
_UNPARSED = re.compile(r"output that does not match the expected|^Failed to parse input")
_ABOUT_GRAMMAR = re.compile(r"grammar|schema|parser|sampler", re.I)

_decode_event = msgspec.json.Decoder(Event).decode
_decode_native_event = msgspec.json.Decoder(NativeEvent).decode


class NoRouteError(EngineError):
    """The engine is of a version that lacks the route."""


class UnparsedError(UnexplainedError):
    """The model answered, and the engine's parser refused the answer."""


def with_fields(body: Body, **fields: object) -> bytes:
    """Adds to a JSON object without decoding it. Engines take the last of two equal names."""
    return b"".join((memoryview(body)[: body.rindex(b"}")], b",", msgspec.json.encode(fields)[1:]))


async def pause_if_large(body: Body) -> None:
    """Lets other streams go on between two passes over a body, which can each take 50 ms."""
    if len(body) > _LARGE_BODY:
        await asyncio.sleep(_PAUSE_SECONDS)


class EngineClient:
    def __init__(self, socket: Path) -> None:
        self.directory = socket.parent
        # Whether its latest request was left before the engine had replied at all.
        self.is_unanswered = False
        # Added to each request's body.
        self.fields: dict[str, object] = {}
        self._reuse_later = False
        self._engine = Connections(socket)

    def on_slot(self, slot: int, *, reuse: bool, reuse_later: bool = False) -> Self:
        """A client whose generations run in that slot.

        With `reuse` the first builds on what the slot holds, and with `reuse_later` the others do.
        """
        pinned = copy.copy(self)
        pinned.is_unanswered, pinned.fields = False, {"id_slot": slot, "cache_prompt": reuse}
        pinned._reuse_later = reuse_later
        return pinned

    async def close(self) -> None:
        self._engine.close()

    async def is_up(self) -> bool:
        with contextlib.suppress(OSError), contextlib.closing(Connection(self._engine)) as reply:
            async with asyncio.timeout(_HEALTH_SECONDS):
                return await reply.request(b"GET", "/health") == 200
        return False

    async def progress_mark(self) -> bytes | None:
        """The state of the slots, which has their counts of tokens."""
        with (
            contextlib.suppress(OSError, ValueError),
            contextlib.closing(Connection(self._engine)) as reply,
        ):
            if await reply.request(b"GET", "/slots") == 200:
                return await read_all(reply.read)
        return None

    async def whole(self, endpoint: pb.Endpoint.ValueType, body: Body) -> bytes:
        async with self._post(_PATHS[endpoint], body) as reply:
            return await read_all(reply.read)

    async def ask(self, path: str, body: Body, kind: type[T]) -> T:
        """Calls one of the routes beside the endpoints, which not every engine has."""
        async with self._post(path, body) as reply:
            return msgspec.json.decode(await read_all(reply.read), type=kind)

    async def stream(self, endpoint: pb.Endpoint.ValueType, body: Body) -> AsyncGenerator[Event]:
        async with contextlib.aclosing(self.bursts(endpoint, body)) as bursts:
            async for burst in bursts:
                for event in burst:
                    yield event

    async def bursts(
        self, endpoint: pb.Endpoint.ValueType, body: Body, period: float = 0
    ) -> Bursts:
        """The events that came together. Closing this hangs up, which is what stops the engine.

        With a `period`, the bursts after the first token are that many seconds apart.
        """
        splitter = EventSplitter()
        decode = _decode_native_event if endpoint == pb.ENDPOINT_INFILL else _decode_event
        async with self._post(_PATHS[endpoint], body) as reply:
            while received := await reply.read():
                burst: list[Event] = []
                for data in splitter.feed(received):
                    if not data or data == b"[DONE]":
                        continue
                    event = decode(data)
                    if event.error:
                        yield burst
                        raise _explain(event.error, event.error.code)
                    burst.append(event)
                if not burst:
                    continue
                yield burst
                # A first token never waits, nor do tokens that might fill the socket meanwhile.
                if len(received) < _LARGE_BURST and _is_generating(burst[-1]):
                    if period:
                        await reply.rest(period)
                    else:
                        reply.share_wakings()

    @contextlib.asynccontextmanager
    async def _post(self, path: str, body: Body) -> AsyncIterator[Connection]:
        if self.fields:
            await pause_if_large(body)
            body = with_fields(body, **self.fields)
            self.fields["cache_prompt"] = self._reuse_later
        self.is_unanswered = True
        try:
            with contextlib.closing(Connection(self._engine)) as reply:
                status = await reply.request(b"POST", path, body)
                self.is_unanswered = False
                if status == 404:
                    raise NoRouteError(400, "unsupported", f"The engine lacks {path}. Upgrade it.")
                if status != 200:
                    raise _explain(_fault_in(await read_all(reply.read)), status)
                yield reply
        except UnreachableError as error:
            raise EngineError(502, "engine_unreachable", "The engine is not there.") from error
        except OSError as error:
            raise EngineError(502, "engine_lost", "The engine stopped answering.") from error
        except (ValueError, RecursionError) as error:
            raise EngineError(502, "engine_error", f"The engine sent nonsense: {error}") from error


def _is_generating(event: Event) -> bool:
    return bool(event.timings and event.timings.predicted_n > 0 and not event.prompt_progress)


async def read_all(read: Callable[[], Awaitable[bytes]]) -> bytes:
    whole = bytearray()
    while received := await read():
        whole += received
        if len(whole) > _LONGEST_REPLY:
            raise ValueError(f"a reply is longer than {_LONGEST_REPLY} bytes")
    return bytes(whole)


def _fault_in(reply: bytes) -> Fault:
    with contextlib.suppress(ValueError, RecursionError):
        if fault := _decode_event(reply).error:
            return fault
    return Fault(message="it gave no reason")


def _explain(fault: Fault, status: int | str | None) -> EngineError:
    if fault.type == "exceed_context_size_error":
        return _too_long(fault.n_ctx, fault.n_prompt_tokens)
    if sizes := re.search(r"\((\d+) tokens\) is too large to process.*?(\d+)\)", fault.message):
        return _too_long(int(sizes[2]), int(sizes[1]))
    cause = pb.CAUSE_TOKENIZER if "Failed to tokenize" in fault.message else pb.CAUSE_UNKNOWN
    if isinstance(status, int) and (400 <= status < 500 or status == 501):
        if not cause and _ABOUT_GRAMMAR.search(fault.message):
            cause = pb.CAUSE_GRAMMAR
        message = f"The engine refused this: {fault.message}"
        return EngineError(400, "invalid_request", message, cause)
    if status == 503:
        return EngineError(502, "engine_error", f"The engine is not ready: {fault.message}")
    # It answers 500 alike when a template throws at a request and when its GPU has died.
    kind = UnparsedError if _UNPARSED.search(fault.message) else UnexplainedError
    return kind(fault.message, cause)


def _too_long(context: int | None, tokens: int | None) -> EngineError:
    # OpenAI's wording: coding agents match on it to know that they should compact.
    return EngineError(
        400,
        "context_length_exceeded",
        f"This model's maximum context length is {context} tokens. However, your messages "
        f"resulted in {tokens} tokens. Shorten them, or use a model with a longer context.",
    )
