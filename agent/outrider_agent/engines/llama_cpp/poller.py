"""Watches the streams of one engine, and reads them together while there are many.

Waking up, and a message to the proxy, cost far more than a token does. So many tokens share them.
"""

import asyncio
import selectors
from collections.abc import Callable

_LEAST_STREAMS = 4
_PAUSE_PER_STREAM_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0005, 0.01


class Poller:
    """It stands in for the event loop's `add_reader` and `remove_reader`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._selector = selectors.DefaultSelector()
        self._streams = 0
        # Set while it looks at intervals, and not whenever a socket has something.
        self._timer: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._selector, self._poll)

    def add_reader(self, socket: int, read: Callable[[], None], /) -> None:
        self._selector.register(socket, selectors.EVENT_READ, read)
        self._streams += 1

    def remove_reader(self, socket: int, /) -> None:
        self._selector.unregister(socket)
        self._streams -= 1

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._selector)
        self._selector.close()

    def _poll(self) -> None:
        ready = self._selector.select(0)
        for key, _ in ready:
            key.data()
        if ready and self._streams >= _LEAST_STREAMS:
            if not self._timer:
                self._loop.remove_reader(self._selector)
            pause = min(self._streams * _PAUSE_PER_STREAM_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._timer = self._loop.call_later(pause, self._poll)
        elif self._timer:
            self._timer = None
            self._loop.add_reader(self._selector, self._poll)
