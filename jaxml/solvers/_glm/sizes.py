"""What the sizes of a batch of fits allow: its quickest method, and whether it fits in memory."""

from typing import Any

from jaxml._core.contracts import Work
from jaxml._runtime import devices, memory
from jaxml._runtime.batching import on_cpu
from jaxml.solvers._glm import direct, leave_one_out, ridge, smooth
from jaxml.solvers._glm.families import Gaussian
from jaxml.solvers._glm.sparse import shared
from jaxml.solvers._glm.sparse.alone import LARGEST_HESSIAN

# Below this many multiplications for one Hessian of every fit, sharing saves less than it costs.
_SMALL = 1e9
_HESSIAN_FLOATS = 2**26


def quickest_method(work: Work) -> Any:
    """A solver of the whole batch that says which fits it got right, or None if none suits."""
    (models, folds, _), (n, d) = work.shape, work.data.x.shape
    family = work.models.stacked.family
    squares, sparse = isinstance(family, Gaussian), work.models.stacked.l1 is not None
    one_out = work.folds.k == n > 2 and folds == n
    if squares and not sparse and one_out and (d <= n or not work.models.stacked.standardize):
        return leave_one_out.solve
    size = (d + 1) * (1 if squares else family.outputs)
    if d > n or (size > LARGEST_HESSIAN and (sparse or not squares)):
        return None
    if squares:
        return None if folds == 1 else shared.least_squares if sparse else ridge.solve
    small = on_cpu() and models * folds * n * size**2 <= _SMALL
    apart = small or folds == 1 or models * size**2 > _HESSIAN_FLOATS
    if sparse:
        return None if apart or family.outputs > 1 else shared.likelihood
    return direct.solve if apart else smooth.solve


def require_room(work: Work) -> None:
    """Raises a `MemoryError` if the results or one fit's matrices are too large."""
    x, outputs = work.data.x, work.models.stacked.family.outputs
    (n, d), fits = x.shape, work.shape[0] * work.shape[1]
    results = 3 * fits * (d + 1) * outputs * x.dtype.itemsize
    memory.require_room(results, memory.on_device(), f"Holding {fits:,} fits", memory.FEWER_FITS)
    square = min(n, d, LARGEST_HESSIAN if work.models.stacked.l1 is not None else d) ** 2
    working = (3 * n * d / devices.row_shards() + 6 * square) * x.dtype.itemsize
    remedy = "Use float32, or a mesh with a 'rows' axis."
    memory.require_room(working, memory.on_device(), f"Fitting {n:,} x {d:,} features", remedy)
