"""The kernels of the regression metrics. Each column is scored, and the scores are averaged."""

from typing import Any

from jaxml._math.arrays import Array, namespace, portable, stop_gradient
from jaxml._math.logits import safe_log
from jaxml._math.special import divergence, log_ratio
from jaxml.metrics._kernels import masked, ratio, row_mean


def _column_mean(scores: Array, weight: Array) -> Array:
    return scores.mean(axis=tuple(range(weight.ndim - 1, scores.ndim)))


def _mean(values: Array, weight: Array) -> Array:
    return _column_mean(row_mean(values, weight), weight)


def _error(prediction: Array, target: Array, weight: Array) -> Array:
    return masked(prediction, weight) - masked(target, weight)


def _root_mean_square(values: Array, weight: Array) -> Array:
    """Scaled first, since the squares may overflow or underflow where their root does not."""
    xp, rows = namespace(values), weight.ndim - 1
    largest = stop_gradient(xp.abs(values).max(axis=rows))
    unit = xp.where((largest > 0) & (largest < xp.inf), largest, 1)
    square = row_mean(xp.square(values / xp.expand_dims(unit, rows)), weight)
    return xp.where(square == 0, 0, unit * xp.sqrt(xp.where(square == 0, 1, square)))


@portable
def squared(prediction: Array, target: Array, weight: Array) -> Array:
    """The mean squared error."""
    return _mean(_error(prediction, target, weight) ** 2, weight)


@portable
def root_squared(prediction: Array, target: Array, weight: Array) -> Array:
    """The root of the mean squared error."""
    return _column_mean(_root_mean_square(_error(prediction, target, weight), weight), weight)


@portable
def absolute(prediction: Array, target: Array, weight: Array) -> Array:
    """The mean absolute error, whose slope at an error of 0 is 0."""
    error = _error(prediction, target, weight)
    return _mean(namespace(error).sign(error) * error, weight)


@portable
def explained(prediction: Array, target: Array, weight: Array, undefined: float) -> Array:
    """The share of the target's variance that the prediction explains."""
    xp, rows, target = namespace(prediction), weight.ndim - 1, masked(target, weight)
    # Measuring from one of the rows makes the spread of a constant target exactly 0.
    heaviest = weight.argmax(axis=-1).reshape(weight.shape[:-1] + (1,) * (target.ndim - rows))
    shifted = masked(target - xp.take_along_axis(target, heaviest, rows), weight)
    centred = masked(shifted - xp.expand_dims(row_mean(shifted, weight), rows), weight)
    spread = _root_mean_square(centred, weight)
    unexplained = ratio(_root_mean_square(_error(prediction, target, weight), weight), spread, 0)
    return _column_mean(xp.where(spread == 0, undefined, 1 - xp.square(unexplained)), weight)


def _poisson_half(y: Array, mean: Array, gap: Array) -> Array:
    return divergence(y, gap, log_ratio(y, safe_log(mean)))


@portable
def poisson(mean: Array, y: Array, weight: Array) -> Array:
    """The mean Poisson deviance."""
    mean, y = masked(mean, weight, 0.5), masked(y, weight, 0.5)
    return 2 * _mean(_poisson_half(y, mean, y - mean), weight)


@portable
def poisson_of_logs(log_mean: Array, y: Array, weight: Array) -> Array:
    """The same from log-means, which do not underflow."""
    log_mean, y = masked(log_mean, weight, 0.5), masked(y, weight, 0.5)
    gap = y - namespace(log_mean).exp(log_mean)
    return 2 * _mean(divergence(y, gap, log_ratio(y, log_mean)), weight)


@portable
def gamma(mean: Array, y: Array, weight: Array) -> Array:
    """The mean gamma deviance."""
    xp, mean, y = namespace(mean), masked(mean, weight, 0.5), masked(y, weight, 0.5)
    halves = divergence(xp.ones_like(y), (mean - y) / mean, xp.log(mean) - xp.log(y))
    return 2 * _mean(halves, weight)


@portable
def bernoulli(mean: Array, y: Array, weight: Array) -> Array:
    """The mean Bernoulli deviance, for targets that may be proportions."""
    mean, y = masked(mean, weight, 0.5), masked(y, weight, 0.5)
    halves = _poisson_half(y, mean, y - mean) + _poisson_half(1 - y, 1 - mean, mean - y)
    return 2 * _mean(halves, weight)


@portable
def pinball(prediction: Array, target: Array, weight: Array, quantile: float) -> Array:
    """The mean pinball loss."""
    error = _error(prediction, target, weight)
    return _mean(error * ((error > 0).astype(error.dtype) - quantile), weight)


@portable
def of_family(prediction: Array, target: Array, weight: Array, family: Any) -> Array:
    """The mean deviance of a family of one output, whose link is the logarithm or none."""
    xp = namespace(prediction, target, weight)
    mean, y = xp.broadcast_arrays(*(masked(each, weight, 1) for each in (prediction, target)))
    z, flat = (xp.log(mean) if family.kind == "log_mean" else mean).reshape(1, -1), y.reshape(1, -1)
    return 2 * _mean((family.loss(z, flat) - family.least_loss(flat)).reshape(y.shape), weight)
