"""The terms of a design that are the levels of categorical columns."""

from typing import Any, NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace, segment_sum


class Factor(NamedTuple):
    """One categorical column, whose levels are the terms from `start` up to `stop`.

    Attributes:
        unpenalised: If so, a level that no training row has takes the rows' mean effect.
        referenced: Whether the first level that one has is held at 0.
        tied: Whether a lasso alone penalises it, beside an intercept.
    """

    start: int
    stop: int
    unpenalised: bool = False
    referenced: bool = False
    tied: bool = False


Factors = tuple[Factor, ...]


def owners(factors: Factors, d: int) -> np.ndarray:
    """Each term's place among the factors, or their number for a term that is no level."""
    found = np.full(d, len(factors), np.int32)
    for place, factor in enumerate(factors):
        found[factor.start : factor.stop] = place
    return found


def levels(factors: Factors, d: int) -> np.ndarray:
    """Which terms are levels."""
    return owners(factors, d) < len(factors)


def references(factors: Factors, present: Array) -> Array:
    """Which terms are held at 0, given those that some training row has."""
    xp, owner = namespace(present), owners(factors, len(present))
    starts = np.array([factor.start for factor in factors] + [0])[owner]
    referenced = np.array([factor.referenced for factor in factors] + [False])[owner]
    before = xp.cumsum(present) - present
    return referenced & present & (before == before[starts])


def unseen_effects(factors: Factors, shares: Array, coef: Array) -> Array:
    """What a level that training never saw adds, for each factor.

    Args:
        factors: Those of the design.
        shares: Of the training weight, for each level.
        coef: With the terms first.
    """
    trailing, owner = (1,) * (coef.ndim - 1), owners(factors, len(coef))
    counted = np.array([factor.unpenalised for factor in factors] + [False])[owner]
    shares = namespace(shares).where(counted, shares, 0).reshape(-1, *trailing)
    return segment_sum(shares * coef, owner, len(factors) + 1)[:-1]


@np.errstate(divide="ignore")
def unseen_variances(x: Any, absent: Array, ridge: Array, unknown: Array | None = None) -> Array:
    """For each row of a design, the prior variance of its levels that training never saw.

    It is at a noise scale of 1, and infinite if one of those levels has no ridge.

    Args:
        x: The design.
        absent: Which terms had no training row.
        ridge: Each term's strength, or one for all.
        unknown: Which rows have a level with no term, shape `(n, factors)`.
    """
    xp, d = namespace(x, absent, ridge), x.shape[1]
    variances = 1 / xp.broadcast_to(ridge, d)
    parts = xp.stack([xp.where(variances < np.inf, variances, 0), variances == np.inf], axis=1)
    sums = x.times(parts * (absent & levels(x.factors, d))[:, None])
    if unknown is not None:
        sums = sums + unknown.astype(parts.dtype) @ parts[np.array([f.start for f in x.factors])]
    return xp.where(sums[:, 1] > 0, np.inf, sums[:, 0])


def with_unseen_effects(factors: Factors, shares: Array, coef: Array) -> Array:
    """The coefficients with `unseen_effects` for the levels whose share is 0."""
    if not any(factor.unpenalised for factor in factors):
        return coef
    owner = owners(factors, len(coef))
    unseen = ((shares == 0) & (owner < len(factors))).reshape(-1, *[1] * (coef.ndim - 1))
    effects = unseen_effects(factors, shares, coef)[np.minimum(owner, len(factors) - 1)]
    return namespace(shares, coef).where(unseen, effects, coef)


def untied(factors: Factors, shares: Array, coef: Array) -> tuple[Array, Array]:
    """Shifts each `tied` factor's levels so that the earlier of its two middle ones is 0.

    With an even number of levels, any shift between those two fits as well and costs as much.

    Returns:
        The coefficients, which have the terms first, and what to add to the intercept.
    """
    xp, owner = namespace(shares, coef), owners(factors, len(coef))
    present = (shares > 0).reshape(-1, *[1] * (coef.ndim - 1))
    shifts = [xp.zeros_like(coef[0])] * (len(factors) + 1)
    for place, (start, stop, *_, tied) in enumerate(factors):
        if tied:
            own, count = coef[start:stop], present[start:stop].sum()
            order = xp.argsort(xp.where(present[start:stop], own, np.inf), axis=0, stable=True)
            middle = xp.minimum(order[(count - 1) // 2], order[count // 2])
            shifts[place] = xp.take_along_axis(own, middle[None], axis=0)[0]
    stacked = xp.stack(shifts)
    return coef - xp.where(present, stacked[owner], 0), stacked.sum(axis=0)
