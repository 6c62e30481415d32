"""Refuses a preprocessor that would learn from the rows that only pad a fold."""

import jax
import jax.numpy as jnp

from jaxml._data.inputs import Inputs
from jaxml._programs import jit
from jaxml._programs.staging import Staged
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import agree, host, take

# Rows of weight 0 add exact zeros, so only a step that sorts its rows should differ at all.
_ROUNDING = 1e-4


def require_weights_used(learn: Staged, inputs: Inputs) -> None:
    """Gives half the rows weight 0, and requires that what they hold changes nothing."""
    unmoved = host(_ignores_padding(*to_device((learn, inputs.x, inputs.weight))))
    if not inputs.holds(unmoved):
        raise ValueError(
            "preprocess learns from rows of weight 0, which only pad a fold. Its fit(x, weight) "
            "must use the weights, as jnp.average(x, 0, weight) does."
        )


@jit
def _ignores_padding(learn: Staged, x: jax.Array, weight: jax.Array) -> jax.Array:
    learn, x, weight = jax.lax.stop_gradient((learn, x, weight))
    n, counts = len(weight), weight > 0
    order = jax.random.permutation(fixed_key(), n)
    halves = jnp.zeros(n, int).at[order].set(jnp.cumsum(counts[order]) % 2)
    sizes = sum(leaf.reshape(n, -1).sum(axis=1, dtype=weight.dtype) for leaf in jax.tree.leaves(x))

    def of_half(half: jax.Array) -> jax.Array:
        kept = counts & (halves == half)
        least = jnp.argmin(jnp.where(kept, sizes, jnp.inf))
        varied = jnp.flatnonzero(kept, size=n)[jnp.cumsum(~kept) % jnp.maximum(kept.sum(), 1)]
        one, other = (
            learn(take(x, rows), jnp.where(kept, weight, 0))
            for rows in (jnp.where(kept, jnp.arange(n), padding) for padding in (least, varied))
        )
        return agree(one, other, _ROUNDING) | ~kept.any()

    return jax.lax.map(of_half, jnp.arange(2)).all()
