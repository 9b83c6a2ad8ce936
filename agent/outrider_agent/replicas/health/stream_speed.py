"""Notices, from clients' requests alone, that an engine may have slowed down.

Speed depends on how many requests share a step and on how deep they are in their contexts, so like
is compared with like. A suspicion convicts nobody: it only asks for a probe.
"""

from collections import defaultdict
from dataclasses import dataclass

from outrider_agent.replicas.health.probe import Timing

_SAMPLE_SECONDS = 2.0
_SLOW = 0.5
_SLOW_SAMPLES = 2
# The share of its speed that an engine may keep while it verifies guesses in vain.
_ALL_GUESSES_WRONG = 0.4
_DEPTH_STEP = 1024


@dataclass
class _Cell:
    tokens: int = 0
    seconds: float = 0
    usual: float | None = None


class StreamSpeed:
    def __init__(self, alone: float, *, speculates: bool = False) -> None:
        """`alone` is the speed of one short request with the engine to itself."""
        self._alone = alone * _ALL_GUESSES_WRONG if speculates else alone
        self._speculates = speculates
        self._cells: defaultdict[tuple[int, int], _Cell] = defaultdict(_Cell)
        self._slow_samples = 0

    @classmethod
    def after(cls, probe: Timing) -> "StreamSpeed":
        return cls(probe.speed, speculates=probe.draft_tokens > 0)

    @property
    def is_suspect(self) -> bool:
        return self._slow_samples >= _SLOW_SAMPLES

    def add(self, tokens: int, seconds: float, *, sharing: int, depth: int) -> None:
        """Counts one request's latest tokens, made while no prompt was being read."""
        level = (depth // _DEPTH_STEP).bit_length()
        cell = self._cells[sharing, level]
        cell.tokens += tokens
        cell.seconds += seconds
        if cell.seconds < _SAMPLE_SECONDS * sharing:
            return
        speed = cell.tokens / cell.seconds
        cell.tokens, cell.seconds = 0, 0
        if speed < _SLOW * self._least_expected(sharing, level):
            self._slow_samples += 1
            return
        self._slow_samples = 0
        # With a draft, one answer's speed says nothing of the next one's.
        if not self._speculates:
            # Quick to rise and slow to fall, or a gradual decline would become the norm.
            usual = cell.usual or speed
            cell.usual = usual + (speed - usual) * (0.3 if speed > usual else 0.01)

    def _least_expected(self, sharing: int, level: int) -> float:
        """The speed to expect: no less than of harder work, nor than if batching gave nothing."""
        harder = [
            cell.usual
            for (others, deeper), cell in self._cells.items()
            if cell.usual and others >= sharing and deeper >= level
        ]
        return max([self._alone / sharing / (1 + level), *harder])
