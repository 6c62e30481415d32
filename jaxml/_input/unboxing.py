"""Gives each label one form, whatever holds it, so that equal labels compare as equal."""

import datetime
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


def enum_values(items: list[Any]) -> list[Any]:
    """The items, with each member of an enumeration replaced by its value."""
    if not any(issubclass(kind, enum.Enum) for kind in set(map(type, items))):
        return items
    return [item.value if isinstance(item, enum.Enum) else item for item in items]


def unboxed(items: list[Any]) -> np.ndarray:
    """A vector of text, times or numbers, if the items are all of one of these. Else of objects."""
    items = enum_values(items)
    kinds = set(map(type, items))
    if all(issubclass(kind, str) for kind in kinds) or kinds == {bytes}:
        return np.array(items)
    if all(issubclass(kind, TIMES) for kind in kinds):
        times = {item: _numpy_time(item) for item in set(items)}
        return in_microseconds(np.array([times[item] for item in items]))
    boxed = np.fromiter(items, object, len(items))
    if all(issubclass(kind, int | float | complex | np.number | np.bool_) for kind in kinds):
        return exact(np.array(items), boxed)
    return boxed


def _numpy_time(time: Any) -> np.datetime64 | np.timedelta64:
    """One with a time zone is in UTC."""
    if hasattr(time, "to_numpy"):  # Those of pandas have nanoseconds.
        return time.to_numpy()
    if isinstance(time, datetime.timedelta | np.timedelta64):
        return np.timedelta64(time)
    if getattr(time, "tzinfo", None) is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(time)


def in_microseconds(array: np.ndarray) -> np.ndarray:
    """Times in nanoseconds, which `tolist` makes integers, in the unit of Python's if they fit."""
    if array.dtype.kind not in "Mm" or np.datetime_data(array.dtype)[0] != "ns":
        return array
    coarse = array.astype(f"{array.dtype.kind}8[us]")
    return coarse if np.array_equal(coarse, array, equal_nan=True) else array


def exact(array: Any, source: Any) -> Any:
    """`array`, or the Python numbers that it was made from if floats would change who is who."""
    boxed = isinstance(source, list | tuple) or getattr(source, "dtype", None) == np.dtype(object)
    if not boxed or not isinstance(array, np.ndarray) or array.dtype != float or not array.size:
        return array
    if not 2**53 <= np.abs(array).max() < np.inf:
        return array
    given = np.asarray(source, object).ravel()
    items = [item.item() if hasattr(item, "item") else item for item in given]
    if set(map(type, items)) != {int} and len(set(items)) == len(np.unique(array)):
        return array
    return np.array(items, object).reshape(array.shape)


def comparable(labels: np.ndarray | Sequence[Any]) -> np.ndarray:
    """Labels in a dtype that keeps them apart in `tolist`, and in any comparison with others.

    NumPy compares unsigned 64-bit integers with signed ones as floats.
    """
    if not isinstance(labels, np.ndarray):
        labels = unboxed(list(labels))
    elif labels.dtype == object:
        labels = unboxed(labels.ravel().tolist()).reshape(labels.shape)
    if labels.dtype == np.uint64:
        return labels.astype(np.int64 if labels.max(initial=0) < 2**63 else object)
    labels = in_microseconds(labels)
    if labels.dtype in (np.dtype("M8[ns]"), np.dtype("m8[ns]")):
        return np.fromiter(labels.flat, object, labels.size).reshape(labels.shape)
    return labels


def sort_of(labels: Any) -> str:
    """What labels are, in words. Those of two sorts cannot be compared."""
    if labels.dtype == object and labels.size:
        labels = np.asarray(labels.flat[0])
    return {"U": "strings", "M": "dates", "m": "durations"}.get(labels.dtype.kind, "numbers")
