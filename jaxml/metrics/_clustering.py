"""How well clusters agree with known groups, and how well they stand apart."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced
from jaxml._input.domains import floats, nan_unless, on_device
from jaxml._programs import jit
from jaxml.metrics._labels import Classes, check_labels, check_spelling, encode
from jaxml.metrics._rows import column, masked, numbers, paired, ratio, row_mean, weigh

_TILE = 2**19


def _partitions(prediction: Any, target: Any, weight: Any) -> tuple[list[jax.Array], Any]:
    """Two columns of numeric labels and their weights, and False if traced values are bad."""
    prediction, target, rows = paired(prediction, target, weight)
    ok, arrays = rows.ok, []
    for name, labels in ("prediction", prediction), ("target", target):
        ok = ok & check_labels(rows, **{name: labels})
        if not is_traced(labels):
            check_spelling(rows, **{name: labels})
            labels = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        arrays.append(on_device(labels))
    return [*arrays, rows.weight], ok


def _cells(a: jax.Array, b: jax.Array, weight: jax.Array) -> tuple[jax.Array, ...]:
    """The weight in each cell of the table of `a` against `b`, and in its row and its column.

    There are at most `n` cells with weight, so sorting finds them without knowing the labels. The
    rest are padding, of weight 0. The total weight comes last.
    """
    n = len(a)

    def runs(*keys: jax.Array) -> jax.Array:
        changes = functools.reduce(jnp.logical_or, [key[1:] != key[:-1] for key in keys])
        return jnp.cumsum(jnp.pad(changes, (1, 0)), dtype=jnp.int32)

    a, b, weight = jax.lax.sort((a, b, weight), num_keys=2)
    cell, row, order = runs(a, b), runs(a), jnp.argsort(b)
    blank = jnp.zeros(n, jnp.int32)
    row, col = blank.at[cell].set(row), blank.at[cell].set(blank.at[order].set(runs(b[order])))
    sizes = jax.ops.segment_sum(weight, cell, n)
    totals = [jax.ops.segment_sum(sizes, index, n)[index] for index in (row, col)]
    return tuple(floats(sizes, *totals, sizes.sum()))


def _own_share(weight: jax.Array) -> jax.Array:
    """How much of a row's weight is the row itself, and not a repeat of it."""
    return jnp.minimum(weight, 1)


@jit
def _adjusted_rand(a: jax.Array, b: jax.Array, weight: jax.Array) -> jax.Array:
    cell, row, col, total = _cells(a, b, weight)
    share = cell / total
    both = (share @ cell - jnp.sum(weight / total * _own_share(weight))) / total
    only_a, only_b = share @ (row - cell) / total, share @ (col - cell) / total
    neither = share @ ((total - row) - (col - cell)) / total
    spread = (both + only_a) * (only_a + neither) + (both + only_b) * (only_b + neither)
    index = ratio(2 * (both * neither - only_a * only_b), spread, 1)
    return jnp.where(only_a + only_b == 0, 1, index)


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
    arrays, ok = _partitions(prediction, target, weight)
    with jax.default_matmul_precision("highest"):
        return nan_unless(_adjusted_rand(*arrays), ok)


@jit
def _normalized_information(a: jax.Array, b: jax.Array, weight: jax.Array) -> jax.Array:
    cell, row, col, total = _cells(a, b, weight)

    def mean_log(top: jax.Array, bottom: jax.Array) -> jax.Array:
        return jnp.sum(cell / total * jnp.log1p(ratio(top - bottom, bottom, 0) * (cell > 0)))

    # Neither sum of entropies has a negative term, so nothing cancels.
    unshared = mean_log(row, cell) + mean_log(col, cell)
    entropies = mean_log(total, row) + mean_log(total, col)
    return jnp.clip(1 - ratio(unshared, entropies, 0), 0, 1)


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
    arrays, ok = _partitions(prediction, target, weight)
    return nan_unless(_normalized_information(*arrays), ok)


@jit(static="k")
def _silhouette(
    labels: jax.Array, x: jax.Array, weight: jax.Array, k: int, undefined: Any
) -> jax.Array:
    n, d = x.shape
    x = masked(x - x[jnp.argmax(weight)][None], weight)
    x = ratio(x, jnp.abs(x).max(), 0)
    size = min(n, 256, max(1, int((_TILE / d) ** 0.5)))

    def tiles(rows: jax.Array) -> jax.Array:
        rows = jnp.pad(rows, [(0, -n % size)] + [(0, 0)] * (rows.ndim - 1))
        return rows.reshape(-1, size, *rows.shape[1:])

    blocks, mass = (tiles(labels), tiles(x), tiles(weight)), jax.ops.segment_sum(weight, labels, k)

    def of_tile(tile: tuple[jax.Array, ...]) -> jax.Array:
        def add(sums: jax.Array, other: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            gaps = jnp.sqrt(jnp.sum((other[1][:, :, None] - tile[1].T[None]) ** 2, axis=1))
            return sums + jax.ops.segment_sum(other[2][:, None] * gaps, other[0], k), None

        sums = jax.lax.scan(add, jnp.zeros((k, size), x.dtype), blocks)[0]
        own, peers = tile[0][None] == jnp.arange(k)[:, None], mass[tile[0]] - _own_share(tile[2])
        inside = ratio(jnp.sum(sums, axis=0, where=own), peers, 0)
        outside = jnp.where(own, jnp.inf, ratio(sums, mass[:, None], jnp.inf)).min(axis=0)
        return jnp.where(peers > 0, ratio(outside - inside, jnp.maximum(inside, outside), 0), 0)

    scores = jax.lax.map(of_tile, blocks).ravel()[:n]
    return jnp.where(jnp.sum(mass > 0) > 1, row_mean(scores, weight), undefined)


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
    given, prediction, x = prediction, column("prediction", prediction), numbers("x", x)
    if x.ndim > 2 or x.shape[:1] != prediction.shape:
        raise ValueError(
            f"prediction has shape {prediction.shape} but x has shape {x.shape}; "
            "they must be (n,) and (n, d)."
        )
    rows = weigh(weight, len(x), prediction=given)
    encoded = encode(rows, classes, None, prediction=prediction)
    ok = rows.check(domains.FINITE, "x", x) & encoded.ok
    x, weight = floats(x.reshape(len(x), -1), rows.weight)
    return nan_unless(_silhouette(encoded.indices[0], x, weight, encoded.classes, undefined), ok)
