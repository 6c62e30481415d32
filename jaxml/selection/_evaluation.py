"""Trains bound candidates on every fold, and gathers their scores into a result."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxml import _training
from jaxml._checks import is_traced
from jaxml._runtime import progress
from jaxml._runtime.failures import blanked, harmless
from jaxml._runtime.folds import Folds
from jaxml._runtime.trees import Batch, host, identical, is_float, namespace, signature
from jaxml._training import Group
from jaxml.metrics._scoring import scoring_of
from jaxml.selection._fits import Fits
from jaxml.selection._grid import Grid
from jaxml.selection._read_metrics import Metrics
from jaxml.selection._result import CrossValidation
from jaxml.selection._scores import HeldOut
from jaxml.status import usable


def evaluate(
    groups: Sequence[Group],
    folds: Folds,
    keys: Any,
    grid: Grid,
    metrics: Metrics,
    keep: Sequence[str] = (),
    valid: Any = True,
) -> CrossValidation:
    """Cross-validates. A fold with no weight on either side is left out of the means."""
    weight = host(groups[0].data.scored.weight)
    sides = {"test": folds} | ({"train": folds.inverted()} if "train" in keep else {})
    parts, solutions = [], []
    for number, group in enumerate(groups):
        with progress.part(number, len(groups)):
            work, found = _training.train(group, folds, keys, valid)
        params, predictor = found.params, group.predictors[0]
        if is_traced(params):
            ok = usable(found.status)
            params = jax.tree.map(lambda a, ok=ok: harmless(ok, a) if is_float(a) else a, params)
        part = {"status": host(found.status)}
        for side, rows in sides.items():
            predicting = "predictions" in keep and side == "test"
            scored = dataclasses.replace(work, folds=rows)
            held = HeldOut(scored, params, keep_outputs=bool(metrics) or predicting)
            part[side] = held.scores(metrics, predictor, weight.dtype)
            if predicting:
                part["predictions"] = held.predictions(predictor)
        if "fits" in keep:
            solutions.append(host(_training.with_objective(work, found)))
        parts.append(part)

    joined = in_grid_order(groups, parts)
    weights = {side: rows.totals(weight).astype(weight.dtype) for side, rows in sides.items()}
    filled = (weights["test"] > 0) & (folds.training_counts(weight > 0) > 0)
    status = joined["status"].max(axis=2) * (filled if valid is True else filled | ~valid)[None]
    directions = [(n, getattr(scoring_of(f), "higher_is_better", None)) for n, f in metrics.items()]

    def result(side: str) -> CrossValidation:
        sound = usable(status) & filled[None]
        scores = {
            name: blanked(sound, values.mean(axis=2)).reshape(*grid.shape, -1)
            for name, values in joined[side].items()
        }
        arrays = scores, status.reshape(*grid.shape, -1), weights[side] * filled
        return CrossValidation(
            *arrays, folds, grid, None, None, (("loss", False), *directions), loss_name(groups)
        )

    extras: dict[str, Any] = {"targets": _checksum(groups[0].data.y, weight)}
    if "train" in keep:
        extras["train"] = result("train")
    if "predictions" in keep:
        extras["predictions"] = _arrange(joined["predictions"], joined["status"], folds, grid)
    if "fits" in keep:
        extras["fits"] = _fits(solutions, groups, grid)
    return dataclasses.replace(result("test"), **extras)


def in_grid_order(groups: Sequence[Group], parts: Sequence[Any]) -> Any:
    """Joins pytrees that lead with each group's members into one that leads with all candidates."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([group.members for group in groups]))
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves)[order], *parts)


def loss_name(groups: Sequence[Group]) -> str | None:
    """The name of the loss that all candidates share, or None if they differ."""
    losses = [Batch(g.models.stacked.loss_identity, g.models.size) for g in groups]
    names = {group.models[0].loss_name for group in groups}
    first = losses[0][0]
    if is_traced(losses):
        same = all(signature(batch[0]) == signature(first) for batch in losses)
    else:
        same = all(identical(batch[i], first) for batch in losses for i in range(batch.size))
    return names.pop() if same and len(names) == 1 else None


def _checksum(y: Any, weight: Any) -> int | None:
    if is_traced(y, weight):
        return None
    with np.errstate(over="ignore"):
        parts = [np.asarray(leaf)[weight > 0].astype(np.float32) for leaf in jax.tree.leaves(y)]
    return zlib.crc32(b"".join(part.tobytes() for part in parts))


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


def _fits(solutions: list[Any], groups: Sequence[Group], grid: Grid) -> Fits:
    places = _training.places(groups)
    predictors = tuple(groups[group].predictors[position] for group, position in places)
    return Fits(tuple(solutions), predictors, places, grid.shape, None, False)
