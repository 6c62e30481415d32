"""Matches the columns of two tables by name."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.dependencies import is_pandas_like_dataframe

from jaxml._input.arrays import wrap


def header(name: str, value: Any) -> tuple[Any, ...] | None:
    """The names of a table's columns, which pandas allows to repeat. None for anything else."""
    if is_pandas_like_dataframe(value):
        return tuple(value.columns)
    table = wrap(name, value)
    return tuple(table.columns) if isinstance(table, nw.DataFrame) else None


def is_unnamed(names: Sequence[Any]) -> bool:
    """Whether the names are those that pandas or Polars gives to the columns of an array."""
    return all(str(name) in (str(j), f"column_{j}") for j, name in enumerate(names))


def permutation(names: Sequence[Any] | None, wanted: Sequence[Any] | None) -> list[int] | None:
    """The positions that put `names` in the order of `wanted`, if only their order differs."""
    if names is None or wanted is None or len(names) != len(wanted):
        return None
    places = {str(name): j for j, name in enumerate(names)}
    order = [places.get(str(name), -1) for name in wanted]
    in_place = list(range(len(names)))
    return order if order != in_place and sorted(order) == in_place else None


def column_order(
    name: str, names: Sequence[Any] | None, other: str, wanted: Sequence[Any] | None
) -> list[int] | None:
    """Like `permutation`, but raises if the names agree in part, and not where they stand."""
    order = permutation(names, wanted)
    if order or names is None or wanted is None or len(names) != len(wanted):
        return order
    shared = set(wanted)
    moved = [a for a, b in zip(names, wanted, strict=True) if a in shared and str(a) != str(b)]
    if moved and not is_unnamed(names) and not is_unnamed(wanted):
        raise ValueError(
            f"{name} and {other} have different columns, and {moved[0]!r} in different places. "
            f"Give them the same names to match by name, or pass {name}.to_numpy() to match by "
            "position."
        )
    return None


def class_order(names: Sequence[Any] | None, classes: Sequence[Any] | None) -> list[int] | None:
    """The positions that put columns which are named for the classes in the classes' order."""
    return None if names is None or is_unnamed(names) else permutation(names, classes)
