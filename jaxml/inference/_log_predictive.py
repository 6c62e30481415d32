"""The density of new rows under a fit or a posterior."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxml import families
from jaxml._core.contracts import Model
from jaxml._core.fit import Fit, check_fit
from jaxml._math.arrays import Array
from jaxml._runtime.trees import host
from jaxml.inference._approximation import Laplace
from jaxml.inference._bindings import bound_to, given_scale, require_concrete, require_density
from jaxml.inference._draws import Draws
from jaxml.inference._observation import new_precision
from jaxml.inference._predictive import Drawn, Normal, log_densities
from jaxml.inference._rows import rows_for
from jaxml.models._linear.predictor import LinearPredictor


def _with_trials(model: Any, trials: Any) -> Model:
    """The model for new rows, which do not share the trials of the fit's."""
    fitted: Any = getattr(getattr(model, "family", None), "trials", None)
    if trials is None and np.ndim(fitted):
        raise ValueError("trials is missing. The fit's own belong to the rows that it was given.")
    if trials is not None and fitted is None:
        raise ValueError("trials was given, but the fit's family had none.")
    if trials is None:
        return model
    family = (families.probit if model.family.name == "probit" else families.binomial)(trials)
    return dataclasses.replace(model, family=family)


def log_predictive(
    result: Fit | Laplace | Draws,
    x: Any,
    y: Any = None,
    *,
    offset: Any = None,
    weight: Any = None,
    trials: Any = None,
    scale: ArrayLike | None = None,
) -> Array:
    """The log-density of each row's `y`, constants included. The rows may be new ones.

    Args:
        result: A fit, for the density at its parameters. Or the result of `jm.laplace` or
            `jm.sample`, for the density averaged over that posterior.
        x: Features, which go through the steps that the fit learnt.
        y: Targets or class labels.
        offset: Needed if the fit had one.
        weight: The rows' precisions. After a fit with precision weights it is needed.
        trials: Needed if a binomial family was given trials for each of its own rows.
        scale: For a fit of least squares or the gamma family, the noise scale. A posterior has
            its own.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(jm.models.logistic(), [0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 1])
        >>> np.exp(log_predictive(fit, [0, 1], [1, 1])).round(4)
        array([0.5 , 0.75])
    """
    posterior = result if isinstance(result, Laplace | Draws) else None
    check_fit(fit := result if posterior is None else posterior.fit, offset)
    require_concrete("log_predictive", result, x, y, offset, weight, scale)
    assert isinstance(fit, Fit)
    if posterior is not None and scale is not None:
        raise ValueError("scale was given, but a posterior has its own.")
    if isinstance(result, Laplace) and result.noise == "none":
        raise ValueError("These errors do not come from a likelihood, so they give no density.")
    with rows_for(fit := fit.settled(), x, y, None, offset) as (model, inputs):
        precise = posterior is not None and posterior.weight_kind == "precision"
        precisions, inputs = new_precision(weight, precise, inputs), inputs.using(new_rows=True)
        kind = "frequency" if weight is None else "precision"
        bindings = host(bound_to(_with_trials(model, trials), inputs, fit.params, kind)[0])
        require_density(bindings)
        params, unseen = inputs.precision.cast(host(fit.solution.params)), None
        data = bindings.data.weighted(host(precisions))
        if isinstance(predictor := fit.predictor, LinearPredictor):
            shift, unseen = predictor.for_unknown(
                params, predictor.features.read(inputs), data.offset
            )
            data = dataclasses.replace(data, offset=host(shift))
        if isinstance(result, Draws):
            belief: Drawn | Normal = result._drawn
        elif isinstance(result, Laplace):
            belief = Normal(params, host(result.estimates))
        elif scale is None and bindings.likelihood.noise in ("normal", "gamma"):
            raise ValueError(
                "A fit does not hold the scale of its noise. Pass scale=, or jm.laplace(fit, x, y) "
                "of the training rows in place of the fit."
            )
        elif scale is not None and bindings.likelihood.noise == "fixed":
            raise ValueError("scale was given, but this model's likelihood has no noise scale.")
        else:
            belief = Drawn.at(params, given_scale(scale, bindings, inputs))
        belief = inputs.precision.cast(belief)
        logs = log_densities(bindings.on(data), belief, np.arange(inputs.n), unseen)
        return inputs.deliver(inputs.floats(logs))
