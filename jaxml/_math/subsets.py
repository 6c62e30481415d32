"""Solves positive definite systems in a subset of their unknowns, as active-set methods do.

The host gathers the subset, and keeps what it can of the last one's Cholesky factor. JAX masks the
other unknowns, after a gather that is padded to one of a few sizes.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._math.arrays import Array, namespace, padded_sizes
from jaxml._math.linalg import SMALL, cholesky, is_positive_definite, routine
from jaxml._programs import lanes

# A smaller system is factorised afresh in less time than an update takes.
_WORTH_UPDATING = 100
_KEPT_FLOATS = 2**24


class _Factor(NamedTuple):
    """The leading corner of `lower` factorises the unknowns in `order`, with that `ridge`."""

    order: np.ndarray
    ridge: np.ndarray
    lower: np.ndarray


class CholeskyCache(dict[int, _Factor]):
    """A cache for a run of solves with the same matrices. It changes no result but by rounding."""


def solve_subsets(
    matrices: Array, ridge: Array, vectors: Array, free: Array, factors: CholeskyCache | None = None
) -> Array:
    """Solves each system in its `free` unknowns. The others are 0, and a failure gives NaN.

    Args:
        matrices: Shape `(G, m, m)`. Each serves `N // G` systems in a row.
        ridge: Added to the diagonals, shape `(N, m)`.
        vectors: The right-hand sides, shape `(N, r, m)`.
        free: Shape `(N, m)`.
        factors: Given if the subsets are a run of small or similar ones.
    """
    if namespace(matrices, ridge, vectors, free) is jnp:
        return _compiled(matrices, ridge, vectors, free, factors is not None)
    matrices, ridge, vectors, free = map(np.asarray, (matrices, ridge, vectors, free))
    solutions, posv = np.zeros(vectors.shape, vectors.dtype), routine("posv", vectors.dtype)
    (count, _, m), share = vectors.shape, len(vectors) // len(matrices)
    if m <= SMALL and count > m // 4 + 2:
        masked = np.where(free[:, None] & free[..., None], matrices.repeat(share, axis=0), 0)
        masked.reshape(count, -1)[:, :: m + 1] += np.where(free, ridge, 1)
        if is_positive_definite(masked).all():
            with contextlib.suppress(np.linalg.LinAlgError):
                return np.linalg.solve(masked, np.where(free[:, None], vectors, 0).mT).mT
    factors = factors if count * m**2 <= _KEPT_FLOATS else None
    for place, size in enumerate(free.sum(axis=1).tolist()):
        matrix, solved, known = matrices[place // share], solutions[place].T, vectors[place].T
        if factors is not None and size >= _WORTH_UPDATING:
            factor = _updated(factors.pop(place, None), matrix, ridge[place], free[place])
            if factor is None:
                solved[free[place]] = np.nan
            else:
                factors[place], upper = factor, factor.lower[:size].T
                solved[factor.order] = _trtrs(upper, _trtrs(upper, known[factor.order], 1), 0)
        elif size:
            index = slice(None) if size == m else free[place].nonzero()[0]
            matrix = matrix.copy() if size == m else matrix.take(index, 0).take(index, 1)
            matrix.ravel()[:: size + 1] += ridge[place][index]
            _, solution, failed = posv(matrix.T, known[index], 1, 1)
            solved[index] = np.nan if failed else solution
    return solutions


def _trtrs(upper: np.ndarray, vectors: np.ndarray, transposed: int) -> np.ndarray:
    return routine("trtrs", upper.dtype)(upper, vectors, 0, transposed, overwrite_b=1)[0]


def _updated(
    last: _Factor | None, matrix: np.ndarray, ridge: np.ndarray, free: np.ndarray
) -> _Factor | None:
    """Keeps the last factor up to the first unknown that has left, and appends the others."""
    order, old_ridge, lower = last or (np.empty(0, int), ridge, np.empty_like(matrix))
    stays = free[order]
    same = stays & (ridge == old_ridge)[order]
    kept = len(order) if same.all() else int(same.argmin())
    entering = free.copy()
    entering[order] = False
    order = np.concatenate([order[stays], entering.nonzero()[0]])
    head, tail = order[:kept], order[kept:]
    if len(tail):
        rows = matrix.take(tail, 0)
        corner = rows.take(tail, 1)
        corner.ravel()[:: len(tail) + 1] += ridge[tail]
        if kept:
            beside = _trtrs(lower[:kept].T, rows.take(head, 1).T, 1)
            lower[kept : len(order), :kept] = beside.T
            corner -= beside.T @ beside
        # Unlike `potrf`, this lets other threads run.
        factor, _, failed = routine("posv", matrix.dtype)(corner.T, ridge[tail], 1, 1)
        if failed:
            return None
        lower[kept : len(order), kept : len(order)] = factor
    return _Factor(order, ridge, lower)


def _compiled(matrices: Array, ridge: Array, vectors: Array, free: Array, sparse: bool) -> Array:
    count, _, m = vectors.shape
    share = count // len(matrices)

    def masked(matrix: Array, ridge: Array, vectors: Array, free: Array) -> Array:
        matrix = jnp.where(free[:, None] & free[None], matrix, 0)
        matrix += jnp.where(np.eye(len(free), dtype=bool), jnp.where(free, ridge, 1)[None], 0)
        known = jnp.where(free[None], vectors, 0).T
        return jax.scipy.linalg.cho_solve((cholesky(matrix), True), known).T

    def one(item: tuple[Array, ...]) -> Array:
        place, ridge, vectors, free = item

        def gathered(size: int) -> Array:
            if size == m:
                return masked(matrices[place // share], ridge, vectors, free)
            index = jnp.argsort(~free, stable=True)[:size]
            matrix = matrices[place // share, index][:, index]
            solved = masked(matrix, ridge[index], vectors[:, index], free[index])
            return jnp.zeros_like(vectors).at[:, index].set(solved, unique_indices=True)

        sizes = padded_sizes(m, 48) if sparse else [m]
        branches: list[Callable[[], Array]] = [
            lambda: jnp.zeros_like(vectors),
            *(functools.partial(gathered, s) for s in sizes),
        ]
        return jax.lax.switch(lanes.largest(jnp.sum(free.sum() > np.array([0, *sizes]))), branches)

    return jax.lax.map(one, (jnp.arange(count), ridge, vectors, free))
