"""Checks the user's data, and makes `Inputs` of them."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxml._data.designs import Design
from jaxml._data.inputs import Context, Inputs, SeriesLevels, column
from jaxml._input import tables
from jaxml._input.checks import require
from jaxml._input.columns import header
from jaxml._input.domains import FLAG
from jaxml._input.frames import Frame, is_raw
from jaxml._input.labels import categories_of, require_one_spelling
from jaxml._input.separators import require_split
from jaxml._math.arrays import Array, namespace
from jaxml._runtime.devices import Layout
from jaxml._runtime.precision import Precision
from jaxml._runtime.trees import host


def read_tree(name: str, value: Any, read: Callable[[str, Any], Array] = tables.numbers) -> Any:
    """Reads an array, or a tuple or dict of them. A list is an array of rows."""

    def leaf(path: jax.tree_util.KeyPath, node: object) -> Array:
        array = read(name + jax.tree_util.keystr(path), node)
        if array.ndim == 0:
            raise ValueError(f"{name} must have one entry per row, but it is {node!r}.")
        return array

    return jax.tree.map_with_path(leaf, value, is_leaf=tables.is_array)


def read_features(x: Any, name: str = "x") -> Any:
    """`read_tree`, unless `x` holds more than complete numbers. Then it waits for a model."""
    if isinstance(x, Design):
        return x
    return Frame(x) if is_raw(x) else read_tree(name, x, _numbers_or_codes)


def _coded(name: str, series: Any) -> tuple[np.ndarray, tuple[Hashable, ...]] | None:
    """A series of labels as codes, and their levels: its dtype's, or else its own in order."""
    one_column = isinstance(series, list) or getattr(series, "ndim", 1) == 1
    if not (one_column and is_raw(series)) or (frame := Frame(series)).width != 1:
        return None
    if (labels := frame.columns.labels.get(0)) is None:
        return None
    require(labels.codes >= 0, name, "a gap", "have no missing values")
    require_one_spelling(name, labels.levels, [declared := categories_of(name, series)])
    levels = declared.levels if set(labels.levels) <= set(declared.levels) else labels.levels
    places = {level: place for place, level in enumerate(levels)}
    return np.array([places[level] for level in labels.levels])[labels.codes], tuple(levels)


def _numbers_or_codes(name: str, value: Any) -> Array:
    coded = _coded(name, value)
    return tables.numbers(name, value) if coded is None else coded[0]


def series_levels(x: Any) -> SeriesLevels:
    """The levels of the series that `read_features` turns into codes."""
    if not isinstance(x, tuple | dict) or tables.is_array(x):
        return ()
    parts = jax.tree.leaves_with_path(x, is_leaf=tables.is_array)
    named = (("x" + jax.tree_util.keystr(path), part) for path, part in parts)
    return tuple((name, coded[1]) for name, part in named if (coded := _coded(name, part)))


def _count_rows(features: Any) -> int:
    if isinstance(features, Design):
        return features.shape[0]
    if not jax.tree.leaves(features):
        raise ValueError("x holds no arrays.")
    return len(jax.tree.leaves(features)[0])


def read_inputs(
    precision: Precision,
    x: Any,
    y: Any = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
    **fields: Any,
) -> Inputs:
    """Reads the arguments beside `x`, which comes from `read_features`. `fields` are ready."""
    names = tables.column_names(y, "y"), categories_of("y", y), header("offset", offset)
    n = _count_rows(x)
    ones = np.ones(n, precision.dtype)
    inputs = Inputs(Context([], {}, {}), precision, n, x, ones, ones, *names, **fields)
    if labelled is not None:
        flags = inputs.aligned("labelled", column("labelled", tables.numbers("labelled", labelled)))
        inputs.require(FLAG.contains(flags), "labelled", flags, FLAG.rule)
        labelled = host(flags) == 1
        inputs.require(labelled.any(), "labelled", False, "be true for some row")
    if y is not None or labelled is not None:
        y = _read_targets(y, n, labelled)
        if getattr(x, "shape", ())[1:] == (0,):
            require_split(inputs.targets, y, weighted=weight is not None)
        y = inputs.aligned("y", y)
    if offset is not None:
        inputs = _with_offset(inputs, offset)
    all_weight = weight = ones if weight is None else _read_weight(inputs, weight)
    if labelled is not None:
        weight = namespace(weight, labelled).where(labelled, weight, 0)
    return dataclasses.replace(
        inputs, raw_y=y, weight=weight, all_weight=all_weight, labelled=labelled
    )


def _read_targets(y: Any, n: int, labelled: Array | None) -> Any:
    """A tuple of lists, such as times and events, is several arrays unless it has one per row."""
    if isinstance(y, tuple) and len(y) != n and all(map(tables.is_array, y)):
        y = tuple(tables.read("y", part) for part in y)
    return read_tree("y", y if labelled is None else tables.filled(y, labelled), tables.read)


def _with_offset(inputs: Inputs, offset: Any) -> Inputs:
    scalar = np.isscalar(offset) or getattr(offset, "ndim", None) == 0
    if scalar:
        offset = host(tables.numbers("offset", offset)) * np.ones(inputs.n, np.float32)
    raw = read_tree("offset", offset)
    offset = inputs.checked("offset", inputs.floats(raw))
    return dataclasses.replace(inputs, raw_offset=raw, offset=offset, offset_is_scalar=scalar)


def _read_weight(inputs: Inputs, weight: Any) -> Array:
    weight = column("weight", host(tables.numbers("weight", weight)))
    weight = inputs.checked("weight", inputs.floats(weight))
    inputs.require(weight >= 0, "weight", weight, "not be negative")
    total = weight.sum()
    inputs.require(total > 0, "weight's sum", total, "be positive")
    return weight


def spread(inputs: Inputs, mesh: jax.sharding.Mesh) -> Inputs:
    """Joins all processes' rows, padded with rows of weight 0 so that they divide evenly."""
    layout = Layout.of(mesh, inputs.n)
    if layout.moves_features:
        if isinstance(inputs.features, Frame):
            raise ValueError(
                "Rows that are spread over devices or processes, by mesh= or jax.set_mesh, "
                "must be dense numbers with no gaps. Encode and fill x first, or spread the "
                "fits over one process's devices."
            )
        x = layout.features(inputs.x)
        inputs = dataclasses.replace(inputs, features=x, source=None)
        inputs = inputs.using(conversions={"x": x, "_given_x": x})
    names = "raw_y", "offset", "labelled", "weight", "all_weight"
    rows = layout.gathered({name: getattr(inputs, name) for name in names})
    rows |= {name: rows[name] * layout.real for name in ("weight", "all_weight")}
    return dataclasses.replace(
        inputs, n=len(layout.real), layout=layout, raw_offset=rows["offset"], **rows
    )
