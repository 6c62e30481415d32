"""Passes over the rows that serve all the models on some folds at once."""

from typing import NamedTuple

import jax

from jaxml._math.arrays import Array, loop_map, map_small, namespace, vmap
from jaxml._math.rows import Block, sum_blocks
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml._runtime import devices
from jaxml._runtime.trees import transposed
from jaxml.families._family import Family
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.solvers._glm.optimality import LAST_STEP, Scales
from jaxml.solvers._glm.shared_design import FoldStatistics, SharedDesign

_MOST_STRICTNESS = {4: 10, 8: 1000}


class Models(NamedTuple):
    """Some models, each with its ridge on each fold, its blocks, and its warm start's Hessian."""

    indices: Array
    ridge: Array
    blocks: QuadraticBlocks
    matrices: Array


class Passes:
    """Coefficients have shape `(models, folds, outputs, p)`, for any subset of the models.

    Attributes:
        weights: Each fold's training weights, shape `(folds, n)`.
        families: The family prepared for each fold, if it couples rows. It has no numbers to vary.
        solvable: The folds whose sums are accurate, and whose best intercepts are finite.
    """

    def __init__(
        self, shared: SharedDesign, statistics: FoldStatistics, rows: Rows, weights: Array
    ) -> None:
        self.shared, self.statistics, self.weights = shared, statistics, weights
        self.models, self.rows, self.free = shared.problems.models, rows, statistics.free[None]
        self.families = None
        if shared.model.family.couples_rows:
            self.families = loop_map(lambda weight: shared.model.family_on(rows.y, weight), weights)
            self.rows = rows._replace(design=rows.design.rows(lambda array: array))
        levels, curvature, offset = map_small(self._without_columns, (weights, self.families))
        sizes = statistics.total, statistics.column, curvature[..., None], 1 + offset[..., None]
        self.scales = Scales(*(size[None] for size in sizes))
        self.solvable = statistics.resolved & namespace(levels).isfinite(levels).all(axis=1)

    def penalty(self, index: Array) -> ScaledPenalty:
        """One model's penalty on each fold."""
        return ScaledPenalty.of(self.models[index], self.statistics.unit)

    def gradients(self, theta: Array, models: Models) -> tuple[Array, Array]:
        """One pass: the smooth terms' gradients, and the weighted sums of squared slopes."""
        family = self.shared.model.family

        def of_block(block: Block) -> tuple[Array, Array]:
            rows = self.rows.block(block)

            def of_model(item: tuple[Array, Array]) -> Array:
                return self.models[item[0]].family.slope(item[1], rows.y[None])

            z = rows.times(theta)
            if self.shared.problems.data.offset is not None:
                z = z + rows.offset[None, None]
            if jax.tree.leaves(family):
                slope = vmap(of_model, (models.indices, z))
            else:
                slope = family.slope(z, rows.y[None, None])
            return rows.slope_sums(slope, block.weigh(self.weights)[None, :, None])

        n, p = self.rows.design.shape[0], self.rows.design.per_row
        size = 2 * BLOCK_FLOATS // (len(theta) * len(self.weights) * family.outputs + p)
        if self.families is None:
            gradient, squares = sum_blocks(of_block, n, max(128, size), devices.row_shards())
        else:
            gradient, squares = self._by_fold(theta)
        if models.blocks:
            gradient = gradient + jax.tree.map(lambda a: a[:, None], models.blocks).times(theta)
        return (gradient + models.ridge * theta) * self.free, squares

    def kkt_tolerance(self, theta: Array, squares: Array, steps: Array) -> Array:
        """`Scales.kkt_tolerance`, but stricter for slow fits, whose last step gains little."""
        xp, scales = namespace(theta), self.scales
        slowness = xp.maximum(steps - 3, 0).astype(theta.dtype)[..., None, None]
        strictness = xp.minimum(2 ** (slowness / 2), _MOST_STRICTNESS[theta.dtype.itemsize])
        # Slow fits have low curvature, so reduce their rounding tolerance.
        scales = scales._replace(curvature=scales.curvature / xp.clip(slowness, 1, 24))
        return scales.kkt_tolerance(theta, squares, strictness)

    def is_last(self, theta: Array, step: Array) -> Array:
        """Which steps are too short to need another."""
        # No row of a column exceeds its root mean square by more than the root of their number.
        limit = LAST_STEP[theta.dtype.itemsize] / self.shared.problems.folds.n**0.5
        limit = limit + 30 * self.scales.rounding(theta)
        return (namespace(step).abs(step) * self.scales.column <= limit).all(axis=(2, 3))

    def _by_fold(self, theta: Array) -> tuple[Array, Array]:
        """The loss's part of a pass, for a family that needs all of a fold's rows at once."""
        xp, rows, folds = namespace(self.weights), self.rows, len(self.weights)

        def of_fold(fold: tuple[Array, Array, Family]) -> tuple[Array, Array]:
            theta, weight, family = fold
            slope = family.slope(rows.times(theta) + rows.offset[None], rows.y[None])
            return rows.slope_sums(slope, weight[None, None])

        theta = xp.broadcast_to(theta, (len(theta), folds, *theta.shape[2:])).swapaxes(0, 1)
        sums = loop_map(of_fold, (theta, self.weights, self.families), heavy=rows.y.size > 5000)
        return transposed(sums)

    def _without_columns(self, fold: tuple[Array, Family | None]) -> tuple[Array, Array, Array]:
        """A fold's first intercepts, its mean curvature there, and the size of its offsets."""
        (weight, family), rows, model = fold, self.rows, self.shared.model
        share, level = weight / weight.sum(), rows.start(model, weight)
        curvature = (family or model.family).curvature(level[:, None] + rows.offset, rows.y) @ share
        return level, curvature, namespace(weight).sqrt(rows.offset**2 @ share)
