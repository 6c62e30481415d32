"""The kernels of the clustering metrics."""

import functools
import operator

from jaxml._math.arrays import (
    Array,
    bin_last,
    distances,
    loop_map,
    namespace,
    portable,
    scan,
    segment_sum,
    take_last,
)
from jaxml.metrics._kernels import as_float, masked, ratio, row_mean

_TILE = 2**19


def _runs(*keys: Array) -> tuple[Array, Array]:
    """Marks the first row of each run of equal keys, and numbers each row's run."""
    xp = namespace(keys)
    changes = functools.reduce(operator.or_, [key[..., 1:] != key[..., :-1] for key in keys])
    first = xp.concatenate([xp.ones_like(keys[0][..., :1], bool), changes], axis=-1)
    return first, xp.cumsum(first, axis=-1, dtype="int32") - 1


def _cells(a: Array, b: Array, weight: Array) -> list[Array]:
    """The weight in each cell of the table of `a` against `b`, and in its row and its column.

    There are at most `n` cells with weight, so sorting finds them without knowing the labels. The
    rest are padding, of weight 0. The total weight comes last.
    """
    xp, n = namespace(a, b, weight), a.shape[-1]

    def pooled(values: Array, run: Array) -> Array:
        return take_last(bin_last(values, run, n), run)

    order = xp.lexsort(tuple(xp.broadcast_arrays(b, a)), axis=-1)
    a, b, weight = (take_last(each, order) for each in (a, b, weight))
    (first, cell), by_b = _runs(a, b), xp.argsort(b, axis=-1)
    row, col = _runs(a)[1], bin_last(_runs(take_last(b, by_b))[1], by_b, n)
    sizes = xp.where(first, pooled(weight, cell), 0)
    totals = sizes, pooled(sizes, row), pooled(sizes, col), sizes.sum(axis=-1, keepdims=True)
    return [as_float(each) for each in totals]


def _self_weight(weight: Array) -> Array:
    """How much of a row's weight is the row itself, and not a repeat of it."""
    return namespace(weight).minimum(weight, 1)


@portable
def rand_index(a: Array, b: Array, weight: Array) -> Array:
    """The adjusted Rand index."""
    cell, row, col, total = _cells(a, b, weight)

    def pairs(sizes: Array, partners: Array) -> Array:
        return (sizes / total * partners).sum(axis=-1) / total[..., 0]

    both = pairs(cell, cell) - pairs(weight, _self_weight(weight))
    only_a, only_b = pairs(cell, row - cell), pairs(cell, col - cell)
    neither = pairs(cell, (total - row) - (col - cell))
    spread = (both + only_a) * (only_a + neither) + (both + only_b) * (only_b + neither)
    index = ratio(2 * (both * neither - only_a * only_b), spread, 1)
    return namespace(index).where(only_a + only_b == 0, 1, index)


@portable
def shared_information(a: Array, b: Array, weight: Array) -> Array:
    """The mutual information over the mean entropy."""
    xp, (cell, row, col, total) = namespace(a), _cells(a, b, weight)

    def mean_log(top: Array, bottom: Array) -> Array:
        return xp.sum(cell / total * xp.log1p(ratio(top - bottom, bottom, 0) * (cell > 0)), axis=-1)

    # Neither sum of entropies has a negative term, so nothing cancels.
    unshared = mean_log(row, cell) + mean_log(col, cell)
    entropies = mean_log(total, row) + mean_log(total, col)
    return xp.clip(1 - ratio(unshared, entropies, 0), 0, 1)


@portable(static="k")
def mean_silhouette(labels: Array, x: Array, weight: Array, k: int, undefined: float) -> Array:
    """The mean silhouette of `k` clusters, from tiles of distances."""
    xp = namespace(labels, x, weight)
    if labels.ndim > 1:
        each = [xp.broadcast_to(a, (len(labels), *a.shape[1:])) for a in (labels, x, weight)]
        return loop_map(lambda one: mean_silhouette(*one, k, undefined), each)
    n, d = x.shape
    x = masked(x - x[xp.argmax(weight)][None], weight)
    x = ratio(x, xp.abs(x).max(), 0)
    size = min(n, 256, max(1, int((_TILE / d) ** 0.5)))

    def tiles(rows: Array) -> Array:
        padding = xp.zeros((-n % size, *rows.shape[1:]), rows.dtype)
        return xp.concatenate([rows, padding]).reshape(-1, size, *rows.shape[1:])

    blocks, mass = (tiles(labels), tiles(x), tiles(weight)), segment_sum(weight, labels, k)

    def of_tile(tile: tuple[Array, ...]) -> Array:
        def add(sums: Array, other: tuple[Array, ...]) -> tuple[Array, None]:
            gaps = distances(other[1], tile[1])
            return sums + segment_sum(other[2][:, None] * gaps, other[0], k), None

        sums = scan(add, xp.zeros((k, size), x.dtype), blocks)[0]
        member, peers = (
            tile[0][None] == xp.arange(k)[:, None],
            mass[tile[0]] - _self_weight(tile[2]),
        )
        inside = ratio(xp.sum(sums, axis=0, where=member), peers, 0)
        outside = xp.where(member, xp.inf, ratio(sums, mass[:, None], xp.inf)).min(axis=0)
        return xp.where(peers > 0, ratio(outside - inside, xp.maximum(inside, outside), 0), 0)

    scores = loop_map(of_tile, blocks, heavy=n > 4 * size).ravel()[:n]
    return xp.where(xp.sum(mass > 0) > 1, row_mean(scores, weight), undefined)
