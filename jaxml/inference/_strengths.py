"""The strengths of a formula's random effects and smooths, as numbers to sample.

The coefficients are sampled under the fitted prior, and then stretched to the sampled one, which
is the non-centred form. An effect's typical size over the noise scale is half-Cauchy, and its
correlation matrix is uniform.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._math.arrays import Array
from jaxml.penalties._effects import Effect, Effects

# Chains start with no effect's typical size below this share of the noise.
_LEAST_SIZE = 0.1


def _pairs(effect: Effect) -> tuple[np.ndarray, np.ndarray]:
    return np.tril_indices(len(effect.span.columns), -1)


def _sizes(effect: Effect) -> Array:
    """How large a draw of standard deviation 1 is, in a typical row's linear predictor."""
    return effect.squares.sum(axis=0) ** 0.5


def strength_names(effects: Effects) -> list[str]:
    """One for each number that `stretched` reports."""
    found = []
    for span in (effect.span for effect in effects.each):
        labels = (
            [span.name] if span.smooth else [f"{column}|{span.name}" for column in span.columns]
        )
        found += [f"sd({label})" for label in labels]
        found += [
            f"correlation({labels[b]}, {labels[a]})"
            for a, b in zip(*np.tril_indices(len(labels), -1), strict=True)
        ]
    return found


def first_strengths(effects: Effects) -> np.ndarray:
    """Free numbers near the fitted strengths."""
    parts = []
    for effect in effects.each:
        covariance, sizes = effect.factor @ effect.factor.T, _sizes(effect)
        covariance = covariance + np.diag((_LEAST_SIZE / sizes) ** 2)
        lower = np.linalg.cholesky(covariance)
        parts += [
            np.log(covariance.diagonal() ** 0.5 * sizes),
            (lower / lower.diagonal()[:, None])[_pairs(effect)],
        ]
    return np.concatenate(parts)


def stretched(
    effects: Effects, free: Array, coef: jax.Array, scale: Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The coefficients at some strengths, the strengths as users read them, and their prior."""
    reported, prior, numbers = [], jnp.zeros((), coef.dtype), iter(free)
    for effect in effects.each:
        index, pairs, width = effect.span.index, _pairs(effect), len(effect.span.columns)
        logs, slants = (
            jnp.array([*itertools.islice(numbers, k)], coef.dtype) for k in (width, len(pairs[0]))
        )
        lower = jnp.eye(width, dtype=coef.dtype).at[pairs].set(slants)
        norms, spread = jnp.linalg.norm(lower, axis=1), jnp.exp(logs) / _sizes(effect)
        lower = lower / norms[:, None]
        change = spread[:, None] * lower @ jnp.linalg.inv(effect.factor)
        draws = jnp.einsum(
            "ab,lb...->la...",
            change,
            coef[index[0, 0] : index[-1, -1] + 1].reshape(*index.shape, -1),
        )
        coef = coef.at[index[0, 0] : index[-1, -1] + 1].set(draws.reshape(-1, *coef.shape[1:]))
        reported += [
            scale * (jnp.exp(logs) if effect.span.smooth else spread),
            (lower @ lower.T)[pairs],
        ]
        prior += (logs - jnp.logaddexp(0, 2 * logs) - (width + 1) * jnp.log(norms)).sum()
    return coef, jnp.concatenate(reported), prior
