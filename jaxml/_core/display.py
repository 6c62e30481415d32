"""Results as tables: text, HTML for Jupyter, and DataFrames."""

import abc
import dataclasses
import enum
import html
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._runtime.vmapped import Batchable, take_one

_MOST_ROWS = 60

Columns = list[tuple[str, Any]]


def cell(value: Any) -> str:
    """One short line for any value."""
    if isinstance(value, jax.Array):
        value = np.asarray(value)[()]
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if getattr(value, "ndim", 0):
        text = np.array2string(np.asarray(value), precision=4, threshold=6, edgeitems=2)
    else:
        text = str(getattr(value, "__name__", value))
    printable = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(printable.split())


def path_name(path: Any, root: str) -> str:
    """What to call a leaf of a pytree, such as `layer.w`. A bare array is `root`."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or root


def entry_names(tree: Any, root: str) -> list[str]:
    """A name for each number of a pytree, such as `layer.w[0, 1]`."""
    return [
        path_name(path, root) + str(list(index)) * bool(index)
        for path, leaf in jax.tree.leaves_with_path(tree)
        for index in np.ndindex(np.shape(leaf))
    ]


def entries(tree: Any) -> np.ndarray:
    """The numbers of a pytree, in the order of `entry_names`."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def picked(columns: Columns, rows: Any) -> Columns:
    """The same columns with some rows, which may repeat."""
    return [
        (name, values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows])
        for name, values in columns
    ]


def crossed(outer: Columns, inner: Columns) -> Columns:
    """Each row of one table beside each row of another. No columns count as one row."""
    sizes = [len(columns[0][1]) if columns else 1 for columns in (outer, inner)]
    first, second = np.indices(sizes).reshape(2, -1)
    return picked(outer, first) + picked(inner, second)


class Table(NamedTuple):
    """A title, named columns and a note. When shown, a long table loses its middle rows."""

    title: str
    columns: Columns
    note: str = ""

    def cells(self) -> list[list[str]]:
        """The header and the rows to show."""
        size, half = len(self.columns[0][1]), _MOST_ROWS // 2
        shown = range(size) if size <= _MOST_ROWS else [*range(half), None, *range(-half, 0)]
        rows = [["..." if i is None else cell(v[i]) for _, v in self.columns] for i in shown]
        return [[cell(name) for name, _ in self.columns], *rows]

    def text(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in cells]
        return "\n".join(filter(None, [self.title, *lines, self.note]))

    def html(self) -> str:
        def tagged(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *rows = self.cells()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        # The classes keep MathJax from reading a name with dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{tagged("p", [self.title])}'
            f"<table><thead><tr>{tagged('th', header)}</tr></thead><tbody>{body}</tbody></table>"
            f"{tagged('p', self.note.splitlines())}</div>"
        )


def frame(columns: Columns, backend: str) -> Any:
    """A DataFrame. A name that is taken, as by a grid keyword `loss`, gains an underscore."""
    data: dict[str, Any] = {}
    for name, values in columns:
        while name in data:
            name = f"{name}_"
        data[str(name)] = _of_one_type(values)
    return nw.from_dict(data, backend=backend).to_native()  # type: ignore[arg-type]


def _of_one_type(values: Any) -> Any:
    """Numbers if all are numbers or None, and otherwise text."""
    if hasattr(values, "dtype"):
        return np.array(values)
    values = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if any(isinstance(v, enum.Enum) or not isinstance(v, numbers.Real | None) for v in values):
        return [str(getattr(value, "__name__", value)) for value in values]
    return np.array([np.nan if value is None else value for value in values])


class Tabular(Batchable):
    """A result that prints as a table, renders as one in Jupyter, and converts to a DataFrame."""

    _batch_aware: ClassVar[tuple[str, ...]] = ("to_frame",)

    @abc.abstractmethod
    def _table(self) -> Table:
        """What to show."""

    def _tidy(self) -> Columns:
        """What goes into a DataFrame, with one value to a cell."""
        return self._table().columns

    @property
    def _plain(self) -> bool:
        arrays = np.ndarray | np.generic | jax.Array | float
        concrete = all(isinstance(leaf, arrays) for leaf in jax.tree.leaves(self))
        return concrete and not is_traced(self) and not self._batch_shape

    def _require_plain(self) -> None:
        if not self._plain:
            shape = self._batch_shape
            advice = take_one("result", shape) if shape else "Call it outside jit, grad and vmap."
            raise ValueError(
                f"to_frame needs one concrete result, not a traced one or a batch. {advice}"
            )

    def to_frame(self, backend: str = "pandas") -> Any:
        """The whole table as a tidy DataFrame.

        Args:
            backend: `"pandas"`, `"polars"` or `"pyarrow"`.
        """
        self._require_plain()
        return frame(self._tidy(), backend)

    def __repr__(self) -> str:
        if self._plain:
            return self._table().text()
        first = dataclasses.fields(self)[0].name  # type: ignore[arg-type]
        return f"{type(self).__name__}({first}={getattr(self, first)!r}, ...)"

    def _repr_html_(self) -> str | None:
        return self._table().html() if self._plain else None
