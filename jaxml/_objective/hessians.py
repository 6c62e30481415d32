"""The Hessian of a loss in the working coefficients: as matrices, or as a product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml._data.designs import Design
from jaxml._math import linalg
from jaxml._math.arrays import Array, loop_map, namespace, vmap
from jaxml._math.row_passes import remade, row_map, row_sum
from jaxml._math.rows import Block, map_blocks, sum_blocks
from jaxml._math.subsets import CholeskyCache, solve_subsets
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
        products = linalg.symmetric_products(vectors.reshape(count, -1, m), self.matrices)
        return products.reshape(vectors.shape)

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
        runs = math.prod(shape) // (count * m)
        return xp.broadcast_to(diagonals, (count, runs, m)).reshape(shape)

    def inverses(self, ridge: Array, free: Array) -> Array:
        """Each matrix's inverse, with a `ridge` and a little jitter, in its `free` coordinates."""
        count, m, _ = self.matrices.shape
        xp, jitter = namespace(self, ridge, free), m**0.5 * float(np.finfo(ridge.dtype).eps)

        def inverse(item: tuple[Array, Array, Array]) -> Array:
            matrix, ridge, free = item
            return linalg.inverse(on_free(matrix, ridge + jitter * matrix.diagonal(), free))

        ridge, free = (xp.resize(a, (count, m)) for a in (ridge, free))
        return vmap(inverse, (self.matrices, ridge, free))

    def solve(
        self, ridge: Array, vectors: Array, free: Array, factors: CholeskyCache | None = None
    ) -> Array:
        """Solves with a further diagonal. Outputs share their `free` set unless given `factors`."""
        xp, (count, m, _) = namespace(self, vectors), self.matrices.shape
        systems = max(count, len(vectors)) if factors is None else vectors.size // m

        def by_system(array: Array) -> Array:
            array = array if array.shape == vectors.shape else xp.broadcast_to(array, vectors.shape)
            return array.reshape(systems, -1, m)

        parts = self.matrices, by_system(ridge)[:, 0], by_system(vectors), by_system(free)[:, 0]
        if self.levels.stop and systems == count:
            return loop_map(self._eliminating, parts).reshape(vectors.shape)
        return solve_subsets(*parts, factors).reshape(vectors.shape)

    def _eliminating(self, system: tuple[Array, Array, Array, Array]) -> Array:
        matrix, ridge, known, free = system
        parts = Elimination.of(on_free(matrix, ridge, free), self.levels)
        known = (known * free[None]).T
        rest = linalg.solve_positive(parts.complement, parts.reduced(known))
        return parts.extended(rest, parts.alone(known)).T


def on_free(matrix: Array, diagonal: Array, free: Array) -> Array:
    """Each matrix plus a diagonal in the `free` coordinates, and the identity in the others."""
    xp = namespace(matrix, diagonal, free)
    kept, added = free[..., :, None] & free[..., None, :], xp.where(free, diagonal, 1)
    if matrix.ndim == 2:
        return xp.where(kept, matrix, 0) + xp.diag(added)
    return xp.where(kept, matrix, 0) + added[..., None] * np.eye(free.shape[-1], dtype=bool)[None]


class Curvature(NamedTuple):
    """One fit's second derivatives in `z`, shape `(outputs, n)`, as its `Family` gives them.

    Attributes:
        coupled: If the family couples rows, it and the arguments of its `mixing`.
        cross: If it mixes its outputs, their mixed derivatives, shape `(outputs, outputs, n)`.
    """

    diagonal: Array
    coupling: Array | None = None
    coupled: tuple[Family, Array, Array] | None = None
    cross: Array | None = None

    @staticmethod
    def of(family: Family, z: Array, y: Array) -> "Curvature":
        """At a `z` of shape `(outputs, n)`."""
        coupled = (family, z, y) if family.couples_rows else None
        xp, cross = namespace(z, y), None
        if len(z) > 1 and (mixing := family.mixing(z, y)) is not None:
            units = np.eye(len(z), dtype=z.dtype)[..., None]
            cross = xp.stack([mixing(xp.broadcast_to(unit, z.shape)) for unit in units])
        return Curvature(family.curvature(z, y), family.coupling(z, y), coupled, cross)

    @staticmethod
    @row_map
    def at(family: Family, rows: Rows, z: Array) -> "Curvature":
        """For a solver: at a `z` of shape `(1, outputs, n)`, and with no negative curvature."""
        xp, curvature = namespace(z), Curvature.of(family, z[0], rows.y)
        if (cross := curvature.cross) is None:
            return curvature._replace(diagonal=xp.maximum(curvature.diagonal, 0))
        # A row's mixed derivatives shrink until its diagonal dominates them.
        root = xp.sqrt(diagonal := xp.abs(curvature.diagonal))
        excess = xp.where(cross == 0, 0, xp.abs(cross) / root[None] / root[:, None]).sum(axis=0)
        cross = cross / xp.maximum(excess.max(axis=0), 1)[None, None]
        return curvature._replace(diagonal=diagonal, cross=cross)

    def product(self, rows: Rows) -> Callable[[Array], Array]:
        """Multiplies by the Hessian without forming it."""
        return remade(Curvature._product, self, rows)

    def _mixing(self) -> Callable[[Array], Array] | None:
        return self.coupled and self.coupled[0].mixing(*self.coupled[1:])

    def _product(self, rows: Rows) -> Callable[[Array], Array]:
        weight, coupling, mixing = rows.weight[None], self.coupling, self._mixing()
        diagonal = weight * (self.diagonal if coupling is None else self.diagonal + coupling**2)

        def times(vectors: Array) -> Array:
            move = rows.times(vectors[0])
            change = diagonal * move
            if coupling is not None:
                change -= coupling * (weight * (coupling * move).sum(axis=0, keepdims=True))
            if self.cross is not None:
                change += weight * (self.cross * move[None]).sum(axis=1)
            if mixing is not None:
                change += weight * mixing(move)
            return rows.transpose_times(change)[None]

        return times

    @row_sum
    def squares(self, rows: Rows) -> Array:
        """The Hessian's diagonal but for any `mixing`, shape `(1, outputs, p)`."""
        return rows.design.squares((self.diagonal * rows.weight[None]).T).T[None]

    @row_sum
    def hessian(self, rows: Rows, by_output: bool = False) -> Hessians:
        """The whole Hessian, or each output's own block of it."""
        xp, (n, p), outputs = namespace(self), rows.design.shape, len(self.diagonal)
        coupling = None if by_output else self.coupling

        def of_block(block: Block) -> tuple[Array, Array | None]:
            design, weight = rows.design.rows(block.take), block.weigh(rows.weight)
            weights = block.take(self.diagonal, -1) * weight[None]
            gram = design.gram
            grams = gram(weights[0])[None] if outputs == 1 else loop_map(gram, weights)
            if self.cross is not None and not by_output:
                pairs = (block.take(self.cross, -1) * weight[None, None]).reshape(outputs**2, -1)
                return grams, -loop_map(gram, pairs).reshape(outputs, outputs, p, p).swapaxes(1, 2)
            if coupling is None:
                return grams, None
            columns = block.take(coupling, -1).T[:, :, None] * design.dense()[:, None]
            return grams, linalg.gram(columns.reshape(len(weight), -1), weight)

        per_row = rows.design.per_row if coupling is None else p * outputs
        size = max(2 * p, 4 * BLOCK_FLOATS // per_row)
        grams, mixed = sum_blocks(of_block, n, size, devices.row_shards())
        if (mixing := self._mixing()) is not None:
            grams = grams + _mixed_gram(rows, mixing)[None]
        if mixed is None:
            return Hessians(grams)
        same = np.eye(outputs, dtype=bool)[:, None, :, None]
        whole = xp.where(same, grams[:, :, None], -mixed.reshape(outputs, p, outputs, p))
        return Hessians(whole.reshape(1, outputs * p, outputs * p))


def quadratic_forms(design: Design, matrix: Array) -> Array:
    """`row @ matrix @ row` for each row."""

    def of_block(take: Callable[[Array], Array]) -> Array:
        some = design.rows(take)
        return namespace(some, matrix).einsum("ip,ip->i", some.times(matrix), some.dense())

    n, p = design.shape
    return map_blocks(of_block, n, 4 * BLOCK_FLOATS // p)


def _mixed_gram(rows: Rows, mixing: Callable[[Array], Array]) -> Array:
    """What a family's `mixing` adds to the Hessian. It takes a few columns at a time."""
    (n, p), weight = rows.design.shape, rows.weight

    def of_columns(take: Callable[[Array], Array]) -> Array:
        units = take(np.arange(p))[:, None] == np.arange(p)[None]
        columns = rows.times(units.astype(weight.dtype))
        return rows.transpose_times(weight[None] * mixing(columns))

    gram = map_blocks(of_columns, p, 4 * BLOCK_FLOATS // n)
    return (gram + gram.T) / 2
