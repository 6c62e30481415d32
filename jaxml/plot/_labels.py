"""Reads the columns of labels and of numbers that the pictures take."""

from typing import Any

import numpy as np

from jaxml._data.inputs import column
from jaxml._input import tables
from jaxml._input.unboxing import comparable


def _labels(name: str, values: Any) -> np.ndarray:
    return comparable(np.asarray(tables.read(name, values)))


def vector(name: str, values: Any, read: Any = _labels) -> Any:
    """One entry per row as a NumPy array, or None for None."""
    return None if values is None else column(name, np.asarray(read(name, values)))
