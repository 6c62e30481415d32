"""Newton's step for one fit, from products with its Hessian."""

from collections.abc import Callable
from typing import NamedTuple

from jaxml._math.arrays import Array, namespace, while_loop
from jaxml._objective.linear import LinearObjective
from jaxml.solvers._glm.hessians import without_shift

_MAX_PRODUCTS = 1000


class _State(NamedTuple):
    """`size` is the squared norm of the residual, by the preconditioner."""

    step: Array
    residual: Array
    direction: Array
    size: Array
    products: Array


def newton_step(
    objective: LinearObjective,
    gradient: Array,
    hessian_product: Callable[[Array], Array],
    approximate_inverse: Callable[[Array], Array],
    share: Array | float,
) -> _State:
    """Preconditioned conjugate gradients, until the residual is a `share` of the gradient.

    The step moves the free coefficients alone, and never all of a softmax's outputs together.
    """
    xp, live = namespace(gradient), objective.live

    def projected(vectors: Array) -> Array:
        return without_shift(vectors, objective.family, live) * objective.free

    def advance(state: _State) -> _State:
        change = hessian_product(state.direction) * objective.free
        length = state.size / xp.vdot(state.direction, change)
        residual = state.residual - length * change
        scaled = projected(approximate_inverse(residual))
        size = xp.vdot(residual, scaled)
        step = state.step + length * state.direction
        direction = scaled + size / state.size * state.direction
        return _State(step, residual, direction, size, state.products + 1)

    vector = -projected(gradient)
    scaled = projected(approximate_inverse(vector))
    size = xp.vdot(vector, scaled)
    first = _State(scaled * 0, vector, scaled, size, xp.int32(0))
    aim = share**2 * size
    return while_loop(lambda s: (s.size > aim) & (s.products < _MAX_PRODUCTS), advance, first)
