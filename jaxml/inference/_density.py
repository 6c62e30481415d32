"""A model's likelihood and prior as functions of unconstrained coordinates, `theta`."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from jaxml._core.coefficients import LinearParams
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, Flag, namespace
from jaxml._math.special import HALF_LOG_TWO_PI, stirling_error
from jaxml._objective.elimination import Levels
from jaxml._objective.hessians import Curvature
from jaxml._objective.linear import RowGradients
from jaxml._runtime.params import Parts
from jaxml.inference._span import Span
from jaxml.inference._weights import observations, precisions

Theta = Sequence[Array]
P = TypeVar("P", bound=LinearParams | Parts)

NO_FISHER = (
    "information='expected' needs a built-in family, one with an information method, or "
    "losses.squared_error as the loss. Use information='observed'."
)


def fitted(params: LinearParams | Parts) -> Sequence[Array]:
    """The arrays that were fitted, among a solver's parameters."""
    return params.free if isinstance(params, Parts) else list(params)


def refilled(params: Any, arrays: Sequence[Array]) -> Any:
    """A solver's parameters with other arrays in place of the `fitted` ones."""
    if isinstance(params, Parts):
        return dataclasses.replace(params, free=list(arrays))
    return type(params)(*arrays)


def raveled(arrays: Sequence[Array]) -> Array:
    """Several arrays as one vector."""
    return namespace(arrays).concatenate([array.ravel() for array in arrays])


def unraveled(vector: Array, like: Sequence[Array]) -> list[Array]:
    """The inverse of `raveled`."""
    shapes = [np.shape(array) for array in like]
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [vector[a:b].reshape(s) for a, b, s in zip(ends, ends[1:], shapes, strict=False)]


class Likelihood(NamedTuple):
    """What a model's weighted losses mean. No value in the data changes it.

    Attributes:
        noise: `"normal"` or `"gamma"` with a scale that can be estimated, `"quasi"` with such a
            scale but no constants, `"unknown"` with one that must be given,
            `"fixed"` with none, and `"none"` for a loss that is no likelihood.
        weight_kind: What the weights mean.
        factor: The objective times this is the negative log-posterior at a dispersion of 1.
        scale_shape: The shape of the noise scale: several linear targets each have their own.
        per_row: How many observations in each row share one noise scale.
        takes_precisions: Whether a weight on a row's loss divides its variance, as in an
            exponential family.
    """

    noise: str
    weight_kind: str
    factor: float
    scale_shape: tuple[int, ...] = ()
    per_row: int = 1
    takes_precisions: bool = True

    def size(self, weight: Array) -> Array:
        """How many observations share one noise scale."""
        return self.per_row * observations(self.weight_kind, weight).sum()

    def log_likelihoods(self, losses: Array, scale: Array, data: Data) -> Array:
        """Each row's weighted log-likelihood, constants included, shape `(draws, n)`.

        The `losses` have shape `(draws, targets, n)`, and `scale` has as many axes.
        """
        xp, kind, weight = namespace(losses, scale, data.weight), self.weight_kind, data.weight
        values = -weight[None] * (losses / scale**2).sum(axis=1)
        if self.noise not in ("normal", "gamma"):
            return values
        shape = precisions(kind, weight)[None, None] / scale**2
        logs = xp.log(precisions(kind, weight))[None, None] / 2 - xp.log(scale) - HALF_LOG_TWO_PI
        if self.noise == "gamma":
            logs = logs - stirling_error(shape) - xp.log(data.y)[None, None]
        return values + self.per_row * observations(kind, weight)[None] * logs.sum(axis=1)


class Derivatives(NamedTuple):
    """An objective's derivatives in `raveled` coordinates.

    Attributes:
        prior: The penalty's part of the Hessian.
        curvature: Each row's, if every output's Hessian is the Gram matrix under these weights.
    """

    gradient: Array
    hessian: Array
    prior: Array
    curvature: Curvature | None = None


class Density(abc.ABC, Generic[P]):
    """A model with its rows, which are masked. Losses and penalties include `Likelihood.factor`.

    Attributes:
        start: The parameters that the model was bound with, or else any of the right shapes.
        levels: The coordinates in which the Hessian is block-diagonal, once it is `at` a fit.
        copies: How many targets, interleaved in `theta`, share one Hessian and one Jacobian.
    """

    levels: Levels = Levels()
    copies: int = 1
    data: Data
    start: P
    likelihood: Likelihood

    @property
    def n(self) -> Array:
        """How many observations share one noise scale."""
        return self.likelihood.size(self.data.weight)

    @abc.abstractmethod
    def params(self, theta: Theta) -> P:
        """The parameters that `Bound.objective` takes."""

    @abc.abstractmethod
    def coordinates(self, params: P) -> Theta:
        """The inverse of `params`."""

    @abc.abstractmethod
    def jacobian(self, theta: Theta) -> Array:
        """The derivative of the `fitted` part of `params`, shape `(numbers, coordinates)`."""

    @abc.abstractmethod
    def log_jacobian(self, theta: Theta) -> Array:
        """The log-determinant of the derivative of `params`."""

    @abc.abstractmethod
    def losses(self, theta: Theta) -> Array:
        """Each row's loss, shape `(n, *scale_shape)`."""

    @abc.abstractmethod
    def derivatives(self, theta: Theta, expected: bool) -> Derivatives:
        """For a smooth penalty. If `expected`, the loss's Hessian is Fisher's information."""

    @abc.abstractmethod
    def scores(self, theta: Theta) -> RowGradients:
        """The gradient of each row's loss."""

    @abc.abstractmethod
    def penalty(self, theta: Theta) -> Array:
        """The model's penalty."""

    @abc.abstractmethod
    def log_prior(self, theta: Theta, scale: Array) -> Array:
        """The prior density of the user's parameters, constants included. A flat one is 1."""

    def at(self, params: P, once: bool = False) -> Self:
        """The density in coordinates that suit a fit: without those that it sent to infinity.

        With `once`, the matrices that several targets share are those of one of them.
        """
        return self

    def live(self, theta: Theta) -> Theta:
        """Which coordinates may have any effect."""
        return [np.ones(a.shape, bool) for a in theta]

    def constrained(self, theta: Theta) -> Theta:
        """Which coordinates lead to the edge of a constraint."""
        return [np.zeros(a.shape, bool) for a in theta]

    def idle(self, theta: Theta, objective: Derivatives, magnitude: Array) -> tuple[Array, Flag]:
        """The `raveled` coordinates in which the objective is flat, and whether it always is.

        At a bound or a kink it is flat only nearby. `magnitude` is the total size of its terms.
        """
        return ~raveled(self.live(theta)), np.True_

    def has_kink(self, theta: Theta) -> Array | np.bool_:
        """Whether the penalty turns out not to be smooth."""
        return np.False_

    def nullity(self, rank: Array | None) -> Array | None:
        """How many combinations of `live` coordinates are flat, if a fit's rank tells."""
        return None

    def undetermined(self) -> Flag:
        """Which of the user's numbers, in one vector, are undetermined for want of a coordinate."""
        return np.False_

    @property
    def constants(self) -> Array | None:
        """For a linear model, the value of each column that does not vary, and NaN for the rest."""
        return None

    def pearson(self, theta: Theta, losses: Array) -> Array:
        """Each row's squared residual over its variance at a scale of 1, given the `losses`."""
        if self.likelihood.noise != "normal":
            raise ValueError(
                "scale='pearson' needs the variance of y, which only a family with one output and "
                "an information method gives. Use robust=True, or give scale a number."
            )
        return 2 * losses

    def leverages(self, curvature: Curvature | None, inverse: Array) -> Array:
        """The diagonal of the hat matrix for rows of weight 1, given the inverse Hessian."""
        raise ValueError(
            "robust='HC2' and 'HC3' need the leverages of a linear model with one output and a "
            "plain likelihood. Use 'HC1'."
        )

    def span(self, curvature: Curvature | None, inverse: Array) -> Span | None:
        """A linear model's span, given the inverse Hessian of an unpenalised fit."""
        return None

    def deviances(self, losses: Array) -> Array | None:
        """The fit's deviance and the null deviance, shape `(2, *scale_shape)`, if known."""
        return None

    def log_likelihoods(self, losses: Array, scale: Array) -> Array:
        """Each row's weighted log-likelihood, constants included, given the `losses`."""
        by_target, scale = losses.reshape(len(losses), -1).T[None], scale.reshape(1, -1, 1)
        return self.likelihood.log_likelihoods(by_target, scale, self.data)[0]
