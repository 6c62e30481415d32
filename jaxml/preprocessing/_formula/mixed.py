"""A formula with random effects or smooths: each is some columns, and a span of the penalty."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxml._data.inputs import Inputs
from jaxml._input.frames import Frame
from jaxml._math import threads
from jaxml._runtime.trees import Identical, frozen, static
from jaxml.penalties._effects import Span
from jaxml.preprocessing._formula import splines
from jaxml.preprocessing._formula.grouping import Grouping
from jaxml.preprocessing._formula.step import Evaluated, Formula, formula_of
from jaxml.preprocessing._formula.syntax import RandomSyntax, SmoothSyntax, separated
from jaxml.preprocessing._step import Learnt, Step, training_rows

# The level of every group that no training row had. It keeps its prior.
_NEW = "(new)"
_FLOATS_AT_ONCE = 2**19


def _dense(frame: Frame) -> np.ndarray:
    return frame.source.toarray() if frame.is_sparse else frame.source


class RandomTerm(NamedTuple):
    """A copy of some `columns` for each group. `design` gives all but an intercept."""

    design: Evaluated
    grouping: Grouping
    columns: tuple[str, ...]
    correlated: bool

    @staticmethod
    def learn(
        syntax: RandomSyntax, frame: Frame, inputs: Inputs, rows: np.ndarray
    ) -> tuple["RandomTerm", Frame]:
        inner, grouping = formula_of(syntax.design), Grouping.learn(syntax.groups, frame, rows)
        design, values = inner.learn(frame, inputs)
        columns = ("1",) * inner.intercept + tuple(values.names or ())
        if len(grouping.keys) < 2 or not columns:
            raise ValueError(
                f"A random effect needs a term and two levels or more, but the training rows have "
                f"{len(grouping.keys)} of {grouping.name}. Drop it from the formula."
            )
        return RandomTerm(design, grouping, columns, syntax.correlated), values

    @property
    def label(self) -> str:
        return (
            f"({' + '.join(self.columns)} {'|' if self.correlated else '||'} {self.grouping.name})"
        )

    def names(self) -> list[str]:
        levels, group = [*self.grouping.labels(), _NEW], self.grouping.name
        if self.correlated:
            return [f"{column}|{group}[{level}]" for level in levels for column in self.columns]
        return [f"{column}|{group}[{level}]" for column in self.columns for level in levels]

    def spans(self, start: int) -> Iterator[Span]:
        for columns in [self.columns] if self.correlated else zip(self.columns):
            terms = range(start, start := start + len(columns) * (len(self.grouping.keys) + 1))
            yield Span(self.grouping.name, terms, columns, smooth=False)

    def matrix(self, values: np.ndarray, codes: np.ndarray) -> scipy.sparse.csr_array:
        (n, slopes), width, count = values.shape, len(self.columns), len(self.grouping.keys) + 1
        values, steps = (
            np.column_stack([np.ones((n, width - slopes)), values]),
            np.arange(width)[None],
        )
        places = (
            codes[:, None] * width + steps if self.correlated else codes[:, None] + steps * count
        )
        parts = values.ravel(), places.ravel(), np.arange(n + 1) * width
        return scipy.sparse.csr_array(parts, shape=(n, count * width))


class SmoothTerm(NamedTuple):
    """A spline of the one column of `design`, with one of the `bases` for each group."""

    design: Evaluated
    grouping: Grouping
    label: str
    knots: np.ndarray
    bases: np.ndarray

    @staticmethod
    def learn(
        syntax: SmoothSyntax, frame: Frame, inputs: Inputs, rows: np.ndarray
    ) -> tuple["SmoothTerm", Frame]:
        design, values = formula_of(syntax.design).learn(frame, inputs)
        label, grouping = f"s({syntax.design})", Grouping.learn(syntax.groups, frame, rows)
        if values.width != 1 or any(factor.levels for factor in design.factors.value):
            raise ValueError(
                f"{label} needs one column of numbers, but it has {values.names!r:.99}."
            )
        for own in grouping.columns:
            if own.place not in frame.columns.labels and set(own.values) != {0, 1}:
                raise ValueError(
                    f"{label} is by {grouping.name}, which holds numbers. For a curve for each of "
                    "its values, make it categorical."
                )
        values, weight = (
            _dense(features := values)[rows, 0],
            np.asarray(inputs.training_weight)[rows],
        )
        codes, knots = grouping.codes(frame)[0][rows], splines.knots_for(values, syntax.size)
        members = [codes == code for code in range(len(grouping.keys))]
        for own in members:
            some = np.unique(values[own][:1000])
            if len(some) < syntax.size and (distinct := len(np.unique(values[own]))) < syntax.size:
                raise ValueError(
                    f"{label} has k={syntax.size}, but only {distinct} distinct values in the "
                    f"training rows{' of some group' * bool(syntax.groups)}. Give it a k from 4 up "
                    "to that, or drop the s()."
                )
        bases = np.stack([splines.basis_for(values[own], weight[own], knots) for own in members])
        label += f":{grouping.name}" * bool(syntax.groups)
        return SmoothTerm(design, grouping, label, knots, bases), features

    def curves(self) -> list[str]:
        """What to call each group's."""
        return (
            [f"{self.label}[{level}]" for level in self.grouping.labels()]
            if self.grouping.names
            else [self.label]
        )

    def names(self) -> list[str]:
        return [f"{curve}[{j}]" for curve in self.curves() for j in range(self.bases.shape[2])]

    def spans(self, start: int) -> Iterator[Span]:
        for curve in self.curves():
            yield Span(curve, range(start + 1, start := start + self.bases.shape[2]), ("1",), True)

    def matrix(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        if not self.grouping.names:
            return splines.evaluated(values[:, 0], self.knots, self.bases[0])
        matrix = np.zeros((len(values), len(self.bases), self.bases.shape[2]))
        for code, basis in enumerate(self.bases):
            matrix[codes == code, code] = splines.evaluated(
                values[codes == code, 0], self.knots, basis
            )
        return matrix.reshape(len(values), -1)


Term = RandomTerm | SmoothTerm


def _side_by_side(
    fixed: Frame, terms: list[tuple[Term, np.ndarray, np.ndarray]], width: int
) -> Any:
    """The fixed columns, and each term's at its values and codes. It is dense if most of it is."""
    random = any(isinstance(term, RandomTerm) for term, _, _ in terms)
    if random or (fixed.is_sparse and 2 * fixed.width > width):
        parts = fixed.source, *(term.matrix(values, codes) for term, values, codes in terms)
        return scipy.sparse.hstack([scipy.sparse.csr_array(p) for p in parts if p.shape[1]], "csr")
    matrix, step = np.empty((len(fixed), width)), max(1, _FLOATS_AT_ONCE // width)
    matrix[:, : fixed.width] = _dense(fixed)

    def fill(start: int) -> None:
        rows = slice(start, start + step)
        parts = [term.matrix(values[rows], codes[rows]) for term, values, codes in terms]
        np.concatenate(parts, axis=1, out=matrix[rows, fixed.width :])

    threads.parallel(fill, range(0, len(fixed), step))
    return matrix


@frozen
class MixedTerms(Learnt):
    """The fixed terms, and then the `others`, which are a tuple of `Term`."""

    fixed: Evaluated
    others: Identical = static()
    layout: Identical = static()

    @staticmethod
    def of(fixed: Evaluated, others: list[Term]) -> "MixedTerms":
        sources = {name: fixed.source(name) for name in fixed.features}
        spans: list[Span] = []
        for term in others:
            spans += term.spans(len(sources))
            if not sources.keys().isdisjoint(names := term.names()):
                raise ValueError(f"The formula has a term of {term.label} twice.")
            sources |= dict.fromkeys(names, term.label)
        return MixedTerms(fixed, Identical(tuple(others)), Identical((sources, tuple(spans))))

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.layout.value[1]

    @property
    def groupings(self) -> set[str]:
        random = (term for term in self.others.value if isinstance(term, RandomTerm))
        return self.fixed.unused(tuple({name for term in random for name in term.grouping.names}))  # type: ignore[return-value]

    @property
    def state(self) -> Any:
        return self.fixed.state

    def source(self, name: Any) -> Any:
        return self.layout.value[0].get(name, name)

    def unused(self, names: tuple[Any, ...]) -> set[Any]:
        groups = {name for term in self.others.value for name in term.grouping.names}
        unread = self.fixed.unused(names).intersection(
            *(term.design.unused(names) for term in self.others.value)
        )
        return {name for name in unread if str(name) not in groups}

    def new_groups(self, frame: Frame) -> list[np.ndarray]:
        groupings = (term.grouping for term in self.others.value if isinstance(term, RandomTerm))
        return [codes for grouping in groupings for codes in grouping.novelty(frame)]

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        return self.read(frame, inputs)[0]

    def read(self, frame: Frame, inputs: Inputs) -> tuple[Frame, np.ndarray, list[str]]:
        designs = self.fixed, *(term.design for term in self.others.value)
        features, unseen, notes = zip(
            *(design.read(frame, inputs) for design in designs), strict=True
        )
        joined, lacking, more = self.joined(frame, features)
        return joined, np.any([*unseen, lacking], axis=0), list(dict.fromkeys(sum(notes, more)))

    def joined(self, frame: Frame, features: Any) -> tuple[Frame, np.ndarray, list[str]]:
        """From each design's features. With them come the rows that have no curve, and notes."""
        arguments, lacking, notes = [], np.zeros(len(frame), bool), []
        for term, design in zip(self.others.value, features[1:], strict=True):
            codes, new = term.grouping.codes(frame)
            if not np.isfinite(values := _dense(design)).all():
                raise ValueError(
                    f"{term.label} is not finite in row {np.argwhere(~np.isfinite(values))[0, 0]}."
                )
            arguments.append((term, values, codes))
            lacking |= isinstance(term, SmoothTerm) and codes == len(term.bases)
            notes += new

        matrix = _side_by_side(features[0], arguments, len(self.layout.value[0]))
        return Frame(matrix, self.layout.value[0]), lacking, notes


@dataclasses.dataclass(frozen=True)
class MixedFormula(Step):
    """See `formula`."""

    text: str
    has_strengths = True

    @property
    def parts(self) -> tuple[Formula, list[RandomSyntax | SmoothSyntax]]:
        """The fixed terms and the others."""
        fixed, others = separated(self.text)
        return formula_of(fixed), others

    def require_intercept(self, intercept: bool) -> None:
        self.parts[0].require_intercept(intercept)

    @property
    def groupings(self) -> frozenset[str]:
        return frozenset(name for term in self.parts[1] for name in term.groups)

    def before(self, last: Step) -> Step:
        raise ValueError("A formula with random effects or smooths must be the last step.")

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        (fixed, syntax), rows = self.parts, training_rows("preprocessing.formula", frame, inputs)
        designs: list[tuple[Any, Frame]] = [fixed.learn(frame, inputs)]
        for term in syntax:
            kind: Any = RandomTerm if isinstance(term, RandomSyntax) else SmoothTerm
            designs.append(kind.learn(term, frame, inputs, rows))
        (evaluated, *others), features = zip(*designs, strict=True)
        learnt = MixedTerms.of(evaluated, others)
        return learnt, learnt.joined(frame, features)[0]


def formula(text: str) -> Step:
    """The terms of a formula in the columns of `x`, by formulaic, from the `formula` extra.

    Spline knots, scales and levels come from the training rows. The model fits its own intercept,
    and takes the terms as numbers, so it standardises them all.

    Args:
        text: The right-hand side, such as `"bs(age, df=4) + region * sex"`. It can use the columns,
            `.` for all of them, formulaic's functions, R's `ns` and `factor`, and `np`. A linear
            model also takes random effects, such as `(1 | g)`, and smooths, such as `s(x)`, and
            sets their strengths by the evidence.

    Examples:
        >>> import jaxml as jm, pandas as pd
        >>> x = pd.DataFrame({"dose": [0, 1, 2, 3]})
        >>> fit = jm.fit(jm.models.linear(preprocess=formula("I(dose**2)")), x, [1, 3, 9, 19])
        >>> fit.params.coef.round(6)
        array([2.])
    """
    if not (isinstance(text, str) and separated(text)[1]):
        return formula_of(text)
    for term in (step := MixedFormula(text)).parts[1]:
        formula_of(term.design)
    return step
