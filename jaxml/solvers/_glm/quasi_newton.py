"""Preconditioned L-BFGS on many convex problems at once, with one pass over the rows per step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._math.arrays import Array, fori_loop, namespace, put, while_any

_MEMORY = 8
_SHORTEST = 1e-6


class Examined(NamedTuple):
    """What a pass tells of some points: their gradients, and which pass the check."""

    gradient: Array
    optimal: Array


class Progress(NamedTuple):
    """Points of shape `(models, folds, ...)`, the passes that each took, and which are solved."""

    theta: Array
    steps: Array
    solved: Array


class _State(NamedTuple):
    """`pairs` holds the last steps and changes in gradient, scaled to a product of 1."""

    progress: Progress
    going: Array
    gradient: Array
    direction: Array
    length: Array
    pairs: Array
    scale: Array


def descend(
    examine: Callable[[Array, Any, Array], Examined],
    precondition: Callable[[Array, Any], Array],
    is_last: Callable[[Array, Array], Array],
    start: Array,
    first: Examined,
    wanted: Array,
    fixed: Any,
    limit: int,
    rough: bool,
) -> Progress:
    """Runs until every wanted problem is solved or has failed.

    Args:
        examine: Takes the points of any subset of the models, their part of `fixed`, and the
            passes so far.
        precondition: Takes the first two, and applies an estimate of each inverse Hessian.
        is_last: Given points and their next steps, which steps are too short to need another.
        start: The first points, shape `(models, folds, outputs, p)`.
        first: What `examine` gives for them.
        wanted: Which problems to solve.
        fixed: A pytree that leads with the models.
        limit: The most passes to make.
        rough: Whether the preconditioner's overall size is in doubt.
    """
    xp = namespace(start)

    def flat(array: Array) -> Array:
        return array.reshape(*array.shape[:2], -1)

    def shaped(array: Array) -> Array:
        return array.reshape(*array.shape[:2], *start.shape[2:])

    def dot(a: Array, b: Array) -> Array:
        return xp.vecdot(a, b)[..., None]

    def direction_from(state: _State, fixed: Any) -> Array:
        pairs, newest = state.pairs, state.progress.steps.max() - 1
        known = xp.minimum(newest, _MEMORY)

        def unwind(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            q, alphas = carry
            pair = pairs[:, (newest - age) % _MEMORY]
            alpha = dot(pair[:, 0], q)
            return q - alpha * pair[:, 1], put(alphas, age, alpha)

        def rewind(turn: Array, q: Array) -> Array:
            age = known - 1 - turn
            pair = pairs[:, (newest - age) % _MEMORY]
            return q + (alphas[age] - dot(pair[:, 1], q)) * pair[:, 0]

        blank = xp.zeros((_MEMORY, *state.length.shape), start.dtype)
        q, alphas = fori_loop(0, known, unwind, (-state.gradient, blank))
        return fori_loop(0, known, rewind, state.scale * flat(precondition(shaped(q), fixed)))

    def conclude(state: _State, optimal: Array, fixed: Any) -> _State:
        theta, steps, solved = state.progress
        direction = direction_from(state, fixed)
        done = state.going & optimal & is_last(shaped(theta), shaped(direction))
        sound = xp.isfinite(dot(direction, state.gradient)) & (state.length > _SHORTEST)
        going = state.going & ~done & sound[..., 0] & (steps < limit)
        progress = Progress(
            xp.where(done[..., None], theta + direction, theta), steps, solved | done
        )
        return state._replace(progress=progress, going=going, direction=direction)

    def advance(state: _State, fixed: Any) -> _State:
        (theta, steps, solved), old = state.progress, state.gradient
        step = state.length * state.direction
        found = examine(shaped(theta + step), fixed, steps)
        new = flat(found.gradient)
        before, after = dot(old, step), dot(new, step)
        # If the slope has not reversed by as much as it was, the step did not overshoot.
        accept = (after <= -0.8 * before) & state.going[..., None]
        bends = accept & (after > before)
        # A pair of zeros has no effect.
        pair = xp.stack([step, new - old], axis=1) / xp.sqrt(after - before)[:, None]
        pair = xp.where(bends[:, None], pair, 0)
        scale = state.scale
        if rough:
            size = dot(pair[:, 1], flat(precondition(shaped(pair[:, 1]), fixed)))
            scale = xp.where(bends, 1 / size, scale)
        state = _State(
            Progress(xp.where(accept, theta + step, theta), steps + state.going, solved),
            state.going,
            xp.where(accept, new, old),
            state.direction,
            xp.where(accept, 1, state.length / 4),
            put(state.pairs, np.s_[:, steps.max() % _MEMORY], pair),
            scale,
        )
        return conclude(state, found.optimal & accept[..., 0], fixed)

    theta, ones = flat(start), xp.ones((*wanted.shape, 1), start.dtype)
    progress = Progress(theta, xp.ones(wanted.shape, "int32"), xp.zeros_like(wanted))
    pairs = xp.zeros((len(theta), _MEMORY, 2, *theta.shape[1:]), theta.dtype)
    state = _State(progress, wanted, flat(first.gradient), theta, ones, pairs, ones)
    state = conclude(state, first.optimal, fixed)
    last = while_any(lambda state: state.going.any(axis=1), advance, state, fixed).progress
    return last._replace(theta=shaped(last.theta))
