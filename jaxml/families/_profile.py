"""Profile losses: those at the best extra parameters for each linear predictor."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, loop_map, weighted_sum
from jaxml._runtime.trees import frozen
from jaxml.families._family import Family


class Profiled(Family):
    """A likelihood with extra parameters. Until it is `on` some rows, all have a weight of 1."""

    couples_rows = portable = comparable = True
    noise = "fixed"

    @abc.abstractmethod
    def on(self, y: Array, weight: Array) -> Family:
        """The profile loss of some rows."""

    def loss(self, z: Array, y: Array) -> Array:
        return self._unweighted(y).loss(z, y)

    def slope(self, z: Array, y: Array) -> Array:
        return self._unweighted(y).slope(z, y)

    def curvature(self, z: Array, y: Array) -> Array:
        return self._unweighted(y).curvature(z, y)

    def _unweighted(self, y: Array) -> Family:
        y = y.reshape(y.shape[-2:])
        return self.on(y, np.ones(y.shape[1], y.dtype))


@frozen
class Anchored(Family):
    """A loss that no intercept changes, plus a term whose optimum is a mean `z` of 0.

    Attributes:
        share: Each row's, of the weight.
        strength: That term's curvature, which should be near the loss's.
    """

    portable = couples_rows = True
    family: Family
    share: Array
    strength: Array

    def loss(self, z: Array, y: Array) -> Array:
        return self.family.loss(z, y) + self.strength * self._mean(z) ** 2 / 2

    def slope(self, z: Array, y: Array) -> Array:
        return self.family.slope(z, y) + self.strength * self._mean(z)

    def curvature(self, z: Array, y: Array) -> Array:
        return self.family.curvature(z, y)

    def mixing(self, z: Array, y: Array) -> Callable[[Array], Array]:
        own: Any = self.family.mixing(z, y)
        return lambda moves: own(moves) + self.strength * self._mean(moves)

    def separates(self, move: Array, y: Array, tie: Array) -> Array | None:
        return self.family.separates(move, y, tie)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return -(offset @ weight)

    def _mean(self, z: Array) -> Array:
        return weighted_sum(z, by_row(self.share, z))[..., None]


def by_row(values: Array, like: Array) -> Array:
    """A vector, shaped to broadcast against an array that has the rows last."""
    return values.reshape(*[1] * (like.ndim - 1), -1)


def each_fit(function: Callable[[Array], Array], z: Array) -> Array:
    """Applies a function of one fit's `(n,)` linear predictor to all those of `z`."""
    flat = z.reshape(-1, z.shape[-1])
    return (function(flat[0]) if len(flat) == 1 else loop_map(function, flat)).reshape(z.shape)


def at_root(function: Callable[[Array], Array], root: Array, traced: Any) -> Array:
    """A small vector at which a function is 0, with the derivatives that this implies."""
    if not is_traced(traced):
        return root

    def solve(product: Callable[[Array], Array], vector: Array) -> Array:
        matrix = jax.vmap(product, out_axes=1)(np.eye(len(vector), dtype=vector.dtype))
        return jax.numpy.linalg.solve(matrix, vector)

    return jax.lax.custom_root(function, root, lambda _, root: root, solve)
