"""Products of the features."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input.checks import count

_MOST_FEATURES = 100_000


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """The function from a row, or an `(n, d)` array, to its products that `polynomial` returns.

    Attributes:
        degree: The highest total power.
        interactions: Whether a product may hold several columns.
    """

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
