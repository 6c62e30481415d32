"""Models made of the user's functions, and distributions."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxml._data.inputs import Inputs
from jaxml._data.read_inputs import read_inputs
from jaxml._runtime.params import Parts
from jaxml._runtime.precision import precision_for
from jaxml._runtime.trees import host
from jaxml.fitting._api import is_minimum
from jaxml.models._custom import tables
from jaxml.models._custom.distribution import Distribution
from jaxml.models._custom.functions import FunctionModel
from jaxml.models._custom.staged import CustomPredictor
from jaxml.saving._features import read_features, write_features
from jaxml.saving._likeness import probe, require, require_outputs, required
from jaxml.saving._values import Reader, Writer

_DISTRIBUTION = "name", "fixed", "size", "labels"


@contextlib.contextmanager
def _reading(rows: Any, params: Parts) -> Iterator[Inputs]:
    with precision_for(params.free) as precision:
        yield read_inputs(precision, rows[0], offset=rows[1])


def _predicted(predictor: CustomPredictor, params: Parts, rows: Any) -> Any:
    with _reading(rows, params) as inputs:
        # Made-up integers may overflow or be out of range, which only rows with weight must not.
        inputs = dataclasses.replace(inputs, weight=np.zeros_like(inputs.weight))
        return host(dataclasses.replace(predictor, reader=None).predict(params, inputs))


def _names(predictor: CustomPredictor) -> tuple[str, ...]:
    return tuple(map(jax.tree_util.keystr, predictor.forward.skeleton.paths()))


def write(predictor: CustomPredictor, params: Parts, out: Writer) -> dict[str, Any]:
    """The arrays, and what tells whether `like` computes the same from them."""
    if is_minimum(predictor):
        raise ValueError("A result of jm.minimize has no model to load. Store its params yourself.")
    rows, model = probe(predictor.traces[0].program.arguments[1:]), predictor.model
    node = {
        "names": out(_names(predictor)),
        "fitted": out(tuple(params.free)),
        "kept": out(tuple(params.fixed)),
        "preprocessing": out(tuple(jax.tree.leaves(params.state))),
        "probe": out(rows, "x"),
        "output": predictor.kind,
        "classes": out(predictor.classes),
    }
    if predictor.features is not None:
        node["features"] = write_features(predictor.features, out)
    elif predictor.reader is not None:
        node["levels"] = out(predictor.reader.levels, "A series of x")
    if isinstance(model, Distribution):
        prior = {"has_prior": model.log_prior is not None}
        return node | {"distribution": out.fields(model, _DISTRIBUTION) | prior}
    return node | {"outputs": out(tuple(jax.tree.leaves(_predicted(predictor, params, rows))))}


def _model(node: Any, source: Reader, like: Any) -> FunctionModel | Distribution:
    if (own := node.get("distribution")) is None:
        return required(like, FunctionModel, "your model's functions")  # type: ignore[type-abstract]
    prior = required(like, Distribution, "your log_prior").log_prior if own["has_prior"] else None
    require(prior is not None or not own["has_prior"], "having a log_prior")
    return Distribution(log_prior=prior, **source.fields(own, _DISTRIBUTION))


def read(node: Any, source: Reader, like: Any) -> tuple[CustomPredictor, Parts]:
    """Undoes `write`."""
    model, rows = _model(node, source, like), source(node["probe"])
    free, fixed = list(source(node["fitted"])), list(source(node["kept"]))
    with _reading(rows, Parts(free, fixed)) as inputs:
        predictor, wanted = model.restored(inputs, node["output"], source(node["classes"]))
        state, structure = source(node["preprocessing"]), jax.tree.structure(wanted.state)
        require(len(state) == len(jax.tree.leaves(wanted.state)), "what preprocess learns")
        params = Parts(free, fixed, jax.tree.unflatten(structure, state))
        require(_names(predictor) == source(node["names"]), "the names of its parameters")
        shapes = [jax.tree.map(np.shape, [p.free, p.fixed, p.state]) for p in (params, wanted)]
        require(shapes[0] == shapes[1], "the shapes of its parameters or its state")
    if "outputs" in node:
        outputs = source(node["outputs"])
        require_outputs(lambda rows: _predicted(predictor, params, rows), rows, outputs, "predict")
    # `jm.laplace` must not learn the preprocessing anew, if the fit went on from another.
    kept = predictor.model and predictor.model.going_on(predictor, params)
    predictor = dataclasses.replace(predictor, model=kept)
    if "features" in node:
        features = read_features(node["features"], source, like, rows[0].shape[1])
        return predictor.reading(tables.Reader(features)), params
    return predictor.reading(
        tables.Reader(None, source(node["levels"])) if "levels" in node else None
    ), params
