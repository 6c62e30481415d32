"""A model with its data and its likelihood: where `laplace` and `log_posterior` both start."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxml._core.contracts import Bound, Model, Predictor
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._input.checks import is_traced, refuse_distribution
from jaxml._math.arrays import Array
from jaxml._programs import transforming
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
    """A model without its solver, and one call's data.

    Attributes:
        portable: Whether it can run on NumPy.
        start: A solver's parameters, in place of those that the model was bound with.
    """

    model: BoundLinear | BoundCustom
    data: Data
    likelihood: Likelihood = static()
    portable: bool = static()
    start: Any = None

    def at(self, params: Any) -> "Bindings":
        """With another `start`."""
        return dataclasses.replace(self, start=params)

    def on(self, data: Any) -> "Bindings":
        """With other rows, or other weights."""
        return dataclasses.replace(self, data=data)

    @property
    def family(self) -> Family | None:
        """A linear model's family."""
        return self.model.family if isinstance(self.model, BoundLinear) else None

    def density(self) -> Density:
        """The model's density. A custom model's needs traced arrays."""
        model, data = self.model, self.data
        if isinstance(model, BoundLinear):
            model = model if self.start is None else dataclasses.replace(model, init=self.start)
            return LinearDensity.of(model, data, self.likelihood)
        start = model.initial(data, fixed_key()) if self.start is None else self.start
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
    return bindings_of(bound, data, kind, type(model).__name__), predictor


def bindings_of(
    bound: Bound, data: Data, kind: str, name: str = "model of another kind"
) -> Bindings:
    """Raises unless the model, which has this `name`, has a likelihood of its parameters."""
    if not isinstance(bound, BoundLinear | BoundCustom) or bound.couples_rows:
        raise ValueError(
            "model must be a generalised linear model, a custom model or a distribution, but it "
            f"is a {name}."
        )
    if isinstance(bound, BoundLinear) and np.ndim(bound.linear.penalty.ridge()) == 2:
        raise ValueError(
            "With an l2 for each target, the targets share no curvature. Fit those of one l2 "
            "together, and ask for their errors."
        )
    if data.labelled is not None:
        raise ValueError("unlabelled_loss is not a likelihood, so this model has no posterior.")
    bare = dataclasses.replace(bound, solver=None)  # type: ignore[arg-type]
    return Bindings(bare, data, _likelihood(bound, data, kind), bound.portable)


def require_concrete(name: str, *arguments: Any) -> None:
    """Raises inside a transformation, for a function whose course depends on its results."""
    if is_traced(arguments) or transforming():
        raise ValueError(f"{name} needs concrete arguments. Use it outside jit, grad and vmap.")


def require_density(bindings: Bindings) -> None:
    """Raises unless each row's loss is its own negative log-density, or may be taken for that."""
    family, noise = bindings.family, bindings.likelihood.noise
    if family and (family.kinked or (family.couples_rows and family.extra.shape is None)):
        raise ValueError(
            f"The {family.name} model has no density for a row. Use jm.laplace, or its own loss."
        )
    if isinstance(family, ClassWeighted):
        raise ValueError("With class_weight the loss is not a likelihood. Leave it out.")
    if bindings.likelihood.weight_kind == "precision" and noise in ("fixed", "unknown"):
        raise ValueError(
            "This model has no noise scale for precision weights to divide, so they give no "
            "density. For a rate, pass its count, with the log of the exposure as the offset."
        )
    if noise in ("none", "quasi"):
        raise ValueError(
            "The model's loss is not a whole negative log-likelihood, so it gives no density. "
            "Write one with jaxml.likelihoods."
        )


def require_prior(bindings: Bindings) -> None:
    """Raises for a penalty that is not a log-prior."""
    if isinstance(model := bindings.model, BoundLinear) and not model.linear.penalty.has_log_prior:
        raise ValueError(
            "The model's penalty has no log_prior, so there is no posterior. Give its class that "
            "method."
        )


def require_posterior(bindings: Bindings, scale: object) -> None:
    """Raises unless the model has a posterior, given the user's `scale`."""
    refuse_distribution("scale", scale)
    if bindings.family is not None and (bindings.family.kinked or bindings.family.couples_rows):
        require_density(bindings)
    require_likelihood(bindings, scale, "use jm.laplace with robust=True")
    require_prior(bindings)
    if (noise := bindings.likelihood.noise) == "fixed" and scale is not None:
        raise ValueError("scale was given, but this model's likelihood has no noise scale.")
    if noise == "quasi" and (scale is None or callable(scale)):
        raise ValueError(
            "scale must be a number for this family, whose loss lacks the terms in its "
            "dispersion. jm.laplace estimates one, as .scale."
        )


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
