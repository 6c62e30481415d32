"""Tells the user which fits failed, and which classes a fold lacked."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxml._core.status import Status, usable, warn
from jaxml._data.factors import levels
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced
from jaxml._runtime.trees import host
from jaxml.models._groups import Group

_MOST_NAMED = 8


def warn_of_failures(
    status: Any, names: Sequence[str], groups: Sequence[Group], folds: Folds
) -> None:
    """Names the failed fits and the absent classes in one warning.

    Args:
        status: Shape `(candidates, folds)`.
        names: What to call each candidate.
        groups: The candidates.
        folds: The folds.
    """
    if is_traced(status):
        return
    status, lines = np.asarray(status), []
    for code in np.unique(status[~usable(status)]):
        places = []
        for name, row in zip(names, status == code, strict=True):
            if row.any():
                where = "every fold" if row.all() else f"fold {listed(np.flatnonzero(row))}"
                places.append(" in ".join(filter(None, [name, where * (len(folds) > 1)])))
        subject = (
            f"{np.sum(status == code)} of {status.size} fits" if status.size > 1 else "The fit"
        )
        detail = f" ({listed(places, '; ')})" if any(places) else ""
        lines.append(f"{subject} failed: {Status(code)}{detail}. {_ADVICE.get(code, '')}".strip())
    for group in groups:
        if (status[group.members] == Status.NO_OPTIMUM).any():
            lines += [line for line in _pure_levels(group) if line not in lines]
    lines += dict.fromkeys(line for group in groups for line in _absent_classes(group, folds))
    if lines:
        warn("\n".join(lines))


_ADVICE = {
    Status.NO_OPTIMUM: "A penalty or a prior would give it one.",
    Status.DIVERGED: "Check the first parameters, or lower the learning rate.",
    Status.STEP_LIMIT: "Allow the solver more steps.",
    Status.STALLED: "If the objective is not smooth, use solvers.descent.",
}


def _pure_levels(group: Group) -> Iterator[str]:
    """Names the unpenalised levels that lack a class, each of which separates it."""
    data, predictor = host(group.data), group.predictors[0]
    factors = tuple(factor for factor in getattr(data.x, "factors", ()) if factor.unpenalised)
    if not (factors and predictor.classes) or is_traced(data):
        return
    present = (data.y[:, None] == np.arange(len(predictor.classes))[None]) * data.weight[:, None]
    counts = data.x.transpose_times(present[:, present.any(axis=0)])
    pure = levels(factors, len(counts)) & counts.any(axis=1) & ~counts.all(axis=1)
    if pure.any():
        terms = np.array(predictor.terms)[pure]  # type: ignore[attr-defined]
        yield f"Some class has no row in {listed(terms)}."


def _absent_classes(group: Group, folds: Folds) -> Iterator[str]:
    classes, (y, weight) = group.predictors[0].classes, (group.data.y, group.data.scored.weight)
    if classes is None or is_traced(y, weight, folds) or np.ndim(y) != 1:
        return
    y, weight, folds = host((y, weight, folds))
    if np.any(y % 1) or group.predictors[0].kind == "clusters":
        return
    for code, label in enumerate(classes):
        empty = np.flatnonzero(folds.training_counts((y == code) & (weight > 0)) == 0)
        if len(empty):
            where = f" of fold {listed(empty)}" if len(folds) > 1 else ""
            yield f"Class {label!r} is absent from the training rows{where}."


def listed(items: Any, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(map(str, items[:_MOST_NAMED])) + more
