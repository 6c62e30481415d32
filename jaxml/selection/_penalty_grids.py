"""Grids of penalties that suit the data."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._core.contracts import Model
from jaxml._core.status import Status, usable
from jaxml._data.designs import Dense, Design
from jaxml._data.factors import levels
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import count, is_traced, require
from jaxml._math.arrays import Array, namespace, portable
from jaxml._objective.linear import LinearObjective
from jaxml._objective.model import PenalizedLoss, linear_predictor
from jaxml._objective.rows import Rows
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import Batch, host, take
from jaxml.families._family import rows_last
from jaxml.fitting import _training
from jaxml.models._groups import Candidate, CandidateBatch, bind
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.model import GLM
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties._group import Group
from jaxml.penalties._norms import L2
from jaxml.selection._grid import Grid
from jaxml.solvers._glm.exact import Exact

_SIZES = {"l1": 50, "l2": 20, "group": 30}


def _bound(model: Model | Candidate, inputs: Inputs, caller: str) -> tuple[CandidateBatch, GLM]:
    """The model on the training rows, and as a fit would keep it."""
    (batch,) = bind([model], inputs)
    if not isinstance(predictor := batch.predictors[0], LinearPredictor):
        raise ValueError(f"{caller} needs generalised linear models. Give the grid yourself.")
    parts = predictor.model.penalty.parts if predictor.model.penalty else ()
    if not all(p.smooth or p.restricts or p is predictor.model.group_lasso for p in parts):
        raise ValueError(f"{caller} takes no penalty of your own. Give the grid yourself.")
    return batch._replace(data=batch.data.weighted(inputs.training_weight)), predictor.model


def _per_unit(
    make: Callable[..., Model], keyword: str, kinds: tuple[str, ...], inputs: Inputs, caller: str
) -> tuple[CandidateBatch, str, Array]:
    """The bound model, which of the `kinds` of penalty a keyword sets, and each term's factor."""
    (batch, once), (_, twice) = (
        _bound(Candidate(make, {keyword: value}), inputs, caller) for value in (1.0, 2.0)
    )
    pairs = {kind: host((getattr(once, kind), getattr(twice, kind))) for kind in kinds}
    pairs = {kind: pair for kind, pair in pairs.items() if pair[0] is not None}
    moved = [
        k for k, (a, b) in pairs.items() if (k == keyword if is_traced(a, b) else (a != b).any())
    ]
    if len(kinds) > 1 and not moved:
        raise ValueError(f"{caller} needs a keyword that sets a penalty. Give the grid yourself.")
    kind = moved[0] if moved else kinds[0]
    a, b = pairs.get(kind, (np.ones(()), 2))
    proportional = namespace(a, b).allclose(b, 2 * a, atol=0)
    inputs.require(proportional, "model's penalties", "not so", f"be proportional to its {keyword}")
    factors = once.group_lasso.thresholds if kind == "group" else once.per_term(inputs.floats(a))  # type: ignore[union-attr]
    return batch, kind, factors


def _least_zeroing(
    batch: CandidateBatch, factors: Array, inputs: Inputs, blocks: Group | None = None
) -> tuple[Array, Array]:
    """The least `l1` that zeroes all that it penalises, and whether that is known.

    Given the `blocks` of a group lasso, it is the least strength of that.
    """
    bound, data = batch.models[0], _training.placed(batch, Folds.everything(inputs.n))
    assert isinstance(bound, BoundLinear)
    n, d = data.x.shape
    factors = namespace(factors).broadcast_to(factors, (d,))
    free = host(factors == 0)
    inputs.require(~free.all() | (d == 0), "l1", 0, "be above 0 for some column")
    index = np.arange(d) if is_traced(free) else np.flatnonzero(free)
    ridge = host(bound.linear.penalty).ridge()
    l2 = namespace(ridge).asarray(ridge, data.weight.dtype)
    # Apart from their factor, levels get standardised.
    if data.x.factors and bound.linear.standardize:
        l2 = l2 * host(_metric(bound.linear, data))
    l2 = namespace(l2).broadcast_to(l2, (d,))[index] if l2.ndim else l2
    null = BoundLinear(dataclasses.replace(bound.linear, penalty=L2(l2)), Exact(), None)
    kept: Design = Dense(np.empty((n, 0), data.weight.dtype))
    if len(index):
        kept = _columns(data.x, index, free if is_traced(free) else None)
    alone = batch._replace(models=Batch.of([null]), data=dataclasses.replace(data, x=kept))
    keys = np.zeros((1, 2), np.uint32)
    solution = take(host(_training.train(alone, Folds.everything(n), keys)[1]), (0, 0, 0))
    ok = usable(solution.status) | ~free.any()
    if not is_traced(ok) and not ok:
        raise ValueError(
            f"The fit to the columns whose l1 is 0 failed: {Status(solution.status)}. "
            "Give them an l2, or an l1 above 0."
        )
    top = host(_largest_slope(bound.linear, data, solution.params, kept, factors, blocks))
    require(top > 0, "the slope of the loss in the coefficients", top, "be above 0 for some column")
    # The margin keeps rounding, and the tolerance of that fit, from letting a coefficient in at
    # the first value.
    eps, rough = float(np.finfo(top.dtype).eps), free.any() | bound.family.couples_rows
    margin = 1e-3 if bound.family.kinked else namespace(free).where(rough, eps**0.5, 64 * eps)
    return top * (1 + namespace(free).asarray(margin)).astype(top.dtype), ok


def _default_ratio(data: Data) -> float:
    """Neither a row of weight 0 nor a level that only such rows have counts."""
    (n, d), weight = data.x.shape, host(data.weight)
    if not is_traced(data):
        absent = host(data.x).shares(weight) == 0 if data.x.factors else False
        n, d = np.count_nonzero(weight), d - np.count_nonzero(absent & levels(data.x.factors, d))
    return 1e-2 if d > n else 1e-3


@portable
def _metric(model: PenalizedLoss, data: Data) -> Array:
    return model.scaling(data).metric(True)


@portable
def _columns(x: Design, index: Array, kept: Array | None) -> Design:
    some = x.columns(index)
    return some if kept is None else Dense(namespace(x).where(kept[None], some.dense(), 0))


@portable
@exact_matmul
def _largest_slope(
    model: PenalizedLoss,
    data: Data,
    params: LinearParams,
    kept: Design,
    factors: Array,
    blocks: Group | None,
) -> Array:
    """The most that the loss falls for a unit of penalty, from a fit to the columns `kept`."""
    xp, data = namespace(data), dataclasses.replace(data, x=(data.x, kept)).drop_zero_weight()
    objective = LinearObjective.of(model, dataclasses.replace(data, x=data.x[0]))
    z = rows_last(linear_predictor(Coefficients(*params[:2]), data.x[1], data.offset))[None]
    gradient = objective.at(0 * objective.column, z).gradient
    slopes = (gradient[..., 1:] / objective.penalty.unit)[0]
    steepest = (
        abs(slopes).max(axis=0) if blocks is None else blocks.norms(slopes.T[..., None]).ravel()
    )
    return xp.max(xp.where(factors == 0, 0, steepest / xp.where(factors == 0, 1, factors)))


@portable
@exact_matmul
def _curvature(model: PenalizedLoss, data: Data) -> Array:
    """The loss's mean curvature for a unit of weight, at the first intercept."""
    xp, data = namespace(data), data.drop_zero_weight()
    rows, share = Rows.of(data.x, data), data.weight / data.weight.sum()
    level = rows.start(model, share)
    z = xp.nan_to_num(level, neginf=-30, posinf=30)[:, None] + rows.offset
    curvatures = abs(model.family_on(rows.y, data.weight).curvature(z, rows.y)) @ share
    present = xp.isfinite(level) | ~xp.isfinite(level).any()
    return xp.mean(curvatures, where=xp.broadcast_to(present, curvatures.shape))


@portable
@exact_matmul
def _ridge_range(
    model: PenalizedLoss, data: Data, factors: Array, curvature: Array
) -> tuple[Array, Array]:
    """From ten times the curvature of all the rows, down to a small share of one row's.

    Large counts have a large curvature, but their coefficients are no smaller, so the best ridge
    is no stronger. The lower end therefore takes a curvature of at most 1.
    """
    xp, n = namespace(data), (data.weight > 0).sum(dtype=data.weight.dtype)
    data = data.drop_zero_weight()
    scaling = data.x.moments(data.weight, model.intercept)
    used = scaling.varies & (factors > 0)
    sizes = xp.where(scaling.levels, 1, 1 / scaling.metric(model.standardize))
    sizes = data.weight.sum() / n * sizes / xp.where(used, factors, 1)
    largest, least = xp.max(sizes, where=used, initial=0), xp.min(sizes, where=used, initial=np.inf)
    d = scaling.varies.sum(dtype=n.dtype)
    top = 10 * curvature * largest * xp.maximum(n, d)
    return top, xp.minimum(curvature, 1) * least * xp.maximum(d, 100) / 3000


def resolved(
    grid: Grid, make: Callable[..., Model], inputs: Inputs, folds: Folds | None = None
) -> Grid:
    """The grid with values for its `"auto"` axes, from the training rows.

    Given `folds` of those, it takes only the rows on which some fold trains. Each range covers
    those of all the settings of the other axes.
    """
    if grid.auto and folds is not None:
        counted = host(inputs.training_weight) > 0
        rows = counted & host(folds).ever_trains(counted)
        # Folds that leave no row are refused later, by name.
        inputs = inputs.within(namespace(rows).where(rows.any(), rows, counted))
    for name in grid.auto:
        ends, caller = [], f"grid[{name!r}] = 'auto'"
        for keywords in grid.with_axis(name, [1.0]).candidates():
            others = functools.partial(make, **keywords)
            batch, kind, factors = _per_unit(others, name, tuple(_SIZES), inputs, caller)
            data = _training.placed(batch, Folds.everything(inputs.n))
            model = cast(BoundLinear, batch.models[0]).linear
            curvature = host(_curvature(model, data))
            if kind != "l2":
                blocks = batch.predictors[0].model.group_lasso if kind == "group" else None  # type: ignore[attr-defined]
                top, ok = _least_zeroing(batch, factors, inputs, blocks)
                inputs.holds(ok)
                # The top grows with the curvature, and the noise in a slope only with its root.
                excess = namespace(curvature).fmax(curvature, 1) ** 0.5
                ends.append((top, top * _default_ratio(batch.data) / excess))
            else:
                ends.append(host(_ridge_range(model, data, factors, curvature)))
        xp = namespace(ends)
        top, bottom = xp.asarray(ends)[:, 0].max(), xp.asarray(ends)[:, 1].min()
        if not is_traced(top) and not top > 0:
            raise ValueError(f"{caller} needs a penalised column that varies.")
        steps = np.linspace(0, 1, _SIZES[kind], dtype=top.dtype)
        grid = grid.with_axis(name, top * (bottom / top) ** steps)
    return grid


def l1_grid(
    model: Model | Callable[..., Model],
    x: Any,
    y: Any,
    size: int = 50,
    *,
    ratio: float | None = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
) -> Any:
    """Values of `l1` that fall geometrically from the least that zeroes all that it penalises.

    Args:
        model: A generalised linear model, or a function of `l1` that returns one, and that may
            multiply `l1` by a factor per column. A model's own `l1` per column is taken for such
            factors. Columns whose factor is 0 are fitted first.
        x: Features.
        y: Targets.
        size: How many values.
        ratio: The last over the first. By default 1e-3, or 1e-2 with more columns than rows.
        weight: As for `jm.fit`.
        offset: As for `jm.fit`.
        labelled: As for `jm.fit`.

    Examples:
        >>> import jaxml as jm
        >>> l1_grid(jm.models.linear, [-1, 1], [0, 4], 3, ratio=0.25).round(6).tolist()
        [4.0, 2.0, 1.0]
    """
    with _training.reading(x, y, weight, offset, labelled) as inputs:
        inputs = inputs.without_influence_at_zero()
        parameters = inspect.signature(model).parameters.values() if callable(model) else ()
        if callable(model) and any(p.name == "l1" or p.kind == p.VAR_KEYWORD for p in parameters):
            batch, _, factors = _per_unit(model, "l1", ("l1",), inputs, "l1_grid")
        else:
            candidate = Candidate(model, {}) if callable(model) else model
            batch, kept = _bound(candidate, inputs, "l1_grid")
            one = np.ones((), inputs.precision.dtype)
            factors = kept.per_term(host(kept.l1) if kept.l1 is not None and kept.l1.ndim else one)
        ratio = _default_ratio(batch.data) if ratio is None else ratio
        require(0 < ratio < 1, "ratio", ratio, "lie between 0 and 1")
        top, ok = _least_zeroing(batch, factors, inputs)
        steps = np.geomspace(1, ratio, count("size", size))
        return inputs.deliver(top * steps.astype(top.dtype), ok)
