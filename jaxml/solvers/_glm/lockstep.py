"""Any convex family, for every fold and model at once, sharing each pass over the rows.

Each fold starts from its model's warm start, whose Hessian preconditions its steps. The warm start
has seen the held-out rows, so a fit is accepted only if no other start could have changed it.
"""

import functools

import chex
import numpy as np

from jaxml._data.designs import prepend_intercept
from jaxml._data.folds import Blocks
from jaxml._math import linalg
from jaxml._math.arrays import Array, cond, is_launch_bound, loop_map, map_small, namespace, vmap
from jaxml._objective.hessians import Hessians, on_free
from jaxml._objective.linear import LinearObjective
from jaxml._objective.penalty import ScaledPenalty
from jaxml.solvers._glm import proximal, quasi_newton, warm_start
from jaxml.solvers._glm.hessians import LARGEST_COUPLED, without_shift
from jaxml.solvers._glm.optimality import check_optimality, last_step
from jaxml.solvers._glm.passes import Models, Passes
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._glm.quasi_newton import Examined, Iterates
from jaxml.solvers._glm.shared_design import SharedDesign

# By then the single route, with its own Hessians, would be as quick.
_MAX_PASSES = 60
_MAX_PASSES_BY_OUTPUT = 2000
# A warm start for each fold is worth about this many passes. The tolerance tightens to match.
_HEAD_START = 10
# The least share of the folds' mean curvature that each must have, in every direction.
_LEAST_SHARE = 0.01


def solve(problems: Problems, blocks: Blocks) -> tuple[FitResults, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    shared, count = SharedDesign(problems, blocks), problems.models.size
    (n, p), outputs = shared.rows.design.shape, shared.model.family.outputs
    xp, indices = namespace(problems), problems.models.indices

    def of_chunk(layer: Array, members: Array) -> tuple[FitResults, Array]:
        statistics = shared.statistics(layer, members)
        rows, weights = shared.distinct(layer, members)
        passes = Passes(shared, statistics, rows, weights)
        starts, matrices = warm_start.solve(shared, statistics, rows)
        chex.assert_shape(starts, (count, 1, outputs, p))
        penalties = vmap(passes.penalty, indices)
        models = Models(xp.asarray(indices), penalties.ridge, penalties.blocks, matrices)
        if shared.model.penalty.smooth:
            theta, steps, solved = _quasi_newton(passes, starts, models, start_per_fold)
        else:
            theta, steps, solved = proximal.descend(passes, starts * passes.free, models)
        if smooth and len(members) > 1:
            solved &= _well_preconditioned(passes, penalties.ridge)
        if not problems.confined:
            solved = loop_map(functools.partial(_finite, passes), (indices, theta, solved))
        return shared.results(theta, statistics, steps), solved

    # Where a Hessian for every fit costs next to nothing, each fold has a separate warm start.
    smooth, fits = shared.model.penalty.smooth, count * len(problems.folds)
    start_per_fold = smooth and is_launch_bound(fits * n * outputs * p, 16 * outputs * p)
    floats_per_fold = max(n, count * p * (8 * outputs if smooth else p))
    return shared.by_chunks(of_chunk, floats_per_fold, start_per_fold)


def _quasi_newton(passes: Passes, starts: Array, models: Models, start_per_fold: bool) -> Iterates:
    xp, family, free = namespace(starts), passes.shared.model.family, passes.free
    _, blocks, m, _ = models.matrices.shape

    def examine(theta: Array, models: Models, steps: Array) -> Examined:
        gradient, squares = passes.gradients(theta, models)
        tolerance = passes.kkt_tolerance(theta, squares, steps + _HEAD_START * start_per_fold)
        return gradient, check_optimality(xp.abs(gradient), tolerance, free)

    def precondition(gradient: Array, models: Models) -> Array:
        by_block = without_shift(gradient, family).reshape(len(gradient), -1, blocks, m)
        step = (by_block.swapaxes(1, 2) @ models.matrices).swapaxes(1, 2)
        return without_shift(step.reshape(gradient.shape), family) * free

    def inverses(model: Models) -> Array:
        ridge, fitted = (model.ridge * free[0]).max(axis=(0, 1)), xp.any(free, axis=(0, 1, 2))
        return Hessians(model.matrices).plus(model.blocks.dense()).inverses(ridge, fitted)

    models = models._replace(matrices=map_small(inverses, models))
    wanted = xp.broadcast_to(passes.solvable[None], models.ridge.shape[:2])
    # A column that a fold lacks is 0 in its rows, so the folds share their first `z`.
    first = examine(starts, models, xp.zeros(wanted.shape, "int32"))
    limit = _MAX_PASSES_BY_OUTPUT if blocks > 1 else _MAX_PASSES
    method = quasi_newton.Method(examine, precondition, passes.is_last, limit, rough=blocks > 1)
    return quasi_newton.descend(method, starts * free, first, wanted, models)


def _well_preconditioned(passes: Passes, ridges: Array) -> Array:
    """Which folds, at the weakest ridge, have no direction that held-out rows see far better.

    The warm start's Hessian overstates the curvature there, so a fit would stay near its start.
    """
    grams, free = passes.statistics.sums.gram, passes.statistics.free[:, 0]
    least = _LEAST_SHARE * grams.mean(axis=0)
    jitter = 4 * len(least) ** 0.5 * float(np.finfo(grams.dtype).eps)

    def holds(fold: tuple[Array, Array, Array]) -> Array:
        gram, free, ridge = fold
        margin = on_free(gram - least, ridge + jitter * gram.diagonal(), free)
        return linalg.is_positive_definite(margin)

    return loop_map(holds, (grams, free, (ridges / passes.scales.curvature).min(axis=(0, 2))))[None]


def _finite(passes: Passes, fits: tuple[Array, Array, Array]) -> Array:
    """Which of a model's solved fits have one finite optimum in their unconfined coefficients."""
    index, theta, solved = fits
    model, (_, outputs, p) = passes.models[index], theta.shape
    unconfined, penalty = model.unconfined(p - 1), passes.penalty(index)
    if outputs > 1 and outputs * p > LARGEST_COUPLED:
        return solved & ~unconfined.any()

    free = passes.statistics.free & prepend_intercept(True, unconfined)[None, None]
    if model.penalty.restricts:
        free = free & ~penalty.held(theta)

    def is_finite(theta: Array, weight: Array, free: Array) -> Array:
        rows, family = passes.rows._replace(weight=weight), model.family_on(passes.rows.y, weight)
        blocks = ScaledPenalty.quadratic(penalty.blocks, theta.dtype)
        objective = LinearObjective(family, rows, blocks, free[None], passes.scales.column[0, :1])
        point = objective.at(theta[None], objective.predictor(theta[None]))
        return last_step(objective, point.gradient, point.curvature)[1]

    def of_fold(fit: tuple[Array, ...]) -> Array:
        return cond(fit[0], lambda: is_finite(*fit[1:]), lambda: fit[0])

    by_fold = solved, theta, passes.weights, free
    return cond(unconfined.any(), lambda: loop_map(of_fold, by_fold), lambda: solved)
