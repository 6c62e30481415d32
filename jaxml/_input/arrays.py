"""Keeps what `np.asarray` would lose without a word: masks, and the dtypes of tables."""

import itertools
import sys
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxml._input.checks import is_traced

_PLAIN = np.ndarray, float, list, tuple, dict, jax.Array


def wrap(name: str, value: Any) -> Any:
    """A table or a series as Narwhals', and anything else as it is."""
    if value is None or isinstance(value, _PLAIN) or np.isscalar(value):
        return value
    if (arrow := sys.modules.get("pyarrow")) and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    table = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        raise ValueError(
            f"{name} is a lazy query, whose rows may come in another order each time it runs. "
            "Call .collect() once, and take every argument from that table."
        )
    return table


def has_masks(value: Any) -> bool:
    """Whether a value is a masked array, or nested lists that hold one."""
    if not isinstance(value, list | tuple):
        return isinstance(value, np.ma.MaskedArray)
    level = value
    while True:
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return False
        nested = (item for item in level if isinstance(item, list | tuple))
        level = list(itertools.chain.from_iterable(nested))


def unmasked(name: str, value: Any, counts: Any = None) -> Any:
    """The value without its masks. Raises if they hide an entry that counts.

    Args:
        name: The argument that the user passed.
        value: Anything.
        counts: Zero for the rows or the entries that may hold anything.
    """
    if not has_masks(value):
        return value
    hidden = np.asarray(_each(np.ma.getmaskarray, value))
    if counts is not None and not is_traced(counts):
        kept = np.asarray(counts) != 0
        if kept.shape == hidden.shape[: kept.ndim]:
            hidden = hidden & np.expand_dims(kept, tuple(range(kept.ndim, hidden.ndim)))
    if hidden.any():
        place = f"row {np.argwhere(hidden)[0, 0]}" if hidden.ndim else "it"
        raise ValueError(
            f"{name} must have no masked values, but {place} is masked. Drop or fill what is "
            "missing."
        )
    return _each(lambda a: a.data if isinstance(a, np.ma.MaskedArray) else a, value)


def _each(function: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_each(function, item) for item in value]
    return function(value)
