"""Derivatives of an optimum with respect to everything else, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from jaxml._runtime.precision import exact_matmul

_LARGEST_HESSIAN = 512


@exact_matmul
def at_optimum(objective: Callable[[Any], jax.Array], theta: Any) -> Any:
    """Returns `theta`, which minimises `objective`, with the derivatives that this implies."""
    point, unravel = ravel_pytree(jax.lax.stop_gradient(theta))
    gradient = jax.grad(lambda point: objective(unravel(point)))
    return unravel(jax.lax.custom_root(gradient, point, lambda _, point: point, _solve))


def _solve(product: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
    """Inverts a Hessian, except in its flat directions, such as a constant column's."""
    eps = jnp.finfo(vector.dtype).eps

    def iterative(product: Any, vector: jax.Array) -> jax.Array:
        found = cg(product, vector, tol=10 * eps**0.75, maxiter=5000)[0]
        miss = jnp.linalg.norm(product(found) - vector) > eps**0.25 * jnp.linalg.norm(vector)
        return jnp.where(miss, jnp.nan, found)

    def dense(product: Any, vector: jax.Array) -> jax.Array:
        matrix = jax.lax.map(product, jnp.eye(vector.size, dtype=vector.dtype), batch_size=32)
        diagonal = jnp.abs(jnp.diag(matrix))
        scale = jnp.where(diagonal > 0, diagonal**-0.5, 0)
        scaled = matrix * scale[:, None] * scale[None]
        return scale * (jnp.linalg.pinv(scaled, rtol=10 * eps, hermitian=True) @ (scale * vector))

    solve = dense if vector.size <= _LARGEST_HESSIAN else iterative
    return jax.lax.custom_linear_solve(product, vector, solve, symmetric=True)
