"""Sums of the rows' log predictive densities, with their standard errors."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array


class Pointwise(NamedTuple):
    """Weighted log-densities, or differences of them, with the rows last.

    Attributes:
        counts: How many observations each row is, or 0 if it was not scored.
        groups: Each row's group, numbered from 0, if the rows of one are not independent.
    """

    values: Array
    counts: Array
    groups: Array | None

    @property
    def total(self) -> Array:
        """The sum over the scored rows."""
        return self.values[..., self.counts > 0].sum(axis=-1)

    @property
    def units(self) -> float:
        """How many independent observations or groups were scored."""
        scored = self.counts > 0
        return float(
            self.counts.sum() if self.groups is None else len(np.unique(self.groups[scored]))
        )

    @property
    @np.errstate(all="ignore")
    def se(self) -> Array:
        """The standard error of the `total`."""
        scored = np.flatnonzero(self.counts)
        values, counts = self.values[..., scored].astype(float), self.counts[scored]
        rows, units = values.reshape(-1, len(scored)), np.float64(self.units)
        if self.groups is None:
            squares = (rows / counts[None] - rows.sum(axis=1, keepdims=True) / units) ** 2 @ counts
        else:
            codes = np.unique(self.groups[scored], return_inverse=True)[1]
            squares = units * np.array([np.bincount(codes, row).var() for row in rows])
        se = np.sqrt(squares * units / (units - 1))
        return se.reshape(values.shape[:-1]).astype(self.values.dtype)[()]
