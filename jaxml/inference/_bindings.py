"""A model with its data and its density: where `laplace` and `log_posterior` both start."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._runtime import tables
from jaxml._runtime.data import Data
from jaxml._runtime.inputs import Inputs
from jaxml._runtime.staging import abstract
from jaxml.inference._density import Density
from jaxml.inference._linear_density import density_of
from jaxml.model import Bound, Predictor
from jaxml.models._groups import checked_model
from jaxml.models._linear import BoundLinear
from jaxml.models._staged import BoundCustom


class Bindings(NamedTuple):
    """A model with one call's data. `density` holds shapes alone."""

    inputs: Inputs
    model: Bound
    data: Data
    predictor: Predictor
    density: Density


def bound_to(model: Any, inputs: Inputs, params: Any) -> Bindings:
    """Binds a model that has a likelihood of its parameters, and drops its solver."""
    bound, data, predictor = checked_model(model).bind(inputs, params)
    if not isinstance(bound, BoundLinear | BoundCustom):
        raise ValueError(
            "model must be a generalised linear model, a custom model or a distribution, but it "
            f"is a {type(model).__name__}."
        )
    if data.labelled is not None:
        raise ValueError("unlabelled_loss is not a likelihood, so this model has no posterior.")
    bound = dataclasses.replace(bound, solver=None)  # type: ignore[arg-type]
    return Bindings(inputs, bound, data, predictor, _density.eval_shape(*abstract((bound, data))))


_density = jax.jit(density_of)


def given_scale(scale: Any, bindings: Bindings) -> Any:
    """Reads a noise scale that is known."""
    inputs, shape = bindings.inputs, bindings.density.scale_shape
    scale = inputs.floats(tables.numbers("scale", scale))
    if scale.shape not in ((), shape):
        raise ValueError(f"scale must have shape {shape}, but it has shape {scale.shape}.")
    inputs.require((scale > 0) & (scale < np.inf), "scale", scale, "be positive and finite")
    return scale * np.ones(shape, scale.dtype)
