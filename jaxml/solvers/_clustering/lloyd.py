"""Lloyd's algorithm for k-means, on a batch of restarts."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxml._programs import lanes
from jaxml._runtime.trees import select, take
from jaxml.solvers._clustering.restarts import Run, race
from jaxml.solvers._clustering.row_blocks import summed
from jaxml.solvers._clustering.seeding import Points, distances


def _memberships(squares: jax.Array) -> jax.Array:
    """Marks the first of the nearest centres, given distances of shape `(..., k, rows)`."""
    index = jax.lax.broadcasted_iota(squares.dtype, squares.shape, squares.ndim - 2)
    nearest = squares == squares.min(axis=-2, keepdims=True)
    return index == jnp.where(nearest, index, jnp.inf).min(axis=-2, keepdims=True)


def _refilled(points: Points, centres: jax.Array, empty: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Moves one empty cluster to the row farthest from any other, unless all rows are on one."""

    def gaps(block: tuple[jax.Array, ...]) -> jax.Array:
        x, norms, share = block
        squares = jnp.where(empty[:, None], jnp.inf, distances(x, norms, centres, jnp.bool_(True)))
        return jnp.where(share > 0, squares.min(axis=0), 0)

    gap = jax.lax.map(gaps, points.blocks)
    block, row = jnp.unravel_index(jnp.argmax(gap), gap.shape)
    rounding = (16 * jnp.finfo(gap.dtype).eps) ** 2 * points.norms[block, row]
    moves = empty.any() & (gap[block, row] > rounding)
    return select(moves, centres.at[jnp.argmax(empty)].set(points.x[block, :, row]), centres), moves


def _step(points: Points, runs: Run) -> Run:
    """Assigns the rows and moves the centres, with one pass over the data for all restarts."""
    centres, exact = runs.state[0], points.need_differences(runs.cost)

    def totals(block: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x, norms, share = block
        squares = distances(x, norms, centres, exact)
        held = jnp.where(_memberships(squares), share[None, None], 0)
        with_ones = jnp.concatenate([x, jnp.ones_like(x[:1])])
        return jnp.einsum("rkb,db->rkd", held, with_ones), squares.min(axis=1) @ share

    sums, before = summed(totals, points.blocks)
    mass = sums[..., -1:]
    moved = jnp.where(mass > 0, sums[..., :-1] / mass, centres)
    saving, empty = jnp.sum(mass * (moved - centres) ** 2, axis=(1, 2)), mass[..., 0] == 0
    moved, refilled = lanes.if_any(
        empty.any(),
        lambda: jax.lax.map(lambda each: _refilled(points, *each), (moved, empty)),
        lambda: (moved, jnp.zeros(len(moved), bool)),
    )
    gain = jnp.where(refilled, jnp.inf, jnp.where(before > 0, saving / before, 0))
    history = runs.history.at[jnp.arange(len(moved)), runs.steps].set(before)
    return Run((moved, mass[..., 0]), before - saving, gain, runs.steps + 1, history)


def lloyd(
    points: Points, centres: jax.Array, costs: jax.Array, screen: float, tol: Any, max_steps: int
) -> tuple[Run, jax.Array]:
    """Runs from centres of shape `(restarts, k, d)`, as `race` does.

    A run's state is its centres and their shares of the weight. Its gain is the relative fall in
    the cost from moving the centres.
    """
    runs = jax.vmap(lambda c, cost: Run.start((c, c[:, 0] * 0), cost, max_steps))(centres, costs)
    limit = jnp.maximum(screen, tol)

    def going(runs: Run) -> jax.Array:
        return runs.promising(limit, runs.cost.min(), relative=True)

    def together(runs: Run) -> Run:
        return jax.vmap(select)(going(runs), _step(points, runs), runs)

    def alone(run: Run) -> Run:
        return take(_step(points, take(run, None)), 0)

    # Sharing a pass pays only while most restarts still need it.
    if len(centres) > 2:
        most = 0.6 * len(centres)
        runs = jax.lax.while_loop(lambda runs: going(runs).sum() > most, together, runs)
    return race(alone, runs, screen, tol, relative=True)
