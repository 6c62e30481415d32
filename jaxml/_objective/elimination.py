"""Block elimination of a factor's levels from a symmetric matrix.

No row has two levels of one factor, so their part of a Hessian is block-diagonal. Only its Schur
complement, which is as large as the other terms, then needs a factorisation.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxml._data.factors import Factors
from jaxml._math import linalg
from jaxml._math.arrays import Array, added, namespace, vmap
from jaxml.penalties._blocks import RepeatedBlock
from jaxml.penalties._penalty import Penalty

# With fewer levels, eliminating them saves less than it costs.
_FEWEST_LEVELS = 32


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Levels:
    """The coordinates from `start` to `stop`, in diagonal blocks of `width`. By default, none."""

    start: int = 0
    stop: int = 0
    width: int = 1

    @staticmethod
    def of(factors: Factors, penalty: Penalty, width: int = 1, shift: int = 0) -> "Levels":
        """The largest factor or random effect that no other block ties.

        Each term has `width` coordinates.
        """
        repeated = [block for block in penalty.blocks() if isinstance(block, RepeatedBlock)]
        tied = {t for b in penalty.blocks() if not isinstance(b, RepeatedBlock) for t in b.terms}
        spans = [(range(f.start, f.stop), 1) for f in factors]
        spans += [(block.terms, block.width) for block in repeated if block.grouped]
        free = (span for span in spans if tied.isdisjoint(span[0]))
        terms, together = max(free, key=lambda span: len(span[0]), default=(range(0), 1))
        if len(terms) < _FEWEST_LEVELS:
            return Levels()
        return Levels(shift + terms.start * width, shift + terms.stop * width, width * together)

    def inside(self, array: Array) -> Array:
        """The levels' part of an array's first axis."""
        return array[self.start : self.stop]

    def outside(self, array: Array) -> Array:
        """The rest of an array's first axis."""
        if not self.stop:
            return array
        return namespace(array).concatenate([array[: self.start], array[self.stop :]])

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Indexes the blocks of a matrix, as shape `(levels, width, width)`."""
        index = np.arange(self.start, self.stop, dtype=np.int32).reshape(-1, self.width)
        return index[:, :, None], index[:, None]


class Elimination(NamedTuple):
    """Of the block-diagonal `D` from `[[D, C], [C.T, R]]`. A singular block gives NaN.

    Attributes:
        inverses: The inverse of each block of `D`.
        log_det: The log-determinant of `D`.
        coupling: `inv(D) @ C`.
        complement: `R - C.T @ coupling`.
    """

    levels: Levels
    inverses: Array
    log_det: Array
    coupling: Array
    complement: Array

    @staticmethod
    def of(matrix: Array, levels: Levels) -> "Elimination":
        """With no levels, the complement is the matrix itself."""
        xp, blocks = namespace(matrix), matrix[levels.cells()]
        if levels.width == 1:
            pivots = xp.where(blocks > 0, blocks, np.nan)
            inverses = 1 / pivots
        else:
            pivots = vmap(lambda block: linalg.cholesky(block).diagonal() ** 2, blocks)
            inverses = vmap(linalg.inverse, blocks)
        others = levels.outside(matrix).T
        cross, rest = levels.inside(others), levels.outside(others)
        coupling = _by_level(inverses, cross)
        complement = rest - cross.T @ coupling if levels.stop else rest
        return Elimination(levels, inverses, xp.log(pivots).sum(), coupling, complement)

    def reduced(self, vectors: Array) -> Array:
        """The complement's right-hand sides, given the whole matrix's as columns."""
        return self.levels.outside(vectors) - self.coupling.T @ self.levels.inside(vectors)

    def alone(self, vectors: Array) -> Array:
        """The levels' solutions for some columns, with all the other coordinates at 0."""
        return _by_level(self.inverses, self.levels.inside(vectors))

    def extended(self, solutions: Array, alone: Array | float = 0) -> Array:
        """The whole matrix's solutions, given the complement's and the levels' `alone`."""
        if not self.levels.stop:
            return solutions
        before, after = solutions[: self.levels.start], solutions[self.levels.start :]
        return namespace(self, solutions).vstack([before, alone - self.coupling @ solutions, after])

    def inverse(self, of_complement: Array) -> Array:
        """The whole matrix's inverse, given the complement's. Both may be generalised ones."""
        whole = self.extended(self.extended(of_complement).T)
        return added(whole, self.levels.cells(), self.inverses) if self.levels.stop else whole


def _by_level(blocks: Array, columns: Array) -> Array:
    count, width, _ = blocks.shape
    by_level = columns.reshape(count, width, columns.shape[1])
    return (blocks * by_level if width == 1 else blocks @ by_level).reshape(columns.shape)
