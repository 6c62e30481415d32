"""Rows are matched by position, so pandas indexes that say otherwise need a word."""

import itertools
import warnings
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series


def index_of(value: Any) -> Any:
    """The index of a pandas table or series, or None for anything else."""
    indexed = is_pandas_like_dataframe(value) or is_pandas_like_series(value)
    return value.index if indexed else None


def just_counts(index: Any) -> bool:
    """Whether an index is 0, 1, 2, ..., as it is when nobody chose it."""
    return np.array_equal(index, np.arange(len(index)))


def require_one_order(**arguments: Any) -> None:
    """Raises if two indexes are the same but for their order, or warns if one only counts."""
    indexes = {name: index for name, v in arguments.items() if (index := index_of(v)) is not None}
    for (first, ours), (second, theirs) in itertools.combinations(indexes.items(), 2):
        differ = len(ours) == len(theirs) and not ours.equals(theirs)
        if differ and ours.is_unique and theirs.is_unique and ours.isin(theirs).all():
            message = (
                f"{first} and {second} have the same index in different orders, but rows are "
                f"matched by position. Pass {second}.loc[{first}.index] to match them by label, "
                f"or {second}.to_numpy() if the order is right."
            )
            if not (just_counts(ours) or just_counts(theirs)):
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
