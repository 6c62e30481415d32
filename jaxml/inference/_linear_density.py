"""The density of a generalised linear model, in the coefficients of standardised columns."""

import dataclasses

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._data.designs import Design
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, stop_gradient
from jaxml._math.output import Output
from jaxml._math.special import HALF_LOG_TWO_PI, stirling_error
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import rows_last
from jaxml.inference._density import (
    Density,
    Derivatives,
    Likelihood,
    Theta,
    no_leverages,
    raveled,
    unknown_mean,
)
from jaxml.inference._linear_derivatives import curvature_of, hessian_of, null_predictor, slope_of
from jaxml.inference._weights import observations, precisions
from jaxml.models._linear.bound import BoundLinear
from jaxml.penalties._norms import L2

# A logit this far below the others has probability 0 and, unlike -inf, finite derivatives.
_UNDERFLOW = 1000


def _contrasts(present: Array, dtype: np.dtype) -> Array:
    """Helmert's orthonormal rows, which span the vectors over the present classes that sum to 0.

    Each absent class leaves a row of zeros.
    """
    xp, classes = namespace(present), len(present)
    earlier = np.tri(classes - 1, classes, dtype=dtype) * present[None]
    own = np.eye(classes - 1, classes, 1, dtype=dtype) * earlier.sum(axis=1, keepdims=True)
    rows = (earlier - own) * present[1:, None]
    return rows / xp.sqrt(xp.maximum((rows**2).sum(axis=1, keepdims=True), 1))


@frozen
class LinearDensity(Density):
    """`theta` is a matrix of coefficients and, if there is one, a vector of intercepts.

    Softmax logits sum to 0, so their coordinates are contrasts. The derivatives are for a smooth
    penalty, with which the coefficients and the intercepts share one basis.

    Attributes:
        design: A column of ones, then the standardised columns.
        present: False for each class of a softmax that has probability 0.
    """

    model: BoundLinear
    data: Data
    scaling: Scaling
    design: Design
    present: Array
    likelihood: Likelihood = static()

    @staticmethod
    def likelihood_of(model: BoundLinear, data: Data, weight_kind: str) -> Likelihood:
        """What the model's losses mean."""
        family = model.family
        scale_shape = family.shape if family.noise == "normal" else ()
        return Likelihood(family.noise, weight_kind, family.loss_factor, scale_shape)

    @staticmethod
    def of(model: BoundLinear, data: Data, likelihood: Likelihood) -> "LinearDensity":
        """The density, on either namespace."""
        scaling = model.scaling(data)
        data = data.masked() if is_traced(data) or not data.weight.all() else data
        design = data.x.standardized(scaling.center, scaling.factor)
        present = np.ones(model.family.outputs, bool)
        return LinearDensity(model, data, scaling, design, present, likelihood)

    def initial(self) -> Coefficients:
        x, shape = self.data.x, self.model.family.shape
        zeros = (np.zeros(each, self.data.weight.dtype) for each in ((x.shape[1], *shape), shape))
        return self.model.init or Coefficients(*zeros)

    def params(self, theta: Theta) -> Coefficients:
        working, shape = self._working(theta), self.model.family.shape
        coef = working[1:] / self.scaling.scale[:, None]
        intercept = working[0] - self.scaling.center @ coef
        return Coefficients(coef.reshape(len(coef), *shape), intercept.reshape(shape))

    def coordinates(self, params: Coefficients) -> Theta:
        coef = params.coef.reshape(len(params.coef), self.model.family.outputs)
        level = namespace(self.present, params).where(self.present, params.intercept.reshape(-1), 0)
        level = level + self.scaling.center @ coef
        theta = [coef * self.scaling.scale[:, None], level][: 1 + self.model.intercept]
        return [a @ basis.T for a, basis in zip(theta, self._bases(), strict=False)]

    def jacobian(self, theta: Theta) -> Array:
        xp, factor, dtype = namespace(theta), self.scaling.factor, self.data.weight.dtype
        coef = np.eye(len(factor), len(self._order), dtype=dtype) * factor[:, None]
        level = np.eye(1, len(self._order), len(factor), dtype=dtype)
        by_column = xp.concatenate([coef, level - self.scaling.center[None] @ coef])
        return xp.kron(by_column, self._bases()[0].T)

    def log_jacobian(self, theta: Theta) -> Array:
        logs = namespace(self.scaling).log(self.scaling.scale)
        return -(self.live(theta)[0] * logs[:, None]).sum()

    def losses(self, theta: Theta) -> Array:
        losses = self.likelihood.factor * self.model.family.loss(self._predictor(theta), self._y)
        return losses.T if self.likelihood.scale_shape else losses.sum(axis=0)

    def loss_derivatives(self, theta: Theta, expected: bool) -> Derivatives:
        family, z, basis = self.model.family, self._predictor(theta), self._bases()[0]
        weight, order = self.likelihood.factor * self.data.weight, self._order
        curvature = family.information(z, self._y) if expected else curvature_of(family, z, self._y)
        if curvature is None:
            raise unknown_mean()
        slopes = basis @ slope_of(family, z, self._y) * weight[None]
        gradient = self.design.transpose_times(slopes.T)[order].ravel()
        hessian = hessian_of(self.design, weight, curvature, family.coupling(z, self._y))
        hessian = hessian.transpose(1, 3, 0, 2)[order][:, order]
        if family.shift_invariant:
            hessian = basis[None, None] @ hessian @ basis.T[None, None]
        return Derivatives(gradient, hessian.swapaxes(1, 2).reshape(gradient.size, gradient.size))

    def scores(self, theta: Theta) -> Array:
        slopes = self._bases()[0] @ slope_of(self.model.family, self._predictor(theta), self._y)
        columns = self.design.dense().T[self._order]
        scores = columns[:, None] * (self.likelihood.factor * slopes)[None]
        return scores.reshape(-1, len(self.data.weight))

    def penalty(self, theta: Theta) -> Array:
        unit = self.scaling.unit(self.model.standardize)
        return self.likelihood.factor * self.model.shrinkage_of(self.params(theta).coef, unit)

    def penalty_derivatives(self, theta: Theta) -> Derivatives:
        xp = namespace(theta)
        ridge = self.likelihood.factor * xp.reshape(self.model.shrinkage.ridge(), (-1, 1))
        ridge = self._penalised(self._penalised(ridge * self.live(theta)[0]))
        diagonal = raveled([ridge.astype(theta[0].dtype), *map(xp.zeros_like, theta[1:])])
        hessian, factor = xp.diag(diagonal), self.scaling.factor
        if (form := self.model.shrinkage.form()) is not None:
            outputs = xp.diag(self._bases()[0].any(axis=1).astype(form.dtype))
            form = xp.kron(self.likelihood.factor * form * xp.outer(factor, factor), outputs)
            hessian = hessian + xp.pad(form, (0, len(hessian) - len(form)))
        return Derivatives(hessian @ raveled(theta), hessian)

    def log_prior(self, theta: Theta, scale: Array) -> Array:
        """The penalty over the dispersion, normalised. At any scale, its mode is the fit's."""
        xp, penalty, coef = namespace(theta, scale), self.model.shrinkage, self._penalised(theta[0])
        if penalty.form() is not None:
            return self._normal_log_prior(theta, scale)
        penalty = L2(penalty.ridge()) if penalty.smooth else penalty
        precision = xp.broadcast_to(self.likelihood.factor / scale**2, coef.shape)
        logs = penalty.log_prior(coef[..., None], precision[..., None])[..., 0]
        if self.model.standardize:
            logs = logs + (penalty.confines() * xp.log(self.scaling.unit(True))[None]).T
        return xp.where(self.live(theta)[0], logs, 0).sum()

    def _normal_log_prior(self, theta: Theta, scale: Array) -> Array:
        """That of a quadratic form and a ridge, which is flat in the directions that they miss."""
        xp, penalty, varies = namespace(theta, scale), self.model.shrinkage, self.scaling.varies
        ridge = penalty.ridge() * self.scaling.unit(self.model.standardize) ** 2
        matrix = (penalty.form() + xp.diag(ridge)) * xp.outer(varies, varies)
        values, coef = xp.linalg.eigvalsh(matrix), theta[0] * self.scaling.factor[:, None]
        proper = values > len(values) * xp.finfo(values.dtype).eps * values[-1]
        precision = xp.broadcast_to(self.likelihood.factor / scale**2, coef.shape[1:])
        logs = xp.log(xp.outer(xp.where(proper, values, 1), precision)) / 2 - HALF_LOG_TWO_PI
        counted = proper[:, None] & self._bases()[0].any(axis=1)[None]
        return (
            xp.where(counted, logs, 0).sum() - (coef * (matrix @ coef)).sum(axis=0) @ precision / 2
        )

    def leverages(self, theta: Theta, inverse: Array, expected: bool) -> Array:
        family, z = self.model.family, self._predictor(theta)
        if family.shift_invariant or (family.outputs > 1 and not family.least_squares):
            raise no_leverages()
        curvature = family.information(z, self._y) if expected else curvature_of(family, z, self._y)
        columns, own = self.design.dense()[:, self._order], np.s_[:: family.outputs]
        reach = ((columns @ inverse[own, own]) * columns).sum(axis=1)
        return self.likelihood.factor * curvature[0] * reach  # type: ignore[index]

    def deviances(self, losses: Array) -> Array | None:
        family, weight = self.model.family, self.data.weight
        if (least := family.least_loss(self._y)) is None:
            return None
        null = (
            family.loss(null_predictor(family, self.data, self.model.intercept), self._y) @ weight
        )
        null = (
            null.reshape(self.likelihood.scale_shape) if self.likelihood.scale_shape else null.sum()
        )
        return 2 * (
            namespace(null, losses).stack([weight @ losses, null])
            - (weight @ least[0].astype(weight.dtype))
        )

    def row_log_likelihoods(self, losses: Array, scale: Array) -> Array:
        if self.likelihood.noise != "gamma":
            return super().row_log_likelihoods(losses, scale)
        xp, kind, weight = namespace(losses), self.likelihood.weight_kind, self.data.weight
        shape = precisions(kind, weight) / scale**2
        at_mean = xp.log(shape) / 2 - HALF_LOG_TWO_PI - stirling_error(shape) - xp.log(self.data.y)
        return observations(kind, weight) * (at_mean - shape * losses)

    def pearson(self, theta: Theta, losses: Array) -> Array:
        family = self.model.family
        if family.noise == "normal" or family.outputs > 1:
            return super().pearson(theta, losses)
        z = self._predictor(theta)
        if family.noise == "gamma":
            return (self.data.y / Output(family.kind, family.output(z[0])).mean - 1) ** 2
        if (variance := family.information(z, self._y)) is None:
            return super().pearson(theta, losses)
        slope = slope_of(family, z, self._y)
        return (slope**2 / namespace(slope).where(slope == 0, 1, variance))[0]

    def at(self, params: Coefficients) -> "LinearDensity":
        if not self.model.family.shift_invariant:
            return self
        return dataclasses.replace(self, present=params.intercept != -np.inf)

    def live(self, theta: Theta) -> Theta:
        slopes, levels = (basis.any(axis=1) for basis in self._bases())
        return [self.scaling.varies[:, None] & slopes[None], levels][: len(theta)]

    def nullity(self, rank: Array | None) -> Array | None:
        if rank is None:
            return None
        outputs = self._bases()[1].any(axis=1).sum()
        return (self.model.intercept + self.scaling.varies.sum() - rank) * outputs

    def undetermined(self) -> Array:
        outputs = self._bases()[1].any(axis=0)
        coef = (self.scaling.varies | self.scaling.held)[:, None] & outputs[None]
        return ~raveled([coef, outputs | (not self.model.intercept)])

    @property
    def constants(self) -> Array:
        scaling = stop_gradient(self.scaling)
        return namespace(scaling).where(scaling.varies | scaling.held, np.nan, scaling.center)

    @property
    def _y(self) -> Array:
        return rows_last(self.data.y)

    @property
    def _order(self) -> np.ndarray:
        """The design's columns in the order of `theta`."""
        p = self.design.shape[1]
        return np.arange(1, p + self.model.intercept) % p

    def _bases(self) -> list[Array]:
        """The rows that turn the coefficients' and the intercepts' coordinates into outputs."""
        family, dtype = self.model.family, self.data.weight.dtype
        identity = np.eye(family.outputs, dtype=dtype)
        if not family.shift_invariant:
            return [identity, identity]
        contrasts = _contrasts(self.present, dtype)
        # Unlike a normal prior, a Laplace prior does not factor into contrasts and their mean.
        return [contrasts if self.model.shrinkage.smooth else identity, contrasts]

    def _working(self, theta: Theta) -> Array:
        """The design's coefficients, shape `(1 + d, outputs)`."""
        xp, (slopes, levels) = namespace(self.scaling, theta), self._bases()
        level = theta[1] @ levels if self.model.intercept else xp.zeros_like(levels[0])
        coef = xp.where(self.scaling.varies[:, None], theta[0], 0) @ slopes
        return xp.concatenate([level[None], coef])

    def _penalised(self, coef: Array) -> Array:
        """Working coefficients on the scale that is penalised."""
        coef = namespace(self.scaling, coef).where(self.scaling.varies[:, None], coef, 0)
        return coef * (self.scaling.unit(self.model.standardize) / self.scaling.scale)[:, None]

    def _predictor(self, theta: Theta) -> Array:
        """The linear predictor, shape `(outputs, n)`."""
        z = self.design.times(self._working(theta)).T
        z = z if self.data.offset is None else z + rows_last(self.data.offset)
        if not self.model.family.shift_invariant:
            return z
        lowest = stop_gradient(z.min(axis=0, keepdims=True))
        return namespace(z).where(self.present[:, None], z, lowest - _UNDERFLOW)
