"""One step of iterative refinement for least squares.

QR loses digits in proportion to the squared condition number times the residual. They are lost in
`x.T @ residual`, whose terms cancel, so that product is taken here in extended precision.
"""

import math

import numpy as np

from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace


def _split(matrix: Array, bits: int) -> tuple[Array, Array]:
    """Each column as a part on a grid of `bits` bits, and the exact remainder."""
    xp = namespace(matrix)
    exponent = xp.frexp(xp.abs(matrix).max(axis=0, keepdims=True))[1]
    grid = xp.ldexp(xp.ones((), matrix.dtype), exponent - bits)
    high = xp.round(matrix / grid) * grid
    return high, matrix - high


def _exact_product(a: Array, b: Array) -> Array:
    """`a.T @ b`, in which the product of the leading parts has no rounding at all."""
    bits = max(1, (np.finfo(a.dtype).nmant - math.ceil(math.log2(len(a)))) // 2)
    (a_high, a_low), (b_high, b_low) = _split(a, bits), _split(b, bits)
    return a_high.T @ b_high + (a_high.T @ b_low + a_low.T @ b)


def descent_direction(x: Array, scaling: Scaling, weight: Array, residual: Array) -> Array:
    """`(weight * residual).T @ [1, working columns]`, from the user's unrounded columns."""
    xp = namespace(x)
    counts = weight[:, None] > 0
    # Subtracting the centre is exact only for a column that lies within a factor of 2 of it.
    near = (xp.abs(x - scaling.center[None]) < xp.abs(scaling.center[None]) / 2) | ~counts
    pivot = xp.where(near.all(axis=0), scaling.center, 0)
    design = xp.where(counts, xp.hstack([xp.ones_like(weight)[:, None], x - pivot[None]]), 0)
    sums = _exact_product(xp.where(counts, weight[:, None] * residual, 0), design)
    columns = (sums[:, 1:] - sums[:, :1] * (scaling.center - pivot)[None]) / scaling.scale[None]
    return xp.hstack([sums[:, :1], columns])
