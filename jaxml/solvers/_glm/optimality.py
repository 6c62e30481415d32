"""The one check that accepts a fit, from whichever route it comes.

A fit is optimal when each coefficient's condition holds to within a small share of
`norm(column) * norm(residual)`. Without a penalty, that share is the cosine between the two. So
the check depends on no units and on no Hessian, and everything in it is a sum over the fit's own
training rows. It cannot tell whether the optimum is unique, or finite: a route must show that too.
"""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace
from jaxml._math.row_passes import row_sum
from jaxml._objective.hessians import Curvature
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml._objective.rows import Rows
from jaxml.solvers._glm.hessians import anchored

# The cosines that count as 0, by bytes per number. Routes take a last step after passing.
_TOLERANCE = {4: 2e-5, 8: 2e-7}
# How much nearer than that a method goes if its steps are cheap, or it takes no last one.
STRICTNESS = {4: 10, 8: 2000}
# How many roundings of the linear predictor a gradient may be out by.
_ROUNDINGS = 4
# The most that one coefficient's last step may move a linear predictor, even a rare level's. By
# bytes per number.
LAST_STEP = {4: 0.05, 8: 1e-3}
# The least eigenvalue of a Hessian that shows an optimum to be finite, by bytes per number.
_HESSIAN_FLOOR = {4: 1e-5, 8: 1e-10}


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

    @staticmethod
    def at(objective: LinearObjective, point: Evaluation) -> "Scales":
        """The sizes of one fit's rows."""
        sizes = _sizes(objective.rows, point.curvature.diagonal, objective.family.least_squares)
        return Scales(sizes[0], objective.column, *(size[None, :, None] for size in sizes[1:]))

    def rounding(self, theta: Array) -> Array:
        """The error in a typical row's linear predictor."""
        xp = namespace(self, theta)
        terms = theta * self.column
        size = xp.sqrt(xp.vecdot(terms, terms))[..., None]
        return _ROUNDINGS * float(np.finfo(theta.dtype).eps) * (self.level + size)

    def kkt_tolerance(self, theta: Array, squares: Array, strictness: Array | int = 1) -> Array:
        """The largest violations that count as none, given the weighted sums of squared slopes."""
        xp = namespace(self, squares)
        residual = xp.sqrt(xp.abs(squares) / self.total)
        tolerance = _TOLERANCE[theta.dtype.itemsize] / strictness
        noise = tolerance * residual + self.curvature * self.rounding(theta)
        return self.column * (self.total * noise)


@row_sum
def _sizes(rows: Rows, curvature: Array, least_squares: bool) -> tuple[Array, Array, Array]:
    """The `total`, and each output's `curvature` and `level`."""
    xp, total = namespace(rows), rows.weight.sum()
    base = rows.y if least_squares else xp.where(curvature > 0, rows.offset, 0)
    level = (not least_squares) + xp.sqrt(base**2 @ rows.weight / total)
    return total, curvature @ rows.weight / total, level


def check_optimality(violation: Array, tolerance: Array, free: Array) -> Array:
    """Whether all the `free` coefficients of each fit are optimal. NaN and overflow fail."""
    holds = ((violation <= tolerance) & (tolerance < np.inf)) | ~free
    return namespace(holds).all(holds, axis=(-2, -1))


def is_stationary(objective: LinearObjective, point: Evaluation) -> Array:
    """`check_optimality` for one fit with a smooth penalty."""
    tolerance = Scales.at(objective, point).kkt_tolerance(point.theta, point.squares)
    return check_optimality(namespace(point).abs(point.gradient), tolerance, objective.free)[0]


def last_step(
    objective: LinearObjective, gradient: Array, curvature: Curvature
) -> tuple[Array, Array]:
    """Newton's step from a stationary point, and whether it shows one finite optimum there.

    Under separation the gradient vanishes too, but a step with the fit's own Hessian is long.
    """
    xp, rows = namespace(gradient), objective.rows
    live = xp.ones(objective.family.outputs, bool)
    hessian = anchored(objective.hessian(curvature), objective, live)
    # Taking the floor from the diagonal fails the solve if the Hessian is below it.
    floor = _HESSIAN_FLOOR[gradient.dtype.itemsize] * hessian.diagonal(gradient.shape)
    step = -hessian.solve(-floor, gradient, objective.free)
    return step, _is_short(rows, step)


@row_sum
def _is_short(rows: Rows, step: Array) -> Array:
    return (
        (namespace(step).abs(rows.times(step)) < LAST_STEP[4]) | (rows.weight == 0)[None, None]
    ).all()
