"""A loss with a kink, by a primal-dual interior point method with Mehrotra's corrector.

Each residual is split into a part above 0 and a part below, and each step is weighted least squares
with the model's own penalty. Some tens of them close the duality gap to rounding.
"""

from typing import NamedTuple

import numpy as np

from jaxml._core.status import Status
from jaxml._data.designs import prepend_intercept
from jaxml._math.arrays import Array, cond, loop_map, namespace
from jaxml._math.quantiles import typical_size
from jaxml._objective.hessians import Hessians
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.solvers._glm import quadratic
from jaxml.solvers._glm.hessians import jittered_step
from jaxml.solvers._glm.newton import status_of, until_stopped
from jaxml.solvers._glm.optimality import STRICTNESS, Scales, check_optimality
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.single import MOST_FACTORISED, Fold, is_factorable, widened
from jaxml.solvers._glm.working_set import LARGEST_HESSIAN

_MAX_STEPS = 200
# The duality gap of a row, over a typical residual, at which to stop. By bytes per number.
_GAP = {4: 2e-6, 8: 1e-11}
# The share of the way to the boundary that a step may go.
_INSIDE = 0.995


class _State(NamedTuple):
    """`parts` and `slacks` have shape `(2, n)`: for where `z` is below `y`, and where it is above.

    Attributes:
        parts: Of the residuals.
        slacks: How far each row's slope is from the loss's on that side.
        ahead: Where the last whole step led, which has the penalty's exact zeros.
    """

    theta: Array
    parts: Array
    slacks: Array
    ahead: Array
    steps: Array
    status: Array


def require_size(problems: Problems) -> None:
    """Raises if a step's matrix would be too large."""
    design, smooth = problems.design, problems.models.stacked.penalty.smooth
    if not (is_factorable(design) if smooth else design.shape[1] < LARGEST_HESSIAN):
        sparse, lasso = f"{MOST_FACTORISED:,} if x is sparse", f"{LARGEST_HESSIAN - 1:,} with l1"
        limit = sparse if smooth else lasso
        raise ValueError(f"x has {design.shape[1]:,} terms, and a quantile's limit is {limit}.")


def solve(problems: Problems, fold: Array, wanted: Array) -> FitResults:
    """Fits the `wanted` models to a fold, by the interior point method."""
    xp, first, blank = namespace(problems), problems.models[0], FitResults.blank(problems, ())
    train = Fold.of(problems, widened(problems.training(fold)))
    scale = typical_size((train.rows.y - train.rows.offset)[0], train.rows.weight)
    rows = train.rows._replace(weight=train.rows.weight * scale)
    basis_for = train.whitener(first) if first.penalty.smooth else None

    def fit(index: Array) -> FitResults:
        model = problems.models[index]
        penalty, slopes = train.penalty(model, 1 / scale), model.family.slopes()
        if basis_for is None:
            free = prepend_intercept(model.intercept, train.scaling.varies)
            last = _minimize(rows, slopes, scale, penalty, free)
            return train.results(model, last.ahead[0], last.status, last.steps, 0)
        basis = basis_for(penalty.ridge[0, 0, 1:], None, penalty.blocks.dense())
        penalty = ScaledPenalty.quadratic(QuadraticBlocks.whole(basis.ridge), rows.weight.dtype)
        last = _minimize(rows._replace(design=basis.design), slopes, scale, penalty, basis.live)
        theta = last.ahead[0] @ basis.to_theta.T
        return train.results(model, theta, last.status, last.steps, basis.deficiency)

    def of_model(item: tuple[Array, Array]) -> FitResults:
        return cond(item[1], lambda: fit(item[0]), lambda: blank)

    return loop_map(of_model, (problems.models.indices, xp.asarray(wanted)))


def _minimize(
    rows: Rows, slopes: tuple[Array, Array], scale: Array, penalty: ScaledPenalty, free: Array
) -> _State:
    xp, weight, free = namespace(rows, slopes), rows.weight, free[None, None]
    share, size, signs = weight / scale, weight.dtype.itemsize, np.array([[1], [-1]], weight.dtype)
    least, ones = _GAP[size] * scale, xp.ones((1, 1, 1), weight.dtype)

    def gap(parts: Array, slacks: Array) -> Array:
        return (parts * slacks).mean(axis=0) @ share

    def gradient(theta: Array, slope: Array) -> Array:
        return rows.transpose_times((weight * slope)[None, None]) + penalty.gradient(theta)

    def advance(state: _State) -> _State:
        theta, parts, slacks = state[:3]
        slope, curvature = slopes[0] + slacks[0], 1 / (parts / slacks).sum(axis=0)
        hessian = Hessians(rows.design.gram(weight * curvature)[None])
        scales = Scales(scale * ones, ones, (curvature @ share) * ones, scale * ones)
        squares = (weight @ slope**2) * ones

        def toward(products: Array) -> tuple[Array, Array, Array, Array]:
            """Newton's step to these products of parts and slacks, and how much of it is inside."""
            pull = curvature * (signs * (products / slacks - parts)).sum(axis=0)
            push = gradient(theta, slope + pull)
            if penalty.smooth:
                ahead = theta + jittered_step(hessian.plus(penalty.blocks.dense()), push, free)
            else:
                aim = scales.kkt_tolerance(theta, squares, STRICTNESS[size])
                ahead = quadratic.minimize(Quadratic.of(hessian, theta, push, free), penalty, aim)
            turn = signs * (pull + curvature * rows.times(ahead - theta)[0, 0])[None]
            change = (products - parts * turn) / slacks - parts
            fall = xp.maximum(-turn / slacks, -change / parts).max()
            return ahead, change, turn, 1 / xp.maximum(1, fall / _INSIDE)

        now, (_, change, turn, length) = gap(parts, slacks), toward(0 * parts)
        aim = now * (gap(parts + length * change, slacks + length * turn) / now) ** 3
        # A corrector is only as good as the step that it was made from was long.
        ahead, change, turn, length = toward(xp.maximum(aim, least / 4) - length * change * turn)
        parts, slacks = parts + length * change, slacks + length * turn
        reached = gradient(ahead, slope + turn[0])
        violation = penalty.violation(ahead, reached, penalty.rates(hessian.diagonal(theta.shape)))
        optimal = check_optimality(violation, scales.kkt_tolerance(ahead, squares), free)[0]
        now = gap(parts, slacks)
        done = (now <= least) & optimal & (length > 0.9)
        status = status_of((done, Status.CONVERGED), (~xp.isfinite(now), Status.DIVERGED))
        theta = theta + length * (ahead - theta)
        return _State(theta, parts, slacks, ahead, state.steps + 1, status)

    zeros = xp.zeros(free.shape, weight.dtype)
    parts = xp.maximum(signs * (rows.y - rows.offset), 0)
    # If most targets nearly tie, a start within `scale` of the boundary allows only short steps.
    parts = parts + xp.maximum(scale, parts.sum(axis=0) @ share)
    slacks = (slopes[1] - slopes[0]) * parts[::-1] / parts.sum(axis=0, keepdims=True)
    first = _State(zeros, parts, slacks, zeros, xp.int32(0), xp.int32(Status.STEP_LIMIT))
    return until_stopped(advance, first, _MAX_STEPS)
