"""Metrics of how scores order the rows: exact, with every distinct score as a threshold."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, one_of, same_shape
from jaxml._input.domains import float_dtype, floats, nan_unless
from jaxml._math.arrays import Array
from jaxml._math.output import Output
from jaxml.metrics._kernels import delivered, evaluate, run, valid_if, within
from jaxml.metrics._labels import Classes, encode_scored
from jaxml.metrics._rows import Rows, scored
from jaxml.metrics._scoring import built_in, gives_array
from jaxml.metrics._sweep import Area, area, points, under_precision, under_roc

_AVERAGES = ("macro", "micro", "weighted", None)


class RocCurve(NamedTuple):
    """The rates when rows scoring at least `thresholds` are called positive.

    Attributes:
        false_positive_rate: The share of the negative rows that are.
        true_positive_rate: The share of the positive rows that are.
        thresholds: From `inf` down to the lowest score.
    """

    false_positive_rate: jax.Array
    true_positive_rate: jax.Array
    thresholds: jax.Array


class PrecisionRecallCurve(NamedTuple):
    """Precision and recall when rows scoring at least `thresholds` are called positive.

    Attributes:
        precision: The share of those rows that are positive.
        recall: The share of the positive rows that are among them.
        thresholds: From `inf` down to the lowest score.
    """

    precision: jax.Array
    recall: jax.Array
    thresholds: jax.Array


def _sortable(scores: Array, *others: Any) -> Array:
    """Concrete scores enter traced code as ranks, since rounding to float32 would make ties."""
    if is_traced(scores):
        return scores if scores.dtype == jnp.int32 else floats(scores)[0]
    if is_traced(others) or scores.dtype == bool:
        return np.unique(scores, return_inverse=True)[1].reshape(scores.shape).astype("int32")
    return scores


def _prepare(scores: Any, target: Any, rows: Rows, classes: Classes) -> tuple[Any, Array, Any, Any]:
    """The scores, the class indices, whether traced values are good, and the result's dtype."""
    scores, encoded = encode_scored("scores", scores, target, rows, classes)
    ok = encoded.ok & rows.check(domains.NUMBER, "scores", scores)
    return scores, encoded.indices[0], ok, float_dtype(scores, rows.weight)


def _score(
    fraction: Area,
    scores: Any,
    target: Any,
    weight: Any,
    average: str | None,
    classes: Classes,
    undefined: float,
) -> jax.Array:
    one_of("average", average, _AVERAGES)
    scores, target, rows = scored("scores", scores, target, weight)
    if fraction is under_roc and classes is None and scores.ndim == 1 and not is_traced(target):
        # The AUC of one class is undefined whether it is the positive one or not.
        lone = np.all(target == target.flat[0])
        target = np.zeros(target.shape, int) if lone else target
    scores, labels, ok, dtype = _prepare(scores, target, rows, classes)
    others = labels, rows.weight, undefined
    return evaluate(area, dtype, ok, fraction, average, _sortable(scores, others), *others)


def _scorer(
    fraction: Area, output: Output, y: Array, weight: Array, average: str, undefined: float
) -> Array:
    one_of("average", average, _AVERAGES)
    scores = output.scores
    value = area(fraction, average, scores, y, weight, undefined)
    return valid_if(within(domains.NUMBER, scores, weight), value)


@built_in("scores", functools.partial(_scorer, under_roc), higher_is_better=True)
@matched
def roc_auc(
    scores: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "macro",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """The chance that a positive row outscores a negative one, with a tie counting half.

    Args:
        scores: Shape `(n,)`: anything that rises with the chance of the positive class. Or
            probabilities of shape `(n, classes)`; of two columns, the last is scored.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: How three or more classes, each against the rest, are combined: None returns them
            all, `"macro"` is their mean, `"weighted"` weighs them by their true rows, and
            `"micro"` ranks all the scores together.
        classes: The classes in the order of the columns. By default, the labels' own order.
        undefined: A class's value where it has no positive or no negative row.

    Returns:
        A scalar, or shape `(classes,)` for three or more classes when `average` is None.

    Examples:
        >>> float(roc_auc([0.2, 0.6, 0.6, 0.9], [0, 0, 1, 1]))
        0.875
    """
    return _score(under_roc, scores, target, weight, average, classes, undefined)


@built_in("scores", functools.partial(_scorer, under_precision), higher_is_better=True)
@matched
def average_precision(
    scores: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "macro",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`sum_k (recall_k - recall_(k-1)) * precision_k` over the thresholds, not interpolated.

    Args:
        scores: Higher for the positive class, shape `(n,)`; or probabilities, `(n, classes)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: For three or more classes: `"macro"`, `"weighted"`, `"micro"`, or None for each.
        classes: The classes in the order of the columns. By default, the labels' own order.
        undefined: A class's value where it has no positive row.

    Examples:
        >>> float(average_precision([0.9, 0.8, 0.7, 0.6], [1, 0, 0, 1]))
        0.75
    """
    return _score(under_precision, scores, target, weight, average, classes, undefined)


def _curve(scores: Any, target: Any, weight: Any, classes: Classes) -> list[jax.Array]:
    """The false positive rate, recall, precision and threshold at each point."""
    scores, target, rows = scored("scores", scores, target, weight)
    same_shape(scores=scores, target=target)
    scores, labels, ok, dtype = _prepare(scores, target, rows, classes)
    traced, others = is_traced(scores, labels, rows.weight), (labels, rows.weight)
    thresholds = floats(scores)[0].astype(dtype) if traced else scores.astype(float)
    distinct, *curves = run(points, thresholds, _sortable(scores, others), *others)
    return [nan_unless(each, ok) if traced else delivered(each[distinct], dtype) for each in curves]


@gives_array
@matched
def roc_curve(scores: Any, target: Any, *, weight: Any = None, classes: Classes = None) -> RocCurve:
    """The false and true positive rates at each threshold, from `inf` down to the lowest score.

    Args:
        scores: Anything that rises with the chance of the positive class, shape `(n,)`.
        target: True labels of two classes, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The negative and the positive class. By default, the labels' own order.

    Returns:
        One point per distinct score, after a first at `(0, 0)`. A traced call needs a fixed shape,
        so it returns `n + 1` points, with repeats for ties and for rows of zero weight.

    Examples:
        >>> roc_curve([0.2, 0.6, 0.6, 0.9], [0, 0, 1, 1]).true_positive_rate.tolist()
        [0.0, 0.5, 1.0, 1.0]
    """
    false_positive_rate, recall, _, thresholds = _curve(scores, target, weight, classes)
    return RocCurve(false_positive_rate, recall, thresholds)


@gives_array
@matched
def precision_recall_curve(
    scores: Any, target: Any, *, weight: Any = None, classes: Classes = None
) -> PrecisionRecallCurve:
    """Precision and recall at each threshold, from `inf` down to the lowest score.

    Args:
        scores: Anything that rises with the chance of the positive class, shape `(n,)`.
        target: True labels of two classes, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The negative and the positive class. By default, the labels' own order.

    Returns:
        One point per distinct score, after a first with precision 1 and recall 0: scikit-learn's
        points in reverse. A traced call returns `n + 1` points, with repeats.

    Examples:
        >>> precision_recall_curve([0.2, 0.9], [0, 1]).precision.tolist()
        [1.0, 1.0, 0.5]
    """
    _, recall, precision, thresholds = _curve(scores, target, weight, classes)
    return PrecisionRecallCurve(precision, recall, thresholds)
