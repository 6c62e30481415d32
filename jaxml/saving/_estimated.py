"""Bayes classifiers and clusters."""

from typing import Any

from jaxml.models._bayes.counted_classes import CountedPredictor, Tables
from jaxml.models._clustering.kmeans import Centres, Memberships
from jaxml.models._estimated import LogitsPredictor
from jaxml.saving._values import Reader, Writer
from jaxml.solvers._clustering.gaussians import Densities, Gaussians

_FACTORS = "factor", "whitening", "log_peak", "floored"


def write(predictor: LogitsPredictor, params: Any, out: Writer) -> dict[str, Any]:
    """The model and its parameters."""
    if isinstance(params, Densities):
        kind, arrays = "gaussians", out.fields(params.gaussians, Gaussians._fields)
        arrays |= out.fields(params, _FACTORS)
    elif isinstance(params, Tables):
        kind, arrays = params.family, out.fields(params, ("weights", "probabilities"))
    else:
        kind, arrays = "centres", out.fields(params, Centres._fields)
    shared = out.fields(predictor, ("classes", "width"))
    return {"kind": kind, "output": predictor.kind, "params": arrays, **shared}


def read(node: Any, source: Reader, like: Any) -> tuple[LogitsPredictor, Any]:
    """Undoes `write`."""
    kind, arrays = node["kind"], node["params"]
    shared = node["output"], source(node["classes"]), node["width"]
    if len(source(arrays["weights"])) != len(shared[1]):
        raise ValueError("The parameters are for another number of classes.")
    if kind == "gaussians":
        gaussians = Gaussians(**source.fields(arrays, Gaussians._fields))
        return LogitsPredictor(*shared), Densities(gaussians, **source.fields(arrays, _FACTORS))
    if kind == "centres":
        return Memberships(*shared), Centres(**source.fields(arrays, Centres._fields))
    if kind not in ("multinomial", "bernoulli", "categorical"):
        raise KeyError(kind)
    tables = Tables(**source.fields(arrays, ("weights", "probabilities")), family=kind)
    return CountedPredictor(*shared, kind), tables
