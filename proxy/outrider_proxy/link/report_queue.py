"""Spreads hosts' reports over turns of the event loop, so that streams are served between them.

Reports that came during a slow turn would otherwise all be read in the next, and make it slower.
"""

import asyncio
import time
from collections import deque

_PER_TURN = 4
# Far less than the silence after which a host counts as frozen.
_LONGEST_WAIT_SECONDS = 0.5


class ReportQueue:
    """It holds at most one report of each host, since a host's next is read only after that."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[float, asyncio.Future[None]]]()

    async def wait_for_turn(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._admit)
        turn = loop.create_future()
        self._waiting.append((time.monotonic(), turn))
        await turn

    def _admit(self) -> None:
        waiting, admitted = self._waiting, 0
        overdue = time.monotonic() - _LONGEST_WAIT_SECONDS
        while waiting and (admitted < _PER_TURN or waiting[0][0] < overdue):
            _, turn = waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
                admitted += 1
        if waiting:
            asyncio.get_running_loop().call_soon(self._admit)
