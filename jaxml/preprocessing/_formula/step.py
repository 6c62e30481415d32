"""A formula as a step."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from jaxml._data.inputs import Inputs
from jaxml._input.frames import Frame
from jaxml._math.arrays import Array
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._formula.expressions import expression
from jaxml.preprocessing._formula.factors import Factor, Values
from jaxml.preprocessing._formula.table import Column, Table, learn_columns, names_of, read_table
from jaxml.preprocessing._step import Learnt, Step, require_concrete, training_rows

if TYPE_CHECKING:
    import formulaic

# A step that follows a formula gets a sparse matrix only if there are more terms than this.
_MOST_DENSE = 1000
# formulaic would take a column that is called 1 for the intercept, and drop it.
_COLUMN_1 = "Q('1')"


def parse(text: str, columns: Iterable[str]) -> "formulaic.SimpleFormula":
    """The terms of a right-hand side, in which `.` stands for the `columns`."""
    import formulaic

    names = [_COLUMN_1 if name == "1" else name for name in columns]
    context, parsed = {"__formulaic_variables_available__": names}, None
    try:
        if isinstance(text, str):
            parsed = formulaic.Formula(text.replace("`1`", _COLUMN_1), _context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula cannot be read. {error}") from error
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(
            f"formula takes the text of a right-hand side alone, but it got {text!r:.99}. Pass the "
            "target as y, and put a random effect in brackets, as in (1 | g)."
        )
    return parsed


def factors_of(terms: "Iterable[formulaic.parser.types.Term]") -> dict[str, bool]:
    """The text of each factor of some terms, and whether it is a column's name."""
    methods = {factor.expr: factor.eval_method.name for term in terms for factor in term.factors}
    return {
        text: method == "LOOKUP" and text != _COLUMN_1
        for text, method in methods.items()
        if method != "LITERAL"
    }


def specification(
    terms: "formulaic.SimpleFormula", factors: Iterable[Factor], **more: object
) -> "formulaic.ModelSpec":
    """What the factors learnt, in formulaic's form."""
    import formulaic

    states = {call: state for factor in factors for call, state in factor.states.items()}
    return formulaic.ModelSpec(terms, transform_state=states, **more)  # type: ignore[arg-type]


def _design(
    terms: "formulaic.SimpleFormula", values: dict[str, Values], n: int
) -> tuple[scipy.sparse.csr_array, "formulaic.ModelSpec"]:
    """The matrix that formulaic makes of the factors' values, with any intercept."""
    import formulaic
    import pandas as pd
    from formulaic.parser.types import Factor, Term

    looked_up = [
        Term(Factor(f.expr, eval_method="lookup") if f.expr in values else f for f in term.factors)
        for term in terms
    ]
    context = {text: each.data for text, each in values.items()}
    try:
        matrix = formulaic.SimpleFormula(looked_up).get_model_matrix(
            pd.DataFrame(index=range(n)), context, na_action="ignore", output="sparse"
        )
    except formulaic.errors.FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated on x. {error}") from error
    return scipy.sparse.csr_array(matrix.__wrapped__), matrix.model_spec


@frozen
class Evaluated(Learnt):
    """A formula with what it learnt.

    Attributes:
        spec: formulaic's `ModelSpec`, which has the terms.
        factors: A tuple with each `Factor`.
        columns: Those that it reads.
        names: Those of formulaic's columns, with any intercept.
        sources: A dict with the term of each of those.
        followed: Whether another step takes its features.
        version_1: Whether it came from a file of that version. Then each new level in a `closed`
            column, and nothing else, adds its terms' means to what formulaic gives.
        means: Those of formulaic's columns over the training rows.
    """

    spec: Identical = static()
    factors: Identical = static()
    columns: tuple[Column, ...] = static()
    names: tuple[str, ...] = static()
    sources: Identical = static()
    followed: bool = static()
    version_1: bool = static()
    means: Array

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        return self.read(frame, inputs)[0]

    def read(self, frame: Frame, inputs: Inputs) -> tuple[Frame, np.ndarray, list[str]]:
        require_concrete("preprocessing.formula", frame.native)
        table, none = read_table(frame, self.columns), np.zeros(len(frame), bool)
        values = {factor.text: factor.values(table) for factor in self.factors.value}
        rows = np.any([none, *(each.unseen for each in values.values())], axis=0)
        notes = list(dict.fromkeys(note for each in values.values() for note in each.notes))
        if self.version_1:
            values = {f.text: f._replace(closed=()).values(table) for f in self.factors.value}
        matrix, spec = _design(self.state.formula, values, len(frame))
        if tuple(spec.column_names) != self.names:
            raise ValueError(
                f"The formula makes the terms {spec.column_names!r:.200} of x, but the fit has "
                f"{self.names!r:.200}."
            )
        return self._features(matrix, spec, values, table), rows, notes

    @property
    def features(self) -> list[str]:
        """The names of the columns that it gives, which have no intercept."""
        return [name for name in self.names if self.source(name) != "1"]

    def source(self, name: object) -> object:
        return self.sources.value.get(name, name)

    def unused(self, names: tuple[object, ...]) -> set[object]:
        read = {column.name for column in self.columns}
        return {name for name in names if str(name) not in read}

    @property
    def state(self) -> "formulaic.ModelSpec":
        return self.spec.value

    def _features(
        self,
        matrix: scipy.sparse.csr_array,
        spec: "formulaic.ModelSpec",
        values: dict[str, Values],
        table: Table,
    ) -> Frame:
        """Without the intercept, and with a term's means where a level of it is unseen."""
        kept = []
        for term, places in spec.term_indices.items():
            kept += places * bool(term.degree)
            texts = factors_of([term])
            rows = np.any([values[text].unseen for text in texts], axis=0)
            if self.version_1:
                closed = {name for f in self.factors.value if f.text in texts for name in f.closed}
                rows = np.sum([table.unseen[name] for name in closed], axis=0)
            if rows.any():
                means = host(self.means) * np.isin(np.arange(len(self.names)), places)
                matrix += scipy.sparse.csr_array(rows[:, None]) @ scipy.sparse.csr_array([means])
        matrix = matrix[:, kept]
        # The next step may treat a sparse matrix otherwise, so there the rows must not decide.
        mostly_zero = matrix.nnz < np.prod(matrix.shape) / 3
        is_sparse = len(kept) > _MOST_DENSE if self.followed else mostly_zero
        return Frame(matrix if is_sparse else matrix.toarray(), [self.names[j] for j in kept])


@dataclasses.dataclass(frozen=True)
class Formula(Step):
    """A formula of fixed terms alone."""

    text: str
    intercept: bool
    followed: bool = dataclasses.field(default=False, repr=False)

    def require_intercept(self, intercept: bool) -> None:
        if intercept != self.intercept:
            raise ValueError(
                "The formula and the model disagree on whether there is an intercept. For none, "
                "write '0 +' in the formula and give the model intercept=False."
            )

    def before(self, last: Step) -> Step:
        return dataclasses.replace(self, followed=True)

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Evaluated, Frame]:
        rows, names = training_rows("preprocessing.formula", frame, inputs), names_of(frame)
        terms = parse(self.text, names)
        texts = factors_of(terms).items()
        read = {name for each in texts for name in expression(*each).names.values()}
        columns = learn_columns(frame, read, rows)
        table = read_table(frame, columns)
        factors = tuple(Factor.learn(*each, table, rows) for each in texts)
        values = {factor.text: factor.values(table) for factor in factors}
        matrix, spec = _design(terms, values, len(frame))
        weight = host(inputs.training_weight)[rows]
        coding = {"structure": spec.structure, "encoder_state": spec.encoder_state}
        sources = {
            spec.column_names[place]: ":".join(factor.expr for factor in term.factors)
            for term, places in spec.term_indices.items()
            for place in places
        }
        learnt = Evaluated(
            Identical(specification(terms, factors, **coding)),
            Identical(factors),
            columns,
            tuple(spec.column_names),
            Identical(sources),
            self.followed,
            version_1=False,
            means=weight @ matrix[rows] / weight.sum(),
        )
        return learnt, learnt._features(matrix, spec, values, table)


def formula_of(text: str) -> Formula:
    """The step for a text that formulaic can read."""
    return Formula(text, any(not term.degree for term in parse(text, ["column"])))
