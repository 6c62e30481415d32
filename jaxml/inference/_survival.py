"""What follows a Cox fit: survival curves, and the test that hazards are proportional."""

from typing import Any

import numpy as np

from jaxml._core.fit import Batched, Fit, for_each
from jaxml._core.status import warn
from jaxml._input import tables
from jaxml._input.checks import require
from jaxml._math.arrays import Array, Mode, running
from jaxml._objective.linear import LinearObjective
from jaxml._runtime.trees import host
from jaxml.families._cox import Cox
from jaxml.families._risk_sets import RiskSets
from jaxml.fitting._api import from_output, reading_new
from jaxml.inference._bindings import Bindings, require_concrete
from jaxml.inference._tests import Test, Tests
from jaxml.models._linear.bound import BoundLinear
from jaxml.preprocessing._strata import Stratified


def _require_cox(fit: Fit) -> None:
    if not isinstance(getattr(getattr(fit.predictor, "model", None), "family", None), Cox):
        raise ValueError("The fit must be of models.cox.")


def survival(fit: Fit | Batched, x: Any, times: Any, *, offset: Any = None) -> Array:
    """The probability that each row has no event up to each time, shape `(rows, times)`.

    It is NaN, with a warning, beyond the last time at which the row's stratum had a row at risk.

    Args:
        fit: Of `models.cox`, or a batch of such fits, whose axes then lead.
        x: The rows, with any column of strata.
        times: One time or several.
        offset: Needed if the fit had one.

    Examples:
        >>> import jaxml as jm
        >>> treated, time, died = [0, 0, 1, 0, 1, 1], [1, 2, 3, 4, 5, 6], [1, 1, 1, 1, 0, 1]
        >>> survival(jm.fit(jm.models.cox(), treated, (time, died)), [0, 1], [0, 3]).round(2)
        array([[1.  , 0.27],
               [1.  , 0.78]])
    """
    require_concrete("survival", fit, x, times, offset)
    times = np.atleast_1d(tables.numbers("times", times))
    if times.ndim > 1:
        raise ValueError(f"times must be a vector, but it has shape {times.shape}.")
    require(times >= 0, "times", times, "not be negative")
    return for_each(fit, lambda one: _curves(one.settled(), x, times, offset))


def stratified(fit: Fit) -> Stratified | None:
    """The step that reads a Cox fit's strata, if it has any."""
    steps = getattr(getattr(fit.predictor, "features", None), "steps", ())
    return steps[0] if steps and isinstance(steps[0], Stratified) else None


def strata_for(fit: Fit, x: Any, offset: Any) -> np.ndarray:
    """The stratum of each new row, as its baseline hazard numbers them."""
    with reading_new(fit, x, offset) as inputs:
        if (step := stratified(fit)) is None:
            return np.zeros(inputs.n, int)
        codes, notes = step.grouping.value.codes(inputs.frame)
        if notes:
            raise ValueError(f"No training row had {notes[0]}, so it has no baseline hazard.")
        return codes


def _curves(fit: Fit, x: Any, times: np.ndarray, offset: Any) -> Array:
    _require_cox(fit)
    baseline = host(fit.baseline)
    strata, times = strata_for(fit, x, offset), times.astype(baseline.times.dtype)
    used, strata = np.unique(strata, return_inverse=True)
    hazards = np.stack([baseline.at(stratum, times) for stratum in used])
    if np.isinf(baseline.last[used]).any():
        warn("No training row was of some row's stratum, so its survival is NaN.")
    elif np.isnan(hazards).any():
        last, where = baseline.last[used].min(), " in some stratum" * (len(baseline.last) > 1)
        warn(f"No row was followed beyond time {last:.6g}{where}, so later survival is NaN.")
    return from_output(
        fit, x, offset, lambda z: np.exp(-np.exp(host(z))[:, None] * hazards[strata])
    )


def _kaplan_meier(time: Array, event: Array, entry: Array, weight: Array) -> np.ndarray:
    """The probability of an event before each row's time, with no regard to strata."""
    distinct, places = np.unique(time, return_inverse=True)
    order = np.argsort(entry)
    entered = np.append(0, weight[order].cumsum())[np.searchsorted(entry[order], distinct)]
    leaving = np.bincount(places, weight)
    shares = np.bincount(places, weight * event) / (entered - leaving.cumsum() + leaving)
    return 1 - np.append(1, np.cumprod(1 - shares))[places]


@running(Mode.NUMPY)
def proportional_hazards(fit: Fit, bindings: Bindings, terms: dict[str, np.ndarray]) -> Tests:
    """Grambsch and Therneau's score tests, for each of some named groups of terms and for all."""
    _require_cox(fit)
    model, data = bindings.model, bindings.data.drop_zero_weight()
    assert isinstance(model, BoundLinear)
    objective = LinearObjective.of(model.linear, data)
    theta, (design, y, _, weight) = objective.from_user(bindings.start), objective.rows
    live = np.flatnonzero(objective.free[0, 0, 1:])
    z = objective.predictor(theta)[0].astype(float)
    columns = design.dense().T[1 + live].astype(float)
    clock = _kaplan_meier(y[0], y[1], y[3] if len(y) > 3 else -np.ones_like(y[0]), weight)
    clock = clock - np.average(clock, weights=weight * y[1])
    score, (plain, mixed, timed) = RiskSets.of(y, weight.astype(float)).in_time(z, columns, clock)
    plain = plain + objective.penalty.matrix()[np.ix_(1 + live, 1 + live)]
    variance = timed - mixed @ np.linalg.pinv(plain, 1e-10, hermitian=True) @ mixed

    # A smooth is tested along its fitted curve alone, since its other terms are shrunk away.
    directions, coef = np.eye(len(live)), theta[0, 0, 1 + live]
    for effect in fit.predictor.effects.each if fit.predictor.effects else ():
        curve = coef * (own := np.isin(live, effect.span.whole))
        directions[own] = curve / (np.linalg.norm(curve) or 1)

    def test(wanted: np.ndarray) -> Test:
        tested = directions[np.isin(live, wanted)]
        values, axes = np.linalg.eigh(tested @ variance @ tested.T)
        kept = values > 1e-9 * values.max(initial=0)
        squares = (
            ((tested @ score @ axes)[kept] ** 2 / values[kept]).sum() if kept.any() else np.nan
        )
        return Test.of("", np.asarray(squares, weight.dtype), kept.sum(), np.array(np.inf))

    terms = terms | {"all": np.concatenate(list(terms.values()))}
    return Tests.of("Proportional hazards", {name: test(each) for name, each in terms.items()})
