"""Mixtures of Gaussians."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxml._core.contracts import Bound, Model, Predictor, Solution
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import count, is_traced, one_of
from jaxml._input.domains import NONNEGATIVE, POSITIVE
from jaxml._math.arrays import (
    Array,
    if_any,
    loop_map,
    namespace,
    special_functions,
)
from jaxml._math.covariance import check_covariance
from jaxml._runtime.failures import undefined_unless
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, is_float, static, take
from jaxml.models._clustering.clusters import Clusters, clustered, given, given_means
from jaxml.models._estimated import LogitsPredictor, cast
from jaxml.solvers._clustering.em import Sample, em, follow
from jaxml.solvers._clustering.gaussians import FORMS, Densities, Estimator, Gaussians, Moments
from jaxml.solvers._clustering.lloyd import lloyd
from jaxml.solvers._clustering.seeding import Points, plus_plus

_KMEANS_TOL, _KMEANS_STEPS = 1e-4, 100


@frozen
class GaussianMixture(Clusters):
    """See `gaussian_mixture`. `start` is the means, or all of `Gaussians`."""

    floor: Any
    tol: Any
    form: str = static()
    k: int = static()
    restarts: int = static()
    max_steps: int = static()
    start: Any = None
    loss_name = "negative log-density"

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        data = clustered(inputs, self.k)
        start = None if init is None else self._read(init, inputs)
        bound = dataclasses.replace(self, start=start, **cast(inputs, self, "floor", "tol"))
        return bound, data, LogitsPredictor("clusters", tuple(range(self.k)), data.x.shape[1])

    def _read(self, init: Any, inputs: Inputs) -> Any:
        k, d = self.k, inputs.matrix.shape[1]
        if not isinstance(init, Gaussians):
            return given_means(init, k, inputs)
        shape = dict(zip(FORMS, [(k, d, d), (d, d), (k, d), (k,)], strict=True))[self.form]
        weights, means, cov = (
            given(f"init.{name}", value, shape, inputs)
            for name, value, shape in zip(init._fields, init, [(k,), (k, d), shape], strict=True)
        )
        inputs.require(weights >= 0, "init.weights", weights, "not be negative")
        inputs.require(weights.sum() > 0, "the sum of init.weights", weights.sum(), "be positive")
        least = cov
        if self.form in ("full", "tied"):
            least = cov.diagonal(0, -2, -1)
            if not is_traced(cov):  # A constant column has variance 0.
                filled = cov + (cov == 0) * np.broadcast_to(np.eye(d), cov.shape)
                check_covariance("init.covariances", filled)
        inputs.require(least >= 0, "the variances in init.covariances", least, "not be negative")
        return Gaussians(weights, means, cov)

    def losses(self, outputs: Array, data: Data) -> Array:
        return -special_functions(outputs).logsumexp(outputs, axis=-1)

    @exact_matmul
    def initial(self, data: Data, key: Array) -> Densities:
        if not isinstance(self.start, Gaussians):
            raise ValueError(
                "The parameters must be models.Gaussians(weights, means, covariances)."
            )
        sample = Sample.of(data.masked(), self.k, self.form)
        start = take(self._starts(sample, data, key), 0)
        return Estimator(self.form, sample.factor, sample.floor(start[1], self.floor))(*start)

    def estimate(self, data: Data, key: Array) -> Solution:
        sample = Sample.of(data.masked(), self.k, self.form)
        starts = self._starts(sample, data, key)
        floor = sample.floor(take(starts[1], 0), self.floor)
        estimator = Estimator(self.form, sample.factor, floor)
        return em(sample, estimator, starts, self.tol, self.max_steps, accelerate=self.random)

    def follow(self, params: Densities, data: Data) -> tuple[Densities, Array]:
        sample = Sample.of(data.masked(), self.k, self.form)
        floor = jax.lax.stop_gradient(sample.floor(sample.expect(params, None)[0], self.floor))
        moving = follow(sample, Estimator(self.form, sample.factor, floor), params)
        # The floor that held a variance came from the start, which has no derivative.
        free = ~(params.floored | moving[0].floored)
        return jax.tree.map(lambda a: undefined_unless(free, a) if is_float(a) else a, moving)

    def _starts(self, sample: Sample, data: Data, key: Array) -> tuple[Array, Moments]:
        """A batch of means and of moments about them, the most promising first."""
        xp = namespace(self, sample)
        if isinstance(self.start, Gaussians):
            return take((self.start.means, _moments(self.start, sample)), None)
        if not self.random:
            means = xp.asarray(sample.center[None] if self.start is None else self.start)
            return take((means, sample.moments(means)), None)
        points = Points.of(data, self.k * self.restarts)
        seeds = plus_plus(points, self.k, self.restarts, key)
        runs, _ = lloyd(points, *seeds, _KMEANS_TOL, _KMEANS_TOL, _KMEANS_STEPS)
        centres, costs = take((runs.state[0], runs.cost), xp.argsort(runs.cost, stable=True))
        # Restarts that found the same clusters would only repeat each other's work.
        repeats = xp.diff(costs, prepend=xp.full(1, -np.inf, costs.dtype)) <= 1e-6 * costs
        centres = points.origin[None, None] + centres * points.scale
        none = Moments.of(centres[0, ..., None] * 0, centres[0, :, :1] * 0, self.form)

        def moments(start: tuple[Array, Array]) -> Moments:
            return if_any(~start[0], lambda: sample.moments(start[1]), lambda: none)

        return centres, loop_map(moments, (repeats, centres))


def _moments(gaussians: Gaussians, sample: Sample) -> Moments:
    """The moments about their own means that have these Gaussians as their estimate."""
    xp = namespace(gaussians, sample)
    weights, means, cov = gaussians
    mass, scale = weights / weights.sum(), sample.factor
    if sample.form in ("full", "tied"):
        cov = cov.reshape(-1, *cov.shape[-2:]) * xp.outer(scale, scale)[None]
        second = mass[:, None, None] * cov
    else:
        second = mass[:, None] * cov.reshape(len(mass), -1) * scale[None] ** 2
    return Moments(mass, xp.zeros_like(means), second)


def gaussian_mixture(
    k: int,
    covariance: str = "full",
    *,
    restarts: int = 10,
    floor: ArrayLike = 1e-6,
    tol: ArrayLike = 1e-6,
    max_steps: int = 2000,
) -> Model:
    """A mixture of Gaussians, fitted by EM. A row's loss is its negative log-density.

    `fit.params` is a `Gaussians`. `jm.predict` gives each component's probability, and
    `jm.classify` the likeliest. The fit needs a key, unless `init=` gives the first means or a
    whole `Gaussians`. A column that is constant in the training rows is left out of the density.

    Args:
        k: The number of components.
        covariance: `"full"`, `"tied"` (one matrix for all), `"diagonal"` or `"spherical"`.
        restarts: How many k-means results to start from.
        floor: The least variance, as a fraction of that within the starting clusters. It stops a
            component from collapsing. A fit that ends on it is rank deficient.
        tol: Stops when a step raises the mean log-likelihood by less than this.
        max_steps: The limit on the steps of each restart.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(gaussian_mixture(1), np.float32([20000, 20001, 20002, 20003]))
        >>> round(fit.params.covariances.item(), 5)
        1.25
    """
    covariance = "diagonal" if covariance == "diag" else covariance
    one_of("covariance", covariance, FORMS)
    floor, tol = hyperparameter("floor", floor, POSITIVE), hyperparameter("tol", tol, NONNEGATIVE)
    sizes = count("k", k), count("restarts", restarts), count("max_steps", max_steps)
    return GaussianMixture(floor, tol, covariance, *sizes)
