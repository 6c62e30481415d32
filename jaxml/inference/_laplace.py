"""Standard errors and evidence from the curvature at a fit."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import numpy as np

from jaxml import _training
from jaxml._checks import is_traced, one_of
from jaxml._indexes import require_one_order
from jaxml._runtime import tables
from jaxml._runtime.inputs import numbered
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import host, namespace
from jaxml.inference._approximation import Laplace
from jaxml.inference._bindings import Bindings, bound_to, given_scale
from jaxml.inference._curvature import Estimates, Soundness, expand, scores
from jaxml.inference._density import fitted
from jaxml.inference._sample import encoded
from jaxml.models._staged import BoundCustom
from jaxml.results import Fit, check_fit
from jaxml.status import Status

_MOST_PARAMETERS = 5000
_KINKED = (
    "The fit has an L1 penalty or a Laplace prior, so its posterior is not near a normal one. "
    "Sample jm.log_posterior instead."
)
_REFUSALS = Soundness(
    "The objective here is not the fit's. Pass the same x, y, weight and offset as to jm.fit.",
    _KINKED,
    "The fit is on the edge of a constraint, where a normal approximation does not hold. Add a "
    "prior, or sample jm.log_posterior.",
    "The Hessian at the fit is singular or not positive definite: some combination of the "
    "parameters is undetermined, or the loss has no curvature. Drop a parameter or add a prior.",
    "The data have no more rows than the fit has parameters, so the noise cannot be estimated.",
    "The fit is not at the mode for these data. Pass the same x, y, weight and offset as to "
    "jm.fit, and let its solver converge.",
)


def laplace(
    fit: Fit,
    x: Any,
    y: Any = None,
    *,
    weight: Any = None,
    offset: Any = None,
    robust: bool | str = False,
    clusters: Any = None,
    scale: Any = None,
    information: str = "observed",
    labelled: Any = None,
) -> Laplace:
    """The normal approximation at a fit: standard errors, intervals and evidence.

    It raises where the approximation does not hold: for a failed fit, an L1 penalty, a singular
    Hessian, or a mode on the edge of a constraint. When traced, the results are then NaN.

    Args:
        fit: Of a generalised linear model, a distribution or a custom model. A custom loss must be
            a negative log-likelihood or `losses.squared_error`, unless the errors are robust.
        x: The features that it was fitted to.
        y: The targets, likewise.
        weight: The weights, likewise. They count repeats of a row.
        offset: The offsets, likewise.
        robust: True or `"HC0"` for sandwich errors; `"HC1"` scales them by `n / (n - k)`.
        clusters: A label per row. Gives sandwich errors that allow any dependence within each of
            the `G` clusters, scaled by `G / (G - 1) * (n - 1) / (n - k)`.
        scale: The square root of the dispersion, or `"pearson"` to estimate it. By default it is
            estimated for least squares and the gamma family, and is 1 otherwise.
        information: `"observed"` uses the Hessian. `"expected"` uses Fisher's information, which
            differs for a link that is not canonical and for nonlinear least squares.
        labelled: False for the rows whose `y` is unknown.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [1, 2, 3, 4, 5], [1, 3, 4, 8, 13]
        >>> laplace(jm.fit(jm.models.linear(), x, y), x, y).se.coef.round(4)
        array([0.4726])
    """
    one_of("robust", robust, (False, True, "HC0", "HC1"))
    one_of("information", information, ("observed", "expected"))
    if isinstance(scale, str):
        one_of("scale", scale, ("pearson",))
    require_one_order(x=x, y=y, weight=weight, clusters=clusters)
    model = _model_of(fit, offset)
    sandwich = robust if isinstance(robust, str) else "HC0" if robust else None
    sandwich = sandwich if clusters is None else "clustered"
    x = encoded(model, tables.with_columns(x, fit.columns))
    with _training.reading(x, y, weight, offset, labelled) as inputs:
        bindings = bound_to(model, inputs, fit.params)
        noise = _noise(bindings, sandwich)
        pearson = isinstance(scale, str) or (scale is None and noise in ("normal", "gamma"))
        known = given_scale(1.0 if pearson or scale is None else scale, bindings)
        if clusters is not None:
            clusters = _clusters(clusters, bindings)
        bound, data = to_device((bindings.model, bindings.data))
        given = to_device((inputs.floats(fit.objective), known))
        found, inverse, soundness = host(
            expand(bound, data, *given, expected=information == "expected", pearson=pearson)
        )
        if sandwich:
            soundness = soundness._replace(spare_rows=found.df > 1e-3)
        for holds, refusal in zip(soundness, _REFUSALS, strict=True):
            if not is_traced(holds) and not holds:
                raise ValueError(refusal)
        if sandwich:
            rows = host((scores(bound, data), data.weight))
            found = found._replace(working_cov=_sandwich(found, inverse, *rows, sandwich, clusters))
        if sandwich or not pearson:
            found = found._replace(df=namespace(found.df).full_like(found.df, np.inf))
        usable = fit.solution.status <= int(Status.FINISHED)
        valid = functools.reduce(operator.and_, [*soundness, usable, inputs.valid])
        if noise == "none" or (noise == "fixed" and scale is not None):
            noise, blank = "none", found.n * np.nan
            found = found._replace(log_likelihood=blank, log_evidence=blank)
        found, valid = inputs.deliver((found, valid), valid)
    space = getattr(bindings.model, "space", None)
    return Laplace(fit, found, valid, space, sandwich, noise)


def _model_of(fit: Fit, offset: Any) -> Any:
    """The model that a fit remembers, unless the fit alone shows that there is no approximation."""
    check_fit(fit, offset)
    model = getattr(fit.predictor, "model", None)
    if model is None:
        raise ValueError(
            "fit must be of a generalised linear model, a custom model or a distribution."
        )
    if getattr(model, "l1", None) is not None:
        if is_traced(model.l1) or np.any(model.l1):
            raise ValueError(_KINKED)
        model = dataclasses.replace(model, l1=None)
    if not is_traced(fit.status) and fit.status > Status.FINISHED:
        raise ValueError(f"The fit has no standard errors, since its status is: {fit.status}.")
    size = sum(np.size(a) for a in fitted(fit.solution.params))
    if size > _MOST_PARAMETERS:
        raise ValueError(f"The fit has {size} parameters, and the limit is {_MOST_PARAMETERS}.")
    return model


def _noise(bindings: Bindings, sandwich: str | None) -> str:
    model, noise = bindings.model, bindings.density.noise
    if noise == "normal" and isinstance(model, BoundCustom):
        arrays = range(len(model.functions.start.shape.free))
        if any(map(model.functions.penalty.reads, arrays)) and sandwich is None:
            raise ValueError(
                "The fit weighs a prior against a squared error that has no noise scale, so it is "
                "not a posterior mode. Write the loss with likelihoods.normal, or pass robust=True."
            )
    if noise == "none" and sandwich is None:
        raise ValueError(
            "The fit's loss is not a negative log-likelihood, so only sandwich errors hold. "
            "Pass robust=True."
        )
    return noise


def _clusters(labels: Any, bindings: Bindings) -> Any:
    inputs = bindings.inputs
    codes, counts = numbered("clusters", labels, inputs.n), host(bindings.data.weight) > 0
    several = (counts & (codes != codes[counts.argmax()])).any()
    inputs.require(several, "The number of clusters", 1, "be at least 2")
    return codes


@exact_matmul
def _sandwich(
    found: Estimates, inverse: Any, gradients: Any, weight: Any, kind: str, clusters: Any
) -> Any:
    """The covariance that each row's pull on the estimate implies."""
    pulls, n, spare = inverse @ gradients, weight.sum(), found.df / found.n
    if clusters is None:
        return (pulls * weight[None]) @ pulls.T / (spare if kind == "HC1" else 1)
    rows = namespace(pulls, weight).vstack([pulls * weight[None], weight[None]]).T
    totals: Any
    if is_traced(rows, clusters):
        totals = jax.ops.segment_sum(rows, clusters, len(weight))
    else:
        totals = np.zeros((clusters.max() + 1, rows.shape[1]), rows.dtype)
        np.add.at(totals, clusters, rows)
    count = (totals[:, -1] > 0).sum().astype(weight.dtype)
    return totals[:, :-1].T @ totals[:, :-1] * (count / (count - 1) * (n - 1) / (n * spare))
