"""Right-censored times, in the order in which each risk set is a run from the first row."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace, put, stop_gradient


class Entries(NamedTuple):
    """The rows ranked before an event that are not at risk: of another stratum, or yet to enter.

    Attributes:
        waiting: The places in such an order that those rows are a run from the first.
        late: For each place, the length of that run.
        gone: For each place, the first at whose time its row is no longer at risk, going back.
        strata: Each place's stratum, numbered from 0.
    """

    waiting: Array
    late: Array
    gone: Array
    strata: Array

    @staticmethod
    def of(time: Array, stratum: Array, entry: Array) -> "Entries":
        """From arrays in the ranking's order. A row is at risk after its entry."""
        xp, n = namespace(time, stratum, entry), len(time)
        order = xp.lexsort((-xp.concatenate([entry, time]), xp.tile(stratum, 2)))
        entered = xp.cumsum(order < n, dtype="int32")
        ranks = put(xp.zeros_like(order), order, xp.arange(2 * n, dtype=order.dtype))
        waiting = put(
            xp.zeros(n, order.dtype), entered[ranks[:n]] - 1, xp.arange(n, dtype=order.dtype)
        )
        strata = xp.cumsum(xp.diff(stratum, prepend=stratum[:1]) != 0, dtype="int32")
        return Entries(waiting, entered[ranks[n:]], ranks[:n] + 1 - entered[ranks[:n]], strata)


class Ranking(NamedTuple):
    """Rows from the latest time to the earliest, and at one time the censored ones first.

    Attributes:
        order: The row at each place.
        event: Whether it had one.
        start: For an event, the first place of those at its time. Otherwise its own.
        stop: The place after the last, likewise.
        entries: If rows enter late or have strata, what to take from those runs.
    """

    order: Array
    event: Array
    start: Array
    stop: Array
    entries: Entries | None

    @staticmethod
    def of(
        time: Array, event: Array, stratum: Array | None = None, entry: Array | None = None
    ) -> "Ranking":
        """Times must not be negative, so that their bits are in their order. Strata rank first."""
        xp, (time, event, stratum, entry) = (
            namespace(time, event),
            stop_gradient((time, event, stratum, entry)),
        )
        bits = xp.abs(time).view(f"u{time.dtype.itemsize}")
        keys = (~bits << 1) | (event > 0).astype(bits.dtype)
        order = xp.argsort(keys) if stratum is None else xp.lexsort((keys, stratum))
        keys, event, entries = keys[order], event[order] > 0, None
        apart = (keys[1:] != keys[:-1]) | ~event[1:]
        if stratum is not None:
            apart |= xp.diff(stratum[order]) != 0
            entry = xp.full_like(time, -1) if entry is None else entry
            entries = Entries.of(time[order], stratum[order], entry[order])
        runs = xp.cumsum(xp.append(True, apart), dtype="int32")
        start, stop = (xp.searchsorted(runs, runs, side) for side in ("left", "right"))
        return Ranking(order, event, start, stop, entries)


def range_minima(values: Array, low: Array, high: Array) -> Array:
    """The least of each run `values[low:high]`, or infinity for an empty one."""
    xp, n = namespace(values, low, high), len(values)
    least = xp.full(len(low), np.inf, values.dtype)
    for width in (1 << level for level in range(n.bit_length())):
        both = xp.minimum(values[xp.minimum(low, n - 1)], values[xp.maximum(high - width, 0)])
        least = xp.where(high - low >= width, both, least)
        values = xp.minimum(values, xp.pad(values[width:], (0, width), constant_values=np.inf))
    return least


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
