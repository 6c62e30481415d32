"""Linear models."""

import functools
from typing import Any

import jax
import numpy as np

from jaxml._runtime.precision import precision_for
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import host
from jaxml.families._cox import Cox
from jaxml.families._custom import Custom
from jaxml.families._family import Family
from jaxml.families._weighted import ClassWeight
from jaxml.models._linear.model import GLM
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties._penalty import Penalty
from jaxml.preprocessing._strata import Stratified
from jaxml.saving._features import read_features, write_features
from jaxml.saving._likeness import probe, require, require_outputs, required
from jaxml.saving._mixed import read_effects, write_effects
from jaxml.saving._parts import FAMILIES, PENALTIES, name_in, read_part, write_part
from jaxml.saving._values import Reader, Writer

_OPTIONS = "l2", "l1", "standardize", "intercept", "classes"


def _linked(family: Family, snapshots: Snapshots, z: np.ndarray) -> Any:
    with precision_for(z) as precision:
        return host(precision.cast(host(family)).fitted_output(z, snapshots))


def write(predictor: LinearPredictor, params: Any, out: Writer) -> dict[str, Any]:
    """The model and its parameters."""
    model = predictor.model
    family = write_part(FAMILIES, model.family, out)
    if family["name"] == "own":
        z = probe(np.asarray(params.intercept))
        family |= {"probe": out(z), "outputs": out((_linked(model.family, model.snapshots, z),))}
    parts = model.penalty.parts if model.penalty else ()
    return {
        "family": family,
        "penalties": [write_part(PENALTIES, part, out) for part in parts],
        "class_weight": out(model.class_weight and model.class_weight.weights),
        "features": write_features(model.features, out),
        "targets": out(predictor.targets),
        "output": predictor.kind,
        "params": out.fields(params, params._fields),
        **out.fields(model, _OPTIONS),
        **({} if model.effects is None else {"effects": write_effects(model.effects, out)}),
    }


def _read_family(node: Any, source: Reader, like: Any) -> tuple[Family, Snapshots]:
    if node["name"] != "own":
        return read_part(FAMILIES, node, source), {}
    family, z = required(like, GLM, "your family").family, source(node["probe"])
    require(type(family).__name__ == node["class"], "its family")
    require(not isinstance(family, Custom) or family.shape == z.shape[1:], "its outputs")
    with precision_for(z):
        snapshots = family.link_snapshots(z.dtype) if isinstance(family, Custom) else {}
    link = functools.partial(_linked, family, snapshots)
    require_outputs(link, z, source(node["outputs"]), "the inverse link")
    return family, snapshots


def _read_penalty(nodes: Any, source: Reader, like: Any) -> Penalty | None:
    own = [node["class"] for node in nodes if node["name"] == "own"]
    parts = [read_part(PENALTIES, node, source) for node in nodes if node["name"] != "own"]
    if own:
        given = required(like, GLM, "your penalty").penalty
        theirs = [part for part in (given.parts if given else ()) if not name_in(PENALTIES, part)]
        require([type(part).__name__ for part in theirs] == own, "its penalty")
        parts += theirs
    return functools.reduce(Penalty.__add__, parts) if parts else None


def read(node: Any, source: Reader, like: Any) -> tuple[LinearPredictor, Any]:
    """Undoes `write`."""
    family, snapshots = _read_family(node["family"], source, like)
    kind, options = family.extra.params, source.fields(node, _OPTIONS)
    params = kind(**source.fields(node["params"], kind._fields))
    if params.coef.shape[1:] != params.intercept.shape:
        raise ValueError(f"The parameters have shapes {jax.tree.map(np.shape, params)}.")
    require(family.kind == node["output"], "what its family's output means")
    if isinstance(family, Custom) and family.shape:
        require(family.names == source(node["targets"]), "the names of its outputs")
    weights, classes = source(node["class_weight"]), options["classes"]
    features = read_features(node["features"], source, like, len(params.coef))
    if features.steps and isinstance(features.steps[0], Stratified):
        family = Cox(*features.steps[0].groupings)
    model = GLM(
        penalty=_read_penalty(node["penalties"], source, like),
        solver=None,
        family=family,
        class_weight=None if weights is None else ClassWeight(weights, classes),
        steps=(),
        features=features,
        effects=read_effects(node["effects"], source, features) if "effects" in node else None,
        snapshots=snapshots,
        **options,
    )
    return LinearPredictor(family.kind, classes, model, source(node["targets"])), params
