"""Probabilities of labels and counts."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.arguments import matched, matched_positions
from jaxml._input.domains import NONNEGATIVE, aligned, as_array, nan_unless, no_nan, shape_of
from jaxml._math.arrays import Array, namespace, portable, stop_gradient
from jaxml._math.logits import binary_loss, softplus, times
from jaxml._math.softmax_losses import label_loss
from jaxml._math.special import (
    HALF_LOG_TWO_PI,
    divergence,
    gamma_kernel,
    log_gamma,
    log_ratio,
    stirling_error,
    with_slope_of,
)
from jaxml._programs import jit


@matched_positions
def bernoulli(y: ArrayLike, logits: ArrayLike) -> jax.Array:
    """`y log(p) + (1 - y) log(1 - p)`, where `p = sigmoid(logits)`.

    JAX's form takes `p`, which in float32 rounds to 1 past a logit of 17.

    Args:
        y: Observations, 0 or 1, any shape.
        logits: The log-odds of a 1.

    Examples:
        >>> float(jax.grad(bernoulli, 1)(1, 0.0))
        0.5
    """
    no_nan(logits=logits)
    ok = domains.PROBABILITY("y", y)
    y, logits = aligned(y=y, logits=logits)
    return nan_unless(-binary_loss(logits, y, 1 - y), ok)


@matched_positions
def categorical(y: ArrayLike, logits: ArrayLike) -> jax.Array:
    """`log(softmax(logits)[y])`.

    Args:
        y: Class indices, shape `(...)`.
        logits: Shape `(classes,)` or `(..., classes)`. `-inf` rules a class out.

    Examples:
        >>> categorical([0, 1], [0.0, -jnp.inf]).tolist()
        [-0.0, -inf]
    """
    shapes = {"y": shape_of(y), "logits": shape_of(logits)}
    if shapes["logits"][-1:] in ((), (0,), (1,)):
        raise ValueError(
            f"y has shape {shapes['y']} and logits has shape {shapes['logits']}; logits must have "
            "a last axis of at least two classes."
        )
    batch = domains.common_shape(shapes, {"logits": 1})
    no_nan(logits=logits)
    ok = domains.labels_below(shapes["logits"][-1])("y", y)
    index = jnp.broadcast_to(jnp.asarray(as_array(y).astype("int32")), batch)
    (logits,) = domains.floats(logits)
    return nan_unless(-label_loss(jnp.broadcast_to(logits, batch + logits.shape[-1:]), index), ok)


@jit
def _poisson(y: jax.Array, z: jax.Array) -> Array:
    textbook = times(y, z) - jnp.exp(z) - log_gamma(y + 1)
    y, z = stop_gradient((y, z))
    rate = jnp.exp(z)
    return with_slope_of(jnp.where(y == 0, -rate, gamma_kernel(y + 1, rate, z, y - rate)), textbook)


@matched
def poisson(y: ArrayLike, log_rate: ArrayLike) -> jax.Array:
    """`y log_rate - exp(log_rate) - log(y!)`.

    These terms cancel at large counts, which leaves JAX's form with no digits in float32. This one
    uses Loader's saddle-point form.

    Args:
        y: Counts, any shape.
        log_rate: The logarithm of the mean.

    Examples:
        >>> round(float(poisson(4e6, jnp.log(4e6))), 4)
        -8.5198
    """
    ok = NONNEGATIVE("y", y), domains.BELOW_INFINITY("log_rate", log_rate)
    return nan_unless(_poisson(*aligned(y=y, log_rate=log_rate)), *ok)


@portable
def log_binomial(y: Array, n: Array, z: Array) -> Array:
    xp = namespace(y, n, z)
    sequence = -binary_loss(z, y, n - y)
    textbook = sequence + log_gamma(n + 1) - log_gamma(y + 1) - log_gamma(n - y + 1)
    y, n, z, sequence = stop_gradient(xp.broadcast_arrays(y, n, z, sequence))
    # Counting the rarer outcome keeps the gap from its expectation accurate.
    k, margin = xp.where(z > 0, n - y, y), xp.abs(z)
    odds = xp.exp(-margin)
    mean, log_n = n * odds / (1 + odds), xp.log(n)
    log_rest = log_n - xp.log1p(odds)
    rare, common, total = gamma_kernel(
        xp.stack([k, n - k, n]) + 1,
        xp.stack([mean, n - mean, n]),
        xp.stack([log_rest - margin, log_rest, log_n]),
        xp.stack([k - mean, mean - k, xp.zeros_like(n)]),
    )
    value = xp.where((y == 0) | (y == n), sequence, rare + (common - total))
    return with_slope_of(value, textbook)


@matched
def binomial(y: ArrayLike, trials: ArrayLike, logits: ArrayLike) -> jax.Array:
    """`log(choose(trials, y)) + y log(p) + (trials - y) log(1 - p)`, where `p = sigmoid(logits)`.

    Unlike JAX's, it uses Loader's saddle-point form, which stays accurate for many trials.

    Args:
        y: Successes, from 0 to `trials`, any shape.
        trials: The number of trials.
        logits: The log-odds of a success.

    Examples:
        >>> round(float(jnp.exp(binomial(1, 4, 0.0))), 4)
        0.25
    """
    arrays = aligned(y=y, trials=trials, logits=logits)
    no_nan(logits=logits)
    ok = NONNEGATIVE("y", y), NONNEGATIVE("trials", trials)
    rank = arrays[0].ndim
    successes, most = (domains.with_rank(as_array(each), rank) for each in (y, trials))
    possible = domains.Domain("not exceed trials", lambda v: v <= most)("y", successes)
    return nan_unless(log_binomial(*arrays), *ok, possible)


@portable
def log_negative_binomial(y: Array, z: Array, r: Array) -> Array:
    xp = namespace(y, z, r)
    # A binomial of r successes and y failures in saddle-point form, with success probability
    # p = r / (r + mean). Its gap, y - (y + r) (1 - p), is p (y - mean).
    y, z, r = xp.broadcast_arrays(y, z, r)
    minus_log_p, growth = softplus(z - xp.log(r)), xp.log1p(y / r)
    p = xp.exp(-minus_log_p)
    # Where p would underflow or the mean overflow, their product is r (1 - p).
    limit = math.log(xp.finfo(z.dtype).max) / 2
    huge = (z > limit) | (minus_log_p > limit)
    gap = xp.where(huge, p * (y + r) - r, p * (y - xp.exp(xp.where(huge, 0, z))))
    ratio = minus_log_p - growth
    kernel = divergence(
        xp.stack([y, r]), xp.stack([gap, -gap]), xp.stack([log_ratio(y, z) + ratio, ratio])
    )
    count = xp.where(y == 0, 1, y)
    errors = stirling_error(xp.stack([count + r, r, count]))
    constant = errors[0] - errors[1] - errors[2] - (xp.log(count) + growth) / 2 - HALF_LOG_TWO_PI
    return xp.where(y == 0, 0, constant) - kernel.sum(axis=0)


@matched
def negative_binomial(y: ArrayLike, log_mean: ArrayLike, concentration: ArrayLike) -> jax.Array:
    """`log(choose(y + r - 1, y)) + r log(r / (r + m)) + y log(m / (r + m))`.

    The mean is `m = exp(log_mean)` and the variance is `m + m**2 / r`. Unlike JAX's, it uses a
    saddle-point form, which tends to `poisson` as the concentration grows.

    Args:
        y: Counts, any shape.
        log_mean: The logarithm of the mean.
        concentration: `r`, positive and finite.

    Examples:
        >>> round(float(negative_binomial(7, jnp.log(4.0), 1e7)), 4)
        -2.8211
    """
    ok = (
        NONNEGATIVE("y", y),
        domains.BELOW_INFINITY("log_mean", log_mean),
        domains.POSITIVE("concentration", concentration),
    )
    arrays = aligned(y=y, log_mean=log_mean, concentration=concentration)
    return nan_unless(log_negative_binomial(*arrays), *ok)
