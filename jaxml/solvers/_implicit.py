"""Derivatives of a solution with respect to everything else, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg, gmres

from jaxml._math.arrays import Array, Flag
from jaxml._runtime.precision import exact_matmul

_LARGEST_MATRIX = 512
# A curvature below this many roundings of the largest is flat, even when measured on its own.
_FLAT = 1e-3

T = TypeVar("T")
Product = Callable[[jax.Array], jax.Array]


def at_optimum(objective: Callable[[T], Array], theta: T, singular: Flag = False) -> T:
    """Returns `theta`, which minimises `objective`, with the derivatives that this implies.

    It does not move in a flat direction. If the Hessian is known to be `singular`, any curvature
    at the level of its rounding counts as flat.
    """
    dense = functools.partial(_dense_symmetric, singular)
    return _at_root(jax.grad(objective), theta, dense, symmetric=True)


def at_fixed_point(step: Callable[[T], T], state: T) -> T:
    """Returns `state`, which `step` leaves as it is, with the derivatives that this implies."""

    def gap(state: T) -> T:
        return jax.tree.map(jnp.subtract, state, step(state))

    return _at_root(gap, state, _dense, symmetric=False)


@exact_matmul
def _at_root(function: Callable[[Any], Any], root: Any, dense: Any, symmetric: bool) -> Any:
    point, unravel = ravel_pytree(jax.lax.stop_gradient(root))
    large = functools.partial(_iterative, cg if symmetric else gmres)
    method = dense if point.size <= _LARGEST_MATRIX else large

    def solve(product: Product, vector: jax.Array) -> jax.Array:
        return jax.lax.custom_linear_solve(product, vector, method, method, symmetric)

    def residual(point: jax.Array) -> jax.Array:
        return ravel_pytree(function(unravel(point)))[0]

    return unravel(jax.lax.custom_root(residual, point, lambda _, point: point, solve))


def _iterative(method: Any, product: Product, vector: jax.Array) -> jax.Array:
    eps = jnp.finfo(vector.dtype).eps
    solution = method(product, vector, tol=10 * eps**0.75, maxiter=5000 if method is cg else 250)[0]
    solved = jnp.linalg.norm(product(solution) - vector) <= eps**0.25 * jnp.linalg.norm(vector)
    return jnp.where(solved, solution, jnp.nan)


def _products(product: Product, columns: jax.Array) -> jax.Array:
    return jax.lax.map(product, columns.T, batch_size=32).T


def _dense(product: Product, vector: jax.Array) -> jax.Array:
    return jnp.linalg.solve(_products(product, jnp.eye(vector.size, dtype=vector.dtype)), vector)


def _dense_symmetric(singular: Flag, product: Product, vector: jax.Array) -> jax.Array:
    """Inverts a Hessian, except in its flat directions, such as a constant column's.

    Rounding in the matrix hides curvatures below `eps` of the largest. A product with one direction
    shows far smaller ones, so an ill-conditioned Hessian is measured again along its eigenvectors.
    """
    size, eps = vector.size, jnp.finfo(vector.dtype).eps
    matrix = _products(product, jnp.eye(size, dtype=vector.dtype))
    diagonal = jnp.abs(jnp.diag(matrix))
    scale = jnp.where(diagonal > 0, diagonal**-0.5, 0)
    values, axes = jnp.linalg.eigh(matrix * scale[:, None] * scale[None])
    sizes = jnp.abs(values)
    largest = jnp.max(sizes, initial=1)
    basis = scale[:, None] * axes / jnp.sqrt(jnp.maximum(sizes, eps * largest))[None]
    clear, along = sizes > 10 * eps * largest, basis.T @ vector

    def measured_again() -> jax.Array:
        # Rounding, unlike curvature, changes with the length of the direction.
        products = basis.T @ _products(product, jnp.hstack([basis, 1.3 * basis]))
        finer, other = products[:, :size], products[:, size:] / 1.3
        noise = jnp.abs(jnp.diag(finer - other))
        curved = clear | (~jnp.asarray(singular) & (jnp.abs(jnp.diag(finer)) > _FLAT + 30 * noise))
        values, axes = jnp.linalg.eigh(jnp.where(jnp.outer(curved, curved), finer, 0))
        kept = jnp.abs(values) > _FLAT / 10 * jnp.abs(values).max()
        return axes @ jnp.where(kept, along @ axes / values, 0)

    doubtful = (sizes < eps**0.5 * largest).sum() > (diagonal == 0).sum()
    solution = jax.lax.cond(doubtful, measured_again, lambda: clear * jnp.sign(values) * along)
    return basis @ solution
