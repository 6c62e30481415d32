"""Formulas, which formulaic evaluates."""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import scipy.sparse

from jaxml._data.inputs import Inputs
from jaxml._input.frames import Frame, Labels
from jaxml._input.levels import require_categories
from jaxml._input.tables import names_or_positions
from jaxml._runtime.trees import Identical, frozen, static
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


def _table(frame: Frame) -> Any:
    """The frame in pandas, where a missing category is a level."""
    import pandas as pd

    def series(column: Any) -> Any:
        if not isinstance(column, Labels):
            return np.asarray(column, float)
        if not (column.declared or column.is_text):
            return pd.Series(column.cells()).infer_objects()
        levels = list(dict.fromkeys([*column.levels, _MISSING]))
        codes = np.where(column.codes < 0, levels.index(_MISSING), column.codes)
        return pd.Categorical.from_codes(codes, pd.Index(levels, dtype=object))

    return pd.DataFrame(dict(zip(_names(frame), map(series, frame.columns.each()), strict=True)))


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
    """It holds formulaic's `ModelSpec`."""

    spec: Identical = static()

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        require_concrete("preprocessing.formula", frame.native)
        spec = self.spec.value
        for place, (name, column) in enumerate(
            zip(_names(frame), frame.columns.each(), strict=True)
        ):
            gaps = not isinstance(column, Labels) and np.isnan(np.asarray(column, float))
            if name in spec.required_variables and np.any(gaps) and not self._levels(name):
                raise ValueError(
                    f"{frame.called(place)} has a missing value in row {np.argmax(gaps)}. Drop "
                    "such rows, or put jm.preprocessing.impute() before the formula."
                )
        table = _table(frame)
        for name in table:
            if self._levels(name) and table[name].dtype.kind == "f":
                table[name] = table[name].astype(object).fillna(_MISSING).astype("category")
        kept = [j for j, name in enumerate(spec.column_names) if name != "Intercept"]
        matrix = scipy.sparse.csc_array(_evaluated(spec, table).__wrapped__)[:, kept]
        names = [spec.column_names[j] for j in kept]
        return Frame(matrix if matrix.nnz < np.prod(matrix.shape) / 3 else matrix.toarray(), names)

    def unseen(self, frame: Frame) -> list[str]:
        table, notes = _table(frame), []
        for place, name in enumerate(table):
            known = self._levels(name) or self._levels(f"C({name})")
            if known and (new := [v for v in table[name].unique().tolist() if v not in known]):
                notes.append(f"{', '.join(map(repr, new[:8]))} in {frame.called(place)}")
        return notes

    @property
    def state(self) -> Any:
        return self.spec.value

    def _levels(self, factor: str) -> set[Any]:
        return set(self.spec.value.encoder_state.get(factor, (None, {}))[1].get("categories", ()))


@dataclasses.dataclass(frozen=True)
class Formula(Step):
    """See `formula`."""

    text: str

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        import formulaic

        rows, parsed = (
            training_rows("preprocessing.formula", frame, inputs),
            formulaic.Formula(self.text),
        )
        bare = {factor.expr for term in parsed for factor in term.factors}
        for place, column in frame.columns.labels.items():
            if (name := _names(frame)[place]) in bare:
                require_categories(frame.called(place), name, column, rows)
        table = _table(frame)[rows].reset_index(drop=True)
        for name in table.select_dtypes("category"):
            table[name] = table[name].cat.remove_unused_categories()
        # A row with a gap is refused below, by name, and must not get formulaic's own error first.
        known = (
            table[[name for name in table if name in parsed.required_variables]].notna().all(axis=1)
        )
        table = table[known] if known.any() else table
        matrix = _evaluated(parsed, table, na_action="ignore", output="sparse")
        learnt = Evaluated(Identical(matrix.model_spec))
        return learnt, learnt.apply(frame, inputs)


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
    return Formula(text)
