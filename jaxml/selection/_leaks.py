"""Refuses folds that train and test on rows of one group."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._runtime.trees import host


class Counted(NamedTuple):
    """Which rows have weight in training, and which in scoring."""

    trained: Any
    scored: Any

    @staticmethod
    def of(datas: Sequence[Data]) -> "Counted":
        """The rows that count for any candidate."""
        each = []
        for data in {id(data): data for data in datas}.values():
            weight, labelled = host((data.weight, data.labelled))
            counts = host(weight > 0)
            each.append(Counted(counts, counts if labelled is None else counts & labelled))
        return jax.tree.map(lambda *flags: functools.reduce(operator.or_, flags), *each)


def grouped(name: str, folds: Folds, groups: Any, counted: Counted) -> tuple[Folds, Any]:
    """Checks folds against their own groups, and against `groups` if it is given.

    Returns:
        The folds with groups that keep both kinds together, and False if traced folds split one.
    """
    valid = keep_together(name, folds, folds.groups, counted)
    if groups is None:
        return folds, valid
    valid = valid & keep_together(name, folds, groups, counted)
    if folds.groups is not None and not is_traced(folds.groups, groups):
        rows = slice(None) if is_traced(counted) else counted.trained
        groups = _joined(*host((groups, folds.groups)), rows)
    return dataclasses.replace(folds, groups=groups), valid


def keep_together(name: str, folds: Folds, groups: Any, counted: Counted) -> Any:
    """Raises if a fold trains on one row of a group and scores another. If traced, gives False."""
    if groups is None:
        return True
    folds, groups = host((folds, groups))
    xp, ids = namespace(folds, groups, counted), folds.ids
    slots = groups[None] + folds.n * xp.arange(len(ids))[:, None]
    # In a partition, a row trains every fold but its own. In a mask, it trains the only one.
    trains = counted.trained[None] & (True if folds.train is None else folds.train)
    spared = ids if folds.train is None else xp.full_like(ids, -1)

    def exceeded(sign: int) -> Any:
        values, largest = xp.where(trains, sign * spared, -folds.k), xp.full(ids.size, -folds.k)
        if xp is jnp:
            largest = largest.at[slots].max(values)
        else:
            np.maximum.at(largest, slots.ravel(), values.ravel().astype(largest.dtype))
        return largest[slots] > sign * ids

    split = (exceeded(1) | exceeded(-1)) & (ids >= 0) & counted.scored[None]
    if is_traced(split):
        return ~split.any()
    if split.any():
        layer, row = np.unravel_index(np.argmax(split), split.shape)
        raise ValueError(
            f"{name} split a group, which flatters the scores: fold "
            f"{layer * folds.k + ids[layer, row]} tests on row {row} and trains on another row of "
            "the same group. Make them with jm.kfold(..., groups=groups), or declare no groups."
        )
    return True


def _joined(first: np.ndarray, second: np.ndarray, rows: Any) -> np.ndarray:
    """The groups of `first`, merged wherever these rows share a group of `second`."""
    size = first.max() + 1
    ends, nodes = (first[rows], size + second[rows]), size + second.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(ends[0])), ends), shape=(nodes, nodes))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][first]
