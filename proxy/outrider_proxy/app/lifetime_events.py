"""The proxy's own start and stop, as events."""

import contextlib
from collections.abc import Iterator

from outrider_proxy.store.event_log import KEPT, EventLog


@contextlib.contextmanager
def recorded_run(events: EventLog, name: str) -> Iterator[None]:
    own = (each for each in reversed(events.latest(KEPT)) if each.evidence.get("proxy") == name)
    last = next((each for each in own if each.kind in ("proxy_started", "proxy_stopped")), None)
    message = f"the proxy {name} has started"
    if last and last.kind == "proxy_started":
        message += "; its last run ended without a shutdown"
    events.record("proxy_started", message, proxy=name)
    try:
        yield
    finally:
        events.record("proxy_stopped", f"the proxy {name} is stopping", proxy=name)
