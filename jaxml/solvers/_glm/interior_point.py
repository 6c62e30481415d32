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
from jaxml._math.row_passes import row_map, row_sum, row_sum_and_map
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
_SIGNS = np.array([[1], [-1]], np.float32)


class _Split(NamedTuple):
    """`parts` and `slacks` have shape `(2, n)`: for where `z` is below `y`, and where it is above.

    Attributes:
        parts: Of the residuals.
        slacks: How far each row's slope is from the loss's on that side.
        curvature: Each row's weight in the next step's least squares.
    """

    parts: Array
    slacks: Array
    curvature: Array

    @staticmethod
    def of(parts: Array, slacks: Array) -> "_Split":
        return _Split(parts, slacks, 1 / (parts / slacks).sum(axis=0))


class _Direction(NamedTuple):
    """The changes in the parts and in the slacks that a whole step makes."""

    parts: Array
    slacks: Array


class _State(NamedTuple):
    """`ahead` is where the last whole step led, which has the penalty's exact zeros."""

    theta: Array
    split: _Split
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
    scale = _typical_residual(train.rows)
    rows = train.rows.scaled(scale)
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
    xp, free, dtype = namespace(rows, slopes), free[None, None], rows.weight.dtype
    least, ones = _GAP[dtype.itemsize] * scale, xp.ones((1, 1, 1), dtype)

    def advance(state: _State) -> _State:
        theta, split = state.theta, state.split
        gram, curvature, squares, gap = _sums(rows, split, slopes[0])
        hessian, squares = Hessians(gram[None]), squares * ones
        scales = Scales(scale * ones, ones, curvature / scale * ones, scale * ones)

        def toward(products: Array) -> tuple[Array, tuple[Array, Array], _Direction]:
            """Newton's step to these products of parts and slacks, as `_direction` describes it."""
            push, pull = _pulled(rows, split, slopes[0], products)
            push = push + penalty.gradient(theta)
            if penalty.smooth:
                ahead = theta + jittered_step(hessian.plus(penalty.blocks.dense()), push, free)
            else:
                aim = scales.kkt_tolerance(theta, squares, STRICTNESS[dtype.itemsize])
                ahead = quadratic.minimize(Quadratic.of(hessian, theta, push, free), penalty, aim)
            return ahead, *_direction(rows, split, products, pull, ahead - theta)

        _, (length, new_gap), direction = toward(xp.zeros((), dtype))
        aim = xp.maximum(gap / scale * (new_gap / gap) ** 3, least / 4)
        ahead, (length, gap), direction = toward(_corrected(aim, length, direction))
        reached, split = _stepped(rows, split, slopes[0], length, direction)
        reached = reached + penalty.gradient(ahead)
        violation = penalty.violation(ahead, reached, penalty.rates(hessian.diagonal(theta.shape)))
        optimal = check_optimality(violation, scales.kkt_tolerance(ahead, squares), free)[0]
        done = (gap / scale <= least) & optimal & (length > 0.9)
        status = status_of((done, Status.CONVERGED), (~xp.isfinite(gap), Status.DIVERGED))
        return _State(theta + length * (ahead - theta), split, ahead, state.steps + 1, status)

    zeros, split = xp.zeros(free.shape, dtype), _first_split(rows, slopes[1] - slopes[0], scale)
    first = _State(zeros, split, zeros, xp.int32(0), xp.int32(Status.STEP_LIMIT))
    return until_stopped(advance, first, _MAX_STEPS)


@row_sum
def _typical_residual(rows: Rows) -> Array:
    return typical_size((rows.y - rows.offset)[0], rows.weight)


@row_map
def _first_split(rows: Rows, jump: Array, scale: Array) -> _Split:
    xp = namespace(rows)
    parts = xp.maximum(_SIGNS * (rows.y - rows.offset), 0)
    # If most targets nearly tie, a start within `scale` of the boundary allows only short steps.
    parts = parts + xp.maximum(scale, parts.sum(axis=0) @ rows.weight / scale)
    return _Split.of(parts, jump * parts[::-1] / parts.sum(axis=0, keepdims=True))


def _gap(rows: Rows, parts: Array, slacks: Array) -> Array:
    return (parts * slacks).mean(axis=0) @ rows.weight


def _gradient(rows: Rows, slope: Array) -> Array:
    return rows.transpose_times((rows.weight * slope)[None, None])


@row_sum
def _sums(rows: Rows, split: _Split, lowest: Array) -> tuple[Array, Array, Array, Array]:
    """The Gram matrix, and the sums of the curvatures, the squared slopes and the duality gaps."""
    squares, gap = (lowest + split.slacks[0]) ** 2 @ rows.weight, _gap(rows, *split[:2])
    return rows.gram(split.curvature), split.curvature @ rows.weight, squares, gap


@row_sum_and_map
def _pulled(rows: Rows, split: _Split, lowest: Array, products: Array) -> tuple[Array, Array]:
    """The loss's gradient with each row's slope pulled toward the `products`, and those pulls."""
    pull = split.curvature * (_SIGNS * (products / split.slacks - split.parts)).sum(axis=0)
    return _gradient(rows, lowest + split.slacks[0] + pull), pull


@row_sum_and_map
def _direction(
    rows: Rows, split: _Split, products: Array, pull: Array, step: Array
) -> tuple[tuple[Array, Array], _Direction]:
    """The share of a step that stays inside and the duality gap there, and what the step does."""
    xp, (parts, slacks, curvature) = namespace(rows), split
    turn = _SIGNS * (pull + curvature * rows.times(step)[0, 0])[None]
    change = (products - parts * turn) / slacks - parts
    length = 1 / xp.maximum(1, xp.maximum(-turn / slacks, -change / parts).max() / _INSIDE)
    gap = _gap(rows, parts + length * change, slacks + length * turn)
    return (length, gap), _Direction(change, turn)


@row_map
def _corrected(aim: Array, length: Array, direction: _Direction) -> Array:
    """Mehrotra's products. A corrector is only as good as the step that it is from was long."""
    return aim - length * direction.parts * direction.slacks


@row_sum_and_map
def _stepped(
    rows: Rows, split: _Split, lowest: Array, length: Array, direction: _Direction
) -> tuple[Array, _Split]:
    """The loss's gradient at the end of a whole step, and the split after a share of it."""
    reached = _gradient(rows, lowest + split.slacks[0] + direction.slacks[0])
    parts, slacks = (old + length * change for old, change in zip(split, direction, strict=False))
    return reached, _Split.of(parts, slacks)
