"""The classes of a classifier."""

from typing import Any

import numpy as np

from jaxml._data.inputs import Inputs
from jaxml._input import tables
from jaxml._input.checks import count
from jaxml._input.labels import categories_of, in_order, require_one_spelling
from jaxml._input.unboxing import comparable

Classes = tuple[Any, ...]

MOST_CLASSES = 10_000


def declared(classes: Any) -> Classes | None:
    """The `classes=` option, which is a number of classes or their labels, as labels."""
    if classes is None:
        return None
    if np.isscalar(classes):
        return tuple(range(count("classes", classes, 2)))
    labels = tuple(comparable(np.ravel(tables.read("classes", classes))).tolist())
    categories = categories_of("classes", classes)
    if categories.ordered or len(set(labels)) < len(labels):  # A column, and not a list in order.
        labels = tuple(in_order(set(labels), [categories]))
    if len(labels) < 2:
        raise ValueError(f"classes must hold at least two labels, but it holds {labels}.")
    return labels


def resolve(classes: Classes | None, inputs: Inputs, fractions: bool = False) -> Classes:
    """The declared classes, or else those of `y`, which may be `fractions`, as half stars are."""
    if classes is not None:
        return classes
    labels = inputs.classes
    if labels is None:
        raise ValueError("y is traced, so its classes are unknown. Give the model classes=.")
    require_one_spelling("y", labels, [inputs.categories], listable=True)
    if len(labels) < 2:
        raise ValueError(f"y holds the single class {labels}. Name the others with classes=.")
    if len(labels) > 2 and inputs.labels.dtype.kind == "f" and not fractions:
        whole = inputs.labels % 1 == 0
        inputs.require_of_y(whole, inputs.labels, "hold class labels, not measurements")
    if len(labels) > MOST_CLASSES:
        raise ValueError(f"y holds {len(labels)} classes, and the limit is {MOST_CLASSES}.")
    return labels
