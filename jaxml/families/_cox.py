"""Cox's proportional hazards."""

from collections.abc import Hashable

import numpy as np

from jaxml._core.baseline import Baseline
from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._core.status import Status
from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._data.stager import Stager
from jaxml._input.checks import is_traced
from jaxml._input.survival import times_and_events
from jaxml._math.arrays import (
    Array,
    namespace,
    segment_max,
    stop_gradient,
)
from jaxml._math.survival import narrowed
from jaxml._runtime.trees import frozen, host, static
from jaxml.families._extra import Extra
from jaxml.families._family import Family, Targets
from jaxml.families._profile import Anchored, Profiled
from jaxml.families._risk_sets import RiskSets
from jaxml.preprocessing._strata import strata_of


@frozen
class PartialLikelihood(Profiled):
    """The loss by which a fit is scored, with no term that anchors its linear predictor."""

    name, kind = "cox", "log_mean"

    def on(self, y: Array, weight: Array) -> Family:
        return RiskSets.of(y, weight)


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
    """Proportional hazards. `y` holds a time, whether an event ended it, and any stratum and entry.

    Attributes:
        strata: The column of `x` whose levels each have their own baseline hazard.
    """

    name, kind, loss_name = "cox", "log_mean", "negative log partial likelihood"
    extra = BaselineHazard()
    strata: Hashable = static(default=None)

    def on(self, y: Array, weight: Array) -> Family:
        share = weight / weight.sum()
        return Anchored(RiskSets.of(y, weight), share, y[1] @ share)

    def given(self, params: LinearParams) -> Family:
        return PartialLikelihood()

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return namespace(y, weight, offset).where(y[1] @ weight > 0, -(offset @ weight), -np.inf)

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        *entry, time, event = host(times_and_events("y", inputs.raw_y))
        xp = namespace(entry, time, event)
        inputs.require_of_y((event == 0) | (event == 1), event, _EVENT)
        for each in time, *entry:
            inputs.require_of_y((each >= 0) & (each < np.inf), each, _TIME)
        for each in entry:
            inputs.require_of_y(
                each < time, each, "be (start, stop, event), with start before stop"
            )
        happened = ((event == 1) & (host(inputs.weight) > 0)).any()
        inputs.require(happened, "y's number of events", 0, "be at least 1")
        times, event = xp.concatenate([time, *entry]), inputs.floats(event == 1)
        times = xp.where(times >= 0, times, 0)
        times = inputs.floats(times) if is_traced(times) else narrowed(times, event.dtype)
        time, *entry = times.reshape(-1, len(event))
        strata = [xp.zeros_like(event)] * len(entry)
        if self.strata is not None:
            strata = [inputs.floats(strata_of(self.strata, inputs).codes(inputs.frame)[0])]
        return Targets(self, xp.stack([time, event, *strata, *entry], axis=1))

    @np.errstate(all="ignore")
    def baseline(self, z: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Baseline:
        """For linear predictors `(fits, n)`, with a step wherever any row has an event."""
        strata = y[2].astype(np.int32) if len(y) > 2 else np.zeros(len(weight), np.int32)
        sets, z = RiskSets.of(y, weight), np.where(weight[None] > 0, z, 0)
        order = sets.ranking.order[sets.ranking.event][::-1]
        order = order[np.argsort(strata[order], stable=True)]
        ends = np.diff(strata[order], append=-1).astype(bool) | np.diff(
            y[0, order], append=-1
        ).astype(bool)
        steps = np.split(
            sets.hazards(z)[:, order], np.flatnonzero(np.diff(strata[order])) + 1, axis=1
        )
        hazards = np.hstack([each.cumsum(axis=1, dtype=float) for each in steps])[:, ends].astype(
            z.dtype
        )
        last = segment_max(np.where(weight > 0, y[0], -np.inf), strata, strata.max() + 1)
        shared = (
            np.broadcast_to(a, (len(z), len(a)))
            for a in (strata[order[ends]], y[0, order[ends]], last)
        )
        return Baseline(next(shared), next(shared), hazards, next(shared))


_EVENT = "be (time, event), with an event of 1 or True, and 0 or False for a censored time"
_TIME = "be (time, event), with a time that is finite and not negative"
