"""Each model's rough solution on all the rows, with its Hessian: where the folds set out from."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.status import Status
from jaxml._data.designs import prepend_intercept
from jaxml._math.arrays import Array, cond, namespace
from jaxml._objective.hessians import Curvature, Hessians
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml.solvers._glm import newton, quadratic
from jaxml.solvers._glm.hessians import LARGEST_WHOLE, anchored, without_shift
from jaxml.solvers._glm.newton import Proposal
from jaxml.solvers._glm.optimality import Scales
from jaxml.solvers._glm.path import along_path
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.shared_design import FoldStatistics, SharedDesign

_MAX_STEPS = 20
# Steps that ignore the outputs' coupling converge slowly, so the quasi-Newton ones take over soon.
_MAX_STEPS_BY_OUTPUT = 2
# How far the last step may move a typical row's `z`. The folds' optima are about as far away.
_NEAR = 0.1
# The most `reach` of that step. A rare level's rows may still be far off when the others are near.
_NEAREST = 0.3
# A Hessian serves until the rows' shares of the curvature have changed by this much in all.
_STALE = 0.25
# With no more numbers in a row, a new one costs less than the passes that a stale one adds.
_SHORT_ROW = 40


class _Cache(NamedTuple):
    """The last Hessian, and the rows' curvatures that gave it, over the sum of those."""

    profile: Array
    matrices: Array
    mass: Array


def _typical(statistics: FoldStatistics) -> FoldStatistics:
    """The mean of some folds, in which every column varies that does so in any."""
    xp, varies = namespace(statistics), statistics.free[:, 0, 1:]
    count = varies.sum(axis=0, keepdims=True, dtype=statistics.unit.dtype)
    unit = xp.where(count > 0, (statistics.unit * varies).sum(axis=0, keepdims=True) / count, 1)
    total, column = (a.mean(axis=0, keepdims=True) for a in (statistics.total, statistics.column))
    free = xp.any(statistics.free, axis=0, keepdims=True)
    return statistics._replace(total=total, free=free, column=column, unit=unit)


def solve(shared: SharedDesign, statistics: FoldStatistics, rows: Rows) -> tuple[Array, Array]:
    """Newton's method along the path, with the total weight and the columns of a typical fold.

    Gives coefficients `(models, 1, outputs, p)`, and the matrices of the loss's `Hessians`.
    """
    problems, model, typical = shared.problems, shared.model, _typical(statistics)
    xp, outputs, (n, p) = namespace(problems), model.family.outputs, rows.design.shape
    rows = rows._replace(weight=rows.weight * (typical.total[0, 0, 0] / rows.weight.sum()))
    free = xp.broadcast_to(typical.free, (1, outputs, p))
    by_output = outputs > 1 and outputs * p > LARGEST_WHOLE
    baseline = prepend_intercept(1, xp.zeros((1, outputs, p - 1), rows.weight.dtype))
    baseline = baseline * rows.start(model, rows.weight)[None, :, None]

    def refreshed(cache: _Cache, curvature: Curvature, objective: LinearObjective) -> _Cache:
        weighted = curvature.diagonal * rows.weight[None]
        mass = weighted.sum()
        profile = weighted / mass

        def anew() -> _Cache:
            hessian = anchored(curvature.hessian(rows, by_output), objective)
            return _Cache(profile, hessian.matrices / mass, mass)

        fresh = abs(profile - cache.profile).sum() < _STALE * (rows.design.per_row > _SHORT_ROW)
        return cond(fresh, lambda: cache._replace(mass=mass), anew)

    def of_model(index: Array, penalty: ScaledPenalty, start: Array, cache: _Cache) -> Any:
        family = problems.models[index].family_on(rows.y, rows.weight)
        objective = LinearObjective(family, rows, penalty, free, typical.column)

        def propose(point: Evaluation, cache: _Cache) -> Proposal:
            cache = refreshed(cache, point.curvature, objective)
            hessian = Hessians(cache.mass * cache.matrices)
            problem = Quadratic.of(hessian, point.theta, point.gradient, free)
            tolerance: Array | float = 0  # A smooth penalty's step is exact.
            if not penalty.smooth:
                tolerance = Scales.at(objective, point).kkt_tolerance(point.theta, point.squares)
            theta = without_shift(quadratic.minimize(problem, penalty, tolerance), objective.family)
            step = theta - point.theta
            move = rows.times(step)
            near = (step * hessian.times(step)).sum() < _NEAR**2 * cache.mass
            near &= newton.reach(objective, move, point.z) < _NEAREST
            return Proposal(theta, move, newton.status_of((near, Status.CONVERGED)), cache)

        limit = _MAX_STEPS_BY_OUTPUT if by_output else _MAX_STEPS
        last = newton.minimize(objective, propose, start, cache, limit)
        theta = xp.where(last.status <= int(Status.STEP_LIMIT), last.theta, baseline)
        return theta, last.memory, (theta, last.memory.mass * last.memory.matrices)

    shape = (outputs, p, p) if by_output else (1, outputs * p, outputs * p)
    blank = _Cache(*(xp.full(s, np.nan, rows.weight.dtype) for s in ((outputs, n), shape, ())))
    work = (n * outputs * p, shape[-1]) if model.penalty.smooth else None
    scaled = partial(ScaledPenalty.of, unit=typical.unit)
    return along_path(problems, scaled, of_model, baseline, blank, work=work)
