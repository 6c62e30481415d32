"""Metrics of predicted probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced
from jaxml._input.domains import floats, nan_unless
from jaxml._math.softmax_losses import label_loss
from jaxml._programs import jit
from jaxml.metrics._labels import Classes, columns_of, encode, encode_scored
from jaxml.metrics._rows import Rows, column, masked, row_mean, scored, weigh


def _prepare(
    probabilities: Any, target: Any, weight: Any, classes: Classes
) -> tuple[Any, jax.Array, Rows, Any]:
    """The probabilities, the class indices, the rows, and whether traced values are good."""
    probabilities, target, rows = scored("probabilities", probabilities, target, weight)
    probabilities, encoded = encode_scored("probabilities", probabilities, target, rows, classes)
    if probabilities.ndim == 1:
        ok = rows.check(domains.PROBABILITY, "probabilities", probabilities)
    else:
        ok = domains.all_along(domains.on_simplex("probabilities", probabilities, rows.kept))
    return probabilities, encoded.indices[0], rows, ok & encoded.ok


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
    p, labels, rows, ok = _prepare(probabilities, target, weight, classes)
    # Concrete logarithms are taken before rounding to float32, which would turn 1 - 1e-9 into 1.
    xp: Any = jnp if is_traced(p, labels, rows.weight) else np
    p = masked(floats(p)[0], rows.weight, 0.5) if xp is jnp else p * np.float32(1)
    labels = xp.asarray(labels)
    with np.errstate(divide="ignore", invalid="ignore"):
        if p.ndim == 1:
            logs = xp.log(xp.where(labels == 1, p, 1)) + xp.log1p(-xp.where(labels == 1, 0, p))
        else:
            logs = xp.log(xp.take_along_axis(p, labels[:, None], axis=1)[:, 0])
    return nan_unless(row_mean(floats(0 - logs)[0], rows.weight), ok)


def log_loss_of_logits(logits: jax.Array, target: Any, *, weight: Any, classes: int) -> jax.Array:
    """`log_loss` from logits of shape `(n, classes)`, which do not underflow."""
    target = column("target", target)
    rows = weigh(weight, len(target))
    encoded = encode(rows, classes, columns_of("logits", logits, target), target=target)
    losses = label_loss(masked(logits, rows.weight), encoded.indices[0])
    return nan_unless(row_mean(losses, rows.weight), encoded.ok)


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
    p, labels, rows, ok = _prepare(probabilities, target, weight, classes)
    return nan_unless(_brier(floats(p)[0], labels, rows.weight), ok)


@jit
def _brier(p: jax.Array, labels: jax.Array, weight: jax.Array) -> jax.Array:
    p = masked(p, weight)
    if p.ndim == 1:
        squares = jnp.square(p - labels)
    else:
        squares = jnp.square(p - jax.nn.one_hot(labels, p.shape[1], dtype=p.dtype))
        squares = squares[:, 1] if p.shape[1] == 2 else squares.sum(axis=1)
    return row_mean(squares, weight)
