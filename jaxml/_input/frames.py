"""Features as users hold them: tables with text and gaps, columns of text, and sparse matrices."""

import enum
import functools
import sys
from numbers import Number
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_like_series, is_pyarrow_chunked_array

from jaxml._input import tables
from jaxml._input.arrays import has_masks, wrap
from jaxml._input.indexes import index_of
from jaxml._input.labels import categories_of
from jaxml._input.separators import require_whole_cells
from jaxml._input.unboxing import enum_values


class Labels(NamedTuple):
    """A column of anything but numbers.

    Attributes:
        codes: Each row's place among the `levels`, or -1 if it is missing.
        levels: Those that occur, in the column's own order.
        declared: Whether its dtype is categorical.
    """

    codes: np.ndarray
    levels: tuple[Any, ...]
    declared: bool

    @property
    def is_text(self) -> bool:
        return not self.declared and all(isinstance(level, str) for level in self.levels)

    def cells(self) -> np.ndarray:
        """The column as objects, with NaN for what is missing."""
        return np.fromiter([*self.levels, np.nan], object)[self.codes]


class Columns(NamedTuple):
    """The columns of numbers side by side, with NaN for gaps, and the others by position."""

    numbers: Any
    labels: dict[int, Labels]

    @property
    def width(self) -> int:
        return self.numbers.shape[1] + len(self.labels)

    @property
    def numeric(self) -> np.ndarray:
        """The position of each column of numbers."""
        return np.delete(np.arange(self.width), list(self.labels))

    def each(self) -> list[Any]:
        """Every column in order, as an array or as `Labels`."""
        found = dict(zip(self.numeric.tolist(), self.numbers.T, strict=True)) | self.labels
        return [found[place] for place in range(self.width)]


def is_jax_sparse(value: Any) -> bool:
    """Whether a value is one of JAX's sparse arrays, whose module is slow to load."""
    return isinstance(value, getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ()))


def is_sparse(value: Any) -> bool:
    """Whether a value is a sparse matrix of SciPy's or of JAX's."""
    return scipy.sparse.issparse(value) or is_jax_sparse(value)


def is_raw(x: Any) -> bool:
    """Whether `x` is sparse, or one table or array that may hold anything but complete numbers."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "OUT" and x.ndim in (1, 2) and not has_masks(x)
    if is_sparse(x):
        return True
    if isinstance(table := wrap("x", x), nw.Series | nw.DataFrame):
        if isinstance(table, nw.DataFrame) and tables.in_one_piece(x) is not None:
            return False
        columns = [table] if isinstance(table, nw.Series) else table.iter_columns()
        return not all(_holds_numbers(column) and _is_complete(column) for column in columns)
    if not tables.is_array(x) or not len(x) or has_masks(x):
        return False
    return any(leaf is None or isinstance(leaf, str | enum.Enum) for leaf in _cells(x))


def _cells(rows: Any) -> list[Any]:
    return [cell for row in rows for cell in (row if isinstance(row, list | tuple) else (row,))]


def _holds_numbers(series: Any) -> bool:
    return series.dtype.is_numeric() or series.dtype == nw.Boolean


def _is_exact(series: Any) -> bool:
    return (series.dtype.is_integer() or series.dtype == nw.Boolean) and not series.null_count()


def _is_complete(series: Any) -> bool:
    return not series.null_count() and not (series.dtype.is_float() and series.is_nan().any())


class Frame:
    """Some features, before a step or a model takes them. They are parsed when first needed.

    Args:
        source: A table, a series, an array, a list or a sparse matrix.
        names: Those of its columns, if it has none of its own.
        columns: The parsed form, if that is known.
    """

    def __init__(self, source: Any, names: Any = None, columns: Columns | None = None) -> None:
        self.source, self.is_sparse = source, is_sparse(source)
        self.names = tables.column_names(source) if names is None else tuple(names)
        if columns is not None:
            self.columns = columns

    def __len__(self) -> int:
        return self.source.shape[0] if self.is_sparse else len(self.source)

    @property
    def width(self) -> int:
        """The number of columns. A vector is one."""
        if "columns" not in vars(self) and hasattr(self.source, "shape"):
            return (*self.source.shape, 1)[1]
        return self.columns.width

    def floats(self) -> list[Any]:
        """Arrays of the kind and the widths of its floats, by which to choose a precision."""
        if is_jax_sparse(self.source):
            return [self.source.data]
        if self.is_sparse:
            return [np.empty(0, self.source.dtype)]
        plain = isinstance(self.source, np.ndarray | list | tuple) or not self.columns.numbers.size
        return [np.empty(0, int if plain else self.columns.numbers.dtype)]

    def called(self, place: int) -> str:
        """A column, for a message."""
        return f"x (column {self.names[place] if self.names else int(place)!r})"

    @functools.cached_property
    def columns(self) -> Columns:
        source = self.source
        if self.is_sparse:
            raise ValueError("x is a sparse matrix, but this needs its columns whole.")
        if isinstance(table := wrap("x", source), nw.Series | nw.DataFrame):
            require_whole_cells("x", self.names or (), index_of(source))
            series = [table] if isinstance(table, nw.Series) else table.iter_columns()
            return _joined(len(self), [_of_series(each) for each in series])
        array = np.asarray(source, object) if isinstance(source, list | tuple) else source
        if array.ndim not in (1, 2):
            raise ValueError(f"x must have shape (rows, columns), but it has shape {array.shape}.")
        array = array[:, None] if array.ndim == 1 else array
        if array.dtype.kind in "biufV":
            return Columns(array, {})
        return _joined(len(array), [_classified(*_factorised(c.tolist())) for c in array.T])

    @property
    def native(self) -> Any:
        """As other libraries take it."""
        source = self.source
        if not isinstance(source, list | tuple):
            return source
        array = np.asarray(source, object)
        return array if self.columns.labels else array.astype(float)

    def long_integers(self, place: int) -> Labels | None:
        """A table's column as levels, if it has numbers so large that floats may merge them."""
        numbers = self.columns.numbers[:, np.searchsorted(self.columns.numeric, place)]
        table = wrap("x", self.native) if (abs(numbers) >= 2**24).any() else None
        if not isinstance(table, nw.Series | nw.DataFrame):
            return None
        series = table if isinstance(table, nw.Series) else table[:, place]
        codes, values = _factorised(series.to_list())
        return Labels(codes, tuple(values), False)

    def with_numbers(self, numbers: Any, more: list[str]) -> "Frame":
        """With other columns of numbers, of which the last are further ones with these names."""
        return _Rebuilt(self, Columns(numbers, self.columns.labels), more)


class _Rebuilt(Frame):
    def __init__(self, first: Frame, columns: Columns, more: list[str]) -> None:
        names = first.names or (more and tables.names_or_positions(None, first.width))
        super().__init__(columns.numbers, (*names, *more) if names else None, columns)
        self._first = first

    @property
    def native(self) -> Any:
        table, each = wrap("x", self._first.native), self.columns.each()
        alone = isinstance(table, nw.Series) and self.width == 1
        if alone and (self.columns.labels or _is_exact(table)):
            return table.to_native()
        if isinstance(table, nw.DataFrame):
            named = zip(self.names or (), each, strict=True)
            # Integers and booleans that had no gaps keep their dtypes, and so all their digits.
            exact = {s.name for s in table.iter_columns() if _is_exact(s)}
            numbers = [(k, v) for k, v in named if not isinstance(v, Labels) and k not in exact]
            series = (nw.new_series(*pair, backend=table.implementation) for pair in numbers)
            return table.with_columns(*series).to_native()
        if not self.columns.labels:
            return self.columns.numbers
        return np.stack([c.cells() if isinstance(c, Labels) else c for c in each], axis=1)


def _joined(n: int, columns: list[Any]) -> Columns:
    labels = {place: each for place, each in enumerate(columns) if isinstance(each, Labels)}
    numbers = [each for each in columns if not isinstance(each, Labels)]
    return Columns(np.stack(numbers, axis=1) if numbers else np.empty((n, 0)), labels)


def _of_series(series: Any) -> np.ndarray | Labels:
    if _holds_numbers(series):
        if series.dtype == nw.Decimal or (series.null_count() and series.dtype != nw.Float32):
            series = series.cast(nw.Float64)
        return series.to_numpy()
    native = series.to_native()
    declared = series.dtype in (nw.Categorical, nw.Enum)
    if declared and is_pyarrow_chunked_array(native):
        return _of_dictionary(native.combine_chunks())
    if is_pandas_like_series(native):
        if declared and hasattr(native.dtype, "pyarrow_dtype"):
            return _of_dictionary(native.array.__arrow_array__().combine_chunks())
        if declared:
            return _occurring(native.array.codes, enum_values(native.cat.categories.tolist()), True)
        if series.dtype == nw.Object:
            return _classified(*_factorised(native.astype(object).where(native.notna()).tolist()))
        codes, values = native.factorize()
        return _classified(codes, values.tolist())
    if not declared and series.dtype != nw.String:
        return _classified(*_factorised(series.to_list()))
    if series.null_count() == len(series):
        n = len(series)
        return _occurring(np.full(n, -1), [], True) if declared else np.full(n, np.nan)
    order, text = categories_of("x", native), series.cast(nw.String)
    values = order.levels if order.ordered else sorted(text.drop_nulls().unique().to_list())
    places = text.replace_strict(list(values), list(range(len(values))), return_dtype=nw.Int32)
    return _occurring(places.fill_null(-1).to_numpy(), list(values), declared)


def _of_dictionary(array: Any) -> Labels:
    """Arrow's categorical. Unless it is ordered, its levels are sorted."""
    cells = array.dictionary.to_pylist()
    levels = list(dict.fromkeys(cell for cell in cells if cell is not None))
    levels = levels if array.type.ordered else sorted(levels)
    places = {level: place for place, level in enumerate(levels)}
    codes = np.array([*(places.get(cell, -1) for cell in cells), -1])
    return _occurring(codes[array.indices.cast("int64").fill_null(-1).to_numpy()], levels, True)


def _factorised(cells: list[Any]) -> tuple[np.ndarray, list[Any]]:
    places: dict[Any, int] = {}
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    try:
        codes = [
            -1 if c is None or c is absent or c != c else places.setdefault(c, len(places))
            for c in enum_values(cells)
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "x must be rectangular, with one number or one label in each cell."
        ) from error
    return np.array(codes, int), list(places)


def _classified(codes: np.ndarray, values: list[Any]) -> np.ndarray | Labels:
    """Numbers if the distinct values all are. Among text, a number is the text that spells it."""
    if all(isinstance(value, Number | np.bool_) for value in values):
        return np.array([*values, np.nan], float)[codes]
    if not all(isinstance(value, str | Number) for value in values):
        return Labels(codes, tuple(values), False)
    levels, places = np.unique(np.array(list(map(str, values)), object), return_inverse=True)
    return Labels(np.append(places, -1).astype(np.int32)[codes], tuple(levels), False)


def _occurring(codes: np.ndarray, values: list[Any], declared: bool) -> Labels:
    used = np.bincount(codes.astype(np.intp) + 1, minlength=len(values) + 1)[1:] > 0
    places = np.append(used.cumsum() - 1, -1).astype(np.int32)
    return Labels(places[codes], tuple(v for v, u in zip(values, used, strict=True) if u), declared)
