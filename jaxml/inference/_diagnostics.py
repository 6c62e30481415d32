"""Residuals, leverage and Cook's distance."""

import dataclasses

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.display import Columns, Table, Tabular, crossed
from jaxml._math.arrays import Array, portable
from jaxml._math.output import Output
from jaxml._objective.model import linear_predictor
from jaxml._runtime.trees import frozen, host
from jaxml.families._cox import Cox
from jaxml.families._family import rows_last
from jaxml.inference._bindings import Bindings
from jaxml.inference._expansion import expanded
from jaxml.inference._predictive import placed
from jaxml.inference._weights import precisions
from jaxml.models._linear.bound import BoundLinear

KINDS = "deviance", "pearson", "response"


@frozen
class Influence(Tabular):
    """The result of `Laplace.influence`, for one observation of each row.

    Attributes:
        leverage: The diagonal of the hat matrix.
        standardized: Pearson's residual over its own standard error.
        cooks_distance: How far the fit would move without it: the squared distance in standard
            errors, over the effective number of parameters.
    """

    leverage: Array
    standardized: Array
    cooks_distance: Array

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.leverage)[:-1]

    def _table(self) -> Table:
        n, *shape = np.shape(self.standardized)
        rows: Columns = [("row", np.arange(n)), ("leverage", np.asarray(self.leverage))]
        columns = crossed(rows, [("target", np.arange(size)) for size in shape])
        numbers = [
            (name, np.ravel(getattr(self, name))) for name in ("standardized", "cooks_distance")
        ]
        return Table("Influence", columns + numbers)


def residuals(bindings: Bindings, kind: str) -> np.ndarray:
    """Those of concrete rows, at the parameters that the bindings start at. NaN for no weight."""
    weight = bindings.data.weight
    with np.errstate(all="ignore"):
        values = np.asarray(_residuals(*placed(bindings.on(bindings.data.masked())), kind=kind))
    root = precisions(bindings.likelihood.weight_kind, weight) ** (0.5 * (kind != "response"))
    return (
        np.where(weight > 0, root, np.nan)
        .astype(values.dtype)
        .reshape(-1, *[1] * (values.ndim - 1))
        * values
    )


@portable(static="kind")
def _residuals(bindings: Bindings, kind: str) -> Array:
    model, data, params = bindings.model, bindings.data, bindings.start
    if not isinstance(model, BoundLinear):
        mean = Output(model.kind, model.evaluate(params, data)[0]).mean
        if getattr(mean, "shape", 0) != np.shape(data.y) or not (
            kind == "response" or bindings.likelihood.noise == "normal"
        ):
            raise ValueError(
                "A custom model has response residuals only, and only if it predicts the mean of y."
            )
        return data.y - mean
    z, y = rows_last(linear_predictor(params, data.x, data.offset)), rows_last(data.y)
    family = model.linear.given(params).family_on(y, data.weight)
    shape, gain = (len(data.weight), *model.family.shape), model.family.loss_factor
    if isinstance(model.family, Cox):
        return _martingale(-family.slope(z, y)[0], y[1], kind)
    if kind == "response":
        mean = Output(model.kind, family.output(z.T.reshape(shape))).mean
        if model.kind == "logits":
            return (data.y[:, None] == np.arange(mean.shape[1])[None]) - mean
        observed = (
            data.y[:, 0] / data.y.sum(axis=1) if model.kind == "logit" and len(y) == 2 else data.y
        )
        if observed.shape != mean.shape:
            raise ValueError("This family does not predict the mean of y, so it has no residuals.")
        return observed - mean
    slope, several = family.slope(z, y), len(z) > 1 and not family.least_squares
    variance, least = family.information(z, y), family.least_loss(y)
    needed = variance if kind == "pearson" else least
    if several or family.kinked or needed is None:
        raise ValueError(f"The {family.name} family has no {kind} residuals. Use kind='response'.")
    if kind == "pearson":
        return (-slope * (gain / needed) ** 0.5).T.reshape(shape)
    sizes = (2 * (family.loss(z, y) - needed).clip(0)) ** 0.5
    return (((slope < 0) * 2 - 1).astype(z.dtype) * sizes).T.reshape(shape)


def _martingale(excess: Array, event: Array, kind: str) -> Array:
    """Cox's residuals, given the events beyond those that were expected."""
    if kind == "response":
        return excess
    if kind == "pearson":
        return excess / np.sqrt(event - excess)
    logs = np.log(np.where(event > 0, event - excess, 1))
    return np.sign(excess) * np.sqrt(np.maximum(-2 * (excess + logs), 0))


def influence(bindings: Bindings, scale: Array, rank: Array | None) -> Influence:
    """For the rows that the bindings' start was fitted to. A concentration counts as known."""
    model, params = bindings.model, bindings.start
    if (
        not isinstance(model, BoundLinear)
        or model.kind == "logits"
        or model.family.kinked
        or isinstance(model.family, Cox)
        or (model.family.outputs > 1 and not model.family.least_squares)
    ):
        raise ValueError(
            "Leverage needs a linear model of one mean or probability for each target."
        )
    fixed = dataclasses.replace(model.having(family=model.family.given(params)), init=None)
    bindings = dataclasses.replace(bindings, model=fixed, start=Coefficients(*params[:2]))
    found = expanded(bindings, scale, rank, pearson=False, leverages=True)
    assert found.leverages is not None
    leverage = found.leverages * precisions(bindings.likelihood.weight_kind, bindings.data.weight)
    pearson, size = residuals(bindings, "pearson"), found.estimates.size / scale.size
    spare = (1 - leverage).reshape(-1, *[1] * scale.ndim)
    with np.errstate(all="ignore"):
        spare = np.where(spare > 100 * np.finfo(spare.dtype).eps, spare, np.nan)
        standardized = pearson / (scale[None] * np.sqrt(spare))
    leverage = np.where(bindings.data.weight > 0, leverage, np.nan)
    return host(Influence(leverage, standardized, standardized**2 * (1 - spare) / (spare * size)))
