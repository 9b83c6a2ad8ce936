"""The agent's end of copies of saved prompts through one proxy. They travel as model files do."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import structlog

from outrider_agent.prompts.carrying import Carrier, Pieces
from outrider_protos.v1 import files_pb2 as pb
from outrider_protos.v1.link_pb2_grpc import LinkStub

_MOST_SENDS = 8

log = structlog.get_logger()


class PromptLink:
    def __init__(
        self,
        dial: Callable[[], grpc.aio.Channel],
        metadata: tuple[tuple[str, str], ...],
        carrier: Carrier,
    ) -> None:
        self._dial = dial
        self._metadata = metadata
        self._carrier = carrier
        self._sends: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._carrier.links.append(self._fetch)
        try:
            yield
        finally:
            self._carrier.links.remove(self._fetch)
            for task in self._sends:
                task.cancel()

    def send(self, request: pb.SendRequest) -> None:
        if len(self._sends) < _MOST_SENDS:
            task = asyncio.create_task(self._send(request))
            self._sends.add(task)
            task.add_done_callback(self._sends.discard)

    async def _fetch(self, request: pb.FileRequest) -> Pieces:
        try:
            async with self._dial() as channel:
                async for piece in LinkStub(channel).FetchFile(request, metadata=self._metadata):
                    yield piece
        except grpc.aio.AioRpcError as error:
            raise OSError(error.details() or error.code().name) from None

    async def _send(self, request: pb.SendRequest) -> None:
        """The proxy ends the call if the fetcher stops reading."""
        pieces = self._carrier.pieces(request)
        try:
            async with self._dial() as channel, contextlib.aclosing(pieces):
                call: Any = LinkStub(channel).SendFile(metadata=self._metadata)
                async for piece in pieces:
                    await call.write(piece)
                await call.done_writing()
                await call
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            log.debug("a copy of a prompt to another host was broken off")
