"""The part of a quadratic penalty that is not diagonal: small matrices, each over some terms."""

import numpy as np

from jaxml._math.arrays import Array, namespace, put, stop_gradient
from jaxml._runtime.trees import frozen, static


@frozen
class QuadraticBlock:
    """`coef[terms] @ matrix @ coef[terms] / 2`, for each output."""

    terms: tuple[int, ...] = static()
    matrix: Array

    @property
    def index(self) -> np.ndarray:
        """The terms as an array."""
        return np.array(self.terms, np.int32)

    def times(self, vectors: Array) -> Array:
        """The product along a last axis of its own terms. Stacked matrices broadcast."""
        return vectors @ self.matrix

    def diagonal(self) -> Array:
        return self.matrix.diagonal(0, -2, -1)

    def scaled(self, gain: Array | float, factor: Array) -> "QuadraticBlock":
        """Times a gain, in coefficients that a `factor` multiplies and an intercept precedes."""
        matrix = gain * self.matrix * namespace(self, factor).outer(factor, factor)
        return QuadraticBlock(tuple(term + 1 for term in self.terms), matrix.astype(factor.dtype))

    def survives(self, dtype: type | np.dtype) -> Array:
        """Whether each eigenvalue is 0, or is known to three digits in floats of this width."""
        xp, matrix = namespace(self), stop_gradient(self.matrix)
        norm = xp.sqrt(xp.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        values = xp.linalg.eigvalsh(matrix / xp.outer(norm, norm))
        zero = values <= 4 * np.finfo(matrix.dtype).eps * values[-1]
        return (zero | (values > 1e3 * np.finfo(dtype).eps * values[-1])).all()


@frozen
class RepeatedBlock:
    """Like a `QuadraticBlock` whose matrix has small, positive definite `cells` on its diagonal.

    Attributes:
        cells: Shape `(count, width, width)`, with a count of 1 if they are all equal.
        grouped: Whether no row has terms in two cells.
    """

    terms: range = static()
    cells: Array
    grouped: bool = static()

    @property
    def index(self) -> np.ndarray:
        return np.arange(self.terms.start, self.terms.stop, dtype=np.int32)

    @property
    def width(self) -> int:
        """That of a cell."""
        return self.cells.shape[-1]

    @property
    def matrix(self) -> Array:
        places = (self.index - self.terms.start).reshape(-1, self.width)
        zeros = np.zeros((places.size, places.size), self.cells.dtype)
        return put(zeros, (places[:, :, None], places[:, None]), self._each)

    def times(self, vectors: Array) -> Array:
        by_cell = vectors.reshape(*vectors.shape[:-1], -1, self.width)
        products = namespace(self, vectors).einsum("...la,...lab->...lb", by_cell, self._each)
        return products.reshape(*products.shape[:-2], -1)

    def diagonal(self) -> Array:
        return self._each.diagonal(0, -2, -1).reshape(*self.cells.shape[:-3], -1)

    def scaled(self, gain: Array | float, factor: Array) -> "RepeatedBlock":
        factor = factor.reshape(-1, self.width)
        cells = gain * self.cells * factor[:, :, None] * factor[:, None]
        terms = range(self.terms.start + 1, self.terms.stop + 1)
        return RepeatedBlock(terms, cells.astype(factor.dtype), self.grouped)

    def survives(self, dtype: type | np.dtype) -> Array:
        return np.array(np.dtype(dtype) == np.float64)

    @property
    def _each(self) -> Array:
        shape = *self.cells.shape[:-3], len(self.terms) // self.width, self.width, self.width
        return namespace(self).broadcast_to(self.cells, shape)


Block = QuadraticBlock | RepeatedBlock


@frozen
class QuadraticBlocks:
    """A sum of blocks, which may overlap, as an operator on `size` terms. Empty, it is false."""

    size: int = static()
    blocks: tuple[Block, ...] = ()

    @staticmethod
    def whole(matrix: Array) -> "QuadraticBlocks":
        """One block over all the terms."""
        return QuadraticBlocks(len(matrix), (QuadraticBlock(tuple(range(len(matrix))), matrix),))

    def __bool__(self) -> bool:
        return bool(self.blocks)

    @property
    def terms(self) -> np.ndarray:
        """The terms that are in any block, in order."""
        return np.array(sorted({term for block in self.blocks for term in block.terms}), np.int32)

    def times(self, vectors: Array) -> Array:
        """The product along the last axis, if it has a block. Stacked matrices broadcast."""
        parts = [self._spread(b, b.times(vectors[..., self._index(b)])) for b in self.blocks]
        return sum(parts[1:], parts[0])

    def diagonal(self) -> Array:
        """Shape `(size,)`, after the axes of stacked matrices."""
        parts = [self._spread(b, b.diagonal()) for b in self.blocks]
        return sum(parts[1:], parts[0]) if parts else np.zeros(self.size, np.float32)

    def restricted(self, terms: Array) -> Array:
        """The matrix over some distinct terms, if it has a block."""
        xp, parts = namespace(self, terms), []
        for block in self.blocks:
            places = np.full(self.size, -1, np.int32)
            places[block.index] = np.arange(len(block.terms))
            places = xp.asarray(places)[terms]
            parts.append(xp.pad(block.matrix, (0, 1))[places][:, places])
        return sum(parts[1:], parts[0])

    def dense(self) -> Array | None:
        """The whole matrix, for adding to a Hessian that is dense too. None if it is empty."""
        if len(self.blocks) == 1 and isinstance(self._index(self.blocks[0]), slice):
            return self.blocks[0].matrix
        return self.restricted(np.arange(self.size)) if self else None

    def _index(self, block: Block) -> np.ndarray | slice:
        whole = len(block.terms) == self.size and tuple(block.terms) == tuple(range(self.size))
        return slice(None) if whole else block.index

    def _spread(self, block: Block, values: Array) -> Array:
        """Values for a block's terms, with 0 for the others."""
        if isinstance(index := self._index(block), slice):
            return values
        zeros = np.zeros((*values.shape[:-1], self.size), values.dtype)
        return put(zeros, np.s_[..., index], values)
