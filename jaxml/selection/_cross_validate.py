"""Cross-validation over folds, hyperparameters and seeds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxml import _training
from jaxml._checks import count, is_traced, one_of
from jaxml._runtime.folds import Folds
from jaxml._runtime.inputs import Inputs
from jaxml._runtime.trees import Batch, host, identical, namespace, signature
from jaxml._training import Group
from jaxml.metrics._scoring import scoring_of
from jaxml.model import Model
from jaxml.selection._grid import Grid
from jaxml.selection._result import CrossValidation, Fits
from jaxml.selection._scores import HeldOut, named_metrics
from jaxml.selection._splits import as_folds
from jaxml.status import usable


def cross_validate(
    model: Model | Callable[..., Model],
    x: Any,
    y: Any,
    folds: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    metrics: Any = None,
    weight: Any = None,
    offset: Any = None,
    seeds: int = 1,
    key: jax.Array | None = None,
    keep: Sequence[str] = (),
    labelled: Any = None,
) -> CrossValidation:
    """Fits every candidate to every fold, and scores each fit on the rows that it did not see.

    Args:
        model: A model or, with `grid`, a function of the grid's keywords that returns one.
        x: Features, as for `jm.fit`.
        y: Targets or class labels.
        folds: A `Folds`, an array of fold ids, or `(train, test)` index pairs.
        grid: The values of each keyword. Candidates that differ only in numbers are batched.
        metrics: Functions by name, or a list of them. Built-in metrics get what they need. Your
            own get `(prediction, target)` as `jm.predict` gives them, with classes as positions,
            and `weight=` if they take it.
        weight: One per row, used both to fit and to score.
        offset: Added to each row's raw output.
        seeds: How many times to repeat each random fit. Scores are averaged over seeds.
        key: A random key, if the fits are random.
        keep: Any of `"fits"` and `"predictions"`.
        labelled: False for the rows whose `y` is unknown. They are never scored.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [0, 1, 2, 3, 4, 5], [0.1, 0.9, 2.2, 2.8, 4.1, 5.0]
        >>> cross_validate(jm.models.linear, x, y, [0, 1, 2] * 2, grid={"l2": [0.01, 10.0]}).best
        {'l2': 0.01}
    """
    axes, functions, seeds = Grid.of(grid), named_metrics(metrics), count("seeds", seeds)
    keep = (keep,) if isinstance(keep, str) else tuple(keep)
    for name in keep:
        one_of("keep", name, ("fits", "predictions"))
    with _training.reading(x, y, weight, offset, labelled) as inputs:
        splits = as_folds(folds, inputs.n)
        held_weight = check_folds(splits, inputs)
        groups = _training.bind(candidates(model, axes), inputs)
        keys = _training.seed_keys(key, seeds, groups)
        parts, fits = [], []
        for group in groups:
            work, found = _training.train(group, splits, keys, inputs.valid)
            held = HeldOut(work, found.params, bool(functions) or "predictions" in keep)
            scores = held.scores(functions, group.predictors[0], inputs.precision)
            part = {"status": host(found.status), "scores": scores}
            if "predictions" in keep:
                part["predictions"] = held.predictions(group.predictors[0])
            if "fits" in keep:
                fits.append(host(_training.with_objective(work, found)))
            parts.append(part)

        joined = in_grid_order(groups, parts)
        xp = namespace(joined)
        status = joined["status"].max(axis=2)
        scores = {
            name: xp.where(usable(status), values.mean(axis=2), np.nan).reshape(*axes.shape, -1)
            for name, values in joined["scores"].items()
        }
        predictions = joined.get("predictions")
        if predictions is not None:
            predictions = _arrange(predictions, joined["status"], splits, axes)
        arrays = scores, status.reshape(*axes.shape, -1), held_weight, predictions, fits
        scores, shaped, held_weight, predictions, fits = inputs.precision.deliver(arrays)
    _training.warn(status, axes.labels(), groups, splits)
    directions = {
        name: getattr(scoring_of(f), "higher_is_better", None) for name, f in functions.items()
    }
    return CrossValidation(
        scores,
        shaped,
        held_weight,
        splits,
        axes,
        predictions,
        _fits(fits, groups, axes, inputs) if fits else None,
        (("loss", False), *directions.items()),
        one_loss(groups),
    )


def candidates(model: Any, grid: Grid) -> list[Model]:
    """The model at each point of the grid."""
    if not grid.names:
        return [model]
    if not callable(model):
        raise ValueError(
            f"With a grid, model must be a function of the keywords {list(grid.names)}, such as "
            "models.logistic without the call."
        )
    return [model(**keywords) for keywords in grid.candidates()]


def check_folds(folds: Folds, inputs: Inputs) -> Any:
    """Rejects a fold with nothing to train or test on, and returns the held-out weights."""
    weight = host(inputs.weight)
    held = folds.totals(weight).astype(weight.dtype)
    for side, filled in ("held-out", held > 0), ("training", folds.training_counts(weight > 0) > 0):
        if is_traced(filled):
            inputs.valid = inputs.valid & filled.all()
        elif not filled.all():
            raise ValueError(f"folds has no {side} row with weight in fold {np.argmin(filled)}.")
    return held


def in_grid_order(groups: Sequence[Group], parts: Sequence[Any]) -> Any:
    """Joins pytrees that lead with each group's members into one that leads with all candidates."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([group.members for group in groups]))
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves)[order], *parts)


def one_loss(groups: Sequence[Group]) -> bool:
    """Whether all candidates have the same loss, so that it can choose between them."""
    losses = [Batch(g.models.stacked.loss_identity, g.models.size) for g in groups]
    first = losses[0][0]
    if is_traced(losses):
        return all(signature(batch[0]) == signature(first) for batch in losses)
    return all(identical(batch[i], first) for batch in losses for i in range(batch.size))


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


def _fits(solutions: list[Any], groups: Sequence[Group], grid: Grid, inputs: Inputs) -> Fits:
    places = {
        member: (number, position, group.predictors[position])
        for number, group in enumerate(groups)
        for position, member in enumerate(group.members)
    }
    ordered = [places[member] for member in range(len(grid))]
    return Fits(
        tuple(solutions),
        tuple(place[2] for place in ordered),
        tuple(place[:2] for place in ordered),
        grid.shape,
        inputs.columns,
        inputs.offset is not None,
    )
