"""Helpers that both daemons need: private files, a data directory of one's own, and tasks."""

import asyncio
import contextlib
import fcntl
import os
import tempfile
from collections.abc import Awaitable, Iterator
from contextvars import ContextVar
from pathlib import Path

from outrider_protos.errors import OutriderError

# The id of the request that a task works on. Its log lines carry it.
REQUEST_ID = ContextVar[str]("request_id")
# Imports and requests leave few cycles, so the garbage collector runs seldom.
COLLECT_AFTER_OBJECTS = 10_000

_OTHER_DIRECTORY = "choose another --data-dir"


def write_private(path: Path, content: bytes, remedy: str = _OTHER_DIRECTORY) -> None:
    """Replace a file atomically with one that only its owner can read."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == content and path.stat().st_mode & 0o077 == 0:
            return  # So that a restart works on a full disk.
    scratch = None
    try:
        descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(scratch).replace(path)
    except OSError as error:
        if scratch:
            Path(scratch).unlink(missing_ok=True)
        raise _unwritable(path, error, remedy) from error


@contextlib.contextmanager
def claim_directory(directory: Path, role: str) -> Iterator[None]:
    """Create a data directory, and keep other processes of the same role out of it."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (directory / f"{role}.lock").open("a")
    except OSError as error:
        raise _unwritable(directory, error) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutriderError(
                f"Another Outrider {role} is using {directory}. Stop it, or give this one a "
                "--data-dir of its own."
            ) from None
        yield


def _unwritable(path: Path, error: OSError, remedy: str = _OTHER_DIRECTORY) -> OutriderError:
    return OutriderError(f"Cannot write {path}: {error.strerror}. Mend that, or {remedy}.")


async def race(*work: Awaitable[object]) -> None:
    """Run all until one ends, then cancel the rest. Raises what the first to end raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    try:
        for task in tasks:
            if task in done:
                task.result()
    finally:
        # A task holds its error, whose traceback holds this frame. Leave no cycle.
        del work, tasks, task, done


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class Interruptible:
    """An `async with` block that another task can end by raising an exception in it."""

    def __init__(self) -> None:
        self._scope = asyncio.timeout(None)
        self._is_inside = False
        self._error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        if self._is_inside and self._error is None:
            self._error = error
            self._scope.reschedule(0)

    async def __aenter__(self) -> None:
        await self._scope.__aenter__()
        self._is_inside = True

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        self._is_inside = False
        try:
            await self._scope.__aexit__(kind, error, None)
        except TimeoutError:
            raise self._error or TimeoutError() from None
