"""The column of a Cox model's strata, which is no feature."""

import dataclasses
from collections.abc import Hashable

import narwhals.stable.v2 as nw
import numpy as np

from jaxml._data.inputs import Inputs
from jaxml._input.arrays import wrap
from jaxml._input.checks import is_traced
from jaxml._input.frames import Frame
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._formula.grouping import Grouping
from jaxml.preprocessing._formula.table import names_of
from jaxml.preprocessing._step import Learnt, Step, require_concrete


def strata_of(column: Hashable, inputs: Inputs) -> Grouping:
    """Those of a column, by name or position, among the rows that have weight."""
    require_concrete("strata", (frame := inputs.frame).native)
    names, own = names_of(frame), frame.names or range(frame.width)
    if column not in own and column not in names:
        raise ValueError(f"strata is {column!r}, which is not a column of x.")
    name = names[own.index(column)] if column in own else str(column)  # type: ignore[arg-type]
    rows = (
        np.ones(inputs.n, bool) if is_traced(inputs.weight) else np.asarray(host(inputs.weight)) > 0
    )
    return Grouping.learn((name,), frame, rows)


@frozen
class Stratified(Learnt):
    """The strata, as a `Grouping`. Their column is `kept` for a formula that names it."""

    grouping: Identical = static()
    kept: bool = static()

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        if self.kept:
            return frame
        others = np.delete(np.arange(frame.width), self.grouping.value.columns[0].place).tolist()
        if isinstance(table := wrap("x", frame.native), nw.DataFrame):
            return Frame(table[:, others].to_native())
        return Frame(np.asarray(frame.native)[:, others], [names_of(frame)[j] for j in others])

    @property
    def groupings(self) -> set[str]:
        return set(self.grouping.value.names)

    def unused(self, names: tuple[object, ...]) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Strata(Step):
    """Takes a column out of the features, unless it is `kept`."""

    column: Hashable
    kept: bool
    learns = False

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        learnt = Stratified(Identical(strata_of(self.column, inputs)), self.kept)
        if frame.width == 1:
            raise ValueError("x has no column but the strata.")
        return learnt, learnt.apply(frame, inputs)
