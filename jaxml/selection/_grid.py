"""A grid of hyperparameters."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._checks import is_traced
from jaxml._runtime.trees import Opaque, frozen, namespace, static
from jaxml._table import cell

_MOST_CANDIDATES = 100_000


@frozen
class Grid:
    """Named axes. An axis is an array if it is traced, and otherwise the user's own values."""

    names: tuple[str, ...] = static()
    axes: tuple[Any, ...]

    @staticmethod
    def of(grid: Mapping[str, Any] | None) -> "Grid":
        if grid is not None and not isinstance(grid, Mapping):
            raise ValueError(f"grid must map keywords to their values, but it is {grid!r:.60}.")
        result = Grid(tuple(grid or ()), tuple(_axis(*item) for item in (grid or {}).items()))
        if len(result) > _MOST_CANDIDATES:
            raise ValueError(f"grid has {len(result)} candidates; the limit is {_MOST_CANDIDATES}.")
        return result

    @property
    def values(self) -> dict[str, Any]:
        """Each keyword's values."""
        axes = (axis.value.items if isinstance(axis, Opaque) else axis for axis in self.axes)
        return dict(zip(self.names, axes, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.values.values())

    def __len__(self) -> int:
        return math.prod(self.shape)

    def candidates(self) -> list[dict[str, Any]]:
        """The keywords of each candidate, with the last axis changing fastest."""
        points = itertools.product(*self.values.values())
        return [dict(zip(self.names, point, strict=True)) for point in points]

    def at(self, position: Any) -> dict[str, Any]:
        """The keywords of one candidate. The position may be traced if all axes hold numbers."""
        xp = namespace(position)
        indices = xp.unravel_index(position, self.shape) if self.names else ()
        return {
            name: jnp.asarray(axis)[index] if xp is jnp else axis[int(index)]
            for (name, axis), index in zip(self.values.items(), indices, strict=True)
        }

    def labels(self) -> list[str]:
        """A short name for each candidate."""
        if is_traced(self):
            return [""] * len(self)
        return [", ".join(f"{k}={cell(v)}" for k, v in c.items()) for c in self.candidates()]


class _Values:
    """An axis's values, which JAX must be able to compare even if they are arrays or lists."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        self.items = items

    def __hash__(self) -> int:
        return len(self.items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Values) or len(self.items) != len(other.items):
            return False
        return all(map(np.array_equal, self.items, other.items))


def _axis(name: str, values: Any) -> Any:
    scalar = isinstance(values, str | set | Mapping) or getattr(values, "shape", None) == ()
    if scalar or not hasattr(values, "__iter__"):
        raise ValueError(f"grid[{name!r}] must be a list of values, but it is {values!r:.60}.")
    if is_traced(values):
        return jnp.asarray(values)
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist() if values.ndim == 1 else np.asarray(values)
    if not (items := tuple(values)):
        raise ValueError(f"grid[{name!r}] is empty.")
    return Opaque(_Values(items))
