"""Factorisations on either namespace. One that fails gives NaN, and never raises."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas, lapack

from jaxml._math import threads
from jaxml._math.arrays import Array, namespace, padded_sizes

# The size of a system that takes longer to solve than to hand to another thread.
_WORTH_A_THREAD = 120


@functools.cache
def _lapack(name: str, dtype: np.dtype) -> Callable[..., Any]:
    """Small matrices take less time to factorise than NumPy's and SciPy's wrappers take."""
    return lapack.get_lapack_funcs(name, dtype=dtype)


def _cholesky(matrix: Array) -> Array:
    # LAPACK stores by columns, so transposing a symmetric matrix saves a copy.
    if namespace(matrix) is jnp:
        return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    factor, failed = _lapack("potrf", matrix.dtype)(matrix.T, lower=True)
    return factor * np.nan if failed else factor


def is_positive_definite(matrix: Array) -> Array:
    """Whether a symmetric matrix has a Cholesky factor."""
    return namespace(matrix).isfinite(_cholesky(matrix).diagonal()).all()


def inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix."""
    factor = _cholesky(matrix)
    if namespace(matrix) is jnp:
        return jax.scipy.linalg.cho_solve((factor, True), jnp.eye(len(factor), dtype=factor.dtype))
    lower = _lapack("potri", matrix.dtype)(factor, lower=True, overwrite_c=True)[0]
    both = lower.T + lower
    np.fill_diagonal(both, lower.diagonal())
    return both


def solve_subsets(
    matrices: Array, ridge: Array, vectors: Array, free: Array, sparse: bool
) -> Array:
    """Solves positive definite systems, each in its `free` unknowns. The others are 0.

    Args:
        matrices: Shape `(G, m, m)`. Each serves `N // G` systems in a row.
        ridge: Added to the diagonals, shape `(N, m)`.
        vectors: The right-hand sides, shape `(N, r, m)`.
        free: Shape `(N, m)`.
        sparse: Whether few unknowns may be free, so that gathering them is worth compiling.
    """
    if namespace(matrices, ridge, vectors, free) is np:
        return _solve_on_host(matrices, ridge, vectors, free)

    count, _, m = vectors.shape
    share = count // len(matrices)

    def masked(matrix: Array, ridge: Array, vectors: Array, free: Array) -> Array:
        matrix = jnp.where(free[:, None] & free[None], matrix, 0)
        matrix += jnp.where(np.eye(len(free), dtype=bool), jnp.where(free, ridge, 1)[None], 0)
        known = jnp.where(free[None], vectors, 0).T
        return jax.scipy.linalg.cho_solve((_cholesky(matrix), True), known).T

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
        branches = [
            lambda: jnp.zeros_like(vectors),
            *(functools.partial(gathered, s) for s in sizes),
        ]
        return jax.lax.switch(jnp.sum(free.sum() > np.array([0, *sizes])), branches)

    return jax.lax.map(one, (jnp.arange(count), ridge, vectors, free))


def _solve_on_host(matrices: Array, ridge: Array, vectors: Array, free: Array) -> Array:
    found, posv = np.zeros(vectors.shape, vectors.dtype), _lapack("posv", vectors.dtype)
    sizes, share = free.sum(axis=1).tolist(), len(vectors) // len(matrices)

    def solve(place: int) -> None:
        matrix, size = matrices[place // share], sizes[place]
        index = slice(None) if size == len(matrix) else free[place].nonzero()[0]
        matrix = matrix.copy() if size == len(matrix) else matrix.take(index, 0).take(index, 1)
        matrix.ravel()[:: size + 1] += ridge[place][index]
        _, solved, failed = posv(matrix.T, vectors[place].T[index], 1, 1)
        found[place].T[index] = np.nan if failed else solved

    places = [place for place, size in enumerate(sizes) if size]
    if max(sizes) > _WORTH_A_THREAD:
        threads.parallel(solve, places)
    else:
        for place in places:
            solve(place)
    return found


def symmetric_products(vectors: Array, matrices: Array) -> Array:
    """`vectors @ matrices`, of shapes `(G, r, m)` and `(G, m, m)`. The host skips zero vectors."""
    if namespace(vectors, matrices) is jnp or vectors.shape[1] > 4 or matrices.size < 2**17:
        return vectors @ matrices
    found, symv = np.zeros(vectors.shape, vectors.dtype), blas.get_blas_funcs("symv", [matrices])
    # Such matrices do not all fit in cache, and this reads half of each.
    for place, row in zip(*np.nonzero(vectors.any(axis=2)), strict=True):
        found[place, row] = symv(1, matrices[place].T, vectors[place, row])
    return found


def product(a: Array, b: Array) -> Array:
    """`a @ b`, where `b` may be large. The host's cores each take a part of its longer axis."""
    if namespace(a, b) is jnp or b.size < 2**20 or not threads.are_idle():
        return a @ b
    axis = int(b.shape[1] > b.shape[0])
    ends = np.linspace(0, b.shape[axis], threads.cores() + 1, dtype=int)
    parts = [slice(*pair) for pair in itertools.pairwise(ends)]
    if axis:
        return np.hstack(threads.parallel(lambda part: np.dot(a, b[:, part]), parts))
    return sum(threads.parallel(lambda part: np.dot(a[:, part], b[part]), parts))


def _of_finite(name: str, matrix: Array, **options: Any) -> Any:
    """NumPy's function raises where JAX's gives NaN."""
    xp = namespace(matrix)
    if xp is jnp or np.isfinite(matrix).all():
        return getattr(xp.linalg, name)(matrix, **options)
    found = getattr(np.linalg, name)(np.zeros_like(matrix), **options)
    return jax.tree.map(lambda part: part * np.nan, found)


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition."""
    return _of_finite("svd", matrix, full_matrices=False)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors."""
    return _of_finite("eigh", matrix)


def qr(matrix: Array, mode: str = "reduced") -> Any:
    """The thin QR factors, or with a `mode` of `"r"` the second alone."""
    return _of_finite("qr", matrix, mode=mode)
