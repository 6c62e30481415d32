"""A mixed model's Hessian on the host, with the levels of its largest random effect eliminated.

The coefficients are one vector: each output's intercept and other terms, and then those levels.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from jaxml._core.coefficients import Coefficients
from jaxml._data.designs import Dense, Design, Standardized
from jaxml._data.rows import Data
from jaxml._data.sparse_designs import SideBySide
from jaxml._math import linalg, threads
from jaxml._math.arrays import Array
from jaxml._objective.hessians import Curvature
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.rows import Rows
from jaxml.penalties._blocks import QuadraticBlocks, RepeatedBlock
from jaxml.penalties._effects import Span, covered

MOST_DENSE = 5000
_MOST_CELLS = 10**8
# With a smaller share of its entries filled, a matrix is multiplied as a sparse one.
_SPARSE = 0.05
_FLOATS_AT_ONCE = 2**18

Matrix: TypeAlias = np.ndarray | scipy.sparse.csr_array


class Gram(NamedTuple):
    """A symmetric matrix `[[rest, cross.T], [cross, block_diag(blocks)]]`."""

    rest: np.ndarray
    cross: Matrix
    blocks: np.ndarray

    def dot(self, other: "Gram") -> float:
        """The trace of their product."""
        rest, cross, blocks = ((a * b).sum() for a, b in zip(self, other, strict=True))
        return rest + 2 * cross + blocks

    def diagonal_blocks(self, index: np.ndarray) -> np.ndarray:
        """The blocks of a span, given its coordinates."""
        if index[0, 0] >= len(self.rest):
            return self.blocks
        return self.rest[index[:, :, None], index[:, None]]


def _stored(x: Design) -> tuple[np.ndarray, np.ndarray, scipy.sparse.csr_array]:
    """A sparse design's dense columns, their places, and its other entries."""
    if isinstance(x, SideBySide):
        kept = x.places >= 0
        return np.asarray(x.numbers.x)[:, kept], np.asarray(x.places)[kept], _stored(x.rest)[2]
    return np.zeros((x.shape[0], 0)), np.zeros(0, int), x.compressed()  # type: ignore[attr-defined]


def _placed(columns: np.ndarray, places: np.ndarray, width: int) -> scipy.sparse.csr_array:
    """A sparse matrix that has these columns at some places."""
    parts = (
        columns.ravel(),
        np.tile(places, len(columns)),
        np.arange(len(columns) + 1) * len(places),
    )
    return scipy.sparse.csr_array(parts, shape=(len(columns), width))


class Columns:
    """The design of some rows that all have weight, with centred fixed terms.

    Attributes:
        indices: Each span's coordinates, shape `(draws, columns)`.
        fixed: The model's other penalties, as a matrix over the terms that are not eliminated.
        live: Whether each of those terms is fitted, as an intercept may not be.
        has_leverages: Whether the design is dense, and a row's curvature is one number.
    """

    def __init__(self, model: PenalizedLoss, data: Data, spans: Sequence[Span]) -> None:
        family, (n, d), scaling = model.family, data.x.shape, model.scaling(data)
        plain, dense = family.outputs == 1 and not family.couples_rows, isinstance(data.x, Dense)
        grouped = (span for span in spans if plain and not dense and not span.smooth)
        last = max(grouped, key=lambda span: len(span.terms), default=None)
        self.has_leverages = plain and dense
        random = covered(spans, d, lines=False)
        self.terms = np.flatnonzero((scaling.varies | random) & ~covered([last] * bool(last), d))
        self.grouped = np.zeros((0, 1), int) if last is None else last.index
        self.shape, self.width, self.family_shape = (
            (family.outputs, 1 + len(self.terms)),
            d,
            family.shape,
        )
        size, most = np.prod(self.shape), min(MOST_DENSE, _MOST_CELLS // max(1, self.grouped.size))
        if size > most:
            raise ValueError(
                f"The model has {size:,} coefficients beside the {self.grouped.size:,} that can be "
                f"eliminated, and the limit is {most:,}. Merge some levels, or drop a term."
            )
        self.center = np.where(covered(spans, d), 0, scaling.center)[self.terms]
        others = data.x if len(self.terms) == d else data.x.columns(self.terms)
        centred = others.standardized(self.center, None) if self.center.any() else None
        self.rows = Rows.of(centred or Standardized(others, None, None), data)
        self.levels = scipy.sparse.csr_array((0, n))
        if last is not None:
            self.others, (numbers, places, rest) = _stored(others), _stored(data.x)
            inside = (places >= last.terms.start) & (places < last.terms.stop)
            whole = rest + _placed(numbers[:, inside], places[inside], d)
            self.levels = whole[:, last.terms.start : last.terms.stop].T.tocsr()
        starts = 1 + np.arange(0, size, self.shape[1])[:, None, None]
        self.indices = [
            size + span.index - span.terms.start
            if span is last
            else np.concatenate(starts + np.searchsorted(self.terms, span.index)[None])
            for span in spans
        ]
        self.live = np.tile(np.r_[model.intercept, np.ones(len(self.terms), bool)], family.outputs)
        ridge = model.penalty.ridge() * scaling.unit(model.standardize) ** 2
        own = QuadraticBlocks(
            d, tuple(b for b in model.penalty.blocks() if not isinstance(b, RepeatedBlock))
        )
        fixed = scipy.sparse.diags_array(ridge[self.terms].astype(float))
        fixed = fixed + scipy.sparse.csr_array(own.restricted(self.terms)) if own else fixed
        self.fixed = scipy.sparse.block_diag([np.zeros((1, 1)), fixed] * family.outputs, "csr")
        self.size = size + self.grouped.size

    def times(self, coef: np.ndarray) -> np.ndarray:
        """The change in the linear predictor, shape `(outputs, n)`."""
        rest, levels = np.split(coef, [len(self.live)])
        return np.asarray(self.rows.times(rest.reshape(self.shape))) + (levels @ self.levels)[None]

    def transpose_times(self, slopes: Array) -> np.ndarray:
        """The gradient of the weighted loss."""
        slopes = slopes * self.rows.weight[None]
        return np.append(self.rows.transpose_times(slopes), self.levels @ slopes[0])

    def gram(self, curvature: Curvature) -> Gram:
        """The Hessian of the weighted loss."""
        matrices, (count, width) = curvature.hessian(self.rows).matrices, self.grouped.shape
        rest = np.asarray(matrices[0]) if len(matrices) == 1 else scipy.linalg.block_diag(*matrices)
        if not count:
            return Gram(rest, np.zeros((0, len(rest))), np.zeros((0, 1, 1)))
        weighted, (numbers, places, others) = self.levels.copy(), self.others
        weighted.data *= (curvature.diagonal[0] * self.rows.weight)[weighted.indices]
        sums, csr = weighted.sum(axis=1)[:, None], scipy.sparse.csr_array
        cross = weighted @ others + _placed(weighted @ numbers, places, others.shape[1])
        cross = scipy.sparse.hstack([csr(sums), cross - csr(sums) @ csr(self.center[None])], "csr")
        products = (weighted @ self.levels.T).tocoo()
        blocks = np.zeros((count, width, width))
        blocks[products.row // width, products.row % width, products.col % width] = products.data
        mostly_zero = cross.nnz < _SPARSE * np.prod(cross.shape)
        return Gram(rest, cross if mostly_zero else cross.toarray(), blocks)

    def to_user(self, coef: np.ndarray) -> Coefficients:
        """The coefficients of the user's columns."""
        rest, slopes = (
            coef[: len(self.live)].reshape(self.shape).T,
            np.zeros((self.width, self.shape[0])),
        )
        slopes[self.terms], slopes[self.grouped.ravel(), 0] = rest[1:], coef[len(self.live) :]
        level = rest[0] - self.center @ rest[1:]
        return Coefficients(
            slopes.reshape(-1, *self.family_shape), level.reshape(self.family_shape)
        )


class Factorised:
    """The Hessian in coordinates `u` whose prior is standard normal: a draw is `factor @ u`.

    A matrix that is not positive definite gives NaN.
    """

    def __init__(
        self, columns: Columns, factors: Sequence[np.ndarray], gram: Gram, damping: np.ndarray
    ) -> None:
        size, self.last = len(columns.live), np.ones((1, 1))
        change, unit = scipy.sparse.diags_array(1.0 * columns.live).tolil(), 1.0 - columns.live
        for index, factor in zip(columns.indices, factors, strict=True):
            if index[0, 0] >= size:
                self.last = factor
            else:
                for a, b in np.ndindex(factor.shape):
                    change[index[:, a], index[:, b]], unit[index] = factor[a, b], 1
        self.change = change.tocsr()
        rest, cross, blocks = self.rotated(gram._replace(rest=gram.rest + columns.fixed))
        self.roots = _inverse_roots(blocks + np.eye(len(self.last))[None])
        self.reduced = _by_level(self.roots, cross)
        rest[np.diag_indices(size)] += unit + damping
        rest -= _dense(self.reduced.T @ self.reduced)
        self.lower = np.asarray(linalg.cholesky(rest))
        self.log_det = 2 * (
            np.log(self.lower.diagonal()).sum() - np.log(self.roots.diagonal(0, 1, 2)).sum()
        )

    def rotated(self, gram: Gram) -> Gram:
        """A Hessian in the coefficients, as one in `u`."""
        change, last = self.change, self.last[None]
        cross = _by_level(last.mT, gram.cross @ change)
        return Gram(change.T @ gram.rest @ change, cross, last.mT @ gram.blocks @ last)

    def moved(self, vector: np.ndarray, transpose: bool = False) -> np.ndarray:
        """The coefficients of `u` or, with `transpose`, a gradient in them as one in `u`."""
        change, last = (self.change.T, self.last.T) if transpose else (self.change, self.last)
        rest, levels = np.split(vector, [len(self.lower)])
        return np.append(change @ rest, levels.reshape(-1, len(last)) @ last.T)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """For some columns."""
        rest, levels = np.split(vectors, [len(self.lower)])
        levels = _by_level(self.roots, levels)
        rest = scipy.linalg.cho_solve(
            (self.lower, True), rest - self.reduced.T @ levels, check_finite=False
        )
        return np.vstack([rest, _by_level(self.roots.mT, levels - self.reduced @ rest)])

    @functools.cached_property
    def inverse(self) -> Gram:
        """The inverse's entries where the Hessian has any."""
        upper = linalg.routine("potri", self.lower.dtype)(self.lower, lower=True)[0].T
        rest = np.add(upper, upper.T, order="C")
        np.fill_diagonal(rest, upper.diagonal())
        coupling, blocks = _by_level(self.roots.mT, self.reduced), self.roots.mT @ self.roots
        width = len(self.last)
        step = width * max(1, _FLOATS_AT_ONCE // (width * len(rest)))

        def of_levels(start: int) -> Matrix:
            own, levels = (
                coupling[start : start + step],
                slice(start // width, (start + step) // width),
            )
            cross = -own @ rest
            for a, b in np.ndindex(width, width):
                blocks[levels, a, b] -= (own[a::width] * cross[b::width]).sum(axis=1)
            return cross if isinstance(own, np.ndarray) else _pattern(own, width) * cross

        parts = threads.parallel(of_levels, range(0, max(1, coupling.shape[0]), step))
        stack = np.vstack if isinstance(coupling, np.ndarray) else scipy.sparse.vstack
        return Gram(rest, stack(parts), blocks)


def _dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _pattern(cross: Matrix, width: int) -> Matrix:
    """Ones wherever any of a level's rows has an entry."""
    return _by_level(np.ones((1, width, width)), abs(cross)).astype(bool)


def _inverse_roots(blocks: np.ndarray) -> np.ndarray:
    if blocks.shape[1] == 1:
        return blocks**-0.5
    try:
        return np.linalg.inv(np.linalg.cholesky(blocks))
    except np.linalg.LinAlgError:
        return blocks * np.nan


def _by_level(blocks: np.ndarray, columns: Matrix) -> Matrix:
    """The product with a block-diagonal matrix, of which one block may stand for all."""
    count, width = columns.shape[0] // blocks.shape[1], blocks.shape[1]
    if scipy.sparse.issparse(columns):
        parts = (
            np.broadcast_to(blocks, (count, width, width)),
            np.arange(count),
            np.arange(count + 1),
        )
        return scipy.sparse.bsr_array(parts).tocsr() @ columns
    by_level = columns.reshape(count, width, columns.shape[1])
    return (blocks * by_level if width == 1 else blocks @ by_level).reshape(columns.shape)
