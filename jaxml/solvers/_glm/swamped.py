"""Least squares with kinks, where a few huge rows swamp the other rows' part of a Gram matrix.

Such a row holds its own residual near 0, as a constraint would, and any large curvature does that.
So the face of the optimum is found with the singular values capped. One exact step on it follows.
"""

import numpy as np

from jaxml._core.status import Status
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace, places_in
from jaxml._math.row_passes import row_sum
from jaxml._math.rows import take_rows
from jaxml._objective.hessians import Hessians, on_free
from jaxml._objective.linear import LinearObjective
from jaxml._objective.rows import Rows
from jaxml.solvers._glm import quadratic
from jaxml.solvers._glm.problem import Problems
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.working_set import LARGEST_HESSIAN

_SAMPLE = 31
# The least eigenvalue, at a unit diagonal, that an active set resolves. By bytes per number.
_RESOLVED = {4: 1e-5, 8: 1e-11}
# The largest singular value, in units of the typical rows' spreads.
_CAP = 1e3


def may_be(problems: Problems) -> bool:
    """Whether the models are of the kind that such rows defeat."""
    model, (n, d) = problems.models.stacked, problems.design.shape
    kinked = model.penalty.piecewise_linear and not model.penalty.blocks()
    small = 1 < d <= min(n, LARGEST_HESSIAN) and problems.design.can_be_dense
    return model.family.least_squares and kinked and small


@row_sum
def typical_spreads(rows: Rows) -> Array:
    """Each column's interquartile range in a sample of the rows with weight."""
    xp, counts = namespace(rows), (rows.weight > 0).cumsum(dtype="int32")
    sample = places_in(counts, np.linspace(0.01, 0.99, _SAMPLE, dtype="f4") * counts[-1])
    values = xp.sort(rows.design.rows(lambda array: take_rows(array, sample)).dense(), axis=0)
    return values[3 * _SAMPLE // 4] - values[_SAMPLE // 4]


def is_swamped(gram: Array, spreads: Array) -> Array:
    """Whether the columns whose squares are nearly all in a few rows look collinear."""
    least = _RESOLVED[gram.dtype.itemsize] * gram.diagonal()
    heavy = (spreads > 0) & (gram[0, 0] * spreads**2 < 100 * least)
    return ~linalg.is_positive_definite(on_free(gram, -least, heavy))


class Solver:
    """For one fold on the host, in float64."""

    def __init__(self, rows: Rows) -> None:
        spreads, root = typical_spreads(rows), np.sqrt(rows.weight)
        self.scale = np.where(spreads > 0, spreads, 1)
        left, values, right = linalg.svd(root[:, None] * rows.design.dense() / self.scale[None])
        self.factor, self.targets = values[:, None] * right, (rows.y * root[None]) @ left
        self.shrink = np.minimum(1, _CAP / values)

    def __call__(self, objective: LinearObjective) -> tuple[Array, Array]:
        """The working coefficients and their status."""
        penalty, free, scale = objective.penalty, objective.free, self.scale
        capped = self.shrink[:, None] * self.factor * scale[None]
        gradient = -(self.targets * self.shrink[None]) @ capped
        hessian, zeros = Hessians((capped.T @ capped)[None]), np.zeros(free.shape)
        tolerance = 1e-9 * np.linalg.norm(self.targets, axis=1)[None, :, None] * scale
        theta = quadratic.minimize(
            Quadratic.of(hessian, zeros, gradient[None], free), penalty, tolerance
        )
        face, root = penalty.face(theta, zeros), np.sqrt(penalty.ridge[0, 0]) / scale
        whole, ahead = np.vstack([self.factor, np.diag(root)]), np.array(theta)
        for output, moving in enumerate((free & (face.low < face.high))[0]):
            inverse = np.linalg.pinv(whole[:, moving], rtol=1e-15)
            residual = np.pad(self.targets[output], (0, len(root))) - whole @ (
                theta[0, output] * scale
            )
            step = inverse @ (residual - (face.slope[0, output] / scale)[moving] @ inverse)
            ahead[0, output, moving] += step / scale[moving]
        inside = ((face.low <= ahead) & (ahead <= face.high) | (ahead == theta)).all()
        return ahead, np.array(Status.CONVERGED if inside else Status.STALLED, np.int32)
