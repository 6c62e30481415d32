"""Metrics of predicted means. With several targets, each is scored and the scores are averaged."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxml._input.arguments import matched
from jaxml._input.checks import one_of
from jaxml._input.domains import (
    FINITE,
    NONNEGATIVE,
    NUMBER,
    POSITIVE,
    PROBABILITY,
    Domain,
    float_dtype,
)
from jaxml._input.labels import categories_of
from jaxml._math.arrays import Array
from jaxml._math.output import Output
from jaxml.metrics import _errors
from jaxml.metrics._kernels import evaluate, valid_if, within, working
from jaxml.metrics._probabilistic import log_loss_of_logits, mean_log_loss, of_probabilities
from jaxml.metrics._rows import column, numbers, paired
from jaxml.metrics._scoring import Numbered, built_in, named


class _Measure(NamedTuple):
    """A kernel, and the predictions and targets that it allows."""

    kernel: Callable[..., Array]
    predictions: Domain = NUMBER
    targets: Domain = FINITE

    def of_means(self, prediction: Any, target: Any, weight: Any, *options: Any) -> jax.Array:
        """The public metric."""
        prediction, target, rows = paired(prediction, target, weight, numbers)
        ok = rows.check(self.predictions, "prediction", prediction)
        ok = ok & rows.check(self.targets, "target", target) & rows.ok
        arrays = *working(prediction, target), rows.weight
        return evaluate(self.kernel, float_dtype(prediction, target), ok, *arrays, *options)

    def scorer(self, output: Output, y: Array, weight: Array, **options: Any) -> Array:
        """The metric of a model's output."""
        mean, y = working(output.mean, y)
        ok = within(self.predictions, mean, weight) & within(self.targets, y, weight)
        return valid_if(ok, self.kernel(mean, y, weight, **options))


_MSE, _RMSE = _Measure(_errors.squared), _Measure(_errors.root_squared)
_PINBALL = _Measure(_errors.pinball)
_MAE, _R2 = _Measure(_errors.absolute), _Measure(_errors.explained)
_DEVIANCES = {
    "normal": _MSE,
    "poisson": _Measure(_errors.poisson, NONNEGATIVE, NONNEGATIVE),
    "gamma": _Measure(_errors.gamma, POSITIVE, POSITIVE),
    "bernoulli": _Measure(_errors.bernoulli, PROBABILITY, PROBABILITY),
}


def _measure(family: Any) -> _Measure:
    """That of a deviance, given `named(family)`."""
    if not isinstance(family, Numbered):
        one_of("family", family, (*_DEVIANCES, "categorical"))
        return _DEVIANCES[family]
    own, logged = family.family, family.family.kind == "log_mean"
    kernel = functools.partial(_errors.of_family, family=own)
    return _Measure(kernel, POSITIVE if logged else NUMBER, NONNEGATIVE if logged else FINITE)


def _pinball(output: Output, y: Array, weight: Array, quantile: float) -> Array:
    _require_quantile(quantile)
    return _PINBALL.scorer(output, y, weight, quantile=quantile)


def _require_quantile(quantile: float) -> None:
    if not 0 < quantile < 1:
        raise ValueError(f"quantile must lie strictly between 0 and 1, but it is {quantile}.")


def _deviance(output: Output, y: Array, weight: Array, family: Any) -> Array:
    if output.kind in ("logit", "logits"):
        return 2 * log_loss_of_logits(output, y, weight)
    if output.kind == "log_mean" and family == "poisson":
        value = _errors.poisson_of_logs(*working(output.raw, y), weight)
        return valid_if(within(NONNEGATIVE, y, weight), value)
    return _measure(family).scorer(output, y, weight)


@built_in("mean", _MSE.scorer, higher_is_better=False)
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
    return _MSE.of_means(prediction, target, weight)


@built_in("mean", _RMSE.scorer, higher_is_better=False)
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
    return _RMSE.of_means(prediction, target, weight)


@built_in("mean", _MAE.scorer, higher_is_better=False)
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
    return _MAE.of_means(prediction, target, weight)


@built_in("mean", _R2.scorer, higher_is_better=True)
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
    return _R2.of_means(prediction, target, weight, undefined)


@built_in("mean", _deviance, higher_is_better=False)
@matched
def deviance(
    prediction: Any, target: Any, *, weight: Any = None, family: Any = "poisson"
) -> jax.Array:
    """The mean of twice the log-likelihood that the prediction loses to a perfect one.

    For the Poisson family a row's deviance is `2 (y log(y / m) - y + m)`.

    Args:
        prediction: Predicted means `m`, shape `(n,)` or `(n, targets)`.
        target: Observations `y`, the same shape.
        weight: Row weights, shape `(n,)`.
        family: `"poisson"`, `"gamma"`, `"bernoulli"`, `"categorical"` or `"normal"`, or a built-in
            family such as `families.tweedie(1.5)`. It is at unit dispersion.

    Examples:
        >>> float(deviance([1.5, 2.0], [0, 2]))
        1.5
    """
    if (family := named(family)) == "categorical" or (
        family == "bernoulli" and _holds_labels(target)
    ):
        return of_probabilities(lambda *a: 2 * mean_log_loss(*a), prediction, target, weight, None)
    return _measure(family).of_means(prediction, target, weight)


@built_in("mean", _pinball, higher_is_better=False)
@matched
def pinball(
    prediction: Any, target: Any, *, weight: Any = None, quantile: float = 0.5
) -> jax.Array:
    """The mean error, with shortfalls weighted by `quantile` and excesses by `1 - quantile`.

    Args:
        prediction: Predicted quantiles, shape `(n,)` or `(n, targets)`.
        target: The same shape.
        weight: Row weights, shape `(n,)`.
        quantile: Which one they are. When it scores `models.quantile`, by default that model's.

    Examples:
        >>> float(pinball([1, 4], [3, 3], quantile=0.75))
        0.875
    """
    _require_quantile(quantile)
    return _PINBALL.of_means(prediction, target, weight, quantile)


def _holds_labels(target: Any) -> bool:
    return categories_of("target", target).ordered or column("target", target).dtype.kind in "UO"
