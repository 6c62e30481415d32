"""Multilayer perceptrons."""

import math
from typing import Any

import numpy as np

from jaxml._programs.staging import abstract, map_rows
from jaxml._runtime.precision import precision_for, to_device
from jaxml._runtime.snapshots import snapshot
from jaxml._runtime.trees import host
from jaxml.models._custom.mlp import MLP, Layer, NetworkPredictor
from jaxml.saving._features import read_features, write_features
from jaxml.saving._likeness import probe, require_outputs, required
from jaxml.saving._parts import ACTIVATIONS, activation_name
from jaxml.saving._values import Reader, Writer


def _activated(predictor: NetworkPredictor, rows: np.ndarray) -> Any:
    with precision_for(rows):
        return host(map_rows(*to_device((predictor.network(rows.dtype).activations[0], rows))))


def write(predictor: NetworkPredictor, layers: list[Layer], out: Writer) -> dict[str, Any]:
    """The model and its parameters."""
    name = activation_name(predictor.activation) or ("own" if predictor.hidden else "relu")
    activation = {"name": name}
    if activation["name"] == "own":
        rows = probe(layers[0].bias)
        activation |= {"probe": out(rows), "outputs": out((_activated(predictor, rows),))}
    return {
        "activation": activation,
        "layers": [out.fields(layer, Layer._fields) for layer in layers],
        "features": write_features(predictor.features, out),
        "output": predictor.kind,
        **out.fields(predictor, ("shape", "classes")),
    }


def read(node: Any, source: Reader, like: Any) -> tuple[NetworkPredictor, list[Layer]]:
    """Undoes `write`."""
    layers = [Layer(**source.fields(layer, Layer._fields)) for layer in node["layers"]]
    hidden, shape = tuple(len(layer.bias) for layer in layers[:-1]), source(node["shape"])
    shapes = list(zip(hidden, (*hidden[1:], math.prod(shape)), strict=False))
    if [layer.weight.shape for layer in layers[1:]] != shapes:
        raise ValueError("The layers' shapes do not fit together.")
    activation, own = node["activation"], node["activation"]["name"] == "own"
    if own:
        function = required(like, MLP, "your activation").activation
    else:
        function = ACTIVATIONS[activation["name"]]
    with precision_for(layers):
        traces = [snapshot(function, abstract(a.bias)) if own else () for a in layers[:-1]]
    features = read_features(node["features"], source, like, len(layers[0].weight))
    rest = shape, node["output"], source(node["classes"])
    predictor = NetworkPredictor(traces, features, function, hidden, *rest)
    if own:
        rows, outputs = source(activation["probe"]), source(activation["outputs"])
        require_outputs(lambda rows: _activated(predictor, rows), rows, outputs, "the activation")
    return predictor, layers
