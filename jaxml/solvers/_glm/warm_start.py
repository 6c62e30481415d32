"""Each model's rough solution, with its Hessian: where the folds set out from."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.status import Status
from jaxml._data.designs import prepend_intercept
from jaxml._math import linalg
from jaxml._math.arrays import Array, compiling, cond, namespace
from jaxml._math.row_passes import row_map, row_sum, row_sum_and_map
from jaxml._math.rows import Block, take_rows
from jaxml._objective.hessians import Curvature, Hessians
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml._runtime.trees import host
from jaxml.solvers._glm import newton, pooled, quadratic
from jaxml.solvers._glm.hessians import LARGEST_WHOLE, anchored, without_shift
from jaxml.solvers._glm.newton import Move, Proposal
from jaxml.solvers._glm.optimality import Scales
from jaxml.solvers._glm.path import along_path
from jaxml.solvers._glm.pooled import Spectrum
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
# A sample has this many rows for each coefficient if their mean curvature is at least the second
# number, and more in proportion if it is less. The folds then take about one more pass.
_ROWS_PER_TERM, _AMPLE_CURVATURE = 200, 0.2
_LEAST_SAMPLE = 10_000
# A sample must save this factor in rows, and may be short of those that it needs by as much.
_LEEWAY = 4
# A sample whose Hessian takes fewer multiplications than this comes from a device to the host.
_SMALL_SAMPLE = 2**29


class _Cache(NamedTuple):
    """The last Hessian, and the rows' curvatures that gave it, over the sum of those."""

    profile: Array
    matrices: Array
    mass: Array


@row_sum_and_map
def _profile(curvature: Array, weight: Array, last: Array) -> tuple[tuple[Array, Array], Array]:
    """The sum of the curvatures and how much their shares of it have changed, and those shares."""
    mass = (weighted := curvature * weight[None]).sum()
    profile = weighted / mass
    return (mass, abs(profile - last).sum()), profile


def solve(
    shared: SharedDesign,
    typical: FoldStatistics,
    rows: Rows,
    curvature: Array,
    spectrum: Spectrum | None,
) -> tuple[Array, Array]:
    """Solves on a sample that stands for all the rows, if there is one, and else on them.

    Given the folds' mean `curvature` with no columns, it gives coefficients of shape
    `(models, 1, outputs, p)`, and the matrices of the loss's `Hessians` or, given a `spectrum`,
    their `pooled.moments`.
    """
    n, p = rows.design.shape
    size = np.inf if compiling() else _sample_size(p, curvature.min())
    while _LEEWAY * size <= n:
        edges = np.arange(int(size) + 1) * n // int(size)
        index = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        sample = _sampled(rows, index.astype(np.int32))
        numbers = sum(leaf.size for leaf in jax.tree.leaves(sample))
        if shared.model.family.portable and numbers * p <= _SMALL_SAMPLE:
            sample = host(sample)
        gram, effective = _gram_and_count(sample)
        if not _are_alike(gram, typical.sums.gram[0]):
            break
        starts, matrices = _along_path(shared, typical, sample, spectrum)
        needed = _sample_size(p, matrices[:, :, 0, 0].min() / typical.total.min())
        if needed <= _LEEWAY * effective:
            return starts, matrices
        size *= 2 ** np.ceil(np.log2(needed / effective))
    return _along_path(shared, typical, rows, spectrum)


def _sample_size(p: int, curvature: Array) -> float:
    """One of a few sizes, since a device compiles for each. It is NaN if the curvature is."""
    doublings = np.ceil(np.log2(np.maximum(_AMPLE_CURVATURE / curvature, 1)))
    return max(_ROWS_PER_TERM * p, _LEAST_SAMPLE) * 2 ** float(doublings)


@row_map
def _sampled(rows: Rows, index: Array) -> Rows:
    def take(array: Array, axis: int = 0) -> Array:
        return take_rows(array.T, index).T if axis else take_rows(array, index)

    return rows.block(Block(take, take))


@row_sum
def _gram_and_count(rows: Rows) -> tuple[Array, Array]:
    """The Gram matrix, and how many rows of equal weight would tell as much."""
    share = rows.weight / rows.weight.sum()
    return rows.design.gram(share), 1 / (share**2).sum()


def _are_alike(sample: Array, whole: Array) -> bool:
    """Whether two Gram matrices, for a unit of weight, agree to a factor of 2 in all directions."""
    whole = whole / whole[0, 0]
    jitter = np.diag(1e-4 * whole.diagonal() + (whole.diagonal() == 0))
    return linalg.are_within(sample + jitter, whole + jitter, 2)


def _along_path(
    shared: SharedDesign, typical: FoldStatistics, rows: Rows, spectrum: Spectrum | None
) -> tuple[Array, Array]:
    """Newton's method along the path, with the total weight and the columns of a typical fold."""
    problems, model = shared.problems, shared.model
    xp, outputs, (n, p) = namespace(problems), model.family.outputs, rows.design.shape
    rows = rows.scaled(typical.total[0, 0, 0] / rows.total())
    free = xp.broadcast_to(typical.free, (1, outputs, p))
    by_output = outputs > 1 and outputs * p > LARGEST_WHOLE
    baseline = prepend_intercept(1, xp.zeros((1, outputs, p - 1), rows.weight.dtype))
    baseline = baseline * rows.start(model, rows.weight)[None, :, None]

    def refreshed(cache: _Cache, curvature: Curvature, objective: LinearObjective) -> _Cache:
        (mass, change), profile = _profile(curvature.diagonal, rows.weight, cache.profile)

        def anew() -> _Cache:
            if spectrum is not None:
                return _Cache(profile, pooled.moments(rows, curvature.diagonal) / mass, mass)
            hessian = anchored(curvature.hessian(rows, by_output), objective)
            return _Cache(profile, hessian.matrices / mass, mass)

        fresh = change < _STALE * (rows.design.per_row > _SHORT_ROW and spectrum is None)
        return cond(fresh, lambda: cache._replace(mass=mass), anew)

    def of_model(index: Array, penalty: ScaledPenalty, start: Array, cache: _Cache) -> Any:
        family = problems.models[index].family_on(rows.y, rows.weight)
        objective = LinearObjective(family, rows, penalty, free, typical.column)

        def propose(point: Evaluation, cache: _Cache) -> Proposal:
            cache = refreshed(cache, point.curvature, objective)
            hessian = Hessians(cache.mass * cache.matrices)
            if spectrum is not None:
                inverses = spectrum.inverses(hessian.matrices, penalty.ridge[0, 0])
                downhill = -without_shift(point.gradient, family)
                step = without_shift(spectrum.solve(inverses[None], downhill), family)
                move = Move.of(objective, step, point.z)
                return Proposal(point.theta + step, move, newton.status_of(), cache)
            problem = Quadratic.of(hessian, point.theta, point.gradient, free)
            tolerance: Array | float = 0  # A smooth penalty's step is exact.
            if not penalty.smooth:
                tolerance = Scales.at(objective, point).kkt_tolerance(point.theta, point.squares)
            theta = without_shift(quadratic.minimize(problem, penalty, tolerance), objective.family)
            step = theta - point.theta
            move = Move.of(objective, step, point.z)
            near = (step * hessian.times(step)).sum() < _NEAR**2 * cache.mass
            near &= move.reach < _NEAREST
            return Proposal(theta, move, newton.status_of((near, Status.CONVERGED)), cache)

        limit = _MAX_STEPS_BY_OUTPUT if by_output else _MAX_STEPS
        last = newton.minimize(objective, propose, start, cache, limit)
        theta = xp.where(last.status <= int(Status.STEP_LIMIT), last.theta, baseline)
        return theta, last.memory, (theta, last.memory.mass * last.memory.matrices)

    shape = (outputs, p, p) if by_output else (1, outputs * p, outputs * p)
    shape = shape if spectrum is None else (outputs, 1, p)
    blank = _Cache(*(xp.full(s, np.nan, rows.weight.dtype) for s in ((outputs, n), shape, ())))
    scaled = partial(ScaledPenalty.of, unit=typical.unit)
    return along_path(problems, scaled, of_model, baseline, blank)
