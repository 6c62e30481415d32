"""Truncated Newton's method, for one fit with a ridge whose Hessian is too large to form.

Conjugate gradients need only products with the design, and the Hessian's diagonal.
"""

from collections.abc import Callable

import numpy as np

from jaxml._core.status import Status
from jaxml._data.designs import prepend_intercept
from jaxml._math.arrays import Array, added, cond, namespace, on_largest
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml.solvers._glm import newton
from jaxml.solvers._glm.conjugate_gradients import newton_step
from jaxml.solvers._glm.newton import Move, Proposal, State
from jaxml.solvers._glm.optimality import Scales, check_optimality, last_step
from jaxml.solvers._glm.problem import FEW_TERMS

_MAX_STEPS = 100
# A step aims to leave this share of the violation that is allowed.
_AIM = 0.5
# Unless the loss is quadratic, it is not worth cutting the gradient to less than this share.
_FORCING = 0.03


def minimize(
    objective: LinearObjective, start: Array, gram: Callable[[Array], Array] | None
) -> State:
    """Truncated Newton's method, over the coefficients of standardised columns.

    For least squares, `gram` multiplies by the design's Gram matrix.
    """
    xp, rows, penalty, free = namespace(start), objective.rows, objective.penalty, objective.free

    def by_gram(vectors: Array) -> Array:
        assert gram is not None
        return gram(vectors[0].T).T[None] + penalty.gradient(vectors)

    def propose(point: Evaluation, diagonal: Array) -> Proposal:
        tolerance = Scales.at(objective, point).kkt_tolerance(point.theta, point.squares)
        optimal = check_optimality(xp.abs(point.gradient), tolerance, free)[0]
        if gram is None:
            diagonal = cond(diagonal.any(), lambda: diagonal, lambda: point.curvature.squares(rows))

        def solved() -> tuple[Array, Move]:
            scale = 1 / (diagonal + penalty.ridge + penalty.blocks.diagonal()[None, None] + ~free)
            excess = xp.where(free, xp.abs(point.gradient) / tolerance, 0).max()
            share = xp.maximum(_AIM / excess, _FORCING * (gram is None))
            product = objective.hessian_product(point.curvature) if gram is None else by_gram
            step = newton_step(objective, point.gradient, product, lambda v: v * scale, share).step
            return step, Move.of(objective, step, point.z)

        step, move = cond(optimal, lambda: (xp.zeros_like(start), Move.none(point.z)), solved)
        status = newton.status_of((optimal, Status.CONVERGED))
        return Proposal(point.theta + step, move, status, diagonal)

    diagonal = xp.zeros_like(start) if gram is None else xp.ones_like(start)
    return newton.minimize(objective, propose, start, diagonal, _MAX_STEPS)


def confirmed(objective: LinearObjective, last: State, weak: Array) -> State:
    """Stalls unless the Hessian of the few `weak` columns shows one finite optimum in them."""
    xp, point = namespace(last.theta), objective.at(last.theta, last.z)
    chosen = prepend_intercept(True, weak)

    def on_columns(index: Array) -> State:
        some = objective.columns(index)
        some = some._replace(free=some.free & chosen[index][None, None])
        step, finite = last_step(some, point.gradient[..., index], point.curvature)
        status = xp.where(finite, last.status, np.int32(Status.STALLED))
        return last._replace(theta=added(last.theta, np.s_[..., index], step), status=status)

    keys = prepend_intercept(2, weak.astype(last.theta.dtype))
    return on_largest(on_columns, keys, chosen.sum(), min(len(keys), 1 + FEW_TERMS))
