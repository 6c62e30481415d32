"""The density of a generalised linear model, in the coefficients of standardised columns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import likelihoods
from jaxml._core.coefficients import Coefficients
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.output import Output
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import rows_last
from jaxml.inference._density import CustomDensity, Density, Theta, unknown_mean
from jaxml.inference._weights import observations, precisions
from jaxml.models._linear.bound import BoundLinear

# A logit this far below the others has probability 0 and, unlike -inf, finite derivatives.
_UNDERFLOW = 1000


def density_of(model: Any, data: Data, weight_kind: str) -> Density:
    """The density of a bound linear or custom model."""
    if isinstance(model, BoundLinear):
        scaling = Scaling.of(data.x, data.weight, model.intercept)
        present = np.ones(model.family.outputs, bool)
        return LinearDensity(model, data.masked(), scaling, present, weight_kind)
    return CustomDensity(model, data.masked(), model.initial(data, fixed_key()), weight_kind)


def _contrasts(present: jax.Array, dtype: Any) -> jax.Array:
    """Helmert's orthonormal rows, which span the vectors over the present classes that sum to 0.

    Each absent class leaves a row of zeros.
    """
    classes = len(present)
    earlier = np.tri(classes - 1, classes, dtype=dtype) * present[None]
    own = np.eye(classes - 1, classes, 1, dtype=dtype) * earlier.sum(axis=1, keepdims=True)
    rows = (earlier - own) * present[1:, None]
    return rows / jnp.sqrt(jnp.maximum(jnp.sum(rows**2, axis=1, keepdims=True), 1))


@frozen
class LinearDensity(Density):
    """`theta` is a matrix of coefficients and, if there is one, a vector of intercepts.

    Softmax logits sum to 0, so their coordinates are contrasts.

    Attributes:
        present: False for each class of a softmax that has probability 0.
    """

    model: BoundLinear
    data: Data
    scaling: Scaling
    present: Any
    weight_kind: str = static()

    @property
    def noise(self) -> str:
        return self.model.family.noise

    @property
    def factor(self) -> float:
        return 0.5 if not self.model.family.convex and self.noise == "normal" else 1.0

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return self.model.family.shape if self.noise == "normal" else ()

    def params(self, theta: Theta) -> Coefficients:
        slopes, level = self._working(theta)
        coef, shape = slopes / self.scaling.scale[:, None], self.model.family.shape
        intercept = level - self.scaling.center @ coef
        return Coefficients(coef.reshape(len(coef), *shape), intercept.reshape(shape))

    def coordinates(self, params: Coefficients) -> Theta:
        coef = params.coef.reshape(len(params.coef), self.model.family.outputs)
        level = jnp.where(self.present, params.intercept.reshape(-1), 0)
        level += self.scaling.center @ coef
        theta = [coef * self.scaling.scale[:, None], level][: 1 + self.model.intercept]
        return [a @ basis.T for a, basis in zip(theta, self._bases(), strict=False)]

    def log_jacobian(self, theta: Theta) -> jax.Array:
        return -jnp.sum(self.live(theta)[0] * jnp.log(self.scaling.scale)[:, None])

    def losses(self, theta: Theta, data: Data) -> jax.Array:
        z = self._predictor(theta)
        if self.scale_shape:
            return (z - data.y) ** 2 / 2
        return self.factor * self.model.family.row_losses(z, data.y)

    def penalty(self, theta: Theta) -> jax.Array:
        return self.factor * self.model.shrinkage_of(self._penalised(theta) @ self._bases()[0])

    def log_prior(self, theta: Theta, scale: jax.Array) -> jax.Array:
        """The penalty over the dispersion, normalised. At any scale, its mode is the fit's."""
        model, coef = self.model, self._penalised(theta)
        precision = jnp.broadcast_to(self.factor / scale**2, coef.shape)
        logs = model.shrinkage.log_prior(coef[..., None], precision[..., None])[..., 0]
        proper = self.live(theta)[0] & jnp.reshape(model.shrinkage.confines(), (-1, 1))
        stretch = model.standardize * jnp.log(self.scaling.scale)[:, None]
        return jnp.sum(jnp.where(proper, stretch + logs, 0))

    def log_likelihood(self, theta: Theta, scale: jax.Array, losses: jax.Array) -> jax.Array:
        if self.noise != "gamma":
            return super().log_likelihood(theta, scale, losses)
        kind, weight = self.weight_kind, self.data.weight
        z, shape = self._predictor(theta), precisions(kind, weight) / scale**2
        logs = likelihoods.gamma(self.data.y * jnp.exp(-z), shape, shape) - z
        return observations(kind, weight) @ logs

    def expected(self, theta: Theta) -> Data:
        family, y = self.model.family, self.data.y
        if not family.convex and self.noise != "normal":
            raise unknown_mean()
        if family.shift_invariant:
            return self.data  # With the canonical link, the Hessian does not depend on y.
        output = family.output(self._predictor(theta))
        mean = output if self.noise == "normal" else Output(family.kind, output).mean
        if family.kind == "logit" and y.ndim == 2:
            mean = y.sum(axis=1, keepdims=True) * jnp.stack([mean, jax.nn.sigmoid(-output)], 1)
        return dataclasses.replace(self.data, y=mean)

    def pearson(self, theta: Theta) -> jax.Array:
        family = self.model.family
        if self.noise == "normal" or not family.convex or family.shift_invariant:
            return super().pearson(theta)
        z = self._predictor(theta)[None]
        y, mean = (rows_last(data.y) for data in (self.data, self.expected(theta)))
        slope, variance = family.slope(z, y)[0], family.curvature(z, mean)[0]
        return slope**2 / jnp.where(slope == 0, 1, variance)

    def constrained(self, theta: Theta) -> Theta:
        return [jnp.zeros(a.shape, bool) for a in theta]

    def at(self, params: Coefficients) -> "LinearDensity":
        if not self.model.family.shift_invariant:
            return self
        return dataclasses.replace(self, present=params.intercept != -jnp.inf)

    def nullity(self, theta: Theta, rank: Any) -> Any:
        if rank is None:
            return None
        outputs = self._bases()[1].any(axis=1).sum()
        return (self.model.intercept + self.scaling.varies.sum() - rank) * outputs

    def undetermined(self) -> jax.Array:
        outputs = self._bases()[1].any(axis=0)
        coef = self.scaling.varies[:, None] & outputs[None]
        return ~jnp.append(coef, outputs | (not self.model.intercept))

    @property
    def constants(self) -> jax.Array:
        return jnp.where(self.scaling.varies, jnp.nan, jax.lax.stop_gradient(self.scaling.center))

    def live(self, theta: Theta) -> Theta:
        slopes, levels = (jnp.any(basis != 0, axis=1) for basis in self._bases())
        return [self.scaling.varies[:, None] & slopes[None], levels][: len(theta)]

    def _bases(self) -> list[Any]:
        """The rows that turn the coefficients' and the intercepts' coordinates into outputs."""
        family, dtype = self.model.family, self.data.x.dtype
        identity = np.eye(family.outputs, dtype=dtype)
        if not family.shift_invariant:
            return [identity, identity]
        contrasts = _contrasts(self.present, dtype)
        # Unlike a normal prior, a Laplace prior does not factor into contrasts and their mean.
        return [contrasts if self.model.shrinkage.smooth else identity, contrasts]

    def _working(self, theta: Theta) -> tuple[jax.Array, jax.Array]:
        slopes, levels = self._bases()
        level = theta[1] @ levels if self.model.intercept else jnp.zeros_like(levels[0])
        return jnp.where(self.scaling.varies[:, None], theta[0], 0) @ slopes, level

    def _penalised(self, theta: Theta) -> jax.Array:
        coef = jnp.where(self.scaling.varies[:, None], theta[0], 0)
        return coef if self.model.standardize else coef / self.scaling.scale[:, None]

    def _predictor(self, theta: Theta) -> jax.Array:
        slopes, level = self._working(theta)
        z = self.scaling.columns(self.data.x) @ slopes + level[None]
        z = z.reshape(len(z), *self.model.family.shape)
        z = z if self.data.offset is None else z + self.data.offset
        if not self.model.family.shift_invariant:
            return z
        lowest = jax.lax.stop_gradient(z.min(axis=1, keepdims=True))
        return jnp.where(self.present[None], z, lowest - _UNDERFLOW)
