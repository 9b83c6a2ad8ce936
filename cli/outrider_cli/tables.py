"""Terminal output for people."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from outrider_cli.text import printable

_STYLES = {
    **dict.fromkeys(("healthy", "ready"), "green"),
    **dict.fromkeys(("degraded", "draining", "unusable", "stalled", "suspect"), "yellow"),
    **dict.fromkeys(("drained", "reconnecting"), "yellow"),
    **dict.fromkeys(("frozen", "lost", "failed"), "red"),
}


def console() -> Console:
    # A pipe has no width, and a script should not find a name broken over two lines.
    return Console(width=None if sys.stdout.isatty() else 10_000, highlight=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table whose cells are text, never markup. None is shown as a dash."""
    shown = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        shown.add_column(heading, overflow="fold")
    for row in rows:
        cells = ("-" if cell is None else printable(str(cell)) for cell in row)
        shown.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in cells))
    return shown


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def number(value: float | None, unit: str = "") -> str | None:
    if value is None:
        return None
    return f"{value:,.0f}{unit}" if value >= 100 or isinstance(value, int) else f"{value:.1f}{unit}"
