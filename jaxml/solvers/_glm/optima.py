"""Tries the quickest method for the sizes, then solves alone what that did not vouch for."""

from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Solution, Work
from jaxml._data.folds import Blocks, Folds
from jaxml._input.checks import is_traced
from jaxml._programs import jit, transforming
from jaxml._runtime.batching import in_chunks, looped
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import host
from jaxml.solvers._glm import alone, direct
from jaxml.solvers._glm.design import Coefficients
from jaxml.solvers._glm.sizes import quickest_method
from jaxml.solvers._glm.sparse import alone as sparse_alone

# Each part copies all the results.
_MOST_PARTS = 64


def optima(work: Work, folds: Folds) -> Solution:
    """Every fit, shape `(models, folds)`. `folds` is `work.folds`, on the host if it can be."""
    method, l1 = quickest_method(work), host(work.models.stacked.l1)
    if method is None:
        found, done = _nothing(work)
    else:
        blocks = () if method is direct.solve else (to_device(folds.blocks()),)
        found, done = host(_quick(method, work, *blocks))
    # Most data never need the programs below, which take longer to compile than the first.
    todo = ~done
    if l1 is not None:
        # Only the smooth solver can tell separation and rank deficiency, which need l1 = 0.
        plain = (l1 == 0).reshape(len(l1), -1).all(axis=1)[:, None] | np.zeros(done.shape, bool)
        if is_traced(todo, plain) or (todo & ~plain).any():
            by_fold = in_chunks(_sparse, (work, *to_device((found, todo & ~plain))), work.shape[1])
            found = transposed(host(by_fold))
        todo = plain
    for some in _in_parts(todo):
        found = host(_careful(work, *to_device((found, some))))
    return found


def _in_parts(todo: Any) -> list[Any]:
    """Divides the fits that remain by fold, so that an interrupt leaves little work running."""
    if is_traced(todo) or transforming():
        return [todo] if is_traced(todo) or todo.any() else []
    rank = np.cumsum(todo.any(axis=0)) - 1
    count = min(rank[-1] + 1, _MOST_PARTS)
    return [todo & (rank % count == part)[None] for part in range(count)]


def transposed(found: Solution) -> Solution:
    """Turns fits of shape `(folds, models)` into `(models, folds)`, or back."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found)


def _nothing(work: Work) -> tuple[Solution, np.ndarray]:
    shape, x, outputs = work.shape[:2], work.data.x, work.models.stacked.family.shape
    params = Coefficients(*(np.zeros((*shape, *a, *outputs), x.dtype) for a in (x.shape[1:], ())))
    zeros = np.zeros(shape, np.int32)
    return Solution(params, zeros, zeros, None, rank=zeros), np.zeros(shape, bool)


@jit(static="method")
@exact_matmul
def _quick(method: Any, work: Work, *blocks: Blocks) -> tuple[Solution, jax.Array]:
    return looped(method)(work, *blocks)


@jit
@exact_matmul
def _careful(work: Work, found: Solution, todo: jax.Array) -> Solution:
    return looped(alone.complete)(work, found, todo)


@jit
@exact_matmul
def _sparse(shared: tuple[Work, Solution, jax.Array], folds: jax.Array) -> Solution:
    return looped(sparse_alone.complete)(*shared, folds)
