"""The default solver of linear models, on the host, on one device or over a mesh."""

import dataclasses

import jax
import numpy as np

from jaxml._core.contracts import Solution, Solver, Work
from jaxml._data.designs import Dense
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace, on_host, stop_gradient
from jaxml._programs import jit
from jaxml._runtime import devices
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import Batch, frozen, host
from jaxml.solvers._glm import derivative, routes
from jaxml.solvers._glm.problem import Found, Linear, Problems


@frozen
class Exact(Solver):
    """Finds each fit's optimum, which no seed changes, and differentiates it implicitly."""

    portable = True

    def solve(self, work: Work) -> Solution:
        seeds, folds, bound = work.shape[2], work.folds.exclusions(), work.models.stacked
        one = np.ones(1, work.data.weight.dtype)
        penalties = host(Batch(bound.shrinkage, work.models.size))
        confined = not is_traced(penalties) and all(
            np.all(penalties[index].confines()) for index in range(penalties.size)
        )
        options = bound.standardize, bound.intercept, confined
        models = Linear(bound.family, bound.shrinkage, one, one, *options)
        data = dataclasses.replace(work.data, x=Dense(work.data.x))
        problems = stop_gradient(Problems(Batch(models, work.models.size), data, folds))
        problems = problems if on_host(problems) else to_device(problems)
        routes.require_room(problems)
        params, status, steps, rank = self.optima(problems, folds)
        found = Solution(params, status, steps, None, rank=rank)
        if is_traced(work):
            work = dataclasses.replace(work, folds=folds, keys=work.keys[:0])
            found = dataclasses.replace(found, params=derivative.attach(*to_device((work, found))))
        return jax.tree.map(lambda a: namespace(a).repeat(a[:, :, None], seeds, 2), found)

    def optima(self, problems: Problems, folds: Folds) -> Found:
        """Gives each device of a mesh some of the models, or some folds if those are too few."""
        mesh, models = devices.current(devices.FITS), problems.models.size
        if mesh is None or models * len(folds) == 1:
            return routes.optima(problems, folds)
        if models >= min(mesh.size, len(folds)) or folds.k == folds.n:
            return in_chunks(_some_models, problems, models, -(-models // mesh.size))
        layers = to_device(Folds(-folds.masks()[0].astype("int32"), 1))
        problems = dataclasses.replace(problems, folds=layers)
        return _transposed(
            in_chunks(_some_folds, problems, len(folds), -(-len(folds) // mesh.size))
        )


def _transposed(found: Found) -> Found:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found)


@jit
def _some_models(problems: Problems, indices: jax.Array) -> Found:
    models = Batch(jax.vmap(problems.models.__getitem__)(indices), len(indices))
    return routes.optima(dataclasses.replace(problems, models=models), problems.folds)


@jit
def _some_folds(problems: Problems, indices: jax.Array) -> Found:
    folds = Folds(problems.folds.ids[indices], 1)
    return _transposed(routes.optima(dataclasses.replace(problems, folds=folds), folds))
