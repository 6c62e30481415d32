"""Densities on the positive numbers, the unit interval and the simplex."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.domains import POSITIVE, aligned, density_arguments, nan_unless, shape_of
from jaxml._math.special import HALF_LOG_TWO_PI, gamma_kernel, high_bits
from jaxml._programs import jit


def _log_inside(y: jax.Array) -> jax.Array:
    """`log(y)`, but 0 at the edge of the support, which `_edge` accounts for."""
    return jnp.log(jnp.where(y == 0, 1, y))


def _edge(y: jax.Array, shape: jax.Array) -> jax.Array:
    """`(shape - 1) log(y)` where `y` is 0, and 0 elsewhere."""
    return jnp.where((y == 0) & (shape != 1), jnp.where(shape > 1, -jnp.inf, jnp.inf), 0)


@matched
def exponential(y: ArrayLike, rate: ArrayLike) -> jax.Array:
    """`log(rate) - rate y`, for `y >= 0`.

    Args:
        y: Observations, any shape.
        rate: The reciprocal of the mean, positive.

    Examples:
        >>> exponential([2.0, -1.0], 1.0).tolist()
        [-2.0, -inf]
    """
    (y, rate), ok = density_arguments(y, rate=rate)
    return nan_unless(jnp.where(y < 0, -jnp.inf, jnp.log(rate) - rate * y), *ok)


@matched
def half_normal(y: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`log(2) + normal(y, 0, scale)`, for `y >= 0`.

    Args:
        y: Observations, any shape.
        scale: The standard deviation of the normal that is folded, positive.

    Examples:
        >>> round(float(half_normal(0.0, 1.0)), 4)
        -0.2258
    """
    (y, scale), ok = density_arguments(y, scale=scale)
    value = -jnp.square(y / scale) / 2 - jnp.log(scale) + (math.log(2) - HALF_LOG_TWO_PI)
    return nan_unless(jnp.where(y < 0, -jnp.inf, value), *ok)


@matched
def half_cauchy(y: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`log(2 / (pi scale)) - log(1 + (y / scale)**2)`, for `y >= 0`.

    Args:
        y: Observations, any shape.
        scale: The median, positive.

    Examples:
        >>> round(float(half_cauchy(1.0, 1.0)), 4)
        -1.1447
    """
    (y, scale), ok = density_arguments(y, scale=scale)
    # Beyond 1 the square is of the reciprocal, which cannot overflow.
    outer = jnp.where(far := y > scale, y / scale, 1)
    spread = 2 * jnp.log(outer) + jnp.log1p(jnp.square(jnp.where(far, 1 / outer, y / scale)))
    value = math.log(2 / math.pi) - jnp.log(scale) - spread
    return nan_unless(jnp.where(y < 0, -jnp.inf, value), *ok)


@matched
def weibull(y: ArrayLike, shape: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`log(shape / scale) + (shape - 1) log(y / scale) - (y / scale)**shape`, for `y >= 0`.

    Args:
        y: Observations, any shape.
        shape: Positive. The hazard rises with time if it is above 1.
        scale: The time by which all but `1 / e` have had their event, positive.

    Examples:
        >>> round(float(weibull(1.0, 2.0, 1.0)), 4)
        -0.3069
    """
    (y, shape, scale), ok = density_arguments(y, shape=shape, scale=scale)
    outside = (y < 0) | (y == jnp.inf)
    log_ratio = jnp.log(jnp.where(outside | (y == 0), scale, y) / scale)
    hazard = jnp.where(y == 0, 0, jnp.exp(shape * log_ratio))
    value = jnp.log(shape / scale) + (shape - 1) * log_ratio - hazard + _edge(y, shape)
    return nan_unless(jnp.where(outside, -jnp.inf, value), *ok)


@matched
def log_normal(y: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`normal(log(y), loc, scale) - log(y)`, for `y > 0`.

    Args:
        y: Observations, any shape.
        loc: The mean of `log(y)`.
        scale: The standard deviation of `log(y)`, positive.

    Examples:
        >>> round(float(log_normal(1.0, 0.0, 1.0)), 4)
        -0.9189
    """
    (y, loc, scale), ok = density_arguments(y, loc=loc, scale=scale)
    log_y = jnp.log(jnp.where(y <= 0, 1, y))
    value = -jnp.square((log_y - loc) / scale) / 2 - jnp.log(scale) - HALF_LOG_TWO_PI - log_y
    return nan_unless(jnp.where(y <= 0, -jnp.inf, value), *ok)


@jit
def _gamma(y: jax.Array, shape: jax.Array, rate: jax.Array) -> jax.Array:
    outside = (y < 0) | (y == jnp.inf)
    y = jnp.where(outside, 1, y)
    # The product is split so that its rounding does not reach the gap, which is far smaller.
    y_high, rate_high = high_bits(y), high_bits(rate)
    gap = (shape - y_high * rate_high) - ((y - y_high) * rate + y_high * (rate - rate_high) + 1)
    log_rate = jnp.log(rate)
    value = gamma_kernel(shape, rate * y, log_rate + _log_inside(y), gap) + log_rate
    return jnp.where(outside, -jnp.inf, value + _edge(y, shape))


@matched
def gamma(y: ArrayLike, shape: ArrayLike, rate: ArrayLike) -> jax.Array:
    """`shape log(rate) + (shape - 1) log(y) - rate y - log(gamma(shape))`, for `y >= 0`.

    Unlike JAX's, it uses Loader's saddle-point form, which stays accurate for large shapes.

    Args:
        y: Observations, any shape.
        shape: Positive. The mean is `shape / rate`.
        rate: The reciprocal of the scale, positive.

    Examples:
        >>> round(float(gamma(1e6, 1e6, 1.0)), 4)
        -7.8267
    """
    arrays, ok = density_arguments(y, shape=shape, rate=rate)
    return nan_unless(_gamma(*arrays), *ok)


def _simplex(y: jax.Array, log_y: jax.Array, a: jax.Array) -> jax.Array:
    """The Dirichlet density: that of independent gammas, given that they add up to `sum(a)`."""
    y, log_y, a = jnp.broadcast_arrays(y, log_y, a)
    total = a.sum(axis=-1, keepdims=True)
    log_total = jnp.log(total)
    x = jnp.concatenate([total * y, total], axis=-1)
    log_x = jnp.concatenate([log_total + log_y, log_total], axis=-1)
    shapes = jnp.concatenate([a, total], axis=-1)
    terms = gamma_kernel(shapes, x, log_x, (shapes - x) - 1)
    parts = jnp.sum(terms[..., :-1] + _edge(y, a), axis=-1)
    return parts - terms[..., -1] + (a.shape[-1] - 1) * log_total[..., 0]


@jit
def _beta(y: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    outside = (y < 0) | (y > 1)
    y = jnp.where(outside, 0.5, y)
    logs = jnp.stack([_log_inside(y), jnp.log1p(-jnp.where(y == 1, 0, y))], axis=-1)
    value = _simplex(jnp.stack([y, 1 - y], -1), logs, jnp.stack(jnp.broadcast_arrays(a, b), -1))
    return jnp.where(outside, -jnp.inf, value)


@matched
def beta(y: ArrayLike, a: ArrayLike, b: ArrayLike) -> jax.Array:
    """`(a - 1) log(y) + (b - 1) log(1 - y) - log(B(a, b))`, for `0 <= y <= 1`.

    Unlike JAX's, it uses a saddle-point form, which stays accurate for large shapes.

    Args:
        y: Observations, any shape.
        a: Positive. The mean is `a / (a + b)`.
        b: Positive.

    Examples:
        >>> round(float(jnp.exp(beta(0.5, 2.0, 2.0))), 4)
        1.5
    """
    arrays, ok = density_arguments(y, a=a, b=b)
    return nan_unless(_beta(*arrays), *ok)


@jit
def _dirichlet(y: jax.Array, concentration: jax.Array) -> jax.Array:
    y = y / y.sum(axis=-1, keepdims=True)
    return _simplex(y, _log_inside(y), concentration)


@matched
def dirichlet(y: ArrayLike, concentration: ArrayLike) -> jax.Array:
    """`sum_k (a_k - 1) log(y_k) - log(B(a))`, where `a` is the concentration.

    Unlike JAX's, it takes the components on the last axis, and uses a saddle-point form.

    Args:
        y: Shape `(..., k)`, summing to 1 along the last axis. Rounding is normalised away.
        concentration: Positive: a scalar, or shape `(k,)` or `(..., k)`.

    Returns:
        One value per observation, shape `(...)`.

    Examples:
        >>> round(float(jnp.exp(dirichlet([0.2, 0.3, 0.5], 1.0))), 4)
        2.0
    """
    given = shape_of(concentration)
    if not shape_of(y) or given[-1:] not in ((), shape_of(y)[-1:]):
        raise ValueError(
            f"y has shape {shape_of(y)} but concentration has shape {given}; "
            "they must share a last axis of components."
        )
    arrays = aligned(y=y, concentration=concentration)
    positive = POSITIVE("concentration", concentration)
    ok = domains.on_simplex("y", y), domains.all_along(positive) if given else positive
    return nan_unless(_dirichlet(*arrays), *ok)
