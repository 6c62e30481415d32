"""The derivatives of a fit whose loss has a kink. The rows that are on it stay on it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.coefficients import Coefficients
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.order_statistics import typical_size, weighted_quantile
from jaxml._runtime.failures import differentiable_where, undefined_unless
from jaxml.families._quantile import on_kink
from jaxml.solvers._implicit import at_fixed_point


def at_vertex(
    model: Any,
    moved: Callable[[jax.Array], Coefficients],
    free: jax.Array,
    data: Data,
    scaling: Scaling,
) -> jax.Array:
    """A step of 0 from the optimum, with its derivatives. They are NaN unless it is the only one.

    The multipliers of the rows on the kink are a linear function of their columns, so there are as
    many unknowns for those as there are coefficients.
    """
    data, free, constant = data.masked(), free[0], jax.lax.stop_gradient
    zero, eps = jnp.zeros(len(free), data.weight.dtype), jnp.finfo(data.weight.dtype).eps
    design = data.x.standardized(scaling.center, scaling.factor)
    first, share = (
        model.evaluate(moved(zero[None]), data)[0] - data.y,
        data.weight / data.weight.sum(),
    )
    spread = typical_size(data.y - weighted_quantile(data.y, share, 0.5), share)
    active = constant(on_kink(first, 4 * data.y, spread) & (data.weight > 0)).astype(zero.dtype)
    unit, total = constant((typical_size(first * (1 - active), share), data.weight.sum()))
    fixed, both = constant(design), jnp.outer(free, free)
    gram = fixed.gram(active) * both
    inverse = jnp.linalg.pinv(gram, rtol=10 * len(gram) * eps, hermitian=True)
    null = jnp.eye(len(gram), dtype=gram.dtype) - inverse @ gram
    # With more such rows than they have dimensions, moving one would take it off the kink.
    spare = active.sum() > jnp.trace(inverse @ gram) + 0.5
    gaps = differentiable_where(~spare | (active == 0), first)
    below, above = model.family.slopes()
    slope = jnp.where(active > 0, 0, jnp.where(first < 0, below, above))

    def penalty(step: jax.Array) -> jax.Array:
        return model.penalty(moved(step[None]), data)

    def conditions(step: jax.Array, multipliers: jax.Array) -> tuple[jax.Array, jax.Array]:
        step, inside = step * unit, step
        forces = (
            data.weight * slope / total + active * fixed.times((multipliers * free)[:, None])[:, 0]
        )
        gradient = design.transpose_times(forces[:, None])[:, 0] + jax.grad(penalty)(step) / total
        residual = active * (gaps - constant(gaps) + design.times((step * free)[:, None])[:, 0])
        held = fixed.transpose_times(residual[:, None])[:, 0] * free / unit
        return jnp.where(free, gradient, inside), held + null @ multipliers

    def advance(state: tuple[jax.Array, jax.Array]) -> Any:
        return jax.tree.map(jnp.subtract, state, conditions(*state))

    unbalanced = constant(conditions(zero, zero)[0])
    curvature = constant(jax.hessian(penalty)(zero)) * both * (unit / total)
    unique = jnp.linalg.eigvalsh(null @ curvature @ null + inverse @ gram + jnp.diag(~free))[0]
    sound = (unique > 100 * eps) & (jnp.abs(null @ unbalanced).max() < eps**0.25 / 10)
    step = at_fixed_point(advance, (zero, -inverse @ unbalanced))[0]
    return undefined_unless(sound, step * unit)[None]
