"""One centred design for all the folds, and each fold's Gram matrix from one pass over it.

A fold's sums are those of the other folds, never the total less its own. The centre is a median.
So no held-out value, however large, enters a fold's sums or costs them their digits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._data import factors
from jaxml._data.designs import Dense, Standardized, prepend_intercept
from jaxml._data.folds import Blocks
from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    compiling,
    cond,
    fori_loop,
    is_launch_bound,
    loop_map,
    namespace,
    places_in,
    sized_for_device,
    vmap,
)
from jaxml._math.rows import Block, sum_blocks, take_rows, with_weight
from jaxml._math.subsets import CholeskyCache
from jaxml._objective.elimination import Elimination, Levels
from jaxml._objective.hessians import BLOCK_FLOATS, Hessians, on_free
from jaxml._objective.linear import to_user
from jaxml._objective.rows import Rows
from jaxml._programs import lanes
from jaxml._runtime import devices
from jaxml.solvers._glm import ties
from jaxml.solvers._glm.problem import FitResults, Problems

_SAMPLE = 31
_FLOATS_AT_ONCE = 2**24
# The least eigenvalue of a Gram matrix with a unit diagonal, by bytes per number. A solve with it
# loses as many digits as this has zeros.
GRAM_FLOOR = {4: 1e-3, 8: 1e-7}
# A variance below this share of the mean square about the shared centre has lost too many digits.
_LEAST_SPREAD = 1e-3


class Sums(NamedTuple):
    """Weighted sums over some rows.

    Attributes:
        gram: Of the design's products.
        cross: Of the design's products with the shared `targets`, shape `(targets, p)`.
        squares: Of those targets' squares.
    """

    gram: Array
    cross: Array
    squares: Array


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


class SharedDesign:
    """All the rows, in the working coordinates that the folds share.

    Attributes:
        level: For least squares, what was taken from each target.
        targets: A probe of which columns vary and then, for least squares, those targets.
    """

    def __init__(self, problems: Problems, blocks: Blocks) -> None:
        self.problems, self.blocks, self.model = problems, blocks, problems.models[0]
        data, intercept = problems.data, self.model.intercept
        xp, counts = namespace(data), (data.weight > 0).cumsum()
        sample = places_in(counts, np.linspace(0.01, 0.99, _SAMPLE, dtype="f4") * counts[-1])

        design, dtype = problems.design, data.weight.dtype
        self.center = design.medians(sample).astype(dtype) * intercept
        self.levels: Array = np.zeros(design.shape[1], bool)
        self.references: Array = self.levels
        if design.factors:
            self.levels = factors.levels(design.factors, design.shape[1])
            self.references = factors.references(design.factors, design.shares(data.weight) > 0)
        self.rows = rows = Rows.of(Standardized(design, self.center, None), data).masked()
        # Only numbers are centred, so a factor's block of a Gram matrix stays diagonal.
        smooth, penalty = self.model.penalty.smooth, self.model.penalty
        self.eliminated = Levels.of(design.factors, penalty, shift=1) if smooth else Levels()
        # Unlike a column's square, its product with these can neither underflow nor cancel.
        self.targets = xp.sqrt(xp.arange(2, 2 + len(counts), dtype=data.weight.dtype))[None]
        self.level = xp.zeros(self.model.family.outputs, data.weight.dtype)
        if self.model.family.least_squares:
            self.level = Dense((rows.y - rows.offset).T).medians(sample) * intercept
            self.targets = xp.vstack([self.targets, rows.y - rows.offset - self.level[:, None]])

    def statistics(self, layer: Array, members: Array) -> FoldStatistics:
        """The training rows of some distinct folds of one layer."""
        folds, weight = self.problems.folds, self.rows.weight
        ids, (n, p) = folds.ids[layer], self.rows.design.shape
        if is_launch_bound(len(members) * n * p, p):
            sums = vmap(lambda member: self._sums_where(weight * (ids != member)), members)
            return self._described(sums)
        outside = weight * ((ids < members[0]) | (ids > members[-1]))
        sums = cond(outside.any(), lambda: self._sums_where(outside), self._nothing)
        sums = jax.tree.map(lambda leaf: leaf[None], sums)
        if len(members) > 1:
            heavy = n * self.rows.design.per_row > 2 * BLOCK_FLOATS
            parts = loop_map(self._held_out, layer * folds.k + members, heavy=heavy)
            others = 1 - np.eye(len(members), dtype=weight.dtype)

            def add(rest: Array, parts: Array) -> Array:
                total = (others @ parts.reshape(len(parts), -1)).reshape(parts.shape)
                total += rest
                return total

            sums = jax.tree.map(add, sums, parts)
        return self._described(sums)

    def distinct(self, layer: Array, members: Array) -> tuple[Rows, Array]:
        """The rows that some folds train on, without repeats, and each fold's weights on them."""
        xp, data = namespace(self.rows), self.problems.data
        weights = data.weight[None] * (self.problems.folds.ids[layer][None] != members[:, None])
        if len(members) > 1 and not data.x.keys():
            return self.rows, weights
        weights = xp.vstack([weights.max(axis=0), weights])
        if data.x.keys():  # Dropping rows of anything else would copy more than it saves.
            (data, kept), counted = with_weight((data, weights.T), weights[0])
            data, weights = self.problems.without_repeats(data, kept.T * (counted > 0)[None])
        design = Standardized(data.x, self.center, None)
        return Rows.of(design, data.weighted(weights[0])).masked(), weights[1:]

    def by_chunks(
        self, solve: Callable[[Array, Array], Any], floats_per_fold: int, per_fold: bool = False
    ) -> Any:
        """Calls `solve(layer, members)` on few enough folds at once to bound memory.

        Its results lead with `(models, members)`, and come back with all the folds. If `per_fold`,
        each call has one fold, and the calls are vectorised.
        """
        xp, layers, k = namespace(self.rows), len(self.problems.folds.ids), self.problems.folds.k
        floats = max(floats_per_fold, self.rows.design.shape[1] ** 2)
        most = sized_for_device(_FLOATS_AT_ONCE, compiling(), 16) // floats
        chunks = -(-k // int(np.clip(most, 1, 1 if per_fold else 256)))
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
        if per_fold:
            return jax.tree.map(arrange, lanes.side_by_side(of_chunk, indices, layers * k))
        return jax.tree.map(arrange, loop_map(of_chunk, indices))

    def is_regular(self, gram: Array, free: Array, ridge: Array, floor: float) -> Array:
        """Whether one fold's Gram matrix, with a ridge, is far from singular."""
        eps = float(np.finfo(gram.dtype).eps)
        # A column far from 0 was rounded more coarsely, relative to its spread, before we saw it.
        rounding = prepend_intercept(0, gram[0, 0] * (10 * eps * self.center) ** 2)
        noise = floor * gram.diagonal() + rounding
        margin = Elimination.of(on_free(gram, ridge - noise, free), self.eliminated)
        return linalg.is_positive_definite(margin.complement)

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

    def _sums(self, take: Callable[[Array], Array], weight: Array, targets: Array) -> Sums:
        design, weighted = self.rows.design.rows(take), targets * weight[None]
        squares = namespace(weighted).vecdot(weighted, targets)
        return Sums(design.gram(weight), design.transpose_times(weighted.T).T, squares)

    def _nothing(self) -> Sums:
        xp, p, count = namespace(self.rows), self.rows.design.shape[1], len(self.targets)
        return Sums(*(xp.zeros(s, self.targets.dtype) for s in ((p, p), (count, p), (count,))))

    def _sums_where(self, weight: Array) -> Sums:
        def of_block(block: Block) -> Sums:
            return self._sums(block.take, block.weigh(weight), block.take(self.targets, -1))

        n, p = self.rows.design.shape
        size = max(2 * p, BLOCK_FLOATS // self.rows.design.per_row)
        return sum_blocks(of_block, n, size, devices.row_shards())

    def _held_out(self, fold: Array) -> Sums:
        xp, blocks = namespace(self.rows), self.blocks

        def add(block: Array, sums: Sums) -> Sums:
            index = blocks.rows[block]
            weight = self.rows.weight[index] * (index >= 0)
            # Padding repeats a row of the same fold, since any other might overflow.
            index = xp.where(index >= 0, index, index[0])
            targets = self.targets.take(index, axis=1)
            part = self._sums(lambda a: take_rows(a, index), weight, targets)
            return Sums(*(a + b for a, b in zip(sums, part, strict=True)))

        first = blocks.first[fold]
        stop = first - (-blocks.sizes[fold] // blocks.rows.shape[1])
        return fori_loop(first, stop, add, self._nothing())
