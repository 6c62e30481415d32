"""Several weighted Gaussians: their densities, and their estimates from weighted moments."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    compiling,
    if_any,
    namespace,
    portable,
    vmap,
)
from jaxml._math.logits import safe_log, times
from jaxml._runtime.batching import looped
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, static
from jaxml.solvers._clustering.row_blocks import block_size, cut, joined, mapped

FORMS = ("full", "tied", "diagonal", "spherical")


class Gaussians(NamedTuple):
    """The parameters of a Gaussian mixture or of a Gaussian classifier.

    Attributes:
        weights: The probability of each of the `k` components or classes.
        means: Shape `(k, d)`.
        covariances: Full `(k, d, d)`, tied `(d, d)`, diagonal `(k, d)` or spherical `(k,)`.
    """

    weights: Any
    means: Any
    covariances: Any


@frozen
class Densities:
    """Gaussians, factorised once so that predictions need only products.

    Attributes:
        factor: Turns each column into working units. It is 0 for a constant, which is ignored.
        whitening: In working units, shape `(k, d, d)` or, with no correlations, `(k, d)`.
        log_peak: The logarithm of each weight times the density at the mean, in working units.
        floored: Whether a variance is on its floor, or a weight is 0.
    """

    gaussians: Gaussians
    factor: Array
    whitening: Array
    log_peak: Array
    floored: Array

    def log_joint(self, deviations: Array) -> Array:
        """The weighted log-densities `(k, rows)` in working units."""
        if self.whitening.ndim == 3:
            z = self.whitening @ deviations
        else:
            z = self.whitening[..., None] * deviations
        return self.log_peak[:, None] - (z * z).sum(axis=1) / 2

    def cost(self, moments: "Moments") -> Array:
        """The mean negative `log_joint` of labelled rows, from their moments about the means."""
        if self.whitening.ndim == 3:
            squares = (self.whitening @ moments.second * self.whitening).sum()
        else:
            squares = (self.whitening**2 * moments.second).sum()
        return squares / 2 - times(moments.mass, self.log_peak).sum()

    @property
    def log_jacobian(self) -> Array:
        """What a log-density gains on its way from working units to the user's."""
        xp = namespace(self)
        return xp.log(xp.where(self.factor > 0, self.factor, 1)).sum()

    @portable
    @exact_matmul
    def logits(self, x: Array) -> Array:
        """The weighted log-densities of rows `(n, d)`, shape `(n, k)`."""
        means = self.gaussians.means
        blocks = cut(x, block_size(len(x), means.size))
        logs = mapped(lambda x: self.log_joint(deviations(x, means, self.factor)), blocks)
        return joined(logs, len(x)) + self.log_jacobian


def deviations(x: Array, means: Array, factor: Array) -> Array:
    """A block `(d, rows)` less each mean, in working units: shape `(k, d, rows)`."""
    return (x[None] - means[..., None]) * factor[None, :, None]


class Moments(NamedTuple):
    """Weighted sums of 1, of the deviations from points near the means, and of their products."""

    mass: Array
    first: Array
    second: Array

    @staticmethod
    def of(deviations: Array, held: Array, form: str) -> "Moments":
        """For one block, where `held` is the weight that each component takes from each row.

        If each row belongs to one component, its deviations from that one's point serve them all.
        """
        xp, mass = namespace(deviations, held), held.sum(axis=-1)
        if form in ("full", "tied"):
            weighted = deviations * held[:, None]
            return Moments(mass, weighted.sum(axis=-1), weighted @ deviations.mT)
        if len(deviations) == 1:
            return Moments(mass, held @ deviations[0].T, held @ xp.square(deviations[0].T))
        weighted = deviations * held[:, None]
        return Moments(mass, weighted.sum(axis=-1), xp.vecdot(weighted, deviations))

    @property
    def shift(self) -> Array:
        """How far the means are from those points."""
        return self.first / namespace(self).where(self.mass > 0, self.mass, 1)[:, None]

    def moved(self, by: Array) -> "Moments":
        """The same sums about points that lie `by` further on."""
        first = self.first - self.mass[:, None] * by
        if self.second.ndim == 2:
            return Moments(self.mass, first, self.second - by * (self.first + first))
        change = by[:, :, None] * self.first[:, None] + first[:, :, None] * by[:, None]
        return Moments(self.mass, first, self.second - change)

    @property
    def within(self) -> Array:
        """Each column's variance about the means, or 1 if that is nothing but rounding."""
        xp = namespace(self)
        squares = self.second if self.second.ndim == 2 else self.second.diagonal(0, 1, 2)
        scatter = squares - self.first * self.shift
        real = scatter > math.sqrt(np.finfo(scatter.dtype).eps) * squares
        pooled = xp.where(real, scatter, 0).sum(axis=0) / self.mass.sum()
        return xp.where(pooled > 0, pooled, 1)


def _factorised(cov: Array) -> tuple[Array, ...]:
    xp = namespace(cov)
    cov, identity = (cov + cov.T) / 2, np.eye(len(cov), dtype=cov.dtype)

    def as_it_is() -> tuple[Array, ...]:
        whitening = linalg.inverse_of_lower(lower := linalg.cholesky(cov))
        return cov, whitening, 2 * xp.log(lower.diagonal()).sum(), xp.zeros_like(cov[0])

    def raised() -> tuple[Array, ...]:
        values, vectors = linalg.eigh(cov)
        kept = xp.maximum(values, 1)
        whitening, low = vectors.T / xp.sqrt(kept)[:, None], (values < 1).astype(cov.dtype)
        extra = (vectors * (kept - values)[None]) @ vectors.T
        return cov + extra, whitening, xp.log(kept).sum(), low

    # Cholesky's method is faster than eigh and, when the variances differ widely, more accurate.
    return if_any(~linalg.is_positive_definite(cov - identity), raised, as_it_is)


@jax.custom_jvp
def _floored(cov: Array) -> tuple[Array, Array, Array, Array]:
    """Raises the eigenvalues to at least 1, which is the likeliest covariance under that bound.

    Returns:
        The covariance, a whitening matrix, the log-determinant, and 1 for each raised direction.
    """
    return looped(_factorised)(cov)


@_floored.defjvp
def _floored_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # The derivative of eigh is NaN at equal eigenvalues, though the density is smooth there.
    outputs = cov, whitening, _, low = _floored(*primals)
    change = whitening @ (tangents[0] + tangents[0].T) @ whitening.T / 2
    change, root = change * (1 - low[:, None] * low[None]), whitening @ cov
    slopes = root.T @ change @ root, -change @ whitening / 2, jnp.trace(change), 0 * low
    return outputs, slopes


@frozen
class Estimator:
    """How moments become Gaussians.

    Attributes:
        form: One of `FORMS`.
        factor: Turns each column into working units. It is 0 for a constant.
        floor: The least variance along each column, in working units.
        shrinkage: How far to move each covariance towards the diagonal of the pooled one.
        priors: Fixed weights, or None to estimate them.
    """

    form: str = static()
    factor: Array
    floor: Array
    shrinkage: Any = 0.0
    priors: Any = None

    def __call__(self, about: Array, moments: Moments) -> Densities:
        """The estimate, from moments about the points `about`."""
        xp = namespace(self, about)
        mass, shift, varies = moments.mass, moments.shift, self.factor > 0
        scale = xp.where(varies, 1 / xp.where(varies, self.factor, 1), 0)
        weights = mass if self.priors is None else xp.where(mass > 0, self.priors, 0)
        weights = weights / weights.sum()
        estimate = self._matrices if moments.second.ndim == 3 else self._variances
        cov, whitening, log_det, low = estimate(moments, scale)
        log_peak = safe_log(weights) - (log_det + varies.sum() * math.log(2 * math.pi)) / 2
        gaussians = Gaussians(weights, about + shift * scale[None], cov)
        return Densities(gaussians, self.factor, whitening, log_peak, low | (mass == 0).any())

    def _shrunk(self, cov: Array, target: Array) -> Array:
        return cov + self.shrinkage * (target[None] - cov)

    def _variances(self, moments: Moments, scale: Array) -> tuple[Array, ...]:
        xp = namespace(self, moments)
        mass, varies = xp.where(moments.mass > 0, moments.mass, 1), (scale > 0)[None]
        variances = self._shrunk(moments.second / mass[:, None] - moments.shift**2, moments.within)
        if self.form == "spherical":
            variances = variances.sum(axis=1, keepdims=True) / xp.maximum(varies.sum(), 1)
        low = xp.any((variances < self.floor[None]) & varies)
        variances = xp.where(varies, xp.maximum(variances, self.floor[None]), 1)
        cov = variances * scale[None] ** 2
        cov = cov.max(axis=1) if self.form == "spherical" else cov
        return cov, variances**-0.5, xp.log(variances).sum(axis=1), low

    def _matrices(self, moments: Moments, scale: Array) -> tuple[Array, ...]:
        xp = namespace(self, moments)
        mass, varies = moments.mass, scale > 0
        scatter = moments.second - moments.first[:, :, None] * moments.shift[:, None]
        if self.form == "tied":
            scatter, mass = scatter.sum(axis=0, keepdims=True), mass.sum(keepdims=True)
        cov = scatter / xp.where(mass > 0, mass, 1)[:, None, None]
        cov = self._shrunk(cov, xp.diag(moments.within))
        unit = xp.where(varies, xp.sqrt(self.floor), 1)
        # A constant column gets a stand-in variance of 2, which keeps it off the floor.
        stand_in = 2 * xp.eye(len(unit), dtype=unit.dtype)[None]
        cov = cov / xp.outer(unit, unit)[None]
        cov = xp.where(xp.outer(varies, varies)[None], cov, stand_in)
        cov, whitening, log_det, low = vmap(_floored if compiling() else _factorised, cov)
        log_det += xp.where(varies, 2 * xp.log(unit), -math.log(2)).sum()
        cov = cov * xp.outer(unit * scale, unit * scale)[None]
        whitening = xp.broadcast_to(whitening / unit[None, None], moments.second.shape)
        return cov[0] if self.form == "tied" else cov, whitening, log_det, low.sum() > 0
