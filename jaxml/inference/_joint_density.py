"""The densities, near a fit, of linear models whose loss is no plain sum of smooth terms."""

import dataclasses
from typing import Any

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, namespace
from jaxml._runtime.trees import frozen, recast
from jaxml.families._family import rows_last
from jaxml.inference._density import Derivatives, Likelihood, Theta, no_leverages, raveled
from jaxml.inference._linear_density import LinearDensity
from jaxml.inference._linear_derivatives import hessian_of, null_predictor
from jaxml.models._linear.bound import BoundLinear
from jaxml.solvers._glm.hessians import mixed_gram
from jaxml.solvers._glm.problem import Rows


@frozen
class JointDensity(LinearDensity):
    """`theta` ends with a step from the family's own numbers, which is always 0.

    Its `model` has the family at those numbers. If that has no intercept, the columns are still
    centred, and the offset makes up for it.

    Attributes:
        joint: The model itself.
    """

    joint: Any

    @staticmethod
    def likelihood_of(model: BoundLinear, data: Data, weight_kind: str) -> Likelihood:
        return Likelihood("fixed", weight_kind, 1.0, takes_precisions=False)

    @staticmethod
    def of(model: Any, data: Data, likelihood: Likelihood) -> "JointDensity":
        whole, fit = LinearDensity.of(model, data, likelihood), Coefficients(*model.init[:2])
        data, intercept = whole.data, model.intercept and model.family.has_intercept
        if not model.family.has_intercept:
            level = (fit.intercept + whole.scaling.center @ fit.coef) * np.ones(
                len(data.y), fit.coef.dtype
            )
            data = dataclasses.replace(
                data, offset=level + (0 if data.offset is None else data.offset)
            )
        family = model.family.given(model.init).on(rows_last(data.y), data.weight)
        plain = recast(model, BoundLinear, family=family, init=fit, intercept=intercept)
        return recast(whole, JointDensity, model=plain, data=data, joint=model)

    def coordinates(self, params: Coefficients) -> Theta:
        return [*super().coordinates(params), np.zeros(self._own.size, self._own.dtype)]

    def jacobian(self, theta: Theta) -> Array:
        xp, linear, k = namespace(self.joint, theta), super().jacobian(theta), self._own.size
        if not k:
            return linear
        absorbed = (not self.joint.family.has_intercept) * linear[-1:]
        linear = xp.concatenate([linear[:-1], linear[-1:] - absorbed, -absorbed.repeat(k, 0)])
        return xp.hstack([linear, xp.pad(xp.diag(self._units), [(len(linear) - k, 0), (0, 0)])])

    def log_jacobian(self, theta: Theta) -> Array:
        return super().log_jacobian(theta) + namespace(self.joint).log(self._units).sum()

    def loss_derivatives(self, theta: Theta, expected: bool) -> Derivatives:
        if expected:
            raise ValueError("This model has no information='expected'. Use 'observed'.")
        xp, z, weight, order = (
            namespace(self, theta),
            self._predictor(theta),
            self.data.weight,
            self._order,
        )
        family, rows = self.model.family, Rows(self.design, self._y, z, weight)
        own = self.joint.family.own_derivatives(self.joint.init, z[0], self._y, weight)
        hessian = hessian_of(self.design, weight, family.curvature(z, self._y), None)[0, :, 0]
        if (mixing := family.mixing(z, self._y)) is not None:
            hessian = hessian + mixed_gram(rows, mixing)
        slopes = weight[None] * xp.vstack([family.slope(z, self._y), own.mixed])
        sums = rows.transpose_times(slopes)[:, order]
        hessian = xp.block([[hessian[order][:, order], sums[1:].T], [sums[1:], own.hessian]])
        return Derivatives(xp.append(sums[0], own.scores @ weight), hessian)

    def scores(self, theta: Theta) -> Array:
        z, family, columns = (
            self._predictor(theta),
            self.model.family,
            self.design.dense().T[self._order],
        )
        own = self.joint.family.own_derivatives(self.joint.init, z[0], self._y, self.data.weight)
        linear = family.scores(z, self._y, columns)
        linear = columns * family.slope(z, self._y) if linear is None else linear
        return namespace(linear, own).vstack([linear, own.scores])

    def leverages(self, theta: Theta, inverse: Array, expected: bool) -> Array:
        raise no_leverages()

    def deviances(self, losses: Array) -> Array:
        """The model with no columns has its own best numbers."""
        weight, least = self.data.weight, self.model.family.least_loss(self._y)
        profile = self.joint.family.on(self._y, weight)
        null = profile.loss(null_predictor(profile, self.data, self.joint.intercept), self._y)
        return 2 * (namespace(null, losses).stack([losses, null[0]]) - least) @ weight

    def live(self, theta: Theta) -> Theta:
        return [*super().live(theta[:-1]), self._own < np.inf]

    def undetermined(self) -> Array:
        return raveled([super().undetermined(), self._own == np.inf])

    @property
    def _own(self) -> Array:
        return raveled([np.zeros(0, self.data.weight.dtype), *self.joint.init[2:]])

    @property
    def _units(self) -> Array:
        """The derivatives of its own numbers in their coordinates."""
        own = self._own
        return namespace(own).where((own < np.inf) & self.joint.family.positive, own, 1)


@frozen
class KinkedDensity(LinearDensity):
    """The family's curvature is an estimate of the expected one. Some subgradient is always 0."""

    @staticmethod
    def of(model: BoundLinear, data: Data, likelihood: Likelihood) -> "KinkedDensity":
        whole = LinearDensity.of(model, data, likelihood)
        family = dataclasses.replace(model.family.on(whole._y, data.weight), count=whole.n)  # type: ignore[type-var]
        return recast(whole, KinkedDensity, model=dataclasses.replace(model, family=family))

    def loss_derivatives(self, theta: Theta, expected: bool) -> Derivatives:
        curvature = self.model.family.curvature(self._predictor(theta), self._y)
        hessian = hessian_of(self.design, self.data.weight, curvature, None)[0, :, 0]
        gradient = -self.penalty_derivatives(theta).gradient
        return Derivatives(gradient, hessian[self._order][:, self._order])

    def leverages(self, theta: Theta, inverse: Array, expected: bool) -> Array:
        raise no_leverages()
