"""Passes over the rows that serve all the models on some folds at once."""

from typing import NamedTuple

import jax

from jaxml._math.arrays import Array, loop_map, namespace, on_host, vmap
from jaxml._math.row_passes import row_map, row_sum
from jaxml._math.rows import Block, sum_blocks
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml._runtime import devices
from jaxml._runtime.trees import Batch, frozen, host, static, take, transposed
from jaxml.families._family import Family
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.solvers._glm.optimality import LAST_STEP, Scales
from jaxml.solvers._glm.shared_design import FoldStatistics, FoldWeights, SharedDesign

_MOST_STRICTNESS = {4: 10, 8: 1000}
# A fold with fewer rows than this is not worth a thread.
_HEAVY = 5000

# The loss's gradients, and the weighted sums of its squared slopes.
SlopeSums = tuple[Array, Array]


class Models(NamedTuple):
    """Some models, each with its ridge on each fold, its blocks, and its warm start's Hessian."""

    indices: Array
    ridge: Array
    blocks: QuadraticBlocks
    matrices: Array


@frozen
class Checks:
    """How to judge some folds' fits, given what a pass tells of them. It holds none of the rows."""

    scales: Scales
    free: Array
    n: int = static()

    def gradient(self, theta: Array, of_loss: Array, models: Models) -> Array:
        """The gradient of all the smooth terms."""
        if models.blocks:
            of_loss = of_loss + jax.tree.map(lambda a: a[:, None], models.blocks).times(theta)
        return (of_loss + models.ridge * theta) * self.free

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
        limit = LAST_STEP[theta.dtype.itemsize] / self.n**0.5 + 30 * self.scales.rounding(theta)
        return (namespace(step).abs(step) * self.scales.column <= limit).all(axis=(2, 3))


class Passes:
    """Coefficients have shape `(models, folds, outputs, p)`, for any subset of the models.

    Attributes:
        prepared: The family prepared for each fold, if it couples rows. It has no numbers to vary.
        solvable: The folds whose sums are accurate, and whose best intercepts are finite.
    """

    def __init__(
        self, shared: SharedDesign, statistics: FoldStatistics, rows: Rows, weights: FoldWeights
    ) -> None:
        self.shared, self.statistics, self.weights = shared, statistics, weights
        self.models, self.rows, self.prepared = shared.problems.models, rows, None
        if shared.model.family.couples_rows:
            self.rows, self.prepared = _prepared(shared.model, rows, weights)
        levels, curvature, offset = _without_columns(shared.model, rows, weights, self.prepared)
        sizes = statistics.total, statistics.column, curvature[..., None], 1 + offset[..., None]
        self.checks = Checks(
            take(Scales(*sizes), None), statistics.free[None], shared.problems.folds.n
        )
        self.solvable = statistics.resolved & namespace(levels).isfinite(levels).all(axis=1)

    def penalty(self, index: Array) -> ScaledPenalty:
        """One model's penalty on each fold."""
        return ScaledPenalty.of(self.models[index], self.statistics.unit)

    def slope_sums(self, theta: Array, models: Models) -> SlopeSums:
        """One pass. Its results go to where the coefficients are."""
        if self.prepared is None:
            families = Batch(self.models.stacked.family, self.models.size)
            offset = self.shared.problems.data.offset is not None
            sums = _by_block(theta, families, models.indices, self.rows, self.weights, offset)
        else:
            sums = _by_fold(theta, self.prepared, self.rows, self.weights)
        return host(sums) if on_host(theta) else sums


@row_map
def _by_block(
    theta: Array,
    families: Batch[Family],
    which: Array,
    rows: Rows,
    weights: FoldWeights,
    offset: bool,
) -> SlopeSums:
    family = families.stacked

    def of_block(block: Block) -> SlopeSums:
        some = rows.block(block)
        z = some.times(theta)
        z = z + some.offset[None, None] if offset else z
        if jax.tree.leaves(family):
            slope = vmap(lambda fit: families[fit[0]].slope(fit[1], some.y[None]), (which, z))
        else:
            slope = family.slope(z, some.y[None, None])
        return some.slope_sums(slope, weights.block(block)[None, :, None])

    size = (
        2
        * BLOCK_FLOATS
        // (len(theta) * len(weights.members) * family.outputs + rows.design.per_row)
    )
    return sum_blocks(of_block, rows.design.shape[0], max(128, size), devices.row_shards())


@row_map
def _by_fold(theta: Array, prepared: Family, rows: Rows, weights: FoldWeights) -> SlopeSums:
    """For a family that needs all of a fold's rows at once."""

    def of_fold(item: tuple[Array, Array, Family]) -> SlopeSums:
        theta, fold, family = item
        slope = family.slope(rows.times(theta) + rows.offset[None], rows.y[None])
        return rows.slope_sums(slope, weights.of(fold)[None, None])

    shape = len(theta), len(weights.members), *theta.shape[2:]
    folds = namespace(theta).broadcast_to(theta, shape).swapaxes(0, 1), weights.indices, prepared
    return transposed(loop_map(of_fold, folds, heavy=rows.y.size > _HEAVY))


@row_map
def _prepared(model: PenalizedLoss, rows: Rows, weights: FoldWeights) -> tuple[Rows, Family]:
    """The rows, centred once for all passes, and each fold's family."""
    families = loop_map(lambda fold: model.family_on(rows.y, weights.of(fold)), weights.indices)
    return rows._replace(design=rows.design.rows(lambda array: array)), families


@row_sum
def _without_columns(
    model: PenalizedLoss, rows: Rows, weights: FoldWeights, prepared: Family | None
) -> tuple[Array, Array, Array]:
    """Each fold's first intercepts, its mean curvature there, and the size of its offsets."""

    def of_fold(fold: tuple[Array, Family | None]) -> tuple[Array, Array, Array]:
        weight, family = weights.of(fold[0]), fold[1]
        share, level = weight / weight.sum(), rows.start(model, weight)
        curvature = (family or model.family).curvature(level[:, None] + rows.offset, rows.y) @ share
        return level, curvature, namespace(weight).sqrt(rows.offset**2 @ share)

    return loop_map(of_fold, (weights.indices, prepared), heavy=rows.y.size > 10 * _HEAVY)
