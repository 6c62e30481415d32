"""A grid of hyperparameters."""

import enum
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.display import Columns, cell
from jaxml._input.checks import is_traced, one_of
from jaxml._math.arrays import namespace
from jaxml._runtime.copies import own_copy
from jaxml._runtime.trees import Opaque, frozen, static

_MOST_CANDIDATES = 100_000


class _Unset(enum.Enum):
    """In a list of candidates, a keyword that one of them leaves out."""

    DEFAULT = "default"

    def __str__(self) -> str:
        return self.value


@frozen
class Grid:
    """Named axes. An axis is an array if it is traced, and otherwise the user's own values.

    Attributes:
        auto: The axes that the data are to decide. Until then, each holds the one value 1.
        listed: Whether the axes run side by side, as a list of candidates, and are not crossed.
    """

    names: tuple[str, ...] = static()
    axes: tuple[Any, ...]
    auto: tuple[str, ...] = static(default=())
    listed: bool = static(default=False)

    @staticmethod
    def of(grid: Any) -> "Grid":
        if grid is not None and not isinstance(grid, Mapping):
            return Grid._of_candidates(grid)
        grid = grid or {}
        auto = tuple(name for name, v in grid.items() if isinstance(v, str) and v == "auto")
        axes = tuple(_axis(name, [1.0] if name in auto else v) for name, v in grid.items())
        return Grid(tuple(grid), axes, auto)._checked()

    @staticmethod
    def _of_candidates(grid: Any) -> "Grid":
        # An endless sampler is cut off, and then refused for its length.
        given = (
            list(itertools.islice(grid, _MOST_CANDIDATES + 1)) if isinstance(grid, Iterable) else []
        )
        if not all(isinstance(keywords, Mapping) for keywords in given) or not any(given):
            raise ValueError(
                "grid must map keywords to their values, or list candidates as dicts of keywords, "
                f"but it is {grid!r:.60}."
            )
        if all(isinstance(value, list) for keywords in given for value in keywords.values()):
            raise ValueError(
                "grid lists dicts whose values are all lists, which could be several grids or each "
                "one candidate. For grids, pass scikit-learn's ParameterGrid(grid). For a value "
                "such as a network's widths, write a tuple or an array."
            )
        if any(isinstance(v, str) and v == "auto" for keywords in given for v in keywords.values()):
            raise ValueError(
                "'auto' is a range of values, so it cannot be one candidate's in grid."
            )
        names = tuple(dict.fromkeys(name for keywords in given for name in keywords))
        axes = tuple(_axis(name, [k.get(name, _Unset.DEFAULT) for k in given]) for name in names)
        return Grid(names, axes, listed=True)._checked()

    def with_axis(self, name: str, values: Any) -> "Grid":
        """With these values for one of its axes."""
        pairs = zip(self.names, self.axes, strict=True)
        axes = tuple(_axis(name, values) if each == name else axis for each, axis in pairs)
        return Grid(self.names, axes, tuple(each for each in self.auto if each != name))._checked()

    def _checked(self) -> "Grid":
        if len(self) > _MOST_CANDIDATES:
            raise ValueError(
                f"grid has {len(self)} candidates{' or more' * self.listed}; the limit is "
                f"{_MOST_CANDIDATES}."
            )
        return self

    @property
    def values(self) -> dict[str, Any]:
        """Each keyword's values."""
        axes = (axis.items if isinstance(axis, Opaque) else axis for axis in self.axes)
        return dict(zip(self.names, axes, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = tuple(len(axis) for axis in self.values.values())
        return sizes[:1] if self.listed else sizes

    def __len__(self) -> int:
        return math.prod(self.shape)

    def candidates(self) -> list[dict[str, Any]]:
        """The keywords of each candidate, with the last axis changing fastest."""
        return [_given(self.names, point) for point in self._points()]

    def _points(self) -> Iterable[tuple[Any, ...]]:
        axes = self.values.values()
        return zip(*axes, strict=True) if self.listed else itertools.product(*axes)

    def at(self, position: Any) -> dict[str, Any]:
        """The keywords of one candidate. The position may be traced if all axes hold numbers."""
        xp = namespace(position)
        if xp is np and np.ndim(position):
            points = [self.at(one) for one in np.ravel(position)]
            return {
                name: _gathered([p.get(name) for p in points], np.shape(position))
                for name in self.names
            }
        indices = xp.unravel_index(position, self.shape) if self.names else ()
        pairs = zip(self.values.values(), itertools.cycle(indices))
        point = (jnp.asarray(axis)[i] if xp is jnp else axis[int(i)] for axis, i in pairs)
        return _given(self.names, point)

    def simplicity(self, axis: str) -> Any:
        """Each candidate's value on an axis of numbers, negated if its name starts with `-`."""
        name = axis.removeprefix("-")
        one_of("one_se", name, self.names)
        values = [candidate.get(name) for candidate in self.candidates()]
        if not is_traced(values) and not all(isinstance(v, numbers.Real) for v in values):
            raise ValueError(f"one_se must name an axis of numbers, but {name!r} holds others.")
        return namespace(values).asarray(values) * (1.0 if name == axis else -1.0)

    def edge_note(self, keywords: dict[str, Any]) -> str:
        """Says which of a candidate's numbers are the last on their axes. Nothing is beyond 0."""
        ends = []
        for name, values in self.values.items():
            plain = all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values)
            if plain and np.ndim(chosen := keywords.get(name, 0)):
                for side, end in ("smallest", min(values)), ("largest", max(values)):
                    at_end = np.count_nonzero((chosen == end) & (end != 0))
                    ends += [f"the {side} {name} for {at_end} of {chosen.size} targets"] * bool(
                        at_end
                    )
            elif plain and min(values) < max(values) and keywords.get(name, 0) != 0:
                sides = {min(values): "smallest", max(values): "largest"}
                ends += [f"the {sides[keywords[name]]} {name}"] if keywords[name] in sides else []
        return f"The best is at the edge of the grid, with {' and '.join(ends)}." if ends else ""

    def columns(self) -> Columns:
        """Each keyword's value for each candidate."""
        return list(zip(self.names, map(list, zip(*self._points(), strict=True)), strict=True))

    def labels(self) -> list[str]:
        """A short name for each candidate."""
        if is_traced(self):
            return [""] * len(self)
        return [", ".join(f"{k}={cell(v)}" for k, v in c.items()) for c in self.candidates()]


def _given(names: tuple[str, ...], point: Iterable[Any]) -> dict[str, Any]:
    return {k: value for k, value in zip(names, point, strict=True) if value is not _Unset.DEFAULT}


def _gathered(values: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    plain = all(np.isscalar(v) or isinstance(v, np.ndarray) for v in values)
    if plain and len(set(map(np.shape, values))) == 1:
        return np.array(values).reshape(shape + np.shape(values[0]))
    return np.fromiter(values, object).reshape(shape)


def _axis(name: str, values: Any) -> Any:
    scalar = isinstance(values, str | set | Mapping) or getattr(values, "shape", None) == ()
    if scalar or not hasattr(values, "__iter__"):
        raise ValueError(
            f"grid[{name!r}] must be a list of values or 'auto', but it is {values!r:.60}."
        )
    if is_traced(values):
        return jnp.asarray(own_copy(values))
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist() if values.ndim == 1 else np.asarray(values)
    if not (items := tuple(values)):
        raise ValueError(f"grid[{name!r}] is empty.")
    return Opaque(own_copy(items))
