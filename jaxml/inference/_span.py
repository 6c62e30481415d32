"""Whether one linear model's columns span another's, without keeping either design.

A random vector of one span is orthogonal to a random vector of the other's orthogonal complement
just if the spans are nested, but for a chance as small as the tolerance.
"""

from typing import NamedTuple

import numpy as np

from jaxml._data.designs import Design
from jaxml._input.checks import is_traced
from jaxml._math import linalg
from jaxml._math.arrays import Array, Flag, namespace, stop_gradient
from jaxml._objective.rows import Rows
from jaxml._runtime.precision import exact_matmul

# Each further vector multiplies the chance of missing a column by about the tolerance.
_VECTORS = 2
# The normal equations square the condition number, and each further pass wins digits back.
# By bytes per number. Well-conditioned columns need only one.
_PASSES = {4: 4, 8: 2}


class Span(NamedTuple):
    """The linear predictors that a model can reach. Each array is 0 in the rows of weight 0.

    Attributes:
        inside: Combinations of its columns, shape `(n, vectors)`.
        outside: Vectors that are orthogonal to all its columns, shape `(n, vectors)`.
        offset: Shape `(n, outputs)`, or `(n, 1)` if there is none.
        counted: Which rows have weight.
    """

    inside: Array
    outside: Array
    offset: Array
    counted: Array

    def compressed(self) -> "Span":
        """Without the rows of weight 0."""
        return Span(*(array[self.counted] for array in self))

    def holds(self, vectors: Array, eps: float, rounding: Array | float = 0) -> Array:
        """Whether it holds each column, which may be off by a length of `rounding`."""
        xp = namespace(self, vectors)
        entry = xp.sqrt((self.outside**2).mean())
        margin = entry * (eps ** (1 / 3) * xp.linalg.norm(vectors, axis=0) + rounding)
        # With as many columns as rows, nothing is left outside but rounding.
        return (abs(self.outside.T @ vectors) <= margin[None]).all() | (entry < eps**0.5)


def _scattered(rows: int, like: Array) -> Array:
    """A quadratic Weyl sequence in `(-0.5, 0.5)`, which needs no key and is no user's column."""
    index = namespace(like).arange(1, rows * _VECTORS + 1, dtype="uint32")
    shares = (index * index * np.uint32(2654435761)).astype(like.dtype) / 2.0**32
    return shares.reshape(_VECTORS, rows) - 0.5


def gram_inverse(design: Design, free: Array, weight: Array) -> Array:
    """A nearly generalised inverse of the weighted Gram matrix of the `free` columns."""
    xp, gram = namespace(design, weight), design.gram(weight)
    live = free & (gram.diagonal() > 0)
    unit = live / xp.sqrt(xp.where(live, gram.diagonal(), 1))
    gram = gram * unit[:, None] * unit[None]
    jitter = 10 * xp.finfo(gram.dtype).eps * (xp.abs(gram).sum(axis=0).max() + 1)
    return linalg.inverse(gram + jitter * xp.eye(len(gram), dtype=gram.dtype)) * xp.outer(
        unit, unit
    )


def span_of(rows: Rows, free: Array, weight: Array, inverse: Array) -> Span:
    """The `free` columns' span, given the `inverse` of their Gram matrix under any `weight`."""
    rows, weight, inverse = stop_gradient((rows, weight, inverse))
    xp, (n, p), counted = namespace(rows, inverse), rows.design.shape, rows.weight > 0
    outside = _scattered(n, weight) * counted[None]
    condition, eps = p * weight.sum() * inverse.diagonal().max(), np.finfo(weight.dtype).eps
    accurate = not is_traced(condition) and condition < eps ** (-1 / 3)
    for _ in range(1 if accurate else _PASSES[weight.dtype.itemsize]):
        outside = outside - weight[None] * rows.times(rows.transpose_times(outside) @ inverse)
    inside = rows.times(_scattered(p, weight) * free[None]) * counted[None]
    return Span(inside.T, outside.T, xp.where(counted[None], rows.offset, 0).T, counted)


@exact_matmul
def nesting(smaller: Span, larger: Span, eps: float) -> dict[str, Flag]:
    """What must be true of nested models, each under the words for its failing."""
    if not is_traced(smaller, larger):
        smaller, larger = smaller.compressed(), larger.compressed()
    outputs = {smaller.offset.shape[1], larger.offset.shape[1]} - {1}
    if len(smaller.counted) != len(larger.counted) or len(outputs) > 1:
        return {"were fitted to different rows or targets": False}
    xp, offsets = namespace(smaller, larger), (smaller.offset, larger.offset)
    rounding = 100 * eps * sum(xp.linalg.norm(offset, axis=0) for offset in offsets)
    return {
        "are not nested, since the larger's columns do not span the smaller's. Both must have the "
        "same rows in the same order": larger.holds(smaller.inside, eps),
        "are not nested, since one has an offset that the other lacks, and the larger's columns "
        "cannot make up the difference": larger.holds(offsets[0] - offsets[1], eps, rounding),
    }
