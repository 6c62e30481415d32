"""Rows of data, in the form that compiled code takes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._runtime.failures import differentiable_where
from jaxml._runtime.trees import frozen


@frozen
class Data:
    """Rows of a data set. Every leaf has the rows as its leading axis.

    Attributes:
        labelled: For a model that learns from unlabelled rows too, which rows have a real `y`.
        revealed: Rows of weight 0 that `masked` leaves, so that their weights have derivatives.
    """

    x: Any
    y: Any
    weight: Any
    offset: Any = None
    labelled: Any = None
    revealed: Any = None

    @property
    def scored(self) -> "Data":
        """The data with weight on the labelled rows only."""
        return self if self.labelled is None else self.weighted(self.weight * self.labelled)

    def weighted(self, weight: Any) -> "Data":
        """The same rows with other weights."""
        return dataclasses.replace(self, weight=weight)

    def rows(self, index: jax.Array, keep: Any = True, masked: bool = False) -> "Data":
        """The indexed rows, with weight 0 where `keep` is false, and `masked` if asked."""
        weight = jnp.where(keep, self.weight.at[index].get(mode="clip"), 0)
        if masked:
            index = jnp.where(weight > 0, index, index[jnp.argmax(weight > 0)])
        return jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip"), self).weighted(weight)

    def masked(self) -> "Data":
        """Overwrites the rows of weight 0 with one that counts, so that they cannot overflow."""
        counts = self.weight > 0
        kept = counts if self.revealed is None else counts | self.revealed

        def fill(leaf: jax.Array) -> jax.Array:
            return jnp.where(
                kept.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, first_row(leaf, counts)
            )

        return jax.tree.map(fill, self).weighted(self.weight)

    def revealing(self, absent: jax.Array, safe: Any) -> "Data":
        """The same data, whose `absent` rows have their true influence if `safe`, and else NaN."""
        weight = differentiable_where(~absent | safe, self.weight)
        return dataclasses.replace(self, weight=weight, revealed=absent & safe)


def first_row(array: jax.Array, flags: jax.Array) -> jax.Array:
    """The first flagged row, with its leading axis. Slicing would copy split rows to one device."""
    return jnp.take(array, jnp.argmax(flags)[None], axis=0, mode="clip")
