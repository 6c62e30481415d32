"""Solves a family of which neither the units nor the convexity are known.

The routes take the linear predictor for a logit or a logarithm, and start folds from each other's
solutions. So the loss is first put in such units, and they get it only if it is convex.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status, usable
from jaxml._data.designs import prepend_intercept
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._objective.linear import to_user
from jaxml._objective.rows import Rows
from jaxml._programs import jit
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host
from jaxml.families._custom import total_loss
from jaxml.families._family import Family, inherited
from jaxml.solvers import default_solver
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._lockstep import Lockstep

_REACH = 2.0 ** np.arange(-3, 11)
_PROBES = np.concatenate([-_REACH, [0], _REACH])


class Units(NamedTuple):
    """A loss is a function of `(z - level) / width`, times `height`."""

    level: Array
    width: Array
    height: Array


@frozen
class _InUnits(Family):
    """A family whose linear predictor and loss are measured in its own `units`."""

    convex = False
    family: Family
    units: Units

    kind = inherited("kind")

    def loss(self, z: Array, y: Array) -> Array:
        level, width, height = self.units
        return self.family.loss(level + width * z, y) / height

    def slope(self, z: Array, y: Array) -> Array:
        level, width, height = self.units
        return self.family.slope(level + width * z, y) * (width / height)

    def curvature(self, z: Array, y: Array) -> Array:
        level, width, height = self.units
        return self.family.curvature(level + width * z, y) * (width / height * width)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return jnp.zeros(1, weight.dtype)


@frozen
class _InNaturalUnits(Exact):
    portable = False
    units: Units

    def optima(self, problems: Problems, folds: Folds) -> FitResults:
        (level, width, _), data = self.units, problems.data
        units, models = jax.tree.map(lambda a: a[None], self.units), problems.models.stacked
        family, gain = _InUnits(models.family, units), 1 / units.height
        models = dataclasses.replace(models, family=family, stretch=units.width, gain=gain)
        if data.offset is not None:
            data = dataclasses.replace(data, offset=host(data.offset) / width)
        batch = Batch(models, problems.models.size)
        problems = dataclasses.replace(problems, models=batch, data=data)
        fits = super().optima(problems, folds)
        coef, intercept = fits.params
        return fits._replace(params=Coefficients(width * coef, level + width * intercept))


@frozen
class Rescaled(Exact):
    """Gives a convex loss to the engine, and all that it cannot do to Newton's method."""

    portable = False

    def solve(self, work: Work) -> Solution:
        model = work.models.stacked.linear
        if model.family.outputs > 1:  # Outputs have different units, and seldom a convex loss.
            return _one_by_one(work) if model.penalty.smooth else Exact().solve(work)
        units, convex = host(_survey(to_device(work)))
        engine = _InNaturalUnits(units)
        if not model.penalty.smooth:
            solution = engine.solve(work)
            status = namespace(solution, convex).where(convex, solution.status, int(Status.STALLED))
            return dataclasses.replace(solution, status=status)
        if is_traced(work, convex) or not convex:
            return _one_by_one(work)
        solution = engine.solve(work)
        sound = usable(solution.status) | (solution.status == int(Status.NO_OPTIMUM))
        if sound.all():
            return solution

        def merge(first: Array, second: Array) -> Array:
            return np.where(sound.reshape(sound.shape + (1,) * (first.ndim - 3)), first, second)

        return jax.tree.map(merge, dataclasses.replace(solution, rank=None), _one_by_one(work))


@jit
@exact_matmul
def _survey(work: Work) -> tuple[Units, Array]:
    """The first model's natural units, and whether every model's loss is convex in every row.

    All rows take part, but the optimum of a convex loss depends on nothing that is found here.
    """
    models, data = jax.lax.stop_gradient((work.models, work.data))
    first, share = models[0].linear, data.weight / data.weight.sum()
    family, counts = first.family, data.weight > 0
    _, y, offset, _ = Rows.of(data.x, data).masked()
    level = first.intercept * family.start(y, share, offset)[0]
    z = level + offset

    def mean(values: Array) -> Array:
        return jnp.sum(jnp.where(counts, share * jnp.abs(values.ravel()), 0))

    curvatures, third = jax.jvp(lambda z: family.curvature(z, y), (z,), (jnp.ones_like(z),))
    curvature = mean(curvatures)
    # The nearer of a typical row's own optimum and the point where its curvature has changed.
    width = jnp.fmin(mean(family.slope(z, y)) / curvature, curvature / mean(third))
    height = curvature * width * width

    def convex_at(probe: Array) -> Array:
        bends = models.map(lambda model: model.family.curvature(z + probe * width, y).ravel())
        return ~jnp.any(counts[None] & (bends < -1e-4 * curvature))

    convex = jax.lax.map(convex_at, _PROBES.astype(z.dtype)).all()
    return Units(level, width, height), convex & (height > 0) & (height < jnp.inf)


def _one_by_one(work: Work) -> Solution:
    size = (work.data.x.shape[1] + 1) * work.models.stacked.family.outputs
    solver = Lockstep(default_solver(size))  # type: ignore[arg-type]
    models = Batch(dataclasses.replace(work.models.stacked, solver=solver), work.models.size)
    solution = host(solver.solve(dataclasses.replace(work, models=models)))
    return Solution(solution.params, solution.status, solution.steps, None)


def first_coefficients(family: Family, data: Data, intercept: bool) -> Coefficients:
    """The best constant or, if its loss is less, least squares on the first column of `y`."""
    family, data = jax.lax.stop_gradient((family, data))
    share, scaling = data.weight / data.weight.sum(), data.x.moments(data.weight, intercept)
    rows = Rows.standardized(data.masked(), scaling)
    y, offset = rows.y, rows.offset
    level = intercept * family.start(y, share, offset)
    if family.shape:
        return Coefficients(jnp.zeros((data.x.shape[1], *family.shape), level.dtype), level)

    def times(slopes: Array) -> Array:
        return rows.times(prepend_intercept(0, slopes))

    def sums(values: Array) -> Array:
        return rows.transpose_times(share * values)[1:]

    target = jnp.where(share > 0, y[0] - offset[0], 0)
    mean = intercept * (target @ share)
    unit = jnp.abs(target - mean).max()
    moments = sums((target - mean) / unit)
    slopes = unit * cg(lambda v: sums(times(v)), moments, maxiter=100)[0]
    line, constant = (times(slopes) + mean)[None], level[None]
    of_line, of_constant = (total_loss(family, z + offset, y, share) for z in (line, constant))
    better = of_line < of_constant
    theta = prepend_intercept(jnp.where(better, mean, level[0]), jnp.where(better, slopes, 0))
    return to_user(theta[None], scaling.center, scaling.factor, ())
