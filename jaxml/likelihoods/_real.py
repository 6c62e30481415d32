"""Densities on the whole real line."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input.arguments import matched
from jaxml._input.domains import density_arguments, nan_unless
from jaxml._math.covariance import read_gaussians, whiten
from jaxml._math.special import HALF_LOG_TWO_PI, NEAR, atanh_excess, stirling_error
from jaxml._programs import jit


@matched
def normal(y: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`-z**2 / 2 - log(scale) - log(2 pi) / 2`, where `z = (y - loc) / scale`.

    JAX's form squares the scale, which in float32 fails outside 1e-19 to 1e19.

    Args:
        y: Observations, any shape.
        loc: The mean.
        scale: The standard deviation, positive.

    Examples:
        >>> round(float(normal(1.0, 0.0, 1.0)), 4)
        -1.4189
    """
    (y, loc, scale), ok = density_arguments(y, loc=loc, scale=scale)
    return nan_unless(-jnp.square((y - loc) / scale) / 2 - jnp.log(scale) - HALF_LOG_TWO_PI, *ok)


@matched
def laplace(y: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`-|y - loc| / scale - log(2 scale)`.

    Its derivative at `y = loc` is 0, so a prior does not push a parameter that starts there.

    Args:
        y: Observations, any shape.
        loc: The median.
        scale: The mean absolute deviation, positive.

    Examples:
        >>> float(laplace(1.0, 0.0, 0.5))
        -2.0
    """
    (y, loc, scale), ok = density_arguments(y, loc=loc, scale=scale)
    return nan_unless(-jnp.sign(y - loc) * (y - loc) / scale - jnp.log(2 * scale), *ok)


def _log1p_ratio_excess(u: jax.Array) -> jax.Array:
    """`log1p(u) / u - 1`, for `0 <= log1p(u) <= NEAR`."""
    return (2 * atanh_excess(u / (2 + u)) - u) / (2 + u)


@jit
def _standard_t(z: jax.Array, df: jax.Array) -> jax.Array:
    # Both parts are a normal's plus a correction of order 1 / df, formed without subtracting.
    limit = math.expm1(NEAR)
    many = df * limit > 1
    inverse = 1 / df
    excess = jnp.where(
        many, _log1p_ratio_excess(jnp.where(many, inverse, 0)), df * jnp.log1p(inverse) - 1
    )
    errors = stirling_error(jnp.stack([df + 1, df]) / 2)
    constant = excess / 2 + (errors[0] - errors[1]) - HALF_LOG_TWO_PI

    near = z * z < limit * df
    square = jnp.square(jnp.where(near, z, 0))
    u = square * inverse
    series = (square + u + (square + u) * _log1p_ratio_excess(u)) / 2
    # log1p(w**2) / 2, which stays finite where w**2 overflows.
    w = jnp.abs(z) * jnp.sqrt(inverse)
    outer = jnp.where(w > 1, w, 1)
    half_log = jnp.log(outer) + jnp.log1p(jnp.square(jnp.where(w > 1, 1 / outer, w))) / 2
    return constant - jnp.where(near, series, (df + 1) * half_log)


@matched
def student_t(y: ArrayLike, loc: ArrayLike, scale: ArrayLike, df: ArrayLike) -> jax.Array:
    """`-(df + 1) / 2 * log(1 + z**2 / df) - log(scale sqrt(df) B(df / 2, 1 / 2))`.

    Here `z = (y - loc) / scale`. JAX 0.10 subtracts two log-gammas that nearly cancel at large
    `df`; this form tends to `normal`, and its derivatives in `df` keep their accuracy.

    Args:
        y: Observations, any shape.
        loc: The median.
        scale: Positive.
        df: Degrees of freedom, positive and finite.

    Examples:
        >>> round(float(student_t(1.0, 0.0, 1.0, 1e7)), 4)
        -1.4189
    """
    (y, loc, scale, df), ok = density_arguments(y, loc=loc, scale=scale, df=df)
    return nan_unless(_standard_t((y - loc) / scale, df) - jnp.log(scale), *ok)


@matched
def multivariate_normal(y: ArrayLike, loc: ArrayLike, cov: ArrayLike) -> jax.Array:
    """`-(y - loc) @ inv(cov) @ (y - loc) / 2 - log(det(2 pi cov)) / 2`.

    Args:
        y: Observations, shape `(..., d)`.
        loc: The mean, shape `(d,)` or `(..., d)`.
        cov: Symmetric and positive definite, shape `(d, d)` or `(..., d, d)`.

    Returns:
        One value per observation, shape `(...)`.

    Examples:
        >>> round(float(multivariate_normal([1.0, 0.0], [0.0, 0.0], jnp.eye(2))), 4)
        -2.3379
    """
    (y, loc), (lower,), ok = read_gaussians({"y": y, "loc": loc}, {"cov": cov})
    z, log_scales = whiten(lower, y - loc), jnp.log(lower.diagonal(axis1=-2, axis2=-1))
    return nan_unless(-jnp.sum(z * z / 2 + log_scales + HALF_LOG_TWO_PI, axis=-1), *ok)
