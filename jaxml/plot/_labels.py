"""Reads the class labels that the pictures of metrics take."""

from typing import Any

import numpy as np

from jaxml._data.inputs import column
from jaxml._input import tables
from jaxml._input.checks import count, same_shape
from jaxml._input.labels import categories_of, in_order, require_one_spelling
from jaxml._input.unboxing import comparable


def _labels(name: str, values: Any) -> np.ndarray:
    return comparable(np.asarray(tables.read(name, values)))


def vector(name: str, values: Any, read: Any = _labels) -> Any:
    """One entry per row as a NumPy array, or None for None."""
    return None if values is None else column(name, np.asarray(read(name, values)))


def classes_of(classes: Any, weight: Any, given: dict[str, Any], **labels: np.ndarray) -> list[Any]:
    """The classes as the user listed them, or else the labels of the rows with weight, in order.

    `given` holds the same labels as they were before they became arrays.
    """
    if classes is not None:
        if np.isscalar(classes):
            return list(range(count("classes", classes)))
        return vector("classes", classes).tolist()
    same_shape(**labels, **({} if weight is None else {"weight": weight}))
    kept = slice(None) if weight is None else weight != 0
    distinct = np.unique(np.concatenate([values[kept] for values in labels.values()])).tolist()
    categories = [categories_of(name, values) for name, values in given.items()]
    require_one_spelling(" and ".join(labels), distinct, categories, listable=True)
    return in_order(distinct, categories)
