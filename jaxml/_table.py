"""Tables of results, as text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_ROWS = 60


def cell(value: Any) -> str:
    """One short line for any value."""
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if getattr(value, "ndim", 0):
        text = np.array2string(np.asarray(value), precision=4, threshold=6, edgeitems=2)
    else:
        text = str(getattr(value, "__name__", value))
    printable = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(printable.split())


class Table(NamedTuple):
    """A title, a header and rows of values. Long tables lose their middle rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""

    def cells(self) -> list[list[str]]:
        rows, half = self.rows, _MOST_ROWS // 2
        if len(rows) > _MOST_ROWS:
            rows = [*rows[:half], ["..."] * len(self.header), *rows[-half:]]
        return [[cell(value) for value in row] for row in [self.header, *rows]]

    def __str__(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in cells]
        return "\n".join(filter(None, [self.title, *lines, self.note]))
