"""Entropies and divergences of discrete distributions, and the KL divergence of Gaussians.

A distribution lies along the last axis and is normalised first, so counts serve as well as
probabilities. With `logits=True` the arguments are logits, which may hold `-inf`. Results are in
nats, or in bits with `unit="bits"`. `0 log(0)` is 0, and is given a finite derivative so that
gradients pass through a softmax with a class ruled out.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import contrasted, one_of
from jaxml._input.domains import FINITE, POSITIVE, aligned, floats, nan_unless, shape_of
from jaxml._math import divergences
from jaxml._math.arrays import Array
from jaxml._math.covariance import read_gaussians
from jaxml._math.logits import log_softmax, safe_log, times

__all__ = [
    "conditional_entropy",
    "cross_entropy",
    "entropy",
    "js_divergence",
    "kl_divergence",
    "multivariate_normal_kl",
    "mutual_information",
    "normal_kl",
    "self_information",
]

Unit = Literal["nats", "bits"]


def _result(nats: Array, unit: Unit, *ok: Any) -> jax.Array:
    one_of("unit", unit, ("nats", "bits"))
    return nan_unless(domains.on_device(nats if unit == "nats" else nats / math.log(2)), *ok)


def _distributions(logits: bool, **given: ArrayLike) -> tuple[list[jax.Array], list[Any]]:
    """Float arrays of one shape, and for each where its traced values are good."""
    shapes = {name: shape_of(values) for name, values in given.items()}
    outcomes = {shape[-1:] for shape in shapes.values()}
    if len(outcomes) > 1 or outcomes & {(), (0,)}:
        rule = "distributions need the same outcomes along a last axis"
        raise ValueError(f"{contrasted(shapes)}; {rule}.")
    if logits:
        domains.no_nan(**given)
        possible = domains.Domain("be above -inf", lambda v: v > -math.inf)
        ok = [
            possible(f"the largest of {n}", domains.as_array(v).max(-1)) for n, v in given.items()
        ]
    else:
        ok = [domains.has_mass(name, values) for name, values in given.items()]
    return jnp.broadcast_arrays(*aligned(**given)), ok


@matched
def self_information(p: ArrayLike, *, logits: bool = False, unit: Unit = "nats") -> jax.Array:
    """`-log(p)`, the surprise of each event.

    The events need not be the outcomes of one distribution, so probabilities are not normalised.

    Args:
        p: Probabilities between 0 and 1, any shape; or logits of shape `(..., outcomes)`.
        logits: Whether `p` holds logits.
        unit: `"nats"` or `"bits"`.

    Returns:
        One value per element.

    Examples:
        >>> self_information([0.5, 0.25], unit="bits").round(4).tolist()
        [1.0, 2.0]
    """
    if not logits:
        return _result(-safe_log(floats(p)[0]), unit, domains.PROBABILITY("p", p))
    (values,), (ok,) = _distributions(logits, p=p)
    return _result(-log_softmax(values), unit, ok if ok is True else ok[..., None])


@matched
def entropy(p: ArrayLike, *, logits: bool = False, unit: Unit = "nats") -> jax.Array:
    """`-sum(p log(p))`.

    Args:
        p: Shape `(..., outcomes)`.
        logits: Whether `p` holds logits.
        unit: `"nats"` or `"bits"`.

    Returns:
        Shape `(...)`.

    Examples:
        >>> round(float(entropy([1, 1, 0, 2], unit="bits")), 4)
        1.5
    """
    (values,), ok = _distributions(logits, p=p)
    p, log_p = divergences.normalised(values, logits)
    return _result(times(p, -log_p).sum(axis=-1), unit, *ok)


@matched
def cross_entropy(
    p: ArrayLike, q: ArrayLike, *, logits: bool = False, unit: Unit = "nats"
) -> jax.Array:
    """`-sum(p log(q))`.

    Args:
        p: The true distribution, shape `(..., outcomes)`.
        q: Its approximation, shape `(outcomes,)` or `(..., outcomes)`.
        logits: Whether both hold logits.
        unit: `"nats"` or `"bits"`.

    Returns:
        Shape `(...)`; infinite where `q` rules out what `p` allows.

    Examples:
        >>> round(float(cross_entropy([1, 0], [0.25, 0.75], unit="bits")), 4)
        2.0
    """
    arrays, ok = _distributions(logits, p=p, q=q)
    (p, log_p), (_, log_q) = (divergences.normalised(values, logits) for values in arrays)
    terms = jnp.where(jnp.isneginf(log_q) & (log_p > -jnp.inf), jnp.inf, times(p, -log_q))
    return _result(terms.sum(axis=-1), unit, *ok)


@matched
def kl_divergence(
    p: ArrayLike, q: ArrayLike, *, logits: bool = False, unit: Unit = "nats"
) -> jax.Array:
    """`sum(p log(p / q))` along the last axis: infinite where `q` rules out what `p` allows.

    Summed as written, as Optax does, the terms cancel for close distributions and the total is
    often negative. Here each term is `p log(p / q) - p + q`, which never is.

    Args:
        p: The true distribution, shape `(..., outcomes)`.
        q: Its approximation, shape `(outcomes,)` or `(..., outcomes)`.
        logits: Whether both hold logits.
        unit: `"nats"` or `"bits"`.

    Examples:
        >>> round(float(kl_divergence([0.25, 0, 0.75], [0.5, 0, 0.5])), 5)
        0.13081
    """
    arrays, ok = _distributions(logits, p=p, q=q)
    return _result(divergences.kl(*arrays, logits), unit, *ok)


@matched
def js_divergence(
    p: ArrayLike, q: ArrayLike, *, logits: bool = False, unit: Unit = "nats"
) -> jax.Array:
    """`(KL(p, m) + KL(q, m)) / 2`, where `m = (p + q) / 2`: symmetric, and at most one bit.

    SciPy's `jensenshannon` is its square root.

    Args:
        p: One distribution, shape `(..., outcomes)`.
        q: The other, shape `(outcomes,)` or `(..., outcomes)`.
        logits: Whether both hold logits.
        unit: `"nats"` or `"bits"`.

    Examples:
        >>> round(float(js_divergence([1, 0], [0, 1], unit="bits")), 4)
        1.0
    """
    arrays, ok = _distributions(logits, p=p, q=q)
    return _result(divergences.js(*arrays, logits), unit, *ok)


def _table(joint: ArrayLike) -> tuple[jax.Array, Any]:
    if len(shape_of(joint)) < 2:
        raise ValueError(f"joint must be a table, (..., x, y), but has shape {shape_of(joint)}.")
    return floats(joint)[0], domains.has_mass("joint", joint, (-2, -1))


@matched
def conditional_entropy(joint: ArrayLike, *, unit: Unit = "nats") -> jax.Array:
    """`H(Y | X) = -sum(p(x, y) log(p(y | x)))`: of the column, given the row.

    Args:
        joint: Probabilities or counts, shape `(..., x, y)`.
        unit: `"nats"` or `"bits"`.

    Returns:
        Shape `(...)`.

    Examples:
        >>> round(float(conditional_entropy([[1, 1], [2, 0]], unit="bits")), 4)
        0.5
    """
    table, ok = _table(joint)
    _, log_p = divergences.normalised(jnp.where(table.sum(-1, keepdims=True) == 0, 1, table))
    return _result(times(table, -log_p).sum((-2, -1)) / table.sum((-2, -1)), unit, ok)


@matched
def mutual_information(joint: ArrayLike, *, unit: Unit = "nats") -> jax.Array:
    """`sum(p(x, y) log(p(x, y) / (p(x) p(y))))` over the last two axes, which is never negative.

    Args:
        joint: Probabilities or counts, shape `(..., x, y)`.
        unit: `"nats"` or `"bits"`.

    Examples:
        >>> round(float(mutual_information([[5, 0], [0, 5]], unit="bits")), 4)
        1.0
    """
    table, ok = _table(joint)
    return _result(divergences.dependence(table), unit, ok)


@matched
def normal_kl(
    loc_p: ArrayLike,
    scale_p: ArrayLike,
    loc_q: ArrayLike,
    scale_q: ArrayLike,
    *,
    unit: Unit = "nats",
) -> jax.Array:
    """`KL(p, q)` of normals: `log(s_q / s_p) + (s_p**2 + (m_p - m_q)**2) / (2 s_q**2) - 1 / 2`.

    Args:
        loc_p: The mean `m_p`. All four are scalars or share a shape.
        scale_p: The standard deviation `s_p`, positive.
        loc_q: The mean `m_q`.
        scale_q: The standard deviation `s_q`, positive.
        unit: `"nats"` or `"bits"`.

    Returns:
        One value per element. Their sum is the KL of Gaussians with diagonal covariances.

    Examples:
        >>> float(normal_kl(1.0, 1.0, 0.0, 1.0))
        0.5
    """
    locs = FINITE("loc_p", loc_p), FINITE("loc_q", loc_q)
    scales = POSITIVE("scale_p", scale_p), POSITIVE("scale_q", scale_q)
    arrays = aligned(loc_p=loc_p, scale_p=scale_p, loc_q=loc_q, scale_q=scale_q)
    return _result(divergences.normal_kl(*arrays), unit, *locs, *scales)


@matched
def multivariate_normal_kl(
    loc_p: ArrayLike, cov_p: ArrayLike, loc_q: ArrayLike, cov_q: ArrayLike, *, unit: Unit = "nats"
) -> jax.Array:
    """`KL(p, q)` of Gaussians: `(trace(A) - d - log(det(A)) + m @ inv(cov_q) @ m) / 2`.

    Here `A = inv(cov_q) @ cov_p` and `m = loc_p - loc_q`. The result is never negative.

    Args:
        loc_p: Shape `(..., d)`.
        cov_p: Symmetric and positive definite, shape `(..., d, d)`.
        loc_q: Shape `(..., d)`.
        cov_q: Symmetric and positive definite, shape `(..., d, d)`.
        unit: `"nats"` or `"bits"`.

    Returns:
        Shape `(...)`.

    Examples:
        >>> float(multivariate_normal_kl([1, 1], jnp.eye(2), [0, 0], jnp.eye(2)))
        1.0
    """
    locs, covs = {"loc_p": loc_p, "loc_q": loc_q}, {"cov_p": cov_p, "cov_q": cov_q}
    (loc_p, loc_q), lowers, ok = read_gaussians(locs, covs)
    return _result(divergences.gaussian_kl(loc_p - loc_q, *lowers), unit, *ok)
