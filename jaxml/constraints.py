"""Sets that a custom model's parameters must stay in, each with a map onto it from free numbers.

Pass them to `models.custom` as `constraints=`. The model's own functions, its fit and its prior see
only the constrained values.
"""

import abc
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.checks import is_traced, require
from jaxml._math.covariance import check_covariance
from jaxml._math.logits import softplus
from jaxml._runtime.trees import frozen, static

__all__ = [
    "Constraint",
    "greater_than",
    "interval",
    "less_than",
    "ordered",
    "positive",
    "positive_definite",
    "real",
    "simplex",
]


class OutsideError(ValueError):
    """A value is on the edge of its constraint, or beyond it."""


@contextlib.contextmanager
def _membership() -> Iterator[None]:
    """Marks the checks of a value, as against those of its shape."""
    try:
        yield
    except ValueError as error:
        raise OutsideError(*error.args) from None


class Constraint(abc.ABC):
    """An open set of arrays, and a smooth one-to-one map onto it. Its bounds are its leaves."""

    @abc.abstractmethod
    def constrain(self, free: jax.Array) -> jax.Array:
        """The member of the set that some free numbers stand for."""

    @abc.abstractmethod
    def unconstrain(self, value: jax.Array) -> jax.Array:
        """The inverse of `constrain`."""

    @abc.abstractmethod
    def log_jacobian(self, free: jax.Array) -> jax.Array:
        """The log-determinant of the derivative of `constrain`, a scalar."""

    def check(self, name: str, value: Any) -> None:
        """Raises for a wrong shape, or a concrete value outside the set."""
        for bound in jax.tree.leaves(self):
            if not domains.broadcasts_to(np.shape(bound), value.shape):
                raise ValueError(f"{name} has shape {value.shape} but its bound {np.shape(bound)}.")

    def shifted(self, value: jax.Array, change: jax.Array) -> jax.Array:
        """Each element moved by `change` to first order, along a curve that keeps it in range."""
        return value + change

    def bounded(self, free: jax.Array) -> jax.Array:
        """Which free numbers are logarithms or log-odds, and so reach an edge at infinity."""
        return jnp.ones(free.shape, bool)


def _like(bound: Any, array: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(bound, array.dtype), array.shape)


def _beside(bound: jax.Array, sign: int, gap: jax.Array) -> jax.Array:
    """A value `gap` from a bound. A small gap is not rounded away, as a model may need one."""
    least = jnp.finfo(gap.dtype).eps * jnp.abs(bound)
    return bound + sign * jnp.where((gap > 0) & (gap < least), least, gap)


@frozen
class Real(Constraint):
    def constrain(self, free: jax.Array) -> jax.Array:
        return free

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return value

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return jnp.zeros((), free.dtype)

    def bounded(self, free: jax.Array) -> jax.Array:
        return jnp.zeros(free.shape, bool)


@frozen
class HalfLine(Constraint):
    bound: Any
    sign: int = static()

    def constrain(self, free: jax.Array) -> jax.Array:
        return _beside(_like(self.bound, free), self.sign, jnp.exp(free))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.log(self.sign * (value - _like(self.bound, value)))

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return free.sum()

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        side = "above" if self.sign > 0 else "below"
        inside = self.sign * (value - self.bound) > 0
        with _membership():
            require(inside, name, value, f"be {side} {self.bound}, as its constraint says")

    def shifted(self, value: jax.Array, change: jax.Array) -> jax.Array:
        gap = value - _like(self.bound, value)
        return value + gap * jnp.expm1(change / gap)


@frozen
class Interval(Constraint):
    low: Any
    high: Any

    def constrain(self, free: jax.Array) -> jax.Array:
        low, high = _like(self.low, free), _like(self.high, free)
        # Measuring from the nearer end keeps the digits there, in the derivatives too.
        gap = (high - low) * jnp.exp(-softplus(jnp.where(free > 0, free, -free)))
        return jnp.where(free > 0, _beside(high, -1, gap), _beside(low, 1, gap))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.log(value - _like(self.low, value)) - jnp.log(_like(self.high, value) - value)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        width = _like(self.high, free) - _like(self.low, free)
        return jnp.sum(jnp.log(width) - softplus(free) - softplus(-free))

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        rule = f"lie strictly between {self.low} and {self.high}, as its constraint says"
        with _membership():
            require((value > self.low) & (value < self.high), name, value, rule)

    def shifted(self, value: jax.Array, change: jax.Array) -> jax.Array:
        slope = 1 / (value - _like(self.low, value)) + 1 / (_like(self.high, value) - value)
        return self.constrain(self.unconstrain(value) + slope * change)


@frozen
class Ordered(Constraint):
    """The free numbers are the first element, and then the logarithms of the gaps."""

    def constrain(self, free: jax.Array) -> jax.Array:
        return jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], axis=-1).cumsum(axis=-1)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], axis=-1)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return free[..., 1:].sum()

    def check(self, name: str, value: Any) -> None:
        if not value.ndim:
            raise ValueError(f"{name} is one number, but an order needs a vector.")
        with _membership():
            later = value[..., 1:]
            require(later > value[..., :-1], name, later, "rise strictly, as its constraint says")

    def bounded(self, free: jax.Array) -> jax.Array:
        return jnp.broadcast_to(np.arange(free.shape[-1]) > 0, free.shape)


@frozen
class Simplex(Constraint):
    """Each free number is the log-odds of one component against all the later ones."""

    def constrain(self, free: jax.Array) -> jax.Array:
        return jnp.exp(self._logs(free))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        own = value[..., :-1]
        later = jax.lax.cumsum(value[..., 1:], value.ndim - 1, reverse=True)
        return jnp.where(own + later == 0, 0, jnp.log(own) - jnp.log(later))

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return self._logs(free).sum()

    def check(self, name: str, value: Any) -> None:
        if value.shape[-1:] < (2,):
            raise ValueError(f"{name} has shape {value.shape}, but a simplex needs two components.")
        with _membership():
            require(value > 0, name, value, "be positive, as its constraint says")
        domains.sums_to_one(name, value)

    def shifted(self, value: jax.Array, change: jax.Array) -> jax.Array:
        return Interval(0.0, 1.0).shifted(value, change)

    def _logs(self, free: jax.Array) -> jax.Array:
        lead = [(0, 0)] * (free.ndim - 1)
        left = jnp.pad(jnp.cumsum(softplus(free), axis=-1), [*lead, (1, 0)])
        return -left - jnp.pad(softplus(-free), [*lead, (0, 1)])


@frozen
class PositiveDefinite(Constraint):
    """The free numbers are a Cholesky factor's log-diagonal, then its rows over their diagonal.

    Changing the variables' units then only shifts the first group.
    """

    def constrain(self, free: jax.Array) -> jax.Array:
        size = self._size(free)
        rows, columns = np.tril_indices(size, -1)
        identity = jnp.broadcast_to(jnp.eye(size, dtype=free.dtype), (*free.shape[:-1], size, size))
        unit = identity.at[..., rows, columns].set(free[..., size:])
        lower = jnp.exp(free[..., :size, None]) * unit
        return jnp.matmul(lower, lower.mT, precision="highest")

    def unconstrain(self, value: jax.Array) -> jax.Array:
        rows, columns = np.tril_indices(value.shape[-1], -1)
        stack = jax.lax.map(jnp.linalg.cholesky, value.reshape(-1, *value.shape[-2:]))
        lower = stack.reshape(value.shape)
        diagonal = lower.diagonal(axis1=-2, axis2=-1)
        ratios = lower[..., rows, columns] / diagonal[..., rows]
        return jnp.concatenate([jnp.log(diagonal), ratios], axis=-1)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        size = self._size(free)
        return jnp.sum(math.log(2) + (size + 1) * free[..., :size])

    def check(self, name: str, value: Any) -> None:
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            raise ValueError(f"{name} must be a square matrix, but it has shape {value.shape}.")
        if not is_traced(value):
            with _membership():
                check_covariance(name, value)

    def shifted(self, value: jax.Array, change: jax.Array) -> jax.Array:
        diagonal = jnp.broadcast_to(np.eye(value.shape[-1], dtype=bool), value.shape)
        return jnp.where(diagonal, HalfLine(0.0, 1).shifted(value, change), value + change)

    def bounded(self, free: jax.Array) -> jax.Array:
        return jnp.broadcast_to(np.arange(free.shape[-1]) < self._size(free), free.shape)

    def _size(self, free: jax.Array) -> int:
        return math.isqrt(2 * free.shape[-1])


def _bound(name: str, value: ArrayLike) -> Any:
    domains.FINITE(name, value)
    return domains.as_array(value) * 1.0


def real() -> Constraint:
    """No constraint. It exempts a part from one that a shorter name gives it.

    Examples:
        >>> float(real().constrain(jnp.array(-2.0)))
        -2.0
    """
    return Real()


def positive() -> Constraint:
    """Every element is above 0. The free number is its logarithm.

    Examples:
        >>> float(positive().constrain(jnp.array(0.0)))
        1.0
    """
    return greater_than(0.0)


def greater_than(low: ArrayLike) -> Constraint:
    """Every element is above a bound.

    Args:
        low: The bound: a scalar, or an array that broadcasts to the parameter.

    Examples:
        >>> float(greater_than(2).constrain(jnp.array(0.0)))
        3.0
    """
    return HalfLine(_bound("low", low), 1)


def less_than(high: ArrayLike) -> Constraint:
    """Every element is below a bound.

    Args:
        high: The bound: a scalar, or an array that broadcasts to the parameter.

    Examples:
        >>> float(less_than(2).constrain(jnp.array(0.0)))
        1.0
    """
    return HalfLine(_bound("high", high), -1)


def interval(low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> Constraint:
    """Every element lies between two finite bounds. The free number is a log-odds.

    Args:
        low: The lower bound: a scalar, or an array that broadcasts to the parameter.
        high: The upper bound, likewise.

    Examples:
        >>> float(interval(2, 4).constrain(jnp.array(0.0)))
        3.0
    """
    low, high = _bound("low", low), _bound("high", high)
    require(low < high, "low", low, "be below high")
    return Interval(low, high)


def ordered() -> Constraint:
    """The last axis rises strictly, as thresholds do, or the means of a mixture's parts.

    Examples:
        >>> ordered().constrain(jnp.zeros(3)).tolist()
        [0.0, 1.0, 2.0]
    """
    return Ordered()


def simplex() -> Constraint:
    """The last axis holds `k` positive numbers that sum to 1, for which `k - 1` are free.

    Examples:
        >>> simplex().constrain(jnp.zeros(2)).tolist()
        [0.5, 0.25, 0.25]
    """
    return Simplex()


def positive_definite() -> Constraint:
    """The last two axes hold a `d` by `d` covariance, for which `d (d + 1) / 2` numbers are free.

    Examples:
        >>> positive_definite().constrain(jnp.array([0.0, 0.0, 2.0])).tolist()
        [[1.0, 2.0], [2.0, 5.0]]
    """
    return PositiveDefinite()
