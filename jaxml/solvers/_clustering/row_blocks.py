"""Passes over the rows in blocks that stay in cache, with the rows along the last axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._math.arrays import on_cpu


def block_size(n: int, width: int) -> int:
    """An even share of `n` rows, for a pass that makes `width` numbers from each row."""
    most = max(64, (2**16 if on_cpu() else 2**24) // width)
    return max(1, -(-n // max(1, -(-n // most))))


def cut(rows: jax.Array, size: int, pad: str = "edge") -> jax.Array:
    """Turns `(n, ...)` into `(blocks, ..., size)`. Weights take `pad="constant"`, for zeros."""
    padding = [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1)
    blocks = jnp.pad(rows, padding, pad) if padding[0][1] else rows
    return jnp.moveaxis(blocks.reshape(len(blocks) // size, size, *rows.shape[1:]), 1, -1)


def joined(blocks: jax.Array, n: int) -> jax.Array:
    """Undoes `cut`."""
    return jnp.moveaxis(blocks, -1, 1).reshape(-1, *blocks.shape[1:-1])[:n]


def summed(function: Callable[[Any], Any], blocks: Any) -> Any:
    """The sum over the blocks of a pytree of arrays."""
    first = jax.tree.map(lambda leaf: leaf[0], blocks)
    if len(jax.tree.leaves(blocks)[0]) == 1:
        return function(first)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))
    return jax.lax.scan(
        lambda total, block: (jax.tree.map(jnp.add, total, function(block)), None), zeros, blocks
    )[0]
