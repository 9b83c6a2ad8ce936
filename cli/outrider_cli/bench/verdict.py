"""Which draft to keep, by paired comparisons that claim nothing within their noise."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

ROUNDS = 6
# Student's t for a 99% interval from that many pairs. One run makes up to a dozen comparisons.
_T = 4.032
# A smaller difference is not worth a change, however steady it is.
_LEAST_RATIO = 1.03
# No change is advised while the noise could hide a fall below this share of a task's speed.
_LEAST_KEPT = 0.85

# Tokens per second in each round, by task.
Speeds = Mapping[str, Sequence[float]]


class Comparison(NamedTuple):
    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> Literal["faster", "slower", "within noise"]:
        if self.low > 1 and self.ratio >= _LEAST_RATIO:
            return "faster"
        return "slower" if self.high < 1 and self.ratio <= 1 / _LEAST_RATIO else "within noise"


def compare(speeds: Sequence[float], others: Sequence[float]) -> Comparison:
    logs = [math.log(ours / theirs) for ours, theirs in zip(speeds, others, strict=True)]
    assert len(logs) == ROUNDS
    mean, margin = fmean(logs), _T * stdev(logs) / math.sqrt(ROUNDS)
    return Comparison(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def choose(current: str, by_draft: Mapping[str, Speeds]) -> tuple[str, str]:
    """The draft to keep, and why. Another wins by being faster at a task and slower at none."""
    best = current
    for draft, speeds in by_draft.items():
        faster, slower = _differences(speeds, by_draft[best])
        now = by_draft[current]
        may_lose = _differences(speeds, now)[1] or _in_doubt(speeds, now)
        if faster and not slower and not may_lose:
            best = draft
    reasons = []
    for draft in (each for each in by_draft if each != best):
        faster, slower = _differences(by_draft[best], by_draft[draft])
        if faster and slower:
            reasons.append(f"{best} is faster at {faster}, but {draft} at {slower}.")
        elif slower and (doubt := _in_doubt(by_draft[draft], by_draft[best])):
            reasons.append(
                f"{draft} is faster than {best} at {slower}, but the noise could hide a loss at "
                f"{doubt}. Run this again while the host is idle."
            )
        elif faster or slower:
            winner, loser = (best, draft) if faster else (draft, best)
            reasons.append(f"{winner} is faster than {loser} at {faster or slower}.")
        else:
            reasons.append(f"Any difference between {best} and {draft} is within the noise.")
    return best, " ".join(reasons) or "Nothing else could be measured."


def _differences(speeds: Speeds, others: Speeds) -> tuple[str, str]:
    """In words, the tasks at which the first is faster, and those at which it is slower."""
    verdicts = {task: compare(speeds[task], others[task]).verdict for task in speeds}
    faster, slower = (
        " and ".join(task for task in verdicts if verdicts[task] == each)
        for each in ("faster", "slower")
    )
    return faster, slower


def _in_doubt(speeds: Speeds, others: Speeds) -> str:
    """In words, the tasks at which the first may be much slower."""
    return " and ".join(t for t in speeds if compare(speeds[t], others[t]).low < _LEAST_KEPT)
