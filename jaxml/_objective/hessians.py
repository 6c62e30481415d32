"""The Hessian of a loss in the working coefficients: as matrices, or as a product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml._math import linalg
from jaxml._math.arrays import Array, loop_map, namespace
from jaxml._math.rows import Block, map_blocks, sum_blocks
from jaxml._math.subsets import Factors, solve_subsets
from jaxml._objective.elimination import Elimination, Levels
from jaxml._objective.rows import Rows
from jaxml._runtime import devices
from jaxml.families._family import Family

# The numbers in a block of rows, for it to stay in cache and yet outweigh Python's overhead.
BLOCK_FLOATS = 2**17


class Hessians(NamedTuple):
    """Matrices of shape `(G, m, m)`, which take `theta` in runs of `m` numbers.

    A matrix may serve several fits, or several outputs that do not interact, or be one output's
    block of a Hessian whose other blocks are ignored.

    Attributes:
        levels: Where the matrices are diagonal, so that `solve` can eliminate those coordinates.
    """

    matrices: Array
    levels: Levels = Levels()

    def times(self, vectors: Array) -> Array:
        count, m, _ = self.matrices.shape
        return linalg.symmetric_products(vectors.reshape(count, -1, m), self.matrices).reshape(
            vectors.shape
        )

    def plus(self, matrix: Array | None) -> "Hessians":
        """With a `(p, p)` matrix added for each output."""
        if matrix is None:
            return self
        if (repeats := self.matrices.shape[-1] // len(matrix)) > 1:
            matrix = namespace(matrix).kron(np.eye(repeats, dtype=matrix.dtype), matrix)
        return self._replace(matrices=self.matrices + matrix[None])

    def diagonal(self, shape: tuple[int, ...]) -> Array:
        xp, (count, m, _) = namespace(self), self.matrices.shape
        diagonals = xp.diagonal(self.matrices, axis1=1, axis2=2)[:, None]
        return xp.broadcast_to(diagonals, (count, math.prod(shape) // (count * m), m)).reshape(
            shape
        )

    def solve(
        self, ridge: Array, vectors: Array, free: Array, factors: Factors | None = None
    ) -> Array:
        """Solves with a further diagonal. Outputs share their `free` set unless given `factors`."""
        xp, (count, m, _) = namespace(self, vectors), self.matrices.shape
        systems = max(count, len(vectors)) if factors is None else vectors.size // m
        ridge, free = (
            (a if a.shape == vectors.shape else xp.broadcast_to(a, vectors.shape)).reshape(
                systems, -1, m
            )[:, 0]
            for a in (ridge, free)
        )
        known = vectors.reshape(systems, -1, m)
        if self.levels.stop and systems == count:
            return loop_map(self._eliminating, (self.matrices, ridge, known, free)).reshape(
                vectors.shape
            )
        return solve_subsets(self.matrices, ridge, known, free, factors).reshape(vectors.shape)

    def _eliminating(self, system: tuple[Array, Array, Array, Array]) -> Array:
        matrix, ridge, known, free = system
        parts, known = (
            Elimination.of(on_free(matrix, ridge, free), self.levels),
            (known * free[None]).T,
        )
        rest = linalg.solve_positive(parts.complement, parts.reduced(known))
        return parts.extended(rest, parts.alone(known)).T


def on_free(matrix: Array, diagonal: Array, free: Array) -> Array:
    """A matrix plus a diagonal in the `free` coordinates, and the identity in the others."""
    xp = namespace(matrix, diagonal, free)
    return xp.where(free[:, None] & free[None], matrix, 0) + xp.diag(xp.where(free, diagonal, 1))


class Curvature(NamedTuple):
    """One fit's second derivatives in `z`, shape `(outputs, n)`, as its `Family` gives them."""

    diagonal: Array
    coupling: Array | None
    mixing: Callable[[Array], Array] | None

    @staticmethod
    def at(family: Family, rows: Rows, z: Array) -> "Curvature":
        """For a solver: at a `z` of shape `(1, outputs, n)`, and with no negative diagonal."""
        diagonal = namespace(z).maximum(family.curvature(z[0], rows.y), 0)
        return Curvature(diagonal, family.coupling(z[0], rows.y), family.mixing(z[0], rows.y))

    def product(self, rows: Rows) -> Callable[[Array], Array]:
        """Multiplies by the Hessian without forming it."""
        weight, coupling = rows.weight[None], self.coupling
        diagonal = weight * (self.diagonal if coupling is None else self.diagonal + coupling**2)

        def times(vectors: Array) -> Array:
            move = rows.times(vectors[0])
            change = diagonal * move
            if coupling is not None:
                change -= coupling * (weight * (coupling * move).sum(axis=0, keepdims=True))
            if self.mixing is not None:
                change += weight * self.mixing(move)
            return rows.transpose_times(change)[None]

        return times

    def squares(self, rows: Rows) -> Array:
        """The Hessian's diagonal but for any `mixing`, shape `(1, outputs, p)`."""
        return rows.design.squares((self.diagonal * rows.weight[None]).T).T[None]

    def hessian(self, rows: Rows, by_output: bool = False) -> Hessians:
        """The whole Hessian, or each output's own block of it."""
        xp, (n, p), outputs = namespace(self), rows.design.shape, len(self.diagonal)
        coupling = None if by_output else self.coupling

        def of_block(block: Block) -> tuple[Array, Array | None]:
            design, weight = rows.design.rows(block.take), block.weigh(rows.weight)
            weights = block.take(self.diagonal, -1) * weight[None]
            grams = (
                design.gram(weights[0])[None] if outputs == 1 else loop_map(design.gram, weights)
            )
            if coupling is None:
                return grams, None
            columns = block.take(coupling, -1).T[:, :, None] * design.dense()[:, None]
            return grams, linalg.gram(columns.reshape(len(weight), -1), weight)

        size = max(
            2 * p, 4 * BLOCK_FLOATS // (rows.design.per_row if coupling is None else p * outputs)
        )
        grams, mixed = sum_blocks(of_block, n, size, devices.row_shards())
        if self.mixing is not None:
            grams = grams + _mixed_gram(rows, self.mixing)[None]
        if mixed is None:
            return Hessians(grams)
        same = np.eye(outputs, dtype=bool)[:, None, :, None]
        whole = xp.where(same, grams[:, :, None], -mixed.reshape(outputs, p, outputs, p))
        return Hessians(whole.reshape(1, outputs * p, outputs * p))


def _mixed_gram(rows: Rows, mixing: Callable[[Array], Array]) -> Array:
    """What a family's `mixing` adds to the Hessian. It takes a few columns at a time."""
    (n, p), weight = rows.design.shape, rows.weight

    def of_columns(take: Callable[[Array], Array]) -> Array:
        columns = rows.times(
            (take(np.arange(p))[:, None] == np.arange(p)[None]).astype(weight.dtype)
        )
        return rows.transpose_times(weight[None] * mixing(columns))

    gram = map_blocks(of_columns, p, 4 * BLOCK_FLOATS // n)
    return (gram + gram.T) / 2
