"""Log-probabilities from logits, accurate in value and derivatives for confident predictions."""

import jax
import jax.numpy as jnp

from jaxml._programs import jit


def times(weight: jax.Array, value: jax.Array) -> jax.Array:
    """`weight * value`, with `0 * inf = 0` in the value and its derivatives."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def safe_log(x: jax.Array) -> jax.Array:
    """`log(x)`, with derivative 0 instead of infinity at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def softplus(x: jax.Array) -> jax.Array:
    """`log(1 + exp(x))`. Unlike JAX's, its second derivative survives at large `x`."""
    return jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def below_top(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Marks one largest logit in each row, and subtracts it from the row."""
    index = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    top = index == jax.lax.argmax(logits, logits.ndim - 1, jnp.int32)[..., None]
    largest = jnp.sum(jnp.where(top, logits, 0), axis=-1, keepdims=True)
    return top, jnp.where(top, 0, logits - largest)


@jit
def log_softmax(logits: jax.Array) -> jax.Array:
    """Log-probabilities along the last axis.

    The largest class contributes exactly 1 to the normaliser. Leaving it out of the sum and using
    `log1p` keeps the others, which `jax.nn.log_softmax` rounds away past a margin of 17.
    """
    top, shifted = below_top(logits)
    others = jnp.sum(jnp.where(top, 0, jnp.exp(shifted)), axis=-1, keepdims=True)
    return shifted - jnp.log1p(others)


@jit
def binary_loss(logits: jax.Array, ones: jax.Array, zeros: jax.Array) -> jax.Array:
    """`-ones * log(p) - zeros * log(1 - p)`, where `p = sigmoid(logits)`."""
    margin = jnp.where(logits > 0, logits, -logits)
    wrong = jnp.where(logits > 0, zeros, ones)
    return (ones + zeros) * jnp.log1p(jnp.exp(-margin)) + times(wrong, margin)
