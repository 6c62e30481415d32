"""Bounds on the coefficients."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxml._input.checks import is_traced
from jaxml._input.domains import NUMBER
from jaxml._input.tables import by_position
from jaxml._math.arrays import Array, Flag, namespace, put
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.trees import frozen, static
from jaxml.penalties._penalty import Face, InTurn, Penalty, by_column, places_of

# A coefficient that is this many roundings from a bound is on it.
_ROUNDINGS = 8


@frozen
class Bounds(Penalty):
    """0 from `low` to `high`, and infinite elsewhere. Once bound, they have an entry for each term.

    Attributes:
        names: Before it is bound, the columns that each is for, if it was a dict.
    """

    portable = separable = piecewise_linear = restricts = True
    low: Array
    high: Array
    names: tuple[Any, Any] = static(default=(None, None))

    @staticmethod
    def of(low: Any, high: Any) -> "Bounds":
        ends, names = [], []
        for name, end, default in ("low", low, -np.inf), ("high", high, np.inf):
            names.append(tuple(end) if isinstance(end, Mapping) else None)
            end = list(end.values()) if isinstance(end, Mapping) else by_position(name, end)
            if isinstance(end, list | tuple):
                end = [default if each is None else each for each in end]
            ends.append(hyperparameter(name, default if end is None else end, NUMBER, None))
        if not any(names) and (len({end.shape for end in ends} - {()}) < 2):
            _require_order(ends[0], ends[1], None)
        return Bounds(ends[0], ends[1], (names[0], names[1]))

    def bind(self, columns: list[Any], present: Array) -> "Bounds":
        low = by_term("low", self.low, self.names[0], -np.inf, columns)
        high = by_term("high", self.high, self.names[1], np.inf, columns)
        xp, ordered = namespace(low, high), _require_order(low, high, columns)
        return Bounds(xp.where(ordered, low, np.nan), xp.where(ordered, high, np.nan))

    def standardized(self, unit: Array) -> "Bounds":
        xp = namespace(self, unit)
        ends = [xp.where(xp.isinf(e), e, xp.where(xp.isinf(e), 0, e) * unit) for e in self._ends]
        return Bounds(ends[0], ends[1])

    def value(self, coef: Array) -> Array:
        xp, nearest = namespace(self, coef), self.prox(coef, 0)
        inside = xp.abs(coef - nearest) <= _margin(nearest)
        return xp.where(inside.all(axis=(0, 1)), 0, np.inf).astype(coef.dtype)

    def prox(self, coef: Array, step: Array | float) -> Array:
        xp, (low, high) = namespace(self, coef), self._ends
        return xp.minimum(xp.maximum(coef, low), high)

    def confines(self) -> Array:
        return (self.low > -np.inf) & (self.high < np.inf)

    def shrinks(self) -> Flag:
        return np.False_

    def vanishes(self) -> Flag:
        return ((self.low == -np.inf) & (self.high == np.inf)).all()

    def face(self, coef: Array, gradient: Array) -> Face:
        xp, (low, high), margin = namespace(self, coef, gradient), self._ends, _margin(coef)
        on_low = (coef - margin <= low) & (gradient >= 0)
        on_high = (coef + margin >= high) & (gradient <= 0)
        return Face(xp.zeros_like(coef), xp.where(on_high, high, low), xp.where(on_low, low, high))

    def after(self, other: Penalty) -> Penalty:
        if not other.separable or any(p.restricts for p in other.parts if type(p) is not Bounds):
            return super().after(other)
        return (_Intersection if other.restricts else InTurn)(other, self)

    @property
    def _ends(self) -> list[Array]:
        return [end if end.ndim == 3 else by_column(end) for end in (self.low, self.high)]


@frozen
class _Intersection(InTurn):
    """Bounds after others, which they must not cross."""

    def bind(self, columns: list[Any], present: Array) -> Penalty:
        bound = super().bind(columns, present)
        boxes = [part for part in bound.parts if isinstance(part, Bounds)]
        for one, other in itertools.permutations(boxes, 2):
            _require_order(one.low, other.high, columns)
        return bound


def _margin(coef: Array) -> Array:
    return _ROUNDINGS * float(np.finfo(coef.dtype).eps) * namespace(coef).abs(coef)


def by_term(name: str, end: Array, names: Any, default: float, columns: list[Any]) -> Array:
    """An option for each term. With `names` it is for those columns, and others get `default`."""
    known = list(dict.fromkeys(columns))
    if names is None and end.shape == (len(columns),):
        return end
    if names is None and end.shape not in ((), (len(known),)):
        raise ValueError(
            f"{name} must be a number, one for each of the {len(known)} columns, or a dict by "
            f"column, but it has shape {end.shape}."
        )
    wanted = known if names is None else names
    source = np.full(len(columns), len(wanted))
    for place, terms in enumerate(places_of(name, wanted, columns)):
        source[terms] = place
    return put(np.full(len(wanted) + 1, default, end.dtype), np.s_[:-1], end)[source]


def _require_order(low: Array, high: Array, columns: list[Any] | None) -> Array:
    ordered = (low <= high) & (low < np.inf) & (high > -np.inf)
    if not is_traced(ordered) and not ordered.all():
        place = np.argmin(ordered)
        pair = [np.broadcast_to(end, ordered.shape).flat[place] for end in (low, high)]
        column = columns[place] if columns else int(place)
        where = f" for column {column!r}" if ordered.ndim else ""
        raise ValueError(f"The bounds cross{where}: low is {pair[0]}, and high is {pair[1]}.")
    return ordered
