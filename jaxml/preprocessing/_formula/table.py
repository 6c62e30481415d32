"""The columns that a formula reads, in pandas, with the types that they had for the fit."""

import datetime
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxml._data.encoding import Levels, as_labels, first_cell, terms_of
from jaxml._input.arrays import wrap
from jaxml._input.frames import Frame, Labels
from jaxml._input.labels import categories_of
from jaxml._input.tables import names_or_positions

if TYPE_CHECKING:
    import pandas as pd

# What a missing value is called as a level.
MISSING = "(missing)"
_NUMBERS = "bool", "int64", "float32", "float64"


class Column(NamedTuple):
    """The type of a column, which new rows get too, however they are held.

    Attributes:
        place: Its position in `x`. A file of version 1 has none, and finds it by its name.
        dtype: One of pandas' names, or `"ordered"` for an ordered categorical. Files of version 1
            also have `"filled"`, a categorical with a level for gaps, and None, for any type.
        levels: Those of a categorical.
    """

    name: str
    place: int | None
    dtype: str | None
    levels: Levels | None = None


class Table(NamedTuple):
    """Some columns in pandas.

    Attributes:
        called: Words for each column in a message.
        unseen: For each categorical column, the rows that have a new level.
    """

    data: "pd.DataFrame"
    called: dict[str, str]
    unseen: dict[str, np.ndarray]


def names_of(frame: Frame) -> list[str]:
    """What a formula calls the columns."""
    return list(map(str, frame.names or names_or_positions(None, frame.width)))


def labels_of(values: "pd.Series") -> Labels:
    """Values as levels, in formulaic's order."""
    coded = values.astype("category").cat.remove_unused_categories().cat
    levels, codes = coded.categories.tolist(), coded.codes.to_numpy(int)
    if MISSING in levels:
        place = levels.index(MISSING)
        codes = np.where(codes == place, -1, codes - (codes > place))
        del levels[place]
    return Labels(codes, tuple(levels), values.dtype == "category")


def learn_columns(frame: Frame, names: Collection[str], rows: np.ndarray) -> tuple[Column, ...]:
    """The types of some columns. An unordered categorical has the levels of the training `rows`."""

    def learn(parsed: np.ndarray | Labels, source: object) -> tuple[str, Levels | None]:
        if isinstance(parsed, Labels) and parsed.declared:
            order = categories_of("x", source.to_native() if isinstance(source, nw.Series) else ())
            if order.ordered:
                return "ordered", Levels(0, order.levels, True)
            seen = tuple(parsed.levels[code] for code in np.unique(parsed.codes[rows]) if code >= 0)
            return "category", Levels(0, seen, True)
        if isinstance(parsed, Labels) and parsed.is_text:
            return "str", None
        dtype = _values(parsed, source).dtype
        return {"b": "bool", "i": "int64", "u": "int64"}.get(dtype.kind, str(dtype)), None

    at, named = _column_reader(frame), enumerate(names_of(frame))
    return tuple(Column(name, place, *learn(*at(place))) for place, name in named if name in names)


def read_table(frame: Frame, columns: tuple[Column, ...]) -> Table:
    """The `columns` of these or of new rows."""
    import pandas as pd

    data, called, unseen, at = {}, {}, {}, _column_reader(frame)
    for name, place, dtype, levels in columns:
        if place is None and name not in names_of(frame):
            continue  # It may be any variable of the formula, such as a lambda's.
        place = names_of(frame).index(name) if place is None else place
        (parsed, source), called[name] = at(place), frame.called(place)
        if levels is None:
            data[name] = _cast(_values(parsed, source), dtype, parsed, called[name])
            continue
        as_parsed = isinstance(parsed, Labels) or dtype == "filled"
        labels = as_labels(parsed) if as_parsed else labels_of(_values(parsed, source))
        data[name], unseen[name] = _categorical(labels, levels, dtype, called[name])
    return Table(pd.DataFrame(data, index=range(len(frame))), called, unseen)


def _column_reader(frame: Frame) -> Callable[[int], tuple[np.ndarray | Labels, object]]:
    """From a position to the parsed column, and to its series if the frame is a table."""
    parsed, table = frame.columns.each(), wrap("x", frame.native)
    return lambda j: (parsed[j], table[:, j] if isinstance(table, nw.DataFrame) else table)


def _values(parsed: np.ndarray | Labels, source: object) -> "pd.Series":
    """A column with all its digits, and no categorical dtype. Integers have 64 bits."""
    import pandas as pd

    if isinstance(parsed, Labels):
        levels = pd.Series(parsed.levels, dtype=object).infer_objects()
        if {type(level) for level in parsed.levels} == {datetime.date}:
            levels = pd.to_datetime(levels)
        return levels.reindex(parsed.codes).reset_index(drop=True)
    # `parsed` has the dtype that all the columns of numbers share.
    if isinstance(source, nw.Series):
        is_whole = source.dtype.is_integer() or source.dtype == nw.Boolean
        if source.dtype == nw.Object or (is_whole and source.null_count()):
            whole = pd.Series(pd.array(source.to_list()))
            if whole.dtype.kind in "biu":
                return whole
        if source.dtype == nw.Float32 or not source.null_count():
            parsed = parsed if source.dtype in (nw.Decimal, nw.Object) else source.to_numpy()
    values = pd.Series(np.asarray(parsed)).infer_objects()
    if values.dtype.kind in "iu":
        return values.astype("int64") if values.max() < 2**63 else values
    return values if values.dtype in ("bool", "float32") else values.astype(float)


def _cast(
    values: "pd.Series", dtype: str | None, parsed: np.ndarray | Labels, called: str
) -> "pd.Series":
    """Numbers change their type only where that keeps their values."""
    if dtype is None or str(values.dtype) == dtype:
        return values
    if values.isna().all():
        return values.astype(object).astype("float64" if dtype in _NUMBERS else dtype)
    if dtype not in _NUMBERS:
        empty = values[:0].astype(object).astype(dtype)
        is_text = isinstance(parsed, Labels) and all(isinstance(v, str) for v in parsed.levels)
        # Dates may differ in their unit or their time zone, but not in whether they have one.
        kinds = {(each.kind, hasattr(each, "tz")) for each in (empty.dtype, values.dtype)}
        if len(kinds) > 1 or is_text != (dtype == "str"):
            raise _unlike(parsed, called, dtype)
        return values if is_text else values.astype(dtype)
    if values.dtype.kind not in "biuf":
        raise _unlike(parsed, called, "numbers")
    if dtype.startswith("float"):
        return values.astype(float)
    if values.hasnans or values.dtype.kind == "u":
        return values
    with np.errstate(invalid="ignore"):
        whole = values.to_numpy().astype(dtype)
    return values.astype(dtype) if (whole == values).all() else values


def _unlike(parsed: np.ndarray | Labels, called: str, wanted: str) -> ValueError:
    return ValueError(
        f"{called} holds {first_cell(as_labels(parsed))}, but the fit was given {wanted} there. "
        "Convert the column."
    )


def _categorical(
    labels: Labels, known: Levels, dtype: str | None, called: str
) -> tuple["pd.Categorical", np.ndarray]:
    """The column with the `known` levels and then any new ones, and which rows have the latter."""
    import pandas as pd

    unseen = (terms_of(labels, known, 0, called) < 0)[labels.codes]
    if dtype == "filled":
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in labels.levels)
        index = pd.Index(list(dict.fromkeys([*whole, MISSING])), dtype=object)
        codes = np.where(labels.codes < 0, index.get_loc(MISSING), labels.codes)
        return pd.Categorical.from_codes(codes, index), unseen
    places = {level: j for j, level in enumerate(dict.fromkeys([*known.values, *labels.levels]))}
    codes = np.array([*map(places.get, labels.levels), -1])[labels.codes]
    coded = pd.Categorical.from_codes(codes, list(places), ordered=dtype == "ordered")
    return coded, unseen & (codes >= 0)
