"""The compiled part of `jm.laplace`: the Hessian at a fit, and all that follows from it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxml._runtime.batching import looped
from jaxml._runtime.data import Data
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.precision import exact_matmul
from jaxml._special import HALF_LOG_TWO_PI
from jaxml.inference._density import CustomDensity, Density, Theta, fitted
from jaxml.inference._linear_density import density_of
from jaxml.model import Bound

# How far, in standard errors, a fit may be from the mode.
_NEAR = 0.1


class Estimates(NamedTuple):
    """See `Laplace`. `jacobian` is the derivative of the user's parameters in working ones."""

    jacobian: Any
    working_cov: Any
    scale: Any
    df: Any
    n: Any
    size: Any
    log_likelihood: Any
    log_evidence: Any


class Soundness(NamedTuple):
    """What the approximation needs to be true, in the order in which to report a failure."""

    same_data: Any
    smooth: Any
    interior: Any
    regular: Any
    spare_rows: Any
    stationary: Any


def _columns(product: Callable[[jax.Array], Any], like: jax.Array) -> Any:
    """A linear function of each axis, a few at a time to bound memory."""
    size = like.size
    batches = -(-size // 16)
    width = -(-size // batches)
    axes = jnp.eye(batches * width, size, dtype=like.dtype).reshape(batches, width, size)
    return jax.lax.map(jax.vmap(product), axes).reshape(batches * width, -1)[:size]


def _derivatives(function: Callable[[jax.Array], Any], point: jax.Array) -> Any:
    """The second result of a function, then the gradient and the Hessian of its first."""
    gradient, product, extra = jax.linearize(jax.grad(function, has_aux=True), point, has_aux=True)
    return extra, gradient, _columns(product, point)


def _invert(hessian: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The inverse, the log-determinant, and whether rounding leaves them two digits."""
    held, size = jax.lax.stop_gradient(hessian), len(hessian)
    unit = jnp.diag(held) ** -0.5
    values, vectors = looped(lambda a: jnp.linalg.eigh(a))(held * unit[:, None] * unit[None])
    root = unit[:, None] * vectors * values[None] ** -0.5
    # This is the identity but for rounding. It carries the derivatives, which `eigh` need not.
    whitened = root.T @ hessian @ root
    inverse = root @ (2 * jnp.eye(size, dtype=root.dtype) - whitened) @ root.T
    log_det = jnp.log(values).sum() - 2 * jnp.log(unit).sum() + (jnp.trace(whitened) - size)
    return (
        (inverse + inverse.T) / 2,
        log_det,
        values[0] > 20 * jnp.finfo(root.dtype).eps * values[-1],
    )


def _has_kink(penalty: Callable[[jax.Array], jax.Array], point: jax.Array, free: Any) -> jax.Array:
    """Whether the penalty's slope jumps at 0: halving a gap there would halve a smooth change."""
    gaps = jnp.array([1e-12, -1e-12, 2e-12, -2e-12], point.dtype)
    slopes = jax.lax.map(lambda gap: jax.grad(penalty)(jnp.where(free, gap, point)), gaps)
    narrow, wide = slopes[0] - slopes[1], slopes[2] - slopes[3]
    visible = narrow > 100 * jnp.finfo(point.dtype).eps * jnp.abs(slopes[0])
    return jnp.any(free & visible & (narrow > 0.9 * wide))


def _flatten(model: Bound, data: Data) -> tuple[Density, jax.Array, Callable[[jax.Array], Theta]]:
    """The density, and the parameters that `model` was bound with as a vector of coordinates."""
    density = density_of(model, data)
    params = model.initial(data, fixed_key())
    return density, *ravel_pytree(density.coordinates(params))


def _row_losses(density: Density, theta: Theta, rows: Data) -> jax.Array:
    return density.losses(theta, rows).reshape(len(rows.weight), -1).sum(axis=1)


@jax.jit
@exact_matmul
def scores(model: Bound, data: Data) -> jax.Array:
    """The gradient of each row's loss in the working coordinates, shape `(coordinates, n)`."""
    density, point, unravel = _flatten(model, data)
    push = jax.linearize(lambda p: _row_losses(density, unravel(p), density.data), point)[1]
    return _columns(push, point)


@functools.partial(jax.jit, static_argnames=("expected", "pearson"))
@exact_matmul
def expand(
    model: Bound, data: Data, reported: Any, scale: Any, expected: bool, pearson: bool
) -> tuple[Estimates, jax.Array, Soundness]:
    """Expands the objective about the parameters that `model` was bound with.

    Args:
        model: A linear or custom model.
        data: The rows that it was fitted to.
        reported: The objective that the fit reported.
        scale: The noise scale, if it is known.
        expected: Whether Fisher's information replaces the loss's Hessian.
        pearson: Whether to estimate the scale.

    Returns:
        The estimates, the inverse Hessian, and whether they hold.
    """
    density, point, unravel = _flatten(model, data)
    theta, weight, eps = unravel(point), data.weight, jnp.finfo(point.dtype).eps
    live, constrained = (ravel_pytree(f(theta))[0] for f in (density.live, density.constrained))

    def loss(point: jax.Array, rows: Data = density.data) -> tuple[jax.Array, jax.Array]:
        losses = density.losses(unravel(point), rows)
        return jnp.tensordot(weight, losses, 1).sum(), losses

    def penalty(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (density.penalty(unravel(point)),) * 2

    losses, gradient, information = _derivatives(loss, point)
    if expected:
        information = _derivatives(functools.partial(loss, rows=density.expected(theta)), point)[2]
    prior, pull, stiffness = _derivatives(penalty, point)
    gradient, hessian = gradient + pull, information + stiffness + jnp.diag(~live)
    inverse, log_det, regular = _invert(hessian)
    inverse = jnp.where(live[:, None] & live[None], inverse, 0)

    # A prior leaves fewer parameters to the data: the trace of the hat matrix.
    size = live.sum() - jnp.sum(inverse * stiffness)
    n = weight.sum() * density.per_row
    df = n - size / scale.size
    if pearson:
        scale = jnp.sqrt(jnp.tensordot(weight, density.pearson(theta), 1) / df)
    spread = ravel_pytree(density.spread(scale, theta))[0]
    likelihood = density.log_likelihood(theta, scale, losses)
    volume = jnp.sum(jnp.where(live, HALF_LOG_TWO_PI + jnp.log(spread), 0)) - log_det / 2
    evidence = likelihood + density.log_prior(theta, scale) + density.log_jacobian(theta) + volume
    if pearson and density.noise == "normal":
        likelihood = density.log_likelihood(theta, scale * jnp.sqrt(df / n), losses)
    user = jax.linearize(lambda p: ravel_pytree(fitted(density.params(unravel(p))))[0], point)[1]
    cov = inverse * spread[:, None] * spread[None]
    estimates = Estimates(_columns(user, point).T, cov, scale, df, n, size, likelihood, evidence)

    rounding = jnp.sum(jnp.diag(hessian) * (100 * eps * point) ** 2)
    gap = jnp.tensordot(weight, losses, 1).sum() + prior - density.factor * reported
    bulk = jnp.tensordot(weight, jnp.abs(losses), 1).sum() + jnp.abs(prior)
    custom = isinstance(density, CustomDensity)
    # Towards a bound, Newton's step in a logarithm stays near 1 however flat it gets.
    sliding = constrained & (jnp.abs(gradient) >= jnp.abs(jnp.diag(hessian)) / 2)
    # A loss that is no likelihood has units of its own: those of a typical row's loss.
    unit = bulk / n if density.noise == "none" else jnp.max(scale) ** 2
    soundness = Soundness(
        ~(jnp.abs(gap) > bulk / 50 + jnp.abs(rounding)),
        ~_has_kink(lambda p: penalty(p)[0], point, ~constrained) if custom else True,
        ~sliding.any() & jnp.isfinite(point).all(),
        regular,
        (df > 1e-3) | (not pearson),
        gradient @ inverse @ gradient <= _NEAR**2 * unit + rounding,
    )
    return estimates, inverse, soundness
