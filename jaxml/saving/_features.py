"""A built-in model's steps and encoding."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxml._data.encoding import Encoding, Levels
from jaxml._data.factors import Factor
from jaxml._input.tables import names_or_positions
from jaxml._programs.staging import abstract, map_rows
from jaxml._runtime.precision import exact_matmul, precision_for, to_device
from jaxml._runtime.snapshots import recall, snapshot
from jaxml._runtime.trees import Identical, host
from jaxml.preprocessing._features import Features
from jaxml.preprocessing._formula.mixed import MixedTerms
from jaxml.preprocessing._formula.step import Evaluated
from jaxml.preprocessing._impute import Imputed
from jaxml.preprocessing._polynomial import Polynomial
from jaxml.preprocessing._rows import Mapped, RowFunction, RowPreprocessor
from jaxml.preprocessing._step import Learnt
from jaxml.preprocessing._strata import Stratified
from jaxml.preprocessing._traced import standardize
from jaxml.saving._formulas import read_formula, write_formula
from jaxml.saving._likeness import probe, require_outputs, required
from jaxml.saving._mixed import read_grouping, read_mixed, write_grouping, write_mixed
from jaxml.saving._values import Reader, Writer

_LEVELS = "place", "values", "declared"
_CODING = "unpenalised", "referenced", "tied"


def write_features(features: Features, out: Writer) -> dict[str, Any]:
    """The way from `x` to the terms."""
    encoding = features.encoding
    names = names_or_positions(encoding.names, encoding.width)
    return {
        "width": features.width,
        "steps": [_write_step(step, out) for step in features.steps],
        "columns": out.fields(encoding, ("names", "width", "shares")),
        "categorical": [
            out.fields(levels, _LEVELS, f"The column {names[levels.place]!r}")
            | out.fields(factor, _CODING)
            for levels, factor in zip(encoding.levels, encoding.factors, strict=True)
        ],
    }


def read_features(node: Any, source: Reader, like: Any, terms: int) -> Features:
    """Undoes `write_features`, for a model with so many `terms`."""
    levels, factors, more = [], [], 0
    for each in node["categorical"]:
        levels.append(own := Levels(**source.fields(each, _LEVELS)))
        start, more = own.place + more, more + len(own.values) - 1
        factors.append(Factor(start, start + len(own.values), **source.fields(each, _CODING)))
    columns = source.fields(node["columns"], ("names", "width", "shares"))
    if columns["width"] + more != terms:
        raise ValueError(f"The columns do not make {terms} terms.")
    given = [*getattr(like, "steps", ()), *[like] * len(node["steps"])]
    steps = tuple(_read_step(each, source, given[j]) for j, each in enumerate(node["steps"]))
    encoding = Encoding(levels=tuple(levels), factors=tuple(factors), **columns)
    return Features(steps, encoding, node["width"])


def _write_step(step: Learnt, out: Writer) -> dict[str, Any]:
    if isinstance(step, Imputed):
        return {"step": "impute", **out.fields(step, ("fills", "places", "flagged"))}
    if isinstance(step, Evaluated):
        return {"step": "formula", **write_formula(step, out)}
    if isinstance(step, Stratified):
        return {"step": "strata", "kept": step.kept, **write_grouping(step.grouping.value, out)}
    if isinstance(step, MixedTerms):
        return {"step": "mixed formula", **write_mixed(step, out)}
    if not isinstance(step, Mapped):
        raise ValueError(
            f"preprocess holds a fitted {type(step.state).__name__}, which is a Python object, and "
            "jm.save stores no code. Use the steps of jaxml.preprocessing, or transform x first "
            "and store the transformer as scikit-learn advises."
        )
    if isinstance(step.function, Polynomial):
        return {"step": "polynomial", **out.fields(step.function, ("degree", "interactions"))}
    if step.function is standardize().apply:
        return {"step": "standardize", **{k: out(v) for k, v in step.state.items()}}
    rows = probe(step.traces[0].program.arguments[0])
    return {
        "step": "preprocessor" if step.learnt else "function",
        "state": out(tuple(jax.tree.leaves(step.learnt)), "A Preprocessor's state"),
        "probe": out(rows),
        "outputs": out((_mapped(step, rows),)),
    }


@exact_matmul
def _mapped(step: Mapped, rows: np.ndarray) -> Any:
    with precision_for(rows):
        return host(map_rows(*to_device((recall(step.traces, step.flat, abstract(rows, 1)), rows))))


def _read_step(node: Any, source: Reader, like: Any) -> Learnt:
    kind = node["step"]
    if kind == "impute":
        return Imputed(**source.fields(node, ("fills", "places", "flagged")))
    if kind == "polynomial":
        return Mapped(Polynomial(**source.fields(node, ("degree", "interactions"))))
    if kind == "standardize":
        return Mapped(standardize().apply, (), (source.fields(node, ("mean", "factor")),), True)
    if kind == "formula":
        return read_formula(node, source, like)
    if kind == "strata":
        return Stratified(Identical(read_grouping(node, source)), node["kept"])
    if kind == "mixed formula":
        return read_mixed(node, source, like)
    what = {"function": "function", "preprocessor": "Preprocessor"}[kind]
    rows = source(node["probe"])
    with precision_for(rows):
        if kind == "function":
            mapped = Mapped(required(like, RowFunction, "your function in preprocess").function)
        else:
            own = required(like, RowPreprocessor, "your Preprocessor").preprocessor
            structure = jax.tree.structure(own.fit(*to_device((rows, np.ones_like(rows[:, 0])))))
            mapped = Mapped(own.apply, (), (jax.tree.unflatten(structure, source(node["state"])),))
        traces = exact_matmul(snapshot)(mapped.flat, abstract(rows, 1))
    mapped = dataclasses.replace(mapped, traces=traces)
    outputs = source(node["outputs"])
    require_outputs(lambda rows: _mapped(mapped, rows), rows, outputs, f"the {what} in preprocess")
    return mapped
