"""Any convex family, for every fold and model at once, sharing each pass over the rows.

Each fold starts from its model's `guide`, whose Hessian preconditions its steps. The guide has seen
the held-out rows, so a fit is accepted only if no other start could have changed it.
"""

import functools

import chex
import numpy as np

from jaxml._data.designs import with_first
from jaxml._data.folds import Blocks
from jaxml._math import linalg
from jaxml._math.arrays import Array, cond, is_launch_bound, loop_map, map_small, namespace, vmap
from jaxml.families._family import Family
from jaxml.solvers._glm import guide, proximal, quasi_newton
from jaxml.solvers._glm.hessians import (
    LARGEST_COUPLED,
    Curvature,
    Hessians,
    anchored,
    without_shift,
)
from jaxml.solvers._glm.optimality import check_optimality
from jaxml.solvers._glm.passes import LAST_STEP, Models, Passes
from jaxml.solvers._glm.pool import Pool
from jaxml.solvers._glm.problem import Found, Problems, Rows
from jaxml.solvers._glm.quasi_newton import Examined, Progress

# By then the single route, with its own Hessians, would be as quick.
_MAX_PASSES = 60
_MAX_PASSES_BY_OUTPUT = 2000
# A guide of its own leaves a fit where about this many passes would, and as strict a check.
_HEAD_START = 10
# The least share of the folds' mean curvature that each must have, in every direction.
_LEAST_SHARE = 0.01
# The least eigenvalue of a Hessian that shows an optimum to be finite, by bytes per number.
_HESSIAN_FLOOR = {4: 1e-5, 8: 1e-10}


def solve(problems: Problems, blocks: Blocks) -> tuple[Found, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    pool, count = Pool(problems, blocks), problems.models.size
    (n, p), outputs = pool.rows.design.shape, pool.model.family.outputs
    xp, indices = namespace(problems), problems.models.indices

    def of_chunk(layer: Array, members: Array) -> tuple[Found, Array]:
        training = pool.training(layer, members)
        rows, weights = pool.distinct(layer, members)
        passes, guides = Passes(pool, training, rows, weights), guide.solve(pool, training, rows)
        chex.assert_shape(guides.theta, (count, 1, outputs, p))
        penalties = vmap(passes.shrinkage, indices)
        models = Models(xp.asarray(indices), penalties.ridge, penalties.form, guides.matrices)
        if pool.model.penalty.smooth:
            theta, steps, solved = _quasi_newton(passes, guides.theta, models, apart)
        else:
            theta, steps, solved = proximal.descend(passes, guides.theta * passes.free, models)
        if smooth and len(members) > 1:
            solved &= _well_preconditioned(passes, penalties.ridge)
        if not pool.model.confined:
            solved = loop_map(functools.partial(_finite, passes), (indices, theta, solved))
        return pool.found(theta, training, steps), solved

    # Where a Hessian for every fit costs next to nothing, each has a guide of its own.
    smooth, fits = pool.model.penalty.smooth, count * len(problems.folds)
    apart = smooth and is_launch_bound(fits * n * outputs * p, 16 * outputs * p)
    return pool.by_chunks(of_chunk, max(n, count * p * (8 * outputs if smooth else p)), apart)


def _quasi_newton(passes: Passes, guides: Array, models: Models, apart: bool) -> Progress:
    xp, family, free = namespace(guides), passes.pool.model.family, passes.free
    _, blocks, m, _ = models.matrices.shape

    def examine(theta: Array, models: Models, steps: Array) -> Examined:
        gradient, squares = passes.gradients(theta, models)
        allowance = passes.allowance(theta, squares, steps + _HEAD_START * apart)
        return Examined(gradient, check_optimality(abs(gradient), allowance, free))

    def precondition(gradient: Array, models: Models) -> Array:
        by_block = without_shift(gradient, family).reshape(len(gradient), -1, blocks, m)
        step = (by_block.swapaxes(1, 2) @ models.matrices).swapaxes(1, 2)
        return without_shift(step.reshape(gradient.shape), family) * free

    def inverses(model: Models) -> Array:
        fitted = xp.tile(free.any(axis=(0, 1, 2)), m // free.shape[-1])
        ridge = xp.tile((model.ridge * free[0]).max(axis=(0, 1)), m // free.shape[-1])
        jitter = m**0.5 * float(np.finfo(ridge.dtype).eps)

        def inverse(matrix: Array) -> Array:
            diagonal = xp.where(fitted, ridge + jitter * matrix.diagonal(), 1)
            return linalg.inverse(matrix * xp.outer(fitted, fitted) + xp.diag(diagonal))

        return map_small(inverse, Hessians(model.matrices).plus(model.form).matrices)

    models = models._replace(matrices=map_small(inverses, models))
    wanted = xp.broadcast_to(passes.solvable[None], models.ridge.shape[:2])
    # A column that a fold lacks is 0 in its rows, so the folds share their first `z`.
    first = examine(guides, models, xp.zeros(wanted.shape, "int32"))
    method = quasi_newton.Method(
        examine,
        precondition,
        passes.is_last,
        _MAX_PASSES_BY_OUTPUT if blocks > 1 else _MAX_PASSES,
        rough=blocks > 1,
    )
    return quasi_newton.descend(method, guides * free, first, wanted, models)


def _well_preconditioned(passes: Passes, ridges: Array) -> Array:
    """Which fits have no direction that the held-out rows see far better than they do.

    The guide's Hessian overstates the curvature there, so a fit would stay near its start.
    """
    xp, grams, p = namespace(ridges), passes.training.sums.gram, ridges.shape[-1]
    least = _LEAST_SHARE * grams.mean(axis=0)
    jitter = 4 * p**0.5 * float(np.finfo(grams.dtype).eps)

    def of_fold(fold: tuple[Array, Array, Array]) -> Array:
        gram, free, ridges = fold
        margin = (gram - least) * xp.outer(free, free)

        def holds(ridge: Array) -> Array:
            diagonal = xp.where(free, ridge + jitter * gram.diagonal(), 1)
            return linalg.is_positive_definite(margin + xp.diag(diagonal))

        every = xp.ones(len(ridges), bool)
        return cond(holds(ridges.min(axis=0)), lambda: every, lambda: loop_map(holds, ridges))

    ridges = (ridges / passes.scales.curvature).min(axis=2).swapaxes(0, 1)
    return loop_map(of_fold, (grams, passes.training.free[:, 0], ridges)).T


def _finite(passes: Passes, fits: tuple[Array, Array, Array]) -> Array:
    """Which of a model's solved fits have one finite optimum in their unconfined coefficients."""
    index, theta, solved = fits
    model, (_, outputs, p) = passes.models[index], theta.shape
    unconfined, form = model.unconfined(p - 1), passes.shrinkage(index).form
    if outputs > 1 and outputs * p > LARGEST_COUPLED:
        return solved & ~unconfined.any()

    free = passes.training.free & with_first(True, unconfined)[None, None]
    if model.penalty.restricts:
        free = free & ~passes.shrinkage(index).held(theta)

    def of_fold(fit: tuple[Array, Array, Array, Array]) -> Array:
        solved, theta, weight, free = fit
        rows = passes.rows._replace(weight=weight)
        return cond(
            solved,
            lambda: _is_settled(rows.family(model), form, rows, theta[None], free[None]),
            lambda: solved,
        )

    by_fold = solved, theta, passes.weights, free
    return cond(unconfined.any(), lambda: loop_map(of_fold, by_fold), lambda: solved)


def _is_settled(family: Family, form: Array | None, rows: Rows, theta: Array, free: Array) -> Array:
    """Under separation the gradient vanishes too, but a step with the fit's own Hessian is long."""
    xp = namespace(theta)
    z = rows.times(theta) + rows.offset[None]
    gradient = rows.transpose_times(rows.weight[None, None] * family.slope(z, rows.y[None]))
    hessian = Curvature.at(family, rows, z).hessian(rows)
    hessian = anchored(hessian, family, xp.ones(family.outputs, bool)).plus(form)
    gradient = gradient if form is None else gradient + theta @ form
    # Taking the floor from the diagonal fails the solve if the Hessian is below it.
    floor = _HESSIAN_FLOOR[theta.dtype.itemsize] * hessian.diagonal(theta.shape)
    move = rows.times(hessian.solve(-floor, gradient, free))
    return ((abs(move) < LAST_STEP[4]) | (rows.weight == 0)[None, None]).all()
