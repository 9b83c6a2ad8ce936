"""The watchdog of an attached server, which has other clients and may not show its progress."""

from outrider_agent.replicas.health.probe import Timing
from outrider_agent.replicas.health.watchdog import Watchdog

# It may read a whole prompt in silence.
_WHOLE_PROMPT = 2**31
# How long a first token may wait behind other clients' requests, or for a load.
_LONGEST_WAIT_SECONDS = 600


class SharedWatchdog(Watchdog):
    """Silence before a first token is only a stall, so that requests try another replica."""

    def __init__(self, timing: Timing, frozen_seconds: float) -> None:
        super().__init__(timing, _WHOLE_PROMPT, frozen_seconds)
        self._was_answering = False

    def check_rhythm(self, now: float) -> None:
        """Its tokens have none: they stop for other clients' prompts."""

    def is_frozen(self, now: float) -> bool:
        if not self.stalled:
            self._was_answering = any(each.generated for each in self._work)
        is_certain = self._was_answering or self.silence(now) > _LONGEST_WAIT_SECONDS
        return super().is_frozen(now) and is_certain
