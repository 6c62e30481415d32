"""Divergences as sums of terms that are never negative, from differences formed exactly."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxml._math.arrays import Array
from jaxml._math.covariance import whiten
from jaxml._math.logits import below_top, log_softmax, safe_log
from jaxml._math.special import divergence, high_bits, log_ratio
from jaxml._programs import jit


def _sum(values: Array) -> Array:
    return values.sum(axis=-1, keepdims=True)


def _shares(mass: Array) -> Array:
    unit = stop_gradient(_sum(mass))  # The derivative of a quotient squares its divisor.
    return mass / unit / (_sum(mass) / unit)


@jit(static="logits")
def normalised(values: Array, logits: bool = False) -> tuple[Array, Array]:
    """Probabilities and their logarithms, accurate even for a probability that rounds to 1."""
    if logits:
        log_p = log_softmax(values)
        return jnp.exp(log_p), log_p
    p = _shares(values)
    top, _ = below_top(p)
    return p, jnp.where(top, jnp.log1p(-_sum(jnp.where(top, 0, p))), safe_log(p))


class Pair(NamedTuple):
    """Two distributions, their logarithms, and `p - q` to full relative accuracy."""

    p: Array
    q: Array
    log_p: Array
    log_q: Array
    gap: Array


def _compare_masses(a: Array, b: Array) -> Pair:
    # Normalising would round each probability by more than a small gap. So scale b by a short
    # constant, which is exact, subtract, and then remove what remains of the unequal totals.
    scale, high = high_bits(_sum(a) / _sum(b)), high_bits(b)
    rough = (a - scale * high) - scale * (b - high)
    p, q = _shares(a), _shares(b)
    unit = stop_gradient(_sum(a))
    gap = (rough - q * _sum(rough)) / unit / (_sum(a) / unit)
    return Pair(p, q, safe_log(p), safe_log(q), gap)


def _compare_logits(a: Array, b: Array) -> Pair:
    log_p, log_q = log_softmax(a), log_softmax(b)
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    # Where the logits moved little, rough is p - q exp(c) for a constant c, without cancellation.
    top, _ = below_top(a)
    finite = jnp.isfinite(a) & jnp.isfinite(b)
    a, b = jnp.where(finite, a, 0), jnp.where(finite, b, 0)
    # A common offset would round a - b, so it is removed from each half of the digits in turn.
    halves = high_bits(a) - high_bits(b), (a - high_bits(a)) - (b - high_bits(b))
    coarse, fine = (half - stop_gradient(_sum(jnp.where(top, half, 0))) for half in halves)
    moved = coarse + fine
    close = jnp.all((jnp.abs(moved) < 1) & finite | (p + q == 0), axis=-1, keepdims=True)
    rough = q * jnp.expm1(jnp.where(jnp.abs(moved) < 1, moved, 0))
    gap = jnp.where(close, (rough - q * _sum(rough)) / (1 + _sum(rough)), p - q)
    return Pair(p, q, log_p, log_q, gap)


@jit(static="logits")
def kl(a: Array, b: Array, logits: bool) -> Array:
    """The Kullback-Leibler divergence of logits or of masses, along the last axis."""
    pair = _compare_logits(a, b) if logits else _compare_masses(a, b)
    ratio = jnp.where(jnp.isneginf(pair.log_p), -jnp.inf, pair.log_p - pair.log_q)
    # The test catches a p that has underflowed, though its logit allows the outcome.
    terms = jnp.where(jnp.isposinf(ratio), jnp.inf, divergence(pair.p, pair.gap, ratio))
    return terms.sum(axis=-1)


@jit(static="logits")
def js(a: Array, b: Array, logits: bool) -> Array:
    """The Jensen-Shannon divergence of logits or of masses, along the last axis."""
    pair = _compare_logits(a, b) if logits else _compare_masses(a, b)
    both, gaps = jnp.stack([pair.p, pair.q]), jnp.stack([pair.gap, -pair.gap])
    log_middle = safe_log(jnp.maximum((pair.p + pair.q) / 2, jnp.finfo(both.dtype).tiny))
    return divergence(both, gaps / 2, log_ratio(both, log_middle[None])).sum((0, -1)) / 2


@jit
def dependence(table: Array) -> Array:
    """The mutual information of a table on the last two axes."""
    table = table / stop_gradient(table.sum((-2, -1), keepdims=True))
    p = table / table.sum((-2, -1), keepdims=True)
    rows, columns = p.sum(-1, keepdims=True), p.sum(-2, keepdims=True)
    ratio = log_ratio(p, safe_log(rows) + safe_log(columns))
    return divergence(p, p - rows * columns, ratio).sum((-2, -1))


def _scale_term(p: Array, q: Array) -> Array:
    """`r - 1 - log(r)`, where `r = (p / q)**2`."""
    gap = ((q - p) / q) * ((q + p) / q)
    return divergence(jnp.ones_like(gap), gap, 2 * (jnp.log(q) - jnp.log(p)))


@jit
def normal_kl(loc_p: Array, p: Array, loc_q: Array, q: Array) -> Array:
    """The KL divergence of normals with standard deviations `p` and `q`."""
    return (_scale_term(p, q) + jnp.square((loc_p - loc_q) / q)) / 2


@jit
def gaussian_kl(shift: Array, lower_p: Array, lower_q: Array) -> Array:
    """The KL divergence of Gaussians, from the gap in their means and their Cholesky factors."""
    lower_p, lower_q = jnp.broadcast_arrays(lower_p, lower_q)
    relative = jax.scipy.linalg.solve_triangular(lower_q, lower_p - lower_q, lower=True)
    scales = _scale_term(*(each.diagonal(axis1=-2, axis2=-1) for each in (lower_p, lower_q)))
    spread = scales.sum(-1) + jnp.square(jnp.tril(relative, -1)).sum((-2, -1))
    return (spread + jnp.square(whiten(lower_q, shift)).sum(-1)) / 2
