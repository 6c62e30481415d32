"""Checks covariance matrices, and whitens vectors by their Cholesky factors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.checks import contrasted, is_traced, require
from jaxml._math.arrays import Array


def read_gaussians(
    vectors: dict[str, ArrayLike], covariances: dict[str, ArrayLike]
) -> tuple[list[jax.Array], list[jax.Array], list[Any]]:
    """Vectors and Cholesky factors with as many leading axes, and where traced ones are valid."""
    shapes = {name: domains.shape_of(value) for name, value in (vectors | covariances).items()}
    core = dict.fromkeys(vectors, 1) | dict.fromkeys(covariances, 2)
    size = next(iter(shapes.values()))[-1:]
    if not size or any(shapes[name][-rank:] != size * rank for name, rank in core.items()):
        rule = "vectors must be (..., d) and covariances (..., d, d)"
        raise ValueError(f"{contrasted(shapes)}; {rule}.")
    rank = len(domains.common_shape(shapes, core))
    ok = [domains.all_along(domains.FINITE(name, value)) for name, value in vectors.items()]
    ok += [check_covariance(name, value) for name, value in covariances.items()]
    arrays = domains.floats(*vectors.values(), *covariances.values())
    lowers = [domains.with_rank(jnp.linalg.cholesky(a), rank + 2) for a in arrays[len(vectors) :]]
    return [domains.with_rank(a, rank + 1) for a in arrays[: len(vectors)]], lowers, ok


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
    return solve(lower, vectors)
