"""Preconditioned L-BFGS on many convex problems at once, with one pass over the rows per step."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._math.arrays import Array, beside_device, namespace, put, while_any
from jaxml._math.row_passes import row_map
from jaxml._runtime.placement import resident
from jaxml._runtime.trees import host

_MEMORY = 12
_SHORTEST = 1e-6
# From this many coefficients in all, the steps would take the host longer than a device's passes.
_LARGE = 2**17


class Iterates(NamedTuple):
    """Points of shape `(models, folds, ...)`, the passes that each took, and which are solved."""

    theta: Array
    steps: Array
    solved: Array


class Method(abc.ABC):
    """What the steps need but for the rows, as a `frozen` class.

    Its methods take any subset of the models, with their part of `fixed`.

    Attributes:
        limit: The most passes to make.
        rough: Whether the preconditioner's overall size is in doubt.
    """

    limit: int
    rough: bool

    @abc.abstractmethod
    def examine(self, theta: Array, sums: Any, fixed: Any, steps: Array) -> tuple[Array, Array]:
        """Some points' gradients, and which pass the check, given a pass's `sums` there."""

    @abc.abstractmethod
    def precondition(self, gradient: Array, fixed: Any) -> Array:
        """Applies an estimate of each inverse Hessian."""

    @abc.abstractmethod
    def is_last(self, theta: Array, step: Array) -> Array:
        """Which steps are too short to need another."""


class _State(NamedTuple):
    """The last `moves` and their `changes` in gradient are scaled to products of 1.

    Attributes:
        ahead: Where the next pass is due.
        inverse: The inverse of the triangle of each move's products with the later changes.
            With it, the two loops of L-BFGS are a few matrix products.
    """

    iterates: Iterates
    going: Array
    ahead: Array
    gradient: Array
    direction: Array
    length: Array
    moves: Array
    changes: Array
    inverse: Array
    scale: Array


def descend(
    method: Method,
    one_pass: Callable[[Array, Any], Any],
    start: Array,
    first: Any,
    wanted: Array,
    fixed: Any,
) -> Iterates:
    """L-BFGS from `start`, until every `wanted` problem is solved or has failed.

    `first` is what `one_pass` gives for `start`. `fixed` is a pytree that leads with the models.
    Beside a device, a large state lies there too, and each step is one more program.
    """
    if beside_device() and start.size >= _LARGE:
        method, start, fixed = resident((method, start, fixed))

    def advance(state: _State, fixed: Any) -> _State:
        return _advanced(method, state, one_pass(state.ahead, fixed), fixed)

    state = _begun(method, start, first, wanted, fixed)
    last = while_any(lambda state: host(state.going).any(axis=1), advance, state, fixed)
    theta, steps, solved = host(last.iterates)
    return Iterates(theta.reshape(start.shape), steps, solved)


def _flat(array: Array) -> Array:
    return array.reshape(*array.shape[:2], -1)


def _dot(a: Array, b: Array) -> Array:
    return namespace(a, b).vecdot(a, b)[..., None]


@row_map
def _begun(method: Method, start: Array, sums: Any, wanted: Array, fixed: Any) -> _State:
    xp, theta = namespace(start), _flat(start)
    gradient, optimal = method.examine(start, sums, fixed, xp.zeros(wanted.shape, "int32"))
    iterates = Iterates(theta, xp.ones(wanted.shape, "int32"), xp.zeros_like(wanted))
    ones = xp.ones((*wanted.shape, 1), start.dtype)
    pairs = xp.zeros((*wanted.shape, _MEMORY, theta.shape[2]), theta.dtype)
    inverse = xp.zeros((*wanted.shape, _MEMORY, _MEMORY), theta.dtype)
    memory = pairs, pairs, inverse, ones
    state = _State(iterates, wanted, start, _flat(gradient), theta, ones, *memory)
    return _concluded(method, state, optimal, fixed)


@row_map
def _advanced(method: Method, state: _State, sums: Any, fixed: Any) -> _State:
    """Takes or shortens each step, given a pass at its end."""
    xp, (theta, steps, solved), old = namespace(state), state.iterates, state.gradient
    gradient, optimal = method.examine(state.ahead, sums, fixed, steps)
    step, new = state.length * state.direction, _flat(gradient)
    before, after = _dot(old, step), _dot(new, step)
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
    if method.rough:
        size = _dot(change, _flat(method.precondition(change.reshape(gradient.shape), fixed)))
        scale = xp.where(bends, 1 / size, scale)
    iterates = Iterates(xp.where(accept, _flat(state.ahead), theta), steps + state.going, solved)
    gradient, length = xp.where(accept, new, old), xp.where(accept, 1, state.length / 4)
    moves = put(state.moves, np.s_[:, :, slot], move)
    changes = put(state.changes, np.s_[:, :, slot], change)
    state = state._replace(iterates=iterates, gradient=gradient, length=length)
    state = state._replace(moves=moves, changes=changes, inverse=inverse, scale=scale)
    return _concluded(method, state, optimal & accept[..., 0], fixed)


def _concluded(method: Method, state: _State, optimal: Array, fixed: Any) -> _State:
    """Finds each next step, and takes it at once if it is the last."""
    xp, (theta, steps, solved), shape = namespace(state), state.iterates, state.ahead.shape
    moves, changes, inverse = state.moves, state.changes, state.inverse
    alphas = (inverse @ (moves @ state.gradient[..., None])).mT
    rest = (alphas @ changes)[..., 0, :] - state.gradient
    direction = state.scale * _flat(method.precondition(rest.reshape(shape), fixed))
    betas = (alphas + (changes @ direction[..., None]).mT) @ inverse
    direction = direction - (betas @ moves)[..., 0, :]
    done = state.going & optimal & method.is_last(theta.reshape(shape), direction.reshape(shape))
    sound = xp.isfinite(_dot(direction, state.gradient)) & (state.length > _SHORTEST)
    going = state.going & ~done & sound[..., 0] & (steps < method.limit)
    theta = xp.where(done[..., None], theta + direction, theta)
    ahead = (theta + state.length * direction).reshape(shape)
    iterates = Iterates(theta, steps, solved | done)
    return state._replace(iterates=iterates, going=going, ahead=ahead, direction=direction)
