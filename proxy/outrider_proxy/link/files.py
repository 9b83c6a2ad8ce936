"""Passes model files from the agent that holds one to the agent that asks for it."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import grpc

from outrider_protos.runtime import race
from outrider_protos.v1 import files_pb2 as pb
from outrider_protos.v1.link_pb2 import ProxyMessage
from outrider_proxy.fleet.file_holders import file_ids, lenders
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.models import Model
from outrider_proxy.link.session import Session

Code = grpc.StatusCode

_PIECES_IN_HAND = 4
_MOST_PER_HOLDER = 4
_MOST_IN_ALL = 32
# A fetcher gives up on a silent holder much sooner. This ends a copy whose fetcher has frozen.
_SILENT_SECONDS = 30.0
_MOST_HOLDERS_NAMED = 8


class FileError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class LiveHosts(Protocol):
    hosts: dict[str, Host]
    sessions: dict[str, Session]


@dataclass
class _Transfer:
    holder: str
    # None ends it. A full queue stops the reads from the holder, and so its writes.
    pieces: asyncio.Queue[pb.FilePiece | None] = field(
        default_factory=lambda: asyncio.Queue(_PIECES_IN_HAND)
    )
    is_taken: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    holder_left: asyncio.Event = field(default_factory=asyncio.Event)


class FileExchange:
    def __init__(self, live: LiveHosts, models: Callable[[], Mapping[str, Model]]) -> None:
        self._live = live
        self._models = models
        self._transfers: dict[str, _Transfer] = {}

    def find(self, fetcher: str, file_id: str) -> list[str]:
        """Name the hosts that can send a file: the healthy first, then the least busy."""
        able, busy = self._lenders(fetcher, file_id), self._sending()
        able.sort(key=lambda host: (host.state != "healthy", busy[host.name]))
        return [host.name for host in able[:_MOST_HOLDERS_NAMED]]

    async def fetch(
        self,
        fetcher: str,
        request: pb.FileRequest,
        write: Callable[[pb.FilePiece], Awaitable[None]],
    ) -> None:
        holder = request.holder
        prompt = request.prompt if request.HasField("prompt") else None
        if prompt:
            # The holder checks the prompt's secret id. No file may be had this way.
            request.ClearField("id")
            is_able = holder in self._live.sessions
        else:
            is_able = any(host.name == holder for host in self._lenders(fetcher, request.id))
        if not is_able:
            raise FileError(Code.UNAVAILABLE, "it cannot send that file now")
        if self._sending()[holder] >= _MOST_PER_HOLDER or len(self._transfers) >= _MOST_IN_ALL:
            raise FileError(Code.RESOURCE_EXHAUSTED, "too many copies are under way")
        ticket = secrets.token_hex(16)
        transfer = self._transfers[ticket] = _Transfer(holder)
        try:
            asked = pb.SendRequest(
                ticket=ticket, id=request.id, offset=request.offset, prompt=prompt
            )
            self._live.sessions[holder].outbox.put(ProxyMessage(send_request=asked))
            await race(_pass_on(transfer, write), _fail_when_holder_leaves(transfer))
        finally:
            del self._transfers[ticket]
            transfer.ended.set()

    async def send(self, holder: str, pieces: AsyncIterator[pb.FilePiece]) -> None:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                first = await anext(pieces, pb.FilePiece())
        except TimeoutError:
            raise FileError(Code.DEADLINE_EXCEEDED, "The holder sent no opening.") from None
        transfer = self._transfers.get(first.opening.ticket)
        if transfer is None or transfer.holder != holder or transfer.is_taken:
            raise FileError(Code.NOT_FOUND, "No host is waiting for that file from this one.")
        transfer.is_taken = True
        first.opening.ClearField("ticket")
        is_whole = False

        async def take() -> None:
            nonlocal is_whole
            await transfer.pieces.put(first)
            async for piece in pieces:
                await transfer.pieces.put(piece)
            await transfer.pieces.put(None)
            is_whole = True

        try:
            await race(take(), transfer.ended.wait())
        finally:
            if not is_whole:
                transfer.holder_left.set()

    def _lenders(self, fetcher: str, file_id: str) -> list[Host]:
        if not any(file_id in file_ids(model.manifest) for model in self._models().values()):
            raise FileError(Code.NOT_FOUND, "No model in the catalog has a file with that id.")
        others = (self._live.hosts[name] for name in self._live.sessions if name != fetcher)
        return lenders([file_id], others)

    def _sending(self) -> Counter[str]:
        return Counter(transfer.holder for transfer in self._transfers.values())


async def _pass_on(transfer: _Transfer, write: Callable[[pb.FilePiece], Awaitable[None]]) -> None:
    try:
        async with asyncio.timeout(_SILENT_SECONDS) as silence:
            while (piece := await transfer.pieces.get()) is not None:
                if piece.opening.refusal:
                    raise FileError(Code.NOT_FOUND, piece.opening.refusal[:200])
                await write(piece)
                silence.reschedule(asyncio.get_running_loop().time() + _SILENT_SECONDS)
    except TimeoutError:
        raise FileError(Code.DEADLINE_EXCEEDED, "the copy stood still") from None


async def _fail_when_holder_leaves(transfer: _Transfer) -> None:
    await transfer.holder_left.wait()
    raise FileError(Code.UNAVAILABLE, "its connection to the proxy broke")
