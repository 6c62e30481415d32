"""Any convex family, for every fold and model at once, sharing each pass over the rows.

Each fold starts from its model's `guide`, whose Hessian preconditions its steps. The guide has seen
the held-out rows, so a fit is accepted only if its optimum is unique, and no start could change it.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._data.designs import with_first
from jaxml._data.folds import Blocks
from jaxml._math import linalg
from jaxml._math.arrays import Array, Block, cond, loop_map, namespace, sum_blocks, vmap, while_any
from jaxml._runtime import devices
from jaxml.solvers._glm import guide, quadratic, quasi_newton
from jaxml.solvers._glm.hessians import (
    BLOCK_FLOATS,
    LARGEST_COUPLED,
    Curvature,
    Hessians,
    anchored,
    without_shift,
)
from jaxml.solvers._glm.optimality import STRICTNESS, Scales, check_optimality
from jaxml.solvers._glm.pool import GRAM_FLOOR, Pool, Training
from jaxml.solvers._glm.problem import Found, Problems
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.quasi_newton import Examined, Progress
from jaxml.solvers._glm.shrinkage import Shrinkage

_MAX_PASSES = 200
_MAX_PASSES_BY_OUTPUT = 2000
_MAX_PROXIMAL_PASSES = 40
# The most that one coefficient's last step may move a linear predictor, even a rare level's.
_LAST_STEP = {4: 0.05, 8: 1e-3}
_MOST_STRICTNESS = 10
# The least eigenvalue of a Hessian that shows an optimum to be finite, by bytes per number.
_HESSIAN_FLOOR = {4: 1e-5, 8: 1e-10}


class _Models(NamedTuple):
    """What the steps need of each model. The matrices are Hessians or their inverses."""

    index: Array
    ridge: Array
    matrices: Array


def solve(problems: Problems, blocks: Blocks) -> tuple[Found, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    pool, models = Pool(problems, blocks), problems.models
    (n, p), outputs = pool.rows.design.shape, models.stacked.family.outputs
    xp, folds = namespace(problems), problems.folds

    def of_chunk(layer: Array, members: Array) -> tuple[Found, Array]:
        training = pool.training(layer, members)
        weights = pool.rows.weight[None] * (folds.ids[layer][None] != members[:, None])
        batch = _Batch(pool, training, weights)
        theta, steps, solved = batch.solve(guide.solve(pool, _typical(training, xp)))
        return pool.found(theta, training, steps), solved if pool.model.confined else batch.finite(
            theta, solved
        )

    return pool.by_chunks(of_chunk, max(n, 8 * models.size * outputs * p))


def _typical(training: Training, xp: Any) -> Training:
    """One fold in which every column varies that does so in any."""
    free, count = training.free.any(axis=0, keepdims=True), training.free[:, 0, 1:].sum(axis=0)
    unit = (training.unit * training.free[:, 0, 1:]).sum(axis=0) / count.astype(training.unit.dtype)
    total, column = (a.mean(axis=0, keepdims=True) for a in (training.total, training.column))
    return Training(None, total, free, column, xp.where(count > 0, unit, 1)[None], None)  # type: ignore[arg-type]


class _Batch:
    """All the models on some folds. Coefficients have shape `(models, folds, outputs, p)`."""

    def __init__(self, pool: Pool, training: Training, weights: Array) -> None:
        self.pool, self.training, self.weights = pool, training, weights
        self.models, self.rows, self.xp = pool.problems.models, pool.rows, namespace(weights)
        self.family, self.free = pool.model.family, training.free[None]
        self.levels, curvature, offset = loop_map(self._without_columns, weights)
        sizes = training.total, training.column, curvature[..., None], 1 + offset[..., None]
        self.scales = Scales(*(size[None] for size in sizes))

    def solve(self, guides: guide.Guide) -> Progress:
        """Takes every fit that may be accepted from its guide to its optimum."""
        xp, indices = self.xp, self.xp.asarray(self.models.indices)
        ridge = vmap(lambda index: self._shrinkage(index).ridge, self.models.indices)
        fixed = _Models(indices, ridge, guides.matrices)
        wanted = self.training.resolved & xp.isfinite(self.levels).all(axis=1)
        wanted = xp.broadcast_to(wanted[None], ridge.shape[:2])
        start = guides.theta * self.free
        if not self.pool.model.penalty.smooth:
            return self._proximal_steps(start, wanted & self._unique(ridge)[None], fixed)
        rough = guides.matrices.shape[1] > 1
        heavy = guides.matrices.shape[-1] > 200
        fixed = fixed._replace(matrices=loop_map(self._inverse, fixed, heavy=heavy))
        # A column that a fold lacks is 0 in its rows, so the folds share their first `z`.
        first = self._examine(guides.theta, fixed, xp.zeros(wanted.shape, "int32"))
        limit = _MAX_PASSES_BY_OUTPUT if rough else _MAX_PASSES
        steps = self._examine, self._precondition, self._is_last
        return quasi_newton.descend(*steps, start, first, wanted, fixed, limit, rough)

    def finite(self, theta: Array, solved: Array) -> Array:
        """Which solved fits have a finite and unique optimum in their unpenalised coefficients.

        Under separation the gradient vanishes too, but a step with the fit's own Hessian is long.
        """
        xp, (outputs, p) = self.xp, theta.shape[2:]
        floor = _HESSIAN_FLOOR[theta.dtype.itemsize]

        def of_model(item: tuple[Array, Array, Array]) -> Array:
            model, unconfined = self.models[item[0]], self.models[item[0]].unconfined(p - 1)

            def test(theta: Array, weight: Array, free: Array) -> Array:
                rows, family = self.rows._replace(weight=weight), model.family
                free = xp.broadcast_to(free & with_first(True, unconfined)[None], (outputs, p))[
                    None
                ]
                z = rows.times(theta[None]) + rows.offset[None]
                gradient = rows.transpose_times(weight[None, None] * family.slope(z, rows.y[None]))
                hessian = anchored(
                    Curvature.at(family, rows, z).hessian(rows), family, free[0, :, 0] | True
                )
                # Taking the floor from the diagonal fails the solve if the Hessian is below it.
                step = hessian.solve(-floor * hessian.diagonal(free.shape), gradient, free)
                return ((abs(rows.times(step)) < _LAST_STEP[4]) | (weight == 0)[None, None]).all()

            def of_fit(fit: tuple[Array, ...]) -> Array:
                return cond(fit[0], lambda: test(*fit[1:]), lambda: fit[0])

            fits = item[2], item[1], self.weights, self.training.free
            if outputs > 1 and outputs * p > LARGEST_COUPLED:
                return item[2] & ~unconfined.any()
            return cond(unconfined.any(), lambda: loop_map(of_fit, fits), lambda: item[2])

        return loop_map(of_model, (self.models.indices, theta, solved))

    def _without_columns(self, weight: Array) -> tuple[Array, Array, Array]:
        """A fold's first intercepts, its mean curvature there, and the size of its offsets."""
        rows, share = self.rows, weight / weight.sum()
        level = rows.start(self.pool.model, weight)
        curvature = self.family.curvature(level[:, None] + rows.offset, rows.y) @ share
        return level, curvature, self.xp.sqrt(rows.offset**2 @ share)

    def _shrinkage(self, index: Array) -> Shrinkage:
        return Shrinkage.of(self.models[index], self.training.unit)

    def _pass(self, theta: Array, fixed: _Models) -> tuple[Array, Array]:
        """The gradients of the smooth terms, and the weighted sums of squared slopes."""
        xp, has_offset = self.xp, self.pool.problems.data.offset is not None

        def of_block(block: Block) -> tuple[Array, Array]:
            rows = self.rows.block(block)
            z = rows.times(theta) + rows.offset[None, None] if has_offset else rows.times(theta)
            if jax.tree.leaves(self.family):
                slope = vmap(
                    lambda a: self.models[a[0]].family.slope(a[1], rows.y[None]), (fixed.index, z)
                )
            else:
                slope = self.family.slope(z, rows.y[None, None])
            weighted = slope * block.weigh(self.weights)[None, :, None]
            return rows.transpose_times(weighted), xp.vecdot(weighted, slope)[..., None]

        n, p = self.rows.design.shape
        width = len(theta) * len(self.weights) * theta.shape[2]
        size = max(128, 2 * BLOCK_FLOATS // (width + p))
        gradient, squares = sum_blocks(of_block, n, size, devices.row_shards())
        return (gradient + fixed.ridge * theta) * self.free, squares

    def _examine(self, theta: Array, fixed: _Models, passes: Array) -> Examined:
        gradient, squares = self._pass(theta, fixed)
        allowance = self._allowance(theta, squares, passes)
        return Examined(gradient, check_optimality(abs(gradient), allowance, self.free))

    def _allowance(self, theta: Array, squares: Array, passes: Array) -> Array:
        """The last step gains little where convergence is slow, so those fits go on for longer."""
        strictness = self.xp.minimum(self.xp.maximum(passes - 3, 1), _MOST_STRICTNESS)
        return self.scales.allowance(
            theta, squares, strictness.astype(theta.dtype)[..., None, None]
        )

    def _is_last(self, theta: Array, step: Array) -> Array:
        # No row of a column exceeds its root mean square by more than the root of their number.
        limit = _LAST_STEP[theta.dtype.itemsize] / self.weights.shape[
            1
        ] ** 0.5 + 30 * self.scales.rounding(theta)
        return (abs(step) * self.scales.column <= limit).all(axis=(2, 3))

    def _inverse(self, model: _Models) -> Array:
        xp, m = self.xp, model.matrices.shape[-1]
        repeats = m // self.free.shape[-1]
        free = xp.tile(self.training.free.any(axis=(0, 1)), repeats)
        ridge = xp.tile((model.ridge * self.training.free).max(axis=(0, 1)), repeats)
        jitter = m**0.5 * float(np.finfo(ridge.dtype).eps)

        def invert(matrix: Array) -> Array:
            diagonal = xp.where(free, ridge + jitter * matrix.diagonal(), 1)
            return linalg.inverse(matrix * xp.outer(free, free) + xp.diag(diagonal))

        return loop_map(invert, model.matrices)

    def _precondition(self, gradient: Array, fixed: _Models) -> Array:
        models, blocks, m, _ = fixed.matrices.shape
        by_block = (
            without_shift(gradient, self.family).reshape(models, -1, blocks, m).swapaxes(1, 2)
        )
        step = (by_block @ fixed.matrices).swapaxes(1, 2).reshape(gradient.shape)
        return without_shift(step, self.family) * self.free

    def _unique(self, ridge: Array) -> Array:
        """The folds on which every model's objective is strictly convex."""
        training = self.training
        floor = GRAM_FLOOR[ridge.dtype.itemsize] / 10
        weakest = ridge.min(axis=0)[:, 0] / self.scales.curvature[0, :, 0]
        items = training.sums.gram, training.free[:, 0], weakest
        return loop_map(lambda item: self.pool.is_regular(*item, floor), items)

    def _proximal_steps(self, start: Array, wanted: Array, fixed: _Models) -> Progress:
        """Proximal Newton steps, each with the guide's Hessian."""
        xp, scales = self.xp, jax.tree.map(lambda size: size[0], self.scales)

        def step_of(item: tuple[Array, ...]) -> tuple[Array, Array]:
            index, matrices, theta, gradient, squares, going = item
            shrinkage, free = self._shrinkage(index), self.training.free
            problem = Quadratic.of(Hessians(matrices), theta, gradient, free & going[:, None, None])
            violation = shrinkage.violation(theta, gradient, shrinkage.rates(problem.diagonal))
            optimal = check_optimality(violation, scales.allowance(theta, squares), free)
            return quadratic.minimize(
                problem,
                shrinkage,
                scales.allowance(theta, squares, STRICTNESS[theta.dtype.itemsize]),
            ), optimal

        def advance(state: tuple[Progress, Array], fixed: _Models) -> tuple[Progress, Array]:
            (theta, steps, solved), going = state
            items = fixed.index, fixed.matrices, theta, *self._pass(theta, fixed), going
            new, optimal = loop_map(step_of, items)
            solved = solved | (going & optimal & self._is_last(theta, new - theta))
            sound = xp.isfinite(new).all(axis=(2, 3)) & (steps < _MAX_PROXIMAL_PASSES)
            return Progress(new, steps + going, solved), going & ~solved & sound

        first = Progress(start, xp.zeros(wanted.shape, "int32"), xp.zeros_like(wanted)), wanted
        return while_any(lambda state: state[1].any(axis=1), advance, first, fixed)[0]
