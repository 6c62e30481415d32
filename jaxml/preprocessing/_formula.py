"""Formulas, which formulaic evaluates."""

import copy
import dataclasses
import functools
import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import scipy.sparse

from jaxml._data.encoding import Levels, as_labels, first_cell, named_levels, terms_of
from jaxml._data.inputs import Inputs
from jaxml._input.frames import Frame, Labels
from jaxml._input.levels import require_categories
from jaxml._input.tables import names_or_positions
from jaxml._math.arrays import Array
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._step import Learnt, Step, require_concrete, training_rows

_MISSING = "(missing)"


@functools.cache
def _context() -> dict[str, Any]:
    """A held-out row may lie beyond a fold's knots, so `bs` extends its basis, as R's does."""
    from formulaic.transforms import TRANSFORMS, stateful_transform

    @stateful_transform
    def bs(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
        return TRANSFORMS["bs"](x, *args, _state=_state, **{"extrapolation": "extend"} | options)

    return {"bs": bs}


def _names(frame: Frame) -> list[str]:
    return list(map(str, frame.names or names_or_positions(None, frame.width)))


def _table(frame: Frame, names: Collection[str], categorical: Collection[str]) -> Any:
    """Some columns in pandas. In a `categorical` one, a missing value is a level."""
    import pandas as pd

    def series(name: str, column: Any) -> Any:
        if name in categorical:
            column = as_labels(column)
            whole = (
                int(v) if isinstance(v, float) and v.is_integer() else v for v in column.levels
            )
            levels = list(dict.fromkeys([*whole, _MISSING]))
            codes = np.where(column.codes < 0, levels.index(_MISSING), column.codes)
            return pd.Categorical.from_codes(codes, pd.Index(levels, dtype=object))
        if isinstance(column, Labels):
            return pd.Series(column.cells()).infer_objects()
        return np.asarray(column, float)

    columns = zip(_names(frame), frame.columns.each(), strict=True)
    used = {name: series(name, column) for name, column in columns if name in names}
    return pd.DataFrame(used, index=range(len(frame)))


def _evaluated(spec: Any, table: Any, **options: Any) -> Any:
    from formulaic.errors import DataMismatchWarning, FormulaicError

    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", DataMismatchWarning)
            warnings.filterwarnings("ignore", "Constructing a Categorical")  # The same, by pandas.
            return spec.get_model_matrix(table, context=_context(), **options)
    except FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated on x. {error}") from error


@frozen
class Evaluated(Learnt):
    """It holds formulaic's `ModelSpec`.

    Attributes:
        levels: Those of each categorical column among the training rows, by its name.
        numeric: The names of the columns of numbers that it reads.
        typical: Their means over the training rows.
        means: The features' means over the training rows.
    """

    spec: Identical = static()
    levels: tuple[tuple[str, Levels], ...] = static()
    numeric: tuple[str, ...] = static()
    typical: Array = None
    means: Array = None

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        require_concrete("preprocessing.formula", frame.native)
        spec, columns, places = self.state, frame.columns.each(), _names(frame)
        for place in map(places.index, self.numeric):
            if isinstance(column := columns[place], Labels):
                raise ValueError(
                    f"{frame.called(place)} holds {first_cell(column)}, but the fit was given "
                    "numbers there. Convert the column."
                )
            if (gaps := np.isnan(np.asarray(column, float))).any():
                raise ValueError(
                    f"{frame.called(place)} has a missing value in row {np.argmax(gaps)}. Drop "
                    "such rows, or put jm.preprocessing.impute() before the formula."
                )
        matrix = _matrix(spec, _table(frame, spec.required_variables, dict(self.levels)))
        for name, rows in self._unseen(frame).items():
            terms = np.isin(np.arange(matrix.shape[1]), spec.variable_indices[name])
            means = scipy.sparse.csr_array((host(self.means) * terms)[None])
            matrix = matrix + scipy.sparse.csr_array(rows[:, None]) @ means
        kept = [j for term, own in spec.term_indices.items() if term.degree for j in own]
        matrix, names = matrix[:, kept], [spec.column_names[j] for j in kept]
        return Frame(matrix if matrix.nnz < np.prod(matrix.shape) / 3 else matrix.toarray(), names)

    def unseen(self, frame: Frame) -> tuple[Any, list[str]]:
        found, columns, notes = self._unseen(frame), frame.columns.each(), []
        for name, rows in found.items():
            place = _names(frame).index(name)
            notes.append(named_levels(as_labels(columns[place]), rows, frame.called(place)))
        return np.any(list(found.values()), axis=0), notes

    def source(self, name: Any) -> Any:
        return re.sub(r"\[[^\]]*\](?=:|$)", "", name) if isinstance(name, str) else name

    def unused(self, names: tuple[Any, ...]) -> set[Any]:
        return {name for name in names if str(name) not in self.state.required_variables}

    @property
    def state(self) -> Any:
        return self.spec.value

    @property
    def learnt(self) -> dict[str, Any]:
        """The knots, scales and categories in its `ModelSpec`, as plain data."""
        states = self.state.encoder_state.items()
        categories = {k: list(own["categories"]) for k, (_, own) in states if "categories" in own}
        return {"transforms": dict(self.state.transform_state), "categories": categories}

    def _unseen(self, frame: Frame) -> dict[str, np.ndarray]:
        """The rows with a level that is not known, for each column that has any."""
        columns, found = frame.columns.each(), {}
        for name, own in self.levels:
            column = as_labels(columns[own.place])
            found[name] = terms_of(column, own, 0, frame.called(own.place))[column.codes] < 0
        return {name: rows for name, rows in found.items() if rows.any()}


def _matrix(spec: Any, table: Any) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(_evaluated(spec, table).__wrapped__)


def _require_rowwise(spec: Any, table: Any, matrix: scipy.sparse.csr_array) -> None:
    """Raises unless a term's least and greatest rows, each alone, give what they did together."""
    computed = [t for t in spec.terms if any(f.eval_method.name == "PYTHON" for f in t.factors)]
    firsts = [own[0] for own in map(spec.term_indices.get, computed) if own]
    values = matrix[:, firsts].toarray()
    for row in {*values.argmin(axis=0), *values.argmax(axis=0)}:
        alone, among = _matrix(spec, table.iloc[[row]]).toarray(), matrix[[row]].toarray()
        for place in np.flatnonzero(~np.isclose(alone, among, 1e-6, 0, equal_nan=True))[:1]:
            raise ValueError(
                f"The formula's term {spec.column_names[place]} depends on the other rows, so it "
                "would see held-out ones. Use center() or scale(), which learn from the training "
                "rows, or write the number in."
            )


@dataclasses.dataclass(frozen=True)
class Formula(Step):
    """See `formula`."""

    text: str
    intercept: bool

    def require_intercept(self, intercept: bool) -> None:
        if intercept != self.intercept:
            raise ValueError(
                "The formula and the model disagree on whether there is an intercept. For none, "
                "write '0 +' in the formula and give the model intercept=False."
            )

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        import formulaic

        rows, parsed = (
            training_rows("preprocessing.formula", frame, inputs),
            formulaic.Formula(self.text),
        )
        # formulaic finds a stateful function's variables only by calling it.
        names = [
            name
            for name in _names(frame)
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self.text)
        ]
        levels, numeric = self._kinds(frame, names, rows)
        whole = _table(frame, names, levels)
        # A gap is refused later, by name, and must not meet formulaic's own error first.
        known = rows & whole.notna().all(axis=1).to_numpy()
        table = whole[known if known.any() else rows].reset_index(drop=True)
        for name in levels:
            table[name] = table[name].cat.remove_unused_categories()
        matrix = _evaluated(parsed, table, na_action="ignore", output="sparse")
        spec, matrix = matrix.model_spec, scipy.sparse.csr_array(matrix.__wrapped__)
        _require_rowwise(spec, table, matrix)
        weight = host(inputs.training_weight)[known if known.any() else rows]
        numeric = [name for name in numeric if name in spec.required_variables]
        learnt = Evaluated(
            Identical(spec),
            tuple(pair for pair in levels.items() if pair[0] in spec.required_variables),
            tuple(numeric),
            weight @ table[numeric].to_numpy(float) / weight.sum(),
            weight @ matrix / weight.sum(),
        )
        return learnt, learnt.apply(frame, inputs)

    def restored(
        self,
        levels: tuple[tuple[str, Levels], ...],
        numeric: tuple[str, ...],
        typical: Array,
        means: Array,
        learnt: Any,
    ) -> Evaluated:
        """The step that had `learnt` this. One `typical` row gives its terms."""
        import formulaic
        import pandas as pd
        from formulaic.parser.types import Factor

        kind = Factor.Kind.CATEGORICAL
        spec = formulaic.ModelSpec(
            formulaic.Formula(self.text),
            na_action="ignore",
            output="sparse",
            transform_state=copy.deepcopy(learnt["transforms"]),
            encoder_state={k: (kind, {"categories": v}) for k, v in learnt["categories"].items()},
        )
        row = {name: [value] for name, value in zip(numeric, typical, strict=True)}
        for name, own in levels:
            row[name] = pd.Categorical([_MISSING if own.values[0] is None else own.values[0]])
        spec = _evaluated(spec, pd.DataFrame(row, index=[0])).model_spec
        return Evaluated(Identical(spec), levels, numeric, typical, means)

    def _kinds(
        self, frame: Frame, names: list[str], rows: np.ndarray
    ) -> tuple[dict[str, Levels], list[str]]:
        """The training rows' levels in the categorical columns, and the columns of numbers."""
        levels, numeric = {}, []
        for place, (name, column) in enumerate(
            zip(_names(frame), frame.columns.each(), strict=True)
        ):
            if name not in names:
                continue
            meant = bool(re.search(rf"\bC\(\s*`?{re.escape(name)}`?\s*[,)]", self.text))
            if not (meant or isinstance(column, Labels)):
                numeric.append(name)
            elif meant or column.declared or column.is_text:
                column = as_labels(column)
                if not meant:
                    require_categories(frame.called(place), name, column, rows)
                values = tuple(
                    (*column.levels, None)[code] for code in np.unique(column.codes[rows])
                )
                levels[name] = Levels(place, values, column.declared)
        return levels, numeric


def formula(text: str) -> Step:
    """The terms of a formula in the columns of `x`, by formulaic, which must be installed.

    Spline knots, scales and levels come from the training rows. The model fits its own intercept,
    and takes the terms as numbers, so it standardises them all.

    Args:
        text: The right-hand side, such as `"bs(age, df=4) + region * sex"`. It can use the columns,
            formulaic's functions and `np`.

    Examples:
        >>> import jaxml as jm, pandas as pd
        >>> x = pd.DataFrame({"dose": [0, 1, 2, 3]})
        >>> fit = jm.fit(jm.models.linear(preprocess=formula("I(dose**2)")), x, [1, 3, 9, 19])
        >>> fit.params.coef.round(6)
        array([2.])
    """
    import formulaic

    try:
        parsed = formulaic.Formula(text) if isinstance(text, str) else None
    except formulaic.errors.FormulaicError as error:
        raise ValueError(f"The formula cannot be read. {error}") from error
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(
            f"formula takes the text of a right-hand side alone, but it got {text!r:.99}. Pass the "
            "target as y."
        )
    return Formula(text, any(not term.degree for term in parsed))
