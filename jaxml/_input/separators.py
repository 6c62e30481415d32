"""Recognises a file that was read with the wrong separator, so that each line is one cell."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_SEPARATORS = ";\t|,"


def _separator(names: Sequence[Any] | None, cells: Sequence[Any]) -> str | None:
    """A separator that is in every cell of a column, and in its name if it has one."""
    texts = [*(name for name in names or () if isinstance(name, str)), *cells]
    if len(texts) < 2 or not all(isinstance(text, str) for text in texts):
        return None
    return next((mark for mark in _SEPARATORS if all(mark in text for text in texts)), None)


def _advice(mark: str | None) -> str:
    how = "the right separator" if mark is None else f"the separator {mark!r}"
    return f" If this is a file whose lines were not split into columns, read it with {how}."


def separator_hint(names: Sequence[Any] | None, cells: Sequence[Any]) -> str:
    """A sentence to end an error about a column of text, or "" if it does not look like lines."""
    mark = _separator(names, cells)
    return "" if mark is None else _advice(mark)


def require_whole_cells(name: str, names: Sequence[Any], index: Any) -> None:
    """Raises for a table that pandas cut at its decimal commas, leaving most of it as the index."""
    if len(names) == 1 and index is not None and len(index):
        first = index[0] if isinstance(index[0], tuple) else (index[0],)
        for mark in ";\t":
            if mark in str(names[0]) and any(mark in str(part) for part in first):
                raise ValueError(f"{name} has the one column {names[0]!r:.99}.{_advice(mark)}")


def require_split(names: Sequence[Any] | None, y: Any, weighted: bool) -> None:
    """Raises if the target of features that have no columns looks like the lines of a file."""
    if not isinstance(y, np.ndarray):
        return
    # With decimal commas, the last cell of a line can be a number under the whole header.
    mark = next((m for m in ";\t" for name in names or () if m in str(name)), None)
    if mark is not None:
        raise ValueError(f"x has no columns, and y is named {names!r:.99}.{_advice(mark)}")
    if y.dtype.kind != "U":
        return
    found = np.unique(y).tolist()
    mark = _separator(names, found)
    # A table of frequencies has a row for each class too, but it has weights.
    distinct = len(found) == y.size > 2 and not weighted
    if distinct or (mark is not None and (names or len(found) > y.size / 2)):
        raise ValueError(
            f"x has no columns, and y has {len(found)} classes in {y.size} rows, such as "
            f"{found[0]!r:.60}.{_advice(mark)}"
        )
