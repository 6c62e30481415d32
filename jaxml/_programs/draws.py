"""64-bit random draws that agree with the 32-bit ones of the same key, to float32's precision."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._programs import jaxprs

# The name of a `jit` whose draws are left alone.
VERBATIM = "verbatim_draw"


def is_wide(eqn: Any) -> bool:
    """Whether an equation is a 64-bit draw."""
    sampler = eqn.primitive.name in ("random_bits", "random_gamma")
    return (sampler and eqn.outvars[0].aval.dtype.itemsize == 8) or is_wide_randint(eqn)


def is_wide_randint(eqn: Any) -> bool:
    """`randint` reads the low bits of its draws, where every other sampler reads the high ones."""
    single = eqn.params.get("name") == "_randint" and not eqn.invars[0].aval.shape
    return single and eqn.outvars[0].aval.dtype == np.int64


def bits(eqn: Any, args: Sequence[Any], wide: Sequence[Any]) -> list[Any]:
    """Random bits that lead with those of the 32-bit draw."""
    narrow = jax.tree.leaves(eqn.primitive.bind(*args, **eqn.params | {"bit_width": 32}))
    streams = zip(narrow, wide, strict=True)
    return [high.astype(np.uint64) << 32 | low & 0xFFFFFFFF for high, low in streams]


def gamma(eqn: Any, args: Sequence[Any], wide: jax.Array) -> jax.Array:
    """The float32 draws, for the shapes at which they neither underflow nor round too coarsely."""
    key, shape, *rest = args
    narrow = eqn.primitive.bind(key, shape.astype(np.float32), *rest, **eqn.params)
    least = 1e-3 if eqn.params["log_space"] else 0.25
    return jnp.where((shape >= least) & (shape <= 1e5), narrow.astype(wide.dtype), wide)


def integers(args: Sequence[Any], wide: jax.Array) -> jax.Array:
    """The 32-bit draws of `randint`, wherever its range allows."""
    (key, *ends), limits = args, np.iinfo(np.int32)
    low, high = (jnp.broadcast_to(end, wide.shape) for end in ends)
    narrow = jax.random.randint(key, wide.shape, low, high, np.int32)
    return jnp.where((low >= limits.min) & (high <= limits.max), narrow, wide)


def with_verbatim_draws(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays, whose random draws stay as JAX makes them."""

    def seal(eqn: Any, parent: Any) -> Any:
        if not is_wide(eqn):
            return None
        draw = jaxprs.as_function(jaxprs.alone(eqn, parent))
        draw.__name__ = VERBATIM
        return jaxprs.as_jit(draw, eqn.invars, eqn.outvars)

    return jaxprs.rewriting(function, seal)
