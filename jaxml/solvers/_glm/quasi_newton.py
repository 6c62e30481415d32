"""Preconditioned L-BFGS on many convex problems at once, with one pass over the rows per step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace, put, while_any

_MEMORY = 12
_SHORTEST = 1e-6

# What a pass tells of some points: their gradients, and which pass the check.
Examined = tuple[Array, Array]


class Iterates(NamedTuple):
    """Points of shape `(models, folds, ...)`, the passes that each took, and which are solved."""

    theta: Array
    steps: Array
    solved: Array


class Method(NamedTuple):
    """What the steps need. The functions take any subset of the models, with its part of `fixed`.

    Attributes:
        examine: Makes a pass at some points, given how many each has had.
        precondition: Applies an estimate of each inverse Hessian.
        is_last: Given points and their next steps, which steps are too short to need another.
        limit: The most passes to make.
        rough: Whether the preconditioner's overall size is in doubt.
    """

    examine: Callable[[Array, Any, Array], Examined]
    precondition: Callable[[Array, Any], Array]
    is_last: Callable[[Array, Array], Array]
    limit: int
    rough: bool


class _State(NamedTuple):
    """The last `moves` and their `changes` in gradient are scaled to products of 1.

    Attributes:
        inverse: The inverse of the triangle of each move's products with the later changes.
            With it, the two loops of L-BFGS are a few matrix products.
    """

    iterates: Iterates
    going: Array
    gradient: Array
    direction: Array
    length: Array
    moves: Array
    changes: Array
    inverse: Array
    scale: Array


def descend(method: Method, start: Array, first: Examined, wanted: Array, fixed: Any) -> Iterates:
    """L-BFGS from `start`, until every `wanted` problem is solved or has failed.

    `first` is what `examine` gives for `start`, and `fixed` is a pytree that leads with the models.
    """
    examine, precondition, is_last, limit, rough = method
    xp = namespace(start)

    def flat(array: Array) -> Array:
        return array.reshape(*array.shape[:2], -1)

    def shaped(array: Array) -> Array:
        return array.reshape(*array.shape[:2], *start.shape[2:])

    def dot(a: Array, b: Array) -> Array:
        return xp.vecdot(a, b)[..., None]

    def direction_from(state: _State, fixed: Any) -> Array:
        moves, changes, inverse = state.moves, state.changes, state.inverse
        alphas = (inverse @ (moves @ state.gradient[..., None])).mT
        rest = (alphas @ changes)[..., 0, :] - state.gradient
        direction = state.scale * flat(precondition(shaped(rest), fixed))
        betas = (alphas + (changes @ direction[..., None]).mT) @ inverse
        return direction - (betas @ moves)[..., 0, :]

    def conclude(state: _State, optimal: Array, fixed: Any) -> _State:
        theta, steps, solved = state.iterates
        direction = direction_from(state, fixed)
        done = state.going & optimal & is_last(shaped(theta), shaped(direction))
        sound = xp.isfinite(dot(direction, state.gradient)) & (state.length > _SHORTEST)
        going = state.going & ~done & sound[..., 0] & (steps < limit)
        theta = xp.where(done[..., None], theta + direction, theta)
        iterates = Iterates(theta, steps, solved | done)
        return state._replace(iterates=iterates, going=going, direction=direction)

    def advance(state: _State, fixed: Any) -> _State:
        (theta, steps, solved), old = state.iterates, state.gradient
        step = state.length * state.direction
        gradient, optimal = examine(shaped(theta + step), fixed, steps)
        new = flat(gradient)
        before, after = dot(old, step), dot(new, step)
        # If the slope has not reversed by as much as it was, the step did not overshoot.
        accept = (after <= -0.8 * before) & state.going[..., None]
        bends = accept & (after > before)
        # A pair of zeros has no effect. The new one takes the place of the oldest.
        size, slot = xp.sqrt(after - before), steps.max() % _MEMORY
        move, change = xp.where(bends, step / size, 0), xp.where(bends, (new - old) / size, 0)
        newest = xp.arange(_MEMORY)[None, None, :, None] == slot
        inverse = state.inverse * ~(newest | newest.mT)
        inverse += (newest - inverse @ (state.moves @ change[..., None])) * newest.mT
        scale = state.scale
        if rough:
            size = dot(change, flat(precondition(shaped(change), fixed)))
            scale = xp.where(bends, 1 / size, scale)
        iterates = Iterates(xp.where(accept, theta + step, theta), steps + state.going, solved)
        gradient, length = xp.where(accept, new, old), xp.where(accept, 1, state.length / 4)
        moves = put(state.moves, np.s_[:, :, slot], move)
        changes = put(state.changes, np.s_[:, :, slot], change)
        state = state._replace(iterates=iterates, gradient=gradient, length=length)
        state = state._replace(moves=moves, changes=changes, inverse=inverse, scale=scale)
        return conclude(state, optimal & accept[..., 0], fixed)

    theta, ones = flat(start), xp.ones((*wanted.shape, 1), start.dtype)
    iterates = Iterates(theta, xp.ones(wanted.shape, "int32"), xp.zeros_like(wanted))
    pairs = xp.zeros((*wanted.shape, _MEMORY, theta.shape[2]), theta.dtype)
    inverse = xp.zeros((*wanted.shape, _MEMORY, _MEMORY), theta.dtype)
    state = _State(iterates, wanted, flat(first[0]), theta, ones, pairs, pairs, inverse, ones)
    state = conclude(state, first[1], fixed)
    last = while_any(lambda state: state.going.any(axis=1), advance, state, fixed).iterates
    return last._replace(theta=shaped(last.theta))
