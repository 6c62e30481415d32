"""Factorisations on either namespace. One that fails gives NaN, and never raises."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.linalg import blas, lapack

from jaxml._math import threads
from jaxml._math.arrays import Array, namespace

# Up to this size, the host factorises a stack of matrices in less time than a loop over them takes.
SMALL = 32


@functools.cache
def routine(name: str, dtype: np.dtype) -> Callable[..., Any]:
    """One of LAPACK's. A small matrix takes less time in it than in NumPy's wrapper."""
    return lapack.get_lapack_funcs(name, dtype=dtype)


def cholesky(matrix: Array) -> Array:
    """The lower factor."""
    # LAPACK stores by columns, so transposing a symmetric matrix saves a copy.
    if namespace(matrix) is jnp:
        return jax.lax.linalg.cholesky(jnp.asarray(matrix.T), symmetrize_input=False)
    factor, failed = routine("potrf", matrix.dtype)(matrix.T, lower=True)
    return factor * np.nan if failed else factor


def is_positive_definite(matrix: Array) -> Array:
    """Whether a symmetric matrix has a Cholesky factor. The host also takes a stack of them."""
    if matrix.ndim == 3:
        try:
            return np.asarray(np.isfinite(np.linalg.cholesky(matrix).diagonal(0, 1, 2)).all(axis=1))
        except np.linalg.LinAlgError:
            return np.array([is_positive_definite(each) for each in matrix])
    return namespace(matrix).isfinite(cholesky(matrix).diagonal()).all()


def are_within(a: Array, b: Array, factor: float) -> bool:
    """Whether two positive definite forms differ by less than a factor in every direction."""
    return all(is_positive_definite(factor * p - q) for p, q in ((a, b), (b, a)))


def inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix."""
    factor = cholesky(matrix)
    if namespace(matrix) is jnp:
        return jax.scipy.linalg.cho_solve((factor, True), jnp.eye(len(factor), dtype=factor.dtype))
    lower = routine("potri", matrix.dtype)(factor, lower=True, overwrite_c=True)[0]
    both = lower.T + lower
    np.fill_diagonal(both, lower.diagonal())
    return both


def inverse_of_lower(lower: Array) -> Array:
    """The inverse of a lower triangular matrix."""
    if namespace(lower) is jnp:
        identity = jnp.eye(len(lower), dtype=lower.dtype)
        return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
    return routine("trtri", lower.dtype)(lower, lower=True)[0]


def solve_positive(matrix: Array, columns: Array) -> Array:
    """Solves with a positive definite matrix."""
    if namespace(matrix, columns) is jnp:
        return jax.scipy.linalg.cho_solve((cholesky(matrix), True), columns)
    return routine("potrs", matrix.dtype)(cholesky(matrix), columns, lower=True)[0]


def gram(x: Array, weight: Array) -> Array:
    """`x.T @ diag(weight) @ x`. The host halves the work if no weight is negative."""
    if namespace(x, weight) is jnp or weight.min(initial=0) < 0:
        return (x * weight[:, None]).T @ x
    root = x * np.sqrt(weight)[:, None]
    return root.T @ root


def sparse_product(mostly_zero: Array, matrix: Array) -> Array:
    """`mostly_zero @ matrix`. The host skips the zeros of a large one."""
    if namespace(mostly_zero, matrix) is jnp or mostly_zero.size < 2**14:
        return mostly_zero @ matrix
    if np.count_nonzero(mostly_zero) > mostly_zero.size / 20:
        return mostly_zero @ matrix
    return scipy.sparse.csr_array(mostly_zero) @ matrix


def sandwiched_diagonal(mostly_zero: Array, matrix: Array) -> Array:
    """The diagonal of `mostly_zero @ matrix @ mostly_zero.T`. The host looks up a lone entry's."""
    xp = namespace(mostly_zero, matrix)
    if xp is jnp or mostly_zero.size < 2**14:
        return xp.vecdot(mostly_zero @ matrix, mostly_zero)
    entries = mostly_zero != 0
    first, others = entries.argmax(axis=1), np.flatnonzero(np.count_nonzero(entries, axis=1) > 1)
    diagonal = mostly_zero[np.arange(len(first)), first] ** 2 * matrix.diagonal()[first]
    diagonal[others] = np.vecdot(sparse_product(rows := mostly_zero[others], matrix), rows)
    return diagonal


def symmetric_products(vectors: Array, matrices: Array) -> Array:
    """`vectors @ matrices`, of shapes `(G, r, m)` and `(G, m, m)`. The host skips zero vectors."""
    if namespace(vectors, matrices) is jnp or vectors.shape[1] > 4 or matrices.size < 2**17:
        return vectors @ matrices
    result, symv = np.zeros(vectors.shape, vectors.dtype), blas.get_blas_funcs("symv", [matrices])
    # Such matrices do not all fit in cache, and this reads half of each.
    for place, row in zip(*np.nonzero(vectors.any(axis=2)), strict=True):
        result[place, row] = symv(1, matrices[place].T, vectors[place, row])
    return result


def product(a: Array, b: Array) -> Array:
    """`a @ b`, where `b` may be large. The host's cores each take a part of its longer axis."""
    if namespace(a, b) is jnp or b.size < 2**20 or not threads.are_idle():
        return a @ b
    axis = int(b.shape[1] > b.shape[0])
    ends = np.linspace(0, b.shape[axis], threads.cores() + 1, dtype=int)
    parts = [slice(*pair) for pair in itertools.pairwise(ends)]
    if axis:
        return np.hstack(threads.parallel(lambda part: np.dot(a, b[:, part]), parts))
    terms = threads.parallel(lambda part: np.dot(a[:, part], b[part]), parts)
    return functools.reduce(np.add, terms)


def _of_finite(name: str, matrix: Array, **options: Any) -> Any:
    """NumPy's function raises where JAX's gives NaN."""
    xp = namespace(matrix)
    if xp is jnp or np.isfinite(matrix).all():
        return getattr(xp.linalg, name)(matrix, **options)
    factors = getattr(np.linalg, name)(np.zeros_like(matrix), **options)
    return jax.tree.map(lambda part: part * np.nan, factors)


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition."""
    return _of_finite("svd", matrix, full_matrices=False)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors."""
    return _of_finite("eigh", matrix)


def qr(matrix: Array, mode: str = "reduced") -> Any:
    """The thin QR factors, or with a `mode` of `"r"` the second alone."""
    return _of_finite("qr", matrix, mode=mode)
