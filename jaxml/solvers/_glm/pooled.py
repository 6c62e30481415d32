"""A preconditioner for many outputs of many terms, where a Hessian for each would cost too much.

Each output keeps its own sum of curvatures, and the mean row under those. About that mean all share
the columns' covariance, as the classes of a linear discriminant do. So one eigendecomposition
serves every output and model, and a refresh is one product with the design.
"""

from typing import NamedTuple

from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace
from jaxml._math.row_passes import row_sum
from jaxml._objective.rows import Rows
from jaxml.solvers._glm.shared_design import FoldStatistics


class Spectrum(NamedTuple):
    """The covariance of the penalised columns, as `axes` `(d, d)` and the `variances` on them."""

    axes: Array
    variances: Array
    intercept: Array

    @staticmethod
    def of(typical: FoldStatistics) -> "Spectrum":
        """From a typical fold's Gram matrix."""
        xp, gram, free = namespace(typical), typical.sums.gram[0], typical.free[0, 0]
        mean, scale = free[0] * gram[0, 1:] / gram[0, 0], free[1:] / typical.unit[0]
        covariance = gram[1:, 1:] / gram[0, 0] - xp.outer(mean, mean)
        variances, axes = linalg.eigh(covariance * xp.outer(scale, scale))
        least = xp.finfo(gram.dtype).eps * variances[-1]
        return Spectrum(scale[:, None] * axes, xp.maximum(variances, least), free[0])

    def inverses(self, moments: Array, ridge: Array) -> Array:
        """What `solve` needs, shape `(outputs, 2, p)`, given the `moments` and a ridge `(p,)`."""
        xp, mass = namespace(self, moments), moments[:, 0, :1]
        along = mass * self.variances[None] + (ridge[1:] @ self.axes**2)[None]
        means = self.intercept * moments[:, 0] / mass
        return xp.stack([means, xp.hstack([self.intercept / mass, 1 / along])], axis=1)

    def solve(self, inverses: Array, vectors: Array) -> Array:
        """Applies `(..., outputs, 2, p)` inverses to vectors `(..., outputs, p)`."""
        xp, means, scales = namespace(self, vectors), inverses[..., 0, 1:], inverses[..., 1, :]
        centred = vectors[..., 1:] - means * vectors[..., :1]
        along = _times(centred, self.axes) * scales[..., 1:]
        slopes = _times(along, self.axes.T)
        level = vectors[..., :1] * scales[..., :1] - (means * slopes).sum(axis=-1, keepdims=True)
        return xp.concatenate([level, slopes], axis=-1)


def _times(vectors: Array, matrix: Array) -> Array:
    return (vectors.reshape(-1, len(matrix)) @ matrix).reshape(vectors.shape)


@row_sum
def moments(rows: Rows, curvature: Array) -> Array:
    """The first row of each output's Hessian, shape `(outputs, 1, p)`."""
    return rows.transpose_times(curvature * rows.weight[None])[:, None]
