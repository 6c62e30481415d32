"""Reads a model's features, offsets, trials and first parameters in the terms of one call."""

from typing import Any

import jax
import numpy as np

from jaxml._runtime import tables
from jaxml._runtime.inputs import Inputs, column
from jaxml._runtime.trees import host


def matrix_of_width(inputs: Inputs, width: int) -> Any:
    """New rows, which must have as many columns as those of the fit."""
    if (found := inputs.matrix.shape[1]) != width:
        raise ValueError(f"x has {found} columns, but the fit was given {width}.")
    return inputs.matrix


def shaped_offset(inputs: Inputs, shape: tuple[int, ...]) -> Any:
    """The offset for a raw output whose rows have this shape."""
    if inputs.offset is None:
        return None
    found, wanted = jax.tree.map(np.shape, inputs.offset), (inputs.n, *shape)
    if found != wanted and not (found == (inputs.n, 1) and not shape):
        raise ValueError(f"offset must have shape {wanted}, but it has shape {found}.")
    return inputs.offset.reshape(wanted)


def shaped(name: str, value: Any, shape: tuple[int, ...], inputs: Inputs) -> Any:
    """One array of parameters. A last axis of size 1 may be left out."""
    array = inputs.floats(host(tables.numbers(name, value)))
    if shape not in (array.shape, (*array.shape, 1)):
        raise ValueError(f"{name} must have shape {shape}, but it has shape {array.shape}.")
    return array.reshape(shape)


def trials_of(trials: Any, inputs: Inputs) -> Any:
    """A binomial's trials: one number, or one per row."""
    trials = inputs.floats(trials)
    if trials.ndim and len(trials := column("trials", trials)) != inputs.n:
        raise ValueError(f"trials has {len(trials)} rows but the data have {inputs.n}.")
    return trials
