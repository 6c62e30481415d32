"""Profile losses: those at the best extra parameters for each linear predictor."""

import abc
from collections.abc import Callable

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, loop_map, namespace, weighted_sum
from jaxml._runtime.trees import frozen
from jaxml.families._family import Family, inherited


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


class Profile(Family):
    """The loss of some rows, with targets `y` and each a `share` of the weight, at its `best`."""

    portable = couples_rows = True
    y: Array
    share: Array

    @abc.abstractmethod
    def best(self, z: Array) -> Family:
        """The family with the best extra parameters for one fit's `masked` linear predictor."""

    def loss(self, z: Array, y: Array) -> Array:
        return self._each_fit(lambda z: self.best(z).loss(z, self.y), z)

    def slope(self, z: Array, y: Array) -> Array:
        return self._each_fit(lambda z: self.best(z).slope(z, self.y), z)

    def curvature(self, z: Array, y: Array) -> Array:
        return self._each_fit(lambda z: self.best(z).curvature(z, self.y), z)

    def masked(self, z: Array) -> Array:
        """The linear predictor, with 0 for the rows that have no weight."""
        return namespace(self, z).where(by_row(self.share > 0, z), z, 0)

    def _each_fit(self, function: Callable[[Array], Array], z: Array) -> Array:
        flat = self.masked(z).reshape(-1, z.shape[-1])
        return (function(flat[0]) if len(flat) == 1 else loop_map(function, flat)).reshape(z.shape)


@frozen
class Anchored(Family):
    """A loss that no intercept changes, plus a term whose optimum is a mean `z` of 0.

    Attributes:
        share: Each row's share of the weight.
        strength: The added term's curvature, which should be near the loss's.
    """

    portable = couples_rows = True
    family: Family
    share: Array
    strength: Array

    curvature, separates = map(inherited, ("curvature", "separates"))

    def loss(self, z: Array, y: Array) -> Array:
        return self.family.loss(z, y) + self.strength * self._mean(z) ** 2 / 2

    def slope(self, z: Array, y: Array) -> Array:
        return self.family.slope(z, y) + self.strength * self._mean(z)

    def mixing(self, z: Array, y: Array) -> Callable[[Array], Array]:
        mixing = self.family.mixing(z, y)
        assert mixing is not None
        return lambda moves: mixing(moves) + self.strength * self._mean(moves)

    def _mean(self, z: Array) -> Array:
        return weighted_sum(z, by_row(self.share, z))[..., None]


def by_row(values: Array, like: Array) -> Array:
    """A vector, shaped to broadcast against an array that has the rows last."""
    return values.reshape(*[1] * (like.ndim - 1), -1)


def at_root(function: Callable[[Array], Array], root: Array, traced: object) -> Array:
    """A small vector at which a function is 0, with the derivatives that this implies."""
    if not is_traced(traced):
        return root

    def solve(product: Callable[[Array], Array], vector: Array) -> Array:
        matrix = jax.vmap(product, out_axes=1)(np.eye(len(vector), dtype=vector.dtype))
        return jax.numpy.linalg.solve(matrix, vector)

    return jax.lax.custom_root(function, root, lambda _, root: root, solve)
