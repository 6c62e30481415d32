"""Metrics of predicted probabilities."""

from collections.abc import Callable
from typing import Any

import jax

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.domains import float_dtype
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.logits import binary_loss, one_hot
from jaxml._math.output import Output
from jaxml._math.softmax_losses import label_loss
from jaxml.metrics._kernels import evaluate, masked, row_mean, working
from jaxml.metrics._labels import Classes, encode_scored
from jaxml.metrics._rows import scored
from jaxml.metrics._scoring import built_in


def of_probabilities(
    kernel: Callable[..., Array], probabilities: Any, target: Any, weight: Any, classes: Classes
) -> jax.Array:
    """Checks the arguments, and applies a kernel of the probabilities and the class indices."""
    probabilities, target, rows = scored("probabilities", probabilities, target, weight)
    probabilities, encoded = encode_scored("probabilities", probabilities, target, rows, classes)
    if probabilities.ndim == 1:
        ok = rows.check(domains.PROBABILITY, "probabilities", probabilities)
    else:
        ok = domains.all_along(domains.on_simplex("probabilities", probabilities, rows.kept))
    arrays = *working(probabilities), *encoded.indices, rows.weight
    return evaluate(kernel, float_dtype(probabilities), ok & encoded.ok, *arrays)


@portable
def mean_log_loss(p: Array, labels: Array, weight: Array) -> Array:
    """The kernel of `log_loss`."""
    xp, p = namespace(p), masked(p, weight, 0.5)
    if p.ndim == labels.ndim:
        logs = xp.log(xp.where(labels == 1, p, 1)) + xp.log1p(-xp.where(labels == 1, 0, p))
    else:
        logs = xp.log(xp.take_along_axis(p, labels[..., None], axis=-1)[..., 0])
    return row_mean(0 - logs, weight)


def log_loss_of_logits(output: Output, y: Array, weight: Array) -> Array:
    """`log_loss` from a classifier's logits, which do not underflow."""
    if output.kind == "logits":
        return row_mean(label_loss(output.raw, y), weight)
    ones = y.astype(output.raw.dtype)
    return row_mean(binary_loss(output.raw, ones, 1 - ones), weight)


@portable
def _brier(p: Array, labels: Array, weight: Array) -> Array:
    xp, p = namespace(p), masked(p, weight)
    if p.ndim == labels.ndim:
        return row_mean(xp.square(p - labels), weight)
    squares = xp.square(p - one_hot(labels, p.shape[-1]))
    return row_mean(squares[..., 1] if p.shape[-1] == 2 else squares.sum(axis=-1), weight)


def _brier_of_logits(output: Output, y: Array, weight: Array) -> Array:
    return _brier(output.probabilities, y, weight)


@built_in("logits", log_loss_of_logits, higher_is_better=False)
@matched
def log_loss(
    probabilities: Any, target: Any, *, weight: Any = None, classes: Classes = None
) -> jax.Array:
    """The mean of `-log(p)`, where `p` is the probability given to the true class.

    Nothing is clipped, so a true class of probability 0 gives infinity.

    Args:
        probabilities: Of the positive class, shape `(n,)`; or of each, shape `(n, classes)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The classes in the order of the columns. By default, the labels' own order.

    Examples:
        >>> round(float(log_loss([1e-30, 0.5], [1, 0])), 3)
        34.885
    """
    return of_probabilities(mean_log_loss, probabilities, target, weight, classes)


@built_in("probabilities", _brier_of_logits, higher_is_better=False)
@matched
def brier(
    probabilities: Any, target: Any, *, weight: Any = None, classes: Classes = None
) -> jax.Array:
    """The mean squared distance between the probabilities and the one-hot true class.

    With two classes only the positive one counts, `(p - y)**2`, as in scikit-learn.

    Args:
        probabilities: Of the positive class, shape `(n,)`; or of each, shape `(n, classes)`.
        target: True labels, shape `(n,)`.
        weight: Row weights, shape `(n,)`.
        classes: The classes in the order of the columns. By default, the labels' own order.

    Examples:
        >>> float(brier([0.5, 1.0], [0, 1]))
        0.125
    """
    return of_probabilities(_brier, probabilities, target, weight, classes)
