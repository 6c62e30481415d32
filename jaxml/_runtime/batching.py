"""How to run a batch on the backend at hand.

On a CPU, factorisations must not be vectorised. jaxlib spreads a batch of them over XLA's own
threads and waits, so as many such batches as there are cores wait for each other for ever.
"""

from collections.abc import Callable
from typing import Any

import jax


def on_cpu() -> bool:
    """Whether JAX computes on a CPU."""
    return jax.default_backend() == "cpu"


def each(function: Callable[[Any], Any], items: Any) -> Any:
    """Maps over the leading axis: in a loop on a CPU, and vectorised elsewhere."""
    return jax.lax.map(function, items) if on_cpu() else jax.vmap(function)(items)


def looped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a caller's `vmap` of a solver into a loop on a CPU."""
    return jax.custom_batching.sequential_vmap(function) if on_cpu() else function
