"""Finds the best of the negative binomial's optima.

Its likelihood may have several maxima in the concentration: one that suits the large counts, often
Poisson's limit, and one that suits the small. A few probes show whether the one that a solver
reached is in doubt. If so, the model is fitted within each of several windows of concentrations.
"""

import dataclasses

import jax
import numpy as np

from jaxml._core.coefficients import Coefficients, CountCoefficients
from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status, usable
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, loop_map, namespace, on_host, portable, stop_gradient
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import Batch, frozen, host, take
from jaxml.families._counts import Poisson
from jaxml.families._overdispersed import Overdispersed
from jaxml.solvers._glm.exact import Exact

# Each window of the log-concentration runs from one of these to a little beyond the next, and is
# narrow enough to hold a single maximum.
_ENDS = np.array([-np.inf, 0, 1.5, 3, 4.5, 6.5, np.inf])
_OVERLAP = 0.25
_PROBES = np.exp([-1.5, 0, 1.5, 3, 4.5, 6.5, np.inf])
# The concentrations of two maxima differ by at least this factor.
_APART = 8
# More than refitting a coefficient gains in log-likelihood, after a fall in the concentration.
_GAIN_PER_TERM = 2


@frozen
class BestConcentration(Exact):
    """If the first optimum is in doubt, keeps the best from each window of concentrations."""

    def fits(self, work: Work) -> Solution:
        fixed = stop_gradient(dataclasses.replace(work, keys=np.zeros((1, 2), np.uint32)))
        if not is_traced(fixed):
            fits = super().fits(work)
            if not _is_in_doubt(fixed, take(host(stop_gradient(fits.params)), np.s_[:, :, None])):
                return fits
        dtype = work.data.weight.dtype
        windows = np.stack([_ENDS[:-1], _ENDS[1:] + _OVERLAP], axis=1, dtype=dtype)
        count, size = len(windows), work.models.size
        window, model = np.divmod(np.arange(count * size), size)
        stacked = jax.tree.map(lambda a: a if len(a) == 1 else a[model], work.models.stacked)
        models = Batch(stacked.having(family=Overdispersed(windows[window])), count * size)
        fits = host(super().fits(dataclasses.replace(work, models=models)))
        params = take(stop_gradient(fits.params), np.s_[:, :, None])
        values = _objectives(stop_gradient(dataclasses.replace(fixed, models=models)), params)
        xp = namespace(fits, values)
        values = xp.where(xp.isnan(values), np.inf, values).reshape(count, size, -1)
        best = values.argmin(axis=0) * size + np.arange(size)[:, None]
        fits = take(fits, (best, np.arange(len(work.folds))[None]))
        lost = xp.isnan(fits.params.concentration) & usable(fits.status)
        status = xp.where(lost, np.int32(Status.STALLED), fits.status)
        return dataclasses.replace(fits, status=status)


def _is_in_doubt(work: Work, params: CountCoefficients) -> bool:
    """Probes low concentrations with each fit's coefficients, and high ones with Poisson's."""
    y, weight = host((work.data.y, work.data.weight))
    largest, fitted = y[weight > 0].max(), params.concentration
    probes, reached = _PROBES.astype(fitted.dtype)[None, None], _objectives(work, params)

    def comes_within(margin: float, fits: Coefficients | CountCoefficients, far: Array) -> bool:
        used = far.any(axis=(0, 1))
        coef, intercept = (leaf.repeat(used.sum(), axis=2) for leaf in fits[:2])
        rivals = CountCoefficients(coef, intercept, np.where(far, probes, np.nan)[..., used])
        return bool((_objectives(work, rivals) < reached + margin).any())

    # All the concentrations above the largest count give much the same variances.
    lower = probes < np.minimum(fitted / _APART, largest / 3)
    higher = (probes > fitted * _APART) & (largest > fitted)
    gain = _GAIN_PER_TERM * (params.coef.shape[-1] + 1) * weight[weight > 0].mean()
    if lower.any() and comes_within(gain, params, lower):
        return True
    if not higher.any():
        return False
    limit = work.models.stacked.having(family=Poisson())
    poisson = Exact().solve(dataclasses.replace(work, models=Batch(limit, work.models.size)))
    return comes_within(0, host(poisson.params), higher)


def _objectives(work: Work, params: CountCoefficients) -> Array:
    return host(_by_fold(*((work, params) if on_host(work, params) else to_device((work, params)))))


@portable
def _by_fold(work: Work, params: CountCoefficients) -> Array:
    def of_fold(fold: Array) -> Array:
        fits = take(params, np.s_[:, fold])
        return work.models[0].objectives(work.models, fits, work.training(fold), None)

    return loop_map(of_fold, np.arange(len(work.folds), dtype=np.int32)).swapaxes(0, 1)
