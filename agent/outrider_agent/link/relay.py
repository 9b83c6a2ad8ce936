"""The agent's end of one relay stream."""

import asyncio
from dataclasses import dataclass, field
from typing import ClassVar

import grpc
import structlog

from outrider_agent.engines.adapter import EngineError
from outrider_agent.replicas.supervisor import Supervisor
from outrider_protos.link import PIECE_BYTES
from outrider_protos.outbox import Outbox
from outrider_protos.runtime import REQUEST_ID, race
from outrider_protos.v1 import relay_pb2 as pb

# Of all proxies' requests together, as sent. A body takes up to four times that while it is served.
_ALL_BODIES_BYTES = 160 * 1024 * 1024
# The last of it is kept for small bodies.
_RESERVED_BYTES, _SMALL_BYTES = 32 * 1024 * 1024, 1024 * 1024

log = structlog.get_logger()


@dataclass
class _Call:
    begin: pb.Begin
    body: bytearray = field(default_factory=bytearray)
    task: asyncio.Task[None] | None = None


class Relay:
    # The size of the bodies from all proxies, which share the process's memory.
    _body_bytes: ClassVar[int] = 0

    def __init__(self, replicas: Supervisor) -> None:
        self._replicas = replicas
        self._outbox = Outbox[pb.Frame | tuple[int, pb.Chunk]]()
        self._calls: dict[int, _Call] = {}

    async def run(self, stream: "grpc.aio.StreamStreamCall[pb.Frames, pb.Commands]") -> None:
        async def write() -> None:
            async for batch in self._outbox.batches(self._calls):
                await stream.write(_as_message(batch))

        async def read() -> None:
            async for batch in stream:
                for command in batch.commands:
                    self._obey(command)

        try:
            await race(read(), write())
        finally:
            for number in list(self._calls):
                self._cancel(number)

    def _obey(self, command: pb.Command) -> None:
        number = command.call
        match command.WhichOneof("kind"):
            case "begin":
                self._begin(number, command.begin)
            case "body" if call := self._calls.get(number):
                call.body += command.body
                if len(call.body) >= call.begin.body_size and call.task is None:
                    call.task = asyncio.create_task(self._serve(number, call))
            case "cancel":
                self._cancel(number)

    def _begin(self, number: int, begin: pb.Begin) -> None:
        """Accepts a call if there is room for its body. If not, its proxy asks again."""
        reserved = _RESERVED_BYTES if begin.body_size > _SMALL_BYTES else 0
        if Relay._body_bytes and Relay._body_bytes + begin.body_size > _ALL_BODIES_BYTES - reserved:
            self._outbox.put(pb.Frame(call=number, busy=pb.Busy()))
        else:
            Relay._body_bytes += begin.body_size
            self._calls[number] = _Call(begin)

    def _forget(self, number: int) -> _Call | None:
        if call := self._calls.pop(number, None):
            Relay._body_bytes -= call.begin.body_size
        return call

    def _cancel(self, number: int) -> None:
        call = self._forget(number)
        if call and call.task:
            call.task.cancel()

    async def _serve(self, number: int, call: _Call) -> None:
        async def send(chunk: pb.Chunk) -> None:
            if len(data := chunk.data) > PIECE_BYTES:
                *starts, last = range(0, len(data), PIECE_BYTES)
                for start in starts:
                    await self._outbox.caught_up()
                    piece = data[start : start + PIECE_BYTES]
                    await self._send(number, pb.Chunk(data=piece, partial=True))
                chunk.data = data[last:]
            await self._send(number, chunk)

        REQUEST_ID.set(call.begin.request_id)
        server = self._replicas.server(call.begin.replica)
        try:
            if server is None or not server.grants_slot_to(self):
                last = pb.Frame(call=number, busy=pb.Busy())
            else:
                last = pb.Frame(call=number, end=await server.serve(call.begin, call.body, send))
        except asyncio.CancelledError:
            # Nobody awaits this task. It would keep the traceback, and so the body, in a cycle.
            return
        except EngineError as error:
            last = pb.Frame(call=number, error=error.to_message())
        except Exception:
            log.exception("call failed")
            failure = EngineError(500, "agent_error", "The agent failed. See its log.")
            last = pb.Frame(call=number, error=failure.to_message())
        finally:
            self._forget(number)
            # A traceback can keep the call alive until the next collection.
            call.body = bytearray()
        self._outbox.put(last)

    async def _send(self, number: int, chunk: pb.Chunk) -> None:
        if self._outbox.is_full:
            await self._outbox.room()
        self._outbox.put((number, chunk), 2 * len(chunk.data))


def _as_message(batch: list[pb.Frame | tuple[int, pb.Chunk]]) -> pb.Frames:
    """A call's chunk gets its frame in place, since protobuf copies whatever it is given."""
    message = pb.Frames()
    frames = message.frames
    for item in batch:
        if isinstance(item, tuple):
            frames.add(call=item[0], chunk=item[1])
        else:
            frames.append(item)
    return message
