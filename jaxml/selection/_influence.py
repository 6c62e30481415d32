"""Derivatives of scores in the held-out rows of weight 0.

A score's value never depends on such a row, which may overflow. Its derivative in that weight does.
So each score has a twin, which only differentiation runs: it lets in the rows that are safe,
and gives the others a NaN derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.lax import stop_gradient

from jaxml._core.contracts import Bound
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._math.output import Kind, Output
from jaxml._math.rows import by_rows
from jaxml._math.special import with_slope_of
from jaxml._runtime.failures import differentiable_where, map_traced_floats
from jaxml._runtime.trees import Batch, is_float
from jaxml.metrics._scoring import Scoring


def with_slopes(twin: Callable[..., Any], value: Any, arguments: tuple[Any, ...]) -> Any:
    """`value`, with the derivatives of `twin(*arguments)`."""
    return _with_slopes(twin, value, arguments) if is_traced(arguments) else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_slopes(twin: Callable[..., Any], value: Any, arguments: tuple[Any, ...]) -> Any:
    return value


def _with_slopes_jvp(twin: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    leaves, structure = jax.tree.flatten(primals[1])
    slopes = enumerate(jax.tree.leaves(tangents[1]))
    moving = {i: t for i, t in slopes if is_float(leaves[i]) and not isinstance(t, SymbolicZero)}

    def of(moved: dict[int, jax.Array]) -> Any:
        arguments = [moved.get(place, leaf) for place, leaf in enumerate(leaves)]
        return twin(*jax.tree.unflatten(structure, arguments))

    point = {place: leaves[place] for place in moving}
    return _with_slopes(twin, *primals), jax.jvp(of, (point,), (moving,))[1]


_with_slopes.defjvp(_with_slopes_jvp, symbolic_zeros=True)


def constant_unless(flag: jax.Array, tree: Any) -> Any:
    """The same values, through which no derivative passes if `flag` is false, not even NaN."""
    if not is_traced(flag):
        return tree
    return map_traced_floats(lambda leaf: jnp.where(flag, leaf, stop_gradient(leaf)), tree)


def first_for_others(flags: jax.Array) -> jax.Array:
    """Each flagged row's own position, and the first such position for every other row."""
    xp = namespace(flags)
    return xp.where(flags, xp.arange(len(flags)), xp.argmax(flags))


def loss_twins(
    keep_outputs: bool, models: Batch[Bound], which: jax.Array, params: Any, rows: Data
) -> tuple[jax.Array, Any]:
    """The twin of each fit on each block, for the arguments of `Bound.evaluate_blocks`."""

    def of_block(params: Any, block: jax.Array) -> Any:
        own = by_rows(lambda leaf: leaf[block], rows)
        return jax.vmap(lambda i, fit: _loss_twin(keep_outputs, models[i], fit, own))(which, params)

    return jax.vmap(of_block)(params, jnp.arange(len(rows.weight)))


def _loss_twin(keep_outputs: bool, model: Bound, params: Any, rows: Data) -> tuple[jax.Array, Any]:
    """One fit's weighted sum of losses, and its outputs if they are kept."""
    used = (rows.weight > 0) | _separable(*stop_gradient((model, params, rows)))
    model, params, filled = constant_unless(used.any(), (model, params, _only(rows, used)))
    outputs, losses = model.evaluate(params, filled)
    total = jnp.sum(differentiable_where(used, rows.weight) * jnp.where(used, losses, 1))

    def own(leaf: jax.Array) -> jax.Array:
        ok = jnp.broadcast_to(used.reshape(-1, *[1] * (leaf.ndim - 1)), leaf.shape)
        return differentiable_where(ok, leaf) if is_float(leaf) else leaf

    return total, jax.tree.map(own, outputs) if keep_outputs else None


def _only(rows: Data, used: jax.Array) -> Data:
    return rows.weighted(used).masked().weighted(rows.weight)


def _separable(model: Bound, params: Any, rows: Data) -> jax.Array:
    """The rows that can be evaluated and differentiated with no effect on the others."""
    weights = rows.weight, jnp.ones_like(rows.weight)
    losses, counted = (model.evaluate(params, rows.weighted(weight))[1] for weight in weights)
    # A loss of whole batches jumps when a row joins them.
    separate = jnp.isclose(losses, counted, equal_nan=True).all()
    finite = jnp.isfinite(losses)
    filled = _only(rows, finite)
    gradient = jax.grad(
        lambda params: jnp.sum(rows.weight * model.evaluate(params, filled)[1]), allow_int=True
    )(params)
    smooth = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient) if is_float(leaf)]
    return finite & jnp.stack([separate, *smooth]).all()


def metric_twin(
    scoring: Scoring, kind: Kind, raw: jax.Array, y: jax.Array, weight: jax.Array, real: jax.Array
) -> jax.Array:
    """A built-in metric in which the `real` rows of weight 0 have a weight too small to show.

    Its slope there is the one-sided slope at 0, if the metric does not jump and the slope does not
    depend on how those small weights compare.
    """
    info, counts = jnp.finfo(weight.dtype), weight > 0
    # The fourth root leaves room for the powers that derivatives of a ratio take.
    small, tolerance = float(info.tiny) ** 0.25, float(info.eps) ** 0.5
    fixed_raw, fixed_y, fixed = stop_gradient((raw, y, weight))
    arrays = [a for a in (Output(kind, fixed_raw).mean, fixed_y) if is_float(a)]
    size = jnp.concatenate([jnp.abs(a).reshape(len(a), -1) for a in arrays], axis=1).max(axis=1)
    limit = (tolerance / small) ** 0.5 * jnp.max(size, where=counts, initial=0)
    tried, step = real & ~counts & (size <= limit), small * fixed.max()

    def score(weight: jax.Array, raw: jax.Array, y: jax.Array) -> Array:
        return scoring(Output(kind, raw), y[first_for_others(weight > 0)], weight)

    steps = step * jnp.linspace(1, jnp.array([1, 3]), len(weight), dtype=weight.dtype).T
    trials = fixed[None] + jnp.where(tried[None], steps * jnp.array([[1], [2]], weight.dtype), 0)
    values, slopes = jax.vmap(jax.value_and_grad(score), (0, None, None))(
        trials, fixed_raw, fixed_y
    )
    scale = jnp.max(jnp.abs(slopes[0]), where=counts, initial=0)
    sound = tried & jnp.isclose(values[0], score(fixed, fixed_raw, fixed_y), tolerance, tolerance)
    sound = sound & jnp.isclose(slopes[0], slopes[1], tolerance, tolerance * scale + small**0.5)
    unknown = differentiable_where(counts | sound, jnp.where(counts | sound, 0, weight))
    return score(weight + jnp.where(sound, step, 0), raw, y) + unknown.sum().astype(values.dtype)


def elementwise(function: Callable[[Array], Array], raw: Array) -> Array:
    """Applies a function that keeps the shape. An overflow spoils its own derivative alone."""
    value = function(raw)
    finite = jnp.isfinite(value)
    twin = function(with_slope_of(jnp.where(finite, raw, 0), raw))
    return with_slope_of(value, differentiable_where(finite, twin))
