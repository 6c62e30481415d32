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

    def survives(self, dtype: type | np.dtype) -> Array:
        """Whether each eigenvalue is 0, or is known to three digits in floats of this width."""
        xp, matrix = namespace(self), stop_gradient(self.matrix)
        norm = xp.sqrt(xp.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        values = xp.linalg.eigvalsh(matrix / xp.outer(norm, norm))
        zero = values <= 4 * np.finfo(matrix.dtype).eps * values[-1]
        return (zero | (values > 1e3 * np.finfo(dtype).eps * values[-1])).all()


@frozen
class QuadraticBlocks:
    """A sum of blocks, which may overlap, as an operator on `size` terms. Empty, it is false."""

    size: int = static()
    blocks: tuple[QuadraticBlock, ...] = ()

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
        parts = [self._spread(b, vectors[..., self._index(b)] @ b.matrix) for b in self.blocks]
        return sum(parts[1:], parts[0])

    def diagonal(self) -> Array:
        """Shape `(size,)`, after the axes of stacked matrices."""
        parts = [self._spread(b, b.matrix.diagonal(0, -2, -1)) for b in self.blocks]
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

    def _index(self, block: QuadraticBlock) -> np.ndarray | slice:
        return slice(None) if block.terms == tuple(range(self.size)) else block.index

    def _spread(self, block: QuadraticBlock, values: Array) -> Array:
        """Values for a block's terms, with 0 for the others."""
        if isinstance(index := self._index(block), slice):
            return values
        zeros = np.zeros((*values.shape[:-1], self.size), values.dtype)
        return put(zeros, np.s_[..., index], values)
