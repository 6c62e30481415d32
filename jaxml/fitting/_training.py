"""Fits a list of models to every fold: the core of both `fit` and `cross_validate`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Model, Solution, Work
from jaxml._core.status import Status, usable
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._data.read_inputs import read_features, read_inputs, series_levels, spread
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._input.checks import is_traced
from jaxml._input.frames import Frame
from jaxml._input.indexes import indexes_in, require_one_order
from jaxml._math.arrays import Array, loop_map, portable
from jaxml._math.special import with_slope_of
from jaxml._programs import jit
from jaxml._runtime import devices, placement
from jaxml._runtime.failures import map_traced_floats, replaced, undefined_unless
from jaxml._runtime.keys import random_bits
from jaxml._runtime.precision import can_widen, precision_for, to_device
from jaxml._runtime.rounding import is_out_of_range
from jaxml._runtime.trees import host, is_float, take
from jaxml.models._groups import Candidate, CandidateBatch, any_needs_float64


@contextlib.contextmanager
def reading(
    x: Any,
    y: Any = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
    float32: Callable[[], bool] = bool,
    float64: bool = False,
    models: Sequence[Model | Candidate] = (),
    **others: Any,
) -> Iterator[Inputs]:
    """Reads a call's data, inside the precision that they call for, and onto the current mesh.

    That is the precision of `x`, unless float32 would lose digits of those or of the `models`.
    `float32` and `float64` are as for `precision_for`. `others` are the call's further arguments
    with one entry per row, of which only the order is checked.
    """
    x, y, weight, offset, labelled = (
        placement.untyped(a) if isinstance(a, jax.Array | tuple | dict) else a
        for a in (x, y, weight, offset, labelled)
    )
    features = read_features(x)
    indexes = indexes_in(x=x, y=y, weight=weight, offset=offset, labelled=labelled, **others)
    require_one_order(**indexes)
    weight = None if weight is None else tables.numbers("weight", weight)
    floats = features.floats() if isinstance(features, Frame) else features
    fields = {"columns": tables.feature_names(x), "source": x, "indexes": indexes}
    fields["levels"] = series_levels(x)
    with contextlib.ExitStack() as stack:
        precision = stack.enter_context(
            precision_for(floats, float32, float64 or is_out_of_range(weight))
        )
        given = placement.viewed((features, y, weight, offset, labelled))
        inputs = read_inputs(precision, *given, **fields)
        may_widen = precision.dtype == np.float32 and can_widen()
        if may_widen and (inputs.needs_float64() or any_needs_float64(models)):
            precision = stack.enter_context(precision_for(floats, float64=True))
            inputs = read_inputs(precision, *given, **fields)
        if precision.beyond_jax and (y is not None or weight is not None):
            # What is learnt keeps its digits.
            inputs = dataclasses.replace(inputs, precision=precision._replace(numpy=True))
        inputs.require_digits("offset")
        yield inputs if (mesh := devices.current()) is None else spread(inputs, mesh)


def seed_keys(
    key: Any, seeds: int, batches: Sequence[CandidateBatch], sampled: bool = False
) -> Any:
    """The raw data of one key per seed. Only a random or `sampled` fit needs the user's key."""
    if not (sampled or any(batch.models[0].random for batch in batches)):
        return np.zeros((seeds, 2), np.uint32)
    if key is None:
        raise ValueError(
            "key is missing, and this fit is random: its init uses the key, or it draws "
            "minibatches or a posterior. Pass key=jax.random.key(0)."
        )
    return random_bits(key, range(seeds), 2)


def placed(batch: CandidateBatch, folds: Folds) -> Data:
    """The batch's data, on the host if they are to run on NumPy, and otherwise as JAX arrays."""
    return host(batch.data) if stays_on_host(batch, folds) else to_device(batch.data)


def stays_on_host(batch: CandidateBatch, folds: Folds) -> bool:
    """Whether a batch is to run on NumPy."""
    fits = batch.models.size * (len(folds) if folds.counts is None else 1)
    return batch.models[0].portable and placement.suits_host(batch.data, fits)


def train(
    batch: CandidateBatch,
    folds: Folds,
    keys: Any,
    valid: Any = True,
    *,
    keep_fits: bool = False,
    checkpoint: Any = None,
    watch: Callable[[Work, Solution], Any] | None = None,
) -> tuple[Work, Solution]:
    """Solves a batch on every fold and seed. Where `valid` is false, the result is NaN.

    `keep_fits` and `checkpoint` are as for `Work`. What `watch` gives after each epoch becomes the
    solution's `curves`.
    """
    weight, solver = batch.data.weight, batch.models[0].solver
    absent = weight == 0 if is_traced(weight) else None
    models = host(batch.models) if batch.models[0].portable else batch.models
    work = Work(models, placed(batch, folds), folds, keys, absent, checkpoint, keep_fits)
    if watch is None:
        solution = solver.solve(work)
    else:
        solution = solver.solve_by_epoch(work, functools.partial(watch, work))
    if is_traced(valid, folds, weight):
        valid = (valid & (folds.training_counts(weight > 0) > 0))[None, :, None]
        status = jnp.where(valid, solution.status, int(Status.BAD_INPUT))
        blank = jax.tree.map(lambda a: replaced(valid, a, np.nan) if is_float(a) else a, solution)
        solution = dataclasses.replace(blank, status=status)
    if is_traced(work):
        solution = _tied_to_inputs(work, solution)
    return work, solution


@jit
def _tied_to_inputs(work: Work, solution: Solution) -> Solution:
    """Makes a failed fit depend on all its inputs, so that the NaN of its slopes reaches each."""
    shared = sum(leaf.sum() for leaf in jax.tree.leaves(work.data) if is_float(leaf))
    stacked = filter(is_float, jax.tree.leaves(work.models))
    by_model = sum(leaf.sum(tuple(range(1, leaf.ndim))) for leaf in stacked)
    inputs = jnp.where(usable(solution.status), 0, jnp.reshape(shared + by_model, (-1, 1, 1)))

    def tie(leaf: jax.Array) -> Array:
        link = inputs.reshape(inputs.shape + (1,) * (leaf.ndim - 3)).astype(leaf.dtype)
        return with_slope_of(leaf, leaf + link)

    return jax.tree.map(lambda leaf: tie(leaf) if is_float(leaf) else leaf, solution)


def with_objective(work: Work, solution: Solution) -> Solution:
    """The solution as a `Fit` holds it, with the objectives filled in if the solver did not."""
    if solution.objective is None:
        solution = dataclasses.replace(solution, objective=_objectives(work, solution.params))
    if solution.baseline is None and not is_traced(work, solution):
        baseline = work.models[0].baselines(work, solution.params)
        solution = dataclasses.replace(solution, baseline=baseline)
    return failures_marked(solution)


def failures_marked(solution: Solution) -> Solution:
    """The same values. Those of a fit that failed have NaN for derivatives."""
    return map_traced_floats(lambda leaf: undefined_unless(usable(solution.status), leaf), solution)


@portable
def _objectives(work: Work, params: Any) -> Array:
    def of_fold(fold: Array) -> Array:
        fits = take(params, np.s_[:, fold])
        return work.models[0].objectives(work.models, fits, work.training(fold), work.absent)

    folds = np.arange(work.shape[1], dtype=np.int32)
    return loop_map(of_fold, folds, heavy=work.folds.n > 5000).swapaxes(0, 1)
