"""Trains bound candidates on every fold, and gathers their scores into a result."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import LOG_LOSS
from jaxml._core.status import usable
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._runtime.failures import blanked
from jaxml._runtime.trees import Batch, identical, signature
from jaxml.families._continuous import Gaussian
from jaxml.inference._weights import observations
from jaxml.metrics._scoring import declared, scoring_of
from jaxml.models._custom.distribution import Distribution
from jaxml.models._groups import CandidateBatch, places
from jaxml.selection._classes import classes_of, is_symmetric, ranks
from jaxml.selection._densities import LOSS_NAME
from jaxml.selection._fits import Fits
from jaxml.selection._grid import Grid
from jaxml.selection._result import CrossValidation
from jaxml.selection._rounds import Plan, Rebind, in_grid_order, run, scored_weights


def evaluate(
    batches: Sequence[CandidateBatch], folds: Folds, grid: Grid, plan: Plan, rebind: Rebind | None
) -> CrossValidation:
    """Cross-validates. A fold with no weight on either side is left out of the means.

    With `rebind`, each fold has its own candidates, and `batches` only describe them.
    """
    weights, metrics, keep = scored_weights(batches), plan.metrics, plan.keep
    if "by_target" in keep and loss_name(batches) != Gaussian.loss_name:
        raise ValueError(
            "A score for each target needs a loss that is a sum over them: that of models.linear, "
            "or of a regression by models.mlp."
        )
    if plan.posterior is not None and {"by_target", "curves"} & set(keep):
        raise ValueError("With posterior=, keep takes no 'curves' or 'by_target'.")
    score_empty_folds = plan.influence and is_traced(weights) and folds.k == folds.n
    plan = plan._replace(score_empty_folds=score_empty_folds)
    (joined, kept), sides = run(batches, folds, plan, rebind), plan.sides(folds)
    coverage = _coverage(batches, weights, sides)
    filled, worst = coverage["filled"], joined["status"].max(axis=2)
    status = worst * (filled if plan.valid is True else filled | ~plan.valid)
    directions = [(n, getattr(declared(f), "higher_is_better", None)) for n, f in metrics.items()]
    classes, loss = classes_of(p for g in batches for p in g.predictors), loss_name(batches)
    loss = loss if plan.posterior is None else LOSS_NAME
    symmetric = [name for name, metric in metrics.items() if is_symmetric(metric, classes)]

    def on_grid(scores: dict[str, Any], sound: Any) -> dict[str, Any]:
        return {
            name: blanked(sound, values).reshape(*grid.shape, *values.shape[1:])
            for name, values in scores.items()
        }

    def averaged(scores: dict[str, Any], sound: Any) -> dict[str, Any]:
        return on_grid({name: values.mean(axis=2) for name, values in scores.items()}, sound)

    def result(side: str) -> CrossValidation:
        weight, reuse = coverage[side]
        curves = joined.get("curves")
        if curves is not None:
            curves = on_grid(curves[side], usable(curves["status"]) & filled[..., None, None])
        return CrossValidation(
            scores=averaged(joined[side], usable(status) & filled),
            by_seed=on_grid(joined[side], usable(joined["status"]) & filled[..., None]),
            curves=curves,
            status=status.reshape(*grid.shape, -1),
            weight=weight[0] if len(weight) == 1 else weight.reshape(*grid.shape, -1),
            reuse=namespace(reuse).broadcast_to(reuse, (len(grid),)).reshape(grid.shape),
            folds=folds,
            axes=grid,
            predictions=None,
            fits=None,
            higher_is_better=(("loss", False), *directions),
            loss_name=loss,
            classes=classes,
            symmetric=(*["loss"] * (loss in (LOG_LOSS, LOSS_NAME)), *symmetric),
        )

    extras: dict[str, Any] = {"targets": checksum(batches, weights)}
    if score_empty_folds:
        means = {n: s for n, s in joined["test"].items() if n == "loss" or scoring_of(metrics[n])}
        extras["limits"] = averaged(means, usable(worst) & joined["evaluated"])
    if plan.posterior is not None:
        times = (folds.ids >= 0).sum(axis=0) * (weights[0] > 0)
        pointwise = joined["pointwise"].sum(axis=1) / np.where(times > 0, times, np.nan)[None]
        extras["pointwise"] = pointwise.reshape(*grid.shape, -1).astype(weights[0].dtype)
        extras["counts"] = observations(str(plan.posterior.weight_kind), weights[0]) * (times > 0)
    if "train" in keep:
        extras["train"] = result("train")
    if "by_target" in keep:
        extras["by_target"] = averaged(joined["by_target"], (usable(status) & filled)[..., None])
    if "predictions" in keep:
        extras["predictions"] = _arrange(joined["predictions"], joined["status"], folds, grid)
    if "fits" in keep:
        extras["fits"] = Fits(tuple(kept), grid.shape, None, False)
    return dataclasses.replace(result("test"), **extras)


def _coverage(
    batches: Sequence[CandidateBatch], weights: list[Any], sides: dict[str, Folds]
) -> Any:
    """Which folds count and, for each side, their weights and how often they score a row.

    The arrays lead with the candidates, or with an axis of 1 if all have the same weights.
    """

    def of(weight: Any) -> dict[str, Any]:
        xp, test = namespace(weight, sides), sides["test"]
        totals = {side: rows.totals(weight).astype(weight.dtype) for side, rows in sides.items()}
        trains = test.training_counts(weight > 0) > 0
        filled = (totals["test"] > 0) & trains
        coverage = {"filled": filled}
        for side, rows in sides.items():
            total = xp.where(trains if side == "test" else filled, totals[side], 0)
            coverage[side] = total, rows.reuse(weight, filled)
        return coverage

    def repeated(coverage: Any, size: int) -> Any:
        return jax.tree.map(lambda a: namespace(a).broadcast_to(a, (size, *a.shape)), coverage)

    if all(weight is weights[0] for weight in weights):
        return repeated(of(weights[0]), 1)
    pairs = zip(batches, weights, strict=True)
    return in_grid_order(batches, [repeated(of(w), len(batch.members)) for batch, w in pairs])


def loss_name(batches: Sequence[CandidateBatch]) -> str | None:
    """The name of the loss that all candidates share, or None if they differ."""
    losses = [Batch(g.models.stacked.loss_identity, g.models.size) for g in batches]
    names = {batch.models[0].loss_name for batch in batches}
    first = losses[0][0]
    if is_traced(losses):
        same = all(signature(each[0]) == signature(first) for each in losses)
    else:
        same = all(identical(each[i], first) for each in losses for i in range(each.size))
    return names.pop() if same and len(names) == 1 else None


def checksum(batches: Sequence[CandidateBatch], weights: list[Any]) -> int | None:
    """Of each candidate's scored targets, whatever the order of the classes."""
    samples = (isinstance(getattr(g.predictors[0], "model", None), Distribution) for g in batches)
    targets = [g.data.x if sample else g.data.y for g, sample in zip(batches, samples, strict=True)]
    if is_traced(targets, weights):
        return None
    sums = []
    for batch, target, weight in zip(batches, targets, weights, strict=True):
        scored = slice(None) if weight.min() > 0 else weight > 0
        parts = [np.asarray(leaf)[scored] for leaf in jax.tree.leaves(target)]
        order = ranks(classes_of(batch.predictors[:1]))
        if order != sorted(order) and parts[0].ndim == 1:
            parts = [np.take(order, parts[0].astype(int))]
        with np.errstate(over="ignore"):
            parts = [np.ascontiguousarray(part, np.float32) for part in parts]
        sums.append(functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), parts, 0))
    if len(set(sums)) == 1:
        return sums[0]
    return zlib.crc32(repr([sums[batch] for batch, _ in places(batches)]).encode())


def _arrange(predictions: Any, status: Any, folds: Folds, grid: Grid) -> Any:
    """Blanks failed fits' predictions, and drops the layer and seed axes where they are idle."""
    xp = namespace(predictions, status, folds)
    owner = xp.maximum(folds.ids, 0) + folds.k * xp.arange(len(folds.ids))[:, None]
    sound = usable(status)[:, owner].swapaxes(2, 3)
    once = not is_traced(folds) and (folds.ids >= 0).sum(axis=0).max() == 1

    def arrange(leaf: Any) -> Any:
        leaf = xp.where(sound.reshape(sound.shape + (1,) * (leaf.ndim - 4)), leaf, np.nan)
        if once:
            layer = np.argmax(folds.ids, axis=0).reshape(1, 1, 1, -1, *[1] * (leaf.ndim - 4))
            leaf = xp.take_along_axis(leaf, layer, axis=1)
        lead = [size for size in leaf.shape[1:3] if size > 1]
        return leaf.reshape(*grid.shape, *lead, *leaf.shape[3:])

    return jax.tree.map(arrange, predictions)
