"""How well clusters agree with known groups, and how well they stand apart."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced
from jaxml._input.domains import float_dtype, floats, nan_unless
from jaxml._math.arrays import Array
from jaxml._math.output import Output
from jaxml.metrics._kernels import evaluate, valid_if, within, working
from jaxml.metrics._labels import WHOLE, Classes, check_labels, check_spelling, encode
from jaxml.metrics._partitions import mean_silhouette, rand_index, shared_information
from jaxml.metrics._rows import column, numbers, paired, weigh
from jaxml.metrics._scoring import built_in


def _agreement(
    kernel: Callable[..., Array], prediction: Any, target: Any, weight: Any
) -> jax.Array:
    """Checks two columns of labels, and applies a kernel of them as numbers."""
    prediction, target, rows = paired(prediction, target, weight)
    ok, arrays = rows.ok, []
    for name, labels in ("prediction", prediction), ("target", target):
        ok = ok & check_labels(rows, **{name: labels})
        if not is_traced(labels):
            check_spelling(rows, **{name: labels})
            labels = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        arrays.append(labels)
    return evaluate(kernel, float_dtype(rows.weight), ok, *arrays, rows.weight)


def _agreement_scorer(
    kernel: Callable[..., Array], output: Output, y: Array, weight: Array
) -> Array:
    value = kernel(output.labels, y, weight)
    whole = not jnp.issubdtype(y.dtype, jnp.floating)
    return value if whole else valid_if(within(WHOLE, y, weight), value)


def _require_rows(prediction: tuple[int, ...], x: tuple[int, ...]) -> None:
    if len(x) > 2 or x[:1] != prediction:
        raise ValueError(
            f"prediction has shape {prediction} but x has shape {x}; they must be (n,) and (n, d)."
        )


def _silhouette_scorer(output: Output, x: Array, weight: Array, undefined: float) -> Array:
    labels, rows = output.labels, weight.ndim - 1
    _require_rows(labels.shape[rows:], x.shape[rows:])
    x, weight = working(x.reshape(*weight.shape, -1), weight)
    value = mean_silhouette(labels, x, weight, max(output.class_count, 2), undefined)
    return valid_if(within(domains.FINITE, x, weight), value)


@built_in("clusters", functools.partial(_agreement_scorer, rand_index), higher_is_better=True)
@matched
def adjusted_rand(prediction: Any, target: Any, *, weight: Any = None) -> jax.Array:
    """The share of pairs of rows on which two partitions agree, rescaled so that chance gives 0.

    It is 1 for the same partition, whatever the groups are called. Memory is linear in the rows.

    Args:
        prediction: Each row's cluster, shape `(n,)`.
        target: Each row's true group, shape `(n,)`.
        weight: Row weights, shape `(n,)`.

    Examples:
        >>> round(float(adjusted_rand([1, 1, 0, 2], ["a", "a", "b", "b"])), 4)
        0.5714
    """
    return _agreement(rand_index, prediction, target, weight)


@built_in(
    "clusters", functools.partial(_agreement_scorer, shared_information), higher_is_better=True
)
@matched
def normalized_mutual_information(prediction: Any, target: Any, *, weight: Any = None) -> jax.Array:
    """The mutual information of two partitions over the mean of their entropies, from 0 to 1.

    Args:
        prediction: Each row's cluster, shape `(n,)`.
        target: Each row's true group, shape `(n,)`.
        weight: Row weights, shape `(n,)`.

    Examples:
        >>> round(float(normalized_mutual_information([1, 1, 0, 2], ["a", "a", "b", "b"])), 4)
        0.8
    """
    return _agreement(shared_information, prediction, target, weight)


@built_in("clusters", _silhouette_scorer, higher_is_better=True)
@matched
def silhouette(
    prediction: Any,
    x: Any,
    *,
    weight: Any = None,
    classes: Classes = None,
    undefined: float = np.nan,
) -> jax.Array:
    """The mean of `(b - a) / max(a, b)`, from -1 to 1.

    `a` is a row's mean Euclidean distance from the rest of its cluster, and `b` that from the
    nearest other cluster. A row alone in its cluster scores 0. Time is quadratic in the rows, and
    memory is linear.

    Args:
        prediction: Each row's cluster, shape `(n,)`.
        x: The rows, shape `(n, d)` or `(n,)`. `cross_validate` passes the held-out ones.
        weight: Row weights, shape `(n,)`.
        classes: The clusters or their number, if `prediction` is traced.
        undefined: The value when there is one cluster.

    Examples:
        >>> round(float(silhouette([0, 0, 1, 1], [0, 1, 10, 11])), 3)
        0.9
    """
    given, on_device = prediction, isinstance(x, jax.Array)
    prediction, x = column("prediction", prediction), numbers("x", x)
    _require_rows(prediction.shape, x.shape)
    rows = weigh(weight, len(x), prediction=given)
    encoded = encode(rows, classes, None, prediction=prediction)
    ok = rows.check(domains.FINITE, "x", x) & encoded.ok
    arrays, options = (x.reshape(len(x), -1), rows.weight), (encoded.classes, undefined)
    if on_device:  # Quadratic work repays compiling, and may have an accelerator.
        return nan_unless(mean_silhouette(*encoded.indices, *floats(*arrays), *options), ok)
    dtype = float_dtype(*arrays)
    return evaluate(mean_silhouette, dtype, ok, *encoded.indices, *working(*arrays), *options)
