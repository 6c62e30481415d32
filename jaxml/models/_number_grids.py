"""Traces once, with the numbers abstract, the candidates that differ only in some floats."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Bound, Predictor
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import padded_range
from jaxml._programs import transforming
from jaxml._programs.staging import Staged, map_rows, stage
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import host, identical, is_plain, room_for, signature
from jaxml.solvers._generic import OneByOne

Binding = tuple[Bound, Data, Predictor]
# Binds the model that some keywords make, to some inputs.
Binder = Callable[[dict[str, Any], Inputs], Binding]

# Fewer candidates are no more traces than their extremes and the abstract one.
_FEWEST = 5
_LEAST_RANGE = 0.05


def bound_together(
    bind: Binder, keywords: Sequence[dict[str, Any]], inputs: Inputs
) -> dict[int, Binding]:
    """The bindings of some of the candidates, by position. The others need their own traces."""
    alike: dict[Hashable, list[int]] = {}
    for place, each in enumerate(keywords if not transforming() else ()):
        key = tuple((k, _is_ordinary(v, inputs) or id(v)) for k, v in each.items())
        alike.setdefault(key, []).append(place)
    bindings: dict[int, Binding] = {}
    for places in alike.values():
        if len(places) >= _FEWEST:
            some = _of_group(bind, [keywords[place] for place in places], inputs)
            bindings |= {places[position]: binding for position, binding in some.items()}
    return bindings


def _is_ordinary(value: object, inputs: Inputs) -> bool:
    """Whether it is a float whose square, and distance from 1, survive the call's precision."""
    if not isinstance(value, float):
        return False
    eps, most = (float(getattr(np.finfo(inputs.precision.dtype), name)) for name in ("eps", "max"))
    within = value == 0 or most**-0.4 < abs(value) < most**0.4
    return within and (value == 1 or abs(1 - value) > 1000 * eps)


def _follows(abstract: Bound, first: Bound, others: list[Binding]) -> bool:
    """Whether each function or array that differs among some candidates is traced in `abstract`."""
    own, *concrete = (
        jax.tree.leaves(bound, is_leaf=lambda node: isinstance(node, Staged))
        for bound in (abstract, first, *(binding[0] for binding in others))
    )
    if len(own) != len(concrete[0]):
        return False
    parts = zip(own, *concrete, strict=True)
    return all(is_traced(a) or all(identical(b, c) for c in rest) for a, b, *rest in parts)


def _of_group(bind: Binder, keywords: list[dict[str, Any]], inputs: Inputs) -> dict[int, Binding]:
    """Each number's extremes are bound as they are, so that one out of range raises."""
    floats = (name for name, value in keywords[0].items() if _is_ordinary(value, inputs))
    numbers = {name: np.array([each[name] for each in keywords]) for name in floats}
    numbers = {name: values for name, values in numbers.items() if np.ptp(values)}
    # A function may subtract what close values share, which float32 would not leave exact.
    narrow = any(np.ptp(values) < _LEAST_RANGE * abs(values).max() for values in numbers.values())
    if narrow and inputs.precision.dtype == np.float32:
        return {}
    places = {int(pick(values)) for values in numbers.values() for pick in (np.argmin, np.argmax)}
    ends = {place: bind(keywords[place], inputs) for place in sorted(places)}
    if not ends or not isinstance(next(iter(ends.values()))[0].solver, OneByOne):
        return ends
    (first, data, predictor), *others = ends.values()
    if not all(signature(b) == signature(first) and identical(d, data) for b, d, _ in others):
        return ends
    view, traces = inputs.isolated(), []

    def varying(point: dict[str, jax.Array]) -> list[jax.Array]:
        traces.append(bind(keywords[0] | point, view))
        return list(filter(is_traced, jax.tree.leaves(traces[0][0])))

    dtype = inputs.precision.dtype
    try:
        program = stage(varying, dict.fromkeys(numbers, np.zeros((), dtype)), weak=True)
    except Exception:  # Some function needs the value itself.
        return ends
    bound, own_data, own_predictor = traces[0]
    # A fit that is kept needs its own predictor, if that depends on the numbers.
    differs = inputs.context.keep_fits and is_traced(own_predictor)
    plain = all(map(is_plain, program.shape)) and identical(own_data, data)
    # A function that asks for a number's type may have gone another way, without it.
    follows = all(map(program.reads, range(len(numbers)))) and _follows(bound, first, others)
    if differs or view.context.checks or not (plain and follows):
        return ends
    index = padded_range(len(keywords), room_for(len(keywords)))
    points = {name: values[index].astype(dtype) for name, values in numbers.items()}
    columns = host(map_rows(*to_device((program, points))))
    leaves, structure = jax.tree.flatten(bound)
    slots = [slot for slot, leaf in enumerate(leaves) if is_traced(leaf)]

    def member(place: int) -> Binding:
        for slot, column in zip(slots, columns, strict=True):
            leaves[slot] = column[place, ...]
        return jax.tree.unflatten(structure, leaves), data, predictor

    return {place: member(place) for place in range(len(keywords))}
