"""Chooses a candidate for each target of a regression."""

from collections.abc import Callable

import numpy as np

from jaxml._core.contracts import Model
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, stop_gradient
from jaxml._runtime.trees import host
from jaxml.fitting import _training
from jaxml.models._groups import CandidateBatch, any_learns, bind
from jaxml.penalties._norms import L2
from jaxml.selection._cross_validate import candidates
from jaxml.selection._evaluation import evaluate
from jaxml.selection._grid import Grid
from jaxml.selection._read_metrics import named_metrics
from jaxml.selection._result import CrossValidation
from jaxml.selection._rounds import Plan
from jaxml.selection._selecting import Rule


def chosen_by_target(
    make: Callable[..., Model], grid: Grid, rule: Rule, folds: Folds, inputs: Inputs
) -> tuple[Grid, CrossValidation]:
    """The candidate whose keywords are each target's best, as `(1, targets)`, and the scores."""
    models, counted = candidates(make, grid), host(inputs.training_weight) > 0

    def bound(view: Inputs) -> list[CandidateBatch]:
        batches = bind(models, view)
        return [b._replace(data=b.data.weighted(host(b.data.weight) * counted)) for b in batches]

    def rebind(fold: int) -> list[CandidateBatch]:
        rows = host(folds.trains(fold)) & counted
        # A fold with no rows is dropped, but its steps must still have some to learn from.
        return bound(inputs.within(namespace(rows).where(rows.any(), rows, counted)))

    batches, metrics = bound(inputs), {} if rule.metric == "loss" else named_metrics([rule.metric])
    ridges = (getattr(getattr(b.models.stacked, "linear", None), "penalty", None) for b in batches)
    if len(grid.names) > 1 or not all(type(p) is L2 and p.strength.ndim == 1 for p in ridges):
        raise ValueError(
            "per_target needs a grid of one keyword, which sets one l2 for all the columns of a "
            "models.linear that has no other penalty."
        )
    keys = _training.seed_keys(inputs.context.key, 1, batches)
    plan, name = Plan(keys, metrics, ("by_target",), inputs.valid), next(iter(metrics), "loss")
    scores = evaluate(batches, folds, grid, plan, rebind if any_learns(models, inputs) else None)
    sign = -1 if scores.direction(name, rule.higher_is_better) else 1
    cost, loss = sign * _means(scores, name), _means(scores, "loss")
    xp = namespace(cost)
    # A metric may be undefined for a target, as R-squared is for one that is constant in a fold.
    cost = xp.where(xp.isfinite(cost).any(axis=0, keepdims=True), cost, loss)
    cost = xp.where(xp.isnan(cost), np.inf, cost)
    scored = (cost < np.inf).any(axis=0)
    if not is_traced(scored) and not scored.all():
        raise ValueError(f"No candidate has a finite score for target {np.argmin(scored)}.")
    columns = ((keyword, xp.asarray(values)) for keyword, values in grid.columns())
    best = {k: xp.where(scored, v[cost.argmin(axis=0)], np.nan)[None] for k, v in columns}
    return Grid.of([best]), scores


def _means(scores: CrossValidation, name: str) -> Array:
    """Over the folds, shape `(candidates, targets)`."""
    assert scores.by_target is not None
    values, weight = stop_gradient(
        host((scores.by_target[name], scores.candidate_weight[..., None]))
    )
    means = (namespace(values, weight).where(weight > 0, values, 0) * weight).sum(-2) / weight.sum(
        -2
    )
    return means.reshape(len(scores.axes), -1)
