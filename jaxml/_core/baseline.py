"""The baseline hazard of a Cox fit."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array


class Baseline(NamedTuple):
    """The cumulative hazard of a row whose predicted risk is 1, by Efron's estimate.

    Attributes:
        strata: The stratum of each step, numbered from 0 in the order of their labels.
        times: The time of each step, rising within a stratum.
        hazards: The cumulative hazard from that time on.
        last: For each stratum, the last time at which it had a row at risk.
    """

    strata: Array
    times: Array
    hazards: Array
    last: Array

    def steps(self) -> "Baseline":
        """Without the times at which only rows of no weight had an event."""
        starts = np.diff(self.strata, prepend=-1) > 0
        rises = self.hazards != np.where(starts, 0, np.roll(self.hazards, 1))
        return Baseline(self.strata[rises], self.times[rises], self.hazards[rises], self.last)

    def at(self, stratum: int, times: Array) -> np.ndarray:
        """One stratum's cumulative hazard, or NaN beyond its last time."""
        own = slice(*np.searchsorted(self.strata, [stratum, stratum + 1]))
        hazards = np.pad(self.hazards[own], (1, 0))[
            np.searchsorted(self.times[own], times, "right")
        ]
        return np.where(times <= self.last[stratum], hazards, np.nan)
