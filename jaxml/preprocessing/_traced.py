"""Steps that are written in JAX, and so can learn inside a compiled fit."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array
from jaxml._runtime.trees import is_float


class Preprocessor(NamedTuple):
    """A step of your own, for any model's `preprocess=`.

    Attributes:
        fit: `fit(x, weight)` returns a pytree of arrays, the state. Every row outside the
            training fold has weight 0, and holds a copy of a training row. A step whose state
            depends on such rows is refused.
        apply: `apply(state, x_row)` returns the new row.

    Examples:
        >>> import jax.numpy as jnp
        >>> center = Preprocessor(
        ...     lambda x, weight: jnp.average(x, 0, weight), lambda mean, row: row - mean
        ... )
        >>> center.apply(center.fit(jnp.array([1.0, 3.0]), jnp.ones(2)), 5.0).item()
        3.0
    """

    fit: Callable[[Any, Array], Any]
    apply: Callable[[Any, Any], Any]


def _learn_scales(x: Any, weight: Array) -> Any:
    def learn(leaf: jax.Array) -> dict[str, Array]:
        scaling = Scaling.of(leaf.reshape(len(leaf), -1).astype(weight.dtype), weight, True)
        shape = leaf.shape[1:]
        return {"mean": scaling.center.reshape(shape), "factor": scaling.factor.reshape(shape)}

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
class _Chain:
    steps: tuple[Any, ...]

    def fit(self, x: Any, weight: Array) -> list[Any]:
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
    """One step from a `Preprocessor`, a function of one row, or a list of them."""
    if steps is None or isinstance(steps, Preprocessor):
        return steps
    steps = tuple(steps) if isinstance(steps, list | tuple) else (steps,)
    chain = _Chain(steps)
    return Preprocessor(chain.fit, chain.apply)
