"""Training and held-out scores as a model's capacity, or its data, grows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Model
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced, require
from jaxml._math.arrays import namespace
from jaxml._runtime import progress
from jaxml._runtime.copies import like
from jaxml._runtime.trees import host, stack
from jaxml.fitting._training import reading
from jaxml.selection._cross_validate import cross_validate
from jaxml.selection._grid import Grid
from jaxml.selection._leaks import Counted, grouped
from jaxml.selection._read_folds import folds_for, read_groups
from jaxml.selection._result import CrossValidation
from jaxml.selection._splits import draws


def validation_curve(
    make_model: Callable[..., Model],
    x: Any,
    y: Any,
    folds: Any,
    *,
    grid: Mapping[str, Any],
    **options: Any,
) -> CrossValidation:
    """`cross_validate` over a grid, with the scores on the training rows in `.train`.

    It takes the arguments of `cross_validate`.
    """
    keep = options.pop("keep", ())
    keep = (keep,) if isinstance(keep, str) else keep
    return cross_validate(make_model, x, y, folds, grid=grid, keep=("train", *keep), **options)


def learning_curve(
    model: Model,
    x: Any,
    y: Any,
    folds: Any,
    *,
    key: jax.Array,
    sizes: Sequence[float] = (0.1, 0.325, 0.55, 0.775, 1.0),
    **options: Any,
) -> CrossValidation:
    """Cross-validates with growing random subsets of each fold's training rows.

    The subsets are nested, and take whole groups before part of one. The held-out rows stay the
    same. The result's grid has one axis, `"size"`: the mean number of training rows.

    Args:
        model: A model, which may be tuned.
        x: Features.
        y: Targets.
        folds: As for `cross_validate`.
        key: Draws the subsets, and seeds a random model.
        sizes: Fractions of the training rows, or integers for numbers of rows.
        **options: Those of `cross_validate`, except `grid` and `keep`.
    """
    if unfit := {"grid", "keep"} & set(options):
        raise ValueError(
            f"learning_curve takes no {unfit.pop()}. To choose a candidate, use jm.tune."
        )
    weight, groups = options.get("weight"), options.pop("groups", None)
    if is_traced(weight):
        raise ValueError("learning_curve counts the rows with weight, so weight must be concrete.")
    with reading(x, y, weight, None, options.get("labelled"), folds=folds, groups=groups) as inputs:
        groups = read_groups(groups, inputs.n)
        folds = folds_for(folds, model, inputs.using(key=key, groups=groups))
    n, weighted = inputs.n, inputs.all_weight > 0
    scored = weighted if is_traced(inputs.weight) else inputs.weight > 0
    splits = grouped("folds", folds, groups, Counted(scored, scored))[0]
    trains, tests = splits.masks()
    trains = trains & weighted[None]
    draw = draws(key, 1, n, 0)[0]
    xp, available, wanted = namespace(draw, splits), trains.sum(axis=1), np.atleast_1d(sizes)
    if wanted.dtype.kind == "f":
        require((wanted > 0) & (wanted <= 1), "sizes", wanted, "be integers, or fractions up to 1")
        counts = (wanted[:, None] * available[None]).round().clip(1)
    else:
        least = available.min()
        require((wanted > 0) & (wanted <= least), "sizes", wanted, f"lie in 1..{least}")
        counts = namespace(available).minimum(wanted[:, None], available[None])
    draw = draw if splits.groups is None else xp.take(draw, splits.groups)
    order = xp.argsort(draw, stable=True)
    ranks = xp.asarray(trains)[:, order].cumsum(axis=1)[:, order.argsort()]
    results = []
    with progress.bar(options.pop("progress", None)):
        for number, count in enumerate(counts):
            some = trains & (ranks <= count[:, None])
            subset = Folds(tests.astype(np.int32) - 1, 1, some, splits.groups, available=trains)
            with progress.part(number, len(counts)):
                results.append(
                    cross_validate(
                        model, x, y, subset, key=key, keep="train", progress=False, **options
                    )
                )
    grid = Grid.of({"size": counts.mean(axis=1).round().astype(int)})

    def gather(parts: list[Any]) -> CrossValidation:
        arrays = [(part.scores, part.by_seed, part.status, part.reuse) for part in parts]
        scores, by_seed, status, reuse = like(arrays, stack(host(arrays)))
        whole = dataclasses.replace(parts[-1], folds=splits, axes=grid, is_learning_curve=True)
        return dataclasses.replace(
            whole, scores=scores, by_seed=by_seed, status=status, reuse=reuse
        )

    return dataclasses.replace(gather(results), train=gather([result.train for result in results]))
