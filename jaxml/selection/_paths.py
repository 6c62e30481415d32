"""Penalty grids that suit the data, and the coefficients along them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Model
from jaxml._core.display import Columns, Table, Tabular, crossed, entries
from jaxml._core.status import Status, statuses, usable
from jaxml._data.designs import Dense
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import count, is_traced, require
from jaxml._math.arrays import Array, namespace, portable
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import Batch, frozen, host, signature, static, take
from jaxml.families._family import rows_last
from jaxml.fitting import _training
from jaxml.fitting._warnings import warn_of_failures
from jaxml.models._groups import Candidate, Group, bind
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.predictor import LinearPredictor, linear_predictor
from jaxml.penalties._norms import L2
from jaxml.selection._classes import classes_of, positive_of, titled
from jaxml.selection._cross_validate import candidates
from jaxml.selection._evaluation import in_grid_order
from jaxml.selection._grid import Grid
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.problem import Rows


def _bind_linear(models: list[Model | Candidate], inputs: Inputs) -> list[Group]:
    groups = bind(models, inputs)
    kinds = {(signature(g.models[0]), g.predictors[0].classes, id(g.data.x)) for g in groups}
    if len(kinds) > 1 or not isinstance(groups[0].models.stacked, BoundLinear):
        raise ValueError(
            "This needs generalised linear models that differ only in their penalties."
        )
    return groups


def _with_factors(model: Any, inputs: Inputs) -> tuple[Group, Any]:
    """The bound model, and each column's penalty for a unit of `l1`."""
    parameters = inspect.signature(model).parameters.values() if callable(model) else ()
    takes_l1 = any(p.name == "l1" or p.kind == p.VAR_KEYWORD for p in parameters)
    keywords = [{"l1": 1.0}, {"l1": 2.0}] if takes_l1 else [{}]
    models = [Candidate(model, each) for each in keywords] if callable(model) else [model]
    groups = [_bind_linear([each], inputs)[0] for each in models]
    once, twice = (host(group.predictors[0].model.l1) for group in (groups[0], groups[-1]))  # type: ignore[attr-defined]
    if groups[0].predictors[0].model.penalty is not None:  # type: ignore[attr-defined]
        raise ValueError("l1_grid takes no penalty but l1 and l2. Give the grid yourself.")
    width = groups[0].data.x.shape[1]
    if once is None or (once.ndim == 0 and not takes_l1):
        return groups[0], np.ones(width, inputs.precision.dtype)
    if takes_l1:
        proportional = namespace(once, twice).allclose(twice, 2 * once, atol=0)
        inputs.require(proportional, "model's penalties", "not so", "be proportional to its l1")
    return groups[0], namespace(once).broadcast_to(once, (width,))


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
        inputs.without_influence_at_zero()
        group, factors = _with_factors(model, inputs)
        bound, data = group.models[0], _training.placed(group, Folds.everything(inputs.n))
        assert isinstance(bound, BoundLinear)
        n, d = data.x.shape
        ratio = (1e-2 if d > n else 1e-3) if ratio is None else ratio
        require(0 < ratio < 1, "ratio", ratio, "lie between 0 and 1")
        free = host(factors == 0)
        inputs.require(~free.all() | (d == 0), "l1", 0, "be above 0 for some column")
        index = np.arange(d) if is_traced(free) else np.flatnonzero(free)
        l2 = host(bound.shrinkage).ridge()
        l2 = namespace(l2).broadcast_to(l2, (d,))[index] if l2.ndim else l2
        null = dataclasses.replace(bound, shrinkage=L2(l2), solver=Exact(), init=None)
        kept = np.empty((n, 0), data.x.dtype)
        if len(index):
            kept = _columns(data.x, index, free[index])
        alone = group._replace(models=Batch.of([null]), data=dataclasses.replace(data, x=kept))
        keys = np.zeros((1, 2), np.uint32)
        found = take(host(_training.train(alone, Folds.everything(n), keys)[1]), (0, 0, 0))
        ok = usable(found.status) | ~free.any()
        if not is_traced(ok) and not ok:
            raise ValueError(
                f"The fit to the columns whose l1 is 0 failed: {Status(found.status)}. "
                "Give them an l2, or an l1 above 0."
            )
        top = host(_largest_slope(null, data, found.params, kept, factors))
        require(
            top > 0, "the slope of the loss in the coefficients", top, "be above 0 for some column"
        )
        # The margin keeps rounding, and the tolerance of that fit, from letting a coefficient in at
        # the first value.
        eps = float(np.finfo(top.dtype).eps)
        margin = namespace(free).where(free.any(), eps**0.5, 64 * eps)
        steps = np.geomspace(1, ratio, count("size", size)) * (1 + margin)
        return inputs.deliver(top * steps.astype(top.dtype), ok)


@portable
def _columns(x: Array, index: Array, kept: Array) -> Array:
    return namespace(x).where(kept[None], x[:, index], 0)


@portable
@exact_matmul
def _largest_slope(
    model: BoundLinear, data: Data, params: Coefficients, kept: Array, factors: Array
) -> Array:
    """The most that the loss falls for a unit of penalty, from a fit to the columns `kept`."""
    xp, data = namespace(data), dataclasses.replace(data, x=(data.x, kept)).counted()
    design = Dense(data.x[0])
    scaling = design.moments(data.weight, model.intercept)
    rows = Rows.of(design.standardized(scaling.center, scaling.factor), data)
    z = rows_last(linear_predictor(params, data.x[1], None)) + rows.offset
    gradient = rows.transpose_times(data.weight[None] * model.family.slope(z, rows.y))[:, 1:]
    steepest = abs(gradient).max(axis=0) * scaling.metric(model.standardize) ** -0.5
    return xp.max(xp.where(factors == 0, 0, steepest / xp.where(factors == 0, 1, factors)))


@frozen
class CoefficientPath(Tabular):
    """Fits to all the rows along a grid.

    Attributes:
        coef: Shape `(*grid, terms)`, then classes or targets if there are several.
        intercept: Shape `grid`, then likewise.
        status: Codes of `Status`, shape `grid`.
        columns: The names of the columns of `x`, if it was a table.
    """

    coef: Any
    intercept: Any
    status: Any
    axes: Grid
    predictor: LinearPredictor
    columns: tuple[Any, ...] | None = static()

    @property
    def grid(self) -> dict[str, Any]:
        """Each keyword's values."""
        return self.axes.values

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return tuple(self.predictor.terms(self.columns, self.coef.shape[np.ndim(self.status)]))

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """A classifier's labels."""
        return self.predictor.classes

    @property
    def positive_class(self) -> Any:
        """The class that a binary model's coefficients favour, or None."""
        return positive_of(self.classes)

    def _table(self) -> Table:
        used = np.reshape(host(self.coef), (len(self.axes), len(self.terms), -1)).any(axis=2)
        summary = [("columns used", np.sum(used, axis=1)), ("status", statuses(self.status))]
        return Table(
            titled("CoefficientPath", classes_of([self.predictor])), self.axes.columns() + summary
        )

    def _tidy(self) -> Columns:
        params = host(Coefficients(self.coef, self.intercept))
        points = [take(params, index) for index in np.ndindex(self.axes.shape)]
        names, order = self.predictor.layout(points[0], self.columns)
        keys = crossed([*self.axes.columns(), ("status", statuses(self.status))], names)
        return [*keys, ("coef", np.concatenate([entries(point)[order] for point in points]))]

    @property
    def _batched(self) -> bool:
        return np.ndim(self.status) != len(self.axes.names)


def coefficient_path(
    make_model: Callable[..., Model],
    x: Any,
    y: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
) -> CoefficientPath:
    """Fits a generalised linear model to all the rows, at every point of a grid.

    Args:
        make_model: A function of the grid's keywords, such as `models.linear`.
        x: Features.
        y: Targets.
        grid: The values of each penalty. By default, `l1` runs along `l1_grid`.
        weight: As for `jm.fit`.
        offset: As for `jm.fit`.
        labelled: As for `jm.fit`.
    """
    if grid is None:
        grid = {"l1": l1_grid(make_model, x, y, weight=weight, offset=offset, labelled=labelled)}
    axes = Grid.of(grid)
    with _training.reading(x, y, weight, offset, labelled) as inputs:
        groups = _bind_linear(candidates(make_model, axes), inputs)
        folds, keys = Folds.everything(inputs.n), _training.seed_keys(None, 1, groups)
        parts = [host(_training.train(group, folds, keys, inputs.valid)[1]) for group in groups]
        found = _training.failures_marked(in_grid_order(groups, parts))
        warn_of_failures(found.status[:, :, 0], axes.labels(), groups, folds)
        arrays = take((*Coefficients(*found.params), found.status), (slice(None), 0, 0))
        coef, intercept, status = inputs.precision.deliver(
            [a.reshape(axes.shape + a.shape[1:]) for a in arrays]
        )
    predictor = groups[0].predictors[0]
    assert isinstance(predictor, LinearPredictor)
    return CoefficientPath(coef, intercept, status, axes, predictor, inputs.columns)
