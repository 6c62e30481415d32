"""Passes over the rows in blocks that stay in cache, with the rows along the last axis."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._math.arrays import (
    Array,
    compiling,
    loop_map,
    namespace,
    on_cpu,
)
from jaxml._math.rows import sum_over
from jaxml._runtime.trees import take

_WORTH_THREADS = 4


def block_size(n: int, width: int) -> int:
    """An even share of `n` rows, for a pass that makes `width` numbers from each row."""
    most = max(64, (2**17 if not compiling() else 2**16 if on_cpu() else 2**24) // width)
    return max(1, -(-n // max(1, -(-n // most))))


def cut(rows: Array, size: int, pad: str = "edge") -> Array:
    """Turns `(n, ...)` into `(blocks, ..., size)`. Weights take `pad="constant"`, for zeros."""
    xp = namespace(rows)
    whole, shape = len(rows) - len(rows) % size, (size, *rows.shape[1:])
    parts = [rows[:whole].reshape(whole // size, *shape)]
    if whole < len(rows):
        padding = [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1)
        parts.append(xp.pad(rows[whole:], padding, pad)[None])
    parts = [xp.moveaxis(part, 1, -1) for part in parts]
    if xp is not np:
        return xp.concatenate(parts)
    # Left to itself, NumPy would keep the rows' order in memory.
    blocks = np.empty((sum(map(len, parts)), *rows.shape[1:], size), rows.dtype)
    return np.concatenate(parts, out=blocks)


def joined(blocks: Array, n: int) -> Array:
    """Undoes `cut`."""
    return namespace(blocks).moveaxis(blocks, -1, 1).reshape(-1, *blocks.shape[1:-1])[:n]


def summed(function: Callable[[Any], Any], blocks: Any) -> Any:
    """The sum over the blocks of a pytree of arrays."""
    if (count := len(jax.tree.leaves(blocks)[0])) == 1:
        return function(take(blocks, 0))
    return sum_over(lambda index: function(take(blocks, index)), count, count >= _WORTH_THREADS)


def mapped(function: Callable[[Any], Any], blocks: Any) -> Any:
    """A function of each block."""
    return loop_map(function, blocks, heavy=len(jax.tree.leaves(blocks)[0]) >= _WORTH_THREADS)
