"""Right-censored times, in the order in which each risk set is a run from the first row."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace, stop_gradient


class Ranking(NamedTuple):
    """Rows from the latest time to the earliest, and at one time the censored ones first.

    Attributes:
        order: The row at each place.
        event: Whether it had one.
        start: For an event, the first place of those at its time. Otherwise its own.
        stop: The place after the last, likewise.
    """

    order: Array
    event: Array
    start: Array
    stop: Array

    @staticmethod
    def of(time: Array, event: Array) -> "Ranking":
        """Times must not be negative, so that their bits are in their order."""
        xp, (time, event) = namespace(time, event), stop_gradient((time, event))
        bits = xp.abs(time).view(f"u{time.dtype.itemsize}")
        keys = (~bits << 1) | (event > 0).astype(bits.dtype)
        order = xp.argsort(keys)
        keys, event = keys[order], event[order] > 0
        runs = xp.cumsum(xp.append(True, (keys[1:] != keys[:-1]) | ~event[1:]), dtype="int32")
        ends = (xp.searchsorted(runs, runs, side) for side in ("left", "right"))
        return Ranking(order, event, *ends)


def narrowed(time: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Times at a width, each moved up by as few roundings as keep the distinct ones so."""
    if time.dtype == dtype or np.dtype(dtype).itemsize == 8:
        return time.astype(dtype)
    distinct, inverse = np.unique(time, return_inverse=True)
    steps = np.arange(len(distinct), dtype=np.int32)
    bits = np.maximum.accumulate(
        abs(distinct).astype(dtype).view(np.int32) * (distinct > 0) - steps
    )
    return (bits + steps).view(dtype)[inverse]
