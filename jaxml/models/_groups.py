"""Binds candidates to the data, and groups those that can be solved as one batch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxml._core.contracts import Bound, Model, Predictor
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.columns import column_order
from jaxml._runtime.trees import Batch, signature
from jaxml.models._same_data import Reading


def checked_model(model: Any) -> Model:
    """Returns a model, or says what was passed in its place."""
    if isinstance(model, Model):
        return model
    hint = " Call it, or give cross_validate a grid of its keywords." if callable(model) else ""
    raise ValueError(f"model must come from jaxml.models, but it is {model!r:.60}.{hint}")


class Group(NamedTuple):
    """Candidates that take the same data and differ only in numbers, so share one program.

    Attributes:
        members: Their positions among all candidates.
        data: Groups that take the same data hold the same object.
    """

    members: list[int]
    models: Batch[Bound]
    data: Data
    predictors: list[Predictor]


class Candidate(NamedTuple):
    """A function that makes a model, and the keywords to give it."""

    make: Callable[..., Model]
    keywords: dict[str, Any]


def made(model: Model | Candidate) -> Model:
    """A model, or the one that a candidate stands for."""
    return checked_model(model.make(**model.keywords) if isinstance(model, Candidate) else model)


def all_in_float32(models: Sequence[Model | Candidate], init: Any = None) -> bool:
    """Whether the user gave every model parameters of that width."""
    return all(made(model).has_float32_params(init) for model in models)


def any_learns(models: Sequence[Model | Candidate], inputs: Inputs) -> bool:
    """Whether the models must be bound afresh for each fold."""
    return any(made(model).learns(inputs) for model in models)


def bind(models: Sequence[Model | Candidate], inputs: Inputs, init: Any = None) -> list[Group]:
    """Checks each model against the data, and groups those that can be batched."""

    def bound_to(inputs: Inputs, model: Model | Candidate) -> tuple[Bound, Data, Predictor]:
        return made(model).bind(inputs, init)

    found: dict[Any, list[Any]] = {}
    readings: dict[int, list[Reading]] = {}
    reordered = column_order("offset", inputs.offset_columns, "y", inputs.targets)
    for position, model in enumerate(models):
        bound, data, predictor = bound_to(inputs, model)
        if reordered and not hasattr(predictor, "targets"):
            raise ValueError(
                "offset has the columns of y in another order, and this model takes them by "
                "position. Pass offset[y.columns]."
            )
        # Binding again must not leave its tracers in `inputs`.
        new = Reading(data, lambda model=model: bound_to(copy.copy(inputs), model)[1])  # type: ignore[misc]
        known = readings.setdefault(id(data.x), [])
        reading = next(filter(new.matches, reversed(known)), new)
        if reading is new:
            known.append(new)
        key = signature(bound), predictor.classes, id(reading)
        found.setdefault(key, []).append((position, bound, reading.data, predictor))
    groups = []
    for entries in found.values():
        members, bounds, datas, predictors = map(list, zip(*entries, strict=True))
        groups.append(Group(members, Batch.of(bounds), datas[0], predictors))
    return groups


def places(groups: Sequence[Group]) -> tuple[tuple[int, int], ...]:
    """Each candidate's group, and its position in that group."""
    found = {m: (g, i) for g, group in enumerate(groups) for i, m in enumerate(group.members)}
    return tuple(found[member] for member in range(len(found)))
