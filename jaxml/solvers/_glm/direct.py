"""Settles each fit in turn from its neighbour: the quickest to compile, and on small data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Solution, Work
from jaxml._data.rows import first_row
from jaxml._data.scaling import Scaling, differ
from jaxml.solvers._glm.design import Rows, in_user_units, rows_last, with_first
from jaxml.solvers._glm.settle import settle


def solve(work: Work) -> tuple[Solution, jax.Array]:
    """Returns the fits, shape `(models, folds)`, and which of them converged."""
    first, x = work.models[0], work.data.x
    family, tol = first.family, 1e-2 if x.dtype == jnp.float32 else 1e-5
    y, offset = rows_last(work.data, family)

    def of_fold(neighbours: jax.Array, fold: Any) -> Any:
        weight = work.training(fold).weight
        counts, share = weight > 0, weight / weight.sum()
        center, reference = share @ x, first_row(x, counts)[0]
        if not first.intercept:
            center = reference = jnp.zeros_like(center)
        columns = jnp.where(counts[:, None], x - center[None], 0)
        varies = share @ differ(x, reference[None]).astype(x.dtype) > 0
        metric = jnp.ones_like(center)
        if first.standardize:
            metric = share @ columns**2 - first.intercept * (share @ columns) ** 2
        free = with_first(first.intercept, varies)
        rows = Rows(with_first(1, columns).T, y, jnp.where(counts[None], offset, 0), weight, free)
        level = family.baseline(y, share, offset) * first.intercept
        baseline = level[:, None] * np.eye(1, len(free), dtype=x.dtype)
        scaling = Scaling(center, jnp.ones_like(center), varies)

        def of_model(previous: jax.Array, item: Any) -> Any:
            # The earlier folds show how the solution changes from one model to the next.
            model, change = work.models[item[0]], item[1]
            start = jnp.where(free[None], baseline + previous + change, 0)
            found = settle(model.family, rows, with_first(0, model.l2 * metric), start, tol, None)
            reached = jnp.where(found.done, found.theta - baseline, 0)
            return reached, (reached - previous, found.theta, jnp.where(found.done, found.steps, 0))

        items = np.arange(work.models.size, dtype=np.uint32), neighbours
        changes, theta, steps = jax.lax.scan(of_model, jnp.zeros_like(baseline), items)[1]
        return neighbours + (changes - neighbours) / (fold + 1), (scaling, theta, steps)

    none = jnp.zeros((work.models.size, family.outputs, 1 + x.shape[1]), x.dtype)
    folds = np.arange(len(work.folds), dtype=np.int32)
    scalings, theta, steps = jax.lax.scan(of_fold, none, folds)[1]
    over_folds = jax.vmap(lambda scaling, theta: in_user_units(scaling, theta, family.shape))
    params, steps = jax.vmap(over_folds, (None, 1))(scalings, theta), steps.T
    rank = jnp.broadcast_to(first.intercept + scalings.varies.sum(1, jnp.int32), steps.shape)
    return Solution(params, np.zeros(steps.shape, np.int32), steps, None, rank=rank), steps > 0
