"""Each fold's Gram matrix and products with the targets, from one pass over the rows."""

from collections.abc import Callable
from typing import NamedTuple

from jaxml._data.folds import Blocks
from jaxml._math.arrays import Array, fori_loop, loop_map, namespace
from jaxml._math.row_passes import row_sum
from jaxml._math.rows import Block, sum_blocks, take_rows
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._objective.rows import Rows
from jaxml._runtime import devices

_FEW_COLUMNS = 40


class Sums(NamedTuple):
    """Weighted sums over some rows.

    Attributes:
        gram: Of the design's products.
        cross: Of the design's products with the shared `targets`, shape `(targets, p)`.
        squares: Of those targets' squares.
    """

    gram: Array
    cross: Array
    squares: Array

    @staticmethod
    def of(rows: Rows, take: Callable[[Array], Array], weight: Array, targets: Array) -> "Sums":
        """Over the rows that `take` cuts, given their weights and targets."""
        design, weighted = rows.design.rows(take), targets * weight[None]
        squares = (weighted * targets).sum(axis=1)
        return Sums(design.gram(weight), design.transpose_times(weighted.T).T, squares)

    @staticmethod
    def zeros(rows: Rows, targets: Array) -> "Sums":
        """Over no rows."""
        xp, p, count = namespace(rows), rows.design.shape[1], len(targets)
        return Sums(*(xp.zeros(shape, targets.dtype) for shape in ((p, p), (count, p), (count,))))


@row_sum
def sums_outside(rows: Rows, targets: Array, ids: Array, layer: Array, members: Array) -> Sums:
    """Over the rows that none of some consecutive folds of one layer holds out."""
    weight = rows.weight * ((ids[layer] < members[0]) | (ids[layer] > members[-1]))

    def of_block(block: Block) -> Sums:
        return Sums.of(rows, block.take, block.weigh(weight), block.take(targets, -1))

    n, p = rows.design.shape
    size = max(2 * p, BLOCK_FLOATS // rows.design.per_row)
    return sum_blocks(of_block, n, size, devices.row_shards())


@row_sum
def sums_held_out(rows: Rows, targets: Array, blocks: Blocks, folds: Array) -> Sums:
    """Over each of some folds' held-out rows."""
    xp, first = namespace(rows), blocks.first[folds]

    def add(block: Array, sums: Sums) -> Sums:
        # Padding repeats a row of the same fold, since any other might overflow.
        index, real = blocks.padded(block)
        weight = take_rows(rows.weight, index) * real
        own = xp.take(targets, index, axis=1, mode="clip")
        part = Sums.of(rows, lambda a: take_rows(a, index), weight, own)
        return Sums(*(a + b for a, b in zip(sums, part, strict=True)))

    def of_fold(ends: tuple[Array, Array]) -> Sums:
        return fori_loop(*ends, add, Sums.zeros(rows, targets))

    heavy = rows.design.shape[0] * rows.design.per_row > 2 * BLOCK_FLOATS
    return loop_map(of_fold, (first, first - (-blocks.sizes[folds] // blocks.width)), heavy=heavy)


def sums_weighted(rows: Rows, targets: Array, counts: Array) -> Sums:
    """Over all the rows, for each row of `counts`. With few columns that is one matrix product."""
    (n, p), weights = rows.design.shape, counts * rows.weight[None]
    if (size := p + len(targets)) > _FEW_COLUMNS:
        heavy = n * rows.design.per_row > BLOCK_FLOATS
        return loop_map(lambda w: Sums.of(rows, lambda a: a, w, targets), weights, heavy=heavy)

    def of_block(block: Block) -> Array:
        design = rows.design.rows(block.take).dense()
        both = namespace(design).hstack([design, block.take(targets, -1).T])
        return block.weigh(weights) @ (both[:, :, None] * both[:, None]).reshape(len(both), -1)

    sums = sum_blocks(of_block, n, 4 * BLOCK_FLOATS // size**2).reshape(-1, size, size)
    return Sums(sums[:, :p, :p], sums[:, p:, :p], sums.diagonal(0, 1, 2)[:, p:])
