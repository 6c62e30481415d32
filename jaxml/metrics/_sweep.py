"""The kernels of the ranking metrics: one sort, then running totals down the thresholds."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxml._input.domains import with_rank
from jaxml._math.arrays import Array, namespace, portable, reverse_cummin, stop_gradient, take_last
from jaxml._math.logits import one_hot
from jaxml.metrics._kernels import as_float, ratio, row_mean


class Sweep(NamedTuple):
    """The rows from highest score to lowest. Tied rows share the totals of the last of them.

    Attributes:
        order: The last row that is tied with each.
        positive: Each row's share of the weight, or 0 if it is negative.
        tp: The share of the positive rows so far.
        fp: That of the negative rows.
        last: Whether the next row has a lower score.
    """

    order: Array
    positive: Array
    tp: Array
    fp: Array
    last: Array


Area: TypeAlias = Callable[[Sweep], tuple[Array, Array]]


def _sunk(scores: Array, weight: Array) -> Array:
    """Ties the rows of zero weight with the lowest score, so that they add no threshold."""
    xp, kept = namespace(scores, weight), weight != 0
    if xp is np and kept.all():
        return scores
    top = np.inf if scores.dtype.kind == "f" else np.iinfo(scores.dtype).max
    return xp.where(kept, scores, xp.min(scores, -1, where=kept, initial=top, keepdims=True))


def _sweep(scores: Array, positive: Array, weight: Array) -> Sweep:
    xp, n = namespace(scores, positive, weight), scores.shape[-1]
    scores = _sunk(stop_gradient(scores), weight)
    order = xp.argsort(scores, axis=-1, stable=False)[..., ::-1]
    scores, weight, positive = (take_last(a, order) for a in (scores, weight, positive))
    last = _padded(scores[..., 1:] != scores[..., :-1], True, front=False)
    hits = weight * positive
    tp, fp = xp.cumsum(hits, axis=-1), xp.cumsum(weight * ~positive, axis=-1)
    if xp is not np or not last.all():
        end = reverse_cummin(xp.where(last, with_rank(xp.arange(n), last.ndim), n))
        order, tp, fp = (take_last(a, end) for a in (order, tp, fp))
    total = as_float(tp[..., -1:] + fp[..., -1:])
    return Sweep(order, hits / total, tp / total, fp / total, last)


def _padded(values: Array, fill: float = 0, front: bool = True) -> Array:
    xp = namespace(values)
    edge = xp.full((*values.shape[:-1], 1), fill, values.dtype)
    return xp.concatenate([edge, values] if front else [values, edge], axis=-1)


def under_roc(sweep: Sweep) -> tuple[Array, Array]:
    """The area under the curve, and that plus the area over it, so that perfect is exactly 1."""
    xp, tp, fp = namespace(sweep), _padded(sweep.tp), _padded(sweep.fp)
    under = xp.maximum(xp.sum(xp.diff(fp) * (tp[..., 1:] + tp[..., :-1]), axis=-1), 0)
    over = xp.maximum(xp.sum(xp.diff(tp) * (fp[..., 1:] + fp[..., :-1]), axis=-1), 0)
    return under, under + over


def under_precision(sweep: Sweep) -> tuple[Array, Array]:
    """The positive rows' precisions summed by weight, and their weight."""
    precision = ratio(sweep.tp, sweep.tp + sweep.fp, 0)
    return (sweep.positive * precision).sum(axis=-1), sweep.positive.sum(axis=-1)


@portable(static=("fraction", "average"))
def area(
    fraction: Area,
    average: str | None,
    scores: Array,
    labels: Array,
    weight: Array,
    undefined: float,
) -> Array:
    """The area under a curve, of the last of two classes or averaged over more."""

    def one(scores: Array, positive: Array, weight: Array) -> Array:
        return ratio(*fraction(_sweep(scores, positive, weight)), undefined)

    if scores.ndim == labels.ndim:
        return one(scores, labels == 1, weight)
    xp, classes = namespace(scores), scores.shape[-1]
    if classes == 2:
        return one(scores[..., 1], labels == 1, weight)
    positive = one_hot(labels, classes)
    if average == "micro":
        pooled = (a.reshape(*a.shape[:-2], -1) for a in (scores, positive))
        return one(next(pooled), next(pooled), xp.repeat(weight, classes, axis=-1))
    scores, positive, weight = (a.swapaxes(-2, -1) for a in (scores, positive, weight[..., None]))
    values = one(scores, positive, weight)
    if average == "weighted":
        return row_mean(values, (positive * weight).sum(axis=-1))
    return values.mean(axis=-1) if average == "macro" else values


@portable
def points(scores: Array, sortable: Array, labels: Array, weight: Array) -> tuple[Array, ...]:
    """Which points are distinct, then each one's false positive rate, recall, precision, threshold.

    It takes no leading axes.
    """
    sweep = _sweep(sortable, labels == 1, weight)
    tp, fp = (_padded(each.astype(scores.dtype)) for each in (sweep.tp, sweep.fp))
    rates = ratio(fp, fp[-1], np.nan), ratio(tp, tp[-1], np.nan), ratio(tp, tp + fp, 1)
    return _padded(sweep.last, True), *rates, _padded(_sunk(scores, weight)[sweep.order], np.inf)
