"""Trains and scores the candidates: on all folds at once or, if they learn, a fold at a time."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status, usable
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math import threads
from jaxml._math.arrays import Array, namespace
from jaxml._programs import transforming
from jaxml._runtime import devices, progress
from jaxml._runtime.failures import replaced
from jaxml._runtime.trees import Batch, host, identical, is_float, stack
from jaxml.fitting import _training
from jaxml.models._groups import CandidateBatch, places
from jaxml.selection._added_losses import added_losses
from jaxml.selection._densities import Predicting, densities
from jaxml.selection._fits import Kept
from jaxml.selection._read_metrics import Metrics
from jaxml.selection._scores import Choosing, HeldOut, filled_blocks

# The candidates, as they bind to one fold's training rows.
Rebind = Callable[[int], Sequence[CandidateBatch]]
# A batch's fits or, from a solver that needs none, each model's held-out outputs and statuses.
Trained = tuple[Work, Solution | Iterator[tuple[Array, np.ndarray]]]

# Two folds of fewer rows than this only contend for the interpreter.
_WORTH_A_THREAD = 5000


class Plan(NamedTuple):
    """What to do with the folds.

    Attributes:
        influence: Whether the scores may be differentiated in a weight of 0.
        score_empty_folds: Whether leave-one-out's folds of weight 0 need scores.
        posterior: How rows are predicted, if their loss is to be their negative log-density.
    """

    keys: Any
    metrics: Metrics
    keep: Collection[str]
    valid: jax.Array | bool = True
    influence: bool = False
    score_empty_folds: bool = False
    posterior: Predicting | None = None

    def sides(self, folds: Folds) -> dict[str, Folds]:
        """The rows to score."""
        return {"test": folds} | ({"train": folds.inverted()} if "train" in self.keep else {})


class _Scored(NamedTuple):
    """A batch's scores and, if fits are kept, its solution and the levels that each fold saw."""

    scores: dict[str, Any]
    solution: Solution | None
    seen: np.ndarray | jax.Array | None


def run(
    batches: Sequence[CandidateBatch], folds: Folds, plan: Plan, rebind: Rebind | None
) -> tuple[dict[str, Any], list[Kept]]:
    """The results, which lead with `(candidates, folds)`, and the fits if they are to be kept."""
    if rebind is None:
        each = enumerate(zip(batches, scored_weights(batches), strict=True))
        scored = [_score(*pair, folds, plan, _train(batches, i, folds, plan)) for i, pair in each]
        return _in_one_result(batches, scored)

    def train_fold(rebound: Sequence[CandidateBatch], only: Folds) -> list[Trained]:
        return [_train(rebound, number, only, plan) for number in range(len(rebound))]

    parts, kept, layers = [], [], [None] * len(folds.ids)
    together = threads.cores() if _share_cores(batches, folds) else 1
    chunks = np.array_split(np.arange(len(folds)), max(1, len(folds) // together))
    for number, members in enumerate(chunk.tolist() for chunk in chunks):
        rounds = [(rebind(fold), folds.only(fold)) for fold in members]
        with progress.part(number, len(chunks)):
            solved = threads.parallel(lambda each: train_fold(*each), rounds)
        for fold, (rebound, only), results in zip(members, rounds, solved, strict=True):
            triples = zip(rebound, scored_weights(rebound), results, strict=True)
            scored = [_score(batch, weight, only, plan, fits) for batch, weight, fits in triples]
            part, fits = _in_one_result(rebound, scored)
            if "predictions" in part:
                layer, new = fold // folds.k, part.pop("predictions")
                overlay = functools.partial(_overlaid, only.tests(0))
                layers[layer] = jax.tree.map(overlay, layers[layer], new) if fold % folds.k else new
            parts.append(part)
            kept += fits
    predictions = {"predictions": _joined(layers)} if "predictions" in plan.keep else {}
    return _joined(parts) | predictions, kept


def _share_cores(batches: Sequence[CandidateBatch], folds: Folds) -> bool:
    """Whether folds can train side by side. JAX's settings, and so binding, keep to one thread."""
    plain = (
        _training.stays_on_host(g, folds) and not isinstance(g.models.stacked, Choosing)
        for g in batches
    )
    return folds.n >= _WORTH_A_THREAD and all(plain)


def _overlaid(rows: Any, old: Any, new: Any) -> Any:
    return namespace(rows, old, new).where(
        rows.reshape(1, 1, 1, -1, *[1] * (new.ndim - 4)), new, old
    )


def _joined(parts: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves, axis=1), *parts)


def _with_even_curves(parts: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
    """Pads the curves to one length, with NaN for scores and a failure for statuses."""
    if "curves" not in parts[0]:
        return parts
    epochs = max(part["curves"]["status"].shape[3] for part in parts)

    def pad(leaf: Any) -> Any:
        widths = [(0, 0)] * 3 + [(0, epochs - leaf.shape[3])]
        filler = np.nan if is_float(leaf) else int(Status.STEP_LIMIT)
        return namespace(leaf).pad(leaf, widths, constant_values=filler)

    return [part | {"curves": jax.tree.map(pad, part["curves"])} for part in parts]


def _train(batches: Sequence[CandidateBatch], number: int, folds: Folds, plan: Plan) -> Trained:
    """Trains one of the batches, as its share of the progress bar."""
    batch, watch, keep_fits = batches[number], None, "fits" in plan.keep
    if plan.posterior is not None:
        plan.posterior.require(batch.models, batch.data)
    elif (direct := _without_fits(batch, folds, plan)) is not None:
        return direct
    if "curves" in plan.keep:
        plain = plan._replace(
            keep=set(plan.keep) - {"predictions", "by_target"}, score_empty_folds=False
        )
        watch = functools.partial(_scores, batch, scored_weights([batch])[0], folds, plain)
    with progress.part(number, len(batches)):
        return _training.train(
            batch, folds, plan.keys, plan.valid, keep_fits=keep_fits, watch=watch
        )


def _without_fits(batch: CandidateBatch, folds: Folds, plan: Plan) -> Trained | None:
    """The held-out outputs straight from the solver, if it can, and nothing else is wanted."""
    wanted = set(plan.keep) - {"by_target"}
    if transforming() or devices.current() is not None or wanted - {"predictions"}:
        return None
    weight = host(batch.data.weight)
    if len(plan.keys) > 1 or (wanted and not weight.all()) or not batch.models[0].portable:
        return None
    if not (folds.totals(np.ones(folds.n, bool)).all() and folds.training_counts(weight > 0).all()):
        return None
    work = Work(host(batch.models), _training.placed(batch, folds), folds, plan.keys)
    outputs = batch.models[0].solver.held_out(work, filled_blocks(folds))
    return None if outputs is None else (work, outputs)


def _scores_of_outputs(
    batch: CandidateBatch, plan: Plan, work: Work, outputs: Iterator[tuple[Array, np.ndarray]]
) -> dict[str, Any]:
    """As `_scores`, from one model's outputs at a time."""
    predictor, dtype, parts = batch.predictors[0], work.data.weight.dtype, []
    blocks = filled_blocks(work.folds)
    for index, (raw, status) in enumerate(outputs):
        alone = dataclasses.replace(work, models=Batch.of([work.models[index]]))
        held, losses = HeldOut.given(alone, blocks, raw)
        part = {
            "status": status[None, :, None],
            "test": held.scores(plan.metrics, predictor, dtype),
        }
        if "by_target" in plan.keep:
            part["by_target"] = held.by_target(plan.metrics, predictor, dtype, losses)
        if "predictions" in plan.keep:
            part["predictions"] = held.predictions(predictor)
        parts.append(part)
        progress.report(len(parts) / work.models.size)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _scores(
    batch: CandidateBatch, weight: Any, folds: Folds, plan: Plan, work: Work, solution: Solution
) -> dict[str, Any]:
    """One batch's statuses, and its scores on each side."""
    params, predictor = solution.params, batch.predictors[0]
    if is_traced(params):
        ok = usable(solution.status)
        params = jax.tree.map(lambda a: replaced(ok, a, 0.0) if is_float(a) else a, params)
    part = {"status": host(solution.status)}
    models = Batch(work.models.stacked.for_scoring(), work.models.size)
    coupled, data = models[0].couples_scores, work.data
    if _training.stays_on_host(batch._replace(models=models), folds):
        models, data, params = host((models, batch.data, params))
    for side, rows in plan.sides(folds).items():
        predicting = "predictions" in plan.keep and side == "test"
        scored = Work(models, data.weighted(weight), rows, work.keys)
        if plan.score_empty_folds and side == "test":
            scored, part["evaluated"] = _with_empty_folds(scored, params)
        every_row = plan.influence if is_traced(weight) else predicting and not weight.all()
        by_target = "by_target" in plan.keep and side == "test"
        held = HeldOut.of(scored, params, bool(plan.metrics) or predicting or by_target, every_row)
        part[side] = held.scores(plan.metrics, predictor, weight.dtype)
        if by_target:
            part["by_target"] = held.by_target(plan.metrics, predictor, weight.dtype)
        if coupled:
            alone = side == "train" or not models[0].scored_beside_training
            part[side]["loss"] = added_losses(scored, params, alone)
        if predicting:
            part["predictions"] = held.predictions(predictor)
    return part if solution.curves is None else part | {"curves": solution.curves}


def _score(
    batch: CandidateBatch, weight: Any, folds: Folds, plan: Plan, trained: Trained
) -> _Scored:
    """All that is kept of a trained batch."""
    work, solution = trained
    if not isinstance(solution, Solution):
        return _Scored(_scores_of_outputs(batch, plan, work, solution), None, None)
    if plan.posterior is None:
        scores = _scores(batch, weight, folds, plan, work, solution)
    else:
        solution, losses, pointwise = densities(plan.posterior, work, solution, plan.sides(folds))
        scores = {"status": solution.status} | {side: {} for side in losses}
        if plan.metrics or "predictions" in plan.keep:
            scores = _scores(batch, weight, folds, plan, work, solution)
        scores |= {side: scores[side] | {"loss": losses[side]} for side in losses}
        scores["pointwise"] = pointwise
    if "fits" not in plan.keep:
        return _Scored(scores, None, None)
    solution = _training.with_objective(work, dataclasses.replace(solution, curves=None))
    first = batch.predictors[0].seen(work.training(0))
    rest = (batch.predictors[0].seen(work.training(fold)) for fold in range(1, len(folds)))
    return _Scored(scores, host(solution), None if first is None else stack([first, *rest]))


def _in_one_result(
    batches: Sequence[CandidateBatch], scored: Sequence[_Scored]
) -> tuple[dict[str, Any], list[Kept]]:
    parts, solutions, seen = zip(*scored, strict=True)
    results = in_grid_order(batches, _with_even_curves(parts))
    if solutions[0] is None:
        return results, []
    where = places(batches)
    predictors = tuple(batches[batch].predictors[position] for batch, position in where)
    return results, [Kept(solutions, seen, predictors, where)]


def scored_weights(batches: Sequence[CandidateBatch]) -> list[Any]:
    """The weights by which each batch is scored. Equal ones are one object."""
    seen: list[tuple[Any, Any]] = []

    def of(data: Data) -> Any:
        parts = data.weight, data.labelled
        for earlier, weight in seen:
            if identical(earlier, parts):
                return weight
        seen.append((parts, host(Data(None, None, parts[0], None, parts[1])).scored.weight))
        return seen[-1][1]

    return [of(batch.data) for batch in batches]


def _with_empty_folds(work: Work, params: Any) -> tuple[Work, Any]:
    """Gives weight to leave-one-out's finite rows of weight 0, whose scores the mean's slope needs.

    Returns:
        The work, and which folds it scores, shape `(models, folds)`.
    """
    data, folds = work.data, work.folds
    whole = dataclasses.replace(work, data=data.weighted(jnp.ones_like(data.weight)))
    loss = HeldOut.of(*jax.lax.stop_gradient((whole, params)), False, False).loss
    assert loss is not None
    by_layer = jnp.isfinite(loss).all(axis=(0, 2)).reshape(-1, folds.k)
    finite = jnp.take_along_axis(by_layer, folds.ids, axis=1).all(axis=0)
    weight = jnp.where(data.weight > 0, data.weight, finite)
    evaluated = jnp.broadcast_to(folds.totals(weight) > 0, loss.shape[:2])
    return dataclasses.replace(work, data=data.weighted(weight)), evaluated


def in_grid_order(batches: Sequence[CandidateBatch], parts: Sequence[Any]) -> Any:
    """Joins pytrees that lead with each batch's members into one that leads with all candidates."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([batch.members for batch in batches]))
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves)[order], *parts)
