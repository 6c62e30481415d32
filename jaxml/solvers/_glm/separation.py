"""Finds a direction in which an unpenalised loss falls for ever.

Such a direction is its own proof: far along it, no row's loss rises. It can only lie where the
Hessian at the end of Newton's method is flat. There rounding hides the loss's slope, so the search
starts afresh from the first linear predictors, on which the answer does not depend.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxml._math import linalg
from jaxml._math.arrays import Array, Flag, fori_loop, namespace, scan, while_loop
from jaxml._math.row_passes import row_map, row_sum
from jaxml._objective.hessians import Curvature, Hessians
from jaxml._objective.linear import LinearObjective
from jaxml._objective.model import PenalizedLoss
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.solvers._glm.hessians import anchored, without_shift
from jaxml.solvers._glm.newton import Move

_MAX_STEPS = 16
_LONGEST_STEP = 4
# This far along a guess, the rows that it separates have no curvature, and the others keep some.
_FAR = 100
# Curvatures that count as flat, as powers of the rounding. A narrow search is the least distracted.
_FLAT = (1.1, 0.95, 0.8, 0.65, 0.5)


def open_columns(model: PenalizedLoss, held: Array, dtype: np.dtype) -> Array:
    """The columns that may separate the classes, given those with a coefficient on a kink.

    A bound that holds a column back rules it out. A softmax is the exception: it can shift all its
    classes away from a bound at no cost, unless a quadratic form charges for that shift.
    """
    xp, penalty, unconfined = namespace(model, held), model.penalty, model.unconfined(len(held))
    held = held & penalty.restricts
    if not model.family.shift_invariant:
        return unconfined & ~held
    if not (blocks := QuadraticBlocks(len(held), penalty.blocks())):
        return unconfined
    ends = xp.broadcast_to(np.array([-np.inf, np.inf], dtype), (len(held), 1, 2))
    for part in penalty.parts:
        ends = part.prox(ends, 0) if part.restricts else ends
    away = unconfined * (xp.sign(ends) * xp.isinf(ends)).sum(axis=(1, 2))
    rounding = 16 * np.finfo(dtype).eps * jax.tree.map(abs, blocks).times(abs(away))
    free = (abs(blocks.times(away)) <= rounding).all()
    return unconfined & ~(held & model.tied(len(held)) & ~free)


@row_sum
def falls_for_ever(objective: LinearObjective, move: Array, tie: Array) -> Array:
    """Whether the loss falls without end as `z` goes along `move`.

    `tie` is the share of a typical row's move that counts as none.
    """
    family, rows = objective.family, objective.rows
    xp, y, move = namespace(move), rows.y[None], _normalised(objective, move)
    z = xp.broadcast_to(rows.offset[None], move.shape)
    tie = tie * xp.sqrt((move[0] ** 2 @ rows.weight).sum() / rows.weight.sum())

    def slope(distance: Array | int) -> Array:
        return (family.slope(z + distance * move, y) * move).sum(axis=1)

    rounding = tie * rows.design.row_norms(z.dtype)[None]
    if (verdict := family.separates(move[0, 0], rows.y, 2 * rounding.max())) is not None:
        return verdict
    size = (xp.abs(family.slope(z, y)) + family.curvature(z, y)).sum(axis=1)
    # A loss that reaches its least value, as a squared hinge does, has an optimum.
    still_falling = (slope(8) < 0) & (xp.abs(move).max(axis=1) > 0.5)
    return (slope(10 / tie) <= rounding * size).all() & still_falling.any()


def _normalised(objective: LinearObjective, move: Array) -> Array:
    move = without_shift(move, objective.family, objective.live)
    return move / namespace(move).abs(move).max()


@row_map
def _far_along(objective: LinearObjective, move: Array) -> Curvature:
    z = objective.rows.offset[None] + _FAR * _normalised(objective, move)
    return Curvature.at(objective.family, objective.rows, z)


def _jitter(hessian: Hessians) -> Array:
    return 30 * float(np.finfo(hessian.matrices.dtype).eps) * hessian.matrices.max(keepdims=True)


def _leads_to_proof(objective: LinearObjective, guess: Array, tie: Array) -> Array:
    """Tries a direction, and then its part that leaves alone the rows that it barely moves."""
    rows = objective.rows
    move = rows.times(guess)
    curvature = _far_along(objective, move)
    hessian = anchored(curvature.hessian(rows), objective)
    product = curvature.product(rows)

    def project(_: Array, guess: Array) -> Array:
        return guess - hessian.solve(_jitter(hessian), product(guess), objective.free)

    projected = rows.times(fori_loop(0, 3, project, guess))
    return falls_for_ever(objective, move, tie) | falls_for_ever(objective, projected, tie)


class _Search(NamedTuple):
    """`guess` is the direction to try next, and `theta` is where the search has got to."""

    theta: Array
    guess: Array
    steps: Array
    proved: Array
    moving: Flag


def is_separated(objective: LinearObjective, theta: Array, hessian: Hessians, tie: Array) -> Array:
    """Whether the loss has no minimum, given where Newton's method ended in a `Basis`."""
    xp, free = namespace(theta), objective.free.ravel()
    values, axes = linalg.eigh(hessian.matrices[0] * xp.outer(free, free) + xp.diag(~free))

    def advance(flat: Array, state: _Search) -> _Search:
        point = objective.at(state.theta, objective.predictor(state.theta))
        gradient = point.gradient - objective.penalty.gradient(state.theta)
        whole = anchored(point.curvature.hessian(objective.rows), objective)
        along = Hessians(axes.T[None] @ whole.matrices @ axes[None])
        step = along.solve(_jitter(along), (gradient.ravel() @ axes)[None, None], flat[None, None])
        step = -(axes @ step.ravel()).reshape(theta.shape)
        size = Move.of(objective, step, point.z).size
        ahead = state.theta + step * xp.minimum(1, _LONGEST_STEP / size)
        proved = _leads_to_proof(objective, state.guess, tie)
        return _Search(ahead, step, state.steps + 1, proved, size > 0.01)

    def search(proved: Array, limit: Array) -> tuple[Array, None]:
        flat = values < limit
        reached = (axes @ ((theta.ravel() @ axes) * flat)).reshape(theta.shape)
        first = _Search(xp.zeros_like(theta), reached, xp.int32(0), proved, flat.any())
        last = while_loop(
            lambda state: state.moving & ~state.proved & (state.steps < _MAX_STEPS),
            functools.partial(advance, flat),
            first,
        )
        return last.proved, None

    limits = np.finfo(theta.dtype).eps ** np.array(_FLAT, theta.dtype)
    return scan(search, xp.asarray(False), limits)[0]
