"""Sparse fits for every fold and penalty at once, where the data make each one's optimum unique."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Solution, Work
from jaxml._data.folds import Blocks
from jaxml._runtime.batching import each
from jaxml.solvers._glm import smooth
from jaxml.solvers._glm.design import Linear, with_first
from jaxml.solvers._glm.pooled import Fold, Pool, by_chunks_of_folds
from jaxml.solvers._glm.settle import Memo
from jaxml.solvers._glm.sparse import alone
from jaxml.solvers._glm.sparse.alone import Penalty
from jaxml.solvers._glm.sparse.quadratic import Quadratic, accelerated

_MAX_STEPS = 3000
_MAX_PASSES = 25


def _penalty(fold: Fold, model: Linear) -> Penalty:
    l1 = with_first(0, model.l1 * jnp.sqrt(fold.metric[1:]))
    return Penalty(fold.penalty(model.l2), jnp.where(fold.free, l1, jnp.inf))


def _regular(fold: Fold, pool: Pool, l2: jax.Array) -> jax.Array:
    """Whether the problem is strictly convex, and conditioned well enough for gradient steps."""
    return fold.resembles(pool, l2, 1e-3 if l2.dtype == jnp.float32 else 1e-4)


def least_squares(work: Work, blocks: Blocks) -> tuple[Solution, jax.Array]:
    """Accelerated proximal gradient on each fold's Gram matrix, with the penalties as rows."""
    pool, level = Pool.with_targets(work, blocks)
    p, models, outputs = 1 + work.data.x.shape[1], work.models.size, len(level)
    tol = 4e-6 if level.dtype == jnp.float32 else 1e-12

    def chunk(layer: jax.Array, members: jax.Array) -> Any:
        folds = jax.lax.map(pool.fold, layer * work.folds.k + members)
        l2, l1 = jax.vmap(lambda fold: work.models.map(lambda model: _penalty(fold, model)))(folds)
        regular = each(lambda item: _regular(item[0], pool, item[1]), (folds, l2.min(axis=1)))
        # The problems of a fold are rows: one for each model and target.
        l2, l1 = (jnp.repeat(a, outputs, axis=1) for a in (l2, l1))
        gram, squares = folds.gram[:, :p, :p], jnp.einsum("fii->fi", folds.gram)
        diagonal = jnp.where(folds.free[:, None], squares[:, None, :p] + l2, 0)
        gradient, zeros = -jnp.tile(folds.gram[:, p:, :p], (1, models, 1)), jnp.zeros_like(l2)
        problem = Quadratic(lambda v: v @ gram + l2 * v, diagonal, zeros, gradient, l1)
        tolerance = tol * jnp.sqrt(
            jnp.tile(squares[:, p:], (1, models))[..., None] * squares[:, None, :p]
        )
        tolerance = jnp.where(regular[:, None, None], tolerance, jnp.inf)
        # A ridge only brings the scaled Hessian nearer to the identity, so one bound serves all.
        bare = problem._replace(
            product=lambda v: v @ gram, diagonal=jnp.where(folds.free, squares[:, :p], 0)[:, None]
        )
        rates = jnp.where(diagonal > 0, bare.rates() * bare.diagonal / diagonal, 0)
        theta, done, steps = accelerated(problem, zeros, rates, tolerance, _MAX_STEPS)
        theta = theta.reshape(len(members), models, outputs, p).at[..., 0].add(level[None, None])
        over_models = jax.vmap(lambda fold, t: fold.solution(pool, t, steps), (None, 0))
        done = done.reshape(theta.shape[:3]).all(axis=2) & regular[:, None]
        return jax.vmap(over_models)(folds, theta), done

    return by_chunks_of_folds(work, chunk)


def likelihood(work: Work, blocks: Blocks) -> tuple[Solution, jax.Array]:
    """Proximal Newton steps in which all folds use the Hessian of the fit to all rows."""
    first, weight, pool = work.models[0], work.data.weight, Pool(work, blocks)
    family, whole, rows = first.family, pool.whole, pool.rows()
    size, reach = jnp.sqrt(jnp.diag(whole.gram) / weight.sum()), rows.reach
    level = family.baseline(rows.y, weight / weight.sum(), rows.offset) * first.intercept
    baseline = jnp.zeros_like(size)[None].at[:, 0].set(level)
    tol = 3e-6 if weight.dtype == jnp.float32 else 1e-10

    def on_all_rows(carry: tuple[jax.Array, Memo], index: jax.Array) -> Any:
        model, (start, memo) = work.models[index], carry
        penalty = Penalty(*(a[None] for a in _penalty(whole, model)))
        state = alone.minimize(model.family, rows, size, penalty, start, 1e-3)
        memo, mass = memo.refreshed(rows.design, alone.curvature(model.family, rows, state.z))
        solved = state.status == 0
        results = state.theta[0], mass * memo.matrix, state.tolerance[0] * (tol / 1e-3), solved
        return (jnp.where(solved, state.theta, baseline), memo), results

    order = alone.strongest_first(work)
    path = jax.lax.scan(on_all_rows, (baseline, Memo.blank(rows.design, 1)), order)[1]
    start, matrices, tolerance, solved = (a[jnp.argsort(order)] for a in path)
    unit = matrices[:, 0, 0] / rows.weight.sum()

    def chunk(layer: jax.Array, members: jax.Array) -> Any:
        folds = jax.lax.map(pool.fold, layer * work.folds.k + members)
        l2, l1 = work.models.map(lambda model: jax.vmap(_penalty, (0, None))(folds, model))
        weights = pool.weights(layer, members)
        weakest = jnp.min(l2 / unit[:, None, None], axis=0)
        regular = each(lambda item: _regular(item[0], pool, item[1]), (folds, weakest))
        wanted = solved[:, None] & regular[None]
        diagonal = jnp.where(folds.free[None], jnp.einsum("mii->mi", matrices)[:, None] + l2, 0)
        theta = jnp.where(folds.free[None], start[:, None], 0)
        problem = Quadratic(lambda v: v @ matrices + l2 * v, diagonal, theta, theta, l1)
        rates = problem.rates()

        def advance(carry: Any) -> Any:
            theta, active, steps = carry
            gradient = smooth.gradients(work, rows, theta, weights) + l2 * theta
            inner = jnp.where(active[..., None], tolerance[:, None], jnp.inf)
            step = problem._replace(origin=theta, gradient=gradient)
            new, met, _ = accelerated(step, theta, rates, inner, _MAX_STEPS // 3)
            # Done once the step answers a change in slope that is itself near the tolerance.
            change = jnp.abs(problem.product(new - theta)) <= 20 * tolerance[:, None]
            done = met & (change | (l1 == jnp.inf)).all(axis=-1)
            return jnp.where(active[..., None], new, theta), active & ~done, steps + active

        theta, stuck, steps = jax.lax.while_loop(
            lambda c: c[1].any() & (c[2].max() < _MAX_PASSES),
            advance,
            (theta, wanted, jnp.zeros(wanted.shape, jnp.int32)),
        )
        # The shared Hessian says little about a fit that has moved far, as when a class is absent.
        near = jnp.max(jnp.abs(theta - start[:, None]) * reach[None, None], axis=-1) < 2
        over_models = jax.vmap(lambda fold, t, s: fold.solution(pool, t[None], s), (None, 0, 0))
        return jax.vmap(over_models, (0, 1, 1))(folds, theta, steps), (wanted & ~stuck & near).T

    return by_chunks_of_folds(work, chunk)
