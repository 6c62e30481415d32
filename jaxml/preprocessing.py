"""Transformations of the features that learn from training rows only."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._data.scaling import Scaling
from jaxml._input.checks import count
from jaxml._runtime.trees import is_float

__all__ = ["Polynomial", "Preprocessor", "polynomial", "standardize"]

_MOST_FEATURES = 100_000


class Preprocessor(NamedTuple):
    """A step for `models.custom(..., preprocess=...)`.

    Attributes:
        fit: `fit(x, weight)` returns a pytree of arrays, the state. Every row outside the
            training fold has weight 0, and holds a copy of a training row. A step whose state
            depends on such rows is refused.
        apply: `apply(state, x_row)` returns the new row.

    Examples:
        >>> center = Preprocessor(
        ...     lambda x, weight: jnp.average(x, 0, weight), lambda mean, row: row - mean
        ... )
        >>> center.apply(center.fit(jnp.array([1.0, 3.0]), jnp.ones(2)), 5.0).item()
        3.0
    """

    fit: Callable[[Any, jax.Array], Any]
    apply: Callable[[Any, Any], Any]


def _learn_scales(x: Any, weight: jax.Array) -> Any:
    def learn(leaf: jax.Array) -> dict[str, jax.Array]:
        scaling = Scaling.of(leaf.reshape(len(leaf), -1).astype(weight.dtype), weight, True)
        factor = jnp.where(scaling.varies, 1 / scaling.scale, 0)
        return {
            "mean": scaling.center.reshape(leaf.shape[1:]),
            "factor": factor.reshape(leaf.shape[1:]),
        }

    # Integers beside other arrays are taken for indices.
    return jax.tree.map(lambda leaf: learn(leaf) if leaf is x or is_float(leaf) else None, x)


def _rescale(state: Any, row: Any) -> Any:
    return jax.tree.map(lambda a, s: a if s is None else (a - s["mean"]) * s["factor"], row, state)


def standardize() -> Preprocessor:
    """Gives each feature a weighted mean of 0 and a variance of 1 on the training rows.

    A feature that is constant there becomes 0 everywhere. In a tuple or dict of arrays, those of
    integers are left alone.
    """
    return Preprocessor(_learn_scales, _rescale)


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """The function from a row, or an `(n, d)` array, to its products that `polynomial` returns.

    Attributes:
        degree: The highest total power.
        interactions: Whether a product may hold several columns.
    """

    portable = True
    degree: int
    interactions: bool

    def __call__(self, x: jax.typing.ArrayLike) -> Any:
        xp: Any = jnp if isinstance(x, jax.Array) else np
        x = xp.atleast_1d(xp.asarray(x) * 1.0)
        terms = self._terms(x.shape[-1])
        # Terms of lower degree are padded with a factor of 1.
        factors = [term + (x.shape[-1],) * (self.degree - len(term)) for term in terms]
        padded = xp.concatenate([x, xp.ones_like(x[..., :1])], axis=-1)
        return padded[..., np.array(factors, int).reshape(len(terms), self.degree)].prod(axis=-1)

    def names(self, columns: Sequence[str]) -> list[str]:
        """The name of each feature, given those of the columns."""
        return [
            " ".join(columns[j] + f"^{p}" * (p > 1) for j, p in collections.Counter(term).items())
            for term in self._terms(len(columns))
        ]

    def _terms(self, d: int) -> list[tuple[int, ...]]:
        size = math.comb(d + self.degree, d) - 1 if self.interactions else d * self.degree
        if size > _MOST_FEATURES:
            raise ValueError(
                f"degree {self.degree} on {d} columns gives {size} features, and the limit is "
                f"{_MOST_FEATURES}. Lower it, or pass interactions=False."
            )
        degrees = range(1, self.degree + 1)
        if not self.interactions:
            return [(j,) * p for p in degrees for j in range(d)]
        return [t for p in degrees for t in itertools.combinations_with_replacement(range(d), p)]


def polynomial(degree: int, *, interactions: bool = True) -> Polynomial:
    """All products of the features up to a degree, without the constant.

    The result is a function of a row or of an `(n, d)` array, and any model's `preprocess=`.

    Args:
        degree: The highest total power.
        interactions: False keeps only the powers of single features.

    Examples:
        >>> polynomial(2)([2, 3]).tolist()
        [2.0, 3.0, 4.0, 6.0, 9.0]
    """
    return Polynomial(count("degree", degree, 0), bool(interactions))


@dataclasses.dataclass(frozen=True)
class _Chain:
    steps: tuple[Any, ...]

    def fit(self, x: Any, weight: jax.Array) -> list[Any]:
        states: list[Any] = []
        for step in self.steps:
            states.append(step.fit(x, weight) if isinstance(step, Preprocessor) else None)
            x = jax.vmap(_Chain((step,)).apply, (None, 0))(states[-1:], x)
        return states

    def apply(self, states: list[Any], row: Any) -> Any:
        for step, state in zip(self.steps, states, strict=True):
            row = step.apply(state, row) if isinstance(step, Preprocessor) else step(row)
        return row


def is_built_in(steps: Preprocessor) -> bool:
    """Whether all that the steps learn, `standardize` learns."""
    parts = getattr(getattr(steps.fit, "__self__", None), "steps", (steps,))
    return all(step == standardize() for step in parts if isinstance(step, Preprocessor))


def as_preprocessor(steps: Any) -> Preprocessor | None:
    """Reads a `preprocess=` option: a `Preprocessor`, a function of one row, or a list of them."""
    if steps is None or isinstance(steps, Preprocessor):
        return steps
    steps = tuple(steps) if isinstance(steps, list | tuple) else (steps,)
    for step in steps:
        if step in (standardize, polynomial) or not (
            callable(step) or isinstance(step, Preprocessor)
        ):
            raise ValueError(
                f"preprocess holds {step!r:.60}. It takes a Preprocessor, such as "
                "preprocessing.standardize(), or a function of one row."
            )
    chain = _Chain(steps)
    return Preprocessor(chain.fit, chain.apply)
