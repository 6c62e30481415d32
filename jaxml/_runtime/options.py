"""Reads the numeric options of models and priors."""

from typing import Any

import numpy as np

from jaxml._input import tables
from jaxml._input.checks import is_traced, refuse_distribution
from jaxml._input.domains import Domain
from jaxml._math.arrays import namespace
from jaxml._runtime.trees import host


def hyperparameter(name: str, value: Any, domain: Domain, rank: int | None = 0) -> Any:
    """An option as floats, with `rank` axes or with any. A bad one that is traced becomes NaN."""
    if type(value) is float and not rank and domain.contains(value):  # A grid has thousands.
        return np.float64(value)
    refuse_distribution(name, value, is_number=True)
    value = host(tables.numbers(name, value)) * 1.0
    if rank not in (None, value.ndim):
        wanted = "a vector" if rank else "one number"
        raise ValueError(f"{name} must be {wanted}, but it has shape {value.shape}.")
    ok = domain(name, value)
    return namespace(ok).where(ok, value, np.nan) if is_traced(ok) else value
