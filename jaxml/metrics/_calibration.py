"""Whether predicted probabilities are as large as the frequencies that they predict."""

import functools
from typing import Any

import jax
import numpy as np

from jaxml._input.arguments import matched
from jaxml._input.checks import count
from jaxml._math.arrays import Array, cond, fori_loop, namespace, portable
from jaxml._math.logits import sigmoid
from jaxml._math.output import Output
from jaxml.metrics._kernels import as_float, masked, row_mean, valid_if
from jaxml.metrics._labels import Classes
from jaxml.metrics._probabilistic import of_probabilities
from jaxml.metrics._scoring import built_in

_MOST_STEPS = 40


def _forecasts(p: Array, labels: Array) -> tuple[Array, Array]:
    """The probability of the last of two classes, or else of the likeliest, and if it came true."""
    if p.ndim == labels.ndim or p.shape[-1] == 2:
        return p if p.ndim == labels.ndim else p[..., 1], labels == 1
    return p.max(axis=-1), p.argmax(axis=-1) == labels


@portable(static="bins")
def _error(p: Array, labels: Array, weight: Array, bins: int) -> Array:
    xp, (p, true) = namespace(p), _forecasts(masked(p, weight), labels)
    places = xp.minimum(xp.floor(p * bins), bins - 1)
    return sum(abs(row_mean((true - p) * (places == place), weight)) for place in range(bins))  # type: ignore[return-value]


@portable
def _slope(odds: Array, true: Array, weight: Array) -> Array:
    """By Newton's method from a slope of 0, which never overshoots in the first step."""
    xp, odds = namespace(odds, weight), masked(odds, weight)
    weight, tolerance = as_float(weight).astype(odds.dtype), np.finfo(odds.dtype).eps ** 0.5
    odds = odds - row_mean(odds, weight)[..., None]
    spread, share = xp.sqrt(row_mean(odds**2, weight)), row_mean(true + 0 * odds, weight)
    odds = odds / spread[..., None]

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        level, slope, _ = state
        p = sigmoid(level[..., None] + slope[..., None] * odds)
        gaps, bends = true - p, p * (1 - p)
        first, second, a, b, c = (
            row_mean(each, weight)
            for each in (gaps, gaps * odds, bends, bends * odds, bends * odds**2)
        )
        step = (a * second - b * first) / (a * c - b * b)
        return level + (first - b * step) / a, slope + step, xp.abs(step) / (1 + xp.abs(slope))

    def unless_still(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return cond((state[2] > tolerance).any(), lambda: advance(state), lambda: state)

    start = xp.log(share / (1 - share)), 0 * spread, 1 + 0 * spread
    _, slope, change = advance(fori_loop(0, _MOST_STEPS, unless_still, start))
    return valid_if(change <= tolerance, slope / spread)


def _require_two(classes: int) -> None:
    if classes != 2:
        raise ValueError(f"calibration_slope scores two classes, but there are {classes}.")


@portable
def _slope_of_probabilities(p: Array, labels: Array, weight: Array) -> Array:
    _require_two(2 if p.ndim == labels.ndim else p.shape[-1])
    xp, (p, true) = namespace(p), _forecasts(masked(p, weight, 0.5), labels)
    return _slope(xp.log(p) - xp.log1p(-p), true, weight)


def _error_of_logits(output: Output, y: Array, weight: Array, bins: int) -> Array:
    return _error(output.probabilities, y, weight, bins=count("bins", bins))


def _slope_of_logits(output: Output, y: Array, weight: Array) -> Array:
    _require_two(output.class_count)
    return _slope(output.scores, y == 1, weight)


@built_in("probabilities", _error_of_logits, higher_is_better=False)
@matched
def calibration_error(
    probabilities: Any, target: Any, *, weight: Any = None, classes: Classes = None, bins: int = 10
) -> jax.Array:
    """The mean gap between predicted and observed frequency, within bins of the prediction.

    Of three classes or more, it takes the probability of each row's likeliest.

    Args:
        probabilities: Of the positive class, shape `(n,)`; or of each, shape `(n, classes)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The classes in the order of the columns. By default, the labels' own order.
        bins: How many bins, of equal width.

    Examples:
        >>> float(calibration_error([0.25, 0.25, 0.75, 0.75], [0, 1, 1, 1]))
        0.25
    """
    kernel = functools.partial(_error, bins=count("bins", bins))
    return of_probabilities(kernel, probabilities, target, weight, classes)


@built_in("scores", _slope_of_logits, higher_is_better=None)
@matched
def calibration_slope(
    probabilities: Any, target: Any, *, weight: Any = None, classes: Classes = None
) -> jax.Array:
    """The slope of a logistic regression of two classes on their predicted log-odds.

    It is 1 for calibrated predictions, and lower for overconfident ones. It is NaN if they
    separate the classes, or if any is 0 or 1.

    Args:
        probabilities: Of the positive class, shape `(n,)`; or of each, shape `(n, 2)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The classes in the order of the columns. By default, the labels' own order.

    Examples:
        >>> round(float(calibration_slope([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])), 4)
        0.5
    """
    return of_probabilities(_slope_of_probabilities, probabilities, target, weight, classes)
