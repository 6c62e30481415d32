"""The lockstep route's steps for a penalty with kinks: proximal Newton, for one output."""

from typing import NamedTuple

import numpy as np

from jaxml._data.designs import with_first
from jaxml._math.arrays import Array, cond, fori_loop, loop_map, namespace, while_any
from jaxml._math.subsets import Factors
from jaxml._runtime.trees import take
from jaxml.solvers._glm import quadratic
from jaxml.solvers._glm.hessians import Curvature, Hessians
from jaxml.solvers._glm.optimality import STRICTNESS, check_optimality
from jaxml.solvers._glm.passes import Models, Passes
from jaxml.solvers._glm.pool import GRAM_FLOOR
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.quasi_newton import Progress
from jaxml.solvers._glm.shrinkage import Shrinkage

_OWN_HESSIANS = 10
# The least eigenvalue of a Gram matrix with a unit diagonal that is not 0, by bytes per number.
_SINGULAR = {4: 1e-4, 8: 1e-8}


class _State(NamedTuple):
    """`gradient` is that of the smooth terms at the coefficients, as their last step foresaw it."""

    progress: Progress
    gradient: Array
    going: Array


def descend(passes: Passes, start: Array, models: Models) -> Progress:
    """Steps with the guides' Hessians, and then with their own for the fits that are slow."""
    xp, training, scales = namespace(start), passes.training, take(passes.scales, 0)
    (folds, _, p), strictness = start.shape[1:], STRICTNESS[start.dtype.itemsize]
    # A fit's own Hessian costs about as much as this many steps.
    shared_steps = int(np.clip(p // 8, 4, 30))

    def own_hessians(index: Array, theta: Array, going: Array, shared: Array) -> Array:
        def of_fold(fit: tuple[Array, Array, Array]) -> Array:
            rows, family = passes.rows._replace(weight=fit[1]), passes.models[index].family

            def own() -> Array:
                z = rows.times(fit[0][None]) + rows.offset[None]
                return Curvature.at(family, rows, z).hessian(rows).matrices[0]

            return cond(fit[2], own, lambda: shared)

        return loop_map(of_fold, (theta, passes.weights, going))

    def step_of(item: tuple[Models, _State, Array]) -> _State:
        model, ((theta, steps, solved), gradient, going), squares = item
        shrinkage, free = passes.shrinkage(model.index), training.free
        matrices = cond(
            steps.max() >= shared_steps,
            lambda: own_hessians(model.index, theta, going, model.matrices[0]),
            lambda: xp.broadcast_to(model.matrices, (folds, p, p)),
        )
        problem = Quadratic.of(Hessians(matrices), theta, gradient, free & going[:, None, None])
        violation = shrinkage.violation(theta, gradient, shrinkage.rates(problem.diagonal))
        optimal = check_optimality(violation, scales.allowance(theta, squares), free)
        new = quadratic.minimize(problem, shrinkage, scales.allowance(theta, squares, strictness))
        solved = solved | (going & optimal & passes.is_last(theta[None], (new - theta)[None])[0])
        sound = xp.isfinite(new).all(axis=(1, 2)) & (steps < shared_steps + _OWN_HESSIANS)
        gradient = gradient + problem.times(new - theta) + shrinkage.gradient(new - theta)
        return _State(Progress(new, steps + going, solved), gradient, going & ~solved & sound)

    def advance(state: _State, models: Models) -> _State:
        gradient, squares = passes.gradients(state.progress.theta, models)
        return loop_map(step_of, (models, state._replace(gradient=gradient), squares))

    unique = _strictly_convex(passes, models.ridge)
    ties = passes.pool.model.penalty.piecewise_linear
    wanted = xp.broadcast_to((passes.solvable & (unique | ties))[None], start.shape[:2])
    progress = Progress(start, xp.zeros(wanted.shape, "int32"), xp.zeros_like(wanted))
    first = _State(progress, xp.zeros_like(start), wanted)
    progress, gradient, _ = while_any(lambda s: s.going.any(axis=1), advance, first, models)
    if not ties:
        return progress

    def untied(item: tuple[Array, Progress, Array]) -> Progress:
        index, fits, gradient = item
        tied = fits.solved & ~unique
        theta, found = _least_norm(passes, passes.shrinkage(index), fits.theta, gradient, tied)
        return fits._replace(theta=theta, solved=fits.solved & found)

    return cond(
        unique.all(), lambda: progress, lambda: loop_map(untied, (models.index, progress, gradient))
    )


def _strictly_convex(passes: Passes, ridge: Array) -> Array:
    """The folds on which every model's objective is so."""
    training, floor = passes.training, GRAM_FLOOR[ridge.dtype.itemsize] / 10
    weakest = ridge.min(axis=0)[:, 0] / passes.scales.curvature[0, :, 0]
    items = training.sums.gram, training.free[:, 0], weakest
    return loop_map(lambda item: passes.pool.is_regular(*item, floor), items)


def _least_norm(
    passes: Passes, shrinkage: Shrinkage, theta: Array, gradient: Array, tied: Array
) -> tuple[Array, Array]:
    """Of the optima that collinear columns allow, the one of least norm, which no start changes.

    Returns:
        The coefficients, and false where a kink stands in the way of the nearest such point.
    """
    xp, training, small = namespace(theta), passes.training, _SINGULAR[theta.dtype.itemsize]
    gram, factors = Hessians(training.sums.gram), Factors()
    # A coefficient on a kink is part of a tie if its slope is about to lift it off.
    face = shrinkage.face(theta, gradient * (1 + small**0.5 / 10))
    free = training.free & (face.low < face.high) & tied[:, None, None]
    norm = small * training.total * with_first(0, training.spread[:, None] ** 2)
    ridge = shrinkage.ridge / passes.scales.curvature[0]

    def toward_null(_: Array, part: Array) -> Array:
        return gram.solve(norm + ridge, norm * part, free, factors)

    def size(vectors: Array) -> Array:
        return xp.sqrt((vectors**2 * norm).sum(axis=(1, 2), keepdims=True) / small)

    # Each solve shrinks all but the part of the coefficients that the rows cannot see.
    null = fori_loop(0, 3, toward_null, theta)
    noise = 30 * small * size(theta)
    null = xp.where(
        abs(null) * xp.sqrt(norm / small) > noise,
        null,
        with_first(1, xp.zeros_like(null[..., 1:])) * null,
    )
    seen = (null * (gram.times(null) + ridge * null)).sum(axis=(1, 2), keepdims=True)
    new = theta - null
    inside = ((new >= face.low) & (new <= face.high)).all(axis=(1, 2))
    found = inside & (seen <= noise**2 / 900)[:, 0, 0]
    return new, found | ~tied
