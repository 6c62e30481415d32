"""Metrics of predicted means. With several targets, each is scored and the scores are averaged."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, one_of
from jaxml._input.domains import FINITE, NUMBER, Domain, floats, nan_unless, on_device
from jaxml._input.labels import categories_of
from jaxml._math.logits import safe_log
from jaxml._math.special import divergence, log_ratio
from jaxml._programs import jit
from jaxml.metrics._probabilistic import log_loss
from jaxml.metrics._rows import column, masked, numbers, paired, ratio, row_mean

# The allowed predictions and targets of each family.
_FAMILIES = {
    "poisson": (domains.NONNEGATIVE, domains.NONNEGATIVE),
    "gamma": (domains.POSITIVE, domains.POSITIVE),
    "bernoulli": (domains.PROBABILITY, domains.PROBABILITY),
}


def _checked(
    prediction: Any, target: Any, weight: Any, allowed: tuple[Domain, Domain]
) -> tuple[Any, Any, jax.Array, Any]:
    """The arguments at their own width, and whether traced values are good."""
    prediction, target, rows = paired(prediction, target, weight, numbers)
    ok = rows.check(allowed[0], "prediction", prediction) & rows.check(allowed[1], "target", target)
    return prediction, target, rows.weight, ok & rows.ok


def _prepare(
    prediction: Any, target: Any, weight: Any, allowed: tuple[Domain, Domain]
) -> tuple[jax.Array, jax.Array, jax.Array, Any]:
    """As `_checked`, as floats whose rows of zero weight are harmless."""
    prediction, target, weight, ok = _checked(prediction, target, weight, allowed)
    prediction, target = (masked(each, weight, 0.5) for each in floats(prediction, target))
    return prediction, target, weight, ok


def _errors(
    prediction: Any, target: Any, weight: Any
) -> tuple[jax.Array, jax.Array, jax.Array, Any]:
    """As `_prepare`, with the errors and the targets less one of them.

    NumPy data are subtracted in float64, or float32 would round away what large targets differ by.
    """
    prediction, target, weight, ok = _checked(prediction, target, weight, (NUMBER, FINITE))
    pair = floats(prediction, target)
    if is_traced(pair, weight) or any(isinstance(a, jax.Array) for a in (prediction, target)):
        return *_differences(*pair, weight), weight, ok
    prediction, target, counts = prediction.astype(float), target.astype(float), np.asarray(weight)
    with np.errstate(all="ignore"):
        exact = prediction - target, target - target[np.argmax(counts)]
        error, shifted = (a.astype(pair[0].dtype) for a in exact)
    error[counts == 0] = shifted[counts == 0] = 0
    return on_device(error), on_device(shifted), weight, ok


@jit
def _differences(
    prediction: jax.Array, target: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    prediction, target = masked(prediction, weight), masked(target, weight)
    return prediction - target, masked(target - target[jnp.argmax(weight)][None], weight)


@jit(static="squared")
def _mean_error(error: jax.Array, weight: jax.Array, squared: bool) -> jax.Array:
    return row_mean(jnp.square(error) if squared else jnp.sign(error) * error, weight).mean()


@matched
def mse(prediction: Any, target: Any, *, weight: Any = None) -> jax.Array:
    """The mean of `(prediction - target)**2`.

    Args:
        prediction: Shape `(n,)` or `(n, targets)`.
        target: The same shape.
        weight: Row weights, shape `(n,)`.

    Examples:
        >>> float(mse([1, 4], [2, 2]))
        2.5
    """
    error, _, weight, ok = _errors(prediction, target, weight)
    return nan_unless(_mean_error(error, weight, squared=True), ok)


@jit
def _root_mean_square(values: jax.Array, weight: jax.Array) -> jax.Array:
    """Scaled first, since the squares may overflow or underflow where their root does not."""
    largest = jax.lax.stop_gradient(jnp.abs(values).max(axis=0))
    unit = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
    square = row_mean(jnp.square(values / unit[None]), weight)
    return jnp.where(square == 0, 0, unit * jnp.sqrt(jnp.where(square == 0, 1, square)))


@matched
def rmse(prediction: Any, target: Any, *, weight: Any = None) -> jax.Array:
    """The square root of each target's mean squared error, averaged over the targets.

    Args:
        prediction: Shape `(n,)` or `(n, targets)`.
        target: The same shape.
        weight: Row weights, shape `(n,)`.

    Examples:
        >>> float(rmse([1, 5], [3, 3]))
        2.0
    """
    error, _, weight, ok = _errors(prediction, target, weight)
    return nan_unless(_root_mean_square(error, weight).mean(), ok)


@matched
def mae(prediction: Any, target: Any, *, weight: Any = None) -> jax.Array:
    """The mean of `|prediction - target|`.

    Args:
        prediction: Shape `(n,)` or `(n, targets)`.
        target: The same shape.
        weight: Row weights, shape `(n,)`.

    Examples:
        >>> float(mae([1, 4], [2, 2]))
        1.5
    """
    error, _, weight, ok = _errors(prediction, target, weight)
    return nan_unless(_mean_error(error, weight, squared=False), ok)


@jit
def _r2(error: jax.Array, shifted: jax.Array, weight: jax.Array, undefined: float) -> jax.Array:
    # Measuring from one of the rows makes the spread of a constant target exactly 0.
    spread = _root_mean_square(masked(shifted - row_mean(shifted, weight)[None], weight), weight)
    unexplained = ratio(_root_mean_square(error, weight), spread, 0)
    return jnp.where(spread == 0, undefined, 1 - jnp.square(unexplained)).mean()


@matched
def r2(
    prediction: Any, target: Any, *, weight: Any = None, undefined: float = math.nan
) -> jax.Array:
    """`1 - mse / variance(target)`.

    Args:
        prediction: Shape `(n,)` or `(n, targets)`.
        target: The same shape.
        weight: Row weights, shape `(n,)`.
        undefined: The value for a constant target, such as a single row.

    Examples:
        >>> float(r2([1, 3], [0, 4]))
        0.75
    """
    error, shifted, weight, ok = _errors(prediction, target, weight)
    return nan_unless(_r2(error, shifted, weight, undefined), ok)


def _poisson_half(y: jax.Array, mean: jax.Array, gap: jax.Array) -> jax.Array:
    return divergence(y, gap, log_ratio(y, safe_log(mean)))


@jit(static="family")
def _unit_deviance(mean: jax.Array, y: jax.Array, family: str) -> jax.Array:
    if family == "gamma":
        return 2 * divergence(jnp.ones_like(y), (mean - y) / mean, jnp.log(mean) - jnp.log(y))
    half = _poisson_half(y, mean, y - mean)
    return 2 * (half if family == "poisson" else half + _poisson_half(1 - y, 1 - mean, mean - y))


@matched
def deviance(
    prediction: Any, target: Any, *, weight: Any = None, family: str = "poisson"
) -> jax.Array:
    """The mean of twice the log-likelihood that the prediction loses to a perfect one.

    For the Poisson family a row's deviance is `2 (y log(y / m) - y + m)`.

    Args:
        prediction: Predicted means `m`, shape `(n,)` or `(n, targets)`.
        target: Observations `y`, the same shape.
        weight: Row weights, shape `(n,)`.
        family: `"poisson"`, `"gamma"`, `"bernoulli"` or `"normal"`, at unit dispersion.

    Examples:
        >>> float(deviance([1.5, 2.0], [0, 2]))
        1.5
    """
    one_of("family", family, ("normal", *_FAMILIES))
    if family == "normal":
        return mse(prediction, target, weight=weight)
    if family == "bernoulli" and _holds_labels(target):
        return 2 * log_loss(prediction, target, weight=weight)
    prediction, target, weight, ok = _prepare(prediction, target, weight, _FAMILIES[family])
    return nan_unless(row_mean(_unit_deviance(prediction, target, family), weight).mean(), ok)


def _holds_labels(target: Any) -> bool:
    return categories_of("target", target).ordered or column("target", target).dtype.kind in "UO"


def poisson_deviance_of_logs(log_mean: jax.Array, target: Any, *, weight: Any) -> jax.Array:
    """The Poisson `deviance` from log-means, which do not underflow."""
    log_mean, y, weight, ok = _prepare(log_mean, target, weight, (NUMBER, domains.NONNEGATIVE))
    halves = divergence(y, y - jnp.exp(log_mean), log_ratio(y, log_mean))
    return nan_unless(2 * row_mean(halves, weight).mean(), ok)
