"""One centred design for all the folds, and what their Gram matrices show.

A fold's sums are those of the other folds, never the total less its own. The centre is a median.
So no held-out value, however large, enters a fold's sums or costs them their digits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._data import factors
from jaxml._data.designs import Dense, Standardized, prepend_intercept
from jaxml._data.folds import Blocks
from jaxml._data.rows import Data
from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    compiling,
    cond,
    loop_map,
    namespace,
    on_host,
    places_in,
    sized_for_device,
)
from jaxml._math.row_passes import row_map, row_sum_and_map
from jaxml._math.rows import Block, with_weight
from jaxml._math.subsets import CholeskyCache
from jaxml._objective.elimination import Elimination, Levels
from jaxml._objective.hessians import Hessians, on_free
from jaxml._objective.linear import to_user
from jaxml._objective.rows import Rows
from jaxml._runtime.trees import take
from jaxml.families._family import Family
from jaxml.solvers._glm import ties
from jaxml.solvers._glm.fold_sums import Sums, sums_held_out, sums_outside, sums_weighted
from jaxml.solvers._glm.problem import FitResults, Problems

_SAMPLE = 31
_FLOATS_AT_ONCE = 2**24
# The least eigenvalue of a Gram matrix with a unit diagonal, by bytes per number. A solve with it
# loses as many digits as this has zeros.
GRAM_FLOOR = {4: 1e-3, 8: 1e-7}
# A variance below this share of the mean square about the shared centre has lost too many digits.
_LEAST_SPREAD = 1e-3


class FoldStatistics(NamedTuple):
    """Some folds' training rows. Every array leads with the folds.

    Attributes:
        free: Which of the intercept and the coefficients are fitted, shape `(folds, 1, p)`.
        column: Each column's root mean square about the shared centre, shaped like `free`.
        spread: Each column's standard deviation, or 1 if it is constant, shape `(folds, columns)`.
        unit: The penalised size of a unit coefficient, shaped like `spread`.
        resolved: Whether the sums show each column's spread accurately.
    """

    sums: Sums
    total: Array
    free: Array
    column: Array
    spread: Array
    unit: Array
    resolved: Array

    def typical(self) -> "FoldStatistics":
        """The mean of the folds, in which every column varies that does so in any."""
        xp, varies = namespace(self), self.free[:, 0, 1:]
        count = varies.sum(axis=0, keepdims=True, dtype=self.unit.dtype)
        unit = xp.where(count > 0, (self.unit * varies).sum(axis=0, keepdims=True) / count, 1)
        means = jax.tree.map(
            lambda a: a.mean(axis=0, keepdims=True), (self.sums, self.total, self.column)
        )
        free = xp.any(self.free, axis=0, keepdims=True)
        return self._replace(sums=means[0], total=means[1], column=means[2], free=free, unit=unit)


class FoldWeights(NamedTuple):
    """The training weights of some `members` of one `layer` of folds, formed as they are needed.

    Attributes:
        weight: The rows' own or, if `ids` is None, each fold's.
    """

    weight: Array
    ids: Array | None
    layer: Array
    members: Array

    @property
    def indices(self) -> np.ndarray:
        """Each fold's position, to loop over."""
        return np.arange(len(self.members), dtype=np.int32)

    def of(self, fold: Array | int) -> Array:
        """One fold's."""
        if self.ids is None:
            return self.weight[fold]
        return self.weight * (self.ids[self.layer] != self.members[fold])

    def block(self, block: Block) -> Array:
        """All the folds' on some rows, shape `(folds, rows)`."""
        if self.ids is None:
            return block.weigh(self.weight)
        ids = block.take(self.ids, -1)[self.layer]
        return block.weigh(self.weight)[None] * (ids[None] != self.members[:, None])

    @row_map
    def rows_of(self, rows: Rows, fold: Array | int) -> Rows:
        """The rows with one fold's weights."""
        return rows._replace(weight=self.of(fold)).masked()


class SharedDesign:
    """All the rows, in the working coordinates that the folds share.

    Attributes:
        level: For least squares, what was taken from each target.
        targets: A probe of which columns vary and then, for least squares, those targets.
    """

    def __init__(self, problems: Problems, blocks: Blocks | None) -> None:
        self.problems, self.blocks, self.model = problems, blocks, problems.models[0]
        design, family, penalty = problems.design, self.model.family, self.model.penalty
        small, (rows, self.targets) = _centred(problems.data, family, self.model.intercept)
        self.center, self.level, present = small
        self.rows = rows._replace(design=Standardized(design, self.center, None))
        self.levels: Array = np.zeros(design.shape[1], bool)
        self.references: Array = self.levels
        if present is not None:
            self.levels = factors.levels(design.factors, design.shape[1])
            self.references = factors.references(design.factors, present)
        # Only numbers are centred, so a factor's block of a Gram matrix stays diagonal.
        self.eliminated = (
            Levels.of(design.factors, penalty, shift=1) if penalty.smooth else Levels()
        )

    def statistics(self, layer: Array, members: Array) -> FoldStatistics:
        """The training rows of some distinct folds of one layer."""
        folds, rows, blocks = self.problems.folds, self.rows, self.blocks

        def outside() -> Sums:
            return sums_outside(rows, self.targets, folds.ids, layer, members)

        if folds.counts is not None:
            return self._described(sums_weighted(rows, self.targets, folds.counts[members]))
        if blocks is None or len(members) == 1:
            return self._described(take(outside(), None))
        held_out = layer * folds.k + members
        parts = sums_held_out(rows, self.targets, blocks, held_out)
        nothing = functools.partial(Sums.zeros, rows, self.targets)
        rest = cond(blocks.sizes[held_out].sum() < folds.n, outside, nothing)
        others = 1 - np.eye(len(members), dtype=rows.weight.dtype)

        def add(rest: Array, parts: Array) -> Array:
            total = (others @ parts.reshape(len(parts), -1)).reshape(parts.shape)
            total += rest[None]
            return total

        return self._described(jax.tree.map(add, rest, parts))

    def distinct(self, layer: Array, members: Array) -> tuple[Rows, FoldWeights]:
        """The rows that some folds train on, and each fold's weights. The host merges repeats."""
        data = self.problems.data
        weights = FoldWeights(data.weight, self.problems.folds.ids, layer, members)
        if (counts := self.problems.folds.counts) is not None:
            weights = FoldWeights(data.weight[None] * counts[members], None, layer, members)
        if not (on_host(data) and data.x.keys()):
            return self.rows if len(members) > 1 else weights.rows_of(self.rows, 0), weights
        table: Array = np.stack([weights.of(fold) for fold in range(len(members))])
        table = np.vstack([table.max(axis=0), table])
        (data, kept), counted = with_weight((data, table.T), table[0])
        data, table = self.problems.without_repeats(data, kept.T * (counted > 0)[None])
        rows = Rows.of(Standardized(data.x, self.center, None), data.weighted(table[0]))
        return rows.masked(), FoldWeights(table[1:], None, layer, members)

    def by_chunks(self, solve: Callable[[Array, Array], Any], floats_per_fold: int) -> Any:
        """Calls `solve(layer, members)` on few enough folds at once to bound memory.

        Its results lead with `(models, members)`, and come back with all the folds.
        """
        xp, layers, k = namespace(self.rows), len(self.problems.folds.ids), self.problems.folds.k
        floats = max(floats_per_fold, self.rows.design.shape[1] ** 2)
        most = max(_FLOATS_AT_ONCE, sized_for_device(_FLOATS_AT_ONCE // 64)) // floats
        chunks = -(-k // int(np.clip(most, 1, 256)))
        size = -(-k // chunks)
        # The last chunk may overlap the one before.
        begins = np.minimum(size * np.arange(chunks), k - size)
        chunk = np.arange(k) // size
        places = chunk * size + np.arange(k) - begins[chunk]

        def of_chunk(item: tuple[Array, Array]) -> Any:
            return solve(item[0], item[1] + xp.arange(size, dtype="int32"))

        def arrange(leaf: Array) -> Array:
            models, rest = leaf.shape[1], leaf.shape[3:]
            by_layer = leaf.swapaxes(0, 1).reshape(models, layers, chunks * size, *rest)
            by_layer = by_layer[:, :, places] if chunks * size > k else by_layer
            return by_layer.reshape(models, layers * k, *rest)

        items = np.arange(layers).repeat(chunks), np.tile(begins, layers)
        indices = tuple(a.astype("int32") for a in items)
        return jax.tree.map(arrange, loop_map(of_chunk, indices))

    def is_regular(self, gram: Array, free: Array, ridge: Array, floor: float) -> Array:
        """Which folds' Gram matrices, each with a ridge, are far from singular."""
        eps = float(np.finfo(gram.dtype).eps)
        # A column far from 0 was rounded more coarsely, relative to its spread, before we saw it.
        rounding = prepend_intercept(0, gram[:, :1, 0] * (10 * eps * self.center[None]) ** 2)
        folds = gram, ridge - floor * gram.diagonal(0, 1, 2) - rounding, free

        def holds(fold: tuple[Array, Array, Array]) -> Array:
            return linalg.is_positive_definite(
                Elimination.of(on_free(*fold), self.eliminated).complement
            )

        if gram.shape[-1] > linalg.SMALL or compiling():
            return loop_map(holds, folds)
        return linalg.is_positive_definite(on_free(*folds))

    def unique(self, statistics: FoldStatistics, ridge: Array) -> Array:
        """The folds that allow no ties, given the weakest ridge on each, shape `(folds, 1, p)`."""
        factors, penalty = self.problems.design.factors, self.model.penalty
        folds = statistics.sums.gram, statistics.free[:, 0], ridge[:, 0]
        return loop_map(lambda fold: ties.is_unique(factors, penalty, *fold), folds)

    def geometry(self, statistics: FoldStatistics, tied: Array, curvature: Array) -> ties.Geometry:
        """What `ties.least_norm` needs to move the fits of the `tied` folds.

        A search past kinks is seldom needed, so only the single route compiles one.
        """
        free = statistics.free & tied[:, None, None]
        norm = statistics.total * statistics.spread[:, None] ** 2
        return ties.Geometry(
            Hessians(statistics.sums.gram), free, norm, curvature, CholeskyCache(), not compiling()
        )

    def results(self, theta: Array, statistics: FoldStatistics, steps: Array) -> FitResults:
        """Converged fits, from working coefficients of shape `(models, folds, outputs, p)`."""
        xp, shape = namespace(theta), theta.shape[:2]
        is_intercept = prepend_intercept(1, xp.zeros_like(theta[:1, :1, :, 1:]))
        theta = theta + is_intercept * self.level[None, None, :, None]
        params = to_user(theta, self.center, None, self.model.family.shape)
        rank = xp.broadcast_to(statistics.free.sum(axis=(1, 2), dtype="int32")[None], shape)
        return FitResults(params, xp.zeros(shape, "int32"), steps.astype("int32"), rank)

    def _described(self, sums: Sums) -> FoldStatistics:
        xp, total, intercept = namespace(self.rows), sums.gram[:, :1, 0], self.model.intercept
        squares = xp.diagonal(sums.gram, axis1=1, axis2=2)[:, 1:] / total
        variance = squares - intercept * (sums.gram[:, 0, 1:] / total) ** 2
        # A level's spread is not in its penalty, so it need not be known.
        variance = xp.where(self.levels[None], squares, variance)
        varies = (squares != 0) | (sums.cross[:, 0, 1:] != 0)
        # Only the single route tells a column whose values differ by rounding from a constant.
        rounding = 4 * float(np.finfo(float).eps) * self.center[None]
        least = xp.maximum(rounding**2, np.finfo(total.dtype).tiny ** 0.8)
        resolved = (variance > _LEAST_SPREAD * squares) & (squares > least)
        targets = sums.squares[:, 1:] / total
        spread = targets - intercept * (sums.cross[:, 1:, 0] / total) ** 2
        # A fold that lacks a reference has another of its own, and a block fits even a constant.
        needed = self.references | self.problems.models.stacked.tied(len(self.center))
        resolved = xp.where(varies, resolved, ~needed[None]).all(axis=1)
        resolved &= (spread >= _LEAST_SPREAD * targets).all(axis=1)
        varies &= ~self.references[None]
        spread = xp.sqrt(xp.where(varies, variance, 1))
        unit = xp.where(~self.levels[None] & self.model.standardize, spread, 1)
        free, column = prepend_intercept(intercept, varies), prepend_intercept(1, xp.sqrt(squares))
        total, free, column = total[:, None], free[:, None], column[:, None]
        return FoldStatistics(sums, total, free, column, spread, unit, resolved)


@row_sum_and_map
def _centred(
    data: Data, family: Family, intercept: bool
) -> tuple[tuple[Array, Array, Array | None], tuple[Rows, Array]]:
    """The centre, the `level` and which levels have rows, and then the rows and the `targets`."""
    xp, counts, dtype = namespace(data), (data.weight > 0).cumsum(dtype="int32"), data.weight.dtype
    sample = places_in(counts, np.linspace(0.01, 0.99, _SAMPLE, dtype="f4") * counts[-1])
    center = data.x.medians(sample).astype(dtype) * intercept
    present = data.x.shares(data.weight) > 0 if data.x.factors else None
    rows = Rows.of(data.x, data).masked()
    level: Array = np.zeros(family.outputs, dtype)
    # Unlike a column's square, its product with these can neither underflow nor cancel.
    targets = xp.sqrt(xp.arange(2, 2 + len(counts), dtype=dtype))[None]
    if family.least_squares:
        level = Dense((rows.y - rows.offset).T).medians(sample) * intercept
        targets = xp.vstack([targets, rows.y - rows.offset - level[:, None]])
    return (center, level, present), (rows, targets)
