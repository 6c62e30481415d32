"""A model's fits to many samples. Those of a bootstrap are weights on its rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Model, Predictor, Solution, Work
from jaxml._core.status import Status, usable
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._data.read_inputs import read_features, read_inputs, series_levels
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, bin_last, namespace
from jaxml._programs import jit, transforming
from jaxml._programs.staging import abstract, stage
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import host, is_float, stack, take
from jaxml.fitting import _training
from jaxml.models._estimated import LogitsPredictor
from jaxml.models._groups import CandidateBatch, bind, checked_model
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.selection._bias_variance import BiasVariance, summarised
from jaxml.selection._classes import classes_of
from jaxml.selection._samples import drawn_rows, repeated, secrets, split
from jaxml.selection._scores import presented
from jaxml.selection._selecting import with_fresh_metrics
from jaxml.solvers._glm.exact import Exact

# The most weights that the engine is given at once.
_MOST_WEIGHTS = 2**22


def of_model(
    model: Model, sample: Any, truth: Any, key: jax.Array, repeats: int, at: Any
) -> tuple[BiasVariance, str]:
    """The predictions `at` some rows, or the parameters, and a clause that tells of failed fits."""
    drawn, hidden = sample, secrets(key, repeats)
    if simulated := callable(sample):
        keys = split(key, repeats)
        drawn = repeated(stage(lambda key, _: sample(key), abstract(keys, 1), None), keys, None)
    if not isinstance(drawn, tuple | list) or len(drawn) != 2:
        raise ValueError("A model's sample must be a pair, (x, y).")
    x, y = take(drawn, 0) if simulated else drawn
    with _training.reading(x, y, models=[model]) as inputs:
        (batch,) = bind([checked_model(model)], inputs := inputs.using(key=key))
        predictor, precision, valid = batch.predictors[0], inputs.precision, inputs.valid
        if predictor.kind == "clusters" or (at is None and batch.models[0].random):
            raise ValueError(
                "The model's clusters or parameters may come in any order, so their spread over "
                "samples means nothing. Resample a statistic that no order changes, or predictions."
            )
        whole = _alone(batch, batch.data, hidden[0, 1]) if truth is None else None
        if at is not None:
            at = tables.with_columns(at, inputs.columns)
            features, columns = read_features(at, "at"), tables.feature_names(at)
            at = read_inputs(
                precision, features, source=at, columns=columns, levels=series_levels(at)
            )
            valid = valid & at.valid
        if at is not None and model.learns(inputs):
            views = _views(inputs, drawn if simulated else None, hidden)
            values, status = stack([_relearnt(model, *each, at) for each in views])
        else:
            samples, sound = _joined(model, predictor, drawn, inputs) if simulated else (None, True)
            fits, valid = _fits(batch, samples, hidden), valid & sound
            values, status = _estimates(predictor, fits.params, at), fits.status
            if at is None and whole is not None:
                status = _determined(batch, fits, whole)
        if whole is not None:
            truth = _estimates(predictor, take(whole.params, None), at)
            truth = take(_where(usable(whole.status)[None] & valid, truth), 0)
        result = summarised(_where(usable(status) & valid, values), truth, precision)
    cause = ""
    if not is_traced(status) and (failed := np.sum(~usable(status))):
        cause = f" ({failed} of {repeats} fits failed: {Status(int(status.max()))})"
        if status.max() == Status.BAD_INPUT:
            cause = f" ({failed} failed, or lack a class, a level or a column's spread)"
    names = None
    if at is None and whole is not None and not is_traced(whole):
        predictor = predictor.chosen(whole.params)[0]
    if at is None and isinstance(predictor, LinearPredictor):
        names = tuple(predictor.names(np.shape(result.truth.intercept)))
    return dataclasses.replace(result, classes=classes_of([predictor]), names=names), cause


def _where(ok: Array, values: Any) -> Any:
    def blank(leaf: Array) -> Array:
        return blanked(
            namespace(ok).broadcast_to(ok.reshape(-1, *[1] * (leaf.ndim - 1)), leaf.shape), leaf
        )

    return jax.tree.map(blank, values)


def _estimates(predictor: Predictor, params: Any, at: Inputs | None) -> Any:
    """For parameters that lead with the samples."""
    if at is None:
        return jax.tree.map(lambda a: a if is_float(a) else None, predictor.unpack(params))
    if transforming() or not isinstance(predictor, LinearPredictor | LogitsPredictor):
        return presented(predictor, jax.vmap(lambda p: predictor.predict(p, at))(to_device(params)))
    count = len(jax.tree.leaves(params)[0])
    return presented(
        predictor, stack([host(predictor.predict(take(params, i), at)) for i in range(count)])
    )


def _determined(batch: CandidateBatch, fits: Solution, whole: Solution) -> Array:
    """The statuses, with a failure where a sample leaves some unpenalised coefficient open."""
    model = host(batch.models[0])
    if not isinstance(model, BoundLinear) or fits.rank is None:
        absent = (fits.status == int(Status.CLASS_ABSENT)) & (whole.status != fits.status)
        return namespace(absent).where(absent, np.int32(Status.BAD_INPUT), fits.status)
    x, coef = batch.data.x, fits.params.coef
    # A column that does not vary gets 0, and a level with no rows the mean effect of the others.
    zero = (coef.reshape(*coef.shape[:2], -1) == 0).all(axis=2) & model.linear.unconfined(
        x.shape[1]
    )[None]
    zero = zero.any(axis=1) | any(factor.unpenalised for factor in x.factors)
    lost = (fits.rank < whole.rank) & (zero | (fits.status == int(Status.RANK_DEFICIENT)))
    return namespace(lost).where(
        lost & usable(fits.status), np.int32(Status.BAD_INPUT), fits.status
    )


def _counts(secret: Array, weight: Array) -> Array:
    """How often each row is drawn."""
    rows = drawn_rows(secret, len(weight))
    return bin_last(np.ones((1,) * rows.ndim, weight.dtype), rows, len(weight))


def _alone(batch: CandidateBatch, data: Data, seed: Array) -> Solution:
    folds = Folds.everything(len(data.weight))
    solution = _training.train(batch._replace(data=data), folds, seed[None])[1]
    return take(host(_bare(solution)), (0, 0, 0))


def _bare(solution: Solution) -> Solution:
    return Solution(solution.params, solution.status, None, None, rank=solution.rank)


def _fits(batch: CandidateBatch, samples: Data | None, hidden: Array) -> Solution:
    """A fit to each of some `samples`, or else to rows of the batch's data that `hidden` draws."""
    data, folds = batch.data, Folds.everything(n := len(batch.data.weight))
    if is_traced(hidden) or not _training.stays_on_host(batch, folds):
        work = Work(with_fresh_metrics(batch.models), data, folds, np.zeros((1, 2), np.uint32))
        return in_chunks(_refit, to_device((work, samples, hidden)), len(hidden))
    data, samples = host((data, samples))
    if samples is not None:
        return stack([_alone(batch, take(samples, i), s[1]) for i, s in enumerate(hidden)])
    if type(batch.models[0].solver) is not Exact:
        return stack(
            [_alone(batch, data.weighted(_counts(s[0], data.weight)), s[1]) for s in hidden]
        )

    def together(some: np.ndarray) -> Solution:
        weighted = Folds(folds.ids, len(some), _counts(some[:, 0], data.weight))
        return take(_bare(_training.train(batch, weighted, some[:1, 1])[1]), np.s_[0, :, 0])

    chunks = np.array_split(hidden, min(len(hidden), -(-len(hidden) * n // _MOST_WEIGHTS)))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(together, chunks))


@jit
def _refit(shared: tuple[Work, Data | None, jax.Array], indices: jax.Array) -> Solution:
    work, samples, hidden = shared

    def one(index: jax.Array) -> Solution:
        data = work.data.weighted(_counts(hidden[index, 0], work.data.weight))
        data = data if samples is None else take(samples, index)
        alone = Work(work.models, data, work.folds, hidden[index, 1:])
        return take(_bare(work.models[0].solver.solve(alone)), (0, 0, 0))

    return jax.lax.map(one, indices)


def _joined(model: Model, predictor: Predictor, drawn: Any, first: Inputs) -> tuple[Data, Any]:
    """Simulated samples, and whether they are valid. As one data set they are checked in one go."""
    together = read_inputs(
        first.precision, *jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), drawn)
    )
    _, rows, overall = model.bind(together)
    if overall.classes != predictor.classes:
        raise ValueError("The samples hold different classes. Give the model classes=.")
    return jax.tree.map(lambda a: a.reshape(-1, first.n, *a.shape[1:]), rows), together.valid


def _views(inputs: Inputs, drawn: Any, hidden: Array) -> Iterator[tuple[Inputs, Array]]:
    """Each sample as a call's inputs, and the seed of its fit."""
    if is_traced(hidden, drawn, inputs.weight) or transforming():
        raise ValueError(
            "The model learns before it fits, by a step, balanced classes or folds of its own, so "
            "its samples are fitted in turn. Call this outside jit, vmap and grad."
        )
    for index, (secret, seed) in enumerate(hidden):
        if drawn is None:
            counts = _counts(secret, inputs.weight)
            view = dataclasses.replace(inputs.using(shared={}), weight=counts, all_weight=counts)
        else:
            view = read_inputs(inputs.precision, *take(drawn, index)).using(key=inputs.context.key)
        yield view, seed


def _relearnt(model: Model, inputs: Inputs, seed: Array, at: Inputs) -> tuple[Any, Array]:
    """The predictions and the status of a model that learns from its sample as it binds."""
    (batch,) = bind([model], inputs)
    fit, predictor = _alone(batch, batch.data, seed), batch.predictors[0]
    return presented(
        predictor, host(predictor.predict(fit.params, at.using(shared={})))
    ), fit.status
