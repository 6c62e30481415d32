"""Linear models."""

import functools
from typing import Any

import jax
import numpy as np

from jaxml import families
from jaxml._core.coefficients import Coefficients
from jaxml._runtime.precision import following
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import host
from jaxml.families._binary import Bernoulli, Binomial, Probit
from jaxml.families._categorical import Categorical
from jaxml.families._continuous import Gamma, Gaussian
from jaxml.families._counts import NegativeBinomial, Poisson
from jaxml.families._cox import Cox
from jaxml.families._custom import Custom
from jaxml.families._family import Family
from jaxml.families._joint import Joint
from jaxml.families._ordinal import Ordinal
from jaxml.families._overdispersed import Overdispersed
from jaxml.families._quantile import Pinball
from jaxml.families._tweedie import Tweedie
from jaxml.families._weighted import ClassWeight
from jaxml.models._linear.joint import JointGLM, JointPredictor
from jaxml.models._linear.model import GLM
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties._bounds import Bounds
from jaxml.penalties._group import Group
from jaxml.penalties._penalty import Penalty
from jaxml.penalties._quadratic import QuadraticForm
from jaxml.saving._features import read_features, write_features
from jaxml.saving._likeness import probe, require, require_outputs, required
from jaxml.saving._values import Reader, Writer

# By the name in the file: the class, and the numbers that it is made from.
_FAMILIES: dict[str, tuple[Any, tuple[str, ...]]] = {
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
_PENALTIES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "group": (Group, ("strength", "groups")),
    "quadratic": (QuadraticForm, ("matrix",)),
    "bounds": (Bounds, ("low", "high")),
}
_OPTIONS = "l2", "l1", "standardize", "intercept", "classes"


def _write_part(table: dict[str, Any], part: Any, out: Writer) -> dict[str, Any]:
    for name, (kind, numbers) in table.items():
        if type(part) is kind:
            return {"name": name, **out.fields(part, numbers)}
    return {"name": "own", "class": type(part).__name__}


def _read_part(table: dict[str, Any], node: Any, source: Reader) -> Any:
    kind, numbers = table[node["name"]]
    return (families.tweedie if kind is Tweedie else kind)(**source.fields(node, numbers))


def _linked(family: Family, snapshots: Snapshots, z: np.ndarray) -> Any:
    with following(z) as precision:
        return host(precision.cast(host(family)).fitted_output(z, snapshots))


def write(predictor: LinearPredictor, params: Any, out: Writer) -> dict[str, Any]:
    """The model and its parameters."""
    model = predictor.model
    family = _write_part(_FAMILIES, model.family, out)
    if family["name"] == "own":
        z = probe(np.asarray(params.intercept))
        family |= {"probe": out(z), "outputs": out((_linked(model.family, model.snapshots, z),))}
    parts = model.penalty.parts if model.penalty else ()
    return {
        "family": family,
        "penalties": [_write_part(_PENALTIES, part, out) for part in parts],
        "class_weight": out(model.class_weight and model.class_weight.weights),
        "features": write_features(model.features, out),
        "targets": out(predictor.targets),
        "output": predictor.kind,
        "params": out.fields(params, params._fields),
        **out.fields(model, _OPTIONS),
    }


def _read_family(node: Any, source: Reader, like: Any) -> tuple[Family, Snapshots]:
    if node["name"] != "own":
        return _read_part(_FAMILIES, node, source), {}
    family, z = required(like, GLM, "your family").family, source(node["probe"])
    require(type(family).__name__ == node["class"], "its family")
    with following(z):
        snapshots = family.link_snapshots(z.dtype) if isinstance(family, Custom) else {}
    require_outputs(_linked(family, snapshots, z), source(node["outputs"]), "the inverse link")
    return family, snapshots


def _read_penalty(nodes: Any, source: Reader, like: Any) -> Penalty | None:
    own = [node["class"] for node in nodes if node["name"] == "own"]
    parts = [_read_part(_PENALTIES, node, source) for node in nodes if node["name"] != "own"]
    if own:
        given = required(like, GLM, "your penalty").penalty
        built_in = [kind for kind, _ in _PENALTIES.values()]
        theirs = [part for part in (given.parts if given else ()) if type(part) not in built_in]
        require([type(part).__name__ for part in theirs] == own, "its penalty")
        parts += theirs
    return functools.reduce(Penalty.__add__, parts) if parts else None


def read(node: Any, source: Reader, like: Any) -> tuple[LinearPredictor, Any]:
    """Undoes `write`."""
    family, snapshots = _read_family(node["family"], source, like)
    joint, options = isinstance(family, Joint), source.fields(node, _OPTIONS)
    kind = getattr(family, "params", Coefficients) if joint else Coefficients
    params = kind(**source.fields(node["params"], kind._fields))
    if params.coef.shape[1:] != params.intercept.shape:
        raise ValueError(f"The parameters have shapes {jax.tree.map(np.shape, params)}.")
    require(family.kind == node["output"], "what its family's output means")
    weights, classes = source(node["class_weight"]), options["classes"]
    model = (JointGLM if joint else GLM)(
        penalty=_read_penalty(node["penalties"], source, like),
        solver=None,
        family=family,
        class_weight=None if weights is None else ClassWeight(weights, classes),
        steps=(),
        features=read_features(node["features"], source, like, len(params.coef)),
        snapshots=snapshots,
        **options,
    )
    predictor = JointPredictor if joint else LinearPredictor
    return predictor(family.kind, classes, model, source(node["targets"])), params
