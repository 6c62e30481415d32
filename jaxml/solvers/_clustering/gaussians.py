"""Several weighted Gaussians: their densities, and their estimates from weighted moments."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._math.arrays import Array
from jaxml._math.logits import safe_log
from jaxml._programs import jit, lanes
from jaxml._runtime.batching import looped
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, static
from jaxml.solvers._clustering.row_blocks import block_size, cut, joined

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
    factor: jax.Array
    whitening: jax.Array
    log_peak: Array
    floored: jax.Array

    def log_joint(self, deviations: jax.Array) -> jax.Array:
        """The weighted log-densities `(k, rows)` in working units."""
        if self.whitening.ndim == 3:
            z = self.whitening @ deviations
        else:
            z = self.whitening[..., None] * deviations
        return jnp.subtract(self.log_peak[:, None], jnp.sum(z * z, axis=1) / 2)

    @property
    def log_jacobian(self) -> jax.Array:
        """What a log-density gains on its way from working units to the user's."""
        return jnp.log(jnp.where(self.factor > 0, self.factor, 1)).sum()

    @jit
    @exact_matmul
    def logits(self, x: jax.Array) -> jax.Array:
        """The weighted log-densities of rows `(n, d)`, shape `(n, k)`."""
        means = self.gaussians.means
        blocks = cut(x, block_size(len(x), means.size))
        logs = jax.lax.map(lambda x: self.log_joint(deviations(x, means, self.factor)), blocks)
        return joined(logs, len(x)) + self.log_jacobian


def deviations(x: jax.Array, means: jax.Array, factor: jax.Array) -> jax.Array:
    """A block `(d, rows)` less each mean, in working units: shape `(k, d, rows)`."""
    return (x[None] - means[..., None]) * factor[None, :, None]


class Moments(NamedTuple):
    """Weighted sums of 1, of the deviations from points near the means, and of their products."""

    mass: jax.Array
    first: jax.Array
    second: jax.Array

    @staticmethod
    def of(deviations: jax.Array, held: jax.Array, form: str) -> "Moments":
        """For one block, where `held` is the weight that each component takes from each row."""
        weighted = deviations * held[:, None]
        if form in ("full", "tied"):
            second = jnp.einsum("kib,kjb->kij", weighted, deviations)
        else:
            second = jnp.sum(weighted * deviations, axis=-1)
        return Moments(held.sum(axis=-1), weighted.sum(axis=-1), second)

    @property
    def shift(self) -> jax.Array:
        """How far the means are from those points."""
        return self.first / jnp.where(self.mass > 0, self.mass, 1)[:, None]

    def moved(self, by: jax.Array) -> "Moments":
        """The same sums about points that lie `by` further on."""
        first = self.first - self.mass[:, None] * by
        if self.second.ndim == 2:
            return Moments(self.mass, first, self.second - by * (self.first + first))
        change = by[:, :, None] * self.first[:, None] + first[:, :, None] * by[:, None]
        return Moments(self.mass, first, self.second - change)

    @property
    def within(self) -> jax.Array:
        """Each column's variance about the means, or 1 if that is nothing but rounding."""
        squares = self.second if self.second.ndim == 2 else self.second.diagonal(0, 1, 2)
        scatter = squares - self.first * self.shift
        real = scatter > math.sqrt(jnp.finfo(scatter.dtype).eps) * squares
        pooled = jnp.where(real, scatter, 0).sum(axis=0) / self.mass.sum()
        return jnp.where(pooled > 0, pooled, 1)


def _factorised(cov: jax.Array) -> tuple[jax.Array, ...]:
    identity = jnp.eye(len(cov), dtype=cov.dtype)

    def as_it_is() -> tuple[jax.Array, ...]:
        lower = jnp.linalg.cholesky(cov)
        whitening = jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
        return cov, whitening, 2 * jnp.log(lower.diagonal()).sum(), jnp.zeros_like(cov[0])

    def raised() -> tuple[jax.Array, ...]:
        values, vectors = jnp.linalg.eigh(cov)
        kept = jnp.maximum(values, 1)
        whitening, low = vectors.T / jnp.sqrt(kept)[:, None], (values < 1).astype(cov.dtype)
        extra = (vectors * (kept - values)[None]) @ vectors.T
        return cov + extra, whitening, jnp.log(kept).sum(), low

    # Cholesky's method is faster than eigh and, when the variances differ widely, more accurate.
    return lanes.if_any(~jnp.isfinite(jnp.linalg.cholesky(cov - identity)).all(), raised, as_it_is)


@jax.custom_jvp
def _floored(cov: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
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
    change, root = change * (1 - jnp.outer(low, low)), whitening @ cov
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
    factor: jax.Array
    floor: jax.Array
    shrinkage: Any = 0.0
    priors: Any = None

    def __call__(self, about: jax.Array, moments: Moments) -> Densities:
        """The estimate, from moments about the points `about`."""
        mass, shift, varies = moments.mass, moments.shift, self.factor > 0
        scale = jnp.where(varies, 1 / jnp.where(varies, self.factor, 1), 0)
        weights = mass if self.priors is None else jnp.where(mass > 0, self.priors, 0)
        weights = weights / weights.sum()
        estimate = self._matrices if moments.second.ndim == 3 else self._variances
        cov, whitening, log_det, low = estimate(moments, scale)
        log_peak = safe_log(weights) - (log_det + varies.sum() * math.log(2 * math.pi)) / 2
        gaussians = Gaussians(weights, about + shift * scale[None], cov)
        return Densities(gaussians, self.factor, whitening, log_peak, low | (mass == 0).any())

    def _shrunk(self, cov: jax.Array, target: jax.Array) -> jax.Array:
        return cov + self.shrinkage * (target[None] - cov)

    def _variances(self, moments: Moments, scale: jax.Array) -> tuple[jax.Array, ...]:
        mass, varies = jnp.where(moments.mass > 0, moments.mass, 1), (scale > 0)[None]
        variances = self._shrunk(moments.second / mass[:, None] - moments.shift**2, moments.within)
        if self.form == "spherical":
            variances = variances.sum(axis=1, keepdims=True) / jnp.maximum(varies.sum(), 1)
        low = jnp.any((variances < self.floor[None]) & varies)
        variances = jnp.where(varies, jnp.maximum(variances, self.floor[None]), 1)
        cov = variances * scale[None] ** 2
        cov = cov.max(axis=1) if self.form == "spherical" else cov
        return cov, variances**-0.5, jnp.log(variances).sum(axis=1), low

    def _matrices(self, moments: Moments, scale: jax.Array) -> tuple[jax.Array, ...]:
        mass, varies = moments.mass, scale > 0
        scatter = moments.second - moments.first[:, :, None] * moments.shift[:, None]
        if self.form == "tied":
            scatter, mass = scatter.sum(axis=0, keepdims=True), mass.sum(keepdims=True)
        cov = scatter / jnp.where(mass > 0, mass, 1)[:, None, None]
        cov = self._shrunk(cov, jnp.diag(moments.within))
        unit = jnp.where(varies, jnp.sqrt(self.floor), 1)
        # A constant column gets a stand-in variance of 2, which keeps it off the floor.
        stand_in = 2 * jnp.eye(len(unit), dtype=unit.dtype)[None]
        cov = cov / jnp.outer(unit, unit)[None]
        cov = jnp.where(jnp.outer(varies, varies)[None], cov, stand_in)
        cov, whitening, log_det, low = jax.vmap(_floored)(cov)
        log_det += jnp.where(varies, 2 * jnp.log(unit), -math.log(2)).sum()
        cov = cov * jnp.outer(unit * scale, unit * scale)[None]
        whitening = jnp.broadcast_to(whitening / unit[None, None], moments.second.shape)
        return cov[0] if self.form == "tied" else cov, whitening, log_det, low.sum() > 0
