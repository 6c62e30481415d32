"""Coordinates in which one fit's design and penalty together are perfectly conditioned.

They come from QR and SVD factors of the training rows, never from a Gram matrix, which would
square the condition number.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._data.scaling import Scaling
from jaxml._runtime import devices
from jaxml.solvers._glm.design import Linear, with_first


class Basis(NamedTuple):
    """Working coefficients are `c @ to_theta.T` for coordinates `c` of shape `(outputs, r)`.

    Attributes:
        design: The design in these coordinates, shape `(n, r)`.
        to_theta: Shape `(1 + columns, r)`.
        penalty: The penalty's Hessian, shape `(r, r)`.
        live: Which coordinates the data or the penalty determine. The others stay 0.
        deficiency: How many combinations of the columns that vary are undetermined.
        least_squares: The coordinates that best fit the targets.
    """

    design: jax.Array
    to_theta: jax.Array
    penalty: jax.Array
    live: jax.Array
    deficiency: jax.Array
    least_squares: jax.Array


Whitener = Callable[[jax.Array], Basis]


def whitener(
    model: Linear, scaling: Scaling, columns: jax.Array, share: jax.Array, targets: jax.Array
) -> Whitener:
    """Does the work that a fold's fits share, and returns a function of each one's `l2`.

    Args:
        model: Any of the fold's models.
        scaling: The fold's scaling.
        columns: The working columns, with zeros outside the training rows.
        share: Row weights that sum to 1. The `l2` passed later must be on the same scale.
        targets: Shape `(n, t)`; `t` may be 0.
    """
    n, d = columns.shape
    return (_wide if d > n else _tall)(model, scaling, columns, share, targets)


def _tall(
    model: Linear, scaling: Scaling, columns: jax.Array, share: jax.Array, targets: jax.Array
) -> Whitener:
    design = with_first(float(model.intercept), columns)
    p, eps = design.shape[1], jnp.finfo(share.dtype).eps
    factor = _triangle(jnp.sqrt(share)[:, None] * jnp.hstack([design, targets]))
    free = with_first(model.intercept, scaling.varies)
    metric = with_first(0, scaling.metric(model.standardize))
    # A column far from 0 was rounded more coarsely, relative to its spread, before we saw it.
    rounding = with_first(0, jnp.where(scaling.varies, eps * scaling.center / scaling.scale, 0))

    def basis(l2: jax.Array) -> Basis:
        ridge = jnp.sqrt(with_first(0, l2 * metric[1:]))
        stacked = jnp.vstack([factor[:, :p], jnp.diag(jnp.where(free, ridge, 1))])
        norm = jnp.linalg.norm(stacked, axis=0)
        left, singular, right = jnp.linalg.svd(stacked / norm[None], full_matrices=False)
        noise = jnp.minimum(jnp.abs(right) @ jnp.abs(rounding / norm), 1e-2)
        live = singular > _noise(eps, len(share), p) * singular[0]
        live &= (singular > noise) | jnp.any(l2 > 0)
        directions = jnp.where(free[:, None], right.T / norm[:, None], 0)
        to_theta = directions * jnp.where(live, 1 / singular, 0)[None]
        whitened, root = design @ to_theta, ridge[:, None] * to_theta
        if not model.standardize:
            to_theta = _least_norm(to_theta, jnp.where(live[None], 0, directions), live, metric)
        fitted = jnp.where(live[None], factor[:, p:].T @ left[: len(factor)], 0)
        # Columns that are held at 0 have coordinates too, which need some curvature.
        held = jnp.where(free[:, None], 0, right.T)
        return Basis(whitened, to_theta, root.T @ root + held.T @ held, live, (~live).sum(), fitted)

    return basis


def _triangle(matrix: jax.Array) -> jax.Array:
    """The R of a QR factorisation. Rows on several devices are factorised where they lie."""
    factorise: Any = functools.partial(jnp.linalg.qr, mode="r")
    if (mesh := devices.current(devices.ROWS)) is not None:
        split = jax.P(devices.ROWS)
        matrix = jax.shard_map(
            factorise, mesh=mesh, in_specs=split, out_specs=split, check_vma=False
        )(matrix)
    return factorise(matrix)


def _least_norm(
    to_theta: jax.Array, null: jax.Array, live: jax.Array, metric: jax.Array
) -> jax.Array:
    """Slides along the null directions to the solution with the least penalised norm."""
    null = jnp.where(jnp.abs(null) > 100 * jnp.finfo(null.dtype).eps, null, 0)
    weighted = metric[:, None] * null
    gram = null.T @ weighted + jnp.diag(live.astype(null.dtype))
    gram += jnp.diag(jnp.finfo(null.dtype).eps * jnp.diag(gram))
    return to_theta - null @ jnp.linalg.solve(gram, weighted.T @ to_theta)


def _wide(
    model: Linear, scaling: Scaling, columns: jax.Array, share: jax.Array, targets: jax.Array
) -> Whitener:
    """The solution lies in the span of the rows, so `n` coordinates do in place of `d`."""
    (n, d), eps = columns.shape, jnp.finfo(share.dtype).eps
    metric = scaling.metric(model.standardize)
    drift = model.intercept * (share @ columns)
    columns = jnp.where(share[:, None] > 0, columns - drift[None], 0)

    def decompose(relative: jax.Array) -> tuple[jax.Array, ...]:
        stretch = (relative * metric) ** -0.5
        weighted = jnp.sqrt(share)[:, None] * columns * stretch[None]
        right, singular, _ = jnp.linalg.svd(weighted.T, full_matrices=False)
        directions = stretch[:, None] * right
        return singular, jnp.vstack([-drift @ directions, directions]), columns @ directions

    uniform = decompose(jnp.ones_like(metric)) if model.l2.ndim == 0 else None

    def basis(l2: jax.Array) -> Basis:
        level = jnp.max(l2)
        relative = jnp.where(level > 0, jnp.maximum(l2 / level, eps), 1)
        singular, directions, projected = uniform or decompose(relative)
        live = singular > _noise(eps, d, n) * singular[0]
        shrink = jnp.where(live, (singular**2 + level) ** -0.5, 0)
        design = with_first(float(model.intercept), projected * shrink[None])
        to_theta = with_first(0, directions * shrink[None]).at[0, 0].set(float(model.intercept))
        penalty = jnp.diag(with_first(0, level * shrink**2))
        deficiency = (level == 0) * (scaling.varies.sum() - live.sum())
        fitted = (share[:, None] * targets).T @ design
        return Basis(
            design, to_theta, penalty, with_first(model.intercept, live), deficiency, fitted
        )

    return basis


def _noise(eps: Any, long: int, short: int) -> float:
    """The singular value, relative to the largest, that rounding alone can produce."""
    return float(eps) * 2 * (short**0.5 + long**0.25)
