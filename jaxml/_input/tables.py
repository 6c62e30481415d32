"""Reads arrays, lists, and the tables and series of any library that Narwhals knows."""

import enum
import re
from collections.abc import Collection
from numbers import Number
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxml._input.arrays import unmasked, wrap
from jaxml._input.checks import require
from jaxml._input.columns import header
from jaxml._input.indexes import index_of, just_counts
from jaxml._input.separators import require_whole_cells, separator_hint
from jaxml._input.subsets import rows_of
from jaxml._input.unboxing import TIMES, enum_values, exact, in_microseconds, unboxed

_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_SAMPLED = 100


class SeriesName(tuple[Any, ...]):
    """The one name of a series, whose rows are numbers and not vectors."""


class NestedNames(tuple[Any, ...]):
    """For a tuple or dict that holds tables, each one's path and the names of its columns."""


def column_names(x: Any, name: str = "x") -> tuple[Any, ...] | None:
    """The names of a table's columns, or that of a series. None for anything else."""
    table = wrap(name, x)
    if isinstance(table, nw.Series):
        return None if table.name in (None, "") else SeriesName([table.name])
    return tuple(table.columns) if isinstance(table, nw.DataFrame) else None


def feature_names(x: Any) -> tuple[Any, ...] | None:
    """What `with_columns` needs in order to find the same features in new rows."""
    if not isinstance(x, tuple | dict):
        return column_names(x)
    parts = jax.tree.leaves_with_path(x, is_leaf=is_array)
    found = ((jax.tree_util.keystr(path), header("x", part)) for path, part in parts)
    return NestedNames(pair for pair in found if pair[1] is not None) or None


def is_array(node: Any) -> bool:
    """Whether a list or a tuple stands for one array, and not for several."""
    return isinstance(node, list) or (
        isinstance(node, tuple) and bool(node) and all(map(_is_entry, jax.tree.leaves(node)))
    )


def _is_entry(leaf: Any) -> bool:
    return np.isscalar(leaf) or isinstance(leaf, (enum.Enum, *TIMES)) or leaf is np.ma.masked


def names_or_positions(names: tuple[Any, ...] | None, width: int) -> list[str]:
    """What to call columns in a table or a picture, where none may pass for the intercept."""
    shown = [str(name) for name in names or (f"x{j}" for j in range(width))]
    for place, name in enumerate(shown):
        if name.strip() == "intercept":
            while name in shown:
                name += " (column)"
            shown[place] = name
    return shown


def with_columns(
    x: Any, names: tuple[Any, ...] | None, name: str = "x", unused: Collection[Any] = ()
) -> Any:
    """The named columns of a table, in that order. Arrays are matched by position.

    An `unused` column that is not there comes as one of NaN.
    """
    if isinstance(names, NestedNames):
        known = dict(names)

        def part(path: Any, node: Any) -> Any:
            key = jax.tree_util.keystr(path)
            return with_columns(node, known.get(key), name + key)

        return jax.tree.map_with_path(part, x, is_leaf=is_array)
    table = wrap(name, x)
    if names is None or not isinstance(table, nw.Series | nw.DataFrame):
        return x
    if isinstance(table, nw.Series):
        _require_series_of(name, x, names)
        return x
    if absent := [column for column in unused if column not in table.columns]:
        blank = np.full(len(table), np.nan, np.float32)
        table = table.with_columns(
            nw.new_series(c, blank, backend=table.implementation) for c in absent
        )
    present = {column: position for position, column in enumerate(table.columns)}
    if missing := [column for column in names if column not in present]:
        raise ValueError(f"{name} lacks the columns {missing}, which the fit was given.")
    table = table[:, [present[column] for column in names]]
    return (next(table.iter_columns()) if isinstance(names, SeriesName) else table).to_native()


def _require_series_of(name: str, series: Any, names: tuple[Any, ...]) -> None:
    if len(names) != 1:
        raise ValueError(
            f"{name} is a series, but the fit was given {len(names)} columns. For one row of a "
            f"pandas table, pass {name}.iloc[[row]]."
        )
    own, index = column_names(series), index_of(series)
    is_row = index is not None and len(index) == 1 and str(index[0]) == str(names[0])
    if own not in (None, names) and not is_row:
        raise ValueError(
            f"{name} is the column {series.name!r}, but the fit was given {names[0]!r}. Rename it, "
            "or pass .to_numpy()."
        )


def read(name: str, value: Any) -> Any:
    """Any column or table as an array. Text stays text, and JAX arrays are left alone."""
    if isinstance(value, jax.Array):
        return value
    table = wrap(name, value)
    if isinstance(table, nw.Series):
        return _series(name, table)
    if isinstance(table, nw.DataFrame):
        if (whole := in_one_piece(value)) is not None:
            return whole
        columns = [_series(f"{name} (column {s.name!r})", s) for s in table.iter_columns()]
        return np.stack(columns).swapaxes(0, 1) if columns else np.empty((len(table), 0))
    if hasattr(value, "todense"):
        others = " Only linear models, networks and custom models take one." * (name == "x")
        raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray().{others}")
    value = unmasked(name, value)
    if isinstance(value, list | tuple) and any(isinstance(v, jax.core.Tracer) for v in value):
        return jax.numpy.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    if array.dtype.kind in "US" and isinstance(value, list | tuple):
        array = np.asarray(value, object)  # NumPy would have spelled a NaN as "nan".
    if array.dtype.kind in "OT":
        return _unbox(name, array)
    return in_microseconds(exact(array, value))


def numbers(name: str, value: Any) -> Any:
    """Like `read`, for an argument that must hold real numbers."""
    table = wrap(name, value)
    if isinstance(table, nw.DataFrame):
        require_whole_cells(name, table.columns, index_of(value))
        if (whole := in_one_piece(value)) is not None:
            return whole
        _require_numbers(name, table)
    array = read(name, value)
    if array.dtype == object and all(isinstance(item, Number) for item in array.flat):
        array = array.astype(float)
    if isinstance(table, nw.DataFrame) and array.dtype.kind == "f":
        for row, place in np.argwhere(np.isinf(array))[:1]:
            raise ValueError(
                f"{name} (column {table.columns[place]!r}) must be finite, but row {row} holds "
                f"{array[row, place]}. Drop or fill such rows."
            )
    if array.dtype.kind not in "biufV":
        if not array.size:
            raise ValueError(f"{name} has no rows.")
        cells = array.ravel().tolist()
        row = next((j for j, cell in enumerate(cells) if not _NUMBER.fullmatch(str(cell))), 0)
        place = f" in row {row * len(array) // len(cells)}" if array.ndim else ""
        example = f", such as {cells[row]!r}{place}"
        hint = separator_hint(column_names(value, name), array.ravel()[:_SAMPLED].tolist())
        raise ValueError(
            f"{name} must hold real numbers, but it holds {array.dtype}{example}.{hint}"
        )
    return array


def in_one_piece(table: Any) -> np.ndarray | None:
    """A pandas table of finite NumPy numbers as an array, without a visit to each column."""
    dtypes = set(getattr(table, "dtypes", ()))
    if not dtypes or not all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes):
        return None
    array = table.to_numpy(np.result_type(*dtypes))
    return array if np.isfinite(array).all() else None


def keys_of(value: Any) -> list[Any] | None:
    """The index of a pandas series, unless it just counts from 0."""
    index = index_of(value) if isinstance(wrap("An option", value), nw.Series) else None
    return None if index is None or just_counts(index) else list(index)


def by_position(name: str, value: Any) -> Any:
    """Returns an option whose entries count by position, unless they have names of their own."""
    if keys_of(value) is not None:
        raise ValueError(
            f"{name} is read by position, not by its index. Order it, and pass .to_numpy()."
        )
    return value


def filled(y: Any, known: Any) -> Any:
    """`y` with a known row in place of each of the others, which may hold anything, even None."""
    if y is None:
        raise ValueError("y is missing, but labelled says that some rows have one.")
    if len(y) != len(known):
        raise ValueError(f"y has {len(y)} rows but x has {len(known)}.")
    xp = jax.numpy if isinstance(known, jax.Array) else np
    index = xp.where(known, xp.arange(len(known)), xp.argmax(known))
    if xp is not np or isinstance(y, jax.Array):
        return jax.numpy.asarray(unmasked("y", y, known))[index]
    if isinstance(y, list | tuple):
        return [y[row] for row in index]
    is_table = isinstance(wrap("y", y), nw.Series | nw.DataFrame)
    return rows_of(y if is_table else np.asanyarray(y), index)


def _require_numbers(name: str, table: nw.DataFrame) -> None:
    """Names the first column that holds anything else, and lists the rest."""
    kinds = table.schema.items()
    suspects = (column for column, kind in kinds if not kind.is_numeric() and kind != nw.Boolean)
    if found := {c: fault for c in suspects if (fault := _fault(table.get_column(c)))}:
        (column, fault), *rest = found.items()
        hint = separator_hint((column,), table.get_column(column)[:_SAMPLED].to_list())
        more = f" The same goes for {[c for c, _ in rest]!r:.200}." * bool(rest)
        more += " Only linear models, networks and custom models encode them." * (name == "x")
        raise ValueError(
            f"{name} (column {column!r}) holds {fault}, not numbers. Drop the column, or encode it "
            "with pandas.get_dummies, Polars' to_dummies or formulaic.model_matrix. If it is meant "
            f"to hold numbers, convert it.{more}{hint}"
        )


def _fault(series: nw.Series) -> str | None:
    """What a column of no numeric type holds, or None if that may be numbers after all."""
    if series.dtype not in (nw.String, nw.Object, nw.Unknown):
        return f"{series.dtype} values"
    texts = [(row, item) for row, item in enumerate(series.to_list()) if isinstance(item, str)]
    if not texts:
        return None
    # One stray cell makes a file's whole column text, so that is the one to show.
    row, item = next((pair for pair in texts if not _NUMBER.fullmatch(pair[1])), texts[0])
    return f"text, such as {item!r:.60} in row {row}"


def _series(name: str, series: Any) -> np.ndarray:
    missing = series.is_null().to_numpy() if series.null_count() else None
    if missing is None:
        array = (series.cast(nw.Float64) if series.dtype == nw.Decimal else series).to_numpy()
        if series.dtype == nw.Decimal and np.abs(array).max(initial=0) >= 2**53:
            array = np.array(series.to_list(), object)
        array = _unbox(name, array) if array.dtype == object else in_microseconds(array)
        missing = array != array  # Polars tells NaN from null.
        if not missing.any():
            return array
    row = np.argwhere(missing)[0, 0]
    raise ValueError(f"{name} has a missing value in row {row}. Drop or fill such rows.")


def _unbox(name: str, array: np.ndarray) -> np.ndarray:
    """An array of Python objects as one of text, of times or of numbers."""
    items = enum_values(array.ravel().tolist())
    text = np.reshape([isinstance(item, str) for item in items], array.shape)
    if text.any():
        require(text, name, array, "hold only text or only numbers, with nothing missing")
    present = np.reshape([item is not None for item in items], array.shape)
    require(present, name, array, "have no missing values")
    typed = unboxed(items).reshape(array.shape)
    try:
        return exact(typed.astype(float), typed) if typed.dtype == object else typed
    except TypeError:
        return typed  # Intervals and the like can still serve as labels or groups.
