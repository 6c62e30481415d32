"""What the solvers need to know of a generalised linear model, and its design matrix."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._runtime.sweep import summed
from jaxml.solvers._glm.families import Family

_BLOCK = 2**16


class Coefficients(NamedTuple):
    """The parameters of `x @ coef + intercept`, in the units of the user's columns.

    Attributes:
        coef: Shape `(columns,)`, or `(columns, outputs)` for several targets or classes.
        intercept: A scalar, or shape `(outputs,)`.
    """

    coef: Any
    intercept: Any


class Linear(Protocol):
    """A bound generalised linear model. A penalty is a scalar or has one entry per column."""

    family: Family
    l2: jax.Array
    l1: Any
    standardize: bool
    intercept: bool


class Rows(NamedTuple):
    """Training rows, on the last axis. `free` says which of the `p` coefficients are fitted."""

    design: jax.Array
    y: jax.Array
    offset: jax.Array
    weight: jax.Array
    free: jax.Array

    @property
    def reach(self) -> jax.Array:
        """The most that a unit change in each coefficient moves any row's linear predictor."""
        return jnp.maximum(self.design.max(axis=1), -self.design.min(axis=1))


def in_user_units(scaling: Scaling, theta: jax.Array, shape: tuple[int, ...]) -> Coefficients:
    """Converts working coefficients, shape `(outputs, 1 + columns)` with the intercept first."""
    coef = jnp.where(scaling.varies[:, None], theta[:, 1:].T / scaling.scale[:, None], 0)
    intercept = theta[:, 0] - scaling.center @ coef
    return Coefficients(coef.reshape(len(coef), *shape), intercept.reshape(shape))


def with_first(value: Any, rest: jax.Array) -> jax.Array:
    """Puts the intercept's entry before the columns' along the last axis."""
    return jnp.pad(rest, [(0, 0)] * (rest.ndim - 1) + [(1, 0)], constant_values=value)


def rows_last(data: Data, family: Family) -> tuple[jax.Array, jax.Array]:
    """The targets and offsets as solvers take them, with harmless values where weight is 0."""
    n, counts = len(data.weight), (data.weight > 0)[None]
    offset = jnp.zeros((n, family.outputs), data.x.dtype) if data.offset is None else data.offset
    y, offset = (jnp.where(counts, a.reshape(n, -1).T, 0) for a in (data.y, offset))
    if not family.takes_zeros:
        y = jnp.where(counts, y, y[:, jnp.argmax(counts), None])
    return y, offset


def centred_targets(data: Data, model: Linear) -> tuple[jax.Array, jax.Array]:
    """For least squares: the targets `(n, outputs)` less offsets and a level, and that level."""
    y, offset = rows_last(data, model.family)
    level = model.intercept * ((y - offset) @ (data.weight / data.weight.sum()))
    return (y - offset - level[:, None]).T, level


def hessian(design: jax.Array, curvature: jax.Array) -> jax.Array:
    """The sum over rows of `kron(curvature, outer(row, row))`, for a design of shape `(p, n)`."""
    outputs, p = len(curvature), len(design)

    def gram(weight: jax.Array) -> jax.Array:
        return summed(lambda h, rows: (rows * h[None]) @ rows.T, weight, design, block=_BLOCK)

    if outputs == 1:
        return gram(curvature[0, 0])
    upper = np.triu_indices(outputs)
    blocks = jax.lax.map(gram, curvature[upper])
    place = np.zeros((outputs, outputs), int)
    place[upper] = place.T[upper] = np.arange(len(blocks))
    return blocks[place].transpose(0, 2, 1, 3).reshape(outputs * p, outputs * p)
