"""Finite mixtures of any log-likelihoods."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, same_shape
from jaxml._input.domains import as_array, nan_unless, shape_of
from jaxml._math.logits import safe_log
from jaxml._programs import jit


def _stacked(family: Callable[..., Any], y: Any, parameters: dict[str, Any], k: int) -> jax.Array:
    """One family's log-likelihoods under `k` sets of parameters, shape `(..., k)`."""
    varying = {name: as_array(value) for name, value in parameters.items() if shape_of(value)}
    for name, value in varying.items():
        if len(value) != k:
            raise ValueError(
                f"{name} has shape {value.shape} but weights has {k} components; "
                "its first axis must run over them."
            )

    def component(own: dict[str, Any]) -> jax.Array:
        return family(y, **(parameters | own))

    if not is_traced(y, parameters):
        # vmap hides the values from the family's checks, so show them each component first.
        for i in range(k):
            try:
                jax.eval_shape(functools.partial(component, {n: v[i] for n, v in varying.items()}))
            except ValueError as error:
                raise ValueError(f"In component {i}, {error}") from None
    return jax.vmap(component, out_axes=-1, axis_size=k)(varying)


@jit
def _combine(logs: jax.Array, weights: jax.Array) -> jax.Array:
    # Weights multiply rather than enter as logarithms, so a zero weight has a finite gradient.
    shift = jax.lax.stop_gradient(jnp.where(weights > 0, logs, -jnp.inf).max(-1, keepdims=True))
    shift = jnp.where(jnp.isinf(shift), 0, shift)
    # Only a component of zero weight can be far above the shift.
    cap = math.log(jnp.finfo(logs.dtype).max) / 2
    exponent = jnp.where((weights == 0) & (logs - shift > cap), cap, logs - shift)
    shares = weights / weights.sum(axis=-1, keepdims=True)
    return safe_log(jnp.sum(shares * jnp.exp(exponent), axis=-1)) + shift[..., 0]


@matched
def mixture(
    y: ArrayLike,
    weights: ArrayLike,
    components: Callable[..., jax.Array] | Sequence[Callable[[Any], jax.Array]],
    **parameters: ArrayLike,
) -> jax.Array:
    """`log(sum_k weights_k exp(component_k(y)))`.

    Args:
        y: Observations, as the components take them.
        weights: Shape `(k,)`, or `(..., k)` for one set per observation. They are normalised, and
            may hold zeros.
        components: One family, such as `normal`; or `k` functions of `y` alone.
        **parameters: That family's parameters, each with a first axis of length `k`, or a scalar
            that the components share.

    Returns:
        One value per observation.

    Examples:
        >>> from jaxml.likelihoods import laplace, normal
        >>> round(float(mixture(0.5, [0.4, 0, 0.6], normal, loc=[-1, 0, 2], scale=1)), 4)
        -2.0439
        >>> parts = [lambda y: normal(y, 0, 1), lambda y: laplace(y, 0, 10)]
        >>> round(float(mixture(20.0, [0.9, 0.1], parts)), 4)
        -7.2983
    """
    shape = shape_of(weights)
    if not shape:
        raise ValueError("weights must have a last axis of components, but it is a scalar.")
    ok = domains.has_mass("weights", weights)
    if callable(components):
        logs = _stacked(components, y, parameters, shape[-1])
    elif parameters:
        raise ValueError(f"{sorted(parameters)} need one family as components, not a sequence.")
    elif len(components) != shape[-1]:
        raise ValueError(f"weights has shape {shape} but there are {len(components)} components.")
    else:
        each = {f"component {i}": component(y) for i, component in enumerate(components)}
        same_shape(**each)
        logs = jnp.stack(list(each.values()), axis=-1)
    arrays = domains.aligned(**{"the components' log-likelihood": logs, "weights": weights})
    return nan_unless(_combine(*arrays), ok)
