"""Means within bins of equal counts."""

from typing import NamedTuple

import numpy as np


class Bins(NamedTuple):
    """Each bin's mean `x`, its mean `y` with a standard error, and its effective count."""

    x: np.ndarray
    y: np.ndarray
    se: np.ndarray
    count: np.ndarray  # type: ignore[assignment]

    @staticmethod
    def of(x: np.ndarray, y: np.ndarray, bins: int, repeats: float = 1) -> "Bins":
        """Equal values of `x` share a bin. Each row may be among them several times."""
        edges = np.unique(np.quantile(x, np.arange(1, bins) / bins, method="lower"))
        places = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
        counts = np.bincount(places)
        centres, means = (np.bincount(places, each) / counts for each in (x, y))
        variances = np.bincount(places, (y - means[places]) ** 2) / np.maximum(counts - 1, 1)
        return Bins(centres, means, np.sqrt(variances * repeats / counts), counts / repeats)
