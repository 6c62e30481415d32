"""Penalty grids that suit the data, and the coefficients along them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Model
from jaxml._core.display import Columns, Table, Tabular, crossed, entries
from jaxml._core.status import Status, statuses, usable
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._input.checks import count, is_traced, require
from jaxml._math.arrays import namespace
from jaxml._programs import jit
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host, signature, static, take
from jaxml.fitting import _training
from jaxml.fitting._warnings import warn_of_failures
from jaxml.models._groups import Candidate, Group, bind
from jaxml.models._linear.bound import BoundLinear, LinearPredictor, linear_predictor
from jaxml.selection._classes import classes_of, positive_of, titled
from jaxml.selection._cross_validate import candidates
from jaxml.selection._evaluation import in_grid_order
from jaxml.selection._grid import Grid
from jaxml.solvers._glm.design import Coefficients, rows_last
from jaxml.solvers._glm.exact import Exact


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
    once, twice = (host(group.models.stacked.l1) for group in (groups[0], groups[-1]))  # type: ignore[attr-defined]
    width = groups[0].data.x.shape[1]
    if once is None or (once.ndim == 1 and not takes_l1):
        return groups[0], np.ones(width, inputs.precision.dtype)
    if takes_l1:
        proportional = namespace(once, twice).allclose(twice, 2 * once, atol=0)
        inputs.require(proportional, "model's penalties", "not so", "be proportional to its l1")
    return groups[0], namespace(once).broadcast_to(once[0], (width,))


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
        bound, data = group.models[0], group.data
        assert isinstance(bound, BoundLinear)
        n, d = data.x.shape
        ratio = (1e-2 if d > n else 1e-3) if ratio is None else ratio
        require(0 < ratio < 1, "ratio", ratio, "lie between 0 and 1")
        free = host(factors == 0)
        inputs.require(~free.all() | (d == 0), "l1", 0, "be above 0 for some column")
        index = np.arange(d) if is_traced(free) else np.flatnonzero(free)
        l2 = host(bound.l2)
        l2 = namespace(l2).broadcast_to(l2, (d,))[index] if l2.ndim else l2
        null = dataclasses.replace(bound, l2=l2, l1=None, solver=Exact(), init=None)
        kept = np.empty((n, 0), data.x.dtype)
        if len(index):
            kept = _columns(*to_device((data.x, index, free[index])))
        alone = group._replace(models=Batch.of([null]), data=dataclasses.replace(data, x=kept))
        keys = np.zeros((1, 2), np.uint32)
        found = take(host(_training.train(alone, Folds.everything(n), keys)[1]), (0, 0, 0))
        ok = usable(found.status) | ~free.any()
        if not is_traced(ok) and not ok:
            raise ValueError(
                f"The fit to the columns whose l1 is 0 failed: {Status(found.status)}. "
                "Give them an l2, or an l1 above 0."
            )
        top = host(_largest_slope(*to_device((null, data, found.params, kept, factors))))
        require(
            top > 0, "the slope of the loss in the coefficients", top, "be above 0 for some column"
        )
        # The margin keeps rounding, and the tolerance of that fit, from letting a coefficient in at
        # the first value.
        eps = float(np.finfo(top.dtype).eps)
        margin = namespace(free).where(free.any(), eps**0.5, 64 * eps)
        steps = np.geomspace(1, ratio, count("size", size)) * (1 + margin)
        return inputs.deliver(top * steps.astype(top.dtype), ok)


@jit
def _columns(x: jax.Array, index: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept[None], x[:, index], 0)


@jit
@exact_matmul
def _largest_slope(
    model: BoundLinear, data: Data, params: Coefficients, kept: jax.Array, factors: jax.Array
) -> jax.Array:
    """The most that the loss falls for a unit of penalty, from a fit to the columns `kept`."""
    scaling, counts = Scaling.of(data.x, data.weight, model.intercept), data.weight > 0
    y, offset = rows_last(data, model.family)
    z = linear_predictor(params, jnp.where(counts[:, None], kept, 0), None)
    z = jnp.where(counts[None], z.reshape(len(z), -1).T, 0)
    slope = data.weight[None] * model.family.slope(offset + z, y)
    gradient = slope @ jnp.where(counts[:, None], scaling.columns(data.x), 0)
    steepest = jnp.abs(gradient).max(axis=0) * scaling.metric(model.standardize) ** -0.5
    return jnp.max(jnp.where(factors == 0, 0, steepest / jnp.where(factors == 0, 1, factors)))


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
