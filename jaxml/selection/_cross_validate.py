"""Cross-validation over folds, hyperparameters and seeds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Model
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._input.checks import count, one_of
from jaxml._runtime import devices
from jaxml._runtime import progress as bars
from jaxml._runtime.trees import host, take
from jaxml.fitting import _training
from jaxml.fitting._warnings import warn_of_failures
from jaxml.models._groups import Candidate, CandidateBatch, all_in_float32, any_learns, bind
from jaxml.selection._densities import Predicting
from jaxml.selection._evaluation import evaluate
from jaxml.selection._grid import Grid
from jaxml.selection._leaks import Counted, grouped
from jaxml.selection._penalty_grids import resolved
from jaxml.selection._read_folds import folds_for, read_groups
from jaxml.selection._read_metrics import named_metrics
from jaxml.selection._result import CrossValidation
from jaxml.selection._rounds import Plan


def cross_validate(
    model: Model | Callable[..., Model],
    x: Any,
    y: Any,
    folds: Any,
    *,
    grid: Any = None,
    metrics: Any = None,
    weight: Any = None,
    offset: Any = None,
    seeds: int = 1,
    key: jax.Array | None = None,
    keep: Sequence[str] = (),
    mesh: jax.sharding.Mesh | None = None,
    groups: Any = None,
    labelled: Any = None,
    progress: bool | None = None,
    posterior: str | None = None,
    weight_kind: str | None = None,
    chains: int = 4,
    draws: int = 500,
) -> CrossValidation:
    """Fits every candidate to every fold, and scores each fit on the rows that it did not see.

    Args:
        model: A model or, with `grid`, a function of the grid's keywords that returns one.
        x: Features, as for `jm.fit`.
        y: Targets or class labels.
        folds: A `Folds`, fold ids, `(train, test)` index pairs, a scikit-learn splitter, or a
            number of folds, which are shuffled by `key`, keep `groups` together, and stratify a
            classifier.
        grid: The values of each keyword, or `"auto"` for a linear model's `l1` or `l2`. Or a list
            of candidates, each a dict of keywords. Those that differ only in numbers are batched.
        metrics: A list or a dict of functions, or of names in `jm.metrics`. Built-in metrics get
            what they need. Your own get `(prediction, target)` as `jm.predict` gives them, with
            classes as positions, and `weight=` if they take it.
        weight: One per row, used both to fit and to score.
        offset: Added to each row's raw output: one number, or one per row.
        seeds: How many times to repeat each random fit. Scores are averaged over seeds.
        key: A random key, if the folds or the fits are random.
        keep: Any of `"fits"`, `"predictions"`, `"train"`, the scores on the training rows,
            `"curves"`, those after each epoch of `solvers.descent`, and `"by_target"`, those of
            each column of a regression's `y`.
        mesh: Devices over which to spread the fits, and the rows over an axis named `"rows"`.
        groups: Labels of rows that belong together. Early stopping keeps them so, and folds that
            split them are an error.
        labelled: False for the rows whose `y` is unknown. They are never scored.
        progress: Whether to show a bar. By default, on long runs at a terminal or in a notebook.
        posterior: Makes `"loss"` the mean negative log predictive density, on one scale for all
            likelihoods: at each fold's `"mode"`, or averaged over its `"laplace"` approximation or
            its `"mcmc"` draws. A loss of your own must then be a whole negative log-likelihood.
        weight_kind: With `posterior`, as for `jm.log_posterior`.
        chains: How many chains sample each fold's posterior.
        draws: How many draws to keep of each chain.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [0, 1, 2, 3, 4, 5], [0.1, 0.9, 2.2, 2.8, 4.1, 5.0]
        >>> cross_validate(jm.models.linear, x, y, [0, 1, 2] * 2, grid={"l2": [0.01, 10.0]}).best
        {'l2': 0.01}
    """
    axes, functions, seeds = Grid.of(grid), named_metrics(metrics), count("seeds", seeds)
    keep = (keep,) if isinstance(keep, str) else tuple(keep)
    for name in keep:
        one_of("keep", name, ("fits", "predictions", "train", "curves", "by_target"))
    how = Predicting.of(posterior, weight_kind, chains, draws)
    models, rows = candidates(model, axes), (x, y, weight, offset, labelled)
    with (
        devices.using(mesh, devices.FITS, x),
        _training.reading(
            *rows, lambda: all_in_float32(models), models=models, folds=folds, groups=groups
        ) as inputs,
        bars.bar(progress),
    ):
        if (labels := read_groups(groups, inputs.real_n)) is not None:
            labels = inputs.padded(Folds.everything(len(labels), labels)).groups
        inputs = inputs.using(key=key, groups=labels, keep_fits="fits" in keep)
        given = folds_for(folds, models[0], inputs)
        splits = inputs.padded(given)
        if labels is None and splits.groups is not None:
            inputs = inputs.using(groups=splits.groups)
        check_folds(splits, inputs)
        learns = any_learns(models, inputs)
        first = inputs.within(splits.trains(0)) if learns else inputs
        axes = resolved(axes, model, first, None if learns else splits)  # type: ignore[arg-type]
        models = candidates(model, axes)
        batches = bind(models, first)

        def rebind(fold: int) -> list[CandidateBatch]:
            return bind(models, inputs.within(splits.trains(fold))) if fold else batches

        splits, whole = grouped("folds", splits, labels, Counted.of([b.data for b in batches]))
        valid = inputs.valid & whole
        keys = _training.seed_keys(key, seeds, batches, sampled=posterior == "mcmc")
        how = how and how.checked(inputs)
        plan = Plan(keys, functions, keep, valid, influence=True, posterior=how)
        result = evaluate(batches, splits, axes, plan, rebind if learns else None)
        warn_of_failures(result.status.reshape(len(axes), -1), axes.labels(), batches, splits)
        if result.fits is not None:
            fits = dataclasses.replace(
                result.fits, columns=inputs.columns, has_offset=offset is not None
            )
            result = dataclasses.replace(result, fits=fits)
        if inputs.layout is not None:
            result = _without_padding(result, given, inputs.layout.real, seeds)
        return inputs.precision.deliver(result)


def _without_padding(
    result: CrossValidation, folds: Folds, real: np.ndarray, seeds: int
) -> CrossValidation:
    repeated = (folds.ids >= 0).sum(axis=0).max() > 1
    if result.folds.groups is not None:
        folds = dataclasses.replace(folds, groups=result.folds.groups[real])
    axis = len(result.axes.shape) + repeated + (seeds > 1)
    predictions = jax.tree.map(
        lambda leaf: leaf.take(np.flatnonzero(real), axis), result.predictions
    )
    train = result.train and dataclasses.replace(result.train, folds=folds)
    pointwise, counts = take((result.pointwise, result.counts), (..., real))
    kept = {"predictions": predictions, "train": train, "pointwise": pointwise, "counts": counts}
    return dataclasses.replace(result, folds=folds, **kept)


def candidates(model: Any, grid: Grid) -> list[Model | Candidate]:
    """The model at each point of the grid."""
    if not grid.names:
        return [model]
    if not callable(model):
        raise ValueError(
            f"With a grid, model must be a function of the keywords {list(grid.names)}, such as "
            "models.logistic without the call."
        )
    return [Candidate(model, keywords) for keywords in grid.candidates()]


def check_folds(folds: Folds, inputs: Inputs) -> None:
    """Rejects a fold with nothing to train or test on. Leave-one-out skips rows of weight 0."""
    counts = host(host(inputs.weight) > 0)
    sides = {"training": folds.training_counts(counts) > 0}
    if folds.k < inputs.real_n:
        sides["held-out"] = folds.totals(counts) > 0
    for side, filled in sides.items():
        if not inputs.holds(filled):
            raise ValueError(f"folds has no {side} row with weight in fold {np.argmin(filled)}.")
