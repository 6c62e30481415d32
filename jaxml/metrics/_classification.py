"""Metrics of predicted labels."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, one_of
from jaxml._input.domains import nan_unless
from jaxml._programs import jit
from jaxml.metrics._counts import Counts, averaged, confusion, one_against_rest
from jaxml.metrics._labels import Classes, check_labels, check_spelling
from jaxml.metrics._rows import class_mean, paired, ratio


@matched
def confusion_matrix(
    prediction: Any, target: Any, *, weight: Any = None, classes: Classes = None
) -> jax.Array:
    """The weight of rows of true class `i` that were predicted as class `j`, at `[i, j]`.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The classes in order, or their number. Required when the labels are traced.

    Returns:
        Shape `(classes, classes)`. Without weights, or with boolean or concrete integer ones, it
        holds exact integers. These cannot be NaN, so bad traced labels make every count -1.

    Examples:
        >>> confusion_matrix(["a", "b", "b"], ["a", "a", "b"]).tolist()
        [[1, 1], [0, 1]]
    """
    matrix, ok = confusion(prediction, target, weight, classes)
    if jnp.issubdtype(matrix.dtype, jnp.floating):
        return nan_unless(matrix, ok)
    return jnp.where(ok, matrix, -1)


@matched
def accuracy(prediction: Any, target: Any, *, weight: Any = None) -> jax.Array:
    """The share of rows whose label is right.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.

    Examples:
        >>> float(accuracy([0, 1, 1, 2], [0, 1, 2, 2]))
        0.75
    """
    prediction, target, rows = paired(prediction, target, weight)
    ok = check_labels(rows, prediction=prediction, target=target)
    right = jnp.asarray(prediction) == target if is_traced(target) else prediction == target
    if target.dtype.kind == "U":
        check_spelling(rows, ~right, prediction=prediction, target=target)
    return nan_unless(_share_right(right, rows.weight), ok, rows.ok)


@jit
def _share_right(right: jax.Array, weight: jax.Array) -> jax.Array:
    hits, misses = jnp.where(right, weight, 0).sum(), jnp.where(right, 0, weight).sum()
    if not jnp.issubdtype(hits.dtype, jnp.floating):
        hits, misses = hits.astype(float), misses.astype(float)
    total = hits + misses
    # Past 2**24 float32 rounds the hits by enough to hide a few misses.
    return jnp.where((hits > 2**24) & (hits > misses), 1 - misses / total, hits / total)


@matched
def balanced_accuracy(
    prediction: Any, target: Any, *, weight: Any = None, classes: Classes = None
) -> jax.Array:
    """The mean recall of the classes that occur in `target`.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The classes, or their number. Required when the labels are traced.

    Examples:
        >>> float(balanced_accuracy([0, 0, 0, 0], [0, 0, 0, 1]))
        0.5
    """
    matrix, ok = confusion(prediction, target, weight, classes)
    tp, _, fn, _ = one_against_rest(matrix)
    return nan_unless(class_mean(ratio(tp, tp + fn, 0), tp + fn > 0), ok)


@matched
def precision(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "binary",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`tp / (tp + fp)`: the share of predicted positives that are positive.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: `"binary"` scores the last of two classes. The others take each class against the
            rest: None returns them all, `"macro"` is their mean over the classes that occur in
            either argument, `"weighted"` weighs them by their true rows, and `"micro"` pools
            their counts.
        classes: The classes in order, or their number. Required for traced labels, unless they
            are 0 and 1 and `average` is `"binary"`.
        undefined: A class's value where the denominator is 0.

    Returns:
        A scalar, or shape `(classes,)` when `average` is None.

    Examples:
        >>> float(precision([1, 1, 0], [1, 0, 0])), float(precision([0, 0], [1, 0]))
        (0.5, nan)
    """
    options = weight, average, classes, undefined
    return averaged(lambda c: (c.tp, c.tp + c.fp), prediction, target, *options)


@matched
def recall(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "binary",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`tp / (tp + fn)`: the share of positives that are found.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: `"binary"`, `"macro"`, `"weighted"`, `"micro"`, or None for each class's value.
        classes: The classes in order, or their number. The last of two is the positive one.
        undefined: A class's value where the denominator is 0.

    Examples:
        >>> float(recall([1, 0, 0], [1, 1, 0]))
        0.5
    """
    options = weight, average, classes, undefined
    return averaged(lambda c: (c.tp, c.tp + c.fn), prediction, target, *options)


@matched
def specificity(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "binary",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`tn / (tn + fp)`: the share of negatives that are predicted negative.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: `"binary"`, `"macro"`, `"weighted"`, `"micro"`, or None for each class's value.
        classes: The classes in order, or their number. The last of two is the positive one.
        undefined: A class's value where the denominator is 0.

    Examples:
        >>> float(specificity([1, 0, 1], [0, 0, 1]))
        0.5
    """
    options = weight, average, classes, undefined
    return averaged(lambda c: (c.tn, c.tn + c.fp), prediction, target, *options)


@matched
def false_positive_rate(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "binary",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`fp / (fp + tn)`: the share of negatives that are predicted positive.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: `"binary"`, `"macro"`, `"weighted"`, `"micro"`, or None for each class's value.
        classes: The classes in order, or their number. The last of two is the positive one.
        undefined: A class's value where the denominator is 0.

    Examples:
        >>> float(false_positive_rate([1, 0, 1], [0, 0, 1]))
        0.5
    """
    options = weight, average, classes, undefined
    return averaged(lambda c: (c.fp, c.fp + c.tn), prediction, target, *options)


@matched
def f1(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "binary",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`2 tp / (2 tp + fp + fn)`: the harmonic mean of precision and recall.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: `"binary"`, `"macro"`, `"weighted"`, `"micro"`, or None for each class's value.
        classes: The classes in order, or their number. The last of two is the positive one.
        undefined: A class's value where the denominator is 0.

    Examples:
        >>> float(f1([1, 1, 0, 0], [1, 0, 1, 0]))
        0.5
    """
    options = weight, average, classes, undefined
    return averaged(lambda c: (2 * c.tp, 2 * c.tp + c.fp + c.fn), prediction, target, *options)


@matched
def fbeta(
    prediction: Any,
    target: Any,
    *,
    beta: Any = 1.0,
    weight: Any = None,
    average: str | None = "binary",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """`(1 + beta**2) tp / ((1 + beta**2) tp + beta**2 fn + fp)`.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        beta: A scalar: how many times more recall matters than precision.
        weight: Row weights, shape `(n,)`.
        average: `"binary"`, `"macro"`, `"weighted"`, `"micro"`, or None for each class's value.
        classes: The classes in order, or their number. The last of two is the positive one.
        undefined: A class's value where the denominator is 0.

    Examples:
        >>> round(float(fbeta([1, 1], [1, 0], beta=2)), 4)
        0.8333
    """
    ok = domains.NONNEGATIVE.scalar("beta", beta)

    def fraction(c: Counts) -> tuple[jax.Array, jax.Array]:
        square = jnp.asarray(beta, c.tp.dtype) ** 2
        return (1 + square) * c.tp, (1 + square) * c.tp + square * c.fn + c.fp

    value = averaged(fraction, prediction, target, weight, average, classes, undefined)
    return nan_unless(value, ok)


def _covariances(c: Counts) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The covariance of the predicted and true indicators of each class, and their variances."""
    return c.tp * c.tn - c.fp * c.fn, (c.tp + c.fp) * (c.tn + c.fn), (c.tp + c.fn) * (c.tn + c.fp)


def _correlation(both: jax.Array, first: jax.Array, second: jax.Array) -> tuple[Any, Any]:
    return both, jnp.sqrt(first) * jnp.sqrt(second)


@matched
def matthews(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    average: str | None = "overall",
    classes: Classes = None,
    undefined: float = math.nan,
) -> jax.Array:
    """The correlation between predicted and true labels.

    For two classes it is `(tp tn - fp fn) / sqrt((tp + fp) (tp + fn) (tn + fp) (tn + fn))`.

    Args:
        prediction: Labels, shape `(n,)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        average: `"overall"` extends that to any number of classes, as scikit-learn does.
            `"binary"`, `"macro"`, `"weighted"`, `"micro"` and None score each class against the
            rest.
        classes: The classes in order, or their number. The last of two is the positive one.
        undefined: A class's value where the denominator is 0.

    Examples:
        >>> round(float(matthews([1, 1, 0, 0], [1, 0, 0, 0])), 4)
        0.5774
    """
    one_of("average", average, ("overall", "binary", "macro", "micro", "weighted", None))
    if average != "overall":
        options = weight, average, classes, undefined
        return averaged(lambda c: _correlation(*_covariances(c)), prediction, target, *options)
    expected = 2 if classes is None and is_traced(prediction, target) else None
    matrix, ok = confusion(prediction, target, weight, classes, expected)
    totals = (each.sum() for each in _covariances(one_against_rest(matrix)))
    return nan_unless(ratio(*_correlation(*totals), undefined), ok)
