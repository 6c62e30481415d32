"""Penalty grids that suit the data, and the coefficients along them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import _training
from jaxml._checks import count, require
from jaxml._runtime.data import Data
from jaxml._runtime.folds import Folds
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.scaling import Scaling
from jaxml._runtime.trees import frozen, host, static, take
from jaxml._table import Columns, Table, Tabular, crossed, entries
from jaxml._warnings import warn_of_failures
from jaxml.model import Model
from jaxml.models._linear import BoundLinear, LinearPredictor
from jaxml.selection._cross_validate import candidates
from jaxml.selection._grid import Grid
from jaxml.solvers._glm.design import Coefficients, rows_last
from jaxml.solvers._glm.exact import Exact
from jaxml.status import statuses


def _bind_linear(models: list[Model], inputs: Any) -> _training.Group:
    groups = _training.bind(models, inputs)
    if len(groups) > 1 or not isinstance(groups[0].models.stacked, BoundLinear):
        raise ValueError(
            "This needs generalised linear models that differ only in their penalties."
        )
    return groups[0]


def l1_grid(
    model: Model | Callable[[], Model],
    x: Any,
    y: Any,
    size: int = 50,
    *,
    ratio: float | None = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
) -> Any:
    """Values of `l1` that fall geometrically from the least that zeroes every coefficient.

    Args:
        model: A generalised linear model, or its constructor.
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
        group = _bind_linear([model() if callable(model) else model], inputs)
        bound, data = group.models[0], group.data
        assert isinstance(bound, BoundLinear)
        n, d = data.x.shape
        ratio = (1e-2 if d > n else 1e-3) if ratio is None else ratio
        require(0 < ratio < 1, "ratio", ratio, "lie between 0 and 1")
        empty = dataclasses.replace(
            bound, l2=np.zeros((), data.x.dtype), l1=None, solver=Exact(), init=None
        )
        alone = group._replace(
            models=type(group.models).of([empty]), data=dataclasses.replace(data, x=data.x[:, :0])
        )
        found = _training.train(alone, Folds.everything(n), np.zeros((1, 2), np.uint32))[1]
        top = host(_largest_slope(*to_device((empty, data, found.params.intercept[0, 0, 0]))))
        require(
            top > 0, "the slope of the loss in the coefficients", top, "be above 0 for some column"
        )
        # The margin keeps rounding from letting a coefficient in at the first value.
        steps = np.geomspace(1, ratio, count("size", size)) * (1 + 64 * np.finfo(top.dtype).eps)
        return inputs.precision.deliver(top * steps.astype(top.dtype))


@jax.jit
@exact_matmul
def _largest_slope(model: BoundLinear, data: Data, intercept: jax.Array) -> jax.Array:
    scaling, counts = Scaling.of(data.x, data.weight, model.intercept), data.weight > 0
    y, offset = rows_last(data, model.family)
    slope = data.weight[None] * model.family.slope(offset + intercept.reshape(-1, 1), y)
    gradient = slope @ jnp.where(counts[:, None], scaling.columns(data.x), 0)
    return jnp.max(jnp.abs(gradient) * scaling.metric(model.standardize)[None] ** -0.5)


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

    def _table(self) -> Table:
        used = np.reshape(self.coef, (len(self.axes), len(self.terms), -1)).any(axis=2)
        summary = [("columns used", np.sum(used, axis=1)), ("status", statuses(self.status))]
        return Table("CoefficientPath", self.axes.columns() + summary)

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
        grid = {
            "l1": l1_grid(make_model(l1=1.0), x, y, weight=weight, offset=offset, labelled=labelled)
        }
    axes = Grid.of(grid)
    with _training.reading(x, y, weight, offset, labelled) as inputs:
        group, folds = (
            _bind_linear(candidates(make_model, axes), inputs),
            Folds.everything(inputs.n),
        )
        found = host(
            _training.train(group, folds, _training.seed_keys(None, 1, [group]), inputs.valid)[1]
        )
        warn_of_failures(found.status[:, :, 0], axes.labels(), [group], folds)
        arrays = take((*Coefficients(*found.params), found.status), (slice(None), 0, 0))
        coef, intercept, status = inputs.precision.deliver(
            [a.reshape(axes.shape + a.shape[1:]) for a in arrays]
        )
    predictor = group.predictors[0]
    assert isinstance(predictor, LinearPredictor)
    return CoefficientPath(coef, intercept, status, axes, predictor, inputs.columns)
