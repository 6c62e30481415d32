"""`sum(weight * loss) + penalty`, with its derivatives, in working coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._data.designs import Design, Standardized, prepend_intercept
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, put, stop_gradient
from jaxml._math.row_passes import row_map, row_sum_and_map
from jaxml._math.special import with_slope_of
from jaxml._objective.hessians import Curvature, Hessians, quadratic_forms
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml.families._family import Family


class Evaluation(NamedTuple):
    """Some coefficients, and what a pass over the rows tells of them.

    Attributes:
        gradient: Of the loss and the penalty's quadratic part.
        squares: Each output's weighted sum of squared slopes.
    """

    theta: Array
    z: Array
    gradient: Array
    squares: Array
    curvature: Curvature


class RowGradients(NamedTuple):
    """Each row's gradient, kept as a product where it is one, so that no table is expanded.

    Its entries are the design's `columns`, each times all the row's `slopes`, and then `dense`.

    Attributes:
        dense: Shape `(entries, n)`.
        slopes: Shape `(outputs, n)`.
    """

    dense: Array
    design: Design | None = None
    slopes: Array | None = None
    columns: Array | None = None

    def times(self, directions: Array) -> Array:
        """Each row's slope along some directions, from `(count, entries)` to `(count, n)`."""
        split = directions.shape[1] - len(self.dense)
        if self.design is None or self.slopes is None:
            return directions @ self.dense
        (n, p), width = self.design.shape, len(self.slopes) * len(directions)
        coef = directions[:, :split].T.reshape(-1, width)
        coef = put(np.zeros((p, width), coef.dtype), self.columns, coef)
        moves = self.design.times(coef).T.reshape(len(self.slopes), -1, n)
        along = (moves * self.slopes[:, None]).sum(axis=0)
        return along + directions[:, split:] @ self.dense if len(self.dense) else along

    def transpose_times(self, weights: Array) -> Array:
        """Weighted sums of the rows' gradients, from `(count, n)` to `(count, entries)`."""
        if self.design is None or self.slopes is None:
            return weights @ self.dense.T
        weighted = (self.slopes[:, None] * weights[None]).reshape(-1, weights.shape[1])
        sums = self.design.transpose_times(weighted.T)[self.columns].reshape(-1, len(weights))
        return namespace(sums).hstack([sums.T, weights @ self.dense.T])


class LinearObjective(NamedTuple):
    """One fit's loss and penalty. `theta` has shape `(1, outputs, p)`.

    The methods that touch every row are `predictor`, `at`, `gradient`, `hessian`,
    `hessian_product`, `row_gradients` and `leverages`.

    Attributes:
        family: Prepared for the rows.
        free: Which coefficients are fitted, shaped like `theta`.
        column: The root mean square of each column of the design, shape `(1, 1, p)`.
        scaling: What turned the user's columns into the design's, or None if nothing did.
    """

    family: Family
    rows: Rows
    penalty: ScaledPenalty
    free: Array
    column: Array
    scaling: Scaling | None = None

    @staticmethod
    def of(model: PenalizedLoss, data: Data, scaling: Scaling | None = None) -> "LinearObjective":
        """On standardised columns, or those of another scaling. The data must be masked."""
        scaling = model.scaling(data) if scaling is None else scaling
        return LinearObjective.on(model, Rows.standardized(data, scaling), scaling)

    @staticmethod
    def on(
        model: PenalizedLoss, rows: Rows, scaling: Scaling, total: Array | float = 1
    ) -> "LinearObjective":
        """On rows that are already standardised, and whose weights were divided by `total`."""
        xp, free = namespace(rows, scaling), prepend_intercept(model.intercept, scaling.varies)
        free = xp.broadcast_to(free, (1, model.family.outputs, len(free)))
        ones = np.ones((1, 1, free.shape[-1]), rows.weight.dtype)
        family = model.family_on(rows.y, rows.weight)
        penalty = ScaledPenalty.standardized(model, scaling, total)
        return LinearObjective(family, rows, penalty, free, ones, scaling)

    @staticmethod
    def in_user_units(
        model: PenalizedLoss, data: Data, scaling: Scaling | None = None
    ) -> "LinearObjective":
        """On the user's own columns, so that it has a value at any parameters."""
        rows, d = Rows.of(Standardized(data.x, None, None), data), data.x.shape[1]
        ones = np.ones((1, 1, 1 + d), data.weight.dtype)
        penalty = ScaledPenalty.of(model, model.units(data, scaling))
        return LinearObjective(model.family_on(rows.y, rows.weight), rows, penalty, ones > 0, ones)

    @property
    def live(self) -> Array:
        """The outputs that have any free coefficient."""
        return self.free[0].any(axis=1)

    def to_user(self, theta: Array) -> Coefficients:
        """The coefficients of the user's columns."""
        assert self.scaling is not None
        return to_user(theta[0], self.scaling.center, self.scaling.factor, self.family.shape)

    def from_user(self, params: LinearParams) -> Array:
        """The working coefficients that have the same linear predictor."""
        if self.scaling is None:
            return as_theta(params)
        scale = self.scaling.scale.reshape(-1, *[1] * params.intercept.ndim)
        level = params.intercept + self.scaling.center @ params.coef
        return as_theta(Coefficients(params.coef * scale, level))

    @row_map
    def predictor(self, theta: Array) -> Array:
        """The linear predictor, `z`."""
        return self.rows.times(theta) + self.rows.offset[None]

    def row_losses(self, theta: Array) -> Array:
        """Shape `(outputs, n)`, or `(1, n)` if the outputs share one loss."""
        return self.family.loss(self.predictor(theta)[0], self.rows.y)

    def value(self, theta: Array) -> Array:
        """The objective."""
        return (self.row_losses(theta) @ self.rows.weight).sum() + self.penalty.value(theta)[0]

    def at(self, theta: Array, z: Array) -> Evaluation:
        """A solver's pass over the rows, given the `predictor`. No curvature is negative."""
        (gradient, squares), curvature = _derivatives(self.family, self.rows, z)
        return Evaluation(theta, z, gradient + self.penalty.gradient(theta), squares, curvature)

    def slopes(self, theta: Array) -> Array:
        """The loss's derivative in `z`, shape `(outputs, n)`, which JAX can differentiate again.

        A family's closed forms may overflow inside on the way to a right value, which would make
        their own derivatives NaN. So those come from the loss.
        """
        z, y = self.predictor(theta)[0], self.rows.y
        if not self._needs_twin(z):
            return self.family.slope(z, y)
        value = stop_gradient(self.family).slope(*stop_gradient((z, y)))
        return with_slope_of(value, self._twin_slopes(z))

    def curvature(self, theta: Array) -> Curvature:
        """The loss's second derivatives in `z`, of either sign, and differentiable as `slopes`."""
        family, z, y = self.family, self.predictor(theta)[0], self.rows.y
        if not self._needs_twin(z) or (len(z) > 1 and not family.least_squares):
            return Curvature.of(family, z, y)
        twin = jax.jvp(self._twin_slopes, (z,), (np.ones(z.shape, z.dtype),))[1]
        value = stop_gradient(family).curvature(*stop_gradient((z, y)))
        return Curvature(with_slope_of(value, twin))

    def gradient(self, theta: Array) -> Array:
        """The gradient of the loss and the penalty's quadratic part."""
        weighted = self.slopes(theta) * self.rows.weight[None]
        return self.rows.transpose_times(weighted[None]) + self.penalty.gradient(theta)

    def hessian(self, curvature: Curvature) -> Hessians:
        """The Hessian of the loss and the penalty's quadratic part."""
        return curvature.hessian(self.rows).plus(self.penalty.matrix())

    def hessian_product(self, curvature: Curvature) -> Callable[[Array], Array]:
        """Multiplies by the `hessian` without forming it."""
        product = curvature.product(self.rows)
        return lambda vectors: product(vectors) + self.penalty.gradient(vectors)

    def row_gradients(self, theta: Array, columns: np.ndarray) -> RowGradients:
        """How each row's weight moves the gradient in some of the design's columns."""
        family, (design, y, _, weight) = self.family, self.rows
        if not family.couples_rows:
            none = np.zeros((0, len(weight)), weight.dtype)
            return RowGradients(none, design, self.slopes(theta), columns)
        z, dense = self.predictor(theta)[0], design.dense().T[columns]
        if (scores := family.scores(z, y, dense)) is not None:
            return RowGradients(scores)

        def gradient(weight: Array) -> Array:
            return dense @ (weight * family.on(y, weight).slope(z, y)[0])

        return RowGradients(jax.jacrev(gradient)(weight))

    def leverages(self, curvature: Curvature, inverse: Array) -> Array:
        """The hat matrix's diagonal at weights of 1, given one output's inverse Hessian."""
        return curvature.diagonal[0] * quadratic_forms(self.rows.design, inverse)

    def columns(self, index: Array) -> "LinearObjective":
        """On some of the `p` columns, of which the intercept's must be the first."""
        rows = self.rows.columns(index)
        free, column = self.free[..., index], namespace(index).asarray(self.column)[..., index]
        return LinearObjective(self.family, rows, self.penalty.columns(index), free, column)

    def _needs_twin(self, z: Array) -> bool:
        return is_traced(z) and not (self.family.couples_rows or self.family.kinked)

    def _twin_slopes(self, z: Array) -> Array:
        return jax.grad(lambda z: self.family.loss(z, self.rows.y).sum())(z)


@row_sum_and_map
def _derivatives(family: Family, rows: Rows, z: Array) -> tuple[tuple[Array, Array], Curvature]:
    sums = rows.slope_sums(family.slope(z, rows.y[None]), rows.weight[None, None])
    return sums, Curvature.at(family, rows, z)


def as_theta(params: LinearParams) -> Array:
    """One fit's coefficients and intercepts in one array, shape `(1, outputs, p)`."""
    coef, level = params.coef.reshape(len(params.coef), params.intercept.size), params.intercept
    return namespace(coef, level).concatenate([level.reshape(1, -1), coef]).T[None]


def to_user(
    theta: Array, center: Array, factor: Array | None, shape: tuple[int, ...]
) -> Coefficients:
    """Converts the coefficients, `(..., outputs, p)`, of columns `(x - center) * factor`."""
    chex.assert_axis_dimension(theta, -1, 1 + len(center))
    lead, slopes = theta.shape[:-2], theta[..., 1:]
    if factor is not None:
        slopes = slopes * factor.reshape(*[1] * (theta.ndim - 1), -1)
    intercept = theta[..., 0] - slopes @ center
    coef = slopes.swapaxes(-1, -2).reshape(*lead, len(center), *shape)
    return Coefficients(coef, intercept.reshape((*lead, *shape)))
