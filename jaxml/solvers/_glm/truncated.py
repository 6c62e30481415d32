"""Truncated Newton's method, for one fit with a ridge whose Hessian is too large to form.

Conjugate gradients need only products with the design, and the Hessian's diagonal.
"""

from collections.abc import Callable

from jaxml._core.status import Status
from jaxml._math.arrays import Array, cond, namespace
from jaxml.solvers._glm import conjugate_gradients, newton
from jaxml.solvers._glm.hessians import without_shift
from jaxml.solvers._glm.newton import Objective, Point, State, Step
from jaxml.solvers._glm.optimality import check_optimality
from jaxml.solvers._glm.shrinkage import Shrinkage

_MAX_STEPS = 100
# A step aims to leave this share of the violation that is allowed.
_AIM = 0.5
# Unless the loss is quadratic, it is not worth cutting the gradient to less than this share.
_FORCING = 0.03


def minimize(
    objective: Objective,
    shrinkage: Shrinkage,
    start: Array,
    gram: Callable[[Array], Array] | None,
) -> State:
    """Minimises over the coefficients of standardised columns.

    For least squares, `gram` multiplies by the design's Gram matrix.
    """
    family, rows, _, free, column = objective
    xp, live = namespace(start), objective.live

    def hessian_at(point: Point) -> Callable[[Array], Array]:
        return point.curvature.product(rows) if gram is None else lambda v: gram(v[0].T).T[None]

    def diagonal_at(point: Point) -> Array:
        return rows.design.squares((point.curvature.diagonal * rows.weight[None]).T).T[None]

    def propose(point: Point, diagonal: Array) -> Step:
        allowance = point.scales(objective).allowance(point.theta, point.squares)
        optimal = check_optimality(abs(point.gradient), allowance, free)[0]
        if gram is None:
            diagonal = cond(diagonal.any(), lambda: diagonal, lambda: diagonal_at(point))

        def solved() -> tuple[Array, Array]:
            scale, times = free / (diagonal + shrinkage.ridge + ~free), hessian_at(point)
            excess = xp.where(free, abs(point.gradient) / allowance, 0).max()
            step = conjugate_gradients.solve(
                lambda vectors: times(vectors) + shrinkage.gradient(vectors),
                lambda residual: without_shift(residual * scale, family, live),
                -without_shift(point.gradient, family, live),
                xp.maximum(_AIM / excess, _FORCING * (gram is None)),
            ).step
            return step, rows.times(step)

        step, move = cond(optimal, lambda: (xp.zeros_like(start), xp.zeros_like(point.z)), solved)
        status = newton.status_of((optimal, Status.CONVERGED))
        return Step(point.theta + step, move, status, diagonal)

    diagonal = xp.zeros_like(start) if gram is None else xp.broadcast_to(column, start.shape)
    return newton.minimize(objective, propose, start, diagonal, _MAX_STEPS)
