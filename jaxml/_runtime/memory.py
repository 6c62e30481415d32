"""Refuses work that cannot fit, before it starts."""

import functools
import math
from typing import Any

import jax
import psutil


def size_of(tree: Any) -> int:
    """The bytes that some arrays, or their shapes and dtypes, take."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def on_host() -> int:
    """The bytes of the machine's memory."""
    return psutil.virtual_memory().total


def on_device() -> int:
    """The bytes of one device's memory."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or on_host()


def require_room(needed: float, available: int, what: str, remedy: str) -> None:
    """Raises a `MemoryError` that says how much is needed, if that is too much."""
    if needed > available:
        raise MemoryError(
            f"{what} needs about {needed / 1e9:,.1f} GB, but there is "
            f"{available / 1e9:,.1f} GB. {remedy}"
        )


FEWER_FITS = "Use fewer candidates, folds or seeds in one call."
