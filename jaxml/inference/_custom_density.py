"""The density of a model that the user wrote, which JAX differentiates."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxml._data.rows import Data
from jaxml._math.arrays import Array
from jaxml._objective.linear import RowGradients
from jaxml._runtime.params import Parts
from jaxml._runtime.trees import frozen, static
from jaxml.inference._density import (
    NO_FISHER,
    Density,
    Derivatives,
    Likelihood,
    Theta,
    fitted,
    raveled,
    refilled,
    unraveled,
)
from jaxml.models._custom.staged import BoundCustom

# How many directions are differentiated together, which bounds the memory that it takes.
_AXES_AT_ONCE = 16


def _partials(function: Callable[[Theta], Array], theta: Theta) -> Array:
    """A vector function's derivative in each coordinate, shape `(coordinates, values)`."""
    point = raveled(theta)
    product = jax.linearize(lambda point: function(unraveled(point, theta)), point)[1]
    batches = -(-point.size // _AXES_AT_ONCE)
    width = -(-point.size // batches)
    axes = jnp.eye(batches * width, point.size, dtype=point.dtype).reshape(batches, width, -1)
    return jax.lax.map(jax.vmap(product), axes).reshape(batches * width, -1)[: point.size]


def _gradient(function: Callable[[Theta], Array]) -> Callable[[Theta], Array]:
    return lambda theta: raveled(jax.grad(function)(theta))


@frozen
class CustomDensity(Density[Parts]):
    """A loss that the user wrote is a negative log-likelihood, as `models.custom` says."""

    model: BoundCustom
    data: Data
    start: Parts
    likelihood: Likelihood = static()

    def params(self, theta: Theta) -> Parts:
        return refilled(self.start, self.model.space.constrain(list(map(jnp.asarray, theta))))

    def coordinates(self, params: Parts) -> Theta:
        return self.model.space.unconstrain(params.free)

    def jacobian(self, theta: Theta) -> Array:
        return _partials(lambda theta: raveled(fitted(self.params(theta))), theta).T

    def log_jacobian(self, theta: Theta) -> Array:
        return self.model.space.log_jacobian(list(map(jnp.asarray, theta)))

    def losses(self, theta: Theta) -> Array:
        return self.likelihood.factor * self.model.losses(self._outputs(theta), self.data)

    def derivatives(self, theta: Theta, expected: bool) -> Derivatives:
        curved, slope = self._at_mean(theta) if expected else self, _gradient(self.penalty)
        prior, gradient = _partials(slope, theta), _gradient(self._loss)(theta) + slope(theta)
        return Derivatives(gradient, _partials(_gradient(curved._loss), theta) + prior, prior)

    def scores(self, theta: Theta) -> RowGradients:
        return RowGradients(_partials(self.losses, theta))

    def penalty(self, theta: Theta) -> Array:
        return self.likelihood.factor * self.model.penalty(self.params(theta), self.data)

    def log_prior(self, theta: Theta, scale: Array) -> Array:
        return -self.model.functions.penalty(self.params(theta))

    def constrained(self, theta: Theta) -> Theta:
        pairs = zip(self.model.space.each, theta, strict=True)
        return [rule.bounded(jnp.asarray(a)) for rule, a in pairs]

    def idle(self, theta: Theta, objective: Derivatives, magnitude: Array) -> tuple[Array, Array]:
        """A parameter that the model ignores is flat far away too."""
        point, constrained = raveled(theta), raveled(self.constrained(theta))
        flat = (objective.gradient == 0) & (objective.hessian == 0).all(axis=0)
        shift = jnp.sqrt(jnp.arange(2, point.size + 2, dtype=point.dtype)) % 1 + 0.3
        far = jnp.where(constrained, 0, point * (1 + shift)) + shift
        moved = unraveled(jnp.where(flat, far, point), theta)
        change = self.data.weight @ abs(self.losses(moved) - self.losses(theta))
        change += abs(self.penalty(moved) - self.penalty(theta))
        return flat, ~flat.any() | (change <= 10 * jnp.finfo(point.dtype).eps * magnitude)

    def has_kink(self, theta: Theta) -> Array:
        """Whether the slope jumps at 0: halving a gap there would halve a smooth change."""
        point, free = raveled(theta), ~raveled(self.constrained(theta))

        def slope_at(gap: Array) -> Array:
            return _gradient(self.penalty)(unraveled(jnp.where(free, gap, point), theta))

        slopes = jax.lax.map(slope_at, jnp.array([1e-12, -1e-12, 2e-12, -2e-12], point.dtype))
        narrow, wide = slopes[0] - slopes[1], slopes[2] - slopes[3]
        visible = narrow > 100 * jnp.finfo(point.dtype).eps * jnp.abs(slopes[0])
        return jnp.any(free & visible & (narrow > 0.9 * wide))

    def _outputs(self, theta: Theta) -> jax.Array:
        return self.model.outputs(self.params(theta), self.data)

    def _loss(self, theta: Theta) -> Array:
        return self.data.weight @ self.losses(theta)

    def _at_mean(self, theta: Theta) -> "CustomDensity":
        """The density with each target at its fitted mean, where the Hessian is Fisher's."""
        if self.likelihood.noise != "normal":
            raise ValueError(NO_FISHER)
        data = dataclasses.replace(self.data, y=self._outputs(theta))
        return dataclasses.replace(self, data=data)
