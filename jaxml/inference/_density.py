"""A model's likelihood and prior as functions of unconstrained coordinates, `theta`."""

import abc
import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxml._data.rows import Data
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._runtime.params import Parts
from jaxml._runtime.trees import frozen, static
from jaxml.families._custom import NOISES
from jaxml.inference._weights import log_root_precision, observations
from jaxml.models._custom.staged import BoundCustom

Theta = list[jax.Array]


def fitted(params: Any) -> list[Any]:
    """The arrays that were fitted, among a solver's parameters."""
    return params.free if isinstance(params, Parts) else list(params)


def refilled(params: Any, arrays: list[Any]) -> Any:
    """A solver's parameters with other arrays in place of the `fitted` ones."""
    if isinstance(params, Parts):
        return dataclasses.replace(params, free=list(arrays))
    return type(params)(*arrays)


class Density(abc.ABC):
    """The objective times `factor` is the negative log-posterior at a dispersion of 1.

    Attributes:
        data: The rows, masked.
        weight_kind: What their weights mean.
    """

    data: Data
    weight_kind: str

    @property
    @abc.abstractmethod
    def noise(self) -> str:
        """What kind of likelihood the loss is.

        It is `"normal"` or `"gamma"` with a scale that can be estimated, `"unknown"` with one that
        must be given, `"fixed"` with none, and `"none"` for a loss that is no likelihood.
        """

    @property
    def takes_precisions(self) -> bool:
        """Whether a weight on a row's loss divides its variance, as in an exponential family."""
        return True

    @property
    def n(self) -> jax.Array:
        """How many observations share one noise scale."""
        return self.per_row * observations(self.weight_kind, self.data.weight).sum()

    @property
    def factor(self) -> float:
        return 1.0

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of the noise scale: several linear targets each have their own."""
        return ()

    @property
    def per_row(self) -> int:
        """How many observations in each row share one noise scale."""
        return 1

    @abc.abstractmethod
    def params(self, theta: Theta) -> Any:
        """The parameters that `Bound.objective` takes."""

    @abc.abstractmethod
    def coordinates(self, params: Any) -> Theta:
        """The inverse of `params`."""

    @abc.abstractmethod
    def log_jacobian(self, theta: Theta) -> jax.Array:
        """The log-determinant of the derivative of `params`."""

    @abc.abstractmethod
    def losses(self, theta: Theta, data: Data) -> jax.Array:
        """Each row's loss times `factor`, shape `(n, *scale_shape)`."""

    @abc.abstractmethod
    def penalty(self, theta: Theta) -> jax.Array:
        """The model's penalty times `factor`."""

    @abc.abstractmethod
    def log_prior(self, theta: Theta, scale: jax.Array) -> jax.Array:
        """The prior density of the user's parameters, constants included. A flat one is 1."""

    @abc.abstractmethod
    def expected(self, theta: Theta) -> Data:
        """The data with each target at its fitted mean, where the Hessian is Fisher's."""

    @abc.abstractmethod
    def constrained(self, theta: Theta) -> Theta:
        """Which coordinates lead to the edge of a constraint."""

    def at(self, params: Any) -> Self:
        """The density without the coordinates that a fit has sent to infinity."""
        return self

    def nullity(self, theta: Theta, rank: Any) -> Any:
        """How many combinations of `live` coordinates are flat, if a fit's rank tells."""
        return None

    def undetermined(self) -> Any:
        """Which of the user's numbers, in one vector, are undetermined for want of a coordinate."""
        return False

    @property
    def constants(self) -> jax.Array | None:
        """For a linear model, the value of each column that does not vary, and NaN for the rest."""
        return None

    def live(self, theta: Theta) -> Theta:
        """Which coordinates have any effect."""
        return [jnp.ones(a.shape, bool) for a in theta]

    def spread(self, scale: jax.Array, theta: Theta) -> Theta:
        """The noise scale that belongs to each coordinate."""
        return [jnp.broadcast_to(scale, a.shape) for a in theta]

    def pearson(self, theta: Theta) -> jax.Array:
        """Each row's squared residual over its variance at a scale of 1, shaped like `losses`."""
        if self.noise != "normal":
            raise ValueError(
                "scale='pearson' needs the variance of y, which only a built-in family with one "
                "output gives. Use robust=True, or give scale a number."
            )
        return 2 * self.losses(theta, self.data)

    def log_likelihood(self, theta: Theta, scale: jax.Array, losses: jax.Array) -> jax.Array:
        """The weighted log-likelihood, constants included, given the `losses` at `theta`."""
        weight = self.data.weight
        loss = jnp.tensordot(weight, losses, 1)
        if self.noise != "normal":
            return -loss / scale**2
        constant = self.per_row * log_root_precision(self.weight_kind, weight)
        return jnp.sum(constant - loss / scale**2 - self.n * (jnp.log(scale) + HALF_LOG_TWO_PI))


@frozen
class CustomDensity(Density):
    """A loss that the user wrote is a negative log-likelihood, as `models.custom` says."""

    model: BoundCustom
    data: Data
    start: Parts
    weight_kind: str = static()

    @property
    def noise(self) -> str:
        return "fixed" if self.model.meaning == "unknown" else NOISES[self.model.meaning]

    @property
    def takes_precisions(self) -> bool:
        if self.model.meaning in ("squares", "likelihood"):
            return True
        # A second output may be a fitted spread, which would take up the weights' units.
        outputs = sum(a.size for a in jax.tree.leaves(self.model.functions.predict.shape))
        return self.data.y is not None and (outputs == 1 or self.model.kind == "logits")

    @property
    def factor(self) -> float:
        return self.per_row / 2 if self.noise == "normal" else 1.0

    @property
    def per_row(self) -> int:
        squares = self.noise == "normal"
        return math.prod(self.model.functions.predict.shape.shape) if squares else 1

    def params(self, theta: Theta) -> Parts:
        return refilled(self.start, self.model.space.constrain(theta))

    def coordinates(self, params: Parts) -> Theta:
        return self.model.space.unconstrain(params.free)

    def log_jacobian(self, theta: Theta) -> jax.Array:
        return self.model.space.log_jacobian(theta)

    def losses(self, theta: Theta, data: Data) -> jax.Array:
        return self.factor * self.model.losses(self.model.outputs(self.params(theta), data), data)

    def penalty(self, theta: Theta) -> jax.Array:
        return self.factor * self.model.penalty(self.params(theta), self.data)

    def log_prior(self, theta: Theta, scale: jax.Array) -> jax.Array:
        return -self.model.penalty(self.params(theta), self.data)

    def expected(self, theta: Theta) -> Data:
        if self.noise != "normal":
            raise unknown_mean()
        return dataclasses.replace(self.data, y=self.model.outputs(self.params(theta), self.data))

    def constrained(self, theta: Theta) -> Theta:
        return [rule.bounded(a) for rule, a in zip(self.model.space.each, theta, strict=True)]


def unknown_mean() -> ValueError:
    return ValueError(
        "information='expected' needs a built-in family, or losses.squared_error as the loss."
    )
