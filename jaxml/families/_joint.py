"""Families with numbers of their own, which are fitted jointly with the coefficients.

The solvers see the profile loss: that at the best such numbers for each linear predictor. It is a
function of `z` alone, and couples the rows.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._data.classes import Classes
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, loop_map, weighted_sum
from jaxml._runtime.trees import frozen
from jaxml.families._family import Family


class OwnDerivatives(NamedTuple):
    """Those of the loss in coordinates for a family's `k` own numbers.

    Attributes:
        scores: Each row's first ones, shape `(k, n)`.
        mixed: Their derivatives in the row's `z`, likewise.
        hessian: The weighted sum of the second ones.
    """

    scores: Array
    mixed: Array
    hessian: Array


class Joint(Family):
    """Its `on` gives the profile loss.

    Attributes:
        params: The type of a fit's parameters. Its own numbers, if reported, are the third.
        has_intercept: False if its own numbers can stand in for one.
        positive: Whether those are, so that their coordinates are their logarithms.
    """

    couples_rows = portable = comparable = True
    noise = "fixed"
    params: ClassVar[Any] = Coefficients
    has_intercept: ClassVar[bool] = False
    positive: ClassVar[bool] = False

    @abc.abstractmethod
    def on(self, y: Array, weight: Array) -> Family:
        """The profile loss of some rows."""

    @abc.abstractmethod
    def given(self, params: Any) -> Family:
        """The loss at a fit's own numbers."""

    def completed(self, fit: Coefficients, z: Array, y: Array, weight: Array) -> Any:
        """The `params` of a fit, given its linear predictor, shape `(n,)`."""
        return fit

    def own_derivatives(self, params: Any, z: Array, y: Array, weight: Array) -> OwnDerivatives:
        """Those at a fit, given its linear predictor, shape `(n,)`."""
        none = np.zeros((0, len(z)), z.dtype)
        return OwnDerivatives(none, none, none[:, :0])

    def own_names(self, classes: Classes | None) -> list[str]:
        """What a table calls its own numbers."""
        return []

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Their shape."""
        return ()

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
