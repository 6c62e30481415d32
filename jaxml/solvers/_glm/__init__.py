"""The default solver of generalised linear models."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxml._checks import is_traced
from jaxml._runtime.batching import in_chunks, looped, on_cpu
from jaxml._runtime.folds import Blocks, Folds
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import frozen, host, namespace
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
        found = _optima(jax.lax.stop_gradient(work) if is_traced(work) else work, folds)
        if is_traced(work):
            found = dataclasses.replace(found, params=derivative.attach(work, to_device(found)))
        return jax.tree.map(lambda a: namespace(a).repeat(a[:, :, None], seeds, 2), found)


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
