"""What the pictures of coefficients share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxml._input import tables
from jaxml._input.checks import require
from jaxml._input.frames import is_raw
from jaxml._runtime.trees import host
from jaxml.fitting._training import reading
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.plot._text import short


def spreads(x: Any, terms: Sequence[str], result: Any) -> np.ndarray:
    """The standard deviation of each term's column in `x`, or 1 without `x`.

    `x` holds the rows that a fit or a path takes, or a column for each term. A level's column is
    its indicator.
    """
    if x is None:
        return np.ones(len(terms))
    features = getattr(getattr(result, "predictor", None), "features", None)
    if features and (is_raw(x) or features.encoding.levels or features.state is not None):
        with reading(
            tables.with_columns(x, result.columns, unused=features.unused(result.columns or ()))
        ) as inputs:
            scaling = host(features.read(inputs).design).moments(inputs.weight, True)
        return scaling.scale * (scaling.varies | scaling.held)
    if (columns := tables.column_names(x)) is not None:
        named = dict(zip(tables.names_or_positions(columns, 0), columns, strict=True))
        if missing := [term for term in terms if term not in named]:
            raise ValueError(f"x must have a column for each term, but it lacks {missing[:8]}.")
        x = tables.with_columns(x, tuple(named[term] for term in terms))
    values = np.asarray(tables.numbers("x", x), float)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] != (len(terms),) or not len(values):
        raise ValueError(
            f"x must have rows, and a column for each of the {len(terms)} terms, but it has shape "
            f"{values.shape}."
        )
    require(np.isfinite(values), "x", values, "be finite")
    return values.std(axis=0)


def outputs(predictor: LinearPredictor, shape: tuple[int, ...]) -> dict[Any, str | None]:
    """The classes or targets, given the intercept's shape, and what a legend calls each."""
    for kind, labels in predictor.outputs(shape):
        plain = kind == "class" and isinstance(labels[0], str)
        return {label: label if plain else f"{kind} {short(label)}" for label in labels}
    return {None: None}


def quantity(x: Any) -> str:
    """What is drawn, once coefficients are multiplied by `spreads(x)`."""
    return "coefficient" if x is None else "coefficient per column s.d."
