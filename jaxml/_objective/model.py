"""What defines a linear model's objective, apart from the data."""

import dataclasses
import math

import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._data.designs import Design
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.row_passes import row_map, row_sum
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import Family
from jaxml.families._kinked import AtKink
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.penalties._penalty import Penalty


@frozen
class PenalizedLoss:
    """A family and a penalty. The objective is `loss + gain * penalty(stretch * coef)`.

    Attributes:
        widened: Whether the columns hold no more than float32's digits, in float64.
        stretch: None for 1. A solver sets it when it measures the loss in other units.
        gain: None for 1, or set with `stretch`.
    """

    family: Family
    penalty: Penalty
    standardize: bool = static()
    intercept: bool = static()
    widened: bool = static(default=False)
    stretch: Array | None = None
    gain: Array | None = None

    def given(self, params: LinearParams) -> "PenalizedLoss":
        """The model with its family's extra parameters fixed at a fit's."""
        return dataclasses.replace(self, family=self.family.given(params))

    def family_on(self, y: Array, weight: Array) -> Family:
        """The family, prepared for one fit's rows. `y` has shape `(columns, n)`."""
        if self.family.couples_rows or self.family.kinked:
            return _prepared(self.family, y, weight)
        return self.family.on(y, weight)

    @row_sum
    def scaling(self, data: Data) -> Scaling:
        """The columns' centres and spreads. A quadratic block fits even a constant column.

        Of a stacked batch of models, it keeps the columns that any of them fits.
        """
        scaling, d = data.x.moments(data.weight, self.intercept), data.x.shape[1]
        if not self.penalty.blocks():
            return scaling
        return dataclasses.replace(scaling, varies=scaling.varies | (self.tied(d) & ~scaling.held))

    def units(self, data: Data, scaling: Scaling | None = None) -> Array:
        """The penalised size of each of the user's coefficients at 1, shape `(1, d)`."""
        if self.standardize:
            return (scaling or self.scaling(data)).unit(True)[None]
        return np.ones((1, data.x.shape[1]), data.weight.dtype)

    def tied(self, d: int) -> Array:
        """Which of the `d` terms a quadratic block ties to others."""
        diagonals = namespace(self).atleast_2d(QuadraticBlocks(d, self.penalty.blocks()).diagonal())
        return namespace(diagonals).any(diagonals > 0, axis=0)

    def unconfined(self, d: int) -> Array:
        """The columns whose coefficients nothing but the data keeps finite."""
        xp = namespace(self)
        return ~xp.broadcast_to(xp.asarray(self.penalty.confines()), (d,))


@row_map
def _prepared(family: Family, y: Array, weight: Array) -> Family:
    family = family.on(y, weight)
    return AtKink.of(family, weight) if family.kinked else family


@portable
@exact_matmul
def linear_predictor(params: Coefficients, x: Design, offset: Array | None) -> Array:
    """`x @ coef + intercept + offset`, with the rows first."""
    (n, d), shape = x.shape, params.intercept.shape
    z = x.times(params.coef.reshape(d, math.prod(shape))).reshape(n, *shape)
    z = z + params.intercept[None]
    return z if offset is None else z + offset
