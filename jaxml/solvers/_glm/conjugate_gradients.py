"""Solves one positive definite system from its products."""

from collections.abc import Callable
from typing import NamedTuple

from jaxml._math.arrays import Array, namespace, while_loop

_MAX_PRODUCTS = 1000


class Iterate(NamedTuple):
    """`size` is the squared norm of the residual, by the preconditioner."""

    step: Array
    residual: Array
    direction: Array
    size: Array
    products: Array


def solve(
    product: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    vector: Array,
    share: Array,
) -> Iterate:
    """Goes on until the residual is that `share` of the `vector`."""
    xp = namespace(vector)

    def advance(state: Iterate) -> Iterate:
        change = product(state.direction)
        length = state.size / xp.vdot(state.direction, change)
        residual = state.residual - length * change
        scaled = precondition(residual)
        size = xp.vdot(residual, scaled)
        step = state.step + length * state.direction
        direction = scaled + size / state.size * state.direction
        return Iterate(step, residual, direction, size, state.products + 1)

    scaled = precondition(vector)
    size = xp.vdot(vector, scaled)
    first = Iterate(scaled * 0, vector, scaled, size, xp.int32(0))
    return while_loop(
        lambda s: (s.size > share**2 * size) & (s.products < _MAX_PRODUCTS), advance, first
    )
