"""The `outrider` command, with a task that writes down each stop of the proxy's event loop.

While a file `on-loop` is in the data directory, it places on the loop, for comparison.
"""

import asyncio
import operator
import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from outrider_cli.main import main
from outrider_protos.runtime import race
from outrider_proxy.control import off_loop
from outrider_proxy.control.scheduler import Scheduler

_TICK_SECONDS = 0.001
# Its second number is the nanoseconds that the thread has waited for a core.
_SCHEDULING = Path("/proc/thread-self/schedstat")


async def _watch(directory: Path) -> None:
    """A line for each stop: when it ended, its seconds, and how many went to each cause."""
    with (directory / "stops").open("w", buffering=1) as stops, _SCHEDULING.open("rb", 0) as kernel:

        def clocks() -> tuple[float, float, float]:
            queued = int(os.pread(kernel.fileno(), 100, 0).split()[1]) / 1e9
            return time.monotonic(), time.thread_time(), queued

        after = clocks()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            before, after = after, clocks()
            seconds, computing, queued = map(operator.sub, after, before)
            if (late := seconds - _TICK_SECONDS) > _TICK_SECONDS:
                print(time.time(), late, computing, queued, file=stops)


def _instrument(directory: Path) -> None:
    run: Callable[[Scheduler], Awaitable[None]] = Scheduler.run
    in_thread = off_loop._in_thread

    async def watched(scheduler: Scheduler) -> None:
        await race(run(scheduler), _watch(directory))

    async def either_way(worker: Any, compute: Any, *arguments: Any) -> Any:
        if (directory / "on-loop").exists():
            return compute(*arguments)
        return await in_thread(worker, compute, *arguments)

    Scheduler.run, off_loop._in_thread = watched, either_way  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    _instrument(Path(sys.argv[sys.argv.index("--data-dir") + 1]))
    main()
