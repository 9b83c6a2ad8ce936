"""Saves one engine's slots into the host's store of prompts, and restores them from it.

The engine's own cache in RAM is common to all callers, so it is off. The engine saves a slot to a
file instead. That file is a link to memory of the agent's, so the engine writes to no disk.
"""

import asyncio
import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
import structlog

from outrider_agent.engines.adapter import EngineError
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_agent.prompts.cached_prompt import LEAST_TOKENS, CachedPrompt
from outrider_agent.prompts.carrying import Carrier
from outrider_agent.prompts.files import MemoryFile
from outrider_agent.prompts.rates import Rate
from outrider_agent.prompts.store import SavedPrompt
from outrider_protos.v1 import relay_pb2 as pb

# For the route that infills use, the only one that takes token ids from a model with a projector.
_ONE_TOKEN = b'{"prompt":[0],"max_tokens":1,"grammar":"root ::= [ -~]*"}'
# An engine that moves state more slowly than this may be frozen.
_SLOWEST_BYTES_PER_SECOND = 50e6
_EXCUSE_SECONDS = 0.1
_MOST_FAILURES = 3

log = structlog.get_logger()


@dataclass(frozen=True)
class ReadyEngine:
    """What is known of an engine once it has loaded."""

    # Equal for the engines that can use each other's state.
    fingerprint: bytes
    context: int
    # Of the KV cache. With 0, for unknown, nothing is saved.
    bytes_per_token: float
    # The measured time to read a token of a prompt.
    seconds_per_token: Callable[[], float]
    # Tells the watchdog that the engine's silence has a reason.
    excuse: Callable[[], None] = lambda: None


class _Timings(msgspec.Struct):
    save_ms: float = 0


class _Reply(msgspec.Struct):
    n_saved: int = 0
    n_written: int | None = None
    timings: _Timings = msgspec.field(default_factory=_Timings)


class SavedPrompts:
    def __init__(self, client: EngineClient, carrier: Carrier) -> None:
        self.engine = ReadyEngine(b"", 0, 0, lambda: 0)
        self.store = carrier.store
        self._client = client
        self._carrier = carrier
        self._rate = Rate(1e9)
        self._failures = 0
        self._too_many_tokens = sys.maxsize
        # What this engine has written or read, and the store still keeps.
        self._touched: set[SavedPrompt] = set()

    def of(self, owner: str) -> list[SavedPrompt]:
        found = self.store.of(owner, self.engine.fingerprint)
        return [each for each in found if each.prompt.tokens <= self.engine.context]

    def can_save(self, prompt: CachedPrompt) -> bool:
        return (
            LEAST_TOKENS <= prompt.tokens < self._too_many_tokens
            and self._failures < _MOST_FAILURES
            and self.store.has_room_for(self._size_of(prompt))
        )

    def is_worth_saving(self, prompt: CachedPrompt, lost_tokens: float) -> bool:
        """Whether saving and restoring it is quicker than reading the tokens that would be lost."""
        seconds = 2 * self._rate.seconds_for(self._size_of(prompt))
        return seconds < lost_tokens * self.engine.seconds_per_token()

    def is_worth_restoring(self, saved: SavedPrompt, gained_tokens: float) -> bool:
        seconds = self._rate.seconds_for(saved.size)
        if not saved.memory:
            seconds += self.store.disk_rate.seconds_for(saved.size)
        return seconds < gained_tokens * self.engine.seconds_per_token()

    def reserve(self, prompt: CachedPrompt) -> SavedPrompt | None:
        """Room for a prompt, which the caller must `save`. Requests for it now wait for that."""
        if not self.can_save(prompt):
            return None
        return self.store.add(prompt, self.engine.fingerprint, self._size_of(prompt))

    async def save(self, slot: int, saved: SavedPrompt) -> None:
        """Cancel this only when the engine is about to end: it would still write."""
        assert saved.memory is not None
        size = None
        self._touch(saved)
        try:
            with self._excused(saved.size / _SLOWEST_BYTES_PER_SECOND):
                reply = await self._ask(slot, "save", saved.memory)
            self._failures = 0
            # With a unified KV cache, the engine may have cleared an idle slot.
            if reply.n_saved:
                size = reply.n_written or saved.memory.path.stat().st_size
                self._rate.note(size, reply.timings.save_ms / 1000)
                if size > saved.size and not self.store.has_room_for(size - saved.size):
                    # Recurrent state and checkpoints were not in the estimate.
                    self._too_many_tokens, size = saved.prompt.tokens, None
        except (EngineError, OSError) as error:
            # Older engines cannot save the slots of a model that reads images.
            log.info("a prompt was not saved", reason=str(error))
            self._failures += 1
        finally:
            self.store.finish(saved, size)

    async def restore(self, slot: int, saved: SavedPrompt) -> bool:
        """Whether the slot now has a prompt that the caller holds. To be cancelled as `save` is."""
        try:
            with self._excused(saved.size / _SLOWEST_BYTES_PER_SECOND):
                memory = await self.store.read(saved)
            if not memory:
                return False
            self._touch(saved)
            # Older engines restore a slot and keep its last owner's checkpoints. This erases them.
            await self._client.on_slot(slot, reuse=False).whole(pb.ENDPOINT_INFILL, _ONE_TOKEN)
            # They keep a draft model's cache too, which fails the request unless it is empty.
            await self._client.ask(f"/slots/{slot}?action=erase", b"{}", _Reply)
            with self._excused(saved.size / _SLOWEST_BYTES_PER_SECOND):
                await self._ask(slot, "restore", memory)
        except (EngineError, OSError) as error:
            log.info("a prompt was not restored", reason=str(error))
            self.store.drop(saved)
            return False
        return True

    async def fetch(self, last: pb.LastTurn, owner: str, text: bytes, at_hand: float) -> None:
        """Bring a request's last turn into the store, if that beats building on what is at hand."""
        engine = self.engine
        if not last.host:
            self.store.find(last.prompt_id, owner, engine.fingerprint)
            return
        prompt = CachedPrompt(owner, text, last.tokens, last.tokens, last.prompt_id)
        size = self._size_of(prompt)
        seconds = (last.tokens - at_hand) * engine.seconds_per_token()
        seconds -= self._rate.seconds_for(size)
        if last.tokens <= engine.context:
            with self._excused(seconds):
                await self._carrier.fetch(last.host, prompt, engine.fingerprint, size, seconds)

    def discard(self) -> None:
        """Drop what a failed engine wrote, which may be wrong, or read, which may be the cause."""
        self.store.drop(*self._touched)

    def _touch(self, saved: SavedPrompt) -> None:
        self._touched = {each for each in self._touched if not each.is_dropped} | {saved}

    async def _ask(self, slot: int, action: str, memory: MemoryFile) -> _Reply:
        link = self._client.directory / secrets.token_hex(8)
        link.symlink_to(memory.path)
        try:
            body = msgspec.json.encode({"filename": link.name})
            reply = await self._client.ask(f"/slots/{slot}?action={action}", body, _Reply)
        except BaseException:
            # The engine may yet get to it. Without a link it would write a plain file, and with
            # this one, to whatever has the descriptor's number by then.
            (dead_end := link.with_suffix(".new")).symlink_to(os.devnull)
            dead_end.replace(link)
            raise
        link.unlink()
        return reply

    @contextlib.contextmanager
    def _excused(self, seconds: float) -> Iterator[None]:
        """Keep the watchdog from counting the block as silence, for at most this long."""
        until = time.monotonic() + seconds

        async def excuse() -> None:
            while await asyncio.sleep(_EXCUSE_SECONDS, True) and time.monotonic() < until:
                self.engine.excuse()

        task = asyncio.create_task(excuse())
        try:
            yield
        finally:
            task.cancel()

    def _size_of(self, prompt: CachedPrompt) -> int:
        return int(prompt.tokens * self.engine.bytes_per_token)
