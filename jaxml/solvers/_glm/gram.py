"""Least squares with any penalty, for every fold and model, from the folds' Gram matrices."""

import functools
from typing import Any

import jax

from jaxml._data.designs import with_first
from jaxml._data.folds import Blocks
from jaxml._math.arrays import Array, cond, loop_map, namespace, vmap
from jaxml._math.subsets import Factors
from jaxml.solvers._glm import quadratic, ties
from jaxml.solvers._glm.hessians import Hessians
from jaxml.solvers._glm.optimality import STRICTNESS, Scales, check_optimality
from jaxml.solvers._glm.path import along_path
from jaxml.solvers._glm.pool import GRAM_FLOOR, Pool, Training
from jaxml.solvers._glm.problem import Found, Problems
from jaxml.solvers._glm.quadratic import Quadratic
from jaxml.solvers._glm.shrinkage import Shrinkage


def solve(problems: Problems, blocks: Blocks) -> tuple[Found, Array]:
    """The fits, shape `(models, folds)`, and which of them are accepted."""
    pool, models = Pool(problems, blocks), problems.models
    xp = namespace(problems)

    def of_chunk(layer: Array, members: Array) -> tuple[Found, Array]:
        training = pool.training(layer, members)
        gram, free = Hessians(training.sums.gram), training.free
        cross, squares = training.sums.cross[:, 1:], training.sums.squares[:, 1:, None]
        scales = Scales(
            training.total,
            training.column,
            xp.ones_like(squares),
            xp.sqrt(squares / training.total),
        )
        diagonal, factors = gram.diagonal(cross.shape), Factors()

        # The steps are cheap, so they aim at what a fit with small residuals would be allowed.
        first = with_first(cross[..., :1] / training.total, xp.zeros_like(cross[..., 1:])) * free
        aim = scales.allowance(first, squares / 100, STRICTNESS[cross.dtype.itemsize])

        def of_model(_: Array, shrinkage: Shrinkage, start: Array, memory: None) -> Any:
            if shrinkage.smooth:
                start, gradient = xp.zeros_like(start), -cross
            else:
                gradient = gram.times(start) - cross + shrinkage.gradient(start)
            problem = Quadratic(gram.times, diagonal, gram, start, gradient, free, factors)
            theta = quadratic.minimize(problem, shrinkage, aim)
            return xp.where(xp.isfinite(theta), theta, 0), memory, (theta, shrinkage)

        def shrinkage_of(index: Array) -> Shrinkage:
            return Shrinkage.of(models[index], training.unit)

        def violation(fit: tuple[Array, Array, Shrinkage]) -> Array:
            theta, slope, shrinkage = fit
            gradient = slope + shrinkage.gradient(theta)
            return shrinkage.violation(theta, gradient, shrinkage.rates(diagonal))

        work = (gram.matrices.size, first.shape[-1]) if pool.model.penalty.smooth else None
        theta, shrinkages = along_path(problems, shrinkage_of, of_model, first, None, work=work)
        slope = gram.times(theta.swapaxes(0, 1)).swapaxes(0, 1) - cross[None]
        residual = squares[None] + xp.vecdot(theta, slope - cross[None])[..., None]
        allowance = jax.tree.map(lambda a: a[None], scales).allowance(theta, residual)
        unique = xp.ones(len(members), bool)
        if not pool.model.penalty.smooth:
            unique = pool.unique(training, shrinkages.ridge.min(axis=0))
        if pool.model.penalty.piecewise_linear:
            geometry, fits = (
                pool.geometry(training, ~unique, xp.ones_like(training.total)),
                (theta, slope, shrinkages, allowance),
            )
            theta, slope = cond(
                unique.all(),
                lambda: fits[:2],
                lambda: loop_map(functools.partial(_untied, geometry), fits),
            )
            unique = xp.ones_like(unique)
        optimal = check_optimality(
            vmap(violation, (theta, slope, shrinkages)), allowance, free[None]
        )
        # An active-set method needs no unique optimum, but only the single route reports a rank.
        smooth = vmap(lambda penalty: xp.asarray(penalty.vanishes()), shrinkages.penalty)
        regular = _regular(pool, training, shrinkages, smooth)
        accepted = optimal & regular & (training.resolved & unique)[None]
        return pool.found(theta, training, xp.ones_like(optimal)), accepted

    size = problems.design.shape[1] * models.stacked.family.outputs
    return pool.by_chunks(of_chunk, models.size * size)


def _untied(
    geometry: ties.Geometry, fit: tuple[Array, Array, Shrinkage, Array]
) -> tuple[Array, Array]:
    """One model's optima of least norm, and the loss's gradients there."""
    theta, slope, shrinkage, tolerance = fit
    gradient = slope + shrinkage.gradient(theta)
    new, sound = ties.least_norm(geometry, shrinkage, theta, gradient, tolerance)
    new = namespace(new).where(sound[:, None, None], new, theta)
    return new, slope + geometry.gram.times(new - theta)


def _regular(pool: Pool, training: Training, shrinkages: Shrinkage, asked: Array) -> Array:
    """Which fits' matrices are far from singular, or true for a model that is not `asked`."""
    ridges, forms = shrinkages.ridge[:, :, 0], shrinkages.form
    xp, floor = namespace(ridges), GRAM_FLOOR[ridges.dtype.itemsize]

    def of_fold(item: tuple[Array, Array, Array]) -> Array:
        gram, free, ridges = item

        def test(model: tuple[Array, Array, Array | None]) -> Array:
            asked, ridge, form = model
            whole = gram if form is None else gram + form
            return cond(asked, lambda: pool.is_regular(whole, free, ridge, floor), lambda: ~asked)

        # What holds for the weakest ridge holds for all.
        safe = test((asked.any(), ridges.min(axis=0), None))
        return cond(
            safe, lambda: xp.ones_like(asked), lambda: loop_map(test, (asked, ridges, forms))
        )

    return loop_map(of_fold, (training.sums.gram, training.free[:, 0], ridges.swapaxes(0, 1))).T
