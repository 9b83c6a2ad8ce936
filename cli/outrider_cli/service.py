"""Running a daemon in the foreground until it is told to stop."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
from collections.abc import Callable, Coroutine

from outrider_cli import logs
from outrider_protos.runtime import COLLECT_AFTER_OBJECTS, race


def prepare(log_level: str) -> None:
    """Set up the process and its log. Call it before gRPC is imported, which reads variables."""
    # Its own log is not JSON, and its own resolver knows no .local names.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # Each open stream takes a descriptor, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    logs.set_up(log_level)


def run(
    main: Callable[[asyncio.Event], Coroutine[None, None, None]],
    loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> None:
    """Run `main` with an event that SIGTERM sets. Ctrl-C, or a second signal, cancels it."""

    # What the imports made stays for good, so no collection need look at it.
    gc.freeze()

    async def until_signalled() -> None:
        stopping, cancelled = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, cancelled.set)
        loop.add_signal_handler(
            signal.SIGTERM, lambda: (cancelled if stopping.is_set() else stopping).set()
        )
        await race(main(stopping), cancelled.wait())

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(until_signalled())
