"""Newton's method for one fit with a ridge or no penalty, in whitened coordinates."""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxml._core.status import Status
from jaxml._math import linalg
from jaxml._math.arrays import Array, Flag, cond, namespace, while_loop
from jaxml._math.row_passes import row_map, row_sum
from jaxml._objective.hessians import Curvature, Hessians
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml.families._family import Family
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.solvers._glm import conjugate_gradients, newton, separation
from jaxml.solvers._glm.hessians import LARGEST_COUPLED, anchored, jittered_step
from jaxml.solvers._glm.newton import Move, Proposal, State
from jaxml.solvers._glm.optimality import is_stationary
from jaxml.solvers._glm.whiten import Basis

_MAX_STEPS = 100
# Up to this many coefficients, one Hessian and its eigenvectors are worth a sure verdict.
_LARGEST_SEARCH = 2048
# The share of a typical row's move that rounding may be, in a well-conditioned basis. By bytes.
_TIE = {4: 4e-6, 8: 1e-12}
# Newton's steps alone come no nearer than this to a separating direction.
_TIE_WITHOUT_SEARCH = 1e-8
_MOST_RESTARTS = 2


class _Run(NamedTuple):
    """Newton's method so far, in coordinates that `axes`, shape `(r, r)`, takes to the basis's."""

    axes: Array
    last: State
    restarts: Array
    again: Array


def minimize(family: Family, rows: Rows, basis: Basis, unpenalised: Flag) -> State:
    """Newton's method in a basis in which the first Hessian is about the identity.

    The last Hessian may be far from that, as when an outlier has stopped mattering. If rounding
    then hides some direction's curvature, the method goes on in coordinates that show it.

    The rows' offsets hold the first intercepts, which are `-inf` for an absent class. Only a fit
    that is `unpenalised`, with no ridge at all, is searched for separated classes.
    """
    xp, dtype = namespace(basis), rows.weight.dtype
    outputs, r, eps = family.outputs, len(basis.live), float(np.finfo(dtype).eps)
    searched = outputs * r <= _LARGEST_SEARCH
    tie = _TIE[dtype.itemsize] * xp.maximum(1, xp.abs(basis.to_theta).max() / 30)
    tie = tie if searched else xp.maximum(tie, _TIE_WITHOUT_SEARCH)

    def objective_in(rows: Rows, ridge: Array) -> LinearObjective:
        present, column = _extents(rows, family.least_squares)
        free = xp.broadcast_to((basis.live[None] & present)[None], (1, outputs, r))
        penalty = ScaledPenalty.quadratic(QuadraticBlocks.whole(ridge), dtype)
        return LinearObjective(family, rows, penalty, free, column)

    rows = rows._replace(design=basis.design)
    if family.least_squares:
        return _newton(objective_in(rows, basis.ridge), basis.least_squares[None], None)

    def along(axes: Array) -> tuple[Rows, Array]:
        return rows.transformed(axes), axes.T @ basis.ridge @ axes

    def run(state: _Run) -> _Run:
        axes, first = state.axes, state.restarts == 0
        turned_rows, ridge = cond(first, lambda: (rows, basis.ridge), lambda: along(axes))
        objective = objective_in(turned_rows, ridge)
        proving = None if unpenalised is False else xp.where(unpenalised & first, tie, np.nan)
        last = _newton(objective, state.last.theta, proving)
        curvature = Curvature.at(family, objective.rows, last.z)
        ended = last.status == int(Status.NO_OPTIMUM)

        def is_separated() -> Array:
            hessian = _hessian(objective, curvature)
            return separation.is_separated(objective, last.theta, hessian, tie)

        if searched and unpenalised is not False:
            ended = cond(unpenalised & first & ~ended, is_separated, lambda: ended)
        status = xp.where(ended, np.int32(Status.NO_OPTIMUM), last.status)
        last = last._replace(status=status, steps=last.steps + state.last.steps)
        curved = _curved(turned_rows, curvature.diagonal)
        gram = curved.gram() + ridge + xp.diag(~basis.live)
        hidden = ~linalg.is_positive_definite(gram - 100 * eps * xp.eye(r, dtype=dtype))
        again = hidden & (status <= int(Status.STALLED)) & (state.restarts < _MOST_RESTARTS)

        def turned() -> _Run:
            # Coordinates that are not live must stay apart from the others.
            apart = xp.diag(xp.where(basis.live, 0, 10 * gram.trace()))
            order = xp.argsort(xp.argsort(~basis.live, stable=True))
            vectors = linalg.eigh(gram + apart)[1][:, order]
            sizes = curved.transformed(vectors).gram().diagonal() + xp.vecdot(
                vectors.T, vectors.T @ ridge
            )
            scale = xp.where(basis.live, xp.maximum(sizes, 100 * eps) ** -0.5, 1)[None]
            theta = last.theta @ vectors / scale[None]
            moved = last._replace(theta=theta)
            return _Run(axes @ vectors * scale, moved, state.restarts + 1, again)

        return cond(again, turned, lambda: _Run(axes, last, state.restarts + 1, again))

    zeros, count = xp.zeros((1, outputs, r), dtype), xp.int32(0)
    z = xp.zeros((1, outputs, len(rows.weight)), dtype)
    start = State(zeros, z, count, count, xp.zeros((), dtype))
    first = _Run(xp.eye(r, dtype=dtype), start, count, xp.asarray(True))
    axes, last, _, _ = while_loop(lambda state: state.again, run, first)
    return last._replace(theta=last.theta @ axes.T)


@row_sum
def _extents(rows: Rows, least_squares: bool) -> tuple[Array, Array]:
    """Which outputs are present, and the columns' root mean squares, or 1 if that is more."""
    xp = namespace(rows)
    present = xp.isfinite(rows.offset).all(axis=1, keepdims=True)
    if least_squares:
        return present, xp.ones((1, 1, rows.design.shape[1]), rows.weight.dtype)
    squares = rows.design.squares(rows.weight[:, None] / rows.weight.sum())
    return present, xp.sqrt(xp.maximum(squares.T[None], 1))


@row_map
def _curved(rows: Rows, curvature: Array) -> Rows:
    return rows._replace(weight=rows.weight * curvature.mean(axis=0))


def _hessian(objective: LinearObjective, curvature: Curvature) -> Hessians:
    family, rows = objective.family, objective.rows
    if family.least_squares:
        return Hessians(rows.gram()[None]).plus(objective.penalty.matrix())
    return anchored(objective.hessian(curvature), objective)


def _newton(objective: LinearObjective, start: Array, tie: Array | None) -> State:
    """Newton's method, ending at a step that proves separation unless `tie` is None or NaN."""
    xp, family, (_, outputs, r) = namespace(start), objective.family, start.shape
    eps = float(np.finfo(start.dtype).eps)

    def iterative(point: Evaluation) -> Array:
        """Newton's step for many outputs, preconditioned by the Hessian's diagonal."""
        product, ridge = objective.hessian_product(point.curvature), objective.penalty.blocks
        diagonal = point.curvature.squares(objective.rows) + ridge.diagonal()[None, None] + eps
        return conjugate_gradients.newton_step(
            objective, point.gradient, lambda v: product(v) + eps * v, lambda v: v / diagonal, 1e-3
        ).step

    def direction(point: Evaluation) -> Array:
        if outputs > 1 and outputs * r > LARGEST_COUPLED and not family.least_squares:
            return iterative(point)
        return jittered_step(_hessian(objective, point.curvature), point.gradient, objective.free)

    def propose(point: Evaluation, last_reach: Array) -> Proposal:
        optimal = is_stationary(objective, point)
        # The factors gave least squares more digits than a step with its gradient could.
        exact = optimal & family.least_squares
        step = cond(exact, lambda: xp.zeros_like(point.theta), lambda: direction(point))
        move = Move.of(objective, step, point.z)
        outcomes = [(optimal & newton.is_last(move.reach, last_reach), Status.CONVERGED)]
        if tie is not None:
            flat = (-(point.gradient * step).sum() < eps**0.5 * (step**2).sum()) & (tie > 0)
            proof = partial(separation.falls_for_ever, objective, move.z, tie)
            outcomes.insert(0, (cond(flat, proof, lambda: flat), Status.NO_OPTIMUM))
        return Proposal(point.theta + step, move, newton.status_of(*outcomes), move.reach)

    return newton.minimize(objective, propose, start, xp.full((), np.inf, start.dtype), _MAX_STEPS)
