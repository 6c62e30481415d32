"""The coefficients of a linear model along a grid of penalties."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Model
from jaxml._core.display import Columns, Table, Tabular, crossed, entries
from jaxml._core.status import statuses
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._runtime.trees import frozen, host, signature, static, take
from jaxml._runtime.vmapped import leading
from jaxml.fitting import _training
from jaxml.fitting._warnings import warn_of_failures
from jaxml.models._groups import Candidate, CandidateBatch, bind
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.selection._classes import classes_of, positive_of, titled
from jaxml.selection._cross_validate import candidates
from jaxml.selection._grid import Grid
from jaxml.selection._penalty_grids import l1_grid, resolved
from jaxml.selection._rounds import in_grid_order


def _bind_linear(models: list[Model | Candidate], inputs: Inputs) -> list[CandidateBatch]:
    batches = bind(models, inputs)

    def kind(batch: CandidateBatch) -> Any:
        model = batch.predictors[0].model  # type: ignore[attr-defined]
        return signature(batch.models[0]), model.classes, id(model.features.steps)

    linear = all(isinstance(batch.models.stacked, BoundLinear) for batch in batches)
    if not linear or len(set(map(kind, batches))) > 1:
        raise ValueError(
            "This needs generalised linear models that differ only in their penalties."
        )
    return batches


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

    _batch_aware = ("grid", "terms", "classes", "positive_class")

    @property
    def grid(self) -> dict[str, Any]:
        """Each keyword's values."""
        return self.axes.values

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return tuple(self.predictor.terms)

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
        names, order = self.predictor.layout(points[0])
        keys = crossed([*self.axes.columns(), ("status", statuses(self.status))], names)
        return [*keys, ("coef", np.concatenate([entries(point)[order] for point in points]))]

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.status, len(self.axes.shape))


def coefficient_path(
    make_model: Callable[..., Model],
    x: Any,
    y: Any,
    *,
    grid: Any = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
) -> CoefficientPath:
    """Fits a generalised linear model to all the rows, at every point of a grid.

    Args:
        make_model: A function of the grid's keywords, such as `models.linear`.
        x: Features.
        y: Targets.
        grid: As for `jm.cross_validate`. By default, `l1` runs along `l1_grid`.
        weight: As for `jm.fit`.
        offset: As for `jm.fit`.
        labelled: As for `jm.fit`.
    """
    if grid is None:
        grid = {"l1": l1_grid(make_model, x, y, weight=weight, offset=offset, labelled=labelled)}
    axes = Grid.of(grid)
    models = candidates(make_model, axes)
    with _training.reading(x, y, weight, offset, labelled, models=models) as inputs:
        axes = resolved(axes, make_model, inputs)
        batches = _bind_linear(candidates(make_model, axes), inputs)
        folds, keys = Folds.everything(inputs.n), _training.seed_keys(None, 1, batches)
        parts = [host(_training.train(batch, folds, keys, inputs.valid)[1]) for batch in batches]
        solution = _training.failures_marked(in_grid_order(batches, parts))
        warn_of_failures(solution.status[:, :, 0], axes.labels(), batches, folds)
        arrays = take((*solution.params[:2], solution.status), (slice(None), 0, 0))
        coef, intercept, status = inputs.precision.deliver(
            [a.reshape(axes.shape + a.shape[1:]) for a in arrays]
        )
    predictor = batches[0].predictors[0]
    assert isinstance(predictor, LinearPredictor)
    return CoefficientPath(coef, intercept, status, axes, predictor, inputs.columns)
