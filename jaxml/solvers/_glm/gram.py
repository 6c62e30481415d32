"""Least squares with any penalty, for every fold and model, from the folds' Gram matrices."""

from functools import partial
from typing import Any

import jax

from jaxml._data.designs import prepend_intercept
from jaxml._data.folds import Blocks
from jaxml._math.arrays import Array, cond, loop_map, namespace, vmap
from jaxml._math.subsets import CholeskyCache
from jaxml._objective.hessians import Hessians
from jaxml._objective.penalty import ScaledPenalty
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.solvers._glm import quadratic, swamped, ties
from jaxml.solvers._glm.optimality import STRICTNESS, Scales, check_optimality
from jaxml.solvers._glm.path import along_path
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.shared_design import GRAM_FLOOR, FoldStatistics, SharedDesign


def solve(problems: Problems, blocks: Blocks | None) -> tuple[FitResults, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    shared, models = SharedDesign(problems, blocks), problems.models
    xp = namespace(problems)
    spreads = swamped.typical_spreads(shared.rows) if swamped.may_be(problems) else None

    def of_chunk(layer: Array, members: Array) -> tuple[FitResults, Array]:
        statistics = shared.statistics(layer, members)
        gram, free = Hessians(statistics.sums.gram, shared.eliminated), statistics.free
        cross, squares = statistics.sums.cross[:, 1:], statistics.sums.squares[:, 1:, None]
        level = xp.sqrt(squares / statistics.total)
        scales = Scales(statistics.total, statistics.column, xp.ones_like(squares), level)
        diagonal, factors = gram.diagonal(cross.shape), CholeskyCache()

        resolved = statistics.resolved
        if spreads is not None:
            resolved = resolved & ~loop_map(lambda a: swamped.is_swamped(a, spreads), gram.matrices)
            free = free & resolved[:, None, None]
        means = cross[..., :1] / statistics.total
        first = prepend_intercept(means, xp.zeros_like(cross[..., 1:])) * free
        # The steps are cheap, so they aim at the tolerance of a fit with small residuals.
        aim = scales.kkt_tolerance(first, squares / 100, STRICTNESS[cross.dtype.itemsize])

        def of_model(_: Array, penalty: ScaledPenalty, start: Array, memory: None) -> Any:
            if penalty.smooth:
                start, gradient = xp.zeros_like(start), -cross
            else:
                gradient = gram.times(start) - cross + penalty.gradient(start)
            problem = Quadratic(gram.times, diagonal, gram, start, gradient, free, factors)
            theta = quadratic.minimize(problem, penalty, aim)
            return xp.where(xp.isfinite(theta), theta, 0), memory, (theta, penalty)

        def violation(fit: tuple[Array, Array, ScaledPenalty]) -> Array:
            theta, slope, penalty = fit
            gradient = slope + penalty.gradient(theta)
            return penalty.violation(theta, gradient, penalty.rates(diagonal))

        scaled = partial(ScaledPenalty.of, unit=statistics.unit)
        theta, penalties = along_path(problems, scaled, of_model, first, None)
        slope = gram.times(theta.swapaxes(0, 1)).swapaxes(0, 1) - cross[None]
        residual = squares[None] + xp.vecdot(theta, slope - cross[None])[..., None]
        tolerance = jax.tree.map(lambda a: a[None], scales).kkt_tolerance(theta, residual)
        unique = xp.ones(theta.shape[:2], bool)
        if not shared.model.penalty.smooth:
            unique = unique & shared.unique(statistics, penalties.ridge.min(axis=0))[None]
        if shared.model.penalty.piecewise_linear:
            geometry = shared.geometry(statistics, ~unique[0], xp.ones_like(statistics.total))
            untied, fits = partial(_untied, geometry), (theta, slope, penalties, tolerance)
            same = theta, slope, unique
            theta, slope, unique = cond(unique.all(), lambda: same, lambda: loop_map(untied, fits))
        violations = vmap(violation, (theta, slope, penalties))
        optimal = check_optimality(violations, tolerance, free[None])
        # An active-set method needs no unique optimum, but only the single route reports a rank.
        smooth = vmap(lambda penalty: xp.asarray(penalty.vanishes()), penalties.unscaled)
        regular = _regular(shared, statistics, penalties, smooth)
        accepted = optimal & regular & unique & resolved[None]
        return shared.results(theta, statistics, xp.ones_like(optimal)), accepted

    size = problems.design.shape[1] * models.stacked.family.outputs
    return shared.by_chunks(of_chunk, models.size * size)


def _untied(
    geometry: ties.Geometry, fit: tuple[Array, Array, ScaledPenalty, Array]
) -> tuple[Array, Array, Array]:
    """One model's optima of least norm, the loss's gradients there, and which were reached."""
    theta, slope, penalty, tolerance = fit
    gradient = slope + penalty.gradient(theta)
    new, reached = ties.least_norm(geometry, penalty, theta, gradient, tolerance)
    return new, slope + geometry.gram.times(new - theta), reached


def _regular(
    shared: SharedDesign, statistics: FoldStatistics, penalties: ScaledPenalty, asked: Array
) -> Array:
    """Which fits' matrices are far from singular, or true for a model that is not `asked`."""
    ridges, grams, free = penalties.ridge[:, :, 0], statistics.sums.gram, statistics.free[:, 0]
    xp, floor = namespace(ridges), GRAM_FLOOR[ridges.dtype.itemsize]

    def of_model(model: tuple[Array, Array, QuadraticBlocks]) -> Array:
        asked, ridge, blocks = model
        whole = grams if (form := blocks.dense()) is None else grams + form[None]
        return cond(
            asked,
            lambda: shared.is_regular(whole, free, ridge, floor),
            lambda: xp.ones(len(grams), bool),
        )

    # What holds for the weakest ridge holds for all.
    safe = of_model((xp.any(asked), ridges.min(axis=0), QuadraticBlocks(penalties.blocks.size)))
    models = asked, ridges, penalties.blocks
    return cond(
        safe.all(), lambda: xp.ones(ridges.shape[:2], bool), lambda: loop_map(of_model, models)
    )
