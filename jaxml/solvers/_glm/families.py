"""The likelihoods of generalised linear models, with the derivatives that the solvers need.

Solvers keep the rows last: the linear predictor `z` has shape `(..., outputs, n)`, and `y` has
shape `(columns, n)`.
"""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxml import likelihoods, losses
from jaxml._output import Kind
from jaxml._runtime.trees import frozen, static


class Family(abc.ABC):
    """A loss of the linear predictor.

    Attributes:
        kind: What the linear predictor means.
        shape: The shape of one row's linear predictor.
    """

    kind: ClassVar[Kind]
    shape: tuple[int, ...] = ()

    @property
    def outputs(self) -> int:
        return math.prod(self.shape)

    @abc.abstractmethod
    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """The loss of each row, with the rows first, as users hold them."""

    @abc.abstractmethod
    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """The loss's derivative, shaped like `z`."""

    def curvature(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """The second derivative, shape `(outputs, outputs, n)`, at `z` of shape `(outputs, n)`."""
        return jax.jvp(lambda z: self.slope(z, y), (z,), (jnp.ones_like(z),))[1][None]

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        """A good first intercept, given weights that sum to 1. Infinite where the best one is."""
        return jnp.zeros(self.outputs, weight.dtype)


@frozen
class Gaussian(Family):
    kind = "mean"
    shape: tuple[int, ...] = static(default=())

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return losses.squared_error(z, y).reshape(len(z), -1).sum(axis=1) / 2

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return z - jnp.broadcast_to(y, z.shape)


@frozen
class Bernoulli(Family):
    kind = "logit"

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return losses.binary_cross_entropy(z, y)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        # `sigmoid(z) - y` would round to 0 on the rows that are classified best.
        sign = jnp.broadcast_to(1 - 2 * y.astype(z.dtype), z.shape)
        return sign / (1 + jnp.exp(-sign * z))

    def curvature(self, z: jax.Array, y: jax.Array) -> jax.Array:
        odds = jnp.exp(-jnp.abs(z))
        return (odds / (1 + odds) ** 2)[None]

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        y = y.astype(weight.dtype)
        return jnp.log((y @ weight) / ((1 - y) @ weight)) - offset @ weight


@frozen
class Categorical(Family):
    kind = "logits"
    shape: tuple[int, ...] = static()

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return losses.cross_entropy(z, y)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        own = jnp.broadcast_to(self._one_hot(y), z.shape)
        mass = jnp.exp(z - z.max(axis=-2, keepdims=True))
        others = jnp.where(own, 0, mass).sum(axis=-2, keepdims=True)
        return jnp.where(own, -others, mass) / mass.sum(axis=-2, keepdims=True)

    def curvature(self, z: jax.Array, y: jax.Array) -> jax.Array:
        p = jax.nn.softmax(z, axis=0)
        diagonal = jnp.eye(len(z), dtype=bool)[:, :, None]
        pairs = jnp.where(diagonal, 0, p[:, None] * p[None])
        # Shifting all logits changes nothing. Curvature in that direction keeps the Hessian
        # regular and the coefficients summing to 0.
        live = jnp.isfinite(z)
        gauge = (live[:, None] & live[None]) * pairs.sum((0, 1), keepdims=True) / len(z) ** 2
        return jnp.where(diagonal, pairs.sum(axis=1, keepdims=True), -pairs) + gauge

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        logs = jnp.log(self._one_hot(y).astype(weight.dtype) @ weight) - offset @ weight
        return logs - jnp.mean(logs, where=jnp.isfinite(logs))

    def _one_hot(self, y: jax.Array) -> jax.Array:
        return y == jnp.arange(self.outputs, dtype=y.dtype)[:, None]


@frozen
class Poisson(Family):
    kind = "log_mean"

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return -likelihoods.poisson(y, z)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.exp(z) - jnp.broadcast_to(y, z.shape)

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.log(y @ weight) - jax.nn.logsumexp(offset, axis=1, b=weight[None])
