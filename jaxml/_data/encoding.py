"""Turns the columns that reach a model into its `Design`, and names its terms."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxml._data import factors as _factors
from jaxml._data.designs import Dense, Design
from jaxml._data.factors import Factor, Factors
from jaxml._data.inputs import Inputs
from jaxml._data.sparse_designs import Categorical, SideBySide, Sparse
from jaxml._input.checks import is_traced
from jaxml._input.frames import Frame, Labels, is_jax_sparse
from jaxml._input.labels import require_one_spelling
from jaxml._input.levels import require_categories
from jaxml._input.tables import names_or_positions
from jaxml._math.arrays import Array
from jaxml._math.sparse import Entries
from jaxml._runtime.trees import frozen, host, static

MOST_LEVELS = 1_000_000
_IMPUTE = "Drop such rows, or give the model preprocess=jm.preprocessing.impute()."


class Levels(NamedTuple):
    """A categorical column's position, and its `values` in order. None is a missing value."""

    place: int
    values: tuple[Any, ...]
    declared: bool

    def names(self) -> list[str]:
        """What to call each in a term."""
        names = [str(value) for value in self.values if value is not None]
        missing = "missing"
        while missing in names:
            missing = f"({missing})"
        return names + [missing] * (len(self.values) - len(names))


@frozen
class Encoding:
    """A term for each column of numbers and for each level of the others, in the columns' order.

    Attributes:
        names: Those of the columns, if they have any.
        shares: Of the training weight, for each level's term.
    """

    names: tuple[Any, ...] | None = static()
    width: int = static()
    levels: tuple[Levels, ...] = static(default=())
    factors: Factors = static(default=())
    shares: Array | None = None

    @staticmethod
    def of(frame: Frame, inputs: Inputs) -> "Encoding":
        """Checks the columns, and takes each level that occurs."""
        labels = {} if frame.is_sparse else frame.columns.labels
        counts = True if is_traced(inputs.weight) else host(inputs.weight) > 0
        levels, factors, more = [], [], 0
        for place, column in labels.items():
            require_categories(
                frame.called(place), frame.names and frame.names[place], column, counts
            )
            values = column.levels + (None,) * bool((column.codes < 0).any())
            levels.append(Levels(place, values, column.declared))
            factors.append(Factor(place + more, place + more + len(values)))
            more += len(values) - 1
            if more + len(levels) > MOST_LEVELS:
                raise ValueError(
                    f"{frame.called(place)} has {len(values):,} levels, and the limit for a whole "
                    f"table is {MOST_LEVELS:,}. Merge the rare ones, or drop the column."
                )
        return Encoding(frame.names, frame.width, tuple(levels), tuple(factors))

    @property
    def sizes(self) -> np.ndarray:
        """How many terms each column has."""
        sizes = np.ones(self.width, int)
        sizes[[each.place for each in self.levels]] = [len(each.values) for each in self.levels]
        return sizes

    def terms(self, beside_intercept: bool = True) -> list[str]:
        """The name of each term. Beside an intercept, no other may pass for it."""
        plain = self.names and not beside_intercept
        names = (
            list(map(str, self.names or ()))
            if plain
            else names_or_positions(self.names, self.width)
        )
        levels = {each.place: each.names() for each in self.levels}
        return [
            term
            for place, name in enumerate(names)
            for term in ([f"{name}[{v}]" for v in levels[place]] if place in levels else [name])
        ]

    def coded(
        self, unpenalised: np.ndarray, floating: np.ndarray, lasso: np.ndarray, intercept: bool
    ) -> "Encoding":
        """With a reference level in each factor that no penalty makes unique.

        Without an intercept, the first such factor keeps all its levels, and stands in for one.
        `floating` flags the columns whose overall level has no penalty, and `lasso` those that have
        an `l1` and no `l2`.
        """
        flags = [bool(floating[each.place]) for each in self.levels]
        factors = tuple(
            Factor(
                start,
                stop,
                bool(unpenalised[own.place]),
                flags[j] and (intercept or any(flags[:j])),
                intercept and bool(lasso[own.place]),
            )
            for j, (own, (start, stop, *_)) in enumerate(
                zip(self.levels, self.factors, strict=True)
            )
        )
        return dataclasses.replace(self, factors=factors)

    def present(self) -> np.ndarray:
        """Which levels had a training row. If that is traced, all are taken to."""
        if is_traced(self.shares):
            return np.ones(self.sizes.sum(), bool)
        return np.asarray(self.shares) > 0

    def estimated(self) -> np.ndarray:
        """Which terms a regression table shows: no reference, and no level without a row."""
        d = int(self.sizes.sum())
        if not self.factors:
            return np.ones(d, bool)
        present = self.present()
        shown = present | ~_factors.levels(self.factors, d)
        return shown & ~_factors.references(self.factors, present)

    def design(self, frame: Frame, inputs: Inputs) -> Design:
        """The design of these or of new rows. A level that has no term is 0 in all."""
        if frame.width != self.width:
            raise ValueError(f"x has {frame.width} columns, but the fit was given {self.width}.")
        if frame.is_sparse:
            if self.levels:
                raise ValueError("x is a sparse matrix, but the fit was given categorical columns.")
            return _sparse(frame.native, inputs)
        numbers, codes = self._split(frame)
        places = np.delete(np.arange(self.width), [each.place for each in self.levels])
        dense = Dense(finite(inputs.floats(numbers), frame, places, inputs))
        if not self.levels:
            return dense
        starts, one = self.sizes.cumsum() - self.sizes, np.ones((), inputs.precision.dtype)
        rest = Categorical(codes, one, int(self.sizes.sum()), self.factors)
        return SideBySide(dense, starts[places].astype(np.int32), rest) if len(places) else rest

    def unseen(self, frame: Frame) -> tuple[np.ndarray, list[str]]:
        """Where rows have a level with no term, and words for those that no training row had."""
        codes, notes = self._split(frame)[1], []
        flags, columns = (codes < 0) | ~self.present()[codes], frame.columns.each()
        for own, rows in zip(self.levels, flags.T, strict=True):
            if rows.any():
                notes.append(
                    named_levels(as_labels(columns[own.place]), rows, frame.called(own.place))
                )
        return codes < 0, notes

    def _split(self, frame: Frame) -> tuple[Array, np.ndarray]:
        """The columns of numbers, and the term of each row's level in each other column."""
        columns, known = frame.columns, {each.place for each in self.levels}
        for place in columns.labels.keys() - known:
            raise ValueError(
                f"{frame.called(place)} holds {first_cell(columns.labels[place])}, but the fit was "
                "given numbers there. Convert the column."
            )
        if not known:
            return columns.numbers, np.empty((len(frame), 0), np.int32)
        if is_traced(columns.numbers) and known - columns.labels.keys():
            raise ValueError("x is traced, but the fit has categorical columns. Pass a table.")
        codes = np.empty((len(frame), len(known)), np.int32)
        for j, (own, factor) in enumerate(zip(self.levels, self.factors, strict=True)):
            column = columns.labels.get(own.place) or frame.long_integers(own.place)
            if column is None:
                column = as_labels(columns.numbers[:, np.searchsorted(columns.numeric, own.place)])
            codes[:, j] = terms_of(column, own, factor.start, frame.called(own.place))[column.codes]
        kept = ~np.isin(columns.numeric, list(known))
        return columns.numbers if kept.all() else columns.numbers[:, kept], codes


def named_levels(column: Labels, rows: np.ndarray, name: str) -> str:
    """The first few levels that some rows have in a column."""
    values = [(*column.levels, None)[code] for code in np.unique(column.codes[rows])]
    shown = ", ".join("a missing value" if v is None else f"{v!r:.40}" for v in values[:8])
    return shown + f" and {len(values) - 8:,} more" * (len(values) > 8) + f" in {name}"


def first_cell(column: Labels) -> str:
    """The first cell that is not a number, and its row."""

    def is_number(level: Any) -> bool:
        return isinstance(level, str) and level.replace(".", "").lstrip("-").isdigit()

    odd = np.array([*(not is_number(level) for level in column.levels), False])
    row = np.argmax(odd[column.codes] if odd.any() else column.codes >= 0)
    return f"{(*column.levels, None)[column.codes[row]]!r:.60} in row {row}"


def as_labels(column: Any) -> Labels:
    """A column in which numbers are levels too."""
    if isinstance(column, Labels):
        return column
    values, codes = np.unique(column := np.asarray(column), return_inverse=True)
    return Labels(
        np.where(column == column, codes, -1), tuple(values[values == values].tolist()), False
    )


def terms_of(column: Labels, own: Levels, start: int, name: str) -> np.ndarray:
    """The term of each of a column's levels and then of a missing value, or -1."""
    terms = {value: start + place for place, value in enumerate(own.values)}
    if own.declared and column.declared:  # A stored fit may spell an Arrow dictionary's numbers.
        terms |= {n: terms[str(n)] for n in column.levels if n not in terms and str(n) in terms}
    if new := [level for level in column.levels if level not in terms]:
        known = [value for value in own.values if value is not None]
        text = [isinstance(each[0], str) for each in (new, known or new)]
        if text[0] != text[1]:
            raise ValueError(
                f"{name} holds {new[0]!r:.60}, but the fit's levels are such as {known[0]!r:.60}. "
                "Convert the column."
            )
        if text[0] and not (own.declared or column.declared):
            require_one_spelling(name, known + new, [])
    return np.array([terms.get(level, -1) for level in (*column.levels, None)], np.int32)


def finite(numbers: Array, frame: Frame, places: np.ndarray, inputs: Inputs) -> Array:
    """Returns a frame's columns of numbers at those `places`, or says which cell is not finite."""
    if not inputs.is_finite(numbers):
        row, place = np.argwhere(~np.isfinite(numbers))[0]
        value, place = numbers[row, place], int(places[place])
        remedy = _IMPUTE if np.isnan(value) else "Drop or fill such rows."
        fault = f"x must be finite, but row {row} holds {value} in column {place}"
        if frame.names:
            fault = f"must be finite, but row {row} holds {value}"
            fault = f"has a missing value in row {row}" if np.isnan(value) else fault
            fault = f"{frame.called(place)} {fault}"
        raise ValueError(f"{fault}. {remedy}")
    return numbers


def _sparse(x: Any, inputs: Inputs) -> Design:
    if not is_jax_sparse(x):
        return _compressed(x, inputs)
    if hasattr(x, "to_bcoo") and x.ndim == 2 and not (is_traced(x) or x.data.ndim > 1):
        values, columns, starts = host((x.data, x.indices, x.indptr))
        stored = values[: starts[-1]], columns[: starts[-1]], starts
        return _compressed(scipy.sparse.csr_array(stored, shape=x.shape, copy=True), inputs)
    x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
    if x.ndim != 2 or not hasattr(x, "n_batch"):
        raise ValueError(f"x must be a BCOO or BCSR matrix of two axes, but it is {x!r}.")
    x = x.update_layout(n_batch=0, n_dense=0) if x.n_batch or x.n_dense else x
    if not is_traced(x):
        values, (rows, columns) = np.asarray(x.data), np.asarray(x.indices).T
        real = (rows < x.shape[0]) & (columns < x.shape[1])
        matrix = scipy.sparse.coo_array((values[real], (rows[real], columns[real])), shape=x.shape)
        return _compressed(matrix, inputs)
    x, (n, d) = x.sum_duplicates(nse=x.nse, remove_zeros=False), x.shape
    rows, columns = x.indices.astype("int32").T
    values = inputs.floats(jnp.where(rows < n, x.data, 0))
    inputs.is_finite(values)
    starts = jnp.searchsorted(rows, jnp.arange(n + 1))
    return Sparse(Entries(values, jnp.minimum(columns, d - 1), starts), None, d, 1 + x.nse)


def _compressed(x: Any, inputs: Inputs) -> Design:
    """Columns that are mostly filled are kept dense, so that centring them cancels nothing."""
    matrix = scipy.sparse.csr_array(x.reshape(-1, 1) if x.ndim == 1 else x)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError(f"x must be a matrix of real numbers, but it is {x!r}.")
    if matrix.dtype == bool and not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()  # While they are booleans, True and True make True.
    matrix = matrix.astype(inputs.precision.dtype, copy=not matrix.has_canonical_format)
    matrix.sum_duplicates()
    for place in np.flatnonzero(~np.isfinite(matrix.data))[:1]:
        row, value = np.searchsorted(matrix.indptr, place, "right") - 1, matrix.data[place]
        raise ValueError(
            f"x must be finite, but row {row} holds {value} in column {matrix.indices[place]}. "
            "Drop such rows, or give the model scikit-learn's SimpleImputer as its preprocess."
        )
    n, d = matrix.shape
    if not n * d:
        return Dense(matrix.toarray())
    full = np.bincount(matrix.indices, minlength=d) > n / 2
    numbers = Dense(matrix[:, full].toarray()) if full.any() else None
    if numbers is not None:
        if full.all():
            return numbers
        matrix = matrix.copy()
        matrix.data[full[matrix.indices]] = 0
        matrix.eliminate_zeros()
    if not matrix.nnz:  # JAX cannot gather from an empty array.
        matrix = scipy.sparse.csr_array((np.zeros(1, matrix.dtype), ([0], [0])), shape=(n, d))
    entries = Entries.of(matrix)
    entries = entries._replace(columns=entries.columns.astype(np.int32, copy=False))
    rest = Sparse(entries, None, d, int(np.diff(matrix.indptr).max()))
    return rest if numbers is None else SideBySide(numbers, np.flatnonzero(full).astype("i4"), rest)
