"""Derivatives of a solution with respect to everything else, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg, gmres

from jaxml._runtime.precision import exact_matmul

_LARGEST_MATRIX = 512

Product = Callable[[jax.Array], jax.Array]


def at_optimum(objective: Callable[[Any], jax.Array], theta: Any) -> Any:
    """Returns `theta`, which minimises `objective`, with the derivatives that this implies."""
    return _at_root(jax.grad(objective), theta, symmetric=True)


def at_fixed_point(step: Callable[[Any], Any], state: Any) -> Any:
    """Returns `state`, which `step` leaves as it is, with the derivatives that this implies."""
    return _at_root(lambda s: jax.tree.map(jnp.subtract, s, step(s)), state, symmetric=False)


@exact_matmul
def _at_root(function: Callable[[Any], Any], root: Any, symmetric: bool) -> Any:
    point, unravel = ravel_pytree(jax.lax.stop_gradient(root))
    large = functools.partial(_iterative, cg if symmetric else gmres)
    small = _dense_symmetric if symmetric else _dense
    method = small if point.size <= _LARGEST_MATRIX else large

    def solve(product: Product, vector: jax.Array) -> jax.Array:
        return jax.lax.custom_linear_solve(product, vector, method, method, symmetric)

    def residual(point: jax.Array) -> jax.Array:
        return ravel_pytree(function(unravel(point)))[0]

    return unravel(jax.lax.custom_root(residual, point, lambda _, point: point, solve))


def _iterative(method: Any, product: Product, vector: jax.Array) -> jax.Array:
    eps = jnp.finfo(vector.dtype).eps
    found = method(product, vector, tol=10 * eps**0.75, maxiter=5000 if method is cg else 250)[0]
    solved = jnp.linalg.norm(product(found) - vector) <= eps**0.25 * jnp.linalg.norm(vector)
    return jnp.where(solved, found, jnp.nan)


def _matrix(product: Product, like: jax.Array) -> jax.Array:
    return jax.lax.map(product, jnp.eye(like.size, dtype=like.dtype), batch_size=32).T


def _dense(product: Product, vector: jax.Array) -> jax.Array:
    return jnp.linalg.solve(_matrix(product, vector), vector)


def _dense_symmetric(product: Product, vector: jax.Array) -> jax.Array:
    """Inverts a Hessian, except in its flat directions, such as a constant column's."""
    matrix, eps = _matrix(product, vector), jnp.finfo(vector.dtype).eps
    diagonal = jnp.abs(jnp.diag(matrix))
    scale = jnp.where(diagonal > 0, diagonal**-0.5, 0)
    scaled = matrix * scale[:, None] * scale[None]
    return scale * (jnp.linalg.pinv(scaled, rtol=10 * eps, hermitian=True) @ (scale * vector))
