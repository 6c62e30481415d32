"""Losses of a softmax, with written derivatives.

Automatic differentiation gives the likeliest class the gradient `p - 1`, which rounds to 0 when
the prediction is confident. These rules form it from the other classes instead, and cost one pass
over the logits. They are themselves differentiable, to any order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, portable, stop_gradient
from jaxml._math.logits import log_softmax, one_hot, times
from jaxml._math.special import with_slope_of
from jaxml._programs import jit


def _minus(logits: Array, largest: Array) -> Array:
    xp = namespace(logits, largest)
    return xp.where(logits == xp.inf, 0, logits - largest)


def _shifted(logits: Array) -> Array:
    return _minus(logits, jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True))


def _label_parts(logits: Array, labels: Array) -> tuple[Array, Array]:
    xp = namespace(logits, labels)
    chosen = one_hot(labels, logits.shape[-1])
    largest = stop_gradient(logits).max(axis=-1)
    index = xp.clip(labels, 0, logits.shape[-1] - 1)[..., None]
    score = _minus(xp.take_along_axis(logits, index, -1)[..., 0], largest)
    others = xp.exp(xp.where(chosen, -xp.inf, _minus(logits, largest[..., None])))
    rest, mass = others.sum(axis=-1), xp.exp(score)
    slope = xp.where(chosen, -rest[..., None], others) * (1 / (rest + mass))[..., None]
    return xp.log1p(rest + (mass - 1)) - score, slope


@jax.custom_jvp
def _label_loss(logits: Array, labels: Array) -> Array:
    return _label_parts(logits, labels)[0]


@_label_loss.defjvp
def _label_loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, slope = _label_parts(*primals)
    return value, jnp.sum(slope * tangents[0], axis=-1)


@portable
def label_loss(logits: Array, labels: Array) -> Array:
    """`-log_softmax(logits)[labels]`."""
    return _label_loss(logits, labels) if is_traced(logits) else _label_parts(logits, labels)[0]


def _slope(masses: Array, rest: Array, target: Array, total: Any) -> Array:
    """`total * softmax - target`, where the softmax is `masses / (1 + rest)`."""
    return ((masses * total - target) - target * rest[..., None]) * (1 / (1 + rest))[..., None]


def _signed(slope: Array, target: Array) -> Array:
    return jnp.where(target < 0, jnp.nan, slope)


def _row_sums(*arrays: Array) -> Any:
    """Sums over the last axis, as constants. For short rows one shared pass is twice as fast."""
    arrays = jax.lax.stop_gradient(arrays)
    if arrays[0].shape[-1] > 32:
        return [array.sum(axis=-1) for array in arrays]
    zeros = (np.zeros((), arrays[0].dtype),) * len(arrays)
    return jax.lax.reduce(
        arrays, zeros, functools.partial(jax.tree.map, jax.lax.add), (arrays[0].ndim - 1,)
    )


def _cross_entropy_parts(logits: Array, target: Array) -> tuple[Array, Array]:
    shifted = _shifted(logits)
    masses = jnp.exp(shifted)
    leads = jnp.floor(masses)
    weighted = _signed(times(target, shifted), target)
    below, ties, total, distance = _row_sums(masses - leads, leads, target, weighted)
    # The normaliser less 1: the masses below 1, plus 1 for each further class tied for the lead.
    rest = with_slope_of(below + (ties - 1), masses.sum(axis=-1))
    total = with_slope_of(total, target.sum(axis=-1))
    slope = _signed(_slope(masses, rest, target, total[..., None]), target)
    return total * jnp.log1p(rest) - distance, slope


def _kl_parts(logits: Array, target: Array) -> tuple[Array, Array]:
    shifted = _shifted(logits)
    masses = jnp.exp(shifted)
    t = target * (1 / target.sum(axis=-1))[..., None]
    rest = jnp.sum(masses - t, axis=-1)
    slope = _signed(_slope(masses, rest, t, 1), target)
    # Each term is t (u - 1 - log(u)) for u = p / t, so the rounding of u costs little near 1.
    t, masses, shifted, rest = jax.lax.stop_gradient((t, masses, shifted, rest))
    p = masses * (1 / (1 + rest))[..., None]
    usual = p > jnp.finfo(p.dtype).tiny
    u = jnp.where(usual, p / t, t)
    log_u, log_p = jnp.log(u), shifted - jnp.log(1 + rest)[..., None]
    terms = t * jnp.where(usual, u - 1 - log_u, log_u - log_p - 1)
    return jnp.where(t == 0, p, _signed(jnp.maximum(terms, 0), t)).sum(axis=-1), slope


@jax.custom_jvp
def _cross_entropy(logits: Array, target: Array) -> Array:
    """`-sum(target * log_softmax(logits))`, or NaN if a target is negative."""
    return _cross_entropy_parts(logits, target)[0]


@jax.custom_jvp
def _kl(logits: Array, target: Array) -> Array:
    """The KL divergence of the normalised target from the softmax, or NaN if it is negative."""
    return _kl_parts(logits, target)[0]


def _along(slope: Array, tangent: Any) -> Any:
    return 0 if isinstance(tangent, SymbolicZero) else jnp.sum(slope * tangent, axis=-1)


def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    logits, target = primals
    change = _along(_cross_entropy_parts(logits, target)[1], tangents[0])
    if not isinstance(tangents[1], SymbolicZero):
        log_p = log_softmax(logits)
        change -= _along(jnp.where((target == 0) & jnp.isinf(log_p), 0, log_p), tangents[1])
    return _cross_entropy(logits, target), change


def _kl_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    logits, target = primals
    value, change = _kl(logits, target), _along(_kl_parts(logits, target)[1], tangents[0])
    if not isinstance(tangents[1], SymbolicZero):
        total = target.sum(axis=-1, keepdims=True)
        log_t = jnp.log(jnp.where(target == 0, 1, target / total))
        ratio = jnp.where(target == 0, 0, log_t - log_softmax(logits))
        change += _along((ratio - value[..., None]) / total, tangents[1])
    return value, change


_cross_entropy.defjvp(_cross_entropy_jvp, symbolic_zeros=True)
_kl.defjvp(_kl_jvp, symbolic_zeros=True)
target_loss, target_kl = jit(_cross_entropy), jit(_kl)
