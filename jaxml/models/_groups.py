"""Binds candidates to the data, and groups those that can be solved as one batch."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from jaxml._core.contracts import Bound, Model, Predictor
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._input.columns import column_order
from jaxml._programs.fingerprints import derivation
from jaxml._runtime.trees import Batch, identical, signature
from jaxml.models._number_grids import Binding, bound_together


def checked_model(model: Any) -> Model:
    """Returns a model, or says what was passed in its place."""
    if isinstance(model, Model):
        return model
    hint = " Call it, or give cross_validate a grid of its keywords." if callable(model) else ""
    raise ValueError(f"model must come from jaxml.models, but it is {model!r:.60}.{hint}")


class CandidateBatch(NamedTuple):
    """Candidates that take the same data and differ only in numbers, so share one program.

    Attributes:
        members: Their positions among all candidates.
        data: Batches that take the same data hold the same object.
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


def any_needs_float64(models: Sequence[Model | Candidate]) -> bool:
    """Whether float32 would round away something of some model's own."""
    return any(made(model).needs_float64() for model in models)


def any_learns(models: Sequence[Model | Candidate], inputs: Inputs) -> bool:
    """Whether the models must be bound afresh for each fold."""
    return any(made(model).learns(inputs) for model in models)


class _CandidateData:
    """The data as one candidate takes them.

    Tracers have no values to compare, and each candidate makes its own, if only by casting `y`.
    They are equal if the same operations made them from the same arrays.
    """

    def __init__(self, data: Data, bind_again: Callable[[], Data]) -> None:
        self.data, self.bind_again = data, bind_again

    def matches(self, other: "_CandidateData") -> bool:
        if identical(self.data, other.data):
            return True
        if not is_traced(self.data) or signature(self.data) != signature(other.data):
            return False
        if not identical(self.leaves(self.data, False), other.leaves(other.data, False)):
            return False
        (operations, arrays), (other_operations, other_arrays) = self.origin, other.origin
        return operations == other_operations and identical(arrays, other_arrays)

    def leaves(self, data: Data, traced: bool) -> list[object]:
        """The leaves of `data` where this one's are traced, or are not, and None elsewhere."""
        pairs = zip(jax.tree.leaves(data), jax.tree.leaves(self.data), strict=True)
        return [leaf if is_traced(first) == traced else None for leaf, first in pairs]

    @functools.cached_property
    def origin(self) -> tuple[Hashable, Sequence[object]]:
        return derivation(lambda: self.leaves(self.bind_again(), True))


def bind(
    models: Sequence[Model | Candidate], inputs: Inputs, init: Any = None
) -> list[CandidateBatch]:
    """Checks each model against the data, and groups those that can be batched."""

    def bind_again(model: Model | Candidate) -> Data:
        return made(model).bind(inputs.isolated(), init)[1]

    def with_keywords(keywords: dict[str, Any], view: Inputs) -> Binding:
        return made(Candidate(grid[0].make, keywords)).bind(view, init)

    grid = [model for model in models if isinstance(model, Candidate)]
    together = bound_together(with_keywords, [each.keywords for each in grid], inputs)
    by_structure: dict[Hashable, list[tuple[int, Bound, Data, Predictor]]] = {}
    by_features: dict[int, list[_CandidateData]] = {}
    reordered = column_order("offset", inputs.offset_columns, "y", inputs.targets)
    for position, model in enumerate(models):
        bound, data, predictor = together.get(position) or made(model).bind(inputs, init)
        if reordered and not hasattr(predictor, "targets"):
            raise ValueError(
                "offset has the columns of y in another order, and this model takes them by "
                "position. Pass offset[y.columns]."
            )
        new = _CandidateData(data, functools.partial(bind_again, model))
        known = by_features.setdefault(id(data.x), [])
        match = next(filter(new.matches, reversed(known)), new)
        if match is new:
            known.append(new)
        key = signature(bound), predictor.classes, id(match)
        by_structure.setdefault(key, []).append((position, bound, match.data, predictor))
    batches = []
    for entries in by_structure.values():
        members, bounds, datas, predictors = map(list, zip(*entries, strict=True))
        batches.append(CandidateBatch(members, Batch.of(bounds), datas[0], predictors))
    return batches


def places(batches: Sequence[CandidateBatch]) -> tuple[tuple[int, int], ...]:
    """Each candidate's batch, and its position in that batch."""
    place = {m: (g, i) for g, batch in enumerate(batches) for i, m in enumerate(batch.members)}
    return tuple(place[member] for member in range(len(place)))
