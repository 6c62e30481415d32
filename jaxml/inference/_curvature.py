"""The compiled part of `jm.laplace`: the Hessian at a fit, and all that follows from it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxml._core.contracts import Bound
from jaxml._data.rows import Data
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._programs import jit
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.precision import exact_matmul
from jaxml.inference._density import CustomDensity, Density, Theta, fitted
from jaxml.inference._inverse import Inverse, NullSpace, invert
from jaxml.inference._linear_density import density_of

# How far, in standard errors, a fit may be from the mode.
_NEAR = 0.1
# Where the objective meets a bound as the distance to the power `p`, Newton's step in the logarithm
# of that distance is `1 / p`, however flat it has become. At a mode inside, the step vanishes.
_SLIDE = 0.1


class Estimates(NamedTuple):
    """See `Laplace`.

    Attributes:
        jacobian: The derivative of the user's parameters in working ones.
        working_cov: Finite, but meaningless for anything that `null_space` moves.
        determined: Which of the user's parameters have an error.
        constants: As in `Density`.
    """

    jacobian: Any
    working_cov: Any
    scale: Any
    df: Any
    n: Any
    size: Any
    log_likelihood: Any
    log_evidence: Any
    determined: Any
    null_space: NullSpace
    constants: Any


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


def _on_edge(inverse: Inverse, gradient: jax.Array, hessian: jax.Array, unit: jax.Array) -> Any:
    """Which coordinates, if they are logarithms or log-odds, stand for a value on its bound."""
    variance, slope = jnp.abs(jnp.diag(inverse.matrix)), jnp.abs(gradient)
    step = jnp.fmax(jnp.abs(inverse.matrix @ gradient), slope * variance)
    sliding = (step > _SLIDE) | (slope > _SLIDE * jnp.abs(jnp.diag(hessian)))
    # So near to the bound, in standard errors, that the gradient is all rounding.
    return sliding | (jnp.finfo(gradient.dtype).eps * variance * unit > 1)


def _has_kink(penalty: Callable[[jax.Array], jax.Array], point: jax.Array, free: Any) -> jax.Array:
    """Whether the penalty's slope jumps at 0: halving a gap there would halve a smooth change."""
    gaps = jnp.array([1e-12, -1e-12, 2e-12, -2e-12], point.dtype)
    slopes = jax.lax.map(lambda gap: jax.grad(penalty)(jnp.where(free, gap, point)), gaps)
    narrow, wide = slopes[0] - slopes[1], slopes[2] - slopes[3]
    visible = narrow > 100 * jnp.finfo(point.dtype).eps * jnp.abs(slopes[0])
    return jnp.any(free & visible & (narrow > 0.9 * wide))


def _flatten(
    model: Bound, data: Data, weight_kind: str = "frequency"
) -> tuple[Density, jax.Array, Callable[[jax.Array], Theta]]:
    """The density, and the parameters that `model` was bound with as a vector of coordinates."""
    params = model.initial(data, fixed_key())
    density = density_of(model, data, weight_kind).at(params)
    return density, *ravel_pytree(density.coordinates(params))


def _row_losses(density: Density, theta: Theta, rows: Data) -> jax.Array:
    return density.losses(theta, rows).reshape(len(rows.weight), -1).sum(axis=1)


@jit
@exact_matmul
def scores(model: Bound, data: Data) -> jax.Array:
    """The gradient of each row's loss in the working coordinates, shape `(coordinates, n)`."""
    density, point, unravel = _flatten(model, data)
    push = jax.linearize(lambda p: _row_losses(density, unravel(p), density.data), point)[1]
    return _columns(push, point)


@jit(static=("weight_kind", "expected", "pearson"))
@exact_matmul
def expand(
    model: Bound,
    data: Data,
    reported: Any,
    scale: Any,
    rank: Any,
    weight_kind: str,
    expected: bool,
    pearson: bool,
) -> tuple[Estimates, jax.Array, Soundness]:
    """Expands the objective about the parameters that `model` was bound with.

    Args:
        model: A linear or custom model.
        data: The rows that it was fitted to.
        reported: The objective that the fit reported.
        scale: The noise scale, if it is known.
        rank: The rank that the fit reported, or None.
        weight_kind: What the weights mean.
        expected: Whether Fisher's information replaces the loss's Hessian.
        pearson: Whether to estimate the scale.

    Returns:
        The estimates, the inverse Hessian, and whether they hold.
    """
    density, point, unravel = _flatten(model, data, weight_kind)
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
    gradient, hessian = gradient + pull, information + stiffness
    bulk = jnp.tensordot(weight, jnp.abs(losses), 1).sum() + jnp.abs(prior)
    custom = isinstance(density, CustomDensity)
    idle, unused = ~live, jnp.array(True)
    if custom:
        # A parameter that the model ignores, unlike one at a bound or a kink, is flat far away too.
        idle = (gradient == 0) & (hessian == 0).all(axis=0)
        shift = jnp.sqrt(jnp.arange(2, point.size + 2, dtype=point.dtype)) % 1 + 0.3
        moved = jnp.where(idle, jnp.where(constrained, 0, point * (1 + shift)) + shift, point)
        change = jnp.tensordot(weight, jnp.abs(loss(moved)[1] - losses), 1).sum()
        change += jnp.abs(penalty(moved)[0] - prior)
        unused = ~idle.any() | (change <= 10 * eps * bulk)
    inverse = invert(hessian, gradient, point, ~idle, density.nullity(theta, rank))

    # A prior leaves fewer parameters to the data: the trace of the hat matrix.
    size, n = inverse.rank - jnp.sum(inverse.matrix * stiffness), density.n
    df = n - size / scale.size
    # Survey weights are in any units, and say nothing of a row's variance.
    typical = weight.sum() * density.per_row / n if weight_kind == "sampling" else 1
    if pearson:
        scale = jnp.sqrt(jnp.tensordot(weight, density.pearson(theta), 1) / (typical * df))
    spread = ravel_pytree(density.spread(scale, theta))[0]
    likelihood = density.log_likelihood(theta, scale, losses)
    volume = jnp.sum(jnp.where(idle, 0, HALF_LOG_TWO_PI + jnp.log(spread))) - inverse.log_det / 2
    evidence = likelihood + density.log_prior(theta, scale) + density.log_jacobian(theta) + volume
    if pearson and density.noise == "normal":
        likelihood = density.log_likelihood(theta, scale * jnp.sqrt(df / n), losses)
    user = jax.linearize(lambda p: ravel_pytree(fitted(density.params(unravel(p))))[0], point)[1]
    slopes, cov = _columns(user, point), inverse.matrix * spread[:, None] * spread[None]
    determined = ~(inverse.null_space.moves(slopes) | density.undetermined())
    numbers = scale, df, n, size, likelihood, evidence
    estimates = Estimates(
        slopes.T, cov, *numbers, determined, inverse.null_space, density.constants
    )

    rounding = jnp.sum(jnp.diag(hessian) * (100 * eps * point) ** 2)
    gap = jnp.tensordot(weight, losses, 1).sum() + prior - density.factor * reported
    # A loss that is not known to be a likelihood has units of its own: a typical row's loss.
    unit = bulk / n if density.noise in ("none", "unknown") else typical * jnp.max(scale) ** 2
    edge = jnp.where(
        idle, ~unused, _on_edge(inverse, gradient, hessian, jnp.minimum(unit, bulk / n))
    )
    soundness = Soundness(
        ~(jnp.abs(gap) > bulk / 50 + jnp.abs(rounding)),
        ~_has_kink(lambda p: penalty(p)[0], point, ~constrained) if custom else True,
        ~(constrained & edge).any() & jnp.isfinite(point).all(),
        inverse.regular & unused & ~(constrained & inverse.entangled).any(),
        (df > 1e-3) | (not pearson),
        inverse.decrement <= _NEAR**2 * unit + rounding,
    )
    return estimates, inverse.matrix, soundness
