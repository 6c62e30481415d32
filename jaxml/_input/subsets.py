"""Some of the rows of `x` and `y`, as scikit-learn's transformers and splitters take them."""

from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxml._input.arrays import wrap


def rows_of(x: Any, rows: np.ndarray) -> Any:
    """Rows of an array, a table or a series, in the same form."""
    table = wrap("x", x)
    return table[rows].to_native() if isinstance(table, nw.Series | nw.DataFrame) else x[rows]


def targets_of(y: Any, rows: np.ndarray) -> np.ndarray | None:
    """Rows of the targets as one array. A tuple or a dict gives its arrays side by side."""
    parts = [np.asarray(part)[rows] for part in jax.tree.leaves(y)]
    if len(parts) > 1:
        return np.column_stack([part.reshape(len(rows), -1) for part in parts])
    return next((part[:, 0] if part.shape[1:] == (1,) else part for part in parts), None)
