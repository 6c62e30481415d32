"""Ordered levels, by proportional odds.

A level from `a` to `b` has the probability `sigmoid(z - a) sigmoid(b - z) (1 - exp(a - b))`.
None of the three factors cancels.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.coefficients import Coefficients, OrdinalCoefficients
from jaxml._core.contracts import LOG_LOSS
from jaxml._core.status import Status, usable
from jaxml._data.classes import Classes, resolve
from jaxml._data.inputs import Inputs
from jaxml._data.stager import Stager
from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    cond,
    namespace,
    places_in,
    segment_max,
    segment_sum,
    stop_gradient,
    while_loop,
)
from jaxml._math.logits import sigmoid, softplus
from jaxml._runtime.trees import frozen, static
from jaxml.families._extra import Extra, ExtraDerivatives
from jaxml.families._family import Family, Targets
from jaxml.families._profile import Anchored, Profile, Profiled, at_root

MOST_LEVELS = 200
_MAX_STEPS = 100
# The spread of a linear predictor beside which the logistic's own counts for little.
_WIDE = 10
# A step no longer than this changes no curvature by enough to overshoot.
_SHORT = 0.5


class _Terms(NamedTuple):
    """Each row's probabilities above and below its level, and their slopes' sizes."""

    above: Array
    below: Array
    upper: Array
    lower: Array


@frozen
class Cumulative(Family):
    """The loss at known `thresholds`. Any that bound no level with rows may be infinite."""

    name, kind, portable = "ordinal", "logits", True
    thresholds: Array

    def loss(self, z: Array, y: Array) -> Array:
        xp, (low, high), codes = namespace(self, z, y), self._ends(), y.astype("int32")
        tails = (
            xp.where(xp.isinf(end), xp.maximum(sign * end, 0), softplus(sign * (_finite(end) - z)))
            for sign, end in ((1, low[codes]), (-1, high[codes]))
        )
        return sum(tails) - xp.log1p(-self._overlaps())[codes]

    def slope(self, z: Array, y: Array) -> Array:
        terms = self.terms(z, y)
        return terms.above - terms.below

    def curvature(self, z: Array, y: Array) -> Array:
        terms = self.terms(z, y)
        return terms.upper + terms.lower

    def least_loss(self, y: Array) -> Array:
        return namespace(y).zeros(y[..., :1, :].shape, self.thresholds.dtype)

    def output(self, z: Array) -> Array:
        """The log-probability of each level, on a new last axis."""
        levels = np.arange(len(self.thresholds) + 1).reshape(*[1] * z.ndim, -1)
        return -self.loss(z[..., None], levels)

    def terms(self, z: Array, y: Array) -> _Terms:
        xp, (low, high), codes = namespace(self, z, y), self._ends(), y.astype("int32")
        above, below = sigmoid(z - xp.asarray(high)[codes]), sigmoid(xp.asarray(low)[codes] - z)
        return _Terms(above, below, above * (1 - above), below * (1 - below))

    def in_thresholds(self, terms: _Terms, y: Array, weight: Array) -> tuple[Array, Array]:
        """The gradient and the Hessian of the weighted loss of `(n,)` rows."""
        xp, levels, odds = namespace(self, terms, weight), len(self.thresholds) + 1, self.odds()
        mass, above, below, upper, lower = (
            segment_sum(weight * each, y, levels) for each in (1, *terms)
        )
        push, bend = mass * odds, mass * odds * (1 + odds)
        hessian = xp.diag((upper + bend)[:-1] + (lower + bend)[1:])
        beside = xp.diag(bend[1:-1], 1)
        return (below + push)[1:] - (above + push)[:-1], hessian - beside - beside.T

    def odds(self) -> Array:
        """For each level, the slope of the log of the third factor in its width."""
        return (overlaps := self._overlaps()) / (1 - overlaps)

    def _ends(self) -> tuple[Array, Array]:
        xp = namespace(self)
        edges = xp.pad(self.thresholds, 1, constant_values=(-np.inf, np.inf))
        return edges[:-1], edges[1:]

    def _overlaps(self) -> Array:
        xp, (low, high) = namespace(self), self._ends()
        inner = xp.isfinite(low) & xp.isfinite(high)
        return inner * xp.exp(xp.where(inner, _finite(low) - _finite(high), 0))


def _finite(values: Array) -> Array:
    return namespace(values).where(namespace(values).isinf(values), 0, values)


@frozen
class _Profile(Profile):
    """The loss at the best thresholds. Its levels are those that have rows, numbered from 0.

    Attributes:
        mass: Each such level's share of the weight, and then zeros.
        counts: For each of the family's levels, how many of those are no higher.
    """

    y: Array
    share: Array
    mass: Array
    counts: Array

    def mixing(self, z: Array, y: Array) -> Callable[[Array], Array]:
        xp, z, codes = namespace(self, z), self.masked(z)[0], self.y
        best, levels = self.best(z), len(self.mass)
        terms = best.terms(z, codes)
        inverse = self._inverse(best.in_thresholds(terms, codes, self.share)[1])

        def times(moves: Array) -> Array:
            upper, lower = (
                segment_sum((moves * (self.share * each)[None]).T, codes, levels)
                for each in terms[2:]
            )
            shifts = xp.pad((inverse @ (upper[:-1] + lower[1:])).T, [(0, 0), (1, 1)])
            return -terms.upper[None] * shifts[:, codes + 1] - terms.lower[None] * shifts[:, codes]

        return times

    def separates(self, move: Array, y: Array, tie: Array) -> Array:
        """Whether the move puts each level's rows no lower than those of the level before."""
        xp, levels = namespace(self, move), len(self.mass)
        highest, lowest = (
            sign * segment_max(xp.where(self.share > 0, sign * move, -np.inf), self.y, levels)
            for sign in (1, -1)
        )
        return (highest[:-1] <= lowest[1:] + tie).all() & (highest.max() > lowest.min() + 0.5)

    def thresholds(self, z: Array) -> Array:
        """The thresholds between all the family's levels. A level with no rows has no width."""
        xp, best = namespace(self, z), self.best(self.masked(z))
        return xp.pad(best.thresholds, 1, constant_values=(-np.inf, np.inf))[self.counts[:-1]]

    def _at(self, point: Array) -> Cumulative:
        return Cumulative(namespace(self, point).where(self.mass[1:] > 0, point, np.inf))

    def _inverse(self, hessian: Array) -> Array:
        xp, info = namespace(hessian), np.finfo(hessian.dtype)
        jitter = 4 * info.eps * hessian.diagonal() + info.tiny**0.5
        return linalg.inverse(hessian + xp.diag(xp.where(self.mass[1:] > 0, jitter, 1)))

    def _derivatives(self, point: Array, z: Array) -> tuple[Array, Array]:
        family = self._at(point)
        return family.in_thresholds(family.terms(z, self.y), self.y, self.share)

    def best(self, z: Array) -> Cumulative:
        def gradient(point: Array) -> Array:
            slopes = self._derivatives(point, z)[0]
            return namespace(slopes).where(self.mass[1:] > 0, slopes, point)

        root = stop_gradient(self)._solved(stop_gradient(z))
        return self._at(at_root(gradient, root, (self, z)))

    def _solved(self, z: Array) -> Array:
        """Newton's method, from thresholds that would be right for a normal `z` of small spread.

        A wide `z` nearly separates the levels, so it starts from the quantiles at their shares.
        """
        xp, live, mean = namespace(self, z), self.mass[1:] > 0, z @ self.share
        spread, eps = xp.sqrt(1 + 0.346 * (z - mean) ** 2 @ self.share), np.finfo(z.dtype).eps
        odds = xp.cumsum(self.mass)[:-1] / xp.where(live, xp.cumsum(self.mass[::-1])[-2::-1], 1)
        reach = 5 + xp.abs(z - mean).max()

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            point, _, steps = state
            gradient, hessian = self._derivatives(point, z)
            step = -self._inverse(hessian) @ gradient
            # No level may lose more than half its width. Narrow ones count their changes so.
            change = xp.where(live[1:], xp.diff(step) / xp.minimum(xp.diff(point), 1), 0)
            size = xp.maximum(xp.abs(step).max(), xp.abs(change).max(initial=0))
            shrinks = xp.where(live[1:], -xp.diff(step) / xp.diff(point), 0).max(initial=0)
            step = step / xp.maximum(xp.maximum(1, 2 * shrinks), xp.abs(step).max() / reach)

            def overshoots(step: Array) -> Array:
                ahead = self._derivatives(point + step, z)[0] @ step
                return (xp.abs(step).max() > _SHORT) & (ahead > 0)

            def shortened() -> Array:
                return while_loop(overshoots, lambda step: step / 2, step)

            taken = cond(xp.abs(step).max() > _SHORT, shortened, lambda: step)
            return point + taken, size, steps + 1

        def by_quantiles() -> Array:
            order, below = xp.argsort(z), xp.cumsum(self.mass)[:-1]
            running, slack = (
                xp.cumsum(self.share[order]),
                xp.min(self.share, where=self.share > 0, initial=1) / 2,
            )
            sides = (xp.minimum(places_in(running, below + a), len(z) - 1) for a in (-slack, slack))
            return sum(z[order[side]] for side in sides) / 2 + xp.log(odds)

        start = cond(spread > _WIDE, by_quantiles, lambda: mean + spread * xp.log(odds))
        first = xp.where(live, start, 0), xp.ones_like(mean), xp.int32(0)
        return while_loop(lambda s: (s[1] > eps**0.5) & (s[2] < _MAX_STEPS), advance, first)[0]


class Thresholds(Extra):
    """A threshold between each of some levels and the next."""

    params, replaces_intercept = OrdinalCoefficients, True

    def __init__(self, levels: int) -> None:
        self.levels, self.shape = levels, (levels - 1,)

    def names(self, classes: Classes | None) -> list[str]:
        return [f"thresholds[{a}|{b}]" for a, b in itertools.pairwise(classes or ())]

    def derivatives(self, params: Any, z: Array, y: Array, weight: Array) -> ExtraDerivatives:
        family, codes = Cumulative(params.thresholds), y[0].astype("int32")
        terms, odds = family.terms(z, codes), namespace(family, codes).asarray(family.odds())[codes]
        upper, lower = (np.arange(self.levels - 1)[:, None] + j == codes[None] for j in (0, 1))
        scores = lower * (terms.below + odds)[None] - upper * (terms.above + odds)[None]
        mixed = -(upper * terms.upper[None]) - lower * terms.lower[None]
        return ExtraDerivatives(scores, mixed, family.in_thresholds(terms, codes, weight)[1])

    def fitted(self, fit: Coefficients, z: Array, y: Array, weight: Array) -> OrdinalCoefficients:
        xp, infinite = namespace(fit, z), namespace(fit).isinf(fit.intercept)
        z, level = xp.where(infinite, 0, z), xp.where(infinite, 0, fit.intercept)
        thresholds = _profile(self.levels, y, weight).thresholds(z) - level
        return OrdinalCoefficients(fit.coef, xp.zeros_like(level), thresholds)

    @np.errstate(invalid="ignore")
    def judged(
        self, params: Any, status: Array, shrinks: Array
    ) -> tuple[OrdinalCoefficients, Array]:
        """A level with no rows has no width."""
        xp, edges = namespace(params, status), params.thresholds
        absent = xp.isinf(edges).any(axis=-1) | (xp.diff(edges) == 0).any(axis=-1)
        return params, xp.where(absent & usable(status), np.int32(Status.CLASS_ABSENT), status)


@frozen
class Ordinal(Profiled):
    """Proportional odds. `y` holds the levels' positions."""

    name, kind, loss_name = "ordinal", "logits", LOG_LOSS
    deviance = "categorical"
    levels: int = static(default=0)

    @property
    def extra(self) -> Thresholds:
        return Thresholds(self.levels)

    def on(self, y: Array, weight: Array) -> Family:
        profile = _profile(self.levels, y, weight)
        return Anchored(profile, profile.share, (1 - profile.mass @ profile.mass) / 2)

    def given(self, params: Any) -> Cumulative:
        return Cumulative(params.thresholds)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        several = (segment_sum(weight, y[0].astype("int32"), self.levels) > 0).sum() > 1
        return namespace(y, weight, offset).where(several, -(offset @ weight), -np.inf)

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        levels = resolve(classes, inputs, fractions=True)
        if classes is None and isinstance(levels[0], str) and not inputs.categories.ordered:
            raise ValueError(
                f"y holds the labels {levels!r:.200}, whose order is unknown. Make it an ordered "
                "categorical or a Polars Enum, or give the levels numbers."
            )
        if len(levels) > MOST_LEVELS:
            raise ValueError(f"y holds {len(levels)} levels, and the limit is {MOST_LEVELS}.")
        return Targets(Ordinal(len(levels)), inputs.codes(levels), levels)


def _profile(levels: int, y: Array, weight: Array) -> _Profile:
    xp, share, codes = namespace(y, weight), weight / weight.sum(), y[0].astype("int32")
    counts = xp.cumsum(segment_sum(share, codes, levels) > 0, dtype="int32")
    codes = xp.maximum(counts[codes] - 1, 0)
    return _Profile(codes, share, segment_sum(share, codes, levels), counts)
