"""Keeps the freeing of a large fleet's objects short, since every stream stops meanwhile."""

import asyncio
import gc

from outrider_protos.runtime import COLLECT_AFTER_OBJECTS
from outrider_proxy.fleet.hosts import Host

# What snapshots and a placement hold for a while. They free it all, so it needs no collection.
_OBJECTS_PER_HOST = 100
_FREED_PER_TURN = 50


def size_collector_for(hosts: int) -> None:
    threshold = COLLECT_AFTER_OBJECTS + _OBJECTS_PER_HOST * hosts
    if threshold != gc.get_threshold()[0]:
        gc.set_threshold(threshold)
        # Moves the new hosts' connections to the oldest generation, while they are few.
        gc.collect(1)


def free_gradually(hosts: list[Host]) -> None:
    """Keep an old snapshot's hosts from going with it all at once."""
    del hosts[-_FREED_PER_TURN:]
    if hosts:
        asyncio.get_running_loop().call_soon(free_gradually, hosts)
