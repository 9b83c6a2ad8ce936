"""The agent's end of one relay stream."""

import asyncio
from dataclasses import dataclass, field

import grpc
import structlog

from outrider_agent.engines.client import EngineError
from outrider_agent.replicas.supervisor import Supervisor
from outrider_protos.link import PIECE_BYTES
from outrider_protos.outbox import Outbox
from outrider_protos.runtime import REQUEST_ID, race
from outrider_protos.v1 import relay_pb2 as pb

log = structlog.get_logger()


@dataclass
class _Call:
    begin: pb.Begin
    body: bytearray = field(default_factory=bytearray)
    task: asyncio.Task[None] | None = None


class Relay:
    def __init__(self, replicas: Supervisor) -> None:
        self._replicas = replicas
        self._outbox = Outbox[pb.Frame]()
        self._calls: dict[int, _Call] = {}

    async def run(self, stream: "grpc.aio.StreamStreamCall[pb.Frames, pb.Commands]") -> None:
        async def write() -> None:
            async for batch in self._outbox.batches(self._calls):
                await stream.write(pb.Frames(frames=batch))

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
                self._calls[number] = _Call(command.begin)
            case "body" if call := self._calls.get(number):
                call.body += command.body
                if len(call.body) >= call.begin.body_size and call.task is None:
                    call.task = asyncio.create_task(self._serve(number, call))
            case "cancel":
                self._cancel(number)

    def _cancel(self, number: int) -> None:
        call = self._calls.pop(number, None)
        if call and call.task:
            call.task.cancel()

    async def _serve(self, number: int, call: _Call) -> None:
        async def send(chunk: pb.Chunk) -> None:
            data = chunk.data
            while len(data) > PIECE_BYTES:
                await self._send(number, pb.Chunk(data=data[:PIECE_BYTES], partial=True))
                data = chunk.data = data[PIECE_BYTES:]
            await self._send(number, chunk)

        REQUEST_ID.set(call.begin.request_id)
        server = self._replicas.server(call.begin.replica)
        try:
            if server is None or not server.grants_slot_to(self):
                last = pb.Frame(call=number, busy=pb.Busy())
            else:
                last = pb.Frame(call=number, end=await server.serve(call.begin, call.body, send))
        except EngineError as error:
            last = pb.Frame(call=number, error=error.to_message())
        except Exception:
            log.exception("call failed")
            failure = EngineError(500, "agent_error", "The agent failed. See its log.")
            last = pb.Frame(call=number, error=failure.to_message())
        finally:
            self._calls.pop(number, None)
        self._outbox.put(last)

    async def _send(self, number: int, chunk: pb.Chunk) -> None:
        if self._outbox.is_full:
            await self._outbox.room()
        self._outbox.put(pb.Frame(call=number, chunk=chunk), 2 * len(chunk.data))
