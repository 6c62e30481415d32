"""How a fit ended."""

import contextlib
import enum
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np


class Status(enum.IntEnum):
    """How a fit ended. Arrays of statuses hold these codes; a larger code is worse.

    Attributes:
        CONVERGED: At a stationary point.
        FINISHED: Took the steps that were asked for, or stopped early.
        RANK_DEFICIENT: Converged, with collinear columns. Of the equally good coefficients, these
            have the least norm.
        CLASS_ABSENT: Converged, with probability 0 for a class that no training row has.
        STEP_LIMIT: Failed: ran out of steps.
        STALLED: Failed: found no way down from a point that is not stationary.
        NO_OPTIMUM: Failed: the objective falls for ever, as when a plane separates the classes.
        DIVERGED: Failed: not finite, or far above the start.
        BAD_INPUT: Failed: a traced value would have raised an error had it been concrete.
        NOT_MIXED: Failed: the posterior's chains have not mixed, or some of their steps diverged.
        NOT_NORMAL: Failed: the posterior has no normal approximation.
    """

    CONVERGED = 0
    FINISHED = 1
    RANK_DEFICIENT = 2
    CLASS_ABSENT = 3
    STEP_LIMIT = 4
    STALLED = 5
    NO_OPTIMUM = 6
    DIVERGED = 7
    BAD_INPUT = 8
    NOT_MIXED = 9
    NOT_NORMAL = 10

    def __str__(self) -> str:
        if self is Status.NO_OPTIMUM:
            return "no finite optimum"
        return self.name.lower().replace("_", " ")


class FitWarning(UserWarning):
    """A fit failed, or a class was missing from its training rows."""


_WITHHELD: ContextVar[list[str] | None] = ContextVar("withheld", default=None)


@contextlib.contextmanager
def withheld() -> Iterator[list[str]]:
    """Gathers this thread's warnings, for the caller to sum up."""
    messages: list[str] = []
    token = _WITHHELD.set(messages)
    try:
        yield messages
    finally:
        _WITHHELD.reset(token)


def warn(message: str) -> None:
    """Gives a `FitWarning` at the line of the user's call."""
    if (messages := _WITHHELD.get()) is not None:
        messages.append(message)
        return
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    inner = "jaxml.", "numpy.", "contextlib"
    depth = next((i for i, name in enumerate(modules) if not name.startswith(inner)), 1)
    warnings.warn(message, FitWarning, stacklevel=depth + 1)


def usable(status: Any) -> Any:
    """Which of an array of status codes are not failures."""
    return status < int(Status.STEP_LIMIT)


def statuses(codes: Any) -> list[Status]:
    """An array of codes as a flat list of `Status`."""
    return [Status(code) for code in np.ravel(codes)]
