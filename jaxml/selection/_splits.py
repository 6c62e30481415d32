"""Ways to split rows into folds."""

import heapq
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._checks import count, is_traced, require
from jaxml._runtime import tables
from jaxml._runtime.folds import Folds
from jaxml._runtime.inputs import numbered
from jaxml._runtime.trees import host, namespace
from jaxml._training import checked_key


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
        stratify: Class labels, to spread each class evenly over the folds.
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
    strata = None if stratify is None else numbered("stratify", stratify, n)
    members = None if groups is None else numbered("groups", groups, n)
    if members is not None:
        if is_traced(key, strata, members):
            raise ValueError("Grouped folds need concrete values. Make them outside of jit.")
        if (found := members.max() + 1) < k:
            raise ValueError(f"groups holds {found} groups, too few to fill {k} folds.")
        layers = [_by_group(draw, members, strata, k) for draw in draws(key, repeats, found)]
    else:
        layers = [_by_row(draw, strata, k) for draw in draws(key, repeats, n)]
    return Folds(namespace(layers).stack(layers).astype("int32"), k, groups=members)


def draws(key: jax.Array | None, repeats: int, n: int) -> Any:
    """One sort key per item and repeat: random, or in order."""
    if key is None:
        return np.arange(n)[None]
    return host(jax.random.bits(checked_key(key), (repeats, int(n)), jnp.uint32))


def _by_row(draw: Any, strata: Any, k: int) -> Any:
    """Deals the rows out like cards, class by class. Unshuffled, each fold's share is a run."""
    xp, n = namespace(draw, strata), len(draw)
    strata = xp.zeros(n, "int32") if strata is None else strata
    order = xp.lexsort((draw, strata))
    dealt = xp.arange(n) % k
    return dealt[xp.lexsort((dealt, strata[order]))][xp.argsort(order)]


def _by_group(draw: np.ndarray, members: np.ndarray, strata: Any, k: int) -> np.ndarray:
    """Gives each group, the large ones first, to the fold that has least of what it holds."""
    sizes = np.bincount(members)
    # Blurring the sizes lets a key change the folds even when no two groups are the same size.
    shuffled = not np.array_equal(draw, np.arange(len(draw)))
    order = np.argsort(-sizes * (1 + shuffled * 2 * (draw / 2**32)), kind="stable")
    fold_of = np.empty(len(sizes), np.int32)
    if strata is None:
        heap = [(0, fold) for fold in range(k)]
        for group in order:
            load, fold_of[group] = heap[0]
            heapq.heapreplace(heap, (load + sizes[group], heap[0][1]))
        return fold_of[members]
    shares = np.zeros((len(sizes), strata.max() + 1))
    np.add.at(shares, (members, strata), 1 / np.bincount(strata)[strata])
    held, rows = np.zeros((k, shares.shape[1])), np.zeros(k)
    for group in order[np.argsort(-np.log2(shares.max(axis=1)[order]) // 1, kind="stable")]:
        fold = fold_of[group] = np.lexsort((rows, held @ shares[group]))[0]
        held[fold] += shares[group]
        rows[fold] += sizes[group]
    return fold_of[members]


def as_folds(folds: Any, n: int) -> Folds:
    """Reads a `Folds`, an array of fold ids, or an iterable of `(train, test)` indices."""
    if isinstance(folds, Folds):
        if folds.n != n:
            raise ValueError(f"folds splits {folds.n} rows but x has {n}.")
        return host(folds)
    if isinstance(folds, jax.core.Tracer):
        raise ValueError("Traced fold ids do not show how many folds there are. Use jm.kfold.")
    if np.isscalar(folds) or not hasattr(folds, "__iter__"):
        raise ValueError(
            f"folds is {folds!r:.60}. Pass jm.kfold(key, n, k), an array of fold ids, or "
            "(train, test) index pairs such as splitter.split(x, y)."
        )
    items = folds if hasattr(folds, "shape") else list(folds)
    first = items[0] if isinstance(items, list) and items else None
    if isinstance(first, tuple | list) and len(first) == 2:
        return _from_pairs(items, n)
    ids = np.asarray(tables.read("folds", items))
    if not len(ids):
        raise ValueError("folds is empty. A generator of splits can be used only once.")
    if ids.dtype.kind in "if":
        require((ids >= 0) & (ids % 1 == 0), "folds", ids, "hold fold ids, whole and from 0")
    ids = numbered("folds", ids, n)
    return Folds(ids[None], int(ids.max()) + 1)


def _from_pairs(pairs: list[Any], n: int) -> Folds:
    """Stores runs of pairs that partition the rows as ids, and anything else as masks."""
    splits = [[_indices(part, n, fold) for part in pair] for fold, pair in enumerate(pairs)]
    trains = np.zeros(n, bool)
    for fold, (train, test) in enumerate(splits):
        trains[:] = False
        trains[train] = True
        if trains[test].any():
            raise ValueError(
                f"folds trains and tests on row {test[trains[test]][0]} in fold {fold}."
            )
    tested = np.cumsum([len(test) for _, test in splits])
    k = int(np.searchsorted(tested, n)) + 1
    if len(splits) % k == 0 and all(len(train) + len(test) == n for train, test in splits):
        ids = np.full((len(splits) // k, n), -1, np.int32)
        for fold, (_, test) in enumerate(splits):
            ids[fold // k, test] = fold % k
        if tested[-1] == ids.size and (ids >= 0).all():
            return Folds(ids, k)
    ids, masks = np.full((len(splits), n), -1, np.int32), np.zeros((len(splits), n), bool)
    for fold, (train, test) in enumerate(splits):
        masks[fold, train], ids[fold, test] = True, 0
    return Folds(ids, 1, masks)


def _indices(part: Any, n: int, fold: int) -> np.ndarray:
    index = np.asarray(part)
    if index.dtype == bool and index.shape == (n,):
        return np.flatnonzero(index)
    name = f"folds (the indices of fold {fold})"
    if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be vectors of integers.")
    require((index >= 0) & (index < n), name, index, f"lie in 0..{n - 1}")
    if len(np.unique(index)) < len(index):
        raise ValueError(f"{name} repeat a row. To count a row more than once, use weight=.")
    return index.astype(np.intp)
