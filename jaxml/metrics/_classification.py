"""Metrics of predicted labels."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced
from jaxml._input.domains import float_dtype, nan_unless
from jaxml._math.arrays import Array
from jaxml._math.output import Output
from jaxml.metrics import _counts
from jaxml.metrics._counts import confusion
from jaxml.metrics._kernels import delivered, evaluate
from jaxml.metrics._labels import Classes, check_labels, check_spelling
from jaxml.metrics._rows import paired
from jaxml.metrics._scoring import built_in, gives_array


def _accuracy(output: Output, y: Array, weight: Array) -> Array:
    return _counts.share_right(output.labels == y, weight)


def _balanced_accuracy(output: Output, y: Array, weight: Array) -> Array:
    return _counts.mean_recall(_counts.confusion_of(output, y, weight))


@gives_array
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
    matrix, dtype, ok = confusion(prediction, target, weight, classes)
    matrix = delivered(matrix, dtype)
    if ok is True or jnp.issubdtype(dtype, jnp.floating):
        return nan_unless(matrix, ok)
    return jnp.where(ok, matrix, -1)


@built_in("labels", _accuracy, higher_is_better=True)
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
    dtype = float_dtype(rows.weight)
    return evaluate(_counts.share_right, dtype, ok & rows.ok, right, rows.weight)


@built_in("labels", _balanced_accuracy, higher_is_better=True)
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
    matrix, dtype, ok = confusion(prediction, target, weight, classes)
    return evaluate(_counts.mean_recall, float_dtype(dtype), ok, matrix)


@built_in("labels", _counts.PRECISION.scorer, higher_is_better=True)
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
    return _counts.PRECISION.of_labels(prediction, target, weight, average, classes, undefined)


@built_in("labels", _counts.RECALL.scorer, higher_is_better=True)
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
    return _counts.RECALL.of_labels(prediction, target, weight, average, classes, undefined)


@built_in("labels", _counts.SPECIFICITY.scorer, higher_is_better=True)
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
    return _counts.SPECIFICITY.of_labels(prediction, target, weight, average, classes, undefined)


@built_in("labels", _counts.FALSE_POSITIVE_RATE.scorer, higher_is_better=False)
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
    return _counts.FALSE_POSITIVE_RATE.of_labels(
        prediction, target, weight, average, classes, undefined
    )


@built_in("labels", _counts.F1.scorer, higher_is_better=True)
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
    return _counts.F1.of_labels(prediction, target, weight, average, classes, undefined)


@built_in("labels", _counts.FBETA.scorer, higher_is_better=True)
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
    options = weight, average, classes, undefined
    return _counts.FBETA.of_labels(prediction, target, *options, beta=beta)


@built_in("labels", _counts.MATTHEWS.scorer, higher_is_better=True)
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
    if average == "overall" and classes is None and is_traced(prediction, target):
        classes = 2
    return _counts.MATTHEWS.of_labels(prediction, target, weight, average, classes, undefined)
