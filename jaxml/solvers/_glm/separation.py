"""Finds a direction in which an unpenalised loss falls for ever.

Such a direction is its own proof: far along it, no row's loss rises. It can only lie where the
Hessian at the end of Newton's method is flat. There rounding hides the loss's slope, so the search
starts afresh from the first linear predictors, on which the answer does not depend.
"""

from typing import NamedTuple

import numpy as np

from jaxml._math import linalg
from jaxml._math.arrays import Array, cond, namespace, while_loop
from jaxml.solvers._glm.hessians import Curvature, Hessians, anchored, without_shift
from jaxml.solvers._glm.newton import Objective

_MAX_STEPS = 30
_LONGEST_STEP = 4


def flatness(dtype: np.dtype) -> float:
    """The curvature, and the share of a move, that count as none. The start's curvature is 1."""
    return float(np.finfo(dtype).eps) ** 0.5


def falls_for_ever(objective: Objective, move: Array) -> Array:
    """Whether the loss falls without end as `z` goes along `move`."""
    family, rows = objective.family, objective.rows
    xp, tie, y = namespace(move), flatness(move.dtype), rows.y[None]
    move = without_shift(move, family, objective.live)
    move, z = move / abs(move).max(), xp.broadcast_to(rows.offset[None], move.shape)

    def slope(distance: float) -> Array:
        return (family.slope(z + distance * move, y) * move).sum(axis=1)

    size = (abs(family.slope(z, y)) + family.curvature(z, y)).sum(axis=1)
    # A loss that reaches its least value, as a squared hinge does, has an optimum.
    still_falling = (slope(8) < 0) & (abs(move).max(axis=1) > 0.5)
    return (slope(30 / tie) <= tie * size).all() & still_falling.any()


class _Search(NamedTuple):
    z: Array
    steps: Array
    found: Array
    moving: Array


def is_separated(objective: Objective, theta: Array, hessian: Hessians) -> Array:
    """Whether the loss has no minimum, given where Newton's method ended in a `Basis`."""
    family, rows, xp = objective.family, objective.rows, namespace(theta)
    free = objective.free.ravel()
    values, axes = linalg.eigh(hessian.matrices[0] * xp.outer(free, free) + xp.diag(~free))
    flat = values < flatness(theta.dtype)
    start = xp.broadcast_to(rows.offset[None], (*theta.shape[:2], len(rows.weight)))

    def move_of(coordinates: Array) -> Array:
        return rows.times((axes @ (coordinates * flat)).reshape(theta.shape))

    def advance(state: _Search) -> _Search:
        z = start + state.z
        gradient = rows.transpose_times(rows.weight[None, None] * family.slope(z, rows.y[None]))
        whole = anchored(Curvature.at(family, rows, z).hessian(rows), family, objective.live)
        matrix = Hessians(axes.T[None] @ whole.matrices @ axes[None])
        jitter = 100 * float(np.finfo(z.dtype).eps) * matrix.matrices.max()
        step = matrix.solve(
            jitter[None, None, None], (gradient.ravel() @ axes)[None, None], flat[None, None]
        )
        move = move_of(-step.ravel())
        size = abs(move).max()
        total = state.z + move * xp.minimum(1, _LONGEST_STEP / size)
        found = falls_for_ever(objective, move) | falls_for_ever(objective, total)
        return _Search(total, state.steps + 1, found, size > 0.01)

    def search() -> Array:
        found = falls_for_ever(objective, move_of(theta.ravel() @ axes))
        first = _Search(xp.zeros_like(start), xp.int32(0), found, xp.asarray(True))
        return while_loop(
            lambda s: s.moving & ~s.found & (s.steps < _MAX_STEPS), advance, first
        ).found

    return cond(flat.any(), search, lambda: xp.asarray(False))
