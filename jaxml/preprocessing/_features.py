"""The way from a call's `x` to a built-in model's `Design`: its steps, and then the encoding."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.status import warn
from jaxml._data.designs import Design
from jaxml._data.encoding import Encoding, as_labels
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import callables
from jaxml._math.arrays import Array, portable
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._formula.mixed import formula
from jaxml.preprocessing._impute import impute
from jaxml.preprocessing._polynomial import polynomial
from jaxml.preprocessing._rows import RowFunction, RowPreprocessor
from jaxml.preprocessing._step import Learnt, Step
from jaxml.preprocessing._traced import Preprocessor, standardize
from jaxml.preprocessing._transformer import Transformer, is_transformer

Steps = tuple[Step, ...]


def steps_of(preprocess: Any) -> Steps:
    """Reads the `preprocess=` option of a built-in model."""
    if preprocess is None:
        return ()
    if isinstance(preprocess, list | tuple) and not isinstance(preprocess, Preprocessor):
        steps = [step for each in preprocess for step in steps_of(each)]
        return (*(step.before(steps[-1]) for step in steps[:-1]), *steps[-1:])
    if isinstance(preprocess, Step):
        return (preprocess,)
    if isinstance(preprocess, Preprocessor):
        return (RowPreprocessor(preprocess),)
    if is_transformer(preprocess):
        return (Transformer.of(preprocess),)
    uncalled = isinstance(preprocess, type) or any(
        preprocess is maker for maker in (formula, impute, polynomial, standardize)
    )
    if callable(preprocess) and not uncalled:
        callables(preprocess=preprocess)
        return (RowFunction(preprocess),)
    raise ValueError(
        f"preprocess holds {preprocess!r:.60}. It takes a step from jaxml.preprocessing, a "
        "scikit-learn transformer, a function of one row, or a list." + " Call it." * uncalled
    )


class NewRows(NamedTuple):
    """The design of new rows.

    Attributes:
        unknown: Which rows have a level that has no term, shape `(n, factors)`.
        unseen: Which rows have a level that no training row had, and `notes` names those.
    """

    design: Design
    unknown: Array
    unseen: Array
    notes: list[str]

    def warn(self) -> None:
        """Tells the caller of `jm.predict` of such levels."""
        if self.notes:
            message = f"No training row had {'; '.join(self.notes)}."
            warn(f"{message} The fit has no estimate of such a level.")


@frozen
class Features:
    """What a fit keeps in order to make the design of new rows.

    Attributes:
        width: The number of columns of `x`.
    """

    steps: tuple[Learnt, ...]
    encoding: Encoding
    width: int = static()

    @staticmethod
    def learn(steps: Steps, inputs: Inputs) -> tuple["Features", Design]:
        """Runs the steps on the training rows, once for all the candidates that share them."""

        def run() -> tuple[Features, Design]:
            if inputs.design is not None and not steps:
                width = inputs.design.shape[1]
                return Features((), Encoding(None, width), width), inputs.design
            frame, learnt = inputs.frame, []
            for step in steps:
                kept, frame = step.learn(frame, inputs)
                learnt.append(kept)
            encoding = Encoding.of(frame, inputs)
            features = Features(tuple(learnt), encoding, inputs.frame.width)
            design = encoding.design(frame, inputs)
            seen = features.seen(Data(design, None, inputs.training_weight))
            return features.having_seen(seen), design

        return inputs.shared(tuple(step.identity() for step in steps), run)

    def read(self, inputs: Inputs) -> NewRows:
        """Applies the steps and the encoding to new rows."""

        def run() -> NewRows:
            unknown, unseen = np.zeros((inputs.n, 0), bool), np.zeros(inputs.n, bool)
            notes: list[str] = []
            if inputs.design is not None:
                return NewRows(inputs.design, unknown, unseen, notes)
            if (frame := inputs.frame).width != self.width:
                raise ValueError(
                    f"x has {frame.width} columns, but the fit was given {self.width}."
                )
            for step in self.steps:
                frame, rows, more = step.read(frame, inputs)
                unseen, notes = unseen | rows, notes + more
            design = self.encoding.design(frame, inputs)
            if self.encoding.levels:
                unknown, more = self.encoding.unseen(frame)
                unseen, notes = unseen | unknown.any(axis=1), notes + more
            return NewRows(design, unknown, unseen, notes)

        return inputs.shared(Identical(self), run)

    def new_groups(self, inputs: Inputs) -> np.ndarray:
        """A code for each row, which two share just if they have the same new levels."""
        frame, codes = inputs.frame, [np.zeros(inputs.n, int)]
        for step in self.steps:
            frame, codes = step.apply(frame, inputs), codes + step.new_groups(frame)
        for own, unknown in zip(self.encoding.levels, self.read(inputs).unknown.T, strict=True):
            codes.append(
                np.where(unknown, 1 + as_labels(frame.columns.each()[own.place]).codes, -1)
            )
        return np.unique(codes, axis=1, return_inverse=True)[1].ravel()

    def unused(self, names: tuple[Any, ...]) -> set[Any]:
        """The columns of a table that new rows need not have."""
        by_step = (step.unused(names) for step in self.steps)
        unused = next((each for each in by_step if each is not None), set())
        return {name for name in unused if all(str(name) not in s.groupings for s in self.steps)}

    def sources(self) -> list[Any]:
        """Each term's column, by name or else position. A formula's terms count as columns."""
        names = list(self.encoding.names or range(self.encoding.width))
        for step in reversed(self.steps):
            names = list(map(step.source, names))
        return [names[j] for j in np.arange(len(names)).repeat(self.encoding.sizes)]

    def seen(self, data: Data) -> Array | None:
        """The levels' shares of some training rows, or None if there are no levels."""
        return host(_shares(data.x, data.weight)) if self.encoding.levels else None

    def having_seen(self, shares: Array | None) -> "Features":
        """The same features, for a fit to the rows that were `seen`."""
        return dataclasses.replace(self, encoding=dataclasses.replace(self.encoding, shares=shares))

    @property
    def state(self) -> Any:
        """What the one step learnt, or a list of that for several."""
        states = [step.state for step in self.steps]
        return states[0] if len(states) == 1 else states or None


@portable
@exact_matmul
def _shares(design: Design, weight: Array) -> Array:
    return design.shares(weight)
