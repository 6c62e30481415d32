"""The default solver of generalised linear models."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxml._checks import is_traced
from jaxml._runtime.batching import looped, on_cpu
from jaxml._runtime.folds import Blocks
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import frozen, host, namespace
from jaxml.model import Solution, Solver, Work
from jaxml.solvers._glm import alone, direct, ridge, smooth
from jaxml.solvers._glm.design import Coefficients
from jaxml.solvers._glm.families import Gaussian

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
        method = _method(work)
        if method is None:
            found, done = _nothing(work)
        else:
            blocks = () if method is direct.solve else (to_device(folds.blocks()),)
            found, done = host(_quick(method, work, *blocks))
        # Most data never need the second program, which takes longer to compile than the first.
        if is_traced(done) or not done.all():
            found = host(_careful(work, *to_device((found, ~done))))
        return jax.tree.map(lambda a: namespace(a).repeat(a[:, :, None], seeds, 2), found)


def _method(work: Work) -> Any:
    (models, folds, _), (n, d) = work.shape, work.data.x.shape
    family = work.models.stacked.family
    if d > n:
        return None
    if isinstance(family, Gaussian):
        return ridge.solve if folds > 1 else None
    size = (d + 1) * family.outputs
    if size > _LARGEST_HESSIAN:
        return None
    small = on_cpu() and models * folds * n * size**2 <= _SMALL
    return (
        direct.solve if small or folds == 1 or models * size**2 > _HESSIAN_FLOATS else smooth.solve
    )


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
