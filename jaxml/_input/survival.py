"""Reads right-censored times."""

from typing import Any

import jax
import numpy as np

from jaxml._input import tables


def times_and_events(name: str, pair: Any) -> tuple[Any, ...]:
    """Two vectors, `(time, event)`, or three, `(start, stop, event)`.

    They come from a tuple of them, or from a table or a list of rows with so many columns. Of a
    record's fields, as scikit-survival has, the one of booleans is the event.
    """
    if isinstance(pair, np.ndarray) and pair.dtype.names:
        pair = tuple(
            sorted((pair[field] for field in pair.dtype.names), key=lambda a: a.dtype == bool)
        )
    if isinstance(pair, tuple) and len(pair) in (2, 3) and not np.isscalar(pair[0]):
        read: Any = tuple(tables.numbers(name, part) for part in pair)
    else:
        read = tables.numbers(name, pair)
    if isinstance(read, tuple) and len(read) in (2, 3):
        parts = tuple(part[:, 0] if part.shape[1:] == (1,) else part for part in read)
        if all(part.shape == parts[0].shape[:1] for part in parts):
            return parts
    elif getattr(read, "shape", ())[1:] in ((2,), (3,)):
        return tuple(read.T)
    raise ValueError(
        f"{name} must be (time, event) or (start, stop, event), as a tuple or as columns, but it "
        f"has shape {jax.tree.map(np.shape, read)}."
    )
