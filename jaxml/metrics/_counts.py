"""The confusion matrix, and the metrics of each class's one-against-the-rest counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxml._input import domains
from jaxml._input.checks import one_of
from jaxml._input.domains import float_dtype, with_rank
from jaxml._math.arrays import Array, bin_last, namespace, portable
from jaxml._math.output import Output
from jaxml.metrics._kernels import as_float, evaluate, ratio, row_mean, run
from jaxml.metrics._labels import Classes, encode
from jaxml.metrics._rows import paired

AVERAGES = ("binary", "macro", "micro", "weighted", None)


class Counts(NamedTuple):
    """True and false positives and negatives, as shares of the weight, shape `(..., classes)`."""

    tp: Array
    fp: Array
    fn: Array
    tn: Array


@portable(static="classes")
def _tally(prediction: Array, target: Array, weight: Array, classes: int) -> Array:
    # A float32 running total stops growing at 2**24, so each block of rows has its own.
    xp, n, cells = namespace(weight), weight.shape[-1], classes * classes
    size = max(1024, cells)
    block = with_rank(xp.arange(n, dtype="int32") // size, target.ndim)
    cell = (block * classes + target) * classes + prediction
    totals = bin_last(weight, cell, -(-n // size) * cells)
    return totals.reshape(*cell.shape[:-1], -1, classes, classes).sum(axis=-3, dtype=weight.dtype)


def confusion(
    prediction: Any, target: Any, weight: Any, classes: Classes, expected: int | None = None
) -> tuple[Array, Any, Any]:
    """The confusion matrix, the dtype of the weights, and False if traced values are bad."""
    prediction, target, rows = paired(prediction, target, weight)
    encoded = encode(rows, classes, expected, prediction=prediction, target=target)
    matrix = run(_tally, *encoded.indices, rows.weight, encoded.classes)
    return matrix, rows.weight.dtype, encoded.ok


def confusion_of(output: Output, y: Array, weight: Array) -> Array:
    """The confusion matrix of a classifier's output."""
    return _tally(output.labels, y, weight, output.class_count)


def one_against_rest(matrix: Array) -> Counts:
    """Each count as a sum of cells; subtracting from the total would lose the rare ones."""
    xp, matrix = namespace(matrix), as_float(matrix)
    shares = matrix / matrix.sum(axis=(-2, -1), keepdims=True)
    other = with_rank(1 - xp.eye(shares.shape[-1], dtype=shares.dtype), shares.ndim)
    wrong = shares * other
    with jax.default_matmul_precision("highest"):
        elsewhere = shares @ other
    right = shares.diagonal(axis1=-2, axis2=-1)
    return Counts(right, wrong.sum(-2), wrong.sum(-1), (elsewhere * other).sum(-2))


class Fraction(NamedTuple):
    """A metric of the counts of each class.

    Attributes:
        terms: Its numerator and denominator, from the counts and, for F-beta, `beta`.
        averages: The ways in which it combines the classes. For `"overall"`, `terms` takes an axis.
    """

    terms: Callable[..., tuple[Array, Array]]
    averages: tuple[str | None, ...] = AVERAGES

    def of_labels(
        self,
        prediction: Any,
        target: Any,
        weight: Any,
        average: str | None,
        classes: Classes,
        undefined: float,
        **options: Any,
    ) -> jax.Array:
        """The public metric."""
        ok = self._check(average, options)
        expected = 2 if average == "binary" else None
        matrix, dtype, valid = confusion(prediction, target, weight, classes, expected)
        arguments = self, average, matrix, undefined, *options.values()
        return evaluate(_averaged, float_dtype(dtype), ok & valid, *arguments)

    def scorer(
        self,
        output: Output,
        y: Array,
        weight: Array,
        average: str,
        undefined: float,
        **options: Any,
    ) -> Array:
        """The metric of a model's output."""
        self._check(average, options)
        matrix = confusion_of(output, y, weight)
        return _averaged(self, average, matrix, undefined, *options.values())

    def _check(self, average: str | None, options: dict[str, Any]) -> Any:
        one_of("average", average, self.averages)
        return domains.NONNEGATIVE.scalar("beta", options["beta"]) if options else True


@portable(static=("fraction", "average"))
def _averaged(
    fraction: Fraction, average: str | None, matrix: Array, undefined: float, *options: Any
) -> Array:
    xp, counts = namespace(matrix), one_against_rest(matrix)
    if average == "overall":
        return ratio(*fraction.terms(counts, axis=-1), undefined)
    present = counts.tp + counts.fp + counts.fn > 0
    if average == "micro":
        counts = Counts(*(xp.where(present, each, 0).sum(axis=-1) for each in counts))
    values = ratio(*fraction.terms(counts, *options), undefined)
    if average == "macro":
        return row_mean(values, present)
    if average == "weighted":
        return row_mean(values, counts.tp + counts.fn)
    return values[..., 1] if average == "binary" else values


def _fbeta(c: Counts, beta: Any) -> tuple[Array, Array]:
    square = namespace(c).asarray(beta, c.tp.dtype) ** 2
    return (1 + square) * c.tp, (1 + square) * c.tp + square * c.fn + c.fp


def _correlation(c: Counts, axis: int | tuple[()] = ()) -> tuple[Array, Array]:
    """Of each class's predicted and true indicators, with the moments summed over any `axis`."""
    xp, covariance = namespace(c), (c.tp * c.tn - c.fp * c.fn).sum(axis)
    predicted, true = (c.tp + c.fp) * (c.tn + c.fn), (c.tp + c.fn) * (c.tn + c.fp)
    return covariance, xp.sqrt(predicted.sum(axis)) * xp.sqrt(true.sum(axis))


PRECISION = Fraction(lambda c: (c.tp, c.tp + c.fp))
RECALL = Fraction(lambda c: (c.tp, c.tp + c.fn))
SPECIFICITY = Fraction(lambda c: (c.tn, c.tn + c.fp))
FALSE_POSITIVE_RATE = Fraction(lambda c: (c.fp, c.fp + c.tn))
F1 = Fraction(lambda c: (2 * c.tp, 2 * c.tp + c.fp + c.fn))
FBETA = Fraction(_fbeta)
MATTHEWS = Fraction(_correlation, ("overall", *AVERAGES))


@portable
def mean_recall(matrix: Array) -> Array:
    """The mean recall of the classes that occur."""
    tp, _, fn, _ = one_against_rest(matrix)
    return row_mean(ratio(tp, tp + fn, 0), tp + fn > 0)


@portable
def share_right(right: Array, weight: Array) -> Array:
    """The share of the weight in the rows that are right."""
    hits, misses = (as_float((rows * weight).sum(axis=-1)) for rows in (right, ~right))
    total = hits + misses
    # Past 2**24 float32 rounds the hits by enough to hide a few misses.
    many = (hits > 2**24) & (hits > misses)
    return namespace(total).where(many, 1 - misses / total, hits / total)
