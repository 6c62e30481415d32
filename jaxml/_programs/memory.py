"""Refuses work that cannot fit, before it starts."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil


def size_of(tree: Any) -> int:
    """The bytes that some arrays, or their shapes and dtypes, take."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def on_host() -> int:
    """The bytes of the machine's memory or, if that is less, of the process's container."""
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """Linux's limits on the process's control group and on those above it, in either version."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for each in (own := Path(group.lstrip("/")), *own.parents):
            file = root / "sys/fs/cgroup" / folder / each / name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                yield int(text)


def on_device() -> int:
    """The bytes of one device's memory."""
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return (device.memory_stats() or {}).get("bytes_limit") or on_host()


def require_room(needed: float, available: int, what: str, remedy: str) -> None:
    """Raises a `MemoryError` that says how much is needed, if that is too much."""
    if needed > available:
        raise MemoryError(
            f"{what} needs about {needed / 1e9:,.1f} GB, but there is "
            f"{available / 1e9:,.1f} GB. {remedy}"
        )


FEWER_FITS = "Use fewer candidates, folds or seeds in one call."
