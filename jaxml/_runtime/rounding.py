"""Tells which data float32 cannot serve: those whose level dwarfs their spread, as timestamps'."""

from typing import Any

import numpy as np

from jaxml._input.checks import is_traced
from jaxml._runtime.trees import host, is_plain

# Ratios of level to spread. At the first, float32 keeps under four digits of the differences
# between rows, so a call widens if it can. At the second it keeps two, so one that cannot refuses.
WIDENS, REFUSES = 2.0**12, 2.0**17
# Numbers whose sums and ratios neither overflow nor underflow in float32.
_RANGE = 1e-25, 1e25
# Where the sampled rows lie. Steps of the golden ratio follow no period that a table has.
_PLACES = np.arange(256) * (5**0.5 - 1) / 2 % 1


def is_wide(array: Any) -> bool:
    """Whether an array holds concrete numbers, of a dtype with more digits than float32."""
    if not hasattr(array, "dtype") or not is_plain(array) or is_traced(array):
        return False
    return array.dtype == np.float64 or (array.dtype.kind in "iu" and array.dtype.itemsize > 2)


def is_out_of_range(array: Any) -> bool:
    """Whether the largest of some numbers is too large or too small for float32."""
    if not is_wide(array) or array.dtype.kind != "f":
        return False
    largest = max(np.max(array := host(array), initial=0), -np.min(array, initial=0))
    return bool(0 < largest < _RANGE[0] or largest > _RANGE[1])


def level_to_spread(
    values: Any, weight: Any = None, less: Any = None, floor: float = 0, share: float = 0.75
) -> float:
    """The largest ratio of size to range, over any run of a column's distinct values.

    So neither outliers nor ties hide a tight cluster. It reads a sample of the rows.

    Args:
        values: Rows first. The ratio is 0 unless they are `is_wide`.
        weight: Rows of weight 0 are left out.
        less: An offset to subtract first, if it has an entry for each value.
        floor: The least range. If it is 0, values that are all the same have ratio 0.
        share: How many of the distinct values a run holds.
    """
    if not is_wide(values) or not values.size or not values.ndim:
        return 0.0
    counted = weight is not None and not is_traced(weight)
    kept = np.flatnonzero(weight) if counted and not (weight := host(weight)).min() else None
    n = len(values if kept is None else kept)
    rows = (_PLACES * n).astype(int) if n > len(_PLACES) else np.arange(n)
    rows = rows if kept is None else kept[rows]

    def columns(array: Any) -> np.ndarray:
        return np.asarray(host(array)[rows], float).reshape(len(rows), -1).T

    sample, least_size = columns(values), 0
    if hasattr(less, "size") and not is_traced(less) and less.size == values.size:
        offset = columns(less)
        sample, least_size = sample - offset, np.median(abs(offset), axis=1, keepdims=True)
    low, high = _spans(sample, share)
    size, spread = np.maximum(abs(low), least_size), np.maximum(high - low, floor)
    real = spread > 1e-14 * size  # A narrower range is float64's own rounding.
    return float(np.max(size[real] / spread[real], initial=0))


def _spans(sample: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends of each run of a share of the distinct values along the last axis, or NaN."""
    ordered = np.sort(np.where(np.isfinite(sample), sample, np.nan))
    ordered[:, 1:][np.diff(ordered) == 0] = np.nan
    ordered.sort()
    steps = (share * (ordered == ordered).sum(axis=1, keepdims=True)).astype(int)
    starts = np.arange(ordered.shape[1] - int(share * ordered.shape[1]))[None]
    return ordered[:, : starts.size], np.take_along_axis(ordered, starts + steps, axis=1)
