"""Cox's partial likelihood, with Efron's treatment of ties.

Each of `d` tied events has their mean weight, and the `k`th sees a risk set in which they all
count `1 - k / d`. Every sum over risk sets is a running sum, so a pass takes linear time.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._core.status import Status
from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._data.stager import Stager
from jaxml._input.checks import is_traced
from jaxml._input.survival import times_and_events
from jaxml._math.arrays import (
    Array,
    cond,
    namespace,
    put,
    reverse_cummin,
    running_log_sums,
    running_sums,
    segment_sum,
    stop_gradient,
)
from jaxml._math.survival import Ranking, narrowed
from jaxml._runtime.trees import frozen, host
from jaxml.families._extra import Extra
from jaxml.families._family import Family, Targets, ZeroAtBest
from jaxml.families._profile import Anchored, Profiled, by_row


@frozen
class _RiskSets(ZeroAtBest):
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
    def of(y: Array, weight: Array) -> "_RiskSets":
        xp, ranking = namespace(y, weight), Ranking.of(y[0], y[1])
        order, event, start, stop = ranking
        weight, n = xp.asarray(weight)[order], len(order)
        counted = event & (weight > 0)
        before = xp.cumsum(xp.append(False, counted), dtype="int32")
        count = xp.maximum(before[stop] - before[start], 1).astype(weight.dtype)
        mass = counted * segment_sum(weight, start, n)[start] / count
        fraction = counted * (before[:-1] - before[start]).astype(weight.dtype) / count
        places = put(xp.zeros_like(order), order, xp.arange(n, dtype=order.dtype))
        return _RiskSets(ranking, places, weight, mass, fraction)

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
        (risk, inverse), (_, _, start, stop) = self._risks(z), self.ranking
        xp, event = namespace(self, z, columns), (self.mass > 0)[None]
        means = self._at_risk(risk * self._sorted(columns)) * inverse
        tied = segment_sum(means.T, start, len(start))[start].T
        count = segment_sum(event[0].astype(z.dtype), start, len(stop))[start]
        at_event = event * tied / xp.maximum(count, 1)[None]
        at_risk = risk * self._accumulated(means * (self.mass[None] * inverse))
        return self._unsorted(at_event - at_risk) + self.slope(z, y) * columns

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
        n, (_, _, start, stop) = values.shape[-1], self.ranking
        sums = running_sums(values[..., ::-1])

        def tied() -> Array:
            left = running_sums((values * by_row(self.fraction, values))[..., ::-1])
            return (sums - left).take(n - start, -1) + left.take(n - stop, -1)

        return cond(self.fraction.any(), tied, lambda: sums[..., :0:-1])


def _needless_rise(z: Array) -> Array:
    """How far the largest log-risk so far has jumped, beyond where rounding hides those before."""
    xp = namespace(z)
    top = -reverse_cummin(-z[..., ::-1])[..., ::-1]
    jumps = xp.nan_to_num(xp.diff(top, prepend=top[..., :1]), posinf=0)
    return xp.maximum(jumps + math.log(np.finfo(z.dtype).eps) - 5, 0).cumsum(axis=-1)


@frozen
class PartialLikelihood(Profiled):
    """The loss by which a fit is scored, with no term that anchors its linear predictor."""

    name, kind = "cox", "log_mean"

    def on(self, y: Array, weight: Array) -> Family:
        return _RiskSets.of(y, weight)


class BaselineHazard(Extra):
    """The baseline hazard, over which the partial likelihood is the profile."""

    replaces_intercept = implicit = True

    def judged(
        self, params: LinearParams, status: Array, shrinks: Array
    ) -> tuple[Coefficients, Array]:
        """Rows with no event have no loss, so a penalty on every term alone sets the optimum."""
        xp = namespace(params, status, shrinks)
        flat = (params.intercept == -np.inf) & shrinks & (status == int(Status.NO_OPTIMUM))
        coef = xp.where(flat[..., None], stop_gradient(params.coef), params.coef)
        return Coefficients(coef, xp.where(flat, 0, params.intercept)), xp.where(flat, 0, status)


@frozen
class Cox(Profiled):
    """Proportional hazards. `y` holds a time, and whether an event ended it."""

    name, kind, loss_name = "cox", "log_mean", "negative log partial likelihood"
    extra = BaselineHazard()

    def on(self, y: Array, weight: Array) -> Family:
        share = weight / weight.sum()
        return Anchored(_RiskSets.of(y, weight), share, y[1] @ share)

    def given(self, params: LinearParams) -> Family:
        return PartialLikelihood()

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return namespace(y, weight, offset).where(y[1] @ weight > 0, -(offset @ weight), -np.inf)

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        time, event = host(times_and_events("y", inputs.raw_y))
        xp = namespace(time, event)
        inputs.require_of_y((event == 0) | (event == 1), event, _EVENT)
        inputs.require_of_y((time >= 0) & (time < np.inf), time, _TIME)
        happened = ((event == 1) & (host(inputs.weight) > 0)).any()
        inputs.require(happened, "y's number of events", 0, "be at least 1")
        time, event = xp.where(time >= 0, time, 0), inputs.floats(event == 1)
        time = inputs.floats(time) if is_traced(time) else narrowed(time, event.dtype)
        return Targets(self, xp.stack([time, event], axis=1))


_EVENT = "be (time, event), with an event of 1 or True, and 0 or False for a censored time"
_TIME = "be (time, event), with a time that is finite and not negative"
