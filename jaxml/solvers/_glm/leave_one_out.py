"""Leave-one-out for least squares in closed form, from one factorisation of all the rows."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status
from jaxml._data.folds import Blocks
from jaxml._data.scaling import Scaling
from jaxml.solvers._glm.design import centred_targets, in_user_units, with_first
from jaxml.solvers._glm.whiten import whitener

_MAX_STEPS = 60


def solve(work: Work, blocks: Blocks) -> tuple[Solution, jax.Array]:
    """Returns the fits, shape `(models, folds)`, and which of them are accurate."""
    first, data = work.models[0], work.data
    total, eps = data.weight.sum(), jnp.finfo(data.x.dtype).eps
    share, scaling = data.weight / total, Scaling.of(data.x, data.weight, first.intercept)
    columns = jnp.where(share[:, None] > 0, scaling.columns(data.x), 0)
    targets, level = centred_targets(data, first)
    basis_for = whitener(first, scaling, columns, share, targets)
    # Leaving a row out changes each column's variance by this fraction, and its penalty with it.
    odds = (share / (1 - share))[:, None]
    change = odds * (1 - columns**2 * (1 + first.intercept * odds))
    change = jnp.where(scaling.varies[None], change, 0)

    def of_model(index: jax.Array) -> Any:
        l2 = work.models[index].l2 / total
        basis = basis_for(l2)
        design, to_theta, c = basis.design, basis.to_theta, basis.least_squares
        weighted = share[:, None] * design
        slack = 1 - jnp.sum(weighted * design, axis=1)

        def without_row(pull: jax.Array) -> jax.Array:
            """Sherman-Morrison: each row's system is the identity less that row's outer product."""
            along = jnp.sum(pull * design[:, None], axis=2) / slack[:, None]
            return pull + along[:, :, None] * weighted[:, None]

        moved = c[None] - without_row((targets - design @ c.T)[:, :, None] * weighted[:, None])
        shifted, done = moved, (slack > eps**0.25 * 0.1) & (change > -0.9).all(axis=1)
        if first.standardize:
            extra = with_first(0, jnp.broadcast_to(l2, scaling.scale.shape)[None] * change)[:, None]

            def refine(carry: Any) -> Any:
                new = moved - without_row((extra * (carry[0] @ to_theta.T)) @ to_theta)
                gap = jnp.abs(new - carry[0]).max((1, 2)) > 30 * eps * jnp.abs(new).max((1, 2))
                return new, gap, carry[2] + 1

            unsettled = lambda carry: (carry[1] & done).any() & (carry[2] < _MAX_STEPS)  # noqa: E731
            shifted, gap, _ = jax.lax.while_loop(unsettled, refine, (moved, done, 0))
            done &= ~gap
        theta = (shifted @ to_theta.T).at[:, :, 0].add(level[None])
        params = jax.vmap(lambda theta: in_user_units(scaling, theta, first.family.shape))(theta)
        ones = jnp.ones(len(share), jnp.int32)
        status = ones * int(Status.RANK_DEFICIENT) * (basis.deficiency > 0)
        rank = ones * (first.intercept + scaling.varies.sum() - basis.deficiency).astype(jnp.int32)
        done &= jnp.isfinite(theta).all((1, 2))
        by_row = Solution(params, status, ones, None, rank=rank), done
        return jax.tree.map(lambda leaf: leaf[blocks.rows[:, 0]], by_row)

    return jax.lax.map(of_model, jnp.arange(work.models.size))
