"""The lockstep route's steps for a penalty with kinks: proximal BFGS, for one output."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, cond, loop_map, namespace, while_any
from jaxml._objective.hessians import Hessians
from jaxml._runtime.trees import take
from jaxml.solvers._glm import quadratic
from jaxml.solvers._glm.optimality import STRICTNESS, check_optimality
from jaxml.solvers._glm.passes import Models, Passes
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.ties import least_norm
from jaxml.solvers._quasi_newton import Iterates

# From this many coefficients, a step is mostly factorisations, and the single route soon pays.
_MANY = 150
_MAX_PASSES = {False: 20, True: 8}


class _State(NamedTuple):
    """Some models' fits.

    Attributes:
        gradient: Of the smooth terms at the coefficients, as their last step foresaw it.
        tolerance: The violation that the optimality check allows.
        matrices: Each fit's estimate of its loss's Hessian.
    """

    iterates: Iterates
    gradient: Array
    tolerance: Array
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


def descend(passes: Passes, start: Array, models: Models) -> Iterates:
    """Proximal BFGS from the warm starts' Hessians. It gives up on the fits that are slow."""
    xp, statistics, scales = namespace(start), passes.statistics, take(passes.checks.scales, 0)
    strictness, heavy = STRICTNESS[start.dtype.itemsize], start.shape[-1] >= _MANY

    def step_of(item: tuple[Array, _State, Array, Array]) -> _State:
        index, state, gradient, squares = item
        (theta, steps, solved), going = state.iterates, state.going
        penalty, free = passes.penalty(index), statistics.free
        matrices = _corrected(state, gradient)
        problem = Quadratic.of(Hessians(matrices), theta, gradient, free & going[:, None, None])
        violation = penalty.violation(theta, gradient, penalty.rates(problem.diagonal))
        tolerance = passes.checks.kkt_tolerance(theta[None], squares[None], steps[None] + 3)[0]
        optimal = check_optimality(violation, tolerance, free)
        new = quadratic.minimize(problem, penalty, scales.kkt_tolerance(theta, squares, strictness))
        step = new - theta
        solved = solved | (going & optimal & passes.checks.is_last(theta[None], step[None])[0])
        sound = xp.isfinite(new).all(axis=(1, 2)) & (steps < _MAX_PASSES[heavy])
        gradient = gradient + problem.times(step) + penalty.gradient(step)
        tolerance = scales.kkt_tolerance(theta, squares)
        iterates = Iterates(new, steps + going, solved)
        return _State(iterates, gradient, tolerance, going & ~solved & sound, step, matrices)

    def advance(state: _State, models: Models) -> _State:
        gradient, squares = passes.slope_sums(state.iterates.theta, models)
        gradient = passes.checks.gradient(state.iterates.theta, gradient, models)
        return loop_map(step_of, (models.indices, state, gradient, squares), heavy=heavy)

    unique = passes.shared.unique(statistics, models.ridge.min(axis=0) / scales.curvature)
    has_faces = passes.shared.model.penalty.piecewise_linear
    wanted = xp.broadcast_to((passes.solvable & (unique | has_faces))[None], start.shape[:2])
    iterates = Iterates(start, xp.zeros(wanted.shape, "int32"), xp.zeros_like(wanted))
    matrices = xp.broadcast_to(models.matrices, (*wanted.shape, *models.matrices.shape[2:]))
    zeros = xp.zeros_like(start)
    first = _State(iterates, zeros, zeros, wanted, zeros, matrices)
    last = while_any(lambda s: s.going.any(axis=1), advance, first, models)
    if not has_faces:
        return last.iterates
    geometry = passes.shared.geometry(statistics, ~unique, scales.curvature)

    def untied(item: tuple[Array, Iterates, Array, Array]) -> Iterates:
        index, fits, gradient, tolerance = item
        solved = geometry._replace(free=geometry.free & fits.solved[:, None, None])
        theta, sound = least_norm(solved, passes.penalty(index), fits.theta, gradient, tolerance)
        return fits._replace(theta=theta, solved=fits.solved & sound)

    fits = models.indices, last.iterates, last.gradient, last.tolerance
    return cond(unique.all(), lambda: last.iterates, lambda: loop_map(untied, fits))
