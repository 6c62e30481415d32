"""One step of iterative refinement for least squares.

QR loses digits in proportion to the squared condition number times the residual. They are lost in
`x.T @ residual`, whose terms cancel, so that product is taken here in extended precision.
"""

import math

import jax
import jax.numpy as jnp

from jaxml._data.scaling import Scaling


def _split(matrix: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Each column as a part on a grid of `bits` bits, and the exact remainder."""
    exponent = jnp.frexp(jnp.abs(matrix).max(axis=0, keepdims=True))[1]
    grid = jnp.ldexp(jnp.ones((), matrix.dtype), exponent - bits)
    high = jnp.round(matrix / grid) * grid
    return high, matrix - high


def _exact_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.T @ b`, in which the product of the leading parts has no rounding at all."""
    bits = max(1, (jnp.finfo(a.dtype).nmant - math.ceil(math.log2(len(a)))) // 2)
    (a_high, a_low), (b_high, b_low) = _split(a, bits), _split(b, bits)
    return a_high.T @ b_high + (a_high.T @ b_low + a_low.T @ b)


def descent_direction(
    x: jax.Array, scaling: Scaling, weight: jax.Array, residual: jax.Array
) -> jax.Array:
    """`(weight * residual).T @ [1, working columns]`, from the user's unrounded columns."""
    counts = weight[:, None] > 0
    # Subtracting the centre is exact only for a column that lies within a factor of 2 of it.
    near = (jnp.abs(x - scaling.center[None]) < jnp.abs(scaling.center[None]) / 2) | ~counts
    pivot = jnp.where(near.all(axis=0), scaling.center, 0)
    design = jnp.where(counts, jnp.hstack([jnp.ones_like(weight)[:, None], x - pivot[None]]), 0)
    sums = _exact_product(jnp.where(counts, weight[:, None] * residual, 0), design)
    columns = (sums[:, 1:] - sums[:, :1] * (scaling.center - pivot)[None]) / scaling.scale[None]
    return jnp.hstack([sums[:, :1], columns])
