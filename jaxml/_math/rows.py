"""Subsets and blocks of rows, on either namespace."""

import abc
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math import threads
from jaxml._math.arrays import Array, compiling, loop_map, namespace, padded_range, sized_for_device
from jaxml._programs.products import BLOCK_ROWS, LONGEST_SUM

T = TypeVar("T")

# Matrix products with fewer items than this wait on memory.
_LEAST_BLOCK = 8
# Blocks this many times a CPU's cache cost few cores nothing, and took a third off the time of 16.
_MOST_GROWTH = 4


class HasRows(abc.ABC):
    """A pytree that stands for an array with the rows first, though not all its leaves do."""

    @abc.abstractmethod
    def rows(self, take: Callable[[Array], Array]) -> "HasRows":
        """Some rows, which `take` cuts from any array that has the rows first."""


def by_rows(take: Callable[[Array], Array], tree: T) -> T:
    """Cuts the same rows from every part of a pytree."""

    def cut(part: Any) -> Any:
        return part.rows(take) if isinstance(part, HasRows) else take(part)

    return jax.tree.map(cut, tree, is_leaf=lambda part: isinstance(part, HasRows))


def with_weight(rows: T, weight: Array) -> tuple[T, Array]:
    """A pytree and its weights without the rows of weight 0, which may hold anything.

    The host drops them. JAX overwrites them with a row that has weight.
    """
    counts = weight > 0
    if is_traced(counts, rows):
        return overwritten(rows, counts, counts), weight
    return (rows, weight) if counts.all() else by_rows(lambda a: a[counts], (rows, weight))


def merged(rows: T, weight: Array, keys: list[Array]) -> tuple[T, Array]:
    """A pytree with one of each set of rows that have the same `keys`, and their total weights.

    JAX, where shapes cannot change, keeps them all. So does the host if few rows repeat.
    The weights have the rows last.
    """
    if is_traced(rows, weight):
        return rows, weight
    columns = [column for key in keys for column in key.reshape(len(key), -1).T]
    hashes = np.zeros(weight.shape[-1], np.uint64)
    for column in columns:
        hashes += column.view(f"u{column.itemsize}")
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    order = np.argsort(hashes)
    new = np.concatenate([[True], np.diff(hashes[order]) != 0])
    if new.mean() > 0.8:
        return rows, weight
    for column in columns:  # Two rows may share a hash.
        new[1:] |= (ordered := column[order])[1:] != ordered[:-1]
    first = np.flatnonzero(new)
    return by_rows(lambda a: a[order[first]], rows), np.add.reduceat(weight[..., order], first, -1)


def on_counts(function: Callable[[Array], T], values: Array) -> T:
    """An elementwise function. If the values are small whole numbers, the host tabulates it."""
    if compiling() or not values.max() < len(values) / 4:
        return function(values)
    if ((whole := values.astype(np.intp)) != values).any():
        return function(values)
    table = function(np.arange(int(whole.max()) + 1, dtype=values.dtype))
    return jax.tree.map(lambda column: column[whole], table)


def overwritten(rows: T, kept: Array, counts: Array) -> T:
    """A pytree with the first row that `counts` in place of each that is not `kept`."""

    def fill(leaf: Array) -> Array:
        flags = kept.reshape(-1, *[1] * (leaf.ndim - 1))
        return namespace(leaf, kept).where(flags, leaf, first_row(leaf, counts))

    return by_rows(fill, rows)


def first_row(array: Array, flags: Array) -> Array:
    """The first flagged row, with its leading axis. Slicing would copy split rows to one device."""
    return take_rows(array, namespace(flags).argmax(flags)[None])


def take_rows(array: Array, index: Array) -> Array:
    """Some rows. An index out of range gives the nearest."""
    if namespace(array, index) is jnp:
        return jnp.take(array, index, axis=0, mode="clip")
    # `np.take` would first copy the whole of an array that is stored by columns.
    return array[np.minimum(np.maximum(index, 0), len(array) - 1)]


class Block(NamedTuple):
    """Some consecutive rows.

    Attributes:
        take: Cuts them from an array, on its first axis or on the axis given.
        weigh: Cuts them from the last axis of weights, with 0 for any row that another block has.
    """

    take: Callable[..., Array]
    weigh: Callable[[Array], Array]


def block_size(in_cache: int, n: int) -> int:
    """How many of `n` items to take at once, given how many suit a CPU's cache.

    Many threads with small blocks would wait for the interpreter, so those grow with the cores, as
    long as each core gets one.
    """
    if compiling():
        return sized_for_device(in_cache)
    cores = threads.cores()
    return max(in_cache, min(in_cache * min(cores // 2, _MOST_GROWTH), n // cores))


def sum_blocks(function: Callable[[Block], T], n: int, most: int, shards: int = 1) -> T:
    """Adds up a function over blocks of rows, so that its temporaries stay in cache.

    In JAX the `n` rows may be split over `shards` devices. A block takes from each the `most` that
    suit a CPU's cache.
    """
    shards = shards if compiling() and n % shards == 0 else 1
    n //= shards
    count = max(1, -(-n // block_size(most, n)))
    size = -(-n // count)
    if count == 1:
        return function(Block(lambda array, axis=0: array, lambda weight: weight))
    if compiling():
        whole_blocks = size + -size % BLOCK_ROWS if size > LONGEST_SUM else size
        return _compiled_sum(function, n, min(n, whole_blocks), shards)

    def of_block(index: int) -> T:
        rows = slice(index * size, (index + 1) * size)

        def take(array: Array, axis: int = 0) -> Array:
            return array[..., rows] if axis else array[rows]

        return function(Block(take, functools.partial(take, axis=-1)))

    return sum_over(of_block, -(-n // size))


def sum_over(function: Callable[[Any], T], count: int, heavy: bool = True) -> T:
    """Adds up a function of each index below a count. The host gives `heavy` ones to its cores."""
    add = functools.partial(jax.tree.map, operator.add)
    if compiling():
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, 0))
        return jax.lax.fori_loop(0, count, lambda index, total: add(total, function(index)), zeros)

    def total(indices: Iterable[int]) -> T:
        return functools.reduce(add, map(function, indices))

    if not heavy:
        return total(range(count))
    # A few runs for each core even out the cores' speeds, and fix the order of the sum.
    runs = np.array_split(np.arange(count), min(count, 4 * threads.cores()))
    return functools.reduce(add, threads.parallel(total, runs))


def map_blocks(
    function: Callable[[Callable[[Array], Array]], T], n: int, most: int, least: int = _LEAST_BLOCK
) -> T:
    """Joins a function's results on blocks of `n` items, so that its temporaries stay small.

    The function takes one that cuts a block from the first axis of an array, and its results lead
    with the block's items. At `most` so many items suit a CPU's cache.
    """
    count = -(-n // max(least, block_size(most, n)))
    if count <= 1:
        return function(lambda array: array)
    size = -(-n // count)
    blocks = padded_range(n, size).reshape(-1, size)
    parts = loop_map(lambda index: function(lambda a: take_rows(a, index)), blocks, heavy=True)
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:n], parts)


def _compiled_sum(function: Callable[[Block], T], n: int, size: int, shards: int) -> T:
    def of_block(index: Any) -> T:
        # Blocks have one size, so the last may overlap the one before.
        begin = jnp.minimum(due := index * size, n - size)
        fresh = jnp.arange(size) >= due - begin

        def take(array: Array, axis: int = 0) -> Array:
            axis %= array.ndim
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            by_device = array.reshape(*before, *runs, n, *after)
            rows = jax.lax.dynamic_slice_in_dim(
                by_device, begin, size, axis + len(runs), allow_negative_indices=False
            )
            return rows.reshape(*before, shards * size, *after)

        def weigh(weight: Array) -> Array:
            rows, flags = take(weight, -1), jnp.tile(fresh, shards) if runs else fresh
            return jax.lax.select(jnp.broadcast_to(flags, rows.shape), rows, jnp.zeros_like(rows))

        return function(Block(take, weigh))

    runs = (shards,) if shards > 1 else ()
    return sum_over(of_block, -(-n // size))
