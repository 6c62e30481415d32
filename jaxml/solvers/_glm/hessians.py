"""The Hessian of a loss in the working coefficients: as matrices, or as a product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml._data.designs import Design
from jaxml._math import linalg
from jaxml._math.arrays import Array, compiling, loop_map, namespace, sized_for_device
from jaxml._math.rows import Block, sum_blocks
from jaxml._math.subsets import Factors, solve_subsets
from jaxml._runtime import devices
from jaxml.families._family import Family
from jaxml.solvers._glm.problem import Rows
from jaxml.solvers._glm.shrinkage import Shrinkage

# The numbers in a block of rows, for it to stay in cache and yet outweigh Python's overhead.
BLOCK_FLOATS = 2**17
# Beyond this many coefficients, the Hessian of outputs that interact is never formed in a loop.
LARGEST_COUPLED = 768
# Beyond this many, a preconditioner for each output costs less than the passes that it adds.
LARGEST_WHOLE = 400
# About a hundred of them, each some thirty times as slow for a stored number as BLAS is.
_PRODUCTS_SAVED = 3000
_LARGEST_SPARSE = 2048
# A curvature of this many roundings is known to three digits.
_MARGIN = 1e3


def repays_a_hessian(design: Design) -> bool:
    """Whether factorising one costs less than the products with the design that it saves."""
    n, d = design.shape
    return design.can_be_dense or (
        d <= _LARGEST_SPARSE and d**3 <= _PRODUCTS_SAVED * n * design.per_row
    )


class Hessians(NamedTuple):
    """Matrices of shape `(G, m, m)`, which take `theta` in runs of `m` numbers.

    A matrix may serve several fits, or several outputs that do not interact, or be one output's
    block of a Hessian whose other blocks are ignored.
    """

    matrices: Array

    def times(self, vectors: Array) -> Array:
        count, m, _ = self.matrices.shape
        return linalg.symmetric_products(vectors.reshape(count, -1, m), self.matrices).reshape(
            vectors.shape
        )

    def plus(self, form: Array | None) -> "Hessians":
        """With a `(p, p)` matrix added for each output."""
        if form is None:
            return self
        repeats = np.eye(self.matrices.shape[-1] // len(form), dtype=self.matrices.dtype)
        return Hessians(self.matrices + namespace(form).kron(repeats, form)[None])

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
        return solve_subsets(self.matrices, ridge, known, free, factors).reshape(vectors.shape)


class Curvature(NamedTuple):
    """One fit's second derivatives in `z`, shape `(outputs, n)`, as its `Family` gives them."""

    diagonal: Array
    coupling: Array | None
    mixing: Callable[[Array], Array] | None

    @staticmethod
    def at(family: Family, rows: Rows, z: Array) -> "Curvature":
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

    def hessian(self, rows: Rows, by_output: bool = False) -> Hessians:
        """The whole Hessian, or each output's own block of it."""
        xp, (n, p), outputs = namespace(self), rows.design.shape, len(self.diagonal)
        coupling = None if by_output else self.coupling

        def of_block(block: Block) -> tuple[Array, Array | None]:
            design, weight = rows.design.rows(block.take), block.weigh(rows.weight)
            weights = block.take(self.diagonal, -1) * weight[None]
            own = design.gram(weights[0])[None] if outputs == 1 else loop_map(design.gram, weights)
            if coupling is None:
                return own, None
            root = block.take(coupling, -1) * xp.sqrt(weight)[None]
            root = (root.T[:, :, None] * design.dense()[:, None]).reshape(len(weight), -1)
            return own, root.T @ root

        size = max(
            2 * p, 4 * BLOCK_FLOATS // (rows.design.per_row if coupling is None else p * outputs)
        )
        own, mixed = sum_blocks(of_block, n, size, devices.row_shards())
        if self.mixing is not None:
            own = own + mixed_gram(rows, self.mixing)[None]
        if mixed is None:
            return Hessians(own)
        same = np.eye(outputs, dtype=bool)[:, None, :, None]
        whole = xp.where(same, own[:, :, None], -mixed.reshape(outputs, p, outputs, p))
        return Hessians(whole.reshape(1, outputs * p, outputs * p))


def mixed_gram(rows: Rows, mixing: Callable[[Array], Array]) -> Array:
    """What a family's `mixing` adds to the Hessian. It takes a few columns at a time."""
    (n, p), weight = rows.design.shape, rows.weight
    count = -(-p // max(8, sized_for_device(4 * BLOCK_FLOATS, compiling()) // n))
    size = -(-p // count)

    def of_columns(index: Array) -> Array:
        columns = rows.times((index[:, None] == np.arange(p)[None]).astype(weight.dtype))
        return rows.transpose_times(weight[None] * mixing(columns))

    found = loop_map(of_columns, np.arange(count * size).reshape(count, size), heavy=count > 1)
    return ((found := found.reshape(-1, p)[:p]) + found.T) / 2


def resolves_form(family: Family, rows: Rows, shrinkage: Shrinkage) -> Array:
    """Whether a Hessian that holds a quadratic form keeps the loss's part beyond its rounding.

    A stiff smoothing penalty drowns it, in the directions that the penalty leaves free.
    """
    form, given = shrinkage.form, shrinkage.penalty.form()
    if form is None or given is None:
        return np.True_
    xp, eps = namespace(rows, form), float(np.finfo(given.dtype).eps)
    curvature = (family.curvature(rows.offset, rows.y) @ rows.weight).max()
    curvature = xp.where(curvature > 0, curvature, rows.weight.sum())
    margin = xp.where(form.diagonal() > 0, curvature - _MARGIN * eps * form.diagonal(), 1)
    return linalg.is_positive_definite(form + xp.diag(margin))


def anchored(hessian: Hessians, family: Family, live: Array) -> Hessians:
    """Gives a shift of all the `live` outputs a typical curvature, where the loss has none.

    That keeps a whole Hessian regular, and its steps summing to 0 over the outputs.
    """
    xp, outputs = namespace(hessian), family.outputs
    if not family.shift_invariant or len(hessian.matrices) > 1:
        return hessian
    p = hessian.matrices.shape[-1] // outputs
    blocks = hessian.matrices.reshape(outputs, p, outputs, p)
    share = live.astype(blocks.dtype) / live.sum(dtype=blocks.dtype)
    shift = xp.outer(share, share)[:, None, :, None] * xp.einsum("kikj->ij", blocks)[None, :, None]
    return Hessians((blocks + shift).reshape(hessian.matrices.shape))


def without_shift(values: Array, family: Family, live: Array | None = None) -> Array:
    """Takes the mean over the `live` outputs from them, if the family cannot see it."""
    if not family.shift_invariant:
        return values
    if live is None:
        return values - values.mean(axis=-2, keepdims=True)
    live = live.astype(values.dtype).reshape(*[1] * (values.ndim - 2), -1, 1)
    return live * (values - (live * values).sum(axis=-2, keepdims=True) / live.sum())
