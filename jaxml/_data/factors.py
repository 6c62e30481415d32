"""The terms of a design that are the levels of categorical columns."""

from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, namespace, segment_sum


class Factor(NamedTuple):
    """One categorical column, whose levels are the terms from `start` up to `stop`.

    Attributes:
        unpenalised: If so, a level that no training row has takes the rows' mean effect.
        referenced: Whether the first level that one has is held at 0.
    """

    start: int
    stop: int
    unpenalised: bool = False
    referenced: bool = False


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


def with_unseen_effects(factors: Factors, shares: Array, coef: Array) -> Array:
    """The coefficients with `unseen_effects` for the levels whose share is 0."""
    if not any(factor.unpenalised for factor in factors):
        return coef
    owner = owners(factors, len(coef))
    unseen = ((shares == 0) & (owner < len(factors))).reshape(-1, *[1] * (coef.ndim - 1))
    effects = unseen_effects(factors, shares, coef)[np.minimum(owner, len(factors) - 1)]
    return namespace(shares, coef).where(unseen, effects, coef)
