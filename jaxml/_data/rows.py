"""Rows of data, in the form that compiled code takes."""

import dataclasses
from typing import Any

import jax

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._math.row_passes import row_map
from jaxml._math.rows import by_rows, overwritten, take_rows, with_weight
from jaxml._runtime.failures import differentiable_where
from jaxml._runtime.trees import frozen


@frozen
class Data:
    """Rows of a data set. Each part is a `Design`, or has the rows as its leading axis.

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

    def rows(self, index: Array, keep: Any = True, masked: bool = False) -> "Data":
        """The indexed rows, with weight 0 where `keep` is false.

        If `masked`, a row of weight 0 gives way to another along the last axis of the index.
        """
        xp = namespace(self, index)
        weight = xp.where(keep, take_rows(self.weight, index), 0)
        if masked:
            first = xp.take_along_axis(index, xp.argmax(weight > 0, axis=-1)[..., None], -1)
            index = xp.where(weight > 0, index, first)
        return by_rows(lambda a: take_rows(a, index), self).weighted(weight)

    @row_map
    def drop_zero_weight(self) -> "Data":
        """The data without the rows of weight 0 or, where shapes cannot change, `masked`."""
        rows, weight = with_weight(self.weighted(None), self.weight)
        return rows.weighted(weight)

    @row_map
    def masked(self) -> "Data":
        """Overwrites the rows of weight 0 with one that counts, so that they cannot overflow."""
        counts = self.weight > 0
        if not is_traced(counts) and counts.all():
            return self
        kept = counts if self.revealed is None else counts | self.revealed
        return overwritten(self, kept, counts).weighted(self.weight)

    def revealing(self, absent: jax.Array, safe: Any) -> "Data":
        """The same data, whose `absent` rows have their true influence if `safe`, and else NaN."""
        weight = differentiable_where(~absent | safe, self.weight)
        return dataclasses.replace(self, weight=weight, revealed=absent & safe)
