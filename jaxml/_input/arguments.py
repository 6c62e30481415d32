"""Lets a function of arrays take tables and masked arrays without misreading them."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxml._input.arrays import unmasked, wrap
from jaxml._input.columns import column_order, header, is_unnamed, permutation
from jaxml._input.indexes import index_of, require_one_order
from jaxml._input.labels import categories_of

F = TypeVar("F", bound=Callable[..., Any])

# Where one of these arguments is 0, the others may hold anything.
_SELECTORS = ("weight", "mask", "hidden", "where")
# These arguments list labels, so they have neither rows nor columns.
_LISTINGS = ("classes", "values")


def matched(function: F) -> F:
    """Refuses masked entries, lazy queries and rows out of order, and matches columns by name."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        if all(map(_is_bare, itertools.chain(args, options.values()))):
            return function(*args, **options)
        rest = (f"variable {i}" for i in range(len(args)))
        given = dict(zip(itertools.chain(positional, rest), args, strict=False))
        read = _read(options | given if given.keys() & options.keys() else given | options)
        return function(*map(read.get, given), **{name: read[name] for name in options})

    return cast(F, checked)


def matched_positions(function: F) -> F:
    """`matched`, for a function that takes numeric labels for the positions of their classes."""
    inner = matched(function)

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        for value in itertools.filterfalse(_is_bare, (*args, *options.values())):
            levels, ordered = categories_of("labels", value)
            if ordered and list(levels) != sorted(levels):
                raise ValueError(
                    f"The labels have the order {levels!r:.200}, so their values are not their "
                    "classes' positions. Pass their codes, as in labels.cat.codes."
                )
        return inner(*args, **options)

    return cast(F, checked)


def _is_bare(value: Any) -> bool:
    plain = type(value) in (np.ndarray, float, int, bool, str)
    return plain or value is None or isinstance(value, jax.Array)


def _read(arguments: dict[str, Any]) -> dict[str, Any]:
    selector = next((name for name in _SELECTORS if name in arguments), "")
    counts = unmasked(selector, arguments.get(selector))
    arguments = {name: unmasked(name, value, counts) for name, value in arguments.items()}
    data = _by_name({name: value for name, value in arguments.items() if name not in _LISTINGS})
    require_one_order(**data)
    return arguments | data


def _by_name(arguments: dict[str, Any]) -> dict[str, Any]:
    """Puts each axis that is labelled like the first table's columns in their order."""
    headers = {name: header(name, value) for name, value in arguments.items()}
    first = next((name for name, names in headers.items() if len(names or ()) > 1), None)
    if first is None:
        return arguments
    wanted, rows = headers[first] or (), index_of(arguments[first])

    def reordered(name: str, value: Any) -> Any:
        index = index_of(value)
        if order := column_order(name, headers[name], first, wanted):
            value = wrap(name, value)[:, order].to_native()
        # A mean or a covariance of a table is indexed by its columns.
        if index is None or len(index) != len(wanted) or index.equals(rows) or is_unnamed(index):
            return value
        order = permutation(index, wanted)
        return value.iloc[order] if order else value

    return {name: reordered(name, value) for name, value in arguments.items()}
