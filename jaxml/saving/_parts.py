"""What the format calls the built-in parts of models."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxml import families
from jaxml.families._binary import Bernoulli, Binomial, Probit
from jaxml.families._categorical import Categorical
from jaxml.families._continuous import Gamma, Gaussian
from jaxml.families._counts import NegativeBinomial, Poisson
from jaxml.families._cox import Cox
from jaxml.families._ordinal import Ordinal
from jaxml.families._overdispersed import Overdispersed
from jaxml.families._quantile import Pinball
from jaxml.families._tweedie import Tweedie
from jaxml.penalties._bounds import Bounds
from jaxml.penalties._group import Group
from jaxml.penalties._quadratic import QuadraticForm
from jaxml.preprocessing._impute import Impute
from jaxml.preprocessing._polynomial import Polynomial
from jaxml.saving._values import Reader, Writer

# By the name in the file: the class, and the numbers that it is made from.
Table = dict[str, tuple[Any, tuple[str, ...]]]

FAMILIES: Table = {
    "gaussian": (Gaussian, ()),
    "bernoulli": (Bernoulli, ()),
    "binomial": (Binomial, ("trials",)),
    "probit": (Probit, ("trials",)),
    "softmax": (Categorical, ()),
    "poisson": (Poisson, ()),
    "negative_binomial": (NegativeBinomial, ("concentration",)),
    "estimated_negative_binomial": (Overdispersed, ()),
    "gamma": (Gamma, ()),
    "tweedie": (Tweedie, ("power",)),
    "cox": (Cox, ()),
    "ordinal": (Ordinal, ()),
    "quantile": (Pinball, ("quantile",)),
}
PENALTIES: Table = {
    "group": (Group, ("strength", "groups")),
    "quadratic": (QuadraticForm, ("matrix", "names")),
    "bounds": (Bounds, ("low", "high", "names")),
}
STEPS: Table = {
    "impute": (Impute, ("strategy", "indicator")),
    "polynomial": (Polynomial, ("degree", "interactions")),
}
_IN_NN = "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"
ACTIVATIONS = {name: getattr(jax.nn, name) for name in (*_IN_NN, "softplus")} | {"tanh": jnp.tanh}


def name_in(table: Table, part: Any) -> str | None:
    """None for a part of the user's."""
    return next((name for name, (kind, _) in table.items() if type(part) is kind), None)


def activation_name(function: Any) -> str | None:
    """None for anything but a built-in activation."""
    return next((name for name, known in ACTIVATIONS.items() if known is function), None)


def write_part(table: Table, part: Any, out: Writer) -> dict[str, Any]:
    """Its name and its numbers."""
    if name := name_in(table, part):
        return {"name": name, **out.fields(part, table[name][1])}
    return {"name": "own", "class": type(part).__name__}


def read_part(table: Table, node: Any, source: Reader) -> Any:
    """Undoes `write_part`, for a built-in one."""
    kind, numbers = table[node["name"]]
    return (families.tweedie if kind is Tweedie else kind)(**source.fields(node, numbers))
