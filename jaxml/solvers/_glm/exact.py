"""The default solver of generalised linear models, on one device or over a mesh."""

import dataclasses

import jax

from jaxml._core.contracts import Solution, Solver, Work
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._programs import jit
from jaxml._runtime import devices
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import Batch, frozen
from jaxml.solvers._glm import derivative
from jaxml.solvers._glm.optima import optima, transposed
from jaxml.solvers._glm.sizes import require_room


@frozen
class Exact(Solver):
    """Finds each fit's optimum, which no seed changes, and differentiates it implicitly."""

    def solve(self, work: Work) -> Solution:
        seeds, folds = work.shape[2], work.folds.exclusions()
        work = to_device(dataclasses.replace(work, folds=folds, keys=work.keys[:0]))
        require_room(work)
        mesh = devices.current(devices.FITS)
        if mesh is not None and work.shape[0] * work.shape[1] > 1:
            found = _over_devices(work, folds, mesh.size)
        else:
            found = optima(jax.lax.stop_gradient(work) if is_traced(work) else work, folds)
        if is_traced(work):
            found = dataclasses.replace(found, params=derivative.attach(work, to_device(found)))
        return jax.tree.map(lambda a: namespace(a).repeat(a[:, :, None], seeds, 2), found)


def _over_devices(work: Work, folds: Folds, ways: int) -> Solution:
    """Gives each device some of the models, or some of the folds if the models are too few."""
    models, count = work.shape[:2]
    if models >= min(ways, count) or folds.k == folds.n:
        return in_chunks(_some_models, work, models, -(-models // ways))
    layers = to_device(Folds(-folds.masks()[0].astype("int32"), 1))
    work = dataclasses.replace(work, folds=layers)
    return transposed(in_chunks(_some_folds, work, count, -(-count // ways)))


@jit
def _some_models(work: Work, indices: jax.Array) -> Solution:
    models = Batch(jax.vmap(work.models.__getitem__)(indices), len(indices))
    return optima(dataclasses.replace(work, models=models), work.folds)


@jit
def _some_folds(work: Work, indices: jax.Array) -> Solution:
    folds = Folds(work.folds.ids[indices], 1)
    return transposed(optima(dataclasses.replace(work, folds=folds), folds))
