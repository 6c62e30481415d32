"""Rows with their targets, as the model that a fit keeps reads them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxml._core.contracts import Model
from jaxml._core.fit import Fit, check_fit
from jaxml._data.inputs import Inputs
from jaxml._math.arrays import Array, portable
from jaxml._runtime.precision import in_float64, to_device
from jaxml._runtime.trees import host
from jaxml.fitting import _training
from jaxml.inference._bindings import (
    Bindings,
    bound_to,
    require_concrete,
)
from jaxml.inference._sample import encoded
from jaxml.models._custom.constructor import Custom


@contextlib.contextmanager
def rows_for(fit: Fit, x: Any, y: Any, weight: Any, offset: Any) -> Iterator[tuple[Model, Inputs]]:
    """The model that a settled fit keeps, and some rows with their targets as it reads them."""
    check_fit(fit, offset)
    if (model := getattr(fit.predictor, "model", None)) is None:
        raise ValueError("The fit must be of a generalised linear model, or of a custom one.")
    params, classes = fit.solution.params, fit.classes
    float32 = functools.partial(fit.predictor.has_float32_params, params)
    rows = encoded(model, fit.columns_of(x)), y, weight, offset
    with _training.reading(*rows, None, float32, in_float64(params)) as inputs:
        if isinstance(model, Custom) and classes and classes != tuple(range(len(classes))):
            model = dataclasses.replace(model, classes=classes)
            inputs = inputs.with_classes(classes)
        yield model, inputs


@contextlib.contextmanager
def own_rows(
    fit: Fit, x: Any, y: Any, weight: Any, offset: Any, kind: str
) -> Iterator[tuple[Bindings, Inputs]]:
    """The fit's own rows on the host, bound at its parameters, with weights of some `kind`."""
    require_concrete("This", fit, x, y, weight, offset)
    with rows_for(fit, x, y, weight, offset) as (model, inputs):
        bindings = host(bound_to(model, inputs, fit.params, kind)[0])
        yield at_fit(bindings, fit, inputs), inputs


def at_fit(bindings: Bindings, fit: Fit, inputs: Inputs) -> Bindings:
    """Masked, and at the fit's parameters. Raises unless its objective is that of these rows."""
    bindings = bindings.on(bindings.data.masked()).at(
        inputs.precision.cast(host(fit.solution.params))
    )
    found = _objective(bindings if bindings.portable else to_device(bindings))
    if not np.isclose(found, fit.objective, 1e-3, 1e-6 * bindings.data.weight.sum()):
        raise ValueError("These are not the fit's rows. Pass the same x, y, weight and offset.")
    return bindings


@portable
def _objective(bindings: Bindings) -> Array:
    return bindings.model.objective(bindings.start, bindings.data)
