"""The contract of a step that comes before a built-in model."""

import abc
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np

from jaxml._data.inputs import Inputs
from jaxml._input.checks import is_traced
from jaxml._input.frames import Frame
from jaxml._runtime.trees import host
from jaxml.penalties._effects import Span


class Learnt(abc.ABC):
    """A step as a fit keeps it. It is a `frozen` class."""

    @abc.abstractmethod
    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        """The features of new rows."""

    def read(self, frame: Frame, inputs: Inputs) -> tuple[Frame, np.ndarray, list[str]]:
        """Like `apply`, with the rows that have a level that it never saw, and words for those."""
        return self.apply(frame, inputs), np.zeros(inputs.n, bool), []

    def unused(self, names: tuple[Any, ...]) -> set[Any] | None:
        """Which of the columns it never reads, or None if it hands each on to the next step."""
        return set()

    def new_groups(self, frame: Frame) -> list[np.ndarray]:
        """For each random effect, a code for each row's level if that is new, and otherwise -1."""
        return []

    def source(self, name: Any) -> Any:
        """The name of what gave one of its columns, and maybe others."""
        return name

    @property
    def spans(self) -> tuple[Span, ...]:
        """Those of its columns that are random effects or smooths."""
        return ()

    @property
    def groupings(self) -> set[str]:
        """The columns that it reads for random effects or strata alone."""
        return set()

    @property
    def state(self) -> Any:
        """What it learnt, for `Fit.preprocessing`."""
        return None


class Step(abc.ABC):
    """A step as the user gives it.

    Attributes:
        learns: Whether it depends on the training rows, and so must run again for each fold.
        has_strengths: Whether some of its columns need a penalty that the evidence sets.
    """

    learns: ClassVar[bool] = True
    has_strengths: ClassVar[bool] = False

    @abc.abstractmethod
    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        """Learns from the rows that have `training_weight`, and gives the features of all."""

    def require_intercept(self, intercept: bool) -> None:
        """Raises if its features are made for a model with the other setting of `intercept`."""
        return None

    @property
    def groupings(self) -> frozenset[str]:
        """The columns whose values it takes as the labels of groups."""
        return frozenset()

    def before(self, last: "Step") -> "Step":
        """The step to use where its features go to other steps, and not to the model."""
        return self

    def identity(self) -> Hashable:
        """Equal for steps that do the same, so that the candidates of a grid can share one run."""
        return self


def training_rows(what: str, frame: Frame, inputs: Inputs) -> np.ndarray:
    """Which rows to learn from, for a step of another library's."""
    require_concrete(what, frame.native, inputs.training_weight, inputs.raw_y)
    return np.asarray(host(inputs.training_weight)) > 0


def require_concrete(what: str, *arguments: Any) -> None:
    """Raises if a step of another library's would get a tracer."""
    if is_traced(arguments):
        raise ValueError(
            f"{what} cannot be traced, so under jit, grad or vmap the data, the weights and the "
            "folds must all be concrete. Call it outside, or use preprocessing.impute or a "
            "Preprocessor."
        )
