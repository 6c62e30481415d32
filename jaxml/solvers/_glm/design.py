"""What the solvers need to know of a generalised linear model, and its design matrix."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.inputs import Data
from jaxml._runtime.trees import frozen
from jaxml.solvers._glm.families import Family


class Coefficients(NamedTuple):
    """The parameters of `x @ coef + intercept`, in the units of the user's columns.

    Attributes:
        coef: Shape `(columns,)`, or `(columns, outputs)` for several targets or classes.
        intercept: A scalar, or shape `(outputs,)`.
    """

    coef: Any
    intercept: Any


class Linear(Protocol):
    """A bound generalised linear model. `l2` is a scalar or has one entry per column."""

    family: Family
    l2: jax.Array
    standardize: bool
    intercept: bool


def differ(a: jax.Array, b: jax.Array) -> jax.Array:
    """Whether values differ by more than a few float64 roundings, as `0.1 + 0.2` and 0.3 do not."""
    return jnp.abs(a - b) > 4 * float(np.finfo(float).eps) * jnp.abs(b)


@frozen
class Scaling:
    """Maps the user's columns to working ones, `(x - center) / scale`.

    Working coefficients `theta` have shape `(outputs, 1 + columns)`, with the intercept first.

    Attributes:
        varies: False for a column that the training rows cannot tell from the intercept.
    """

    center: jax.Array
    scale: jax.Array
    varies: jax.Array

    @staticmethod
    def of(data: Data, intercept: bool) -> "Scaling":
        """The weighted mean and standard deviation, or 0 and the root mean square."""
        counts, share = (data.weight > 0)[:, None], data.weight / data.weight.sum()
        fixed = jax.lax.stop_gradient(data.x)
        low = jnp.min(fixed, axis=0, where=counts, initial=jnp.inf)
        high = jnp.max(fixed, axis=0, where=counts, initial=-jnp.inf)
        if intercept:
            varies, center = differ(low, high), jnp.clip(share @ data.x, low, high)
        else:
            varies, center = (low != 0) | (high != 0), jnp.zeros_like(low)
        reach = jax.lax.stop_gradient(
            jnp.where(varies, jnp.maximum(high - center, center - low), 1)
        )
        unit = jnp.where(counts, data.x - center[None], 0) / reach[None]
        variance = share @ unit**2 - intercept * (share @ unit) ** 2
        return Scaling(center, reach * jnp.sqrt(jnp.where(varies, variance, 1)), varies)

    def columns(self, x: jax.Array) -> jax.Array:
        """The working columns."""
        return jnp.where(self.varies[None], (x - self.center[None]) / self.scale[None], 0)

    def coefficients(self, theta: jax.Array, shape: tuple[int, ...]) -> Coefficients:
        """Working coefficients in the user's units."""
        coef = jnp.where(self.varies[:, None], theta[:, 1:].T / self.scale[:, None], 0)
        intercept = theta[:, 0] - self.center @ coef
        return Coefficients(coef.reshape(len(coef), *shape), intercept.reshape(shape))

    def metric(self, standardize: bool) -> jax.Array:
        """What each squared working coefficient adds to the squared norm that is penalised."""
        return jnp.where(
            self.varies, 1 if standardize else self.scale**-2, jnp.ones_like(self.scale)
        )


def with_first(value: Any, rest: jax.Array) -> jax.Array:
    """Puts the intercept's entry before the columns' along the last axis."""
    return jnp.pad(rest, [(0, 0)] * (rest.ndim - 1) + [(1, 0)], constant_values=value)


def rows_last(data: Data, family: Family) -> tuple[jax.Array, jax.Array]:
    """The targets and offsets as solvers take them, with zeros in the rows of weight 0."""
    n, counts = len(data.weight), (data.weight > 0)[None]
    offset = jnp.zeros((n, family.outputs), data.x.dtype) if data.offset is None else data.offset
    y, offset = (jnp.where(counts, a.reshape(n, -1).T, 0) for a in (data.y, offset))
    return y, offset


def hessian(design: jax.Array, curvature: jax.Array) -> jax.Array:
    """The sum over rows of `kron(curvature, outer(row, row))`, for a design of shape `(p, n)`."""
    outputs, p = len(curvature), len(design)
    if outputs == 1:
        return (design * curvature[0]) @ design.T
    upper = np.triu_indices(outputs)
    blocks = jax.lax.map(lambda h: (design * h[None]) @ design.T, curvature[upper])
    place = np.zeros((outputs, outputs), int)
    place[upper] = place.T[upper] = np.arange(len(blocks))
    return blocks[place].transpose(0, 2, 1, 3).reshape(outputs * p, outputs * p)
