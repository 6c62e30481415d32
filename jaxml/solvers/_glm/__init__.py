"""The default solver of generalised linear models."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxml._checks import is_traced
from jaxml._runtime import devices, memory
from jaxml._runtime.batching import in_chunks, looped, on_cpu
from jaxml._runtime.folds import Blocks, Folds
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host, namespace
from jaxml.model import Solution, Solver, Work
from jaxml.solvers._glm import alone, derivative, direct, leave_one_out, ridge, smooth
from jaxml.solvers._glm.design import Coefficients
from jaxml.solvers._glm.families import Gaussian
from jaxml.solvers._glm.sparse import alone as sparse_alone
from jaxml.solvers._glm.sparse import shared

# Below this many multiplications for one Hessian of every fit, sharing saves less than it costs.
_SMALL = 1e9
_HESSIAN_FLOATS = 2**26
_LARGEST_HESSIAN = 2048


@frozen
class Exact(Solver):
    """Tries the quickest method for the sizes, then solves alone what that did not vouch for."""

    def solve(self, work: Work) -> Solution:
        seeds, folds = work.shape[2], work.folds.exclusions()
        work = to_device(dataclasses.replace(work, folds=folds, keys=work.keys[:0]))
        _require_room(work)
        mesh = devices.current(devices.FITS)
        if mesh is not None and work.shape[0] * work.shape[1] > 1:
            found = _over_devices(work, folds, mesh.size)
        else:
            found = _optima(jax.lax.stop_gradient(work) if is_traced(work) else work, folds)
        if is_traced(work):
            found = dataclasses.replace(found, params=derivative.attach(work, to_device(found)))
        return jax.tree.map(lambda a: namespace(a).repeat(a[:, :, None], seeds, 2), found)


def _require_room(work: Work) -> None:
    x, outputs = work.data.x, work.models.stacked.family.outputs
    (n, d), fits = x.shape, work.shape[0] * work.shape[1]
    results = 3 * fits * (d + 1) * outputs * x.dtype.itemsize
    memory.require_room(results, memory.on_device(), f"Holding {fits:,} fits", memory.FEWER_FITS)
    square = min(n, d, _LARGEST_HESSIAN if work.models.stacked.l1 is not None else d) ** 2
    working = (3 * n * d / devices.row_shards() + 6 * square) * x.dtype.itemsize
    remedy = "Use float32, or a mesh with a 'rows' axis."
    memory.require_room(working, memory.on_device(), f"Fitting {n:,} x {d:,} features", remedy)


def _over_devices(work: Work, folds: Folds, ways: int) -> Solution:
    """Gives each device some of the models, or some of the folds if the models are too few."""
    models, count = work.shape[:2]
    if models >= min(ways, count) or folds.k == folds.n:
        return in_chunks(_some_models, work, models, -(-models // ways))
    layers = to_device(Folds(-folds.masks()[0].astype("int32"), 1))
    found = in_chunks(
        _some_folds, dataclasses.replace(work, folds=layers), count, -(-count // ways)
    )
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found)


@jax.jit
def _some_models(work: Work, indices: jax.Array) -> Solution:
    models = Batch(jax.vmap(work.models.__getitem__)(indices), len(indices))
    return _optima(dataclasses.replace(work, models=models), work.folds)


@jax.jit
def _some_folds(work: Work, indices: jax.Array) -> Solution:
    folds = Folds(work.folds.ids[indices], 1)
    found = _optima(dataclasses.replace(work, folds=folds), folds)
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found)


def _optima(work: Work, folds: Folds) -> Solution:
    method, l1 = _method(work), host(work.models.stacked.l1)
    if method is None:
        found, done = _nothing(work)
    else:
        blocks = () if method is direct.solve else (to_device(folds.blocks()),)
        found, done = host(_quick(method, work, *blocks))
    # Most data never need the programs below, which take longer to compile than the first.
    todo = ~done
    if l1 is not None:
        # Only the smooth solver can tell separation and rank deficiency, which need l1 = 0.
        plain = (l1 == 0).reshape(len(l1), -1).all(axis=1)[:, None] | (done & False)
        if is_traced(todo, plain) or (todo & ~plain).any():
            by_fold = in_chunks(_sparse, (work, *to_device((found, todo & ~plain))), work.shape[1])
            found = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), host(by_fold))
        todo = plain
    if is_traced(todo) or todo.any():
        found = host(_careful(work, *to_device((found, todo))))
    return found


def _method(work: Work) -> Any:
    (models, folds, _), (n, d) = work.shape, work.data.x.shape
    family = work.models.stacked.family
    squares, sparse = isinstance(family, Gaussian), work.models.stacked.l1 is not None
    one_out = work.folds.k == n > 2 and folds == n
    if squares and not sparse and one_out and (d <= n or not work.models.stacked.standardize):
        return leave_one_out.solve
    size = (d + 1) * (1 if squares else family.outputs)
    if d > n or (size > _LARGEST_HESSIAN and (sparse or not squares)):
        return None
    if squares:
        return None if folds == 1 else shared.least_squares if sparse else ridge.solve
    small = on_cpu() and models * folds * n * size**2 <= _SMALL
    apart = small or folds == 1 or models * size**2 > _HESSIAN_FLOATS
    if sparse:
        return None if apart or family.outputs > 1 else shared.likelihood
    return direct.solve if apart else smooth.solve


def _nothing(work: Work) -> tuple[Solution, np.ndarray]:
    shape, x, outputs = work.shape[:2], work.data.x, work.models.stacked.family.shape
    params = Coefficients(*(np.zeros((*shape, *a, *outputs), x.dtype) for a in (x.shape[1:], ())))
    zeros = np.zeros(shape, np.int32)
    return Solution(params, zeros, zeros, None, rank=zeros), np.zeros(shape, bool)


@functools.partial(jax.jit, static_argnums=0)
@exact_matmul
def _quick(method: Any, work: Work, *blocks: Blocks) -> tuple[Solution, jax.Array]:
    return looped(method)(work, *blocks)


@jax.jit
@exact_matmul
def _careful(work: Work, found: Solution, todo: jax.Array) -> Solution:
    return looped(alone.complete)(work, found, todo)


@jax.jit
@exact_matmul
def _sparse(shared: tuple[Work, Solution, jax.Array], folds: jax.Array) -> Solution:
    return looped(sparse_alone.complete)(*shared, folds)
