"""Finite mixtures of any log-likelihoods."""

import functools
import math
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, same_shape
from jaxml._input.domains import as_array, nan_unless, shape_of
from jaxml._math.arrays import Array, namespace
from jaxml._math.logits import log_softmax, safe_log
from jaxml._programs import jit


def _row_axes(
    family: Callable[..., Any], y: Any, parameters: dict[str, Any], k: int, per_row: Any
) -> dict[str, int]:
    """How many axes of rows come before that of the components, for each parameter with axes."""
    shapes = {name: shape_of(value) for name, value in parameters.items() if shape_of(value)}
    rows = shape_of(y)

    def reading(depth: int) -> dict[str, int] | None:
        """With `depth` axes of rows wherever that fits, if a single row then has a single value."""
        leads = (*rows[:depth], k), (*rows[:depth], 1)
        fitting = [n for n, shape in shapes.items() if shape[: depth + 1] in leads]
        names = fitting if per_row is None else per_row
        axes = {name: depth * (name in names) for name in shapes}
        if not names or not set(names) <= set(fitting):
            return None
        one = {
            name: jax.ShapeDtypeStruct(shapes[name][axes[name] + 1 :], "float32") for name in shapes
        }
        observation = jax.ShapeDtypeStruct(
            rows[depth:], jax.dtypes.canonicalize_dtype(as_array(y).dtype)
        )
        try:
            value = jax.eval_shape(
                lambda y, varied: family(y, **parameters | varied), observation, one
            )
        except (TypeError, ValueError):
            return None
        return None if value.shape else axes

    by_row = next(filter(None, map(reading, range(1, len(rows) + 1))), None)
    if per_row and by_row is None:
        raise ValueError(
            f"per_row names {list(per_row)}, so each must lead with the rows of y, whose shape is "
            f"{rows}, and then the {k} components. Any other must lead with the components. But "
            f"the shapes are {shapes}."
        )
    if by_row is not None and per_row is None and rows[0] == k:
        names = tuple(name for name, depth in by_row.items() if depth)
        raise ValueError(
            f"There are {k} rows and {k} components, so the first axis of {' and '.join(names)} "
            f"could be either. Pass per_row={names} for the rows, or per_row=() for the components."
        )
    return by_row or dict.fromkeys(shapes, 0)


def _stacked(
    family: Callable[..., Any], y: Any, parameters: dict[str, Any], k: int, per_row: Any
) -> jax.Array:
    """One family's log-likelihoods under `k` sets of parameters, shape `(..., k)`."""
    varying = {}
    for name, axis in _row_axes(family, y, parameters, k, per_row).items():
        value = as_array(parameters[name])
        if axis and value.shape[axis] == 1:
            value = value.repeat(k, axis)
        if value.shape[axis] != k:
            raise ValueError(
                f"{name} has shape {value.shape} but there are {k} components; its first axis must "
                "run over them, or the one after the axes of the rows."
            )
        varying[name] = namespace(value).moveaxis(value, axis, 0)

    def component(varied: dict[str, Any]) -> jax.Array:
        return family(y, **(parameters | varied))

    if not is_traced(y, parameters):
        # vmap hides the values from the family's checks, so show them each component first.
        for i in range(k):
            try:
                jax.eval_shape(functools.partial(component, {n: v[i] for n, v in varying.items()}))
            except ValueError as error:
                raise ValueError(f"In component {i}, {error}") from None
    return jax.vmap(component, out_axes=-1, axis_size=k)(varying)


@jit
def _combine_logits(logs: jax.Array, logits: jax.Array) -> Array:
    terms = jnp.where(logits == -jnp.inf, -jnp.inf, logs + log_softmax(logits))
    shift = jax.lax.stop_gradient(terms).max(axis=-1, keepdims=True)
    shift = jnp.where(jnp.isinf(shift), 0, shift)
    return safe_log(jnp.exp(terms - shift).sum(axis=-1)) + shift[..., 0]


@jit
def _combine(logs: jax.Array, weights: jax.Array) -> Array:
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
    weights: ArrayLike | None = None,
    components: Callable[..., jax.Array] | Sequence[Callable[[Any], jax.Array]] | None = None,
    *,
    per_row: str | Sequence[str] | None = None,
    **parameters: ArrayLike,
) -> jax.Array:
    """`log(sum_k weights_k exp(component_k(y)))`.

    Args:
        y: Observations, as the components take them.
        weights: Shape `(k,)`, or `(..., k)` for one set per observation. They are normalised, and
            may hold zeros. In their place, `logits=` gives their logarithms.
        components: One family, such as `normal`; or `k` functions of `y` alone.
        per_row: The parameters that lead with the rows. It is needed only if there are `k` rows.
        **parameters: That family's. Each is a scalar that the components share, or leads with the
            `k` components, or leads with the rows of `y` and then the components or 1. Beside
            `weights`, `logits` is one of these.

    Returns:
        One value per observation.

    Examples:
        >>> from jaxml.likelihoods import laplace, normal
        >>> round(float(mixture(0.5, [0.4, 0, 0.6], normal, loc=[-1, 0, 2], scale=1)), 4)
        -2.0439
        >>> parts = [lambda y: normal(y, 0, 1), lambda y: laplace(y, 0, 10)]
        >>> round(float(mixture(20.0, [0.9, 0.1], parts)), 4)
        -7.2983
        >>> logits, loc = jnp.zeros((3, 2)), jnp.ones((3, 2))  # As a network gives them
        >>> mixture(jnp.ones(3), logits=logits, components=normal, loc=loc, scale=1).shape
        (3,)
    """
    name, shares = (
        ("logits", parameters.pop("logits", None)) if weights is None else ("weights", weights)
    )
    if shares is None or components is None:
        raise ValueError("mixture needs components, and either weights or logits.")
    if not (shape := shape_of(shares)):
        raise ValueError(f"{name} must have a last axis of components, but it is a scalar.")
    if "logits" in parameters and not (callable(components) and _takes_logits(components)):
        raise ValueError("Give mixture either weights or logits, and not both.")
    if weights is None and callable(components) and "logits" in signature(components).parameters:
        raise ValueError(
            "logits could be those of the mixture or of its family. Pass the mixture's as "
            "weights=jax.nn.softmax(...), or give components as a list of functions."
        )
    if weights is None:
        ok = domains.all_along(domains.BELOW_INFINITY(name, shares))
        ok = ok & domains.FINITE("the largest of logits", as_array(shares).max(axis=-1))
    else:
        ok = domains.has_mass(name, shares)
    if callable(components):
        per_row = (per_row,) if isinstance(per_row, str) else per_row
        logs = _stacked(components, y, parameters, shape[-1], per_row)
    elif parameters:
        raise ValueError(f"{sorted(parameters)} need one family as components, not a sequence.")
    elif len(components) != shape[-1]:
        raise ValueError(f"{name} has shape {shape} but there are {len(components)} components.")
    else:
        each = {f"component {i}": component(y) for i, component in enumerate(components)}
        same_shape(**each)
        logs = jnp.stack(list(each.values()), axis=-1)
    arrays = domains.aligned(**{"the components' log-likelihood": logs, name: shares})
    return nan_unless((_combine_logits if weights is None else _combine)(*arrays), ok)


def _takes_logits(family: Callable[..., Any]) -> bool:
    taken = signature(family).parameters
    return "logits" in taken or any(p.kind is p.VAR_KEYWORD for p in taken.values())
