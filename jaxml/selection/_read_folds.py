"""Reads the `folds` argument in any of its forms."""

import dataclasses
import textwrap
from typing import Any

import jax
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series

from jaxml._core.contracts import Model
from jaxml._core.fit import require_single
from jaxml._data.classes import MOST_CLASSES
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs, numbered
from jaxml._input import tables
from jaxml._input.checks import count, is_traced, require
from jaxml._input.subsets import rows_of, targets_of
from jaxml._math.arrays import namespace
from jaxml._runtime.copies import copied
from jaxml._runtime.trees import host
from jaxml.models._groups import Candidate, made
from jaxml.selection._splits import kfold


def read_groups(groups: Any, n: int) -> Any:
    """Each row's group as an integer from 0, or None."""
    return None if groups is None else numbered("groups", groups, n)


def folds_for(folds: Any, model: Model | Candidate, inputs: Inputs) -> Folds:
    """`read_folds` or, given their number or a splitter, folds of the training rows."""
    if is_splitter(folds):
        return _from_splitter(folds, inputs)
    if not is_whole(folds):
        return read_folds(folds, inputs.real_n)
    key, groups = inputs.context.key, inputs.context.groups
    if key is None:
        raise ValueError(
            f"key is missing, and {folds} folds are drawn at random. Pass key=jax.random.key(0) "
            f"or, to keep the rows in order, the folds jm.kfold(None, {inputs.real_n}, {folds})."
        )
    real = slice(None) if inputs.layout is None else inputs.layout.real
    codes, counts = host(made(model).class_codes(inputs)), host(inputs.training_weight) > 0
    # The other rows are a stratum of their own, so that their labels move no training row.
    strata = namespace(codes, counts).where(counts, 0 if codes is None else codes, MOST_CLASSES)
    groups = None if groups is None else groups[real]
    k = count("folds", folds, 2)
    return kfold(key, inputs.real_n, k, stratify=strata[real], groups=groups)


def is_whole(folds: Any) -> bool:
    """Whether `folds` is their number."""
    return isinstance(folds, int | np.integer)


def is_splitter(folds: Any) -> bool:
    """Whether `folds` has `split(x, y, groups)`, as scikit-learn's splitters do."""
    other = isinstance(folds, str | bytes | type) or hasattr(folds, "shape")
    return hasattr(folds, "split") and not other


def depends_on_rows(folds: Any) -> bool:
    """Whether `folds` says how to split any rows, and is not yet a split of given ones."""
    return is_whole(folds) or is_splitter(folds)


def _from_splitter(splitter: Any, inputs: Inputs) -> Folds:
    """Shows it the training rows alone, as a search inside scikit-learn's cross-validation does."""
    training, groups = inputs.context.training, inputs.context.groups
    if is_traced(training, groups):
        raise ValueError(
            "A splitter in folds needs concrete groups and outer folds. Make them outside of jit, "
            "or pass a number of folds."
        )
    real = np.ones(inputs.n, bool) if inputs.layout is None else inputs.layout.real
    trains = real if training is None else real & host(training)
    rows = np.flatnonzero(trains)
    # Most splitters only count the rows, so they can split data that they cannot be shown.
    x: Any = inputs.source if inputs.layout is None else None
    shown = isinstance(x, np.ndarray | jax.Array) or is_into_dataframe(x) or is_into_series(x)
    x = rows_of(host(x), rows) if shown and not is_traced(x) else np.empty((len(rows), 0))
    y = None if is_traced(inputs.raw_y) else targets_of(inputs.raw_y, rows)
    groups = None if groups is None else host(groups)[rows]
    try:
        folds = read_folds(list(splitter.split(x, y, groups)), len(rows))
    except (TypeError, ValueError) as error:
        if not is_traced(inputs.raw_y):
            raise
        raise ValueError(
            f"y is traced, so the splitter in folds was given none, and failed: {error} "
            "Use jm.kfold, or a number of folds."
        ) from error

    def among_all(values: np.ndarray, fill: int) -> np.ndarray:
        spread = np.full((len(values), inputs.real_n), fill, values.dtype)
        spread[:, trains[real]] = values
        return spread

    train = None if folds.train is None else among_all(folds.train, False)
    return Folds(among_all(folds.ids, -1), folds.k, train)


def read_folds(folds: Any, n: int) -> Folds:
    """Reads a `Folds`, an array of fold ids, or an iterable of `(train, test)` indices."""
    require_single("folds", folds)
    if isinstance(folds, Folds):
        if folds.n != n:
            raise ValueError(f"folds splits {folds.n} rows but x has {n}.")
        # A compiled program does not depend on the index, which has been checked.
        return copied(host(dataclasses.replace(folds, row_labels=None)))
    if isinstance(folds, jax.core.Tracer):
        raise ValueError("Traced fold ids do not show how many folds there are. Use jm.kfold.")
    if np.isscalar(folds) or not hasattr(folds, "__iter__"):
        raise ValueError(
            f"folds is {textwrap.shorten(repr(folds), 99)}. Pass their number, an array of fold "
            "ids, jm.kfold(key, n, k), (train, test) index pairs, or a splitter such as KFold(5)."
        )
    items = folds if hasattr(folds, "shape") or hasattr(folds, "__array__") else list(folds)
    first: Any = items[0] if isinstance(items, list) and items else None
    if (isinstance(first, tuple | list) or getattr(first, "ndim", 0) == 2) and len(first) == 2:
        return _from_pairs(items, n)
    ids = np.asarray(tables.read("folds", items))
    if not len(ids):
        raise ValueError("folds is empty. A generator of splits can be used only once.")
    if ids.dtype.kind == "f" or (ids.dtype.kind == "i" and ids.min() < 0):
        require((ids >= 0) & (ids == ids.round()), "folds", ids, "hold fold ids, whole and from 0")
    codes = numbered("folds", ids, n)
    return Folds(codes[None], int(codes.max()) + 1)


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
    if np.bincount(index.astype(np.intp)).max(initial=0) > 1:
        raise ValueError(f"{name} repeat a row. To count a row more than once, use weight=.")
    return index.astype(np.intp)
