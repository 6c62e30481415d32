"""Metrics of how scores order the rows: exact, with every distinct score as a threshold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, one_of, same_shape
from jaxml._input.domains import floats, nan_unless, on_device
from jaxml._programs import jit
from jaxml.metrics._labels import Classes, encode_scored
from jaxml.metrics._rows import Rows, class_mean, ratio, scored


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


class _Sweep(NamedTuple):
    """The rows from highest score to lowest. Tied rows share the totals of the last of them."""

    order: jax.Array
    positive: jax.Array
    tp: jax.Array
    fp: jax.Array
    last: jax.Array


def _sunk(scores: jax.Array, weight: jax.Array) -> jax.Array:
    """Ties the rows of zero weight with the lowest score, so that they add no threshold."""
    top = np.inf if scores.dtype.kind == "f" else 2**31 - 1
    return jnp.where(weight != 0, scores, jnp.min(scores, where=weight != 0, initial=top))


@jit
def _sweep(scores: jax.Array, positive: jax.Array, weight: jax.Array) -> _Sweep:
    scores = _sunk(jax.lax.stop_gradient(scores), weight)
    order = jnp.argsort(scores, descending=True, stable=False)
    scores, positive, weight = scores[order], positive[order], weight[order]
    n = len(scores)
    last = jnp.append(scores[1:] != scores[:-1], True)
    end = jax.lax.cummin(jnp.where(last, jnp.arange(n), n), reverse=True)
    split = jnp.stack([jnp.where(positive, weight, 0), jnp.where(positive, 0, weight)])
    totals = jnp.cumsum(split, axis=1)[:, end]
    (tp, fp), hits = totals / totals[:, -1].sum(), split[0] / totals[:, -1].sum()
    return _Sweep(order[end], hits, tp, fp, last)


def _from_zero(values: jax.Array) -> jax.Array:
    return jnp.pad(values, (1, 0))


def _auc(sweep: _Sweep) -> tuple[jax.Array, jax.Array]:
    # The areas under and over the curve, so that a perfect ranking gives exactly 1.
    tp, fp = _from_zero(sweep.tp), _from_zero(sweep.fp)
    under = jnp.maximum(jnp.sum(jnp.diff(fp) * (tp[1:] + tp[:-1])), 0)
    over = jnp.maximum(jnp.sum(jnp.diff(tp) * (fp[1:] + fp[:-1])), 0)
    return under, under + over


def _average_precision(sweep: _Sweep) -> tuple[jax.Array, jax.Array]:
    return jnp.sum(sweep.positive * ratio(sweep.tp, sweep.tp + sweep.fp, 0)), sweep.positive.sum()


def _sortable(scores: Any) -> jax.Array:
    """Concrete scores become ranks, since rounding them to float32 would make ties."""
    if not is_traced(scores):
        ranks = np.unique(scores, return_inverse=True)[1]
        return on_device(ranks.reshape(scores.shape).astype("int32"))
    return scores if scores.dtype == jnp.int32 else floats(scores)[0]


def _prepare(
    scores: Any, target: Any, rows: Rows, classes: Classes
) -> tuple[Any, jax.Array, Any, Any]:
    """The scores, the class indices, whether traced values are good, and the result's dtype."""
    scores, encoded = encode_scored("scores", scores, target, rows, classes)
    ok = encoded.ok & rows.check(domains.NUMBER, "scores", scores)
    dtype = jnp.promote_types(jnp.result_type(float, scores, rows.weight), jnp.float32)
    return scores, encoded.indices[0], ok, dtype


@jit(static=("fraction", "average"))
def _area(
    fraction: Callable[[_Sweep], tuple[jax.Array, jax.Array]],
    average: str | None,
    scores: jax.Array,
    labels: jax.Array,
    weight: jax.Array,
    undefined: float,
) -> jax.Array:
    def one(scores: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
        return ratio(*fraction(_sweep(scores, positive, weight)), undefined)

    if scores.ndim == 1 or scores.shape[1] == 2:
        return one(scores.reshape(len(scores), -1)[:, -1], labels == 1, weight)
    positive = labels[:, None] == jnp.arange(scores.shape[1])[None]
    if average == "micro":
        return one(scores.ravel(), positive.ravel(), jnp.repeat(weight, scores.shape[1]))
    values = jax.vmap(one, (1, 1, None))(scores, positive, weight)
    if average == "weighted":
        return class_mean(values, jnp.where(positive, weight[:, None], 0).sum(axis=0))
    return values.mean() if average == "macro" else values


def _score(
    fraction: Callable[[_Sweep], tuple[jax.Array, jax.Array]],
    scores: Any,
    target: Any,
    weight: Any,
    average: str | None,
    classes: Classes,
    undefined: float,
) -> jax.Array:
    one_of("average", average, ("macro", "micro", "weighted", None))
    scores, target, rows = scored("scores", scores, target, weight)
    if fraction is _auc and classes is None and scores.ndim == 1 and not is_traced(target):
        # The AUC of one class is undefined whether it is the positive one or not.
        lone = np.all(target == target.flat[0])
        target = np.zeros(target.shape, int) if lone else target
    scores, labels, ok, dtype = _prepare(scores, target, rows, classes)
    value = _area(fraction, average, _sortable(scores), labels, rows.weight, undefined)
    return nan_unless(value.astype(dtype), ok)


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
    return _score(_auc, scores, target, weight, average, classes, undefined)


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
    return _score(_average_precision, scores, target, weight, average, classes, undefined)


@jit(static="dtype")
def _points(
    scores: jax.Array, sortable: jax.Array, labels: jax.Array, weight: jax.Array, dtype: Any
) -> tuple[jax.Array, ...]:
    scores, sweep = scores.astype(dtype), _sweep(sortable, labels == 1, weight)
    thresholds = _sunk(scores, weight)[sweep.order]
    tp, fp = _from_zero(sweep.tp.astype(scores.dtype)), _from_zero(sweep.fp.astype(scores.dtype))
    rates = ratio(fp, fp[-1], jnp.nan), ratio(tp, tp[-1], jnp.nan), ratio(tp, tp + fp, 1)
    return sweep.last, *rates, jnp.pad(thresholds, (1, 0), constant_values=jnp.inf)


def _curve(scores: Any, target: Any, weight: Any, classes: Classes) -> list[jax.Array]:
    """The false positive rate, recall, precision and threshold at each point."""
    scores, target, rows = scored("scores", scores, target, weight)
    same_shape(scores=scores, target=target)
    scores, labels, ok, dtype = _prepare(scores, target, rows, classes)
    last, *points = _points(floats(scores)[0], _sortable(scores), labels, rows.weight, dtype)
    if is_traced(last, points):
        return [nan_unless(values, ok) for values in points]
    distinct = np.append(True, last)
    return [on_device(np.asarray(values)[distinct]) for values in points]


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
