"""Sends a batch of fits down the route that suits it, and those rejected down the single route."""

import contextlib
from collections.abc import Callable

import chex
import jax
import numpy as np

from jaxml._core.status import Status, usable
from jaxml._data.folds import Blocks, Folds
from jaxml._input.checks import is_traced
from jaxml._math import threads
from jaxml._math.arrays import (
    Array,
    beside_device,
    compiling,
    cond,
    loop_map,
    namespace,
    on_host,
    portable,
    put,
    sized_for_device,
    vmap,
)
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._objective.model import PenalizedLoss
from jaxml._programs import memory, transforming
from jaxml._runtime import devices
from jaxml._runtime.batching import at_once, in_chunks, looped, over_fits
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host, static, transposed
from jaxml.solvers._glm import gram, interior_point, leave_one_out, lockstep, single
from jaxml.solvers._glm.hessians import repays_a_hessian, resolves_blocks
from jaxml.solvers._glm.problem import FEW_TERMS, FitResults, Problems
from jaxml.solvers._glm.working_set import LARGEST_HESSIAN

SharedRoute = Callable[[Problems, Blocks | None], tuple[FitResults, Array]]
SingleRoute = Callable[[Problems, Array, Array], FitResults]

# Below this many multiplications for its Hessian, a lone fit may as well take the accurate route.
SMALL = 1e7
# A program holds every route that its data might take. With this many multiplications in all its
# Hessians, the accurate one takes some hundredths of a second, and any other seconds to compile.
_BRIEF = 3e7
# Threads gain nothing on a design with fewer numbers than this.
_WORTH_A_THREAD = 50_000
# BLAS's threads gain nothing on a Hessian of fewer multiplications.
_WORTH_BLAS_THREADS = 1e9


def shared_route(problems: Problems) -> SharedRoute | None:
    """The route on which the fits can share their work, if there is one."""
    (n, d), model, folds = problems.design.shape, problems.models.stacked, problems.folds
    family, smooth, models = model.family, model.penalty.smooth, problems.models.size
    if family.kinked:
        return None
    if family.log_scale and not family.convex:  # A shared start might decide the optimum.
        return None
    if family.couples_rows and jax.tree.leaves(family):  # A shared pass prepares one family.
        return None
    one_out = (
        folds.k == n == len(folds) > 2 and folds.counts is None and problems.design.can_be_dense
    )
    if family.least_squares and smooth and one_out and (d <= n or not model.standardize):
        return leave_one_out.solve
    outputs, p = 1 if family.least_squares else family.outputs, d + 1
    if (models * len(folds) == 1 and n * (outputs * p) ** 2 <= SMALL) or _is_brief(problems):
        return None
    if d > n or (p > LARGEST_HESSIAN and not smooth) or not single.is_factorable(problems.design):
        return None
    if _is_iterative(problems):
        return None
    if family.least_squares:
        return gram.solve
    # With kinks, the warm start is as much work as one fold, and a softmax may have many optima.
    shares_start = len(folds) > 1 and outputs == 1 and d < LARGEST_HESSIAN
    suits = smooth or (shares_start and repays_a_hessian(problems.design))
    return lockstep.solve if suits and lockstep.suits(problems) else None


def _is_brief(problems: Problems) -> bool:
    """Whether traced fits run so briefly that the accurate route alone is worth compiling."""
    (n, d), model = problems.design.shape, problems.models.stacked
    size = (d + 1) * (1 if model.family.least_squares else model.family.outputs)
    return problems.models.size * len(problems.folds) * n * size**2 <= _BRIEF and is_traced(
        problems
    )


def _is_iterative(problems: Problems) -> bool:
    """Whether products with a sparse design serve better than its Hessian would."""
    most = FEW_TERMS * problems.models.stacked.penalty.smooth
    return problems.unconfined <= most and not repays_a_hessian(problems.design)


def optima(problems: Problems, folds: Folds) -> FitResults:
    """Every fit, shape `(models, folds)`. `folds` are those of `problems`, on the host if known."""
    if not problems.models.stacked.penalty.blocks():
        return _routed(problems, folds, np.array(True))
    resolved, exact = (flags[:, None] for flags in host(_resolve_blocks(problems)))
    fits = _routed(problems, folds, resolved)
    xp, wrong = namespace(fits, exact), usable(fits.status) & ~resolved & ~exact
    return fits._replace(status=xp.where(wrong, np.int32(Status.STALLED), fits.status))


def _routed(problems: Problems, folds: Folds, shareable: Array) -> FitResults:
    route, shape = shared_route(problems), (problems.models.size, len(folds))
    if route is None:
        return solve_rejected(problems, FitResults.blank(problems, shape), np.ones(shape, bool))
    in_cache = max(256, 4 * BLOCK_FLOATS // (1 + problems.design.per_row))
    several = folds.k > 1 and folds.counts is None
    blocks = folds.blocks(sized_for_device(in_cache), beside_device()) if several else None
    with _blas_threads(problems, beside_device()):
        fits, accepted = host(_shared(route, problems, blocks))
    chex.assert_shape([accepted, fits.status], shape)
    accepted = accepted & shareable
    if not is_traced(accepted) and accepted.all():
        return fits
    return solve_rejected(problems, fits, ~accepted)


def _blas_threads(problems: Problems, idle_cores: bool) -> contextlib.AbstractContextManager[None]:
    """One thread, unless there are `idle_cores` and the host has large products or factors."""
    n, d = problems.design.shape[0], problems.design.per_row
    work = (d if beside_device() else n) * d * min(n, d)
    many = idle_cores and work >= _WORTH_BLAS_THREADS
    return contextlib.nullcontext() if many else threads.one_blas_thread()


def solve_rejected(problems: Problems, fits: FitResults, rejected: Array) -> FitResults:
    """Replaces the rejected fits by those of the single route."""
    design, model = problems.design, problems.models.stacked
    if model.family.kinked:
        return _replaced(fits, interior_point.solve, problems, rejected)
    if not single.is_factorable(design):
        route = single.solve_ridge if model.penalty.smooth else single.solve_nonsmooth
        return _replaced(fits, route, problems, rejected)
    if model.penalty.smooth:
        tall = design.shape[1] <= design.shape[0] or not design.can_be_dense
        if ((problems.confined and tall) or _is_iterative(problems)) and not _is_brief(problems):
            fits = _replaced(fits, single.solve_ridge, problems, rejected)
            rejected = rejected & ~usable(fits.status)
        return _replaced(fits, single.solve_qr, problems, rejected)
    smooth = host(_without_kinks(problems.models))[:, None]
    fits = _replaced(fits, single.solve_qr, problems, rejected & smooth)
    return _replaced(fits, single.solve_nonsmooth, problems, rejected & ~smooth)


def _replaced(
    fits: FitResults, route: SingleRoute, problems: Problems, wanted: Array
) -> FitResults:
    """Most data never need these programs, so they are compiled only if some fit is wanted."""
    if not is_traced(wanted) and not wanted.any():
        return fits
    order, count = np.arange(wanted.shape[1], dtype=np.int32), wanted.shape[1]
    if not transforming():
        needed = wanted.any(axis=0)
        order, count = order[np.argsort(~needed, stable=True)], int(needed.sum())
    shared, folds = _Rejected(problems, wanted, order, route), order[:count]
    if on_host(problems) or beside_device():
        with _blas_threads(problems, True):
            new = _singly(shared, np.arange(count))
    else:
        size = at_once(len(order), problems.data) if count > 1 else 1
        new = in_chunks(_singly.compiled, to_device(shared), count, size)

    if not is_traced(wanted) and wanted.all():
        return transposed(new)

    def merge(old: Array, new: Array) -> Array:
        mask = wanted[:, folds].reshape(len(old), count, *[1] * (old.ndim - 2))
        merged = namespace(mask, new).where(mask, new.swapaxes(0, 1), old[:, folds])
        return merged if transforming() else put(old, np.s_[:, folds], merged)

    return jax.tree.map(merge, fits, new)


@frozen
class _Rejected:
    """The `wanted` fits, shape `(models, folds)`, and the folds in the order of solving."""

    problems: Problems
    wanted: Array
    order: Array
    route: SingleRoute = static()


@portable(static="route")
@exact_matmul
def _shared(
    route: SharedRoute, problems: Problems, blocks: Blocks | None
) -> tuple[FitResults, Array]:
    return looped(route)(problems, blocks)


@portable
@exact_matmul
def _singly(rejected: _Rejected, places: Array) -> FitResults:
    def solve(rejected: _Rejected, places: Array) -> FitResults:
        problems = rejected.problems

        def of_fold(fold: Array) -> FitResults:
            wanted = rejected.wanted[:, fold]
            blank = FitResults.blank(problems, wanted.shape)
            return cond(wanted.any(), lambda: rejected.route(problems, fold, wanted), lambda: blank)

        if compiling():
            return over_fits(of_fold, jax.numpy.asarray(rejected.order[places]), problems.data)
        stored = problems.design.shape[0] * problems.design.per_row
        heavy = stored > _WORTH_A_THREAD and on_host(problems)
        return loop_map(of_fold, rejected.order[places], heavy=heavy)

    return looped(solve)(rejected, places)


@portable
def _without_kinks(models: Batch[PenalizedLoss]) -> Array:
    """Which models' penalties have no kinks after all."""
    xp = namespace(models)
    return vmap(lambda index: xp.asarray(models[index].penalty.vanishes()), models.indices)


@portable
def _resolve_blocks(problems: Problems) -> tuple[Array, Array]:
    """Which models' forms are not too stiff for the shared routes, and which survive rounding."""
    whole = single.Fold.of(problems, problems.data.drop_zero_weight())

    def of_model(index: Array) -> tuple[Array, Array]:
        model = problems.models[index]
        flags = [block.survives(block.matrix.dtype) for block in model.penalty.blocks()]
        return resolves_blocks(whole.objective(model)), namespace(flags).stack(flags).all()

    return loop_map(of_model, problems.models.indices)


def require_room(problems: Problems) -> None:
    """Raises a `MemoryError` if the results or one fit's matrices are too large."""
    model, size = problems.models.stacked, problems.data.weight.dtype.itemsize
    (n, d), fits = problems.design.shape, problems.models.size * len(problems.folds)
    if model.family.kinked:
        interior_point.require_size(problems)
    available = memory.on_host() if on_host(problems) else memory.on_device()
    results = 3 * fits * (d + 1) * model.family.outputs * size
    memory.require_room(results, available, f"Holding {fits:,} fits", memory.FEWER_FITS)
    whole = model.penalty.smooth and single.is_factorable(problems.design)
    square, stored = min(n, d, d if whole else LARGEST_HESSIAN) ** 2, problems.design.per_row
    by_row = 3 * n * (stored + 2 * model.family.outputs) / devices.row_shards()
    working = (by_row + 6 * square) * size
    remedy = "Use float32, or a mesh with a 'rows' axis."
    memory.require_room(working, available, f"Fitting {n:,} x {d:,} features", remedy)
