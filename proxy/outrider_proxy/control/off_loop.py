"""Runs pure functions of a snapshot in threads, so that streams go on meanwhile.

A process would need the snapshot serialized, which alone stops the loop for longer.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from outrider_proxy.control.collector import free_gradually
from outrider_proxy.fleet.snapshot import Fleet

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The loop gives up the interpreter's lock at every system call, and waits this long to have it
# back. At Python's 5 ms, a few dozen reports would hold up every stream.
_SWITCH_SECONDS = 0.0001

# The scheduler has its own, so that no plan or status delays the replacement of a replica.
_for_rounds, _for_the_rest = ThreadPoolExecutor(1, "rounds"), ThreadPoolExecutor(1, "fleet")


class _Yielding:
    """Holds the interpreter to the short interval while any thread is inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0

    def run(self, compute: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        with self._lock:
            if not self._inside:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(_SWITCH_SECONDS)
            self._inside += 1
        try:
            return compute(*arguments)
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    sys.setswitchinterval(self._usual)


_yielding = _Yielding()


async def decide(compute: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs the scheduler's round."""
    return await _in_thread(_for_rounds, compute, *arguments)


async def work_out(compute: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs other work on all hosts. It must read nothing that the loop changes."""
    return await _in_thread(_for_the_rest, compute, *arguments)


async def _in_thread(
    worker: ThreadPoolExecutor, compute: Callable[[*Arguments], T], *arguments: *Arguments
) -> T:
    try:
        return await asyncio.wrap_future(worker.submit(lambda: _yielding.run(compute, *arguments)))
    finally:
        for each in arguments:
            if isinstance(each, Fleet):
                free_gradually(list(each.hosts.values()))
