"""Checks `y` against a family, and gives the family in the form that solvers take."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._core.user_losses import meaning_of, returned_scalar
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs, column
from jaxml._data.reading import trials_of
from jaxml._data.stager import Stager
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._runtime.staging import abstract
from jaxml.families import Family
from jaxml.solvers._glm import families
from jaxml.solvers._glm.own import Own

Classes = _classes.Classes | None
Targets = tuple[families.Family, Any, Classes]


@dataclasses.dataclass(frozen=True)
class _InverseLink:
    """The user's function, with its result checked. Unlike a closure, it pickles."""

    function: Callable[[jax.Array], Any]

    def __call__(self, z: jax.Array) -> jax.Array:
        return returned_scalar("inverse_link", self.function(z), z.dtype)


def inverse_link(family: Family) -> Any:
    """The function from one row's linear predictor to its raw output, or None for the identity."""
    if family.name == "probit":
        return families.probit_logit
    return None if family.inverse_link is None else _InverseLink(family.inverse_link)


def targets(family: Family, classes: Classes, inputs: Inputs, stage: Stager) -> Targets:
    """The solvers' family, the targets as it takes them, and the classes if there are any."""
    name = family.name
    if name == "categorical":
        classes = _classes.resolve(classes, inputs)
        return families.Categorical((len(classes),)), inputs.codes(classes), classes
    if name == "custom":
        return _own(family, classes, inputs, stage)
    if name in ("bernoulli", "binomial", "probit"):
        if name == "bernoulli" or (family.trials is None and _one_column(inputs)):
            binary = families.Probit() if name == "probit" else families.Bernoulli()
            return binary, *_two_classes(name, classes, inputs)
        counted = families.Probit() if name == "probit" else families.Binomial()
        return counted, _outcomes(family, inputs), None
    if name == "gaussian":
        y = measurements(inputs)
        return families.Gaussian(y.shape[1:]), y, None
    y = column("y", inputs.floats(inputs.y))
    if name == "gamma":
        inputs.require_of_y(y > 0, y, "be positive")
        return families.Gamma(), y, None
    inputs.require_of_y(y >= 0, y, "not be negative")
    if name == "poisson":
        return families.Poisson(), y, None
    return families.NegativeBinomial(inputs.floats(family.concentration)), y, None


def _one_column(inputs: Inputs) -> bool:
    return getattr(inputs.raw_y, "shape", ())[1:] in ((), (1,))


def measurements(inputs: Inputs) -> Any:
    """`y` as floats: a vector, or a matrix of several targets."""
    y = inputs.floats(inputs.y)
    return y if np.ndim(y) == 2 and y.shape[1] > 1 else column("y", y)


def _two_classes(name: str, classes: Classes, inputs: Inputs) -> tuple[Any, Classes]:
    default = (0, 1) if is_traced(inputs.labels) else None
    classes = _classes.resolve(classes or default, inputs)
    if len(classes) != 2:
        subject = "logistic" if name == "bernoulli" else f"The {name} family"
        hint = " For counts, give the family trials=." * (name in ("binomial", "probit"))
        raise ValueError(
            f"{subject} takes two classes, but y has {len(classes)}, starting {classes[:3]}. "
            f"Use models.softmax.{hint}"
        )
    return inputs.codes(classes), classes


def _outcomes(family: Family, inputs: Inputs) -> Any:
    """Successes and failures, shape `(n, 2)`."""
    y = inputs.floats(inputs.y)
    inputs.require_of_y(y >= 0, y, "not be negative")
    if family.trials is not None:
        y, trials = column("y", y), trials_of(family.trials, family.index, inputs)
        inputs.require_of_y(y <= trials, y, "not exceed trials")
        shares = (y <= 1).all() & (trials > 1).any()
        inputs.require_of_y((y % 1 == 0) | ~shares, y, "count successes; multiply shares by trials")
        y = namespace(y, trials).stack([y, trials - y], axis=1)
    if y.shape[1:] != (2,):
        raise ValueError(f"y must be two columns, successes and failures, but it is {y.shape}.")
    return y


def _own(family: Family, classes: Classes, inputs: Inputs, stage: Stager) -> Targets:
    if family.output == "logit" and _one_column(inputs):
        codes, classes = _two_classes("custom", classes, inputs)
        y = inputs.floats(codes)
    else:
        y, classes = measurements(inputs), None
    dtype, given, link = inputs.precision.dtype, family.loss, inverse_link(family)
    assert given is not None
    z = jax.ShapeDtypeStruct((), dtype)
    row = abstract(y, 1)

    def checked(output: jax.Array, y: jax.Array) -> jax.Array:
        return returned_scalar("loss", given(output, y), output.dtype)

    loss = stage("loss", checked, z, row)
    inverse = link and stage("inverse_link", link, z)
    return Own(loss, inverse, family.output, row.shape, meaning_of(given)), y, classes  # type: ignore[arg-type]
