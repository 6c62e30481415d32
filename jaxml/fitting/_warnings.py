"""Tells the user which fits failed, and which classes a fold lacked."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxml._core.status import Status, usable, warn
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced
from jaxml._input.labels import sampled
from jaxml._math.arrays import Array
from jaxml._runtime.trees import host, is_float
from jaxml.fitting._advice import advice, listed
from jaxml.models._groups import CandidateBatch


def warn_of_failures(
    status: Any,
    names: Sequence[str],
    batches: Sequence[CandidateBatch],
    folds: Folds,
    fold_names: Sequence[str] | None = None,
) -> None:
    """Names the failed fits and the absent classes in one warning.

    Args:
        status: Shape `(candidates, folds)`.
        names: What to call each candidate.
        batches: The candidates.
        folds: The folds.
        fold_names: What to call each, in place of its number.
    """
    if is_traced(status):
        return
    status, lines = np.asarray(status), []
    for code in np.unique(status[~usable(status)]):
        places = []
        for name, row in zip(names, status == code, strict=True):
            if row.any():
                where = "every fold" if row.all() else f"fold {listed(np.flatnonzero(row))}"
                where = (
                    listed(np.array(fold_names)[row]) if fold_names else where * (len(folds) > 1)
                )
                places.append(" in ".join(filter(None, [name, where])))
        subject = (
            f"{np.sum(status == code)} of {status.size} fits" if status.size > 1 else "The fit"
        )
        detail = f" ({listed(places, '; ')})" if any(places) else ""
        sentences = [f"{subject} failed: {Status(code)}{detail}."]
        for batch in batches:
            for member, fold in np.argwhere(status[batch.members] == code)[:1].tolist():
                sentences += advice(Status(code), batch, member, folds, fold)
        lines.append(" ".join(dict.fromkeys(sentences)))
    lines += dict.fromkeys(line for batch in batches for line in _absent_classes(batch, folds))
    if lines:
        warn("\n".join(lines))


def _absent_classes(batch: CandidateBatch, folds: Folds) -> Iterator[str]:
    classes, (y, weight) = batch.predictors[0].classes, (batch.data.y, batch.data.scored.weight)
    if classes is None or is_traced(y, weight, folds) or np.ndim(y) != 1:
        return
    y, weight, folds = rows = host((y, weight, folds))
    if batch.predictors[0].kind == "clusters" or (is_float(y) and np.any(y % 1)):
        return

    def lacking(code: int, y: Array, weight: Array, folds: Folds) -> np.ndarray:
        return np.flatnonzero(folds.training_counts((y == code) & (weight > 0)) == 0)

    sample = jax.tree.map(sampled, rows)
    for code, label in enumerate(classes):
        if len(lacking(code, *sample)) and len(empty := lacking(code, *rows)):
            where = f" of fold {listed(empty)}" if len(folds) > 1 else ""
            yield f"Class {label!r} is absent from the training rows{where}."
