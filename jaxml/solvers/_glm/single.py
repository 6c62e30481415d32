"""Solves fits one at a time, each from its own training rows alone.

This is the accurate route. It takes small single fits, and whatever another route's check rejects.
It alone declares rank deficiency, separation or an absent class.
"""

from collections.abc import Callable

import jax
import numpy as np

from jaxml._core.status import Status
from jaxml._data.designs import Dense, Design, prepend_intercept
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import (
    Array,
    Flag,
    Mode,
    Numeric,
    compiling,
    cond,
    loop_map,
    namespace,
    running,
    scan,
    widest,
)
from jaxml._math.row_passes import remade, row_sum, row_sum_and_map
from jaxml._math.subsets import CholeskyCache
from jaxml._objective.hessians import Hessians
from jaxml._objective.linear import LinearObjective, to_user
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml._runtime.trees import Batch, frozen, host, static
from jaxml.solvers._glm import (
    hessians,
    newton_cg,
    separation,
    swamped,
    ties,
    truncated,
    whitened,
    working_set,
)
from jaxml.solvers._glm.newton import State
from jaxml.solvers._glm.newton_cg import Preconditioner
from jaxml.solvers._glm.optimality import Scales
from jaxml.solvers._glm.path import along_path
from jaxml.solvers._glm.problem import FEW_TERMS, FitResults, Problems
from jaxml.solvers._glm.refine import descent_direction
from jaxml.solvers._glm.whiten import Basis, Whitener, whitener

# The most columns of a sparse design whose Gram matrix is decomposed.
MOST_FACTORISED = 5000

# What the next model of a path may reuse.
_Memory = Preconditioner | None
# Working coefficients, their status, their steps, and the memory.
_Solved = tuple[Array, Array, Array, _Memory]


@frozen
class Fold:
    """One fold's training rows, standardised, with weights that sum to 1.

    Attributes:
        rows: The first intercepts are in their offsets or, for least squares, taken from `y`.
        total: The sum of the weights as they were given.
        level: The first intercepts.
        dtype: The float type of the data as they were given, and so of the results.
    """

    rows: Rows
    scaling: Scaling
    total: Array
    level: Array
    dtype: np.dtype = static()

    @staticmethod
    def of(problems: Problems, data: Data) -> "Fold":
        (scaling, total, level), rows = _standardized(problems.models, data)
        return Fold(rows, scaling, total, level, problems.data.weight.dtype)

    def whitener(self, model: PenalizedLoss) -> Whitener:
        return whitener(model, self.rows, self.scaling, float(np.finfo(self.dtype).eps))

    def objective(self, model: PenalizedLoss) -> LinearObjective:
        """A model's objective over the total weight. An absent class has no free coefficient."""
        objective = LinearObjective.on(model, self.rows, self.scaling, self.total)
        present = namespace(self).isfinite(self.level)[None, :, None]
        return objective._replace(free=objective.free & present)

    def penalty(self, model: PenalizedLoss, curvature: Array | float = 1) -> ScaledPenalty:
        """The `objective`'s, if that is divided by a typical curvature too."""
        return ScaledPenalty.standardized(model, self.scaling, self.total * curvature)

    def is_settled(self, model: PenalizedLoss) -> Array:
        """With one class left, or no count above 0, the intercept alone is the answer."""
        return namespace(self).isfinite(self.level).sum() < min(2, model.family.outputs)

    def results(
        self, model: PenalizedLoss, theta: Array, status: Array, steps: Array, deficiency: Numeric
    ) -> FitResults:
        """The fit with working coefficients `(..., outputs, p)`, and the status that it reached."""
        xp, family, scaling = namespace(theta), model.family, self.scaling
        settled = self.is_settled(model)
        theta, status = xp.where(settled, 0, theta), xp.where(settled, 0, status)
        level = hessians.without_shift(theta[..., :1], family, xp.isfinite(self.level))
        level = level + self.level.reshape(*[1] * (theta.ndim - 2), -1, 1)
        theta = xp.concatenate([level, theta[..., 1:]], axis=-1)
        params = to_user(theta, scaling.center, scaling.factor, family.shape)
        limit = Status.CLASS_ABSENT if family.kind.startswith("logit") else Status.NO_OPTIMUM
        broken = ~xp.isfinite(theta[..., 1:]).all(axis=(-2, -1))
        broken |= xp.isnan(level).any(axis=(-2, -1))
        status = xp.maximum(status, int(Status.RANK_DEFICIENT) * (deficiency > 0))
        status = xp.maximum(status, int(limit) * xp.isinf(self.level).any())
        status = xp.maximum(status, int(Status.DIVERGED) * broken)
        rank = xp.broadcast_to(model.intercept + scaling.varies.sum() - deficiency, status.shape)
        params = jax.tree.map(lambda leaf: leaf.astype(self.dtype), params)
        return FitResults(params, *(xp.asarray(a, "int32") for a in (status, steps, rank)))


@row_sum_and_map
def _standardized(
    models: Batch[PenalizedLoss], data: Data
) -> tuple[tuple[Scaling, Array, Array], Rows]:
    model, total, scaling = models[0], data.weight.sum(), models.stacked.scaling(data)
    rows = Rows.standardized(data.weighted(data.weight / total), scaling)
    level = rows.start(model, rows.weight)
    y, offset = rows.y, rows.offset + level[:, None]
    if model.family.least_squares:
        y, offset = y - offset, namespace(offset).zeros_like(offset)
    return (scaling, total, level), rows._replace(y=y, offset=offset)


def is_factorable(design: Design) -> bool:
    """Whether `solve_qr` can take it."""
    return design.can_be_dense or design.shape[1] <= MOST_FACTORISED


def widened(data: Data) -> Data:
    """The data in the widest floats that the namespace has."""
    if (dtype := widest(data.weight.dtype)) == data.weight.dtype:
        return data
    return jax.tree.map(lambda a: a.astype(dtype, copy=False) if a.dtype.kind == "f" else a, data)


def _factorising(
    problems: Problems, fold: Array
) -> Callable[[PenalizedLoss, Array | None, Flag], FitResults]:
    """Fits a model's smooth terms on the columns that are kept, with its ridge or without."""
    xp, data = namespace(problems), widened(problems.training(fold))
    train, (n, d) = Fold.of(problems, data), data.x.shape
    basis_for = train.whitener(problems.models[0])
    refines = train.dtype == np.float64 and d <= n and data.x.can_be_dense

    def fit(model: PenalizedLoss, kept: Array | None, penalised: Flag) -> FitResults:
        objective, curvature = train.objective(model), xp.ones_like(train.total)
        family, rows = objective.family, objective.rows
        if not family.least_squares:
            curvature = xp.abs(hessians.first_curvature(objective)).mean()
            curvature = xp.where(train.is_settled(model), 1, curvature)
        penalty = train.penalty(model, curvature)
        ridge = xp.where(penalised, penalty.ridge[0, 0, 1:], 0)
        basis = basis_for(ridge, kept, penalty.blocks.dense())
        unpenalised = False if problems.confined else ~(ridge > 0).any()
        last = whitened.minimize(family, rows.scaled(1 / curvature), basis, unpenalised)
        theta = last.theta[0] @ basis.to_theta.T
        if family.least_squares and refines:
            ill = xp.abs(basis.to_theta).max() > 100
            theta = cond(ill, lambda: _refined(data, train, basis, last.theta[0]), lambda: theta)
        theta = xp.where(xp.isnan(ridge).any(), np.nan, theta)
        return train.results(model, theta, last.status, last.steps, basis.deficiency)

    return fit


def solve_qr(problems: Problems, fold: Array, wanted: Array) -> FitResults:
    """Fits the `wanted` models to a fold, by QR and SVD factors and Newton's method.

    Only a penalty's unconfined columns can separate the classes. So where it confines some others,
    those are first left out.
    """
    xp, first, d = namespace(problems), problems.models[0], problems.design.shape[1]
    fit, blank = _factorising(problems, fold), FitResults.blank(problems, ())

    def of_model(item: tuple[Array, Array]) -> FitResults:
        model, asked = problems.models[item[0]], item[1]
        if first.family.least_squares or not np.ndim(first.penalty.confines()):
            return cond(asked, lambda: fit(model, None, True), lambda: blank)
        unconfined = model.unconfined(d)

        def of_stage(last: FitResults, stage: tuple[Array, Array]) -> tuple[FitResults, None]:
            run, whole = stage[0] & asked & (last.status != int(Status.NO_OPTIMUM)), stage[1]
            return cond(run, lambda: fit(model, unconfined | whole, whole), lambda: last), None

        runs = xp.stack([unconfined.any() & ~unconfined.all(), xp.asarray(True)])
        return scan(of_stage, blank, (runs, np.array([False, True])))[0]

    return loop_map(of_model, (problems.models.indices, wanted))


@row_sum
def _refined(data: Data, train: Fold, basis: Basis, c: Array) -> Array:
    theta, rows = c @ basis.to_theta.T, train.rows._replace(design=Dense(train.rows.design.dense()))
    residual = rows.y - rows.times(theta)
    downhill = descent_direction(data.x.dense(), train.scaling, rows.weight, residual.T)
    return theta + (downhill @ basis.to_theta - c @ basis.ridge) @ basis.to_theta.T


def solve_ridge(problems: Problems, fold: Array, wanted: Array) -> FitResults:
    """Fits the `wanted` models' path by Newton-CG. One that this does not suit is `STALLED`."""
    xp, first = namespace(problems), problems.models[0]
    train = Fold.of(problems, widened(problems.training(fold)))
    small = hessians.repays_a_hessian(problems.design)
    linear = first.family.least_squares and not small
    gram = remade(_gram_product, train.rows) if linear else None

    def solve(objective: LinearObjective, start: Array, kept: Preconditioner | None) -> _Solved:
        weak = newton_cg.weakly_penalised(objective) & is_factorable(problems.design)

        def fit() -> _Solved:
            if kept is not None:
                last, memory = newton_cg.minimize(objective, start, kept)
                return last.theta, last.status, last.steps, memory
            end = truncated.minimize(objective, start, gram)
            last = cond(weak.any(), lambda: truncated.confirmed(objective, end, weak), lambda: end)
            return last.theta, last.status, last.steps, None

        suits = (weak.sum() <= FEW_TERMS * (not small)) & hessians.resolves_blocks(objective)
        return cond(suits, fit, lambda: (start, xp.int32(Status.STALLED), xp.int32(0), kept))

    kept = Preconditioner.blank(first.family, train.rows) if small else None
    return _walk(problems, train, wanted, solve, kept)[0]


def _gram_product(rows: Rows) -> Callable[[Array], Array]:
    return rows.design.gram_product(rows.weight)


def solve_nonsmooth(problems: Problems, fold: Array, wanted: Array) -> FitResults:
    """Fits the `wanted` models along their path, by proximal Newton steps."""
    xp, first = namespace(problems), problems.models[0]
    train = Fold.of(problems, problems.training(fold))
    untied = _tie_breaker(problems, train)

    def solve(objective: LinearObjective, start: Array, memory: None) -> _Solved:
        last = working_set.minimize(objective, start)
        return untied(objective, last), last.status, last.steps, memory

    if swamped.may_be(problems):
        lost = swamped.is_swamped(train.rows.gram(), swamped.typical_spreads(train.rows))
        if not compiling() and lost:
            return _solve_swamped(host(problems), fold, wanted)
        fits = _walk(problems, train, wanted & ~lost, solve, None)[0]
        return fits._replace(status=xp.where(lost, np.int32(Status.STALLED), fits.status))
    if problems.confined or first.family.least_squares or not is_factorable(problems.design):
        return _walk(problems, train, wanted, solve, None)[0]
    indices, d = problems.models.indices, problems.design.shape[1]

    def separated_by(kept: Array) -> Array:
        """Which models have no optimum on their `kept` columns alone, without the penalty."""

        def statuses() -> Array:
            fit = _factorising(problems, fold)

            def of_model(item: tuple[Array, Array]) -> Array:
                model, kept = problems.models[item[0]], item[1]
                return cond(kept.any(), lambda: fit(model, kept, False).status, lambda: xp.int32(0))

            return loop_map(of_model, (indices, kept))

        kept = kept & wanted[:, None]
        none = xp.zeros(len(indices), "int32")
        return cond(kept.any(), statuses, lambda: none) == int(Status.NO_OPTIMUM)

    def loose(fit: tuple[Array, Array]) -> Array:
        model = problems.models[fit[0]]
        held = xp.any(train.penalty(model).held(fit[1][None])[0, :, 1:], axis=0)
        return separation.open_columns(model, held, problems.data.weight.dtype)

    if not first.penalty.restricts or (first.family.shift_invariant and not first.penalty.blocks()):
        # The verdict needs no fit unless a bound holds a column back. A softmax can shift all its
        # classes away from one.
        separated = separated_by(loop_map(lambda i: problems.models[i].unconfined(d), indices))
        fits, _ = _walk(problems, train, wanted & ~separated, solve, None)
    else:
        fits, theta = _walk(problems, train, wanted, solve, None)
        separated = separated_by(loop_map(loose, (indices, theta)))
    return fits._replace(status=xp.where(separated, np.int32(Status.NO_OPTIMUM), fits.status))


@running(Mode.NUMPY)
def _solve_swamped(problems: Problems, fold: Array, wanted: Array) -> FitResults:
    train = Fold.of(problems, widened(problems.training(fold)))
    solver = swamped.Solver(train.rows)

    def solve(objective: LinearObjective, start: Array, memory: None) -> _Solved:
        return *solver(objective), np.ones((), np.int32), memory

    return _walk(problems, train, wanted, solve, None)[0]


def _tie_breaker(problems: Problems, train: Fold) -> Callable[[LinearObjective, State], Array]:
    """Ties end as they do on the shared routes, since held-out rows may decide a fit's route."""
    design, model = problems.design, problems.models.stacked
    shared = hessians.repays_a_hessian(design) or not problems.confined
    shared &= design.shape[1] < working_set.LARGEST_HESSIAN
    if not (shared and model.penalty.piecewise_linear):
        return lambda objective, last: last.theta
    xp, rows, scaling = namespace(train), train.rows, train.scaling
    gram, factors = rows.gram(), CholeskyCache()
    norm = 1 + xp.where(scaling.levels, scaling.center / scaling.scale, 0)[None, None] ** 2
    free = prepend_intercept(model.intercept, scaling.varies)
    unique = ties.is_unique(design.factors, model.penalty, gram, free, 0)

    def untied(objective: LinearObjective, last: State) -> Array:
        point = objective.at(last.theta, last.z)
        scales = Scales.at(objective, point)
        hessian, penalty = Hessians(gram[None]), objective.penalty
        geometry = ties.Geometry(hessian, objective.free, norm, scales.curvature, factors)
        tolerance = scales.kkt_tolerance(point.theta, point.squares)
        return ties.least_norm(geometry, penalty, last.theta, point.gradient, tolerance)[0]

    return lambda objective, last: cond(unique, lambda: last.theta, lambda: untied(objective, last))


def _walk(
    problems: Problems, train: Fold, wanted: Array, solve: Callable[..., _Solved], memory: _Memory
) -> tuple[FitResults, Array]:
    """The fits along the models' path, and their working coefficients."""
    xp, first = namespace(problems), problems.models[0]
    zeros = xp.zeros((1, first.family.outputs, train.rows.design.shape[1]), train.total.dtype)

    def of_model(index: Array, _: ScaledPenalty, start: Array, memory: _Memory) -> tuple:
        theta, status, steps, memory = cond(
            wanted[index] & ~train.is_settled(first),
            lambda: solve(train.objective(problems.models[index]), start, memory),
            lambda: (zeros, xp.int32(0), xp.int32(0), memory),
        )
        return xp.where(status == 0, theta, 0), memory, (theta[0], status, steps)

    theta, status, steps = along_path(problems, train.penalty, of_model, zeros, memory, wanted)
    return train.results(first, theta, status, steps, 0), theta
