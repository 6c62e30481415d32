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
