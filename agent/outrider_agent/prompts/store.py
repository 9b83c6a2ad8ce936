"""The saved prompts of all this host's engines: the latest in memory, the others on disk."""

import asyncio
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from outrider_agent.devices.host import free_ram_bytes
from outrider_agent.prompts.cached_prompt import CachedPrompt
from outrider_agent.prompts.files import EncryptedFile, MemoryFile
from outrider_agent.prompts.rates import Rate

_MOST_PROMPTS = 128
_LONGEST_SECONDS = 24 * 3600
# To spare an SSD, the disk's limit is written at most once in this time, on average.
_REWRITE_SECONDS = 2 * 3600

log = structlog.get_logger()


@dataclass(frozen=True)
class Limits:
    """In bytes."""

    # With 0 nothing is saved.
    memory: int
    # Further memory, for prompts on their way to or from the disk.
    passing: int
    disk: int
    # What must stay free on the disk.
    floor: int
    directory: Path


@dataclass(eq=False, slots=True)
class SavedPrompt:
    prompt: CachedPrompt
    # Equal for the engines that compute the same state from the same tokens.
    fingerprint: bytes
    # An estimate until it is written.
    size: int
    memory: MemoryFile | None
    disk: EncryptedFile | None = None
    # Its files stay open while it has any.
    users: int = 1
    is_dropped: bool = False
    expiry: asyncio.TimerHandle | None = None
    written: asyncio.Event = field(default_factory=asyncio.Event)
    loading: asyncio.Task[None] | None = None


class PromptStore:
    def __init__(self, limits: Callable[[], Limits]) -> None:
        # Each begins to save the prompt with that id, if a slot of its engine holds it.
        self.engines: set[Callable[[bytes], None]] = set()
        self.disk_rate = Rate(500e6)
        self._limits = limits
        # The least recently used first. A dropped one stays until its last user has left.
        self._saved: list[SavedPrompt] = []
        self._spilling: asyncio.Task[None] | None = None
        # Bytes written to the disk, less what the time since has made up for.
        self._wear, self._wear_at = 0.0, time.monotonic()

    def of(self, owner: str, fingerprint: bytes) -> list[SavedPrompt]:
        return [
            each
            for each in self._saved
            if each.prompt.owner == owner
            and each.fingerprint == fingerprint
            and not each.is_dropped
        ]

    def find(self, prompt_id: bytes, owner: str, fingerprint: bytes) -> SavedPrompt | None:
        """The prompt with this id. One that is still in a slot is saved for the purpose."""
        for save in self.engines if prompt_id else ():
            save(prompt_id)
        found = (each for each in self.of(owner, fingerprint) if each.prompt.id == prompt_id)
        return next(found, None) if prompt_id else None

    def has_room_for(self, size: int) -> bool:
        if not (size and (limits := self._limits()).memory):
            return False
        in_memory = [each for each in self._saved if each.memory]
        if (excess := size + _size(in_memory) - limits.memory) <= 0:
            return True
        if size > min(self._disk_room(limits), _above_floor(limits)):
            return size + sum(each.size for each in in_memory if each.users) <= limits.memory
        return excess <= limits.passing and 2 * size < free_ram_bytes()

    def add(self, prompt: CachedPrompt, fingerprint: bytes, size: int) -> SavedPrompt | None:
        """An empty file, if there is room. The caller fills it, and must then call `finish`."""
        if not self.has_room_for(size):
            return None
        try:
            saved = SavedPrompt(prompt, fingerprint, size, MemoryFile())
        except OSError:
            return None
        saved.expiry = asyncio.get_running_loop().call_later(_LONGEST_SECONDS, self.drop, saved)
        self._saved.append(saved)
        self._trim()
        return saved

    def finish(self, saved: SavedPrompt, size: int | None) -> None:
        """Keep it if its file has the size that its writer gives, which is None after a failure."""
        assert saved.memory is not None
        if size and saved.memory.seal() == size:
            saved.size = size
            for earlier in self.of(saved.prompt.owner, saved.fingerprint):
                is_older = earlier is not saved and earlier.written.is_set()
                if is_older and earlier.prompt.is_continued_by(saved.prompt.text):
                    earlier.is_dropped = True
        else:
            saved.is_dropped = True
        saved.written.set()
        self.release(saved)

    def hold(self, saved: SavedPrompt) -> None:
        """Become one of its users, until `release`."""
        saved.users += 1
        self._saved.sort(key=lambda each: each is saved)

    def release(self, saved: SavedPrompt) -> None:
        saved.users -= 1
        self._trim()

    async def read(self, saved: SavedPrompt) -> MemoryFile | None:
        """The verified state of a prompt that the caller holds, unless it has been lost."""
        await saved.written.wait()
        if not (saved.memory or saved.loading or saved.is_dropped):
            self.hold(saved)
            saved.loading = asyncio.create_task(self._load(saved))
        if saved.loading:
            await asyncio.shield(saved.loading)
        return None if saved.is_dropped else saved.memory

    def drop(self, *lost: SavedPrompt) -> None:
        for saved in lost:
            saved.is_dropped = True
        self._trim()

    async def _load(self, saved: SavedPrompt) -> None:
        assert saved.disk is not None
        began = time.monotonic()
        try:
            if not self._has_ram_for(saved):
                return
            memory = saved.memory = MemoryFile()
            await asyncio.to_thread(saved.disk.decrypt_into, memory)
            if memory.seal() != saved.size:
                raise OSError("It did not fit into memory.")
            self.disk_rate.note(saved.size, time.monotonic() - began)
        except OSError as error:
            log.warning("a saved prompt is lost", reason=str(error))
            saved.is_dropped = True
        finally:
            saved.loading = None
            self.release(saved)

    def _has_ram_for(self, saved: SavedPrompt) -> bool:
        limits = self._limits()
        total = saved.size + sum(each.size for each in self._saved if each.memory)
        return total <= limits.memory + limits.passing and 2 * saved.size < free_ram_bytes()

    def _trim(self) -> None:
        """Close what is dropped, and bring the rest within the limits."""
        limits, kept = self._limits(), self._kept()
        if len(kept) > _MOST_PROMPTS:
            _first_to_go(kept).is_dropped = True
        while (on_disk := self._on_disk()) and _size(on_disk) > limits.disk:
            _first_to_go(on_disk).is_dropped = True
        in_memory = [each for each in self._kept() if each.memory]
        excess = _size(in_memory) - limits.memory
        for saved in [each for each in in_memory if not each.users]:
            if excess <= 0:
                break
            excess -= saved.size
            if saved.disk:
                _close(saved.memory)
                saved.memory = None
            elif self._spilling:
                break
            elif saved.size > self._disk_room(limits):
                saved.is_dropped = True
            else:
                saved.users += 1
                self._spilling = asyncio.create_task(self._spill(saved, limits))
                break
        for saved in [each for each in self._saved if each.is_dropped and not each.users]:
            self._saved.remove(saved)
            _close(saved.memory, saved.disk)
            saved.memory = saved.disk = None
            if saved.expiry:
                saved.expiry.cancel()

    async def _spill(self, saved: SavedPrompt, limits: Limits) -> None:
        assert saved.memory is not None
        self._wear += saved.size
        while (on_disk := self._on_disk()) and _size(on_disk) + saved.size > limits.disk:
            self.drop(_first_to_go(on_disk))
        try:
            saved.disk = await asyncio.to_thread(_encrypt, saved.memory, saved.size, limits)
        except OSError as error:
            log.debug("a saved prompt does not go to the disk", reason=str(error))
            saved.is_dropped = True
        self._spilling = None
        self.release(saved)

    def _disk_room(self, limits: Limits) -> float:
        """The most that may be written now."""
        now = time.monotonic()
        made_up = limits.disk * (now - self._wear_at) / _REWRITE_SECONDS
        self._wear, self._wear_at = max(0, self._wear - made_up), now
        return limits.disk - self._wear

    def _kept(self) -> list[SavedPrompt]:
        return [each for each in self._saved if not each.is_dropped]

    def _on_disk(self) -> list[SavedPrompt]:
        return [each for each in self._kept() if each.disk]


def _encrypt(memory: MemoryFile, size: int, limits: Limits) -> EncryptedFile:
    if size > _above_floor(limits):
        raise OSError("It would leave less than --stage-floor-gib free.")
    return EncryptedFile(limits.directory, memory, size)


def _above_floor(limits: Limits) -> int:
    try:
        return shutil.disk_usage(limits.directory).free - limits.floor
    except OSError:
        return 0


def _size(prompts: list[SavedPrompt]) -> int:
    return sum(each.size for each in prompts)


def _first_to_go(prompts: list[SavedPrompt]) -> SavedPrompt:
    """The oldest of the owner who has most, so that one key cannot push the others out."""
    sizes = Counter[str]()
    for each in prompts:
        sizes[each.prompt.owner] += each.size
    return max(prompts, key=lambda each: sizes[each.prompt.owner])


def _close(*files: MemoryFile | EncryptedFile | None) -> None:
    """In a thread, because freeing a gigabyte takes a tenth of a second."""
    for file in filter(None, files):
        asyncio.get_running_loop().run_in_executor(None, file.close)
