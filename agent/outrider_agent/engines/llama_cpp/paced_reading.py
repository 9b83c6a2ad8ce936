"""Leaving an engine's socket unread for a moment, so that its tokens gather there.

An engine that computes on every core stands still whenever another process runs, and has pushed
that process out of every cache, so that passing on a single token can cost it a millisecond.
"""

import asyncio
import select
import sys


async def rest(transport: asyncio.Transport, period: float) -> None:
    if transport.is_closing():
        return
    transport.pause_reading()
    try:
        await next_period(transport.get_extra_info("socket").fileno(), period)
    finally:
        transport.resume_reading()


async def next_period(socket: int, period: float) -> None:
    """Waits for a hang-up, or for the period's next multiple, when all streams wake at once."""
    if sys.platform != "linux":
        return
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    with select.epoll() as hang_ups:
        hang_ups.register(socket, select.EPOLLRDHUP)
        loop.add_reader(hang_ups, woken.set)
        timer = loop.call_at((loop.time() // period + 1) * period, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(hang_ups)
