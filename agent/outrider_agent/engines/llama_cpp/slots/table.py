"""Gives each generation one of the engine's slots, and knows whose prompt each slot holds.

A request builds on a slot's content only if that is known to be its own owner's. Any other request
has the engine start from nothing, which also erases the slot's checkpoints. No choice here depends
on how alike two owners' prompts are.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from outrider_agent.engines.adapter import Body
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_agent.engines.llama_cpp.events import Timings
from outrider_agent.engines.llama_cpp.slots.saved_prompts import ReadyEngine, SavedPrompts
from outrider_agent.prompts.cached_prompt import LEAST_TOKENS, CachedPrompt
from outrider_agent.prompts.carrying import Carrier
from outrider_agent.prompts.store import SavedPrompt
from outrider_protos.v1 import relay_pb2 as pb

# The longest that saving holds up an engine's end.
_LAST_SAVES_SECONDS = 2.0
_LONGEST_TEXT = 512 * 1024
# A request that was cancelled unanswered may still enter its slot once the engine has parsed it.
# This is several times what parsing takes.
_LATE_SECONDS, _LATE_BYTES_PER_SECOND = 5, 200_000


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    # None while it is in use, and when its content is unknown or nobody's.
    held: CachedPrompt | None = None
    used_at: float = 0
    is_taken: bool = False
    probes: int = 0
    # Its latest saving and restoring, which go on if their request is cancelled.
    swap: asyncio.Task[bool] | None = None
    # By owner, until when a cancelled request may still enter.
    late: dict[str, float] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.held.tokens if self.held else 0

    def is_private_to(self, owner: str | None) -> bool:
        """Whether no other owner's cancelled request may still enter it."""
        if self.late:
            now = time.monotonic()
            self.late = {each: until for each, until in self.late.items() if until > now}
        return not (self.late and self.late.keys() - {owner})


@dataclass(slots=True)
class Lease:
    """One request's use of a slot."""

    client: EngineClient
    # Its holder sets this once the engine has begun the request, and so emptied the slot for it.
    timings: Timings | None = None


class _Choice(NamedTuple):
    slot: _Slot
    # To be put into the slot first.
    saved: SavedPrompt | None
    # How many the request should find there.
    tokens: float


class _Request(msgspec.Struct):
    tools: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()


_decode_request = msgspec.json.Decoder(_Request).decode


class SlotTable:
    def __init__(self, client: EngineClient, count: int, carrier: Carrier) -> None:
        self.saved = SavedPrompts(client, carrier)
        self._client = client
        self._slots = [_Slot(number) for number in range(count)]
        self._swaps: set[asyncio.Task[bool]] = set()

    @property
    def tokens(self) -> list[int]:
        return [slot.tokens for slot in self._slots]

    def open(self, engine: ReadyEngine) -> None:
        """Begin to save and restore prompts."""
        self.saved.engine = engine
        self.saved.store.engines.add(self._save_for_another_engine)

    async def save_all(self) -> None:
        """Save the idle slots before the engine ends, the latest first, while there is time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVES_SECONDS):
                for slot in sorted(self._slots, key=lambda each: -each.used_at):
                    leaving, slot.held = slot.held, None
                    await self._swap(slot, leaving)

    async def close(self) -> None:
        """Give up the saves and restores that are under way. The engine must end next."""
        self.saved.store.engines.discard(self._save_for_another_engine)
        # A task that has not begun would be cancelled without giving back what it holds.
        await asyncio.sleep(0)
        for swap in self._swaps:
            swap.cancel()
        await asyncio.gather(*self._swaps, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def for_request(self, begin: pb.Begin, body: Body) -> AsyncIterator[Lease]:
        """Takes a free slot. The caller sees to it that there is one."""
        owner, may_reuse = begin.owner, begin.cache_prompt
        text = _text_of(body) if owner else b""
        if may_reuse and owner and begin.HasField("last_turn"):
            await self.saved.fetch(begin.last_turn, owner, text, self._choose(owner, text).tokens)
        slot, saved, _ = self._choose(owner if may_reuse else None, text)
        before, slot.held, slot.is_taken = slot.held, None, True
        is_private = slot.is_private_to(owner)
        own = before if before and before.owner == owner and may_reuse and not saved else None
        is_chat = begin.endpoint == pb.ENDPOINT_CHAT
        leaving = (
            before if before and self._is_missed(before, text if own else b"", is_chat) else None
        )
        lease = None
        try:
            is_kept = bool(saved and self._is_missed(saved.prompt, text, is_chat))
            if await self._swap(slot, leaving, saved, keep=is_kept) and saved:
                own = saved.prompt
            reuse = is_private and own is not None
            lease = Lease(self._client.on_slot(slot.number, reuse=reuse, reuse_later=is_private))
            yield lease
        finally:
            slot.is_taken, slot.used_at = False, time.monotonic()
            if lease and lease.client.is_unanswered:
                seconds = _LATE_SECONDS + len(body) / _LATE_BYTES_PER_SECOND
                slot.late[owner] = max(slot.late.get(owner, 0), slot.used_at + seconds)
            if lease and (timings := lease.timings):
                read, made = timings.prompt_tokens, max(timings.predicted_n, 0)
                own = CachedPrompt(owner, text, read, read + made, begin.prompt_id)
            slot.held = own if owner and is_private else None

    @contextlib.asynccontextmanager
    async def for_probe(self) -> AsyncIterator[EngineClient]:
        """Empties the slot that is cheapest to lose. A request may take it at any time."""
        slot = min(self._slots, key=lambda each: (each.is_taken, each.tokens, each.probes))
        leaving, slot.held = slot.held, None
        slot.probes += 1
        try:
            await self._swap(slot, leaving)
            yield self._client.on_slot(slot.number, reuse=False)
        finally:
            slot.probes -= 1

    def _choose(self, owner: str | None, text: bytes) -> _Choice:
        free = [slot for slot in self._slots if not slot.is_taken]
        best, most = None, 0.0
        for slot in free:
            held = slot.held
            if not (held and held.owner == owner and (shared := held.shared_tokens(text)) > most):
                continue
            if 2 * shared >= held.tokens or (shared >= LEAST_TOKENS and self.saved.can_save(held)):
                best, most = slot, shared
        best_saved, in_slot = None, most
        # A prompt that is restored into any other slot would be dropped unused.
        private = [slot for slot in free if slot.is_private_to(owner)]
        for saved in self.saved.of(owner) if owner and private else ():
            shared = saved.prompt.shared_tokens(text)
            is_enough = shared >= most + LEAST_TOKENS or saved.prompt.is_continued_by(text)
            if (
                is_enough
                and shared > most
                and self.saved.is_worth_restoring(saved, shared - in_slot)
            ):
                best_saved, most = saved, shared
        if best and not best_saved:
            return _Choice(best, None, most)
        able = private if best_saved else free
        spare = min(able, key=lambda each: (each.held is not None, each.probes, each.used_at))
        return _Choice(spare, best_saved, most)

    def _is_missed(self, prompt: CachedPrompt, text: bytes, is_chat: bool) -> bool:
        """Whether a prompt needs a copy of its own when a request with this text builds on it.

        A chat does even if it loses little: another with the same system prompt takes its history.
        """
        lost = prompt.tokens - prompt.shared_tokens(text)
        return (is_chat or 2 * lost > prompt.tokens) and self.saved.is_worth_saving(prompt, lost)

    def _save_for_another_engine(self, prompt_id: bytes) -> None:
        for slot in self._slots:
            if (held := slot.held) and held.id == prompt_id:
                # Its conversation has gone, so this slot is the first to be used again.
                slot.held, slot.used_at = replace(held, id=b""), 0
                self._begin_swap(slot, held, None, keep=False)

    async def _swap(
        self,
        slot: _Slot,
        leaving: CachedPrompt | None,
        saved: SavedPrompt | None = None,
        *,
        keep: bool = False,
    ) -> bool:
        """Saves what leaves the slot, and says whether `saved` was restored into it."""
        swap = self._begin_swap(slot, leaving, saved, keep=keep)
        return await asyncio.shield(swap) if swap else False

    def _begin_swap(
        self, slot: _Slot, leaving: CachedPrompt | None, saved: SavedPrompt | None, *, keep: bool
    ) -> asyncio.Task[bool] | None:
        store, earlier = self.saved.store, slot.swap
        if saved:
            store.hold(saved)
        room = self.saved.reserve(leaving) if leaving else None
        if not (room or saved or (earlier and not earlier.done())):
            return None

        async def swap() -> bool:
            try:
                if earlier:
                    await asyncio.wait([earlier])
                if room:
                    await self.saved.save(slot.number, room)
                is_restored = saved is not None and await self.saved.restore(slot.number, saved)
                if saved and is_restored and not keep:
                    store.drop(saved)
                return is_restored
            finally:
                if room and not room.written.is_set():
                    store.finish(room, None)
                if saved:
                    store.release(saved)

        slot.swap = asyncio.create_task(swap())
        self._swaps.add(slot.swap)
        slot.swap.add_done_callback(self._swaps.discard)
        return slot.swap


def _text_of(body: Body) -> bytes:
    """A prompt's JSON without its last byte, so that the conversation's next turn begins alike."""
    request = _decode_request(body)
    prompt = memoryview(request.messages or request.prompt)[:-1]
    return b"".join((request.tools, prompt[:_LONGEST_TEXT]))[:_LONGEST_TEXT]
