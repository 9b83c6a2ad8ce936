"""Tells each host which models' files to stage. They go out with its next orders."""

import asyncio
import time
from collections.abc import Callable, Mapping

import structlog

from outrider_proxy.control.off_loop import work_out
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.link.session import Session
from outrider_proxy.scheduling.staging import Standby, choose_standbys, files_to_stage

_TICK_SECONDS = 0.5

log = structlog.get_logger()


async def keep_standbys(snapshot: Callable[[], Fleet], sessions: Mapping[str, Session]) -> None:
    """Choose standbys for ever. It is a loop of its own, so that it never holds up a move."""
    standbys: dict[str, Standby] = {}
    while True:
        began = time.monotonic()
        try:
            standbys = await _assign(snapshot(), standbys, sessions)
        except Exception:
            log.exception("choosing where to stage files failed")
        await asyncio.sleep(max(_TICK_SECONDS, 20 * (time.monotonic() - began)))


async def _assign(
    fleet: Fleet, earlier: dict[str, Standby], sessions: Mapping[str, Session]
) -> dict[str, Standby]:
    standbys = await work_out(choose_standbys, fleet, earlier, time.time())
    files = files_to_stage(fleet, standbys)
    for host, session in sessions.items():
        session.stage = tuple(files.get(host, ()))
    return standbys
