"""Any convex family, for every fold and model at once, sharing each pass over the rows.

Each fold starts from its model's warm start, whose Hessian preconditions its steps. The warm start
has seen the held-out rows, so a fit is accepted only if no other start could have changed it.
"""

import functools

import chex
import numpy as np

from jaxml._data.designs import prepend_intercept
from jaxml._data.folds import Blocks
from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    beside_device,
    cond,
    loop_map,
    namespace,
    vmap,
)
from jaxml._objective.hessians import Hessians, on_free
from jaxml._objective.linear import LinearObjective
from jaxml._objective.penalty import ScaledPenalty
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import Family
from jaxml.solvers import _quasi_newton as quasi_newton
from jaxml.solvers._glm import proximal, warm_start
from jaxml.solvers._glm.hessians import LARGEST_COUPLED, LARGEST_WHOLE, without_shift
from jaxml.solvers._glm.optimality import check_optimality, last_step
from jaxml.solvers._glm.passes import Checks, Models, Passes, SlopeSums
from jaxml.solvers._glm.pooled import Spectrum
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._glm.shared_design import SharedDesign
from jaxml.solvers._quasi_newton import Iterates

# By then the single route, with its own Hessians, would be as quick.
_MAX_PASSES = 60
_MAX_PASSES_BY_OUTPUT = 2000
# The least share of the folds' mean curvature that each must have, in every direction.
_LEAST_SHARE = 0.01
_MOST_FLOATS = 2**26
# With more terms, in all and for each fold, the outputs' Hessians cost more than they save.
_MANY_TERMS, _TERMS_PER_FOLD = 128, 40


def suits(problems: Problems) -> bool:
    """Whether the warm starts' Hessians are small enough, or can be pooled."""
    return pools(problems) or _hessian_floats(problems) <= _MOST_FLOATS


def pools(problems: Problems) -> bool:
    """Whether to precondition many outputs by one `Spectrum`, at about twice the passes."""
    model, p = problems.models.stacked, problems.design.shape[1] + 1
    if model.family.outputs == 1 or model.family.outputs * p <= LARGEST_WHOLE:
        return False
    costly = p > max(_MANY_TERMS, _TERMS_PER_FOLD * len(problems.folds))
    costly = costly or _hessian_floats(problems) > _MOST_FLOATS
    return costly and problems.confined and not model.penalty.blocks()


def _hessian_floats(problems: Problems) -> int:
    outputs, p = problems.models.stacked.family.outputs, problems.design.shape[1] + 1
    return problems.models.size * outputs * p**2 * (1 if outputs * p > LARGEST_WHOLE else outputs)


def solve(problems: Problems, blocks: Blocks | None) -> tuple[FitResults, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    shared, count = SharedDesign(problems, blocks), problems.models.size
    (n, p), outputs = shared.rows.design.shape, shared.model.family.outputs
    xp, indices, smooth = namespace(problems), problems.models.indices, shared.model.penalty.smooth

    def of_chunk(layer: Array, members: Array) -> tuple[FitResults, Array]:
        statistics = shared.statistics(layer, members)
        rows, weights = shared.distinct(layer, members)
        passes = Passes(shared, statistics, rows, weights)
        typical, curvature = statistics.typical(), passes.checks.scales.curvature
        spectrum = Spectrum.of(typical) if pools(problems) else None
        starts, matrices = warm_start.solve(shared, typical, rows, curvature, spectrum)
        chex.assert_shape(starts, (count, 1, outputs, p))
        penalties = vmap(passes.penalty, indices)
        models = Models(xp.asarray(indices), penalties.ridge, penalties.blocks, matrices)
        if smooth:
            theta, steps, solved = _quasi_newton(passes, starts, models, spectrum)
        else:
            theta, steps, solved = proximal.descend(passes, starts * passes.checks.free, models)
        if smooth and len(members) > 1:
            solved = solved & _well_preconditioned(passes, penalties.ridge)
        if not problems.confined:
            solved = loop_map(functools.partial(_finite, passes), (indices, theta, solved))
        return shared.results(theta, statistics, steps), solved

    # A fold keeps a number for each row if its family couples them, or repeats are merged.
    by_row = n if shared.model.family.couples_rows or problems.design.keys() else 0
    return shared.by_chunks(of_chunk, max(by_row, count * p * (8 * outputs if smooth else p)))


@frozen
class _Smooth(quasi_newton.Method):
    """For a ridge or no penalty. `Models.matrices` holds the inverses of the Hessians."""

    checks: Checks
    family: Family
    spectrum: Spectrum | None
    limit: int = static()
    rough: bool = static()

    def examine(
        self, theta: Array, sums: SlopeSums, fixed: Models, steps: Array
    ) -> tuple[Array, Array]:
        gradient = self.checks.gradient(theta, sums[0], fixed)
        tolerance = self.checks.kkt_tolerance(theta, sums[1], steps)
        return gradient, check_optimality(
            namespace(theta).abs(gradient), tolerance, self.checks.free
        )

    def precondition(self, gradient: Array, fixed: Models) -> Array:
        (count, blocks, m, _), gradient = fixed.matrices.shape, without_shift(gradient, self.family)
        if self.spectrum is not None:
            step = self.spectrum.solve(fixed.matrices[:, None], gradient)
        else:
            by_block = gradient.reshape(count, -1, blocks, m).swapaxes(1, 2)
            step = (by_block @ fixed.matrices).swapaxes(1, 2)
        return without_shift(step.reshape(gradient.shape), self.family) * self.checks.free

    def is_last(self, theta: Array, step: Array) -> Array:
        return self.checks.is_last(theta, step)


def _quasi_newton(
    passes: Passes, starts: Array, models: Models, spectrum: Spectrum | None
) -> Iterates:
    xp, free, by_output = namespace(starts), passes.checks.free, models.matrices.shape[1] > 1

    def inverses(model: Models) -> Array:
        ridge, fitted = (model.ridge * free[0]).max(axis=(0, 1)), xp.any(free, axis=(0, 1, 2))
        if spectrum is not None:
            return spectrum.inverses(model.matrices, ridge)
        return Hessians(model.matrices).plus(model.blocks.dense()).inverses(ridge, fitted)

    models = models._replace(matrices=vmap(inverses, models))
    wanted = xp.broadcast_to(passes.solvable[None], models.ridge.shape[:2])
    # A column that a fold lacks is 0 in its rows, so the folds can share their first `z`. A device
    # would need another program for that.
    first = passes.slope_sums(starts * free if beside_device() else starts, models)
    limit = _MAX_PASSES_BY_OUTPUT if by_output else _MAX_PASSES
    method = _Smooth(passes.checks, passes.shared.model.family, spectrum, limit, by_output)
    return quasi_newton.descend(method, passes.slope_sums, starts * free, first, wanted, models)


def _well_preconditioned(passes: Passes, ridges: Array) -> Array:
    """Which folds, at the weakest ridge, have no direction that held-out rows see far better.

    The warm start's Hessian overstates the curvature there, so a fit would stay near its start.
    """
    grams, free = passes.statistics.sums.gram, passes.statistics.free[:, 0]
    least = _LEAST_SHARE * grams.mean(axis=0)
    jitter = 4 * len(least) ** 0.5 * float(np.finfo(grams.dtype).eps)

    def holds(fold: tuple[Array, Array, Array]) -> Array:
        gram, free, ridge = fold
        margin = on_free(gram - least, ridge + jitter * gram.diagonal(), free)
        return linalg.is_positive_definite(margin)

    return loop_map(
        holds, (grams, free, (ridges / passes.checks.scales.curvature).min(axis=(0, 2)))
    )[None]


def _finite(passes: Passes, fits: tuple[Array, Array, Array]) -> Array:
    """Which of a model's solved fits have one finite optimum in their unconfined coefficients."""
    index, theta, solved = fits
    model, (_, outputs, p) = passes.models[index], theta.shape
    unconfined, penalty = model.unconfined(p - 1), passes.penalty(index)
    if outputs > 1 and outputs * p > LARGEST_COUPLED:
        return solved & ~unconfined.any()

    free = passes.statistics.free & prepend_intercept(True, unconfined)[None, None]
    if model.penalty.restricts:
        free = free & ~penalty.held(theta)

    def is_finite(theta: Array, fold: Array, free: Array) -> Array:
        rows = passes.weights.rows_of(passes.rows, fold)
        blocks = ScaledPenalty.quadratic(penalty.blocks, theta.dtype)
        family, column = model.family_on(rows.y, rows.weight), passes.checks.scales.column[0, :1]
        objective = LinearObjective(family, rows, blocks, free[None], column)
        point = objective.at(theta[None], objective.predictor(theta[None]))
        return last_step(objective, point.gradient, point.curvature)[1]

    def of_fold(fit: tuple[Array, ...]) -> Array:
        return cond(fit[0], lambda: is_finite(*fit[1:]), lambda: fit[0])

    by_fold = solved, theta, passes.weights.indices, free
    return cond(unconfined.any(), lambda: loop_map(of_fold, by_fold), lambda: solved)
