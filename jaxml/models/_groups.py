"""Binds candidates to the data, and groups those that can be solved as one batch."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxml._checks import is_traced
from jaxml._input.columns import column_order
from jaxml._runtime.data import Data
from jaxml._runtime.inputs import Inputs
from jaxml._runtime.trees import Batch, host, signature
from jaxml.model import Bound, Model, Predictor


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


def bind(models: Sequence[Model | Candidate], inputs: Inputs, init: Any = None) -> list[Group]:
    """Checks each model against the data, and groups those that can be batched."""

    def bound_to(inputs: Inputs, model: Model | Candidate) -> tuple[Bound, Data, Predictor]:
        return made(model).bind(inputs, init)

    found: dict[Any, list[Any]] = {}
    readings: dict[int, list[_Reading]] = {}
    reordered = column_order("offset", inputs.offset_columns, "y", inputs.targets)
    for position, model in enumerate(models):
        bound, data, predictor = bound_to(inputs, model)
        if reordered and not hasattr(predictor, "targets"):
            raise ValueError(
                "offset has the columns of y in another order, and this model takes them by "
                "position. Pass offset[y.columns]."
            )
        # Binding again must not leave its tracers in `inputs`.
        new = _Reading(data, lambda model=model: bound_to(copy.copy(inputs), model)[1])  # type: ignore[misc]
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


def same_arrays(a: Any, b: Any) -> bool:
    """Whether two pytrees are known to hold the same values. A tracer equals only itself."""

    def same(p: Any, q: Any) -> bool:
        if p is q or is_traced(p, q):
            return p is q
        p, q = map(np.asarray, host((p, q)))
        if p.dtype != q.dtype or p.shape != q.shape:
            return False
        views = p.__array_interface__ == q.__array_interface__
        return views or (np.array_equal(p, q) if p.ndim else p.tobytes() == q.tobytes())

    (ours, structure), (theirs, other) = map(jax.tree.flatten, (a, b))
    return (structure,) == (other,) and all(map(same, ours, theirs))


class _Reading:
    """The data as one candidate takes them.

    Tracers have no values to compare, and each candidate makes its own, if only by casting `y`.
    They are equal if the same operations made them from the same arrays.
    """

    def __init__(self, data: Data, read_again: Callable[[], Data]) -> None:
        self.data, self.read_again = data, read_again

    def matches(self, other: "_Reading") -> bool:
        if same_arrays(self.data, other.data):
            return True
        if not is_traced(self.data) or signature(self.data) != signature(other.data):
            return False
        pairs = zip(*map(jax.tree.leaves, (self.data, other.data)), strict=True)
        if not all((is_traced(p) and is_traced(q)) or same_arrays(p, q) for p, q in pairs):
            return False
        ours, theirs = self.derivation, other.derivation
        if ours is None or theirs is None:
            return False
        return ours[0] == theirs[0] and same_arrays(ours[1], theirs[1])

    @functools.cached_property
    def derivation(self) -> tuple[list[Any], list[Any]] | None:
        """The operations that make the traced leaves and the arrays that they read, if known."""
        traced = [is_traced(leaf) for leaf in jax.tree.leaves(self.data)]

        def leaves() -> list[Any]:
            again = zip(jax.tree.leaves(self.read_again()), traced, strict=True)
            return [leaf for leaf, wanted in again if wanted]

        try:
            closed = jax.make_jaxpr(leaves)()
        except jax.errors.JAXTypeError:  # The user's function needs values, as `grad` allows.
            return None
        consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        makers = {var: eqn for eqn in closed.jaxpr.eqns for var in eqn.outvars}
        steps: list[Any] = []
        arrays: list[Any] = []
        numbers: dict[Any, int] = {}

        def number(atom: Any) -> int:
            if isinstance(atom, core.Literal) or atom in consts:
                arrays.append(atom.val if isinstance(atom, core.Literal) else consts[atom])
                steps.append(atom.aval)
                return len(steps)
            if atom not in numbers:
                eqn = makers[atom]
                operands = list(map(number, eqn.invars))
                steps.append((eqn.primitive, eqn.params, operands, eqn.outvars.index(atom)))
                numbers[atom] = len(steps)
            return numbers[atom]

        return [list(map(number, closed.jaxpr.outvars)), steps], arrays
