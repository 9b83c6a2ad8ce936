"""Tells a frozen engine from a busy one. It is given the time, and reads no clock.

Streams pause while the engine reads a batch of anyone's prompt, so silence is judged for the whole
engine, against all the work that it has in hand. A silence has three stages:

- silent: the tokens have lost their rhythm. Streams that are cheap to move do. It is no alarm.
- stalled: no work in hand explains it. All requests move, and the operator is told.
- frozen: the engine is ended.
"""

from dataclasses import dataclass
from operator import attrgetter

from outrider_agent.replicas.health.probe import Timing

# Tokens have lost their rhythm after this long, plus so many of the longest recent gap.
_SILENT_SECONDS, _SILENT_GAPS = 0.4, 3
# Shorter gaps say nothing about what a busy host may do next.
_LEAST_GAP_SECONDS = 0.035
_GAP_HALF_LIFE_SECONDS = 30
_LEAST_SECONDS = 1.5
# So that an engine at a quarter of its speed is slow, and not frozen.
_SLACK = 8
# At this depth, attention has about doubled the cost of a token.
_DOUBLING_DEPTH = 8192
_IMAGE_SECONDS = 120
_CONVICTION = 3
# An engine that takes new memory for this long without a token has run away.
_LONGEST_EXCUSE_SECONDS = 600
# A compiler that reuses its memory shows no sign of life for some seconds.
_COMPILER_GAP_SECONDS = 5

_generated = attrgetter("generated")


@dataclass(eq=False)
class Work:
    """One request in the engine."""

    # An upper bound, until the engine says.
    prompt_tokens: int
    # The engine says nothing until it is all done.
    whole: bool = False
    images: int = 0
    generated: int = 0
    # Its tokens wait for the link, so the silence is ours.
    blocked: bool = False


class Watchdog:
    def __init__(self, timing: Timing, batch: int, frozen_seconds: float) -> None:
        self.timing = timing
        self.silent = False
        self.stalled = False
        self._batch = batch
        self._frozen_seconds = frozen_seconds
        self._work: set[Work] = set()
        # Those of them that may have no token yet.
        self._reading: set[Work] = set()
        # Cancelled, which the engine notices only between batches.
        self._cancelled: list[Work] = []
        self._progress_at = 0.0
        self._excused_at = 0.0
        self._patience = 0.0
        self._longest_allowed = 0.0
        # The silence that was allowed when the suspicion began.
        self._first_allowed = 0.0
        # The longest recent gap while prompts were read, and while all requests generated.
        self._recent_gap = 0.0
        self._token_gap = 0.0
        self._token_gap_at = 0.0

    @property
    def is_suspect(self) -> bool:
        """Whether it must show progress before it is given another request."""
        return self.silent or self.stalled

    @property
    def token_gap(self) -> float:
        """The longest gap between tokens that is usual now. Speculation makes them in bursts."""
        timing = self.timing
        # A step that verifies guesses reads them as it does a prompt.
        guesses = timing.draft_tokens / (timing.prompt_tokens_per_second or 1)
        step = len(self._work) * (1 / (timing.tokens_per_second or 1) + guesses)
        return max(_LEAST_GAP_SECONDS, step, self._token_gap)

    @property
    def has_work(self) -> bool:
        return bool(self._work)

    @property
    def generating(self) -> int:
        """How many requests share the engine's steps; 0 while it reads a prompt."""
        if self._reading:
            if not all(map(_generated, self._reading)):
                return 0
            self._reading.clear()
        return 0 if self._cancelled else len(self._work)

    def begin(self, work: Work, now: float) -> None:
        if not self._work and not self.is_suspect:
            if self.silence(now) > self._allowed():
                self._cancelled.clear()
            self.forgive(now)
        self._work.add(work)
        self._reading.add(work)

    def end(self, work: Work, *, finished: bool) -> None:
        self._work.discard(work)
        self._reading.discard(work)
        if not finished and not work.generated:
            self._cancelled = sorted(
                [*self._cancelled, work], key=lambda each: -each.prompt_tokens
            )[:8]

    def progress(self, now: float) -> None:
        if self._cancelled or not self.generating:
            gap = 0 if self.stalled else self.silence(now)
            self._recent_gap = max(gap, 0.9 * self._recent_gap)
        elif now - self._progress_at > self._token_gap:
            self._token_gap, self._token_gap_at = now - self._progress_at, now
        # The events of one step come together; a cancelled prompt may have one more batch to go.
        if self._cancelled and self.silence(now) > 0.002:
            self._cancelled.pop()
        self.forgive(now)

    def forgive(self, now: float) -> None:
        self._progress_at, self._longest_allowed, self.stalled = now, 0, False
        self._patience, self.silent = 0, False

    def excuse(self, now: float) -> None:
        """Restarts the count of silence, for an engine that visibly prepares its work."""
        if self.since_progress(now) < _LONGEST_EXCUSE_SECONDS:
            self._excused_at, self.silent, self.stalled = now, False, False
            self._patience = min(self.since_progress(now), _COMPILER_GAP_SECONDS)

    def since_progress(self, now: float) -> float:
        return now - self._progress_at

    def silence(self, now: float) -> float:
        return now - max(self._progress_at, self._excused_at)

    def check_rhythm(self, now: float) -> None:
        """Sets `silent`. It raises the usual gap, so an engine that stutters loses streams once."""
        self._token_gap *= 0.5 ** ((now - self._token_gap_at) / _GAP_HALF_LIFE_SECONDS)
        self._token_gap_at, silence = now, self.silence(now)
        limit = _SILENT_SECONDS + _SILENT_GAPS * self.token_gap + self._patience
        if silence > limit and self.generating and not self.is_suspect:
            self._first_allowed = max(self._longest_allowed, self._allowed())
            self.silent, self._token_gap = True, silence

    def is_frozen(self, now: float) -> bool:
        """Whether the silence is too long. Also sets `stalled`, the suspicion that comes first."""
        if any(each.blocked for each in self._work):
            self.forgive(now)
        if not self._work and not self.is_suspect:
            return False
        # New requests must not put off the verdict once there is a suspicion.
        if not self.stalled:
            self._longest_allowed = max(self._longest_allowed, self._allowed())
        if not self.is_suspect:
            self._first_allowed = self._longest_allowed
        silence = self.silence(now)
        self.stalled = silence > self._longest_allowed + self._patience
        # The probe of a silent engine is allowed its time, but that is not multiplied.
        limit = self._longest_allowed + (_CONVICTION - 1) * self._first_allowed
        return self.stalled and silence > max(self._frozen_seconds, limit)

    def _allowed(self) -> float:
        work = [*self._work, *self._cancelled]
        reading = [each for each in work if not each.generated]
        streamed = min(self._batch, sum(each.prompt_tokens for each in reading if not each.whole))
        to_read = streamed + sum(each.prompt_tokens for each in reading if each.whole)
        to_read += len(work) * self.timing.draft_tokens
        seconds = to_read / (self.timing.prompt_tokens_per_second or 1)
        if self.timing.tokens_per_second:
            seconds += len(work) / self.timing.tokens_per_second
        depths = (each.prompt_tokens + each.generated for each in work if not each.whole)
        seconds *= 1 + max(depths, default=0) / _DOUBLING_DEPTH
        allowed = _LEAST_SECONDS + _SLACK * seconds
        if reading:
            allowed = max(allowed, 4 * self._recent_gap)
        return allowed + _IMAGE_SECONDS * sum(each.images for each in reading)
