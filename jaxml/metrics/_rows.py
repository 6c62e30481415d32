"""Reads the rows that a metric is given, and their weights."""

from typing import Any, NamedTuple

import numpy as np

from jaxml._input import domains
from jaxml._input.arrays import unmasked
from jaxml._input.checks import is_traced, require, same_shape
from jaxml._input.columns import header
from jaxml._input.domains import as_array, float_dtype
from jaxml._input.labels import Categories, categories_of
from jaxml._input.unboxing import comparable, exact, sort_of
from jaxml._math.arrays import Array


def column(name: str, values: Any) -> Any:
    """An array of numbers, strings or times, from a list, a table or an array."""
    array = as_array(values, name)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have at least one row, but has shape {array.shape}.")
    if is_traced(array):
        return array
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        array = np.asarray(unmasked(name, values), object)  # NumPy misspells enums and NaN.
    if array.dtype.kind in "TS":
        array = array.astype(str if array.dtype.kind == "S" else object)
    array = comparable(exact(array, values))
    if array.dtype == object and not _holds_spans(array):
        text = np.vectorize(lambda v: isinstance(v, str), [bool])(array)
        number = np.vectorize(lambda v: isinstance(v, int | float | np.generic), [bool])
        alike = text if text.any() else number(array)
        require(alike, name, array, "hold only strings or only numbers, with none missing")
    if array.dtype.kind in "Mm":
        require(array == array, name, array, "have no missing values")
    return array


def _holds_spans(array: Any) -> bool:
    """Whether the labels are pandas' intervals or periods."""
    return array.dtype == object and all(
        hasattr(kind, "closed") or hasattr(kind, "to_timestamp")
        for kind in set(map(type, array.flat))
    )


def numbers(name: str, values: Any) -> Any:
    """A `column` that must hold real numbers."""
    array = column(name, values)
    if sort_of(array) != "numbers" or array.dtype.kind == "c" or _holds_spans(array):
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array.astype(float) if array.dtype == object else array


class Rows(NamedTuple):
    """Which rows count, and how much.

    Attributes:
        weight: Shape `(n,)`. Integers where that keeps the counts exact, else floats.
        kept: Where the weight is not zero; a plain True without weights.
        ok: False if traced weights are bad.
        categories: Those of each argument that may hold labels.
        columns: The names of the columns of the scores, if they were a table.
    """

    weight: Array
    kept: Any
    ok: Any
    categories: dict[str, Categories]
    columns: tuple[Any, ...] | None = None

    def check(self, domain: domains.Domain, name: str, values: Any) -> Any:
        """Whether all rows that count lie in `domain`."""
        return domains.all_along(domain(name, values, self.kept), None)


def weigh(weight: Any, n: int, **labels: Any) -> Rows:
    """Checks the weights of `n` rows, and notes the categories of labels as the user gave them."""
    categories = {name: categories_of(name, values) for name, values in labels.items()}
    if weight is None:
        return Rows(np.ones(n, np.int32), True, True, categories)
    weight = numbers("weight", weight)
    if weight.shape != (n,):
        raise ValueError(f"weight has shape {weight.shape} but there are {n} rows; use ({n},).")
    ok = domains.has_mass("weight", weight)
    countable = weight.dtype == bool or (
        weight.dtype.kind in "iu" and not is_traced(weight) and weight.sum(dtype=float) < 2**31
    )
    converted = weight.astype("int32" if countable else float_dtype(weight))
    return Rows(converted, weight != 0, ok, categories)


def _vector_if_table(array: Any, given: Any) -> Any:
    """A table of one column stands for that column."""
    return array[:, 0] if len(header("A table", given) or ()) == 1 else array


def paired(prediction: Any, target: Any, weight: Any, read: Any = column) -> tuple[Any, Any, Rows]:
    """A prediction and a target of one shape, as `read` gives them, and their rows."""
    given = {"prediction": prediction, "target": target}
    prediction, target = (read(name, values) for name, values in given.items())
    if {prediction.ndim, target.ndim} == {1, 2}:
        prediction, target = map(_vector_if_table, (prediction, target), given.values())
    same_shape(prediction=prediction, target=target)
    return prediction, target, weigh(weight, len(target), **(given if read is column else {}))


def scored(name: str, scores: Any, target: Any, weight: Any) -> tuple[Any, Any, Rows]:
    """Scores or probabilities, the labels that they are for, and their rows."""
    values, labels = numbers(name, scores), _vector_if_table(column("target", target), target)
    rows = weigh(weight, len(labels), target=target)
    return values, labels, rows._replace(columns=header(name, scores))
