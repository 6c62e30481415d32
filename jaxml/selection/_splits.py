"""Ways to split rows into folds."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxml._data.folds import Folds
from jaxml._data.inputs import numbered
from jaxml._input.checks import count, is_traced
from jaxml._input.indexes import require_one_order, row_labels
from jaxml._math.arrays import Array, namespace
from jaxml._runtime.keys import random_bits
from jaxml.selection._strata import read_strata

# Its multiples, less their whole parts, spread evenly over the unit interval.
_GOLDEN = (5**0.5 - 1) / 2


def kfold(
    key: jax.Array | None,
    n: int,
    k: int = 5,
    *,
    stratify: Any = None,
    groups: Any = None,
    repeats: int = 1,
) -> Folds:
    """Splits `n` rows into `k` folds whose sizes differ by at most one row.

    Args:
        key: Shuffles the rows. None keeps their order.
        n: The number of rows.
        k: The number of folds.
        stratify: Class labels, to spread each class evenly over the folds. Plain numbers are
            binned first, if most of their values have fewer than `k` rows.
        groups: Labels of rows that must stay together. Folds are then as even as the groups allow.
        repeats: How many partitions to draw.

    Examples:
        >>> [test.tolist() for _, test in kfold(None, 5, 2).indices()]
        [[0, 1, 2], [3, 4]]
    """
    n, k, repeats = count("n", n, 2), count("k", k, 2), count("repeats", repeats)
    if k > n:
        raise ValueError(f"k is {k}, but there are only {n} rows, so a fold would be empty.")
    if key is None and repeats > 1:
        raise ValueError("key is None, so all repeats would be the same. Pass a key.")
    require_one_order(stratify=stratify, groups=groups)
    members = None if groups is None else numbered("groups", groups, n)
    strata, small = read_strata(stratify, n, k, k, members)
    if members is not None:
        if is_traced(key, strata, members):
            raise ValueError("Grouped folds need concrete values. Make them outside of jit.")
        if (found := int(members.max()) + 1) < k:
            raise ValueError(f"groups holds {found} groups, too few to fill {k} folds.")
        layers = [
            _by_group(draw, members, strata, np.ones(k)) for draw in draws(key, repeats, found, k)
        ]
    else:
        layers = [
            _by_row(draw, strata, k, small & (key is not None))
            for draw in draws(key, repeats, n, k)
        ]
    ids, index = namespace(layers).stack(layers), row_labels(groups) or row_labels(stratify)
    return Folds(ids.astype("int32"), k, groups=members, row_labels=index)


def draws(key: jax.Array | None, repeats: int, n: int, salt: int) -> Any:
    """One sort key per item and repeat: random, or in order.

    The `salt` keeps different kinds of split from lining up when they are given one key.
    """
    if key is None:
        return np.arange(n)[None]
    return random_bits(key, [salt], repeats * int(n)).reshape(repeats, -1)


def _by_row(draw: Any, strata: Any, k: int, turned: Any) -> Any:
    """Deals the rows out like cards, class by class. Unshuffled, each fold's share is a run.

    A stratum too small to go round reaches the same folds each time, unless they are `turned`.
    """
    xp, n = namespace(draw, strata), len(draw)
    order = xp.lexsort((draw, strata))
    dealt = xp.arange(n) % k
    ids = dealt[xp.lexsort((dealt, xp.asarray(strata)[order]))][xp.argsort(order)]
    return (ids + turned * (draw % k).astype("int32").sum()) % k


def _by_group(draw: np.ndarray, members: Array, strata: Array, wanted: np.ndarray) -> np.ndarray:
    """Gives each group, the large ones first, to the part that is shortest of what it holds."""
    shares = np.zeros((members.max() + 1, strata.max() + 1))
    np.add.at(shares, (members, strata), 1 / np.bincount(strata)[strata])
    # Sizes within a factor of 2 count as equal, so that a key changes the split.
    order = np.lexsort((draw, -np.log2(shares.max(axis=1)) // 1))
    sizes, part_of = np.bincount(members), np.empty(len(shares), np.int32)
    held, rows = np.zeros((len(wanted), shares.shape[1])), np.zeros(len(wanted))
    for left, group in zip(range(len(order), 0, -1), order, strict=True):
        fill = (held + shares[group] / 2) @ shares[group] / wanted
        must = (rows > 0) & (left <= np.sum(rows == 0))
        part = part_of[group] = np.lexsort((rows / wanted, fill, must))[0]
        held[part] += shares[group]
        rows[part] += sizes[group]
    return part_of[members]


def leave_one_out(n: int) -> Folds:
    """One fold for each row. Linear models without `l1` solve these in closed form."""
    return kfold(None, n, n)


def time_series_folds(n: int, k: int = 5, *, gap: int = 0) -> Folds:
    """Tests on `k` consecutive blocks at the end, each after training on the rows before it.

    Args:
        n: The number of rows, which must be in time order.
        k: The number of folds. Each tests on `n // (k + 1)` rows.
        gap: How many rows to leave unused between the training rows and the test rows.

    Examples:
        >>> [(len(train), test.tolist()) for train, test in time_series_folds(8, 2, gap=1)]
        [(3, [4, 5]), (5, [6, 7])]
    """
    n, k, gap = count("n", n, 2), count("k", k), count("gap", gap, 0)
    size, rows = n // (k + 1), np.arange(n)[None]
    begins = n - size * np.arange(k, 0, -1)[:, None]
    if size == 0 or begins[0] <= gap:
        raise ValueError(f"{n} rows are too few for {k} folds with a gap of {gap}.")
    tests = (rows >= begins) & (rows < begins + size)
    return Folds(tests.astype(np.int32) - 1, 1, rows < begins - gap)


def split(
    key: jax.Array | None,
    n: int,
    fractions: Sequence[float] = (0.6, 0.2, 0.2),
    *,
    stratify: Any = None,
    groups: Any = None,
) -> tuple[np.ndarray, ...]:
    """Row indices of parts with the given sizes, such as training, validation and test.

    The other arguments are those of `kfold`.

    Examples:
        >>> [part.tolist() for part in split(None, 5, (0.6, 0.2, 0.2))]
        [[0, 1, 2], [3], [4]]
    """
    n, wanted = count("n", n, 2), np.asarray(fractions, float)
    if wanted.ndim != 1 or not (wanted > 0).all() or abs(wanted.sum() - 1) > 1e-6:
        raise ValueError(f"fractions must be positive and sum to 1, but they are {fractions}.")
    if is_traced(key):
        raise ValueError("split needs a concrete key. Call it outside of jit.")
    require_one_order(stratify=stratify, groups=groups)
    width = int(np.ceil(1 / wanted.min() - 1e-6))
    members = None if groups is None else numbered("groups", groups, n)
    strata, small = read_strata(stratify, n, len(wanted), width, members)
    if members is not None:
        ids = _by_group(draws(key, 1, int(members.max()) + 1, 1)[0], members, strata, wanted)
    else:
        # Cutting by each row's quantile within its class gives every part its share of each.
        order, sizes = np.lexsort((draws(key, 1, n, 1)[0], strata)), np.bincount(strata)
        offsets = np.full(len(sizes), 0.5)
        if small:
            # Small strata share their quantiles, and the ties would send low values to one part.
            offsets = (draws(key, 1, 1, 0)[0, 0] / 2**32 + _GOLDEN * np.arange(len(sizes))) % 1
        starts = np.repeat(sizes.cumsum() - sizes - offsets, sizes)
        quantile = (np.arange(n) - starts) / np.repeat(sizes, sizes)
        ids = np.empty(n, int)
        ids[order[np.argsort(quantile, kind="stable")]] = np.searchsorted(
            wanted.cumsum() * n, np.arange(n) + 0.5
        )
    parts = tuple(np.flatnonzero(ids == part) for part in range(len(wanted)))
    if not all(map(len, parts)):
        raise ValueError(f"There are too few rows or groups to fill the fractions {fractions}.")
    return parts
