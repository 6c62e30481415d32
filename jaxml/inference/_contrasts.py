"""Treatment contrasts: each level of a factor against its first.

A penalised factor has a coefficient for every level. The data cannot tell a shift of them all from
a change in the intercept, so each carries the prior's variance along that shift, which cancels in
their differences.
"""

from typing import NamedTuple

import numpy as np

from jaxml._core.display import entry_names
from jaxml._core.fit import Fit
from jaxml._data.factors import levels
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted
from jaxml.models._linear.predictor import LinearPredictor


class Contrasts(NamedTuple):
    """A linear map from a fit's numbers to those that are reported, each one plus a shift.

    Attributes:
        places: Each reported number's place among the fitted ones.
        firsts: The places of the first levels that are taken away, shape `(factors, outputs)`.
        shifts: Each reported number's row of `_shifts`.
        valid: False if the fit is traced, and a level that was taken to have rows has none.
    """

    places: np.ndarray
    firsts: np.ndarray
    shifts: np.ndarray
    valid: Array | np.bool_ = np.True_

    @staticmethod
    def of(fit: Fit, copies: int = 1) -> "Contrasts":
        """The map to the parameters of a fit with reference levels, in the same order.

        The intercept takes up the first levels. If there is none, thresholds do, or one factor.
        With several `copies`, it is the map for one of that many targets.
        """
        arrays, predictor = fitted(fit.solution.params), fit.predictor
        places = np.arange(sum(map(np.size, arrays)) // copies)
        shifts = np.zeros_like(places)
        if not isinstance(predictor, LinearPredictor):
            return Contrasts(places, np.zeros((0, 1), int), shifts)
        terms, outputs = len(arrays[0]), np.size(arrays[1]) // copies
        by_term = shifts[: (terms + 1) * outputs].reshape(-1, outputs)
        gain, encoding = 1 + np.arange(outputs), predictor.features.encoding
        factors = [factor for factor in encoding.factors if not factor.referenced]
        if predictor.has_intercept:
            by_term[-1] = gain
        elif predictor.model.intercept:
            shifts[by_term.size :] = gain + outputs
        elif factors:
            factors.remove(whole := max(factors, key=lambda factor: factor.unpenalised))
            by_term[whole.start : whole.stop] = gain
        firsts: list[int] = []
        for start, stop, *_ in factors:
            if len(present := np.flatnonzero(encoding.present()[start:stop])) > 1:
                by_term[start:stop] = gain + (2 + len(firsts)) * outputs
                firsts.append(start + present[0])
        first_places = np.add.outer(outputs * np.array(firsts, int), gain - 1)
        if encoding.shares is None or not is_traced(encoding.shares):
            return Contrasts(places, first_places, shifts)
        valid = encoding.shares[levels(encoding.factors, terms)].all()
        return Contrasts(places, first_places, shifts, valid)

    def __call__(self, array: Array) -> Array:
        """Applies the map to an array's first axis."""
        return array[self.places] + self._shifts(array)[self.shifts]

    def rows(self, index: np.ndarray) -> "Contrasts":
        """The map to some of the reported numbers."""
        return self._replace(places=self.places[index], shifts=self.shifts[index])

    def variances(self, estimates: Estimates) -> Array:
        """The reported numbers' variances, from a few rows of the covariance and its diagonal."""
        slopes = self._shifts(estimates.jacobian)
        mixed = slopes @ estimates.working_cov @ estimates.jacobian.T
        of_shifts = self._shifts(mixed.T).diagonal()[self.shifts]
        own = estimates.variances()[self.places]
        return own + 2 * mixed[self.shifts, self.places] + of_shifts

    def involve(self, flags: Array) -> Array:
        """Which reported numbers depend on a fitted one that is flagged."""
        xp = namespace(flags)
        return xp.isnan(self(xp.where(flags, np.nan, 0)))

    def determined(self, estimates: Estimates) -> Array:
        """Which have errors. A difference of two levels may, though neither level has."""
        known = ~np.asarray(self.involve(~estimates.determined))
        if len(doubtful := np.flatnonzero(~known & (self.shifts > 0))):
            rows = self.rows(doubtful)
            moved = estimates.null_space.moves(rows(estimates.jacobian).T)
            known[doubtful] = ~moved & ~rows.involve(estimates.without_errors())
        return known

    def _shifts(self, array: Array) -> Array:
        """Zero, the first levels' sums, the negatives of those, and each first level's negative."""
        xp, firsts = namespace(array), array[self.firsts]
        total, each = firsts.sum(axis=0), firsts.reshape(self.firsts.size, *array.shape[1:])
        return xp.concatenate([xp.zeros_like(total[:1]), total, -total, -each])


def names_of(fit: Fit) -> list[str]:
    """A name for each of a fit's `fitted` numbers."""
    predictor, arrays = fit.predictor, fitted(fit.solution.params)
    if isinstance(predictor, LinearPredictor):
        return predictor.names(np.shape(arrays[1]))
    return entry_names(predictor.forward.skeleton.trainable(arrays), "params")  # type: ignore[attr-defined]
