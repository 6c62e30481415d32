"""The factors of a formula, in formulaic's sense: the expressions whose products are its terms."""

import collections
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxml._core.status import warn
from jaxml._data.encoding import Levels, named_levels, terms_of
from jaxml._input.frames import Labels
from jaxml._input.levels import require_categories
from jaxml.preprocessing._formula.expressions import Expression, States, expression
from jaxml.preprocessing._formula.functions import Coded
from jaxml.preprocessing._formula.table import MISSING, Table, labels_of

if TYPE_CHECKING:
    import pandas as pd

# Each distinct row is evaluated alone up to this many, which take about 0.2 s. More go in groups.
_MOST_PARTS = 2000
_OTHER_ROWS = "The formula's term {} depends on the other rows, so it would see held-out ones."


class Values(NamedTuple):
    """A factor on some rows.

    Attributes:
        data: As formulaic takes it. The `unseen` rows are 0 in each of its columns.
        unseen: The rows with a level that no training row had, and `notes` names those levels.
    """

    data: object
    unseen: np.ndarray
    notes: list[str]


class Factor(NamedTuple):
    """A factor with what it learnt from the training rows.

    Attributes:
        is_name: Whether the `text` is a column's name, and not an expression.
        closed: The categorical columns in which a new level leaves it with no value, since it may
            use their order.
        levels: Those of the training rows, if it is categorical.
    """

    text: str
    is_name: bool
    states: States
    closed: tuple[str, ...]
    levels: Levels | None

    @staticmethod
    def learn(text: str, is_name: bool, table: Table, rows: np.ndarray) -> "Factor":
        """Learns the knots, scales and levels of the training `rows`."""
        factor = Factor(text, is_name, collections.defaultdict(dict), (), None)
        columns, uses_codes = factor._columns(table), "cat" in factor.expression.attributes
        if factor.expression.codes_by_rows(list(columns)):
            raise ValueError(_OTHER_ROWS.format(text) + " Write its levels in.")
        value = factor.expression(columns[rows], factor.states)
        closed = (
            c for c in columns if c in table.unseen and (uses_codes or columns[c].cat.ordered)
        )
        factor = factor._replace(states=dict(factor.states), closed=tuple(closed))
        if is_name and value.dtype.kind not in "biuf":
            require_categories(table.called[text], text, labels_of(table.data[text]), rows)
        if not _is_categorical(value):
            return factor
        labels = _labels(value)
        if isinstance(value, Coded) and value.levels is not None:
            outside = (_places(labels, list(value.levels)) < 0)[labels.codes]
            if outside.any():
                warn(f"The levels leave out {named_levels(labels, outside, text)}, coded as all 0.")
        levels = labels.levels + (None,) * bool((labels.codes < 0).any())
        return factor._replace(levels=Levels(0, levels, labels.declared))

    @property
    def expression(self) -> Expression:
        return expression(self.text, self.is_name)

    def values(self, table: Table) -> Values:
        """Evaluates it, and learns nothing."""
        columns, unseen, notes = self._columns(table), np.zeros(len(table.data), bool), []
        value = self.expression(columns, self.states)
        if len(columns) > 1 and not self.expression.is_rowwise(list(columns)):
            self._require_rowwise(columns, value)
        for name in self.closed:
            if (rows := table.unseen[name]).any():
                unseen = unseen | rows
                notes.append(named_levels(labels_of(columns[name]), rows, table.called[name]))
        if self.levels is None:
            return Values(self._numbers(value, unseen), unseen, notes)
        labels = _labels(value)
        is_plain = len(columns.columns) == 1 and (self.is_name or self.expression.takes_gaps)
        called = table.called[columns.columns[0]] if is_plain else self.text
        new = (terms_of(labels, self.levels, 0, called) < 0)[labels.codes] & ~unseen
        if new.any():
            notes.append(named_levels(labels, new, called))
        return Values(_coded(value, labels, self.levels, unseen | new), unseen | new, notes)

    def _columns(self, table: Table) -> "pd.DataFrame":
        """The columns that it reads. A gap in text or in a categorical is a level."""
        columns = table.data[[c for c in table.data if c in self.expression.names.values()]]
        for name, column in columns.items():
            if column.dtype.kind != "O" and column.hasnans and not self.expression.takes_gaps:
                raise ValueError(
                    f"{table.called[name]} has a missing value in row {column.isna().argmax()}. "
                    "Drop such rows, or put jm.preprocessing.impute() before the formula."
                )
        return columns

    def _numbers(self, value: Any, unseen: np.ndarray) -> object:
        """The value in floats, whose products cannot overflow."""
        from formulaic.materializers.types import FactorValues
        from formulaic.utils.cast import as_columns

        def floats(part: Any) -> object:
            if isinstance(part, dict):
                return {key: floats(each) for key, each in part.items()}
            part = np.asarray(part)
            if part.shape != unseen.shape or part.dtype.kind in "mMc":
                raise ValueError(
                    f"The formula's term {self.text} must give a real number or a level for each "
                    f"row, but it gives {part.dtype} of shape {part.shape}."
                )
            return np.where(unseen, 0, part.astype(float))

        metadata = getattr(value, "__formulaic_metadata__", None)
        if metadata is not None and metadata.encoder is not None:  # As `hashed` has.
            return value
        return FactorValues(floats(as_columns(value)), metadata, kind="numerical")

    def _require_rowwise(self, columns: "pd.DataFrame", value: object) -> None:
        """Raises unless the distinct rows, evaluated apart, have the values that they had."""
        keys = [np.zeros(len(columns)), *(labels_of(each).codes for _, each in columns.items())]
        _, firsts, copies = np.unique(keys, True, True, axis=1)
        parts = np.array_split(firsts, min(len(firsts), _MOST_PARTS))
        try:
            apart = [_cells(self.expression(columns.iloc[part], self.states)) for part in parts]
            same = _agree(np.concatenate(apart)[copies.ravel()], _cells(value))
        except (ValueError, IndexError, TypeError):
            same = False
        if not same:
            raise ValueError(
                _OTHER_ROWS.format(self.text) + " Use center() or scale(), which learn from the "
                "training rows, or write the number in."
            )


def _is_categorical(value: object) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return isinstance(value, Coded) or kind in ("O", "U", "S", "T")


def _labels(value: Any) -> Labels:
    import pandas as pd

    values = pd.Series(value.data if isinstance(value, Coded) else value)
    if values.dtype.kind == "f" and values.hasnans:
        values = values.convert_dtypes()  # pandas holds integers that have gaps as floats.
    return labels_of(values)


def _places(labels: Labels, levels: list[object]) -> np.ndarray:
    """The place among `levels` of each label and then of a missing value, or -1."""
    places = {level: place for place, level in enumerate(levels)}
    return np.array([places.get(label, -1) for label in (*labels.levels, MISSING)])


def _coded(value: object, labels: Labels, known: Levels, unseen: np.ndarray) -> object:
    """The value with exactly the fit's levels, so that formulaic has nothing to warn of."""
    import pandas as pd
    from formulaic.transforms import C

    levels = [MISSING if level is None else level for level in known.values]
    if isinstance(value, Coded) and value.levels is not None:
        levels = list(value.levels)
    codes = np.where(unseen, -1, _places(labels, levels)[labels.codes])
    index = pd.Index(levels, dtype=object, tupleize_cols=False)
    data = pd.Series(pd.Categorical.from_codes(codes, index))
    if isinstance(value, Coded):
        return C(data, value.contrasts, spans_intercept=value.spans_intercept)
    return data


def _cells(value: Any) -> np.ndarray:
    """A value as an array whose first axis is the rows."""
    value = value.data if isinstance(value, Coded) else value
    if isinstance(value, dict):
        return np.column_stack(list(map(_cells, value.values())))
    return np.atleast_1d(value)


def _agree(apart: np.ndarray, together: np.ndarray) -> bool:
    import pandas as pd

    if apart.dtype.kind == together.dtype.kind == "f":
        return np.allclose(apart, together, 1e-6, 0, equal_nan=True)
    apart, together = (np.where(pd.isna(a), MISSING, a.astype(object)) for a in (apart, together))
    return np.array_equal(apart, together)
