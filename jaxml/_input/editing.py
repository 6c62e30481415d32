"""Features as the user holds them, with other rows or with other values in one column."""

from collections.abc import Hashable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxml._input import tables
from jaxml._input.arrays import wrap
from jaxml._input.frames import Frame, Labels, is_sparse


class Editable:
    """A table, an array or a dict of columns.

    Attributes:
        names: What a fit calls its columns.
    """

    def __init__(self, x: Any) -> None:
        if is_sparse(x) or isinstance(x, tuple):
            raise ValueError(
                "x must be a table, an array or a dict of columns, to vary one of them."
            )
        self.source, self.table = x, wrap("x", x)
        if isinstance(x, dict):
            self.names: list[Hashable] = list(x)
        else:
            self.frame = Frame(
                x if isinstance(self.table, nw.DataFrame | nw.Series | list) else np.asarray(x)
            )
            self.names = list(self.frame.names or tables.names_or_positions(None, self.frame.width))

    def place(self, name: Hashable) -> int:
        """That of a column, which in an array may be given by its position."""
        if name not in self.names and name not in range(len(self.names)):
            raise ValueError(f"x has no column {name!r}. It has {self.names!r:.200}.")
        return self.names.index(name) if name in self.names else int(name)  # type: ignore[call-overload]

    def column(self, place: int) -> np.ndarray | Labels:
        """Its numbers, as float64, or its labels. Booleans are labels."""
        own = self.source[self.names[place]] if isinstance(self.source, dict) else None
        values = (
            Frame(own).columns.each()[0] if own is not None else self.frame.columns.each()[place]
        )
        series = (
            self.table[:, place]
            if isinstance(self.table, nw.DataFrame)
            else wrap("x", self.source if own is None else own)
        )
        if isinstance(values, Labels):
            return values
        if getattr(series, "dtype", None) in (nw.Boolean, bool):
            levels, codes = np.unique(values, return_inverse=True)
            return Labels(codes, tuple(map(bool, levels)), False)
        return np.asarray(values, float)

    def rows(self, index: np.ndarray) -> Any:
        """Some rows, which may repeat."""
        if isinstance(self.source, dict):
            return {name: Editable(each).rows(index) for name, each in self.source.items()}
        if isinstance(self.table, nw.DataFrame | nw.Series):
            return nw.maybe_reset_index(self.table[index]).to_native()  # type: ignore[index]
        return np.asarray(self.frame.native)[index]

    def with_numbers(self, place: int, values: np.ndarray) -> Any:
        """With these in one column."""
        if isinstance(self.source, dict):
            return self.source | {self.names[place]: values}
        if isinstance(self.table, nw.DataFrame):
            return self._with_series(
                place, nw.new_series("", values, backend=self.table.implementation)
            )
        if self.frame.width == 1:
            return values
        array = np.array(self.frame.native, object if self.frame.columns.labels else float)
        array[:, place] = values
        return array

    def with_cells(self, place: int, index: np.ndarray) -> Any:
        """With the values that one column has in some rows."""
        if isinstance(self.source, dict):
            own = Editable(self.source[self.names[place]]).rows(index)
            rest = Editable(self.rows(np.arange(len(index)))).source
            return rest | {self.names[place]: own}
        if isinstance(self.table, nw.DataFrame):
            return self._with_series(place, self.table[:, place][index])
        if self.frame.width == 1:
            return self.rows(index)
        array = np.array(self.frame.native)
        array[:, place] = array[index, place]
        return array

    def _with_series(self, place: int, series: nw.Series[Any]) -> Any:
        return self.table.with_columns(series.alias(self.table.columns[place])).to_native()
