"""Solves generalised linear models one at a time, each from its own training rows alone.

This is the accurate path. It takes single fits, and whatever the shared solvers do not vouch for:
rank deficiency, separation, absent classes, and folds unlike the whole.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml.solvers._glm.design import Linear, centred_targets, in_user_units, rows_last
from jaxml.solvers._glm.families import Gaussian
from jaxml.solvers._glm.newton import newton
from jaxml.solvers._glm.refine import descent_direction
from jaxml.solvers._glm.whiten import whitener


def complete(work: Work, found: Solution, todo: jax.Array) -> Solution:
    """Solves the fits marked in `todo`, shape `(models, folds)`, and stores them in `found`."""

    def next_fold(carry: Any) -> Any:
        fold = jnp.argmax(carry[1].any(axis=0))
        solve = _prepare(work.models[0], work.training(fold))

        def next_model(carry: Any) -> Any:
            found, todo = carry
            index = jnp.argmax(todo[:, fold])
            solution = solve(work.models[index])
            found = jax.tree.map(lambda all_, one: all_.at[index, fold].set(one), found, solution)
            return found, todo.at[index, fold].set(False)

        return jax.lax.while_loop(lambda carry: carry[1][:, fold].any(), next_model, carry)

    return jax.lax.while_loop(lambda carry: carry[1].any(), next_fold, (found, todo))[0]


def _prepare(model: Linear, data: Data) -> Callable[[Linear], Solution]:
    """Factorises one fold, and returns the function that fits a model to it."""
    total = data.weight.sum()
    share, counts = data.weight / total, data.weight > 0
    scaling = Scaling.of(data.x, data.weight, model.intercept)
    columns = jnp.where(counts[:, None], scaling.columns(data.x), 0)
    y, offset = rows_last(data, model.family)
    squares = isinstance(model.family, Gaussian)
    targets, level = centred_targets(data, model) if squares else (columns[:, :0], None)
    basis_for = whitener(model, scaling, columns, share, targets)

    def fit(model: Linear) -> Solution:
        family = model.family
        if level is not None:
            basis, start = basis_for(model.l2 / total), level
            c, steps, status = basis.least_squares, jnp.int32(1), jnp.int32(Status.CONVERGED)
        else:
            start = family.baseline(y, share, offset)
            start = start if model.intercept else jnp.zeros_like(start)
            z = offset + start[:, None]
            unit = jnp.einsum("kkn,n->", family.curvature(z, y), share) / family.outputs
            # With one class left, or no count above 0, the intercept alone is the answer.
            settled = jnp.isfinite(start).sum() < min(2, family.outputs)
            unit = jnp.where(settled, 1, unit)
            basis = basis_for(model.l2 / (total * unit))
            c, steps, status = newton(family, basis, y, z, share, unit)
            c = jnp.where(settled, 0, c)
            status = jnp.where(settled, 0, status)
            status = jnp.maximum(status, int(family.limit_status) * jnp.isinf(start).any())
        theta = c @ basis.to_theta.T
        if level is not None and share.dtype == jnp.float64 and columns.shape[1] <= len(share):

            def refined() -> jax.Array:
                residual = targets - columns @ theta[:, 1:].T - theta[:, :1].T
                downhill = descent_direction(data.x, scaling, share, residual) @ basis.to_theta
                return theta + (downhill - c @ basis.penalty) @ basis.to_theta.T

            theta = jax.lax.cond(jnp.abs(basis.to_theta).max() > 100, refined, lambda: theta)
        status = jnp.maximum(status, int(Status.RANK_DEFICIENT) * (basis.deficiency > 0))
        params = in_user_units(scaling, theta.at[:, 0].add(start), family.shape)
        broken = ~jnp.isfinite(params.coef).all() | jnp.isnan(params.intercept).any()
        status = jnp.where(broken, int(Status.DIVERGED), status).astype(jnp.int32)
        rank = (model.intercept + scaling.varies.sum() - basis.deficiency).astype(jnp.int32)
        return Solution(params, status, steps, None, rank=rank)

    return fit
