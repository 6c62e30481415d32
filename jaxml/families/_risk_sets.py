"""Cox's partial likelihood, with Efron's treatment of ties.

Each of `d` tied events has their mean weight, and the `k`th sees a risk set in which they all
count `1 - k / d`. Every sum over risk sets is a running sum, so a pass takes linear time.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    cond,
    namespace,
    put,
    reverse_cummin,
    running_log_sums,
    running_sums,
    segment_max,
    segment_sum,
    stop_gradient,
)
from jaxml._math.survival import Entries, Ranking, range_minima
from jaxml._runtime.trees import frozen
from jaxml.families._family import ZeroAtBest
from jaxml.families._profile import by_row


@frozen
class RiskSets(ZeroAtBest):
    """The negative log partial likelihood of some rows. Its arrays are in the ranking's order.

    Attributes:
        places: Each row's place in that order.
        mass: For an event with weight, the mean weight of those at its time. Otherwise 0.
        fraction: The share of those events that has left its risk set.
    """

    name, kind = "cox", "log_mean"
    portable = couples_rows = True
    ranking: Ranking
    places: Array
    weight: Array
    mass: Array
    fraction: Array

    @staticmethod
    def of(y: Array, weight: Array) -> "RiskSets":
        """`y` holds times and events, and then any strata and times of entry."""
        xp, ranking = namespace(y, weight), Ranking.of(*y)
        order, event, start, stop, entries = ranking
        weight, n = xp.asarray(weight)[order], len(order)
        counted = event & (weight > 0)
        before = xp.cumsum(xp.append(False, counted), dtype="int32")
        count = xp.maximum(before[stop] - before[start], 1).astype(weight.dtype)
        mass = counted * segment_sum(weight, start, n)[start] / count
        fraction = counted * (before[:-1] - before[start]).astype(weight.dtype) / count
        places = put(xp.zeros_like(order), order, xp.arange(n, dtype=order.dtype))
        return (RiskSets if entries is None else _Truncated)(
            ranking, places, weight, mass, fraction
        )

    def loss(self, z: Array, y: Array) -> Array:
        xp, z = namespace(self, z), self._sorted(z)
        counts, weight = by_row(self.weight > 0, z), by_row(self.weight, z)
        weight, absent = xp.where(counts, weight, 1), -(np.finfo(z.dtype).max ** 0.5)
        sums = running_log_sums(xp.where(counts, z + xp.log(weight), absent))
        logs = sums.take(self.ranking.stop, -1)

        def tied() -> Array:
            left = xp.exp(sums.take(self.ranking.start, -1) - logs)
            return logs + xp.log1p(by_row(self.fraction, z) * (left - 1))

        logs, mass = cond(self.fraction.any(), tied, lambda: logs), by_row(self.mass, z)
        return self._unsorted(xp.where(mass > 0, mass / weight * logs - z, 0))

    def slope(self, z: Array, y: Array) -> Array:
        return self.curvature(z, y) - by_row(self._unsorted(self.mass > 0), z)

    def curvature(self, z: Array, y: Array) -> Array:
        """Each row's expected number of events."""
        risk, inverse = self._risks(z)
        return self._unsorted(risk * self._accumulated(by_row(self.mass, z) * inverse))

    def mixing(self, z: Array, y: Array) -> Callable[[Array], Array]:
        risk, inverse = self._risks(z)

        def times(moves: Array) -> Array:
            means = self._at_risk(risk * self._sorted(moves)) * inverse
            return self._unsorted(-risk * self._accumulated(means * (self.mass[None] * inverse)))

        return times

    def scores(self, z: Array, y: Array, columns: Array) -> Array:
        """The score residuals, with the sign of a loss."""
        (risk, inverse), (_, _, start, stop, _) = self._risks(z), self.ranking
        xp, event = namespace(self, z, columns), (self.mass > 0)[None]
        means = self._at_risk(risk * self._sorted(columns)) * inverse
        tied = segment_sum(means.T, start, len(start))[start].T
        count = segment_sum(event[0].astype(z.dtype), start, len(stop))[start]
        at_event = event * tied / xp.maximum(count, 1)[None]
        at_risk = risk * self._accumulated(means * (self.mass[None] * inverse))
        return self._unsorted(at_event - at_risk) + self.slope(z, y) * columns

    def hazards(self, z: Array) -> Array:
        """Each row's step in the hazard of a linear predictor of 0. Only events have one."""
        (risk, inverse), xp = self._risks(z), namespace(self, z)
        return self._unsorted(self.mass[None] * inverse * risk) * xp.exp(-z)

    def in_time(self, z: Array, columns: Array, clock: Array) -> tuple[Array, list[Array]]:
        """For terms that are some columns times a `clock`: their score, and three informations.

        Those are of the columns, between them and the terms, and of the terms.
        """
        (risk, inverse), columns, clock = self._risks(z), self._sorted(columns), self._sorted(clock)
        means, matrices = self._at_risk(risk * columns) * inverse, []
        for power in range(3):
            mass = self.mass * clock**power
            rows = (risk * self._accumulated(mass[None] * inverse))[0] * self.weight
            matrices.append(linalg.gram(columns.T, rows) - linalg.gram(means.T, mass))
        observed = columns @ (self.weight * (self.mass > 0) * clock)
        return observed - means @ (self.mass * clock), matrices

    def separates(self, move: Array, y: Array, tie: Array) -> Array:
        """Whether every event has the highest risk in its set, and some a higher one."""
        xp, move, last = namespace(self, move), self._sorted(move), self.ranking.stop - 1
        lowest, highest = (
            sign * reverse_cummin(xp.where(self.weight > 0, sign * move, np.inf)[::-1])[::-1][last]
            for sign in (1, -1)
        )
        event = self.mass > 0
        return ((highest <= move + tie) | ~event).all() & ((move > lowest + 1e-3) & event).any()

    def _sorted(self, values: Array) -> Array:
        return namespace(self, values).take(values, self.ranking.order, -1)

    def _unsorted(self, values: Array) -> Array:
        return namespace(self, values).take(values, self.places, -1)

    def _risks(self, z: Array) -> tuple[Array, Array]:
        """Relative risks, of which the largest is 1, and the reciprocal of each event's total."""
        xp, z = namespace(self, z), self._sorted(z)
        z = xp.where(by_row(self.weight > 0, z), z, -np.inf)
        event = by_row(self.mass > 0, z)

        def of(z: Array) -> tuple[Array, Array]:
            risk = xp.exp(z - stop_gradient(z.max(-1, keepdims=True)))
            return risk, xp.where(event, self._at_risk(risk), 1)

        plain = of(z)
        lost = plain[1].min() < np.finfo(z.dtype).tiny ** 0.5
        risk, total = cond(lost, lambda: of(z - _needless_rise(stop_gradient(z))), lambda: plain)
        return risk, event / total

    def _at_risk(self, values: Array) -> Array:
        """The weighted sum over each event's risk set."""
        sums = running_sums(values * by_row(self.weight, values))

        def tied() -> Array:
            whole = sums.take(self.ranking.stop, -1)
            return whole + by_row(self.fraction, sums) * (sums.take(self.ranking.start, -1) - whole)

        return cond(self.fraction.any(), tied, lambda: sums[..., 1:])

    def _accumulated(self, values: Array) -> Array:
        """The sum over the events in whose risk sets each row is."""
        n, (_, _, start, stop, _) = values.shape[-1], self.ranking
        sums = running_sums(values[..., ::-1])

        def tied() -> Array:
            left = running_sums((values * by_row(self.fraction, values))[..., ::-1])
            return (sums - left).take(n - start, -1) + left.take(n - stop, -1)

        return cond(self.fraction.any(), tied, lambda: sums[..., :0:-1])


@frozen
class _Truncated(RiskSets):
    """With strata or late entries, so that a risk set is one run of rows less another."""

    def loss(self, z: Array, y: Array) -> Array:
        xp, inverse, mass = namespace(self, z), self._risks(z)[1], by_row(self.mass, z)
        shifted, weight = self._shifted(z), by_row(xp.where(self.weight > 0, self.weight, 1), z)
        logs = -xp.log(xp.where(mass > 0, inverse, 1))
        # Tied events share one stratum, so its shift cancels among them.
        return self._unsorted(xp.where(mass > 0, mass / weight * logs - shifted, 0))

    def separates(self, move: Array, y: Array, tie: Array) -> Array:
        xp, move, event = namespace(self, move), self._sorted(move), self.mass > 0
        ends = self.ranking.start, self._entries.gone
        lowest, highest = (
            s * range_minima(xp.where(event, s * move, np.inf), *ends) for s in (1, -1)
        )
        absent = self.weight == 0
        never_lower = xp.all((move <= lowest + tie) | absent)
        return never_lower & xp.any((highest > move + 1e-3) & ~absent)

    @property
    def _entries(self) -> Entries:
        assert self.ranking.entries is not None
        return self.ranking.entries

    def _shifted(self, z: Array) -> Array:
        """The sorted linear predictor, less the largest in each stratum."""
        xp, z, strata = namespace(self, z), self._sorted(z), self._entries.strata
        counts = by_row(self.weight > 0, z)
        tops = segment_max(stop_gradient(xp.where(counts, z, -np.inf)).T, strata, len(strata))
        return xp.where(counts, z - xp.where(counts, tops[strata].T, 0), -np.inf)

    def _risks(self, z: Array) -> tuple[Array, Array]:
        xp, risk = namespace(self, z), namespace(self, z).exp(self._shifted(z))
        event, own = by_row(self.mass > 0, z), risk * by_row(self.weight * (1 - self.fraction), z)
        # Rounding must not take an event's own risk out of its total.
        return risk, event / xp.where(event, xp.maximum(self._at_risk(risk), own / 2), 1)

    def _at_risk(self, values: Array) -> Array:
        (_, _, start, stop, _), entries = self.ranking, self._entries
        values = values * by_row(self.weight, values)
        sums, waiting = _split_sums(values), _split_sums(values.take(entries.waiting, -1))
        through = sums.take(stop, -1)
        whole = (through - waiting.take(entries.late, -1)).sum(axis=0)

        def tied() -> Array:
            own = (through - sums.take(start, -1)).sum(axis=0)
            return whole - by_row(self.fraction, own) * own

        return cond(self.fraction.any(), tied, lambda: whole)

    def _accumulated(self, values: Array) -> Array:
        def up_to(end: Array, values: Array) -> Array:
            sums = _split_sums(values)
            return (sums.take(end, -1) - sums.take(self.ranking.start, -1)).sum(axis=0)

        whole = up_to(self._entries.gone, values)

        def tied() -> Array:
            return whole - up_to(self.ranking.stop, values * by_row(self.fraction, values))

        return cond(self.fraction.any(), tied, lambda: whole)


def _split_sums(values: Array) -> Array:
    """Running sums stacked on their rounding errors, so that differences keep their digits."""
    xp, sums = namespace(values), running_sums(values)
    return xp.stack([sums, running_sums(values - xp.diff(sums))])


def _needless_rise(z: Array) -> Array:
    """How far the largest log-risk so far has jumped, beyond where rounding hides those before."""
    xp = namespace(z)
    top = -reverse_cummin(-z[..., ::-1])[..., ::-1]
    jumps = xp.nan_to_num(xp.diff(top, prepend=top[..., :1]), posinf=0)
    return xp.maximum(jumps + math.log(np.finfo(z.dtype).eps) - 5, 0).cumsum(axis=-1)
