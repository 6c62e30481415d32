"""Rows are matched by position, so pandas indexes that say otherwise are an error."""

import dataclasses
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series


@dataclasses.dataclass(frozen=True, eq=False)
class RowLabels:
    """A pandas index apart from its values. It is hashable, so a pytree can carry it."""

    index: Any

    def __hash__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowLabels) and self.index.equals(other.index)


def index_of(value: Any) -> Any:
    """The index of a pandas table or series, or None for anything else."""
    if value is None or isinstance(value, np.ndarray):  # Asking narwhals is slow.
        return None
    indexed = is_pandas_like_dataframe(value) or is_pandas_like_series(value)
    return value.index if indexed or isinstance(value, RowLabels) else None


def row_labels(value: Any) -> RowLabels | None:
    """What `require_one_order` needs of a value, to be kept once that has become an array."""
    return None if (index := index_of(value)) is None else RowLabels(index)


def just_counts(index: Any) -> bool:
    """Whether an index is 0, 1, 2, ..., as it is when nobody chose it."""
    return np.array_equal(index, np.arange(len(index)))


def indexes_in(**arguments: Any) -> dict[str, RowLabels]:
    """Each distinct index in the arguments, or in their tuples and dicts, by where it is first."""
    found: dict[str, RowLabels] = {}

    def visit(name: str, value: Any) -> None:
        if isinstance(value, dict | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not np.isscalar(item):
                    visit(f"{name}[{key!r}]", item)
        elif isinstance(labels := getattr(value, "row_labels", None), RowLabels):
            visit(name, labels)
        elif (labels := row_labels(value)) is not None and labels not in found.values():
            found[name] = labels

    for name, value in arguments.items():
        visit(name, value)
    return found


def require_one_order(**arguments: Any) -> None:
    """Raises if two indexes hold the same labels in different orders.

    An argument may be a tuple or a dict of tables and series.
    """
    earlier: dict[str, Any] = {}
    for second, labels in indexes_in(**arguments).items():
        for first, index in earlier.items():
            if _reordered(index, labels.index):
                remedy = (
                    f"Pass {second}.loc[{first}.index] to match them by label"
                    if index.is_unique
                    else "Its labels repeat, so take both from one table to match them"
                )
                raise ValueError(
                    f"{first} and {second} have the same index in different orders, but rows are "
                    f"matched by position. {remedy}. If the order is right, pass "
                    f"{second}.to_numpy(), or a categorical's .array, which keeps its levels."
                )
        earlier[second] = labels.index


def _reordered(ours: Any, theirs: Any) -> bool:
    """Whether the labels that two indexes share come in different orders.

    A lag keeps their order. An index that only counts says nothing of another's subset of rows.
    """
    if len(ours) != len(theirs) or ours.nlevels != theirs.nlevels or not len(ours):
        return False
    if ours.nlevels > 1 and None not in ours.names and set(ours.names) == set(theirs.names):
        theirs = theirs.reorder_levels(ours.names) if ours.names != theirs.names else theirs
    first, second = np.split(ours.append(theirs).factorize(use_na_sentinel=False)[0], 2)
    if np.array_equal(np.bincount(first), np.bincount(second)):
        return bool((first != second).any())
    if just_counts(ours) or just_counts(theirs) or not (ours.is_unique and theirs.is_unique):
        return False
    return bool((np.diff(second[second < len(first)]) < 0).any())
