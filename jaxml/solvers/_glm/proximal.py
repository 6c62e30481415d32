"""The lockstep route's steps for a penalty with kinks: proximal BFGS, for one output."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, cond, loop_map, namespace, while_any
from jaxml._runtime.trees import take
from jaxml.solvers._glm import quadratic
from jaxml.solvers._glm.hessians import Hessians
from jaxml.solvers._glm.optimality import STRICTNESS, check_optimality
from jaxml.solvers._glm.passes import Models, Passes
from jaxml.solvers._glm.pool import GRAM_FLOOR
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.quasi_newton import Progress
from jaxml.solvers._glm.ties import Geometry, least_norm

# From this many coefficients, a step is mostly factorisations, and the single route soon pays.
_MANY = 150
_MAX_PASSES = {False: 20, True: 8}


class _State(NamedTuple):
    """Some models' fits.

    Attributes:
        gradient: Of the smooth terms at the coefficients, as their last step foresaw it.
        step: That step.
        matrices: Each fit's estimate of its loss's Hessian.
    """

    progress: Progress
    gradient: Array
    going: Array
    step: Array
    matrices: Array


def _corrected(state: _State, gradient: Array) -> Array:
    """The BFGS update of one model's matrices, given the gradients that their last steps led to."""
    xp, step = namespace(gradient), state.step
    foreseen = step @ state.matrices
    change = foreseen + gradient - state.gradient
    pair = xp.concatenate([change, foreseen], axis=1)
    bends = xp.vecdot(pair, step)[..., None]
    # Any other ratio is rounding, or a step along which the rows show nothing.
    sound = (bends[:, :1] > bends[:, 1:] / 30) & (bends[:, :1] < 30 * bends[:, 1:])
    signs = np.array([[[1], [-1]]], step.dtype)
    return state.matrices + pair.mT @ xp.where(sound, signs * pair / bends, 0)


def descend(passes: Passes, start: Array, models: Models) -> Progress:
    """Starts with the guides' Hessians, and gives up on the fits that are slow."""
    xp, training, scales = namespace(start), passes.training, take(passes.scales, 0)
    strictness, heavy = STRICTNESS[start.dtype.itemsize], start.shape[-1] >= _MANY

    def step_of(item: tuple[Array, _State, Array, Array]) -> _State:
        index, state, gradient, squares = item
        (theta, steps, solved), going = state.progress, state.going
        shrinkage, free = passes.shrinkage(index), training.free
        matrices = _corrected(state, gradient)
        problem = Quadratic.of(Hessians(matrices), theta, gradient, free & going[:, None, None])
        violation = shrinkage.violation(theta, gradient, shrinkage.rates(problem.diagonal))
        allowance = passes.allowance(theta[None], squares[None], steps[None] + 3)[0]
        optimal = check_optimality(violation, allowance, free)
        new = quadratic.minimize(problem, shrinkage, scales.allowance(theta, squares, strictness))
        step = new - theta
        solved = solved | (going & optimal & passes.is_last(theta[None], step[None])[0])
        sound = xp.isfinite(new).all(axis=(1, 2)) & (steps < _MAX_PASSES[heavy])
        gradient = gradient + problem.times(step) + shrinkage.gradient(step)
        progress = Progress(new, steps + going, solved)
        return _State(progress, gradient, going & ~solved & sound, step, matrices)

    def advance(state: _State, models: Models) -> _State:
        gradient, squares = passes.gradients(state.progress.theta, models)
        return loop_map(step_of, (models.index, state, gradient, squares), heavy=heavy)

    unique = _strictly_convex(passes, models.ridge)
    ties = passes.pool.model.penalty.piecewise_linear
    wanted = xp.broadcast_to((passes.solvable & (unique | ties))[None], start.shape[:2])
    progress = Progress(start, xp.zeros(wanted.shape, "int32"), xp.zeros_like(wanted))
    matrices = xp.broadcast_to(models.matrices, (*wanted.shape, *models.matrices.shape[2:]))
    first = _State(progress, xp.zeros_like(start), wanted, xp.zeros_like(start), matrices)
    progress, gradient, *_ = while_any(lambda s: s.going.any(axis=1), advance, first, models)
    if not ties:
        return progress

    def untied(item: tuple[Array, Progress, Array]) -> Progress:
        index, fits, gradient = item
        tied = fits.solved & ~unique
        free, norm = (
            training.free & tied[:, None, None],
            training.total * training.spread[:, None] ** 2,
        )
        geometry = Geometry(Hessians(training.sums.gram), free, norm, scales.curvature)
        theta, found = least_norm(geometry, passes.shrinkage(index), fits.theta, gradient)
        return fits._replace(theta=theta, solved=fits.solved & (found | ~tied))

    return cond(
        unique.all(), lambda: progress, lambda: loop_map(untied, (models.index, progress, gradient))
    )


def _strictly_convex(passes: Passes, ridge: Array) -> Array:
    """The folds on which every model's objective is so."""
    training, floor = passes.training, GRAM_FLOOR[ridge.dtype.itemsize] / 10
    weakest = ridge.min(axis=0)[:, 0] / passes.scales.curvature[0, :, 0]
    items = training.sums.gram, training.free[:, 0], weakest
    return loop_map(lambda item: passes.pool.is_regular(item[0], item[1], item[2], floor), items)
