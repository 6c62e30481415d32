"""Parameters moved from a fit, within their constraints: draws, and the ends of intervals."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml._math.arrays import Array, namespace, portable
from jaxml._programs import jit
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import exact_matmul
from jaxml.families import Family
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import raveled, unraveled
from jaxml.models._custom.space import Space


@jit
def interval_ends(space: Space, values: list[jax.Array], width: jax.Array) -> tuple[Array, Array]:
    parts = list(zip(space.each, values, ravel_pytree(values)[1](width), strict=True))
    lower, upper = ([rule.shifted(a, sign * step) for rule, a, step in parts] for sign in (-1, 1))
    return raveled(lower), raveled(upper)


def positive_numbers(family: Family | None, arrays: Sequence[Array]) -> Array:
    """Which fitted numbers are a family's extra parameters, and above 0."""
    positive = family is not None and family.extra.positive
    return raveled([np.full(np.size(a), positive and j > 1) for j, a in enumerate(arrays)])


def root_of(cov: Array) -> Array:
    """A square root of a covariance, which may be singular and in any units."""
    xp = namespace(cov)
    unit = xp.where(cov.diagonal() > 0, cov.diagonal(), 1) ** 0.5
    variances, axes = xp.linalg.eigh(cov / unit[:, None] / unit[None])
    # The symmetric root, since rounding decides the signs of the axes.
    return unit[:, None] * (axes * xp.sqrt(xp.maximum(variances, 0))[None]) @ axes.T


@portable
@exact_matmul
def displaced(
    moves: Array, values: list[Array], jacobian: Array, positive: Array, space: Space | None
) -> list[Array]:
    """The fitted arrays after each of some moves in the working coordinates."""
    if space is not None:
        free, split = ravel_pytree(space.unconstrain(values))  # type: ignore[arg-type]
        return jax.vmap(lambda step: space.constrain(split(free + step)))(moves)  # type: ignore[return-value]
    xp, moves, point = namespace(moves, values), moves @ jacobian.T, raveled(values)[None]
    ratios = xp.exp(moves / xp.where(positive[None], point, np.inf))
    points = xp.where(positive[None], point * ratios, point + moves)
    ends = np.cumsum([a.size for a in values])[:-1]
    return [
        a.reshape(len(a), *b.shape) for a, b in zip(xp.split(points, ends, 1), values, strict=True)
    ]


@jit(static="draws")
@exact_matmul
def drawn_from(
    key: jax.Array,
    values: list[Array],
    estimates: Estimates,
    space: Space | None,
    positive: Array,
    draws: int,
) -> list[Array]:
    cov, df = estimates.working_cov, estimates.df
    normal_key, scale_key = jax.random.split(key)
    shape = jnp.where(df < jnp.inf, df / 2, 1)
    precision = jax.random.gamma(scale_key, shape, (draws, 1), cov.dtype) / shape
    noise = jax.random.normal(normal_key, (draws, len(cov)), cov.dtype) @ root_of(cov).T
    noise *= jnp.where(df < jnp.inf, precision**-0.5, 1)
    points = displaced(noise, values, estimates.jacobian, positive, space)
    known = unraveled(estimates.determined, values)
    return [blanked(flags[None], array) for flags, array in zip(known, points, strict=True)]
