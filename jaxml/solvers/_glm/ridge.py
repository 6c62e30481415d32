"""Least squares for every fold and penalty, from Gram matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from jaxml._core.contracts import Solution, Work
from jaxml._data.folds import Blocks
from jaxml._runtime.batching import each
from jaxml.solvers._glm.pooled import Fold, Pool, by_chunks_of_folds


def solve(work: Work, blocks: Blocks) -> tuple[Solution, jax.Array]:
    """Returns the fits, shape `(models, folds)`, and which of them are accurate."""
    data, (pool, level) = work.data, Pool.with_targets(work, blocks)
    p = 1 + data.x.shape[1]
    # A Gram matrix loses as many digits as its condition number has.
    floor = 1e-3 if data.x.dtype == jnp.float32 else 1e-7

    def fit(fold: Fold, index: jax.Array, safe: jax.Array) -> tuple[Solution, jax.Array]:
        penalty = fold.penalty(work.models[index].l2)
        matrix = fold.restricted(fold.gram[:p, :p] + jnp.diag(penalty))
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        theta = cho_solve((factor, True), jnp.where(fold.free[:, None], fold.gram[:p, p:], 0)).T
        solution = fold.solution(pool, theta.at[:, 0].add(level), jnp.int32(1))
        safe = jax.lax.cond(safe, lambda: safe, lambda: fold.resembles(pool, penalty, floor))
        return solution, safe & jnp.isfinite(theta).all()

    def chunk(layer: jax.Array, folds: jax.Array) -> Any:
        def fit_all(index: jax.Array) -> Any:
            fold = pool.fold(index)
            # What holds for the weakest penalty holds for all.
            safe = fold.resembles(pool, fold.penalty(work.models.stacked.l2.min(axis=0)), floor)
            return each(lambda model: fit(fold, model, safe), jnp.arange(work.models.size))

        return jax.lax.map(fit_all, layer * work.folds.k + folds)

    return by_chunks_of_folds(work, chunk)
