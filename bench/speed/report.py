"""Tables in Markdown, and whether each target was met."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


class Report:
    def __init__(self) -> None:
        self._verdicts: list[tuple[str, ...]] = []

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        print(f"\n{title}\n")
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(map(shown, row))} |", flush=True)

    def at_most(self, what: str, figure: float, limit: float) -> None:
        self._verdicts.append((what, shown(figure), f"≤ {limit:g}", _verdict(figure <= limit)))

    def at_least(self, what: str, figure: float, limit: float) -> None:
        self._verdicts.append((what, shown(figure), f"≥ {limit:g}", _verdict(figure >= limit)))

    def finish(self) -> None:
        self.table("Targets", ("Work", "Figure", "Target", ""), self._verdicts)


def shown(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_range(values: Sequence[float]) -> str:
    """The median, with the least and the most."""
    return f"{shown(statistics.median(values))} ({shown(min(values))}–{shown(max(values))})"  # noqa: RUF001


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]


def interleaved(contestants: Sequence[T], rounds: int) -> Iterator[T]:
    """Each round begins one further on, so that nobody always follows the same one."""
    for number in range(rounds):
        start = number % len(contestants)
        yield from (*contestants[start:], *contestants[:start])


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
