"""Reads a model's features, offsets, trials and first parameters in the terms of one call."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxml._data.inputs import Inputs, column
from jaxml._input import tables
from jaxml._input.columns import class_order, column_order
from jaxml._input.domains import Domain
from jaxml._input.indexes import RowLabels
from jaxml._math.arrays import Array
from jaxml._runtime.trees import host


def matrix_of_width(inputs: Inputs, width: int) -> Any:
    """New rows, which must have as many columns as those of the fit."""
    if (given := inputs.matrix.shape[1]) != width:
        raise ValueError(f"x has {given} columns, but the fit was given {width}.")
    return inputs.matrix


def shaped_offset(
    inputs: Inputs,
    shape: tuple[int, ...],
    classes: tuple[Any, ...] | None = None,
    targets: tuple[Any, ...] | None = None,
) -> Any:
    """The offset for a raw output whose rows have this shape, and stand for classes or targets."""
    if inputs.offset is None:
        return None
    if inputs.offset_is_scalar:
        return inputs.offset.reshape(-1, *[1] * len(shape)) * np.ones(
            (1, *shape), inputs.offset.dtype
        )
    given, wanted = jax.tree.map(np.shape, inputs.offset), (inputs.n, *shape)
    if given != wanted and not (given == (inputs.n, 1) and not shape):
        raise ValueError(f"offset must have shape {wanted}, but it has shape {given}.")
    names = inputs.offset_columns
    order = class_order(names, classes) or column_order("offset", names, "y", targets)
    return (inputs.offset if order is None else inputs.offset[:, order]).reshape(wanted)


def shaped(name: str, value: Any, shape: tuple[int, ...], inputs: Inputs) -> Any:
    """One array of parameters. A last axis of size 1 may be left out."""
    array = inputs.floats(host(tables.numbers(name, value)))
    if shape not in (array.shape, (*array.shape, 1)):
        raise ValueError(f"{name} must have shape {shape}, but it has shape {array.shape}.")
    return array.reshape(shape)


def per_row(name: str, given: ArrayLike, domain: Domain, inputs: Inputs) -> Array:
    """An argument that is one number or one for each row, as shape `(n,)`."""
    inputs.require_in_order(**{name: given})
    value = inputs.floats(host(tables.numbers(name, given)))
    if value.ndim and len(value := column(name, value)) not in (1, inputs.n):
        raise ValueError(f"{name} has {len(value)} rows but the data have {inputs.n}.")
    inputs.require(domain.contains(value), name, value, domain.rule)
    return value * np.ones(inputs.n, value.dtype)


def trials_of(trials: Any, index: RowLabels | None, inputs: Inputs) -> Any:
    """A binomial's trials: one number, or one per row."""
    inputs.require_in_order(trials=index)
    trials = inputs.floats(trials)
    if trials.ndim and len(trials := column("trials", trials)) != inputs.n:
        raise ValueError(f"trials has {len(trials)} rows but the data have {inputs.n}.")
    return trials
