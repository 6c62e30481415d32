"""A model with its data and its likelihood: where `laplace` and `log_posterior` both start."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxml._core.contracts import Model, Predictor
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._math.arrays import Array
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.trees import frozen, host, static
from jaxml.families import Family
from jaxml.families._custom import NOISES, Custom
from jaxml.families._weighted import ClassWeighted
from jaxml.inference._custom_density import CustomDensity
from jaxml.inference._density import Density, Likelihood
from jaxml.inference._linear_density import LinearDensity
from jaxml.models._custom.staged import BoundCustom
from jaxml.models._groups import checked_model
from jaxml.models._linear.bound import BoundLinear


@frozen
class Bindings:
    """A model without its solver, and one call's data. It is `portable` if it can run on NumPy."""

    model: BoundLinear | BoundCustom
    data: Data
    likelihood: Likelihood = static()
    portable: bool = static()

    @property
    def family(self) -> Family | None:
        """A linear model's family."""
        return self.model.family if isinstance(self.model, BoundLinear) else None

    def density(self) -> Density:
        """The model's density. A custom model's needs traced arrays."""
        model, data = self.model, self.data
        if isinstance(model, BoundLinear):
            return LinearDensity.of(model, data, self.likelihood)
        start = model.initial(data, fixed_key())
        return CustomDensity(model, data.masked(), start, self.likelihood)


def _likelihood(model: BoundLinear | BoundCustom, data: Data, weight_kind: str) -> Likelihood:
    if isinstance(model, BoundLinear):
        family = model.family
        scale_shape = family.shape if family.noise == "normal" else ()
        precisions = not (family.couples_rows or (isinstance(family, Custom) and family.shape))
        return Likelihood(family.noise, weight_kind, family.loss_factor, scale_shape, 1, precisions)
    output = model.functions.predict.shape
    if model.meaning == "squares":
        per_row = math.prod(output.shape)
        return Likelihood("normal", weight_kind, per_row / 2, per_row=per_row)
    # A second output may be a fitted spread, which would take up the weights' units.
    single = sum(a.size for a in jax.tree.leaves(output)) == 1 or model.kind == "logits"
    precisions = model.meaning == "likelihood" or (data.y is not None and single)
    noise = "fixed" if model.meaning == "unknown" else NOISES[model.meaning]
    return Likelihood(noise, weight_kind, 1.0, takes_precisions=precisions)


def bound_to(model: Model, inputs: Inputs, params: Any, kind: str) -> tuple[Bindings, Predictor]:
    """Binds a model that has a likelihood of its parameters, under weights of some `kind`."""
    bound, data, predictor = checked_model(model).bind(inputs, params)
    if not isinstance(bound, BoundLinear | BoundCustom) or bound.couples_rows:
        raise ValueError(
            "model must be a generalised linear model, a custom model or a distribution, but it "
            f"is a {type(model).__name__}."
        )
    if isinstance(bound, BoundLinear) and np.ndim(bound.linear.penalty.ridge()) == 2:
        raise ValueError(
            "With an l2 for each target, the targets share no curvature. Fit those of one l2 "
            "together, and ask for their errors."
        )
    if data.labelled is not None:
        raise ValueError("unlabelled_loss is not a likelihood, so this model has no posterior.")
    bare = dataclasses.replace(bound, solver=None)  # type: ignore[arg-type]
    return Bindings(bare, data, _likelihood(bound, data, kind), bound.portable), predictor


def require_likelihood(bindings: Bindings, scale: object, sandwich: str) -> None:
    """Raises unless the weighted loss is a negative log-likelihood in units that are known.

    `scale` is the user's, and `sandwich` tells them how to get sandwich errors instead.
    """
    likelihood = bindings.likelihood
    if isinstance(bindings.family, ClassWeighted):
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


def given_scale(given: ArrayLike | None, bindings: Bindings, inputs: Inputs) -> Array:
    """Reads a noise scale that is known. None is 1."""
    scale = inputs.floats(host(tables.numbers("scale", 1.0 if given is None else given)))
    if scale.shape not in ((), shape := bindings.likelihood.scale_shape):
        raise ValueError(f"scale must have shape {shape}, but it has shape {scale.shape}.")
    inputs.require((scale > 0) & (scale < np.inf), "scale", scale, "be positive and finite")
    return scale * np.ones(shape, scale.dtype)
