"""Products with a matrix that stores only some entries: SciPy's on the host, and sums in JAX."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxml._math.arrays import Array

# With a larger share of its entries stored, a block's Gram matrix is quicker by dense products.
_DENSE_ENOUGH = 1 / 12
_COLUMNS_AT_ONCE = 64
_SHORT = 16


class Entries(NamedTuple):
    """A matrix's stored entries, sorted by row.

    Attributes:
        starts: Where each row's begin, and where the last row's end.
    """

    values: Array
    columns: Array
    starts: Array

    @staticmethod
    def of(matrix: scipy.sparse.csr_array) -> "Entries":
        return Entries(matrix.data, matrix.indices, matrix.indptr)


class OnHost:
    """Its products keep the rows adjacent in memory, as the solvers' other arrays have them."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        self.matrix, self.transposed = matrix, matrix.T

    @staticmethod
    def of(entries: Entries, width: int, which: Array | None) -> "OnHost":
        """The rows `which`, or all."""
        arrays = tuple(map(np.asarray, (entries.values, entries.columns, entries.starts)))
        matrix = scipy.sparse.csr_array(arrays, shape=(len(entries.starts) - 1, width))
        return OnHost(matrix if which is None else matrix[np.asarray(which)])

    def times(self, coef: Array) -> Array:
        return np.asfortranarray(self.matrix @ np.asarray(coef))

    def transpose_times(self, residual: Array) -> Array:
        return self.transposed @ np.asarray(residual)

    def gram(self, weight: Array) -> Array:
        if weight.min(initial=0) < 0:
            return self.gram(np.maximum(weight, 0)) - self.gram(np.maximum(-weight, 0))
        matrix, root = self.matrix, self._root(weight)
        if not is_dense_enough(matrix.nnz, *matrix.shape):
            return (root.T.tocsr() @ root).toarray()
        size = max(matrix.shape[1], 2**19 // matrix.shape[1])
        blocks = (root[begin : begin + size].toarray() for begin in range(0, len(weight), size))
        return functools.reduce(np.add, (block.T @ block for block in blocks))

    def gram_product(self, weight: Array) -> Callable[[Array], Array] | None:
        """By the sparse Gram matrix, if rows are short enough to make it cheap and it is small."""
        lengths = np.diff(self.matrix.indptr).astype(float)
        if lengths @ lengths > _SHORT * self.matrix.nnz:
            return None
        gram = (root := self._root(weight)).T.tocsr() @ root
        return gram.__matmul__ if gram.nnz < 2 * root.nnz else None

    def stored(self) -> tuple[Entries, None]:
        return Entries.of(self.matrix), None

    def columns(self, index: Array) -> tuple[Entries, None]:
        return Entries.of(self.matrix[:, np.asarray(index)]), None

    def dense(self) -> Array:
        return self.matrix.toarray()

    def _root(self, weight: Array) -> scipy.sparse.csr_array:
        matrix = self.matrix
        values = matrix.data * np.sqrt(weight).repeat(np.diff(matrix.indptr))
        return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


class Compiled(NamedTuple):
    """Shapes are fixed, so it holds all the entries, and picks the rows `which` from a product.

    Attributes:
        rows: Each entry's row.
    """

    entries: Entries
    rows: Array
    width: int
    which: Array | None

    @staticmethod
    def of(entries: Entries, width: int, which: Array | None, longest: int) -> "Compiled":
        """The rows `which`, or all. A few rows are gathered, each padded to the `longest`."""
        entries = jax.tree.map(jnp.asarray, entries)
        if which is None and len(entries.values) == (n := len(entries.starts) - 1) * longest:
            return Compiled(entries, jnp.arange(n, dtype=jnp.int32).repeat(longest), width, None)
        if which is None or len(which) * longest >= len(entries.values):
            begun = jnp.zeros(len(entries.values), jnp.int32).at[entries.starts[1:]].add(1)
            return Compiled(entries, begun.cumsum(), width, which)
        places = entries.starts[which][:, None] + np.arange(longest, dtype=np.int32)[None]
        values = jnp.where(places < entries.starts[which + 1][:, None], entries.values[places], 0)
        rows = jnp.arange(len(which), dtype=jnp.int32).repeat(longest)
        return Compiled(evenly(values, entries.columns[places]), rows, width, None)

    def times(self, coef: Array) -> Array:
        (values, columns, starts), rows = self.entries, self.rows
        terms = values[:, None] * jnp.asarray(coef)[columns]
        whole = jax.ops.segment_sum(terms, rows, len(starts) - 1, indices_are_sorted=True)
        return whole if self.which is None else whole[self.which]

    def transpose_times(self, residual: Array) -> Array:
        (values, columns, starts), rows = self.entries, self.rows
        if self.which is not None:
            residual = jax.ops.segment_sum(residual, self.which, len(starts) - 1)
        terms = values[:, None] * jnp.asarray(residual)[rows]
        return jax.ops.segment_sum(terms, columns, self.width)

    def gram(self, weight: Array) -> Array:
        if is_dense_enough(len(self.entries.values), len(self.entries.starts) - 1, self.width):
            return (self.dense() * weight[:, None]).T @ self.dense()

        def of_column(unit: Array) -> Array:
            return self.transpose_times(weight[:, None] * self.times(unit[:, None]))[:, 0]

        identity = jnp.eye(self.width, dtype=weight.dtype)
        return jax.lax.map(of_column, identity, batch_size=_COLUMNS_AT_ONCE)

    def gram_product(self, weight: Array) -> None:
        """The size of a sparse Gram matrix is not known in advance."""

    def stored(self) -> tuple[Entries, Array | None]:
        return self.entries, self.which

    def columns(self, index: Array) -> tuple[Entries, Array | None]:
        places = (
            jnp.full(self.width, -1, jnp.int32).at[index].set(np.arange(len(index), dtype="i4"))
        )
        places = places[self.entries.columns]
        values = jnp.where(places >= 0, self.entries.values, 0)
        return self.entries._replace(values=values, columns=jnp.maximum(places, 0)), self.which

    def dense(self) -> Array:
        (values, columns, starts), rows = self.entries, self.rows
        whole = jnp.zeros((len(starts) - 1, self.width), values.dtype).at[rows, columns].add(values)
        return whole if self.which is None else whole[self.which]


def is_dense_enough(stored: int, n: int, d: int) -> bool:
    """Whether dense blocks give a Gram matrix sooner than the stored entries do."""
    return stored > _DENSE_ENOUGH * n * d


def evenly(values: Array, columns: Array) -> Entries:
    """The entries of rows that each store as many, given as `(n, stored)` arrays."""
    n, each = values.shape
    starts = each * np.arange(n + 1, dtype=np.int32)
    return Entries(values.ravel(), columns.ravel(), starts)
