"""The parameters of a linear model."""

from typing import NamedTuple

from jaxml._math.arrays import Array


class Coefficients(NamedTuple):
    """The parameters of `x @ coef + intercept`, in the units of the user's columns.

    Attributes:
        coef: Shape `(columns,)`, or `(columns, outputs)` for several targets or classes.
        intercept: A scalar, or shape `(outputs,)`.
    """

    coef: Array
    intercept: Array


class OrdinalCoefficients(NamedTuple):
    """Those of `models.ordinal`: `P(y <= k) = sigmoid(thresholds[k] - x @ coef)`.

    Attributes:
        coef: Shape `(columns,)`.
        intercept: 0, since the thresholds take its place.
        thresholds: One between each level and the next.
    """

    coef: Array
    intercept: Array
    thresholds: Array


class CountCoefficients(NamedTuple):
    """Those of a negative binomial whose concentration was estimated.

    Attributes:
        coef: Shape `(columns,)`.
        intercept: A scalar.
        concentration: Infinite if the counts vary no more than Poisson ones would.
    """

    coef: Array
    intercept: Array
    concentration: Array


LinearParams = Coefficients | OrdinalCoefficients | CountCoefficients
