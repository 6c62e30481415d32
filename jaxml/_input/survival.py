"""Reads right-censored times."""

from typing import Any

import jax
import numpy as np

from jaxml._input import tables


def times_and_events(name: str, pair: Any) -> tuple[Any, Any]:
    """Two vectors, from a tuple of them, or from a table or a list of rows with two columns.

    Of two fields, as scikit-survival's records have, the one of booleans is the event.
    """
    if isinstance(pair, np.ndarray) and pair.dtype.names:
        pair = tuple(
            sorted((pair[field] for field in pair.dtype.names), key=lambda a: a.dtype == bool)
        )
    if isinstance(pair, tuple) and len(pair) == 2 and not np.isscalar(pair[0]):
        read: Any = tuple(tables.numbers(name, part) for part in pair)
    else:
        read = tables.numbers(name, pair)
    if isinstance(read, tuple) and len(read) == 2:
        time, event = (part[:, 0] if part.shape[1:] == (1,) else part for part in read)
        if time.ndim == 1 and time.shape == event.shape:
            return time, event
    elif getattr(read, "shape", ())[1:] == (2,):
        return read[:, 0], read[:, 1]
    raise ValueError(
        f"{name} must be (time, event), as a tuple or as two columns, but it has shape "
        f"{jax.tree.map(np.shape, read)}."
    )
