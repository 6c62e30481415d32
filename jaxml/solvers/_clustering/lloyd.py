"""Lloyd's algorithm for k-means, on a batch of restarts."""

from typing import Any

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, if_any, loop_map, namespace, put, while_loop
from jaxml._runtime.trees import select, take
from jaxml.solvers._clustering.restarts import Run, race
from jaxml.solvers._clustering.row_blocks import mapped, summed
from jaxml.solvers._clustering.seeding import Points, distances


def _memberships(squares: Array, least: Array) -> Array:
    """Marks the first of the nearest centres, given distances of shape `(restarts, k, rows)`."""
    nearest = squares == least[:, None]
    if not is_traced(nearest) and np.count_nonzero(nearest) == least.size:
        return nearest
    index = np.arange(squares.shape[1], dtype=squares.dtype)[None, :, None]
    first = namespace(nearest).where(nearest, index, np.inf).min(axis=1, keepdims=True)
    return index == first


def _refilled(points: Points, centres: Array, empty: Array) -> tuple[Array, Array]:
    """Moves one empty cluster to the row farthest from any other, unless all rows are on one."""
    xp = namespace(points, centres)

    def gaps(block: tuple[Array, ...]) -> Array:
        x, share = block
        squares = xp.where(empty[:, None], np.inf, distances(x, centres, True))
        return xp.where(share > 0, squares.min(axis=0), 0)

    gap = mapped(gaps, (points.x, points.share))
    block, row = xp.unravel_index(xp.argmax(gap), gap.shape)
    rounding = (16 * np.finfo(gap.dtype).eps) ** 2 * points.x[block, -1, row]
    moves = empty.any() & (gap[block, row] > rounding)
    return select(moves, put(centres, xp.argmax(empty), points.x[block, :-2, row]), centres), moves


def _step(points: Points, runs: Run) -> Run:
    """Assigns the rows and moves the centres, with one pass over the data for all restarts."""
    xp = namespace(points, runs)
    centres, exact = runs.state[0], points.need_differences(runs.cost)

    def totals(block: tuple[Array, ...]) -> tuple[Array, ...]:
        x, share = block
        least = (squares := distances(x, centres, exact)).min(axis=1)
        held = _memberships(squares, least).reshape(-1, len(share)) * share[None]
        return (held @ x[:-1].T).reshape(*centres.shape[:2], -1), xp.maximum(least, 0) @ share

    sums, before = summed(totals, (points.x, points.share))
    mass = sums[..., -1:]
    moved = xp.where(mass > 0, sums[..., :-1] / mass, centres)
    saving, empty = xp.sum(mass * (moved - centres) ** 2, axis=(1, 2)), mass[..., 0] == 0
    moved, refilled = if_any(
        empty.any(),
        lambda: loop_map(lambda each: _refilled(points, *each), (moved, empty)),
        lambda: (moved, xp.zeros(len(moved), bool)),
    )
    gain = xp.where(refilled, np.inf, xp.where(before > 0, saving / before, 0))
    history = put(runs.history, (np.arange(len(moved)), runs.steps), before)
    return Run((moved, mass[..., 0]), before - saving, gain, runs.steps + 1, history)


def lloyd(
    points: Points, centres: Array, costs: Array, screen: float, tol: Any, max_steps: int
) -> tuple[Run, Array]:
    """Runs from centres of shape `(restarts, k, d)`, as `race` does.

    A run's state is its centres and their shares of the weight. Its gain is the relative fall in
    the cost from moving the centres.
    """
    xp = namespace(points, centres)
    runs = Run.start((centres, centres[..., 0] * 0), costs, max_steps)
    limit = xp.maximum(screen, tol)

    def going(runs: Run) -> Array:
        return runs.promising(limit, runs.cost.min(), relative=True)

    def together(runs: Run) -> Run:
        def chosen(new: Array, old: Array) -> Array:
            return xp.where(flags.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        flags = going(runs)
        return jax.tree.map(chosen, _step(points, runs), runs)

    def alone(run: Run) -> Run:
        return take(_step(points, take(run, None)), 0)

    # Sharing a pass pays only while most restarts still need it.
    if len(centres) > 2:
        most = 0.6 * len(centres)
        runs = while_loop(lambda runs: going(runs).sum() > most, together, runs)
    return race(alone, runs, screen, tol, relative=True)
