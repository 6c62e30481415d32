"""A model with its data and its likelihood: where `laplace` and `log_posterior` both start."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.contracts import Bound, Predictor
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._runtime.trees import host
from jaxml.families._weighted import ClassWeighted
from jaxml.inference._custom_density import CustomDensity
from jaxml.inference._density import Density, Likelihood
from jaxml.inference._linear_density import LinearDensity
from jaxml.models._custom.staged import BoundCustom
from jaxml.models._groups import checked_model
from jaxml.models._linear.bound import BoundLinear


class Bindings(NamedTuple):
    """A model with one call's data.

    Attributes:
        portable: Whether the model's parts can run on NumPy.
    """

    inputs: Inputs
    model: Bound
    data: Data
    predictor: Predictor
    likelihood: Likelihood
    portable: bool


def _density_class(model: Bound) -> Any:
    return LinearDensity if isinstance(model, BoundLinear) else CustomDensity


def density_of(model: Bound, data: Data, weight_kind: str) -> Density:
    """The density of a bound linear or custom model."""
    kind = _density_class(model)
    return kind.of(model, data, kind.likelihood_of(model, data, weight_kind))


def bound_to(model: Any, inputs: Inputs, params: Any, weight_kind: str) -> Bindings:
    """Binds a model that has a likelihood of its parameters, and drops its solver."""
    bound, data, predictor = checked_model(model).bind(inputs, params)
    if not isinstance(bound, BoundLinear | BoundCustom) or bound.couples_rows:
        raise ValueError(
            "model must be a generalised linear model, a custom model or a distribution, but it "
            f"is a {type(model).__name__}."
        )
    if data.labelled is not None:
        raise ValueError("unlabelled_loss is not a likelihood, so this model has no posterior.")
    likelihood = _density_class(bound).likelihood_of(bound, data, weight_kind)
    bare = dataclasses.replace(bound, solver=None)  # type: ignore[arg-type]
    return Bindings(inputs, bare, data, predictor, likelihood, bound.portable)


def require_likelihood(bindings: Bindings, scale: Any, sandwich: str) -> None:
    """Raises unless the weighted loss is a negative log-likelihood in units that are known.

    Args:
        bindings: The model and its data.
        scale: The user's `scale`.
        sandwich: How to get sandwich errors instead, for the message.
    """
    likelihood = bindings.likelihood
    if isinstance(getattr(bindings.model, "family", None), ClassWeighted):
        raise ValueError(
            f"With class_weight the loss is not a likelihood. Leave it out, or {sandwich}."
        )
    if likelihood.noise == "none":
        raise ValueError(
            "The model's loss is not a negative log-likelihood, so only sandwich errors hold. "
            f"Write the loss with jaxml.likelihoods, or {sandwich}."
        )
    if likelihood.noise == "unknown" and (scale is None or callable(scale)):
        raise ValueError(
            "scale must be a number for a custom family, whose loss may be in any units. Pass "
            "scale=1 if the loss is a negative log-likelihood, or s if loss / s**2 is. Or "
            f"{sandwich}."
        )
    if likelihood.weight_kind == "precision" and not likelihood.takes_precisions:
        raise ValueError(
            "weight_kind is 'precision', but this model may fit its own spread, and a weight on "
            "its loss then counts repeats of the row. Put each row's precision in x and divide "
            f"its variance by that, or {sandwich}."
        )


def given_scale(scale: Any, bindings: Bindings) -> Any:
    """Reads a noise scale that is known."""
    inputs, shape = bindings.inputs, bindings.likelihood.scale_shape
    scale = inputs.floats(host(tables.numbers("scale", scale)))
    if scale.shape not in ((), shape):
        raise ValueError(f"scale must have shape {shape}, but it has shape {scale.shape}.")
    inputs.require((scale > 0) & (scale < np.inf), "scale", scale, "be positive and finite")
    return scale * np.ones(shape, scale.dtype)
