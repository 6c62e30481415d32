"""Proximal Newton's method for one fit whose penalty has kinks.

Only the columns that are in the model, or nearest to entering it, get a Hessian. So wide data need
no matrix with a row and a column for every feature.
"""

import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array, cond, namespace, on_largest, put
from jaxml._objective.hessians import Hessians
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml.solvers._glm import newton, quadratic
from jaxml.solvers._glm.hessians import resolves_blocks
from jaxml.solvers._glm.newton import Move, Proposal, State
from jaxml.solvers._glm.optimality import STRICTNESS, Scales, check_optimality
from jaxml.solvers._glm.quadratic import Quadratic

LARGEST_HESSIAN = 2048
_MAX_STEPS = 100
_LEAST_ENTERING = 32


def minimize(objective: LinearObjective, start: Array) -> State:
    """Proximal Newton's method on working sets, over the coefficients of standardised columns."""
    family, rows, penalty, free = objective[:4]
    xp, (n, p), outputs = namespace(start), rows.design.shape, family.outputs
    strictness = STRICTNESS[start.dtype.itemsize]
    stiff = ~resolves_blocks(objective)
    most = LARGEST_HESSIAN // (1 if family.least_squares else outputs)
    most = min(p, most, max(128, n + 2 * _LEAST_ENTERING) if penalty.unscaled.separable else p)

    def on_columns(index: Array, point: Evaluation, tolerance: Array) -> tuple[Array, Move]:
        some = rows.columns(index)
        if family.least_squares:
            hessian = Hessians(some.gram()[None])
        else:
            hessian = point.curvature.hessian(some)
        arrays = (a[..., index] for a in (point.theta, point.gradient, free))
        problem = Quadratic.of(hessian, *arrays)
        restricted = penalty.columns(index) if penalty.unscaled.separable else penalty
        theta = quadratic.minimize(problem, restricted, tolerance[..., index])
        move = Move.of(objective._replace(rows=some), theta - problem.origin, point.z)
        return put(point.theta, np.s_[..., index], theta), move

    def on_all(point: Evaluation, tolerance: Array, diagonal: Array) -> tuple[Array, Move]:
        product = point.curvature.product(rows)
        problem = Quadratic(product, diagonal, None, point.theta, point.gradient, free)
        theta = quadratic.minimize(problem, penalty, tolerance)
        return theta, Move.of(objective, theta - point.theta, point.z)

    def propose(point: Evaluation, last_error: Array) -> Proposal:
        scales = Scales.at(objective, point)
        diagonal = scales.total * scales.curvature * scales.column**2
        violation = penalty.violation(point.theta, point.gradient, penalty.rates(diagonal))
        strict = scales.kkt_tolerance(point.theta, point.squares, strictness)
        excess = xp.where(free & (violation != 0), violation / strict, 0)
        error, broken = excess.max(), xp.isnan(excess).any()
        allowed = scales.kkt_tolerance(point.theta, point.squares)
        optimal = check_optimality(violation, allowed, free)[0]
        done = optimal & ((error <= 1) | (error > last_error / 2))

        def solved() -> tuple[Array, Move]:
            # Far from the optimum, a quadratic model is not worth solving to the last digit.
            tolerance = strict * xp.maximum(0.5, error / (1e6 if family.least_squares else 1e3))
            if not penalty.unscaled.separable:
                if most < p:
                    return on_all(point, tolerance, diagonal)
                return on_columns(xp.arange(p), point, tolerance)
            used = put((point.theta[0] != 0).any(axis=0), 0, True)
            urgency = xp.where(used, np.inf, excess[0].max(axis=0))
            entering = ((urgency > 1) & ~used).sum()
            count = used.sum() + xp.minimum(entering, xp.maximum(_LEAST_ENTERING, used.sum() // 2))
            # Of the columns that do not violate, those with the most slope are likeliest to.
            steepness = abs(point.gradient[0]).max(axis=0) / penalised_unit
            # The largest coefficients are least likely to leave, so their factor comes first.
            size = abs(point.theta[0]).max(axis=0)
            steepness = steepness / xp.maximum(steepness.max(), 1e-30)
            keys = xp.where(urgency > 1, 2 - 1 / urgency, steepness)
            keys = put(xp.where(used, 3 + size / xp.maximum(size.max(), 1e-30), keys), 0, 5)

            def on_some() -> tuple[Array, Move]:
                size = xp.minimum(count + _LEAST_ENTERING // 2, most)
                return on_largest(lambda i: on_columns(i, point, tolerance), keys, size, most)

            if most == p:
                return on_some()
            return cond(used.sum() + 8 <= most, on_some, lambda: on_all(point, tolerance, diagonal))

        stopped = stiff | done | broken
        theta, move = cond(stopped, lambda: (point.theta, Move.none(point.z)), solved)
        status = newton.status_of(
            (stiff, Status.STALLED), (done, Status.CONVERGED), (broken, Status.DIVERGED)
        )
        return Proposal(theta, move, status, error)

    penalised_unit = xp.concatenate([xp.ones(1, start.dtype), penalty.unit[0, 0]])
    return newton.minimize(objective, propose, start, xp.full((), np.inf, start.dtype), _MAX_STEPS)
