"""Penalised generalised linear models for every fold and penalty, sharing each pass over the data.

First all penalties are solved on all rows. Each fold then starts from that solution, with that
Hessian as its preconditioner, and needs only a few passes. A pass is two matrix products with the
fits as rows. A penalised problem has one optimum whatever the start, so nothing leaks.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Solution, Work
from jaxml._data.folds import Blocks
from jaxml._runtime.batching import each
from jaxml._runtime.sweep import summed
from jaxml.solvers._glm.design import Rows
from jaxml.solvers._glm.pooled import Fold, Pool, by_chunks_of_folds
from jaxml.solvers._glm.quasi_newton import descend
from jaxml.solvers._glm.settle import Memo, settle

_BLOCK = 2048
_MAX_PASSES = 100


class _Path(NamedTuple):
    """Each model's rough solution on all rows, and what it tells the folds.

    Attributes:
        theta: Working coefficients, flattened, shape `(models, outputs * p)`.
        inverse: The inverse Hessians.
        threshold: The Newton decrement that counts as converged.
        rounding: The decrement that rounding alone can cause.
        unit: The mean curvature of a row's loss.
        usable: Whether the model is penalised and its solution was found.
    """

    theta: jax.Array
    inverse: jax.Array
    threshold: jax.Array
    rounding: jax.Array
    unit: jax.Array
    usable: jax.Array


def _path(work: Work, whole: Fold, rows: Rows) -> _Path:
    model, p, dtype = work.models[0], len(rows.design), rows.design.dtype
    outputs, total = model.family.outputs, rows.weight.sum()
    level = model.family.baseline(rows.y, rows.weight / total, rows.offset) * model.intercept
    baseline = level[:, None] * (jnp.arange(p) == 0)[None]
    tol, eps = 5e-4 if dtype == jnp.float32 else 1e-7, jnp.finfo(dtype).eps

    def of_model(carry: tuple[jax.Array, Memo], index: jax.Array) -> Any:
        model = work.models[index]
        found = settle(model.family, rows, whole.penalty(model.l2), carry[0], 0.1, carry[1])
        identity = jnp.eye(outputs * p, dtype=dtype)
        inverse = jax.scipy.linalg.cho_solve((found.factor, False), identity)
        assert found.memo is not None
        typical = jnp.einsum("kkn,kn->", found.memo.profile, found.z**2)
        rounding = (4 * eps) ** 2 * found.mass * (1 + typical)
        threshold = tol**2 * jnp.minimum(found.mass, total)
        usable = found.done & jnp.all(model.l2 > 0)
        unit = found.mass / (outputs * total)
        path = _Path(found.theta.ravel(), inverse, threshold, rounding, unit, usable)
        return (jnp.where(found.done, found.theta, baseline), found.memo), path

    memo = Memo.blank(rows.design, outputs)
    return jax.lax.scan(of_model, (baseline, memo), jnp.arange(work.models.size))[1]


def gradients(work: Work, rows: Rows, theta: jax.Array, weights: jax.Array) -> jax.Array:
    """One pass: the gradient at `theta` `(models, folds, outputs * p)`, given `(folds, n)`."""
    families = work.models.map(lambda model: model.family)

    def of_block(
        weights: jax.Array, design: jax.Array, y: jax.Array, offset: jax.Array
    ) -> jax.Array:
        (p, size), weight = design.shape, weights[None, :, None]
        z = (theta.reshape(-1, p) @ design).reshape(*theta.shape[:2], -1, size)
        if work.data.offset is not None:
            z += offset[None, None]
        slope = jax.vmap(lambda family, z: family.slope(z, y))(families, z)
        slope = jnp.where(weight > 0, weight * slope, 0)
        return (slope.reshape(-1, size) @ design.T).reshape(theta.shape)

    return summed(of_block, weights, rows.design, rows.y, rows.offset, block=_BLOCK)


def solve(work: Work, blocks: Blocks) -> tuple[Solution, jax.Array]:
    """Returns the fits, shape `(models, folds)`, and which of them converged."""
    model, pool = work.models[0], Pool(work, blocks)
    outputs, rows = model.family.outputs, pool.rows()
    path = _path(work, pool.whole, rows)
    reach = jnp.tile(rows.reach, outputs)[None, None]
    floor = 5e-6 if rows.weight.dtype == jnp.float32 else 1e-11

    def finished(theta: jax.Array, step: jax.Array, decrement: jax.Array) -> jax.Array:
        # Moving a row's logit by t can shrink its curvature by exp(t), unknown to the
        # preconditioner. That matters for a coefficient that only a few rows depend on.
        moved = jnp.max(jnp.abs(theta - path.theta[:, None]) * reach, axis=-1)
        enough = path.threshold[:, None] * jnp.exp(-2 * moved) + path.rounding[:, None]
        return (jnp.max(jnp.abs(step) * reach, axis=-1) < 0.02) & (decrement <= enough)

    def summarise(index: jax.Array) -> tuple[Fold, jax.Array, jax.Array]:
        fold = pool.fold(index)
        penalties = work.models.map(lambda model: fold.penalty(model.l2))
        alike = each(lambda p: fold.resembles(pool, p, floor), penalties / path.unit[:, None])
        return fold, penalties, alike

    def chunk(layer: jax.Array, members: jax.Array) -> Any:
        folds, penalties, alike = jax.lax.map(summarise, layer * work.folds.k + members)
        weights = pool.weights(layer, members)
        active = alike.T & path.usable[:, None]
        if model.intercept:
            levels = jax.vmap(lambda w: model.family.baseline(rows.y, w, rows.offset))(weights)
            active &= jnp.isfinite(levels).all(axis=1)[None]
        free = jnp.tile(folds.free, outputs)[None]
        ridge = jnp.tile(penalties.swapaxes(0, 1), outputs)
        theta, steps, stuck = descend(
            lambda theta: jnp.where(free, gradients(work, rows, theta, weights) + ridge * theta, 0),
            lambda q: jnp.where(free, q @ path.inverse, 0),
            finished,
            jnp.where(free, path.theta[:, None], 0),
            active,
            _MAX_PASSES,
        )

        def solution(fold: Fold, theta: jax.Array, steps: jax.Array) -> Solution:
            return fold.solution(pool, theta.reshape(outputs, -1), steps)

        solutions = jax.vmap(jax.vmap(solution, (None, 0, 0)), (0, 1, 1))(folds, theta, steps)
        return solutions, (active & ~stuck).T

    return by_chunks_of_folds(work, chunk)
