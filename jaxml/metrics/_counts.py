"""The confusion matrix, and each class's one-against-the-rest counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._input.checks import one_of
from jaxml._input.domains import nan_unless
from jaxml._programs import jit
from jaxml.metrics._labels import Classes, encode
from jaxml.metrics._rows import class_mean, paired, ratio


class Counts(NamedTuple):
    """True and false positives and negatives, as shares of the total weight, shape `(classes,)`."""

    tp: jax.Array
    fp: jax.Array
    fn: jax.Array
    tn: jax.Array


@jit(static="classes")
def _tally(prediction: jax.Array, target: jax.Array, weight: jax.Array, classes: int) -> jax.Array:
    # A float32 running total stops growing at 2**24, so each block of rows has its own.
    n, cells = len(weight), classes * classes
    size = max(1024, cells)
    block = jnp.arange(n, dtype=jnp.int32) // size
    totals = jnp.zeros((-(-n // size), classes, classes), weight.dtype)
    return totals.at[block, target, prediction].add(weight).sum(axis=0, dtype=weight.dtype)


def confusion(
    prediction: Any, target: Any, weight: Any, classes: Classes, expected: int | None = None
) -> tuple[jax.Array, Any]:
    """The confusion matrix, and False if traced values are bad."""
    prediction, target, rows = paired(prediction, target, weight)
    encoded = encode(rows, classes, expected, prediction=prediction, target=target)
    return _tally(*encoded.indices, rows.weight, encoded.classes), encoded.ok


@jit
def one_against_rest(matrix: jax.Array) -> Counts:
    """Each count as a sum of cells; subtracting from the total would lose the rare ones."""
    if not jnp.issubdtype(matrix.dtype, jnp.floating):
        matrix = matrix.astype(float)
    shares = matrix / matrix.sum()
    other = 1 - jnp.eye(len(shares), dtype=shares.dtype)
    wrong = shares * other
    elsewhere = jnp.matmul(shares, other, precision="highest")
    return Counts(jnp.diag(shares), wrong.sum(0), wrong.sum(1), (elsewhere * other).sum(0))


def averaged(
    fraction: Callable[[Counts], tuple[jax.Array, jax.Array]],
    prediction: Any,
    target: Any,
    weight: Any,
    average: str | None,
    classes: Classes,
    undefined: float,
) -> jax.Array:
    """Evaluates a metric, given as a numerator and a denominator, and averages it over classes."""
    one_of("average", average, ("binary", "macro", "micro", "weighted", None))
    matrix, ok = confusion(prediction, target, weight, classes, 2 if average == "binary" else None)
    counts = one_against_rest(matrix)
    present = counts.tp + counts.fp + counts.fn > 0
    if average == "micro":
        counts = Counts(*(jnp.where(present, each, 0).sum() for each in counts))
    values = ratio(*fraction(counts), undefined)
    if average == "binary":
        values = values[1]
    elif average == "macro":
        values = class_mean(values, present)
    elif average == "weighted":
        values = class_mean(values, counts.tp + counts.fn)
    return nan_unless(values, ok)
