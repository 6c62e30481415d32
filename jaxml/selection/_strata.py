"""Reads `stratify`: classes stay as they are, and measurements are binned."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._data.inputs import numbered
from jaxml._input import tables
from jaxml._input.checks import is_traced, require
from jaxml._input.labels import categories_of
from jaxml._math.arrays import Array, namespace
from jaxml._runtime.trees import host, is_float

# Whole groups cannot be balanced over bins much finer than deciles.
_BINS_FOR_GROUPS = 10


def read_strata(stratify: Any, n: int, parts: int, width: int, members: Any) -> tuple[Array, Array]:
    """Bins numbers of which most values have fewer rows than there are parts.

    Args:
        stratify: The user's argument.
        n: The number of rows.
        parts: How many folds or parts there are.
        width: How many rows it takes to give each part one.
        members: Each row's group, or None.

    Returns:
        Each row's stratum, from 0, and whether those are runs of numbers with few rows each.
    """
    if stratify is None:
        return np.zeros(n, np.int32), np.array(False)
    values = host(tables.read("stratify", stratify))
    if is_float(values):
        require(values == values, "stratify", values, "have no missing values")
        size = {"size": values.size} if is_traced(values) else {}
        values = namespace(values).unique(values, return_inverse=True, **size)[1]
    if values.dtype.kind not in "iu" or categories_of("stratify", stratify).levels:
        return numbered("stratify", values, n), np.array(False)
    ids = numbered("stratify", values, n)
    xp = namespace(ids)
    sizes = jnp.bincount(ids, length=n) if xp is jnp else np.bincount(ids)
    binned = 2 * ((sizes > 0) & (sizes < parts)).sum() > (sizes > 0).sum()
    # Some values may have a row for each part, and yet too few to give the smallest its share.
    small = binned | ((width > parts) & ((sizes > 0).sum() * width > n))
    if members is not None:
        concrete = not is_traced(ids, members)
        return _of_groups(ids, members, width) if concrete and small else ids, small
    # The sorted rows are cut into runs of `width`. A value that spans a cut is a bin of its own.
    ends = xp.cumsum(sizes)
    bins = (ends - sizes) // width + (ends - 1) // width
    bins = xp.cumsum(xp.diff(bins, prepend=bins[:1]) > 0)
    return xp.where(binned, bins, xp.arange(len(sizes)))[ids], small


def _of_groups(ids: Array, members: np.ndarray, width: int) -> np.ndarray:
    """Bins whole groups by their rows' mean rank, with at least `width` groups in each bin."""
    means = np.bincount(members, ids) / np.bincount(members)
    bins = np.clip(len(means) // width, 1, _BINS_FOR_GROUPS)
    return (np.argsort(np.argsort(means, kind="stable")) * bins // len(means))[members]
