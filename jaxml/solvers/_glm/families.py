"""The likelihoods of generalised linear models, with the derivatives that the solvers need.

Solvers keep the rows last: the linear predictor `z` has shape `(..., outputs, n)`, and `y` has
shape `(columns, n)`.
"""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy import special

from jaxml import likelihoods, losses
from jaxml._core.contracts import LOG_LOSS
from jaxml._core.status import Status
from jaxml._math.output import Kind
from jaxml._runtime.trees import frozen, static


class Family(abc.ABC):
    """A loss of the linear predictor.

    Attributes:
        kind: What the `output` of the linear predictor means.
        shape: The shape of one row's linear predictor.
        loss_name: As in `Bound`, and so are `loss_identity` and `deviance`.
        takes_zeros: Whether a `y` of 0 is safe in the rows that have no weight.
    """

    kind: ClassVar[Kind]
    loss_name: ClassVar[str]
    loss_identity: ClassVar[Any] = None
    deviance: ClassVar[str | None] = None
    takes_zeros: ClassVar[bool] = True
    shape: tuple[int, ...] = ()

    def output(self, z: jax.Array) -> jax.Array:
        """The raw output, for a link that no `Kind` names."""
        return z

    def output_loss(self, output: jax.Array, y: jax.Array) -> jax.Array:
        """`loss`, given the raw output."""
        return self.loss(output, y)

    @property
    def outputs(self) -> int:
        """How many linear predictors a row has."""
        return math.prod(self.shape)

    @property
    def limit_status(self) -> Status:
        """The status of a fit whose best intercept is infinite."""
        return Status.CLASS_ABSENT if self.kind.startswith("logit") else Status.NO_OPTIMUM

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
    kind, loss_name, deviance = "mean", "half squared error", "normal"
    shape: tuple[int, ...] = static(default=())

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return losses.squared_error(z, y).reshape(len(z), -1).sum(axis=1) / 2

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return z - jnp.broadcast_to(y, z.shape)


@frozen
class Bernoulli(Family):
    kind, loss_name, deviance = "logit", LOG_LOSS, "bernoulli"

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
    kind, loss_name = "logits", LOG_LOSS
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
    kind, loss_name, deviance = "log_mean", "log loss of counts", "poisson"

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return -likelihoods.poisson(y, z)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.exp(z) - jnp.broadcast_to(y, z.shape)

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.log(y @ weight) - jax.nn.logsumexp(offset, axis=1, b=weight[None])


@frozen
class Binomial(Family):
    """`y` holds successes and failures, or is one column of 0 and 1."""

    kind, loss_name, deviance = "logit", LOG_LOSS, "bernoulli"

    def output_loss(self, output: jax.Array, y: jax.Array) -> jax.Array:
        if y.ndim == 1:
            return losses.binary_cross_entropy(output, y)
        return -likelihoods.binomial(y[:, 0], y.sum(axis=1), output)

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return self.output_loss(self.output(z), y)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        successes, failures = self._counts(y, z)
        return failures / (1 + jnp.exp(-z)) - successes / (1 + jnp.exp(z))

    def curvature(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return sum(self._counts(y, z))[None] * Bernoulli().curvature(z, y)  # type: ignore[index]

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        successes, failures = (count @ weight for count in self._counts(y, offset))
        return self._link(successes, failures) - offset @ weight

    def _link(self, successes: jax.Array, failures: jax.Array) -> jax.Array:
        return jnp.log(successes / failures)

    def _counts(self, y: jax.Array, like: jax.Array) -> list[jax.Array]:
        y = y.astype(like.dtype)
        return [jnp.broadcast_to(a, like.shape) for a in (y if len(y) == 2 else (y, 1 - y))]


def _hazard(z: jax.Array) -> jax.Array:
    """The standard normal's density at `z` over its mass beyond `z`."""
    return math.sqrt(2 / math.pi) / special.erfcx(z / math.sqrt(2))


def probit_logit(z: jax.Array) -> jax.Array:
    """The log-odds of the probability `ndtr(z)`."""
    size = jnp.where(z < 0, -z, z)
    log_tail = jnp.log(special.erfcx(size / math.sqrt(2)) / 2) - size**2 / 2
    return jnp.where(z < 0, -1, 1) * (jnp.log1p(-jnp.exp(log_tail)) - log_tail)


@frozen
class Probit(Binomial):
    def output(self, z: jax.Array) -> jax.Array:
        return probit_logit(z)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        successes, failures = self._counts(y, z)
        if len(y) == 1:
            sign = failures - successes
            return sign * _hazard(sign * z)
        return failures * _hazard(z) - successes * _hazard(-z)

    def curvature(self, z: jax.Array, y: jax.Array) -> jax.Array:
        def of_failure(z: jax.Array) -> jax.Array:
            return jnp.clip(_hazard(z) * (_hazard(z) - z), 0, 1)

        successes, failures = self._counts(y, z)
        return (failures * of_failure(z) + successes * of_failure(-z))[None]

    def _link(self, successes: jax.Array, failures: jax.Array) -> jax.Array:
        rarer = special.ndtri(jnp.minimum(successes, failures) / (successes + failures))
        return jnp.where(successes < failures, rarer, -rarer)


@frozen
class Gamma(Family):
    kind, loss_name, deviance = "log_mean", "half gamma deviance", "gamma"
    takes_zeros = False

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        excess = jnp.log(y) - z
        return jnp.expm1(excess) - excess

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return 1 - jnp.broadcast_to(y, z.shape) * jnp.exp(-z)

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(jnp.log(y) - offset, axis=1, b=weight[None])


@frozen
class NegativeBinomial(Family):
    # The loss is the whole negative log-likelihood, on one scale at every concentration.
    kind, loss_name = "log_mean", Poisson.loss_name
    concentration: Any

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return -likelihoods.negative_binomial(y, z, self.concentration)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        odds = jnp.exp(z) / self.concentration
        return self.concentration / (1 + 1 / odds) - jnp.broadcast_to(y, z.shape) / (1 + odds)

    def curvature(self, z: jax.Array, y: jax.Array) -> jax.Array:
        logit = z - jnp.log(self.concentration)
        return (y + self.concentration)[None] * Bernoulli().curvature(logit, y)

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        return Poisson().baseline(y, weight, offset)
