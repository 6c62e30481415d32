"""The one check that accepts a fit, from whichever route it comes.

A fit is optimal when each coefficient's condition holds to within a small share of
`norm(column) * norm(residual)`. Without a penalty, that share is the cosine between the two. So
the check depends on no units and on no Hessian, and everything in it is a sum over the fit's own
training rows. It cannot tell whether the optimum is unique, or finite: a route must show that too.
"""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace

# The cosines that count as 0, by bytes per number. Routes take a last step after passing.
_TOLERANCE = {4: 2e-5, 8: 2e-7}
# How much nearer than that a method goes if its steps are cheap, or it takes no last one.
STRICTNESS = {4: 10, 8: 2000}
# How many roundings of the linear predictor a gradient may be out by.
_ROUNDINGS = 4


class Scales(NamedTuple):
    """The sizes of some fits' training rows. The axes are those of `theta`, or have length 1.

    Attributes:
        total: The sum of the weights.
        column: Each column's root mean square.
        curvature: The mean of the loss's.
        level: The size of what the coefficients' term is added to, or taken from.
    """

    total: Array
    column: Array
    curvature: Array
    level: Array

    def rounding(self, theta: Array) -> Array:
        """The error in a typical row's linear predictor."""
        xp = namespace(self, theta)
        terms = theta * self.column
        size = xp.sqrt(xp.vecdot(terms, terms))[..., None]
        return _ROUNDINGS * float(np.finfo(theta.dtype).eps) * (self.level + size)

    def allowance(self, theta: Array, squares: Array, strictness: Array = 1) -> Array:
        """The largest violations that count as none, given the weighted sums of squared slopes."""
        residual = namespace(self, squares).sqrt(abs(squares) / self.total)
        tolerance = _TOLERANCE[theta.dtype.itemsize] / strictness
        noise = tolerance * residual + self.curvature * self.rounding(theta)
        return self.column * (self.total * noise)


def check_optimality(violation: Array, allowance: Array, free: Array) -> Array:
    """Whether all the `free` coefficients of each fit are optimal. NaN and overflow fail."""
    return (((violation <= allowance) & (allowance < np.inf)) | ~free).all(axis=(-2, -1))
