"""Least squares with kinks, where a few huge rows swamp the other rows' part of a Gram matrix.

Such a row holds its own residual near 0, as a constraint would, and any large curvature does that.
So the face of the optimum is found with the singular values capped. One exact step on it follows.
The capped problem's minimum is a lower bound, which shows whether that was the optimum.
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
# The largest singular values to try, in units of the typical rows' spreads.
_CAPS = 1e3, 1e4, 1e5, 1e6, 1e8, np.inf
# The share of the objective by which a solution may exceed its lower bound.
_GAP = 1e-5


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
    heavy = (spreads > 0) & (gram[0, 0] * spreads**2 < least)
    return ~linalg.is_positive_definite(on_free(gram, -least, heavy))


class Solver:
    """For one fold on the host, in float64."""

    def __init__(self, rows: Rows) -> None:
        spreads, root = typical_spreads(rows), np.sqrt(rows.weight)
        self.scale, y = np.where(spreads > 0, spreads, 1), rows.y * root[None]
        left, self.values, right = linalg.svd(
            root[:, None] * rows.design.dense() / self.scale[None]
        )
        self.factor, self.targets = self.values[:, None] * right, y @ left
        self.unexplained = np.square(y - self.targets @ left.T).sum() / 2

    def __call__(self, objective: LinearObjective) -> tuple[Array, Array]:
        """The working coefficients and their status. A stronger penalty needs a higher cap."""
        for cap in _CAPS:
            shrink = np.minimum(1, cap / self.values)
            rough = self._capped(objective, shrink)
            theta = self._on_face(objective, rough)
            value, bound = self._value(objective, theta, 1), self._value(objective, rough, shrink)
            if value - bound <= _GAP * value < np.inf:
                return theta, np.array(Status.CONVERGED, np.int32)
        # Under a strong enough penalty, all that the other rows could gain is within the gap.
        slight = bound - self._value(objective, rough, self.values > _CAPS[0]) <= _GAP * bound
        return rough, np.array(Status.CONVERGED if slight else Status.STALLED, np.int32)

    def _value(self, objective: LinearObjective, theta: Array, shrink: Array | int) -> Array:
        residual = (self.targets - theta[0] * self.scale[None] @ self.factor.T) * shrink
        return np.square(residual).sum() / 2 + self.unexplained + objective.penalty.value(theta)[0]

    def _capped(self, objective: LinearObjective, shrink: Array) -> Array:
        capped, targets = (
            shrink[:, None] * self.factor * self.scale[None],
            self.targets * shrink[None],
        )
        gradient, hessian = -(targets @ capped)[None], Hessians((capped.T @ capped)[None])
        tolerance = 1e-9 * np.linalg.norm(targets, axis=1)[None, :, None] * self.scale
        problem = Quadratic.of(hessian, np.zeros_like(gradient), gradient, objective.free)
        return quadratic.minimize(problem, objective.penalty, tolerance + 1e-13 * abs(gradient))

    def _on_face(self, objective: LinearObjective, theta: Array) -> Array:
        """The exact optimum of the coefficients that are off their kinks, kept within that face."""
        penalty, scale, ahead = objective.penalty, self.scale, np.array(theta)
        face, root = penalty.face(theta, 0 * theta), np.sqrt(penalty.ridge[0, 0]) / scale
        whole = np.vstack([self.factor, np.diag(root)])
        for output, moving in enumerate((objective.free & (face.low < face.high))[0]):
            inverse = np.linalg.pinv(whole[:, moving], rtol=1e-15)
            residual = np.pad(self.targets[output], (0, len(root))) - whole @ (
                theta[0, output] * scale
            )
            step = inverse @ (residual - (face.slope[0, output] / scale)[moving] @ inverse)
            ahead[0, output, moving] += step / scale[moving]
        return np.clip(ahead, face.low, face.high)
