"""Solves a user's own family.

The shared solvers take the linear predictor for a logit or a logarithm, and start folds from each
other's solutions. So the loss is first put in such units, and they get it only if it is convex.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Solution, Solver, Work
from jaxml._core.status import Status, usable
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._programs import jit
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host
from jaxml.solvers import default_solver
from jaxml.solvers._glm.design import Coefficients, rows_last
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.families import Family
from jaxml.solvers._glm.own import Own

_REACH = 2.0 ** np.arange(-3, 11)
_PROBES = np.concatenate([-_REACH, [0], _REACH])


@frozen
class Units(Family):
    """A family as a function of `(z - level) / width`, with its loss divided by `height`."""

    takes_zeros = False
    family: Own
    level: Any
    width: Any
    height: Any

    @property
    def kind(self) -> Any:  # type: ignore[override]
        return self.family.kind

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return self.family.loss(self.level + self.width * z, y) / self.height

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return self.family.slope(self.level + self.width * z, y) * (self.width / self.height)


@frozen
class Rescaled(Solver):
    """Gives a convex loss to the shared solvers, and all that they cannot do to Newton's method."""

    def solve(self, work: Work) -> Solution:
        units, convex = host(_survey(to_device(work)))
        if work.models.stacked.l1 is not None:
            found = _shared(work, units)
            status = namespace(found, convex).where(convex, found.status, int(Status.STALLED))
            return dataclasses.replace(found, status=status)
        if is_traced(work, convex) or not convex:
            return _one_by_one(work)
        found = _shared(work, units)
        sound = usable(found.status) | (found.status == int(Status.NO_OPTIMUM))
        if sound.all():
            return found

        def merge(first: Any, second: Any) -> Any:
            return np.where(sound.reshape(sound.shape + (1,) * (first.ndim - 3)), first, second)

        return jax.tree.map(merge, dataclasses.replace(found, rank=None), _one_by_one(work))


@jit
@exact_matmul
def _survey(work: Work) -> tuple[Units, jax.Array]:
    """The first model's natural units, and whether every model's loss is convex in every row.

    All rows take part, but the optimum of a convex loss depends on nothing that is found here.
    """
    models, data = jax.lax.stop_gradient((work.models, work.data))
    first, share = models[0], data.weight / data.weight.sum()
    family, counts = first.family, data.weight > 0
    y, offset = rows_last(data, family)
    level = first.intercept * family.baseline(y, share, offset)[0]
    z = level + offset

    def mean(values: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(counts, share * jnp.abs(values.ravel()), 0))

    curvature, bend = jax.jvp(lambda z: family.curvature(z, y), (z,), (jnp.ones_like(z),))
    stiffness = mean(curvature)
    # The nearer of a typical row's own optimum and the point where its curvature has changed.
    width = jnp.fmin(mean(family.slope(z, y)) / stiffness, stiffness / mean(bend))
    height = stiffness * width * width

    def convex_at(probe: jax.Array) -> jax.Array:
        found = models.map(lambda model: model.family.curvature(z + probe * width, y).ravel())
        return ~jnp.any(counts[None] & (found < -1e-4 * stiffness))

    convex = jax.lax.map(convex_at, _PROBES.astype(z.dtype)).all()
    return Units(None, level, width, height), convex & (height > 0) & (height < jnp.inf)  # type: ignore[arg-type]


def _shared(work: Work, units: Units) -> Solution:
    models, data, width = work.models.stacked, work.data, units.width
    stacked = dataclasses.replace(
        models,
        family=dataclasses.replace(jax.tree.map(lambda a: a[None], units), family=models.family),
        l2=models.l2 * (width / units.height * width),
        l1=None if models.l1 is None else models.l1 * (width / units.height),
        solver=Exact(),
        init=None,
    )
    data = dataclasses.replace(data, offset=None if data.offset is None else data.offset / width)
    work = dataclasses.replace(work, models=Batch(stacked, work.models.size), data=data)
    found = host(Exact().solve(work))
    params = Coefficients(width * found.params.coef, units.level + width * found.params.intercept)
    return Solution(params, found.status, found.steps, None, rank=found.rank)


def _one_by_one(work: Work) -> Solution:
    solver = default_solver(work.data.x.shape[1] + 1)
    models = Batch(dataclasses.replace(work.models.stacked, solver=solver), work.models.size)
    found = host(solver.solve(dataclasses.replace(work, models=models)))
    return Solution(found.params, found.status, found.steps, None)
