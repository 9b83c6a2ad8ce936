"""Fetches a conversation's cache from the host of its last turn, if that beats reading it again."""

import asyncio
import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable

import structlog

from outrider_agent.prompts.cached_prompt import CachedPrompt
from outrider_agent.prompts.rates import Rate
from outrider_agent.prompts.store import PromptStore, SavedPrompt
from outrider_protos.link import PIECE_BYTES
from outrider_protos.v1 import files_pb2 as pb

Pieces = AsyncGenerator[pb.FilePiece]
Fetch = Callable[[pb.FileRequest], Pieces]

# Until a copy from that host has been timed.
_GIGABIT = 110e6
_SILENT_SECONDS = 4.0
# After this time a copy's pace is taken to show when it would end.
_TRIAL_SECONDS = 0.25

log = structlog.get_logger()


class Carrier:
    def __init__(self, store: PromptStore, is_on: Callable[[], bool]) -> None:
        self.store = store
        self._is_on = is_on
        # One for each connected proxy.
        self.links: list[Fetch] = []
        self._rates: defaultdict[str, Rate] = defaultdict(lambda: Rate(_GIGABIT))

    async def fetch(
        self, holder: str, prompt: CachedPrompt, fingerprint: bytes, size: int, seconds: float
    ) -> None:
        """Add a prompt of about this size to the store, if that beats reading it for `seconds`.

        A copy goes on while its rest is quicker than that, and for twice that time at most.
        """
        is_possible = self._is_on() and self.links and self.store.has_room_for(size)
        if not is_possible or self._rates[holder].seconds_for(size) >= seconds:
            return
        query = pb.PromptQuery(id=prompt.id, owner=prompt.owner, fingerprint=fingerprint)
        began, pieces = time.monotonic(), self.links[0](pb.FileRequest(holder=holder, prompt=query))
        try:
            async with asyncio.timeout(seconds) as limit, contextlib.aclosing(pieces):
                size = (await _next(pieces)).opening.size
                limit.reschedule((limit.when() or 0) + seconds)
                if not (saved := self.store.add(prompt, fingerprint, size)):
                    raise OSError("There is no room for it.")
                await self._receive(saved, pieces, self._rates[holder], seconds)
        except OSError as error:
            log.info("a prompt is read again", holder=holder, reason=str(error) or "It was slow.")
        else:
            seconds = round(time.monotonic() - began, 3)
            log.info("fetched a prompt", holder=holder, bytes=size, seconds=seconds)

    async def pieces(self, request: pb.SendRequest) -> Pieces:
        """The answer to another host's fetch. A prompt that has gone there is dropped here."""
        query, store, saved = request.prompt, self.store, None
        if self._is_on() and (saved := store.find(query.id, query.owner, query.fingerprint)):
            store.hold(saved)
        try:
            if not (saved and (memory := await store.read(saved))):
                refusal = "That host has no such prompt for this engine."
                yield pb.FilePiece(opening=pb.FileOpening(ticket=request.ticket, refusal=refusal))
                return
            yield pb.FilePiece(opening=pb.FileOpening(ticket=request.ticket, size=saved.size))
            digest = hashlib.sha256()
            for offset in range(0, saved.size, PIECE_BYTES):
                digest.update(data := memory.read(offset, PIECE_BYTES))
                yield pb.FilePiece(data=data)
            yield pb.FilePiece(sha256=digest.digest())
            store.drop(saved)
        finally:
            if saved:
                store.release(saved)

    async def _receive(
        self, saved: SavedPrompt, pieces: Pieces, rate: Rate, seconds: float
    ) -> None:
        assert saved.memory is not None
        began, digest, received, verified = time.monotonic(), hashlib.sha256(), 0, None
        try:
            while received < saved.size and (data := (await _next(pieces)).data):
                saved.memory.append(data)
                digest.update(data)
                received += len(data)
                spent = time.monotonic() - began
                if spent > _TRIAL_SECONDS and spent * (saved.size - received) / received > seconds:
                    raise TimeoutError
            if received != saved.size or (await _next(pieces)).sha256 != digest.digest():
                raise OSError("It arrived damaged.")
            verified = received
        finally:
            rate.note(received, time.monotonic() - began)
            self.store.finish(saved, verified)


async def _next(pieces: Pieces) -> pb.FilePiece:
    async with asyncio.timeout(_SILENT_SECONDS):
        return await anext(pieces, pb.FilePiece())
