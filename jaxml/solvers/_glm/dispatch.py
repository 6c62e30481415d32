"""Chooses where a batch of fits runs: on NumPy, beside one device or several, or traced whole."""

import dataclasses

import jax

from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, Mode, on_host, running, vmap
from jaxml._programs import jit, transforming
from jaxml._runtime import devices, placement
from jaxml._runtime.batching import in_chunks, on_each_device
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, host, transposed
from jaxml.solvers._glm import routes
from jaxml.solvers._glm.problem import FitResults, Problems


def optima(problems: Problems, folds: Folds) -> FitResults:
    """Gives each device of a mesh some of the models, or some folds if those are too few."""
    ways, models = devices.count(devices.FITS), problems.models.size
    assert folds.counts is None or (ways == 1 and on_host(problems)), "Only the host takes counts."
    if ways == 1 or models * len(folds) == 1:
        return _placed(problems, folds)
    by_model = models >= min(ways, len(folds)) or folds.k == folds.n
    if not by_model:
        problems = dataclasses.replace(problems, folds=Folds(-folds.masks()[0].astype("int32"), 1))
    share, count = (_some_models, models) if by_model else (_some_folds, len(folds))
    if _loops_on_host(problems):
        fits = on_each_device(share, problems, count)
    else:
        routes.require_room(problems := to_device(problems))
        fits = in_chunks(_COMPILED[share], problems, count, -(-count // ways))
    return fits if by_model else transposed(fits)


def _loops_on_host(problems: Problems) -> bool:
    """Whether the values are known, as they are under `grad` alone, and NumPy can take the steps.

    The hosts of several processes might round differently, and then wait for different passes.
    """
    mesh = devices.current()
    if mesh is not None and (mesh.is_multi_process or transforming()):
        return False
    return problems.models.stacked.penalty.portable and not is_traced(problems)


def _placed(problems: Problems, folds: Folds) -> FitResults:
    if not _loops_on_host(problems):
        routes.require_room(problems := to_device(problems))
        return routes.optima(problems, folds)
    with jax.core.eval_context():
        data, (models, folds) = problems.data, host((problems.models, folds))
        stays = folds.counts is not None or placement.suits_host(data, models.size * len(folds))
        if models.stacked.family.portable and stays:
            problems, mode = Problems(models, host(data), folds, problems.unconfined), Mode.NUMPY
        else:
            x, (rows, ids) = (
                data.x,
                placement.resident((dataclasses.replace(data, x=None), folds.ids)),
            )
            data = dataclasses.replace(rows, x=placement.resident(x, rows=folds.n))
            problems = Problems(models, data, Folds(ids, folds.k), problems.unconfined)
            mode = Mode.BESIDE_DEVICE
        routes.require_room(problems)
        with running(mode):
            return exact_matmul(routes.optima)(problems, folds)


def _some_models(problems: Problems, indices: Array) -> FitResults:
    models = Batch(vmap(problems.models.__getitem__, indices), len(indices))
    return _placed(dataclasses.replace(problems, models=models), problems.folds)


def _some_folds(problems: Problems, indices: Array) -> FitResults:
    folds = Folds(problems.folds.ids[indices], 1)
    return transposed(_placed(dataclasses.replace(problems, folds=folds), folds))


_COMPILED = {share: jit(share) for share in (_some_models, _some_folds)}
