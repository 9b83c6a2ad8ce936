"""The record of what happened and why."""

import secrets
import time
from collections.abc import Callable

import structlog

from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.store.state import Event
from outrider_proxy.store.tables import Table

KEPT = 1000

log = structlog.get_logger()


class EventLog:
    def __init__(self, table: Table[Event], clock: Callable[[], float] = time.time) -> None:
        self.listeners: list[Callable[[Event], None]] = []
        # The clock that every verdict goes by. A simulator gives its own.
        self.clock = clock
        self._table = table
        # Keys sort by time, and end in this, so that two proxies never make the same one.
        self._writer = secrets.token_hex(4)
        self._tick = int(max(table.rows, default="0").partition("-")[0])

    def record(
        self,
        kind: str,
        message: str,
        *,
        host: str | None = None,
        model: str | None = None,
        trouble: bool = False,
        **evidence: object,
    ) -> None:
        self._tick = max(self._tick + 1, int(self.clock() * 1e6))
        event = Event(self.clock(), kind, message, host, model, evidence, trouble)
        self._table.note(f"{self._tick:018}-{self._writer}", event)
        while len(self._table.rows) > KEPT:
            self._table.note(min(self._table.rows), None)
        (log.warning if trouble else log.info)(message, kind=kind)
        for listener in self.listeners:
            listener(event)

    def about(
        self,
        replica: Replica,
        kind: str,
        message: str,
        *,
        trouble: bool = False,
        **evidence: object,
    ) -> None:
        host, model = replica.host, replica.spec.model
        self.record(
            kind, message, host=host, model=model, trouble=trouble, replica=replica.id, **evidence
        )

    def latest(self, count: int) -> list[Event]:
        """Return the last `count` events, oldest first."""
        rows = self._table.rows
        return [rows[key] for key in sorted(rows)[-count:]]
