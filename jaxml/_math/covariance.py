"""Checks covariance matrices, and whitens vectors by their Cholesky factors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.checks import contrasted, is_traced, require
from jaxml._math.arrays import Array


def gaussian_batch(vectors: dict[str, Any], matrices: dict[str, Any]) -> tuple[int, ...]:
    """Checks shapes `(..., d)` and `(..., d, d)`, and returns the common leading shape."""
    shapes = {name: domains.shape_of(value) for name, value in (vectors | matrices).items()}
    core = dict.fromkeys(vectors, 1) | dict.fromkeys(matrices, 2)
    size = next(iter(shapes.values()))[-1:]
    if not size or any(shapes[name][-rank:] != size * rank for name, rank in core.items()):
        rule = "vectors must be (..., d) and covariances (..., d, d)"
        raise ValueError(f"{contrasted(shapes)}; {rule}.")
    return domains.common_shape(shapes, core)


def check_covariance(name: str, given: Any) -> Any:
    """Raises for a concrete matrix that is no covariance, and marks the good traced ones.

    A traced matrix that is not positive definite passes, and has a Cholesky factor of NaN.
    """
    given = domains.as_array(given) * 1.0
    ok = domains.FINITE(name, given)
    scale = abs(given.diagonal(axis1=-2, axis2=-1)) ** 0.5
    limit = 1e-3 * scale[..., None] * scale[..., None, :]
    symmetric = require(abs(given - given.swapaxes(-1, -2)) <= limit, name, given, "be symmetric")
    if is_traced(given):
        return (ok & symmetric).all((-2, -1))
    unit = np.where(scale > 0, scale, 1)
    correlation = given / unit[..., None] / unit[..., None, :]
    smallest = np.linalg.eigvalsh(correlation.astype(float))[..., 0]
    subject = f"the smallest eigenvalue of {name}, scaled to a unit diagonal,"
    require(smallest > 0, subject, smallest, "be positive, as a covariance is positive definite")
    return True


def whiten(lower: Array, vectors: Array) -> jax.Array:
    """Solves `lower @ z = v` for each vector, sharing one factor across a batch where it can."""
    solve = jnp.vectorize(
        lambda matrix, v: jax.scipy.linalg.solve_triangular(matrix, v, lower=True),
        signature="(d,d),(d)->(d)",
    )
    rank = max(lower.ndim - 2, vectors.ndim - 1)
    return solve(domains.with_rank(lower, rank + 2), domains.with_rank(vectors, rank + 1))
