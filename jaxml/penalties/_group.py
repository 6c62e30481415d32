"""The group lasso."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace, segment_max, segment_sum, while_loop
from jaxml._runtime.trees import frozen, static
from jaxml.penalties._norms import L1
from jaxml.penalties._penalty import InTurn, Penalty, by_column, places_of

# Each column's label, or each group's columns.
Groups = tuple[Any, ...]

_MAX_STEPS = 100


@frozen
class Group(Penalty):
    """`strength * sum(sqrt(size) * norm(coef))` over groups of terms, each with all its outputs.

    Attributes:
        ids: Once bound, each term's group. A term in none has a group of its own.
        roots: The root of the size of each term's group, or 0 for such a term.
    """

    portable = blockwise = counts_levels = True
    strength: Array
    groups: Groups | None = static()
    ids: Array | None = None
    roots: Array | None = None

    def bind(self, columns: list[Any], present: Array) -> "Group":
        ids = _term_groups(self.groups, columns)
        grouped = ids >= 0
        ids = np.unique(np.where(grouped, ids, -1 - np.arange(len(ids))), return_inverse=True)[1]
        sizes = segment_sum(present.astype(self.strength.dtype), ids, len(ids))[ids]
        roots = namespace(sizes).maximum(sizes, 1) ** 0.5 * grouped
        return dataclasses.replace(self, ids=ids.astype(np.int32), roots=roots)

    @property
    def thresholds(self) -> Array:
        """The factor on the norm of each term's group."""
        assert self.roots is not None
        return self.strength * self.roots

    def norms(self, coef: Array) -> Array:
        """The norm of each term's group, shape `(terms, 1, fits)`, with a derivative of 0 at 0."""
        xp = namespace(self, coef)
        squares = self._by_group(segment_sum, (coef**2).sum(axis=1, keepdims=True))
        return xp.where(squares > 0, xp.sqrt(xp.where(squares > 0, squares, 1)), 0)

    def value(self, coef: Array) -> Array:
        terms = self._by_group(segment_sum, namespace(self, coef).ones_like(coef[:, :1, :1]))
        return (by_column(self.thresholds) / terms * self.norms(coef)).sum(axis=(0, 1))

    def prox(self, coef: Array, step: Array | float) -> Array:
        """Shortens each group's vector."""
        xp, norms = namespace(self, coef), self.norms(coef)
        limit = step * by_column(self.thresholds)
        return xp.where(norms > limit, coef * (1 - limit / xp.where(norms > 0, norms, 1)), 0)

    def steps(self, longest: Array) -> Array:
        return -self._by_group(segment_max, -longest.min(axis=1, keepdims=True))

    def confines(self) -> Array:
        return self.thresholds > 0

    def vanishes(self) -> Array:
        return self.strength == 0

    def kinks(self, coef: Array) -> Array:
        at_zero = (self.norms(coef) == 0) & by_column(self.confines())
        return namespace(at_zero).broadcast_to(at_zero, coef.shape)

    def majorant(self, coef: Array) -> Array:
        xp, norms = namespace(self, coef), self.norms(coef)
        ridge = by_column(self.thresholds) / xp.where(norms > 0, norms, 1)
        return xp.broadcast_to(ridge, coef.shape)

    def after(self, other: Penalty) -> Penalty:
        if not other.separable:
            return super().after(other)
        return (InTurn if isinstance(other, L1) else _Bracketed)(other, self)

    def _by_group(self, reduce: Callable[[Array, Array, int], Array], values: Array) -> Array:
        assert self.ids is not None
        return reduce(values, self.ids, len(self.ids))[self.ids]


class _Bracket(NamedTuple):
    """Two values of `t` that each group's root lies between, and the gaps there."""

    last: Array
    at_last: Array
    other: Array
    at_other: Array
    going: Array
    steps: Array


@frozen
class _Bracketed(InTurn):
    """The group lasso beside any separable penalty.

    A group's proximal point is the other's `prox(t * coef, t * step)`, for the `t` in `[0, 1]` at
    which its norm is `t / (1 - t)` times the threshold.
    """

    second: Group

    @np.errstate(all="ignore")
    def prox(self, coef: Array, step: Array | float) -> Array:
        xp, limit = namespace(self, coef, step), step * by_column(self.second.thresholds)
        eps = float(np.finfo(coef.dtype).eps)

        def gap(t: Array) -> Array:
            """It rises with `t`, and is linear while no bound but 0 is met."""
            norms = self.second.norms(self.first.prox(t * coef, t * step) / t)
            return xp.where(limit > 0, xp.minimum(t - 1 + limit / norms, 1 / eps), 0)

        def advance(old: _Bracket) -> _Bracket:
            """The Illinois form of the secant method."""
            t = old.last - old.at_last * (old.last - old.other) / (old.at_last - old.at_other)
            t = xp.where(old.going, t, old.last)
            crossed = ((value := gap(t)) > 0) != (old.at_last > 0)
            other = xp.where(crossed, old.last, old.other)
            at_other = xp.where(crossed, old.at_last, old.at_other / 2)
            going = old.going & (xp.abs(value) > 4 * eps) & (xp.abs(t - other) > 4 * eps * t)
            return _Bracket(t, value, other, at_other, going, old.steps + 1)

        least, ones = xp.full_like(coef[:, :1], eps**2), xp.ones_like(coef[:, :1])
        below, above = gap(least), gap(ones)
        first = _Bracket(ones, above, least, below, (below < 0) & (above > 0), xp.int32(0))
        end = while_loop(lambda b: b.going.any() & (b.steps < _MAX_STEPS), advance, first)
        t = xp.where(limit > 0, xp.where(below < 0, end.last, 0), 1)
        return self.first.prox(t * coef, t * step)

    def kinks(self, coef: Array) -> None:
        return None


def read_groups(groups: Any) -> Groups | None:
    """The `groups` option as a tuple of labels, or of tuples."""
    if groups is None:
        return None
    if isinstance(groups, str | dict | set) or not hasattr(groups, "__len__"):
        raise ValueError(
            f"groups must list each column's label, or each group's columns, but it is "
            f"{groups!r:.60}."
        )
    items = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    nested = [hasattr(item, "__len__") and not isinstance(item, str) for item in items]
    if any(nested) != all(nested) and items:
        raise ValueError("groups must list each column's label, or each group's columns, not both.")
    if any(not nested[0] and (item is None or item != item) for item in items):
        raise ValueError(
            "groups has a missing label. To leave a column out, list the groups' columns."
        )
    return tuple(tuple(np.asarray(a, object).tolist()) if nested[0] else a for a in items)


def _term_groups(groups: Groups | None, columns: list[Any]) -> np.ndarray:
    """Each term's group, numbered from 0, or -1 for none."""
    names = list(dict.fromkeys(columns))
    if not (groups and isinstance(groups[0], tuple)):
        labels = names if groups is None else groups
        if len(labels) != len(names):
            raise ValueError(
                f"groups has {len(labels)} labels, but there are {len(names)} columns."
            )
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        by_name = {name: numbers[label] for name, label in zip(names, labels, strict=True)}
        return np.array([by_name[column] for column in columns], int)
    ids, listed = np.full(len(columns), -1), [column for group in groups for column in group]
    owners = np.arange(len(groups)).repeat(list(map(len, groups)))
    places = places_of("groups", listed, columns)
    for column, terms, owner in zip(listed, places, owners, strict=True):
        if ids[terms[0]] >= 0:
            raise ValueError(f"groups must not overlap, but column {column!r} is there twice.")
        ids[terms] = owner
    return ids
