"""Functions of one row, and `Preprocessor`s, as steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._data.encoding import finite
from jaxml._data.inputs import Inputs
from jaxml._data.integers import check_integers
from jaxml._input.checks import require
from jaxml._input.frames import Frame
from jaxml._input.tables import names_or_positions
from jaxml._math.arrays import Array, on_host
from jaxml._math.rows import with_weight
from jaxml._programs.staging import abstract, map_rows, stage
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.snapshots import Snapshot, recall
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._polynomial import Polynomial
from jaxml.preprocessing._step import Learnt, Step
from jaxml.preprocessing._traced import Preprocessor, is_built_in


def _matrix(frame: Frame, inputs: Inputs) -> Array:
    if frame.is_sparse or frame.columns.labels:
        what = "x is a sparse matrix"
        if not frame.is_sparse:
            what = f"{frame.called(min(frame.columns.labels))} holds other values"
        raise ValueError(
            f"A function of one row takes dense numbers, but {what}. Use preprocessing.formula, or "
            "a scikit-learn transformer."
        )
    return finite(inputs.floats(frame.columns.numbers), frame, frame.columns.numeric, inputs)


@frozen
class Mapped(Learnt):
    """A function of one row, or of `learnt` and a row, which does what it did in its `traces`."""

    function: Callable[..., Any] = static()
    traces: Snapshot = ()
    learnt: tuple[Any, ...] = ()
    keeps_names: bool = static(default=False)

    def flat(self, row: Array) -> Array:
        return jnp.ravel(self.function(*self.learnt, row))

    @exact_matmul
    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        matrix, function = _matrix(frame, inputs), self.function
        if isinstance(function, Polynomial) and on_host(matrix):
            with np.errstate(all="ignore"):
                rows = function(matrix)
        else:
            trace = recall(self.traces, self.flat, abstract(matrix, 1))
            check_integers(inputs, "x", trace, (), (matrix,), inputs.all_weight)
            rows = map_rows(*to_device((trace, matrix)))
        rows = inputs.floats(host(rows) if on_host(matrix) else rows)
        if not inputs.is_finite(rows):
            require(np.isfinite(rows), "x, once preprocessed,", np.asarray(rows), "be finite")
        if isinstance(function, Polynomial):
            return Frame(rows, function.names(names_or_positions(frame.names, frame.width)))
        names = [f"feature {j}" for j in range(rows.shape[1])]
        return Frame(rows, frame.names if self.keeps_names else names)

    @exact_matmul
    def with_traces(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        """The step with a snapshot of the user's function, and its features."""
        learnt = self
        if not isinstance(self.function, Polynomial):
            traces = inputs.snapshot(self.flat, abstract(_matrix(frame, inputs), 1))
            learnt = dataclasses.replace(self, traces=traces)
        return learnt, learnt.apply(frame, inputs)

    @property
    def state(self) -> Any:
        return self.learnt[0] if self.learnt else None


@dataclasses.dataclass(frozen=True)
class RowFunction(Step):
    """A function from a row to its features."""

    learns = False
    function: Callable[..., Any]

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        return Mapped(self.function).with_traces(frame, inputs)

    def identity(self) -> Hashable:
        return self.function if isinstance(self.function, Hashable) else Identical(self.function)


@dataclasses.dataclass(frozen=True)
class RowPreprocessor(Step):
    """It gets the training rows alone or, if those are traced, copies of one with weight 0."""

    preprocessor: Preprocessor

    @exact_matmul
    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        rows = with_weight(_matrix(frame, inputs), host(inputs.training_weight))
        if not is_built_in(self.preprocessor):
            # A `fit` that cannot be traced is NumPy's work, which checks its mapped indices.
            with contextlib.suppress(TypeError, IndexError):
                check_integers(inputs, "x", stage(self.preprocessor.fit, *rows), rows)
        state = host(self.preprocessor.fit(*to_device(rows)))
        mapped = Mapped(self.preprocessor.apply, (), (state,), is_built_in(self.preprocessor))
        return mapped.with_traces(frame, inputs)
