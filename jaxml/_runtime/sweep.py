"""Sums over the rows in blocks, so that temporaries stay small and in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._runtime import devices


def summed(
    function: Callable[..., jax.Array], weight: jax.Array, *arrays: Any, block: int
) -> jax.Array:
    """Adds up `function(weight, *arrays)` over blocks of about `block` rows of each device.

    All arrays have the rows last. The last block may overlap the one before; `weight` is 0 there.
    """
    shards = devices.row_shards()
    n = weight.shape[-1] // shards
    count = -(-n // block)
    if count == 1:
        return function(weight, *arrays)
    size = -(-n // count)

    def of_block(index: Any) -> jax.Array:
        begin = jnp.minimum(index * size, n - size)

        def cut(array: jax.Array) -> jax.Array:
            by_device = array.reshape(*array.shape[:-1], shards, n)
            return jax.lax.dynamic_slice_in_dim(by_device, begin, size, -1).reshape(
                *array.shape[:-1], -1
            )

        fresh = jnp.tile(begin + jnp.arange(size) >= index * size, shards)
        own = cut(weight)
        return function(jnp.where(jnp.broadcast_to(fresh, own.shape), own, 0), *map(cut, arrays))

    zero = jnp.zeros_like(jax.eval_shape(of_block, 0))
    return jax.lax.fori_loop(0, count, lambda index, total: total + of_block(index), zero)
