"""Leave-one-out for ridge regression, from one factorisation of all the rows.

Leaving a row out takes its outer product from the Hessian, which the Sherman-Morrison formula
inverts. This is exact, unless the columns are standardised. Then the row also changes their
variances a little, and a few more such steps follow.
"""

from typing import NamedTuple

import numpy as np

from jaxml._data.designs import prepend_intercept
from jaxml._data.folds import Blocks
from jaxml._math.arrays import Array, Flag, loop_map, namespace, on_host, while_loop
from jaxml._math.row_passes import row_map, row_sum
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.rows import Rows
from jaxml._runtime.trees import host, take
from jaxml.solvers._glm.optimality import STRICTNESS, Scales, check_optimality
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._glm.single import Fold
from jaxml.solvers._glm.whiten import Basis

_MAX_STEPS = 60


class _Fits(NamedTuple):
    c: Array
    optimal: Array
    exact: Array
    steps: Array


class Effects(NamedTuple):
    """What leaving each row out does, whatever the model.

    Attributes:
        change: In each standardised column's variance, shape `(n, columns)`.
        resolved: Whether the other rows' sums keep enough digits.
    """

    change: Array
    resolved: Array
    scales: Scales


def solve(problems: Problems, blocks: Blocks | None) -> tuple[FitResults, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    assert blocks is not None
    xp, first, (n, d) = namespace(problems), problems.models[0], problems.design.shape
    whole, order = Fold.of(problems, problems.data.masked()), host(blocks.order)
    basis_for, effects = whole.whitener(first), effects_of(whole, first)

    def of_model(index: Array) -> tuple[FitResults, Array]:
        penalty, ones = whole.penalty(problems.models[index]), xp.ones(n, "int32")
        ridge = penalty.ridge[0, 0]
        basis = basis_for(ridge[1:], None, penalty.blocks.dense())
        theta, accepted = _left_out(
            whole.rows, basis, effects, ridge if first.standardize else None
        )
        fits = whole.results(first, theta, 0 * ones, ones, basis.deficiency)
        return take((fits, accepted), order)

    return loop_map(of_model, problems.models.indices, heavy=n * d > 10**4 and on_host(problems))


def _least_share(dtype: np.dtype) -> float:
    """A row that holds nearly all of a sum leaves the others' part of it to rounding."""
    return float(np.finfo(dtype).eps) ** 0.25 / 10


@row_map
def effects_of(whole: Fold, model: PenalizedLoss) -> Effects:
    """What leaving each row out does to the columns' variances."""
    xp, share, targets = namespace(whole), whole.rows.weight, whole.rows.y.T
    odds = (share / (1 - share))[:, None]

    def variance_change(values: Array) -> Array:
        """For columns of variance 1."""
        return odds * (1 - values**2 * (1 + model.intercept * odds))

    values = whole.rows.design.dense()[:, 1:]
    scaled = xp.any(values, axis=0) & ~whole.scaling.levels
    change = xp.where(scaled[None], variance_change(values), 0)
    spread = xp.sqrt(share @ targets**2)[None]
    left = 1 + variance_change(xp.where(spread > 0, targets / spread, 0))
    # Only a ridge that follows the variances needs their change to be well within its own size.
    least = -0.9 if model.standardize else _least_share(share.dtype) - 1
    resolved = (change > least).all(axis=1) & (left > _least_share(share.dtype)).all(axis=1)
    one = np.ones((1, 1, 1), share.dtype)
    scales = Scales((1 - share)[:, None, None], one, one, spread[..., None])
    return Effects(change, resolved, scales)


@row_sum
def _left_out(
    rows: Rows, basis: Basis, effects: Effects, ridge: Array | None
) -> tuple[Array, Array]:
    """Each row's working coefficients, and which are optimal. A `ridge` follows the variances."""
    xp, share, scales = namespace(rows), rows.weight, effects.scales
    design, to_theta, c = basis.design.dense(), basis.to_theta, basis.least_squares
    weighted = share[:, None] * design
    slack = 1 - xp.vecdot(weighted, design)
    hessian, residual = weighted.T @ design + basis.ridge, design @ c.T - rows.y.T
    common = (residual.T @ weighted + c @ basis.ridge)[None]
    squares = (share @ residual**2)[None] - share[:, None] * residual**2
    tolerance = scales.kkt_tolerance(c[None], squares[..., None])
    strict = scales.kkt_tolerance(c[None], squares[..., None], STRICTNESS[share.dtype.itemsize])
    regular = effects.resolved & (slack > _least_share(share.dtype))

    def times(vectors: Array, matrix: Array) -> Array:
        return (vectors.reshape(-1, len(matrix)) @ matrix).reshape(*vectors.shape[:2], -1)

    def advance(fits: _Fits) -> _Fits:
        shift = fits.c - c[None]
        left_out = residual + xp.vecdot(shift, design[:, None])
        gradient = common + times(shift, hessian) - left_out[..., None] * weighted[:, None]
        if ridge is not None:
            extra = (ridge[None] * prepend_intercept(0, effects.change))[:, None]
            gradient += times(extra * times(fits.c, to_theta.T), to_theta)
        along = xp.vecdot(gradient, design[:, None]) / slack[:, None]
        # A row of high leverage magnifies what is left of the gradient.
        violation = abs(gradient) / slack[:, None, None] ** 0.5
        optimal = check_optimality(violation, tolerance, basis.live[None, None])
        exact = check_optimality(violation, strict, basis.live[None, None])
        step = gradient + along[..., None] * weighted[:, None]
        exact = exact | (optimal & fits.optimal & (fits.steps > 20))
        return _Fits(fits.c - step, optimal, exact, fits.steps + 1)

    def going(fits: _Fits) -> Flag:
        return (regular & ~fits.exact).any() & (fits.steps < _MAX_STEPS)

    start = xp.broadcast_to(c[None], (len(share), *c.shape))
    last = while_loop(going, advance, _Fits(start, ~regular, ~regular, xp.int32(0)))
    return times(last.c, to_theta.T), regular & last.optimal
