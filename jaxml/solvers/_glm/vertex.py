"""The derivatives of a fit whose loss has a kink. The rows that are on it stay on it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxml._math.arrays import Array
from jaxml._math.quantiles import typical_size, weighted_quantile
from jaxml._objective.linear import LinearObjective
from jaxml._objective.rows import Rows
from jaxml._runtime.failures import differentiable_where, undefined_unless
from jaxml.families._kinked import on_kink
from jaxml.solvers._implicit import at_fixed_point


def at_vertex(
    objective: LinearObjective, theta: Callable[[Array], Array], free: Array, rows: Rows
) -> Array:
    """A step of 0 from the optimum, with its derivatives. They are NaN unless it is the only one.

    The multipliers of the rows on the kink are a linear function of their columns, so there are as
    many unknowns for those as there are coefficients.

    `theta` gives the objective's coefficients after a step in the `free` ones of `rows.design`.
    """
    design, y, weight = rows.design, rows.y[0], rows.weight
    free, constant = free[0], jax.lax.stop_gradient
    zero, eps = jnp.zeros(len(free), weight.dtype), jnp.finfo(weight.dtype).eps
    first, share = objective.predictor(theta(zero[None]))[0, 0] - y, weight / weight.sum()
    spread = typical_size(y - weighted_quantile(y, share, 0.5), share)
    active = constant(on_kink(first, 4 * y, spread) & (weight > 0)).astype(zero.dtype)
    unit, total = constant((typical_size(first * (1 - active), share), weight.sum()))
    fixed, both = constant(design), jnp.outer(free, free)
    gram = fixed.gram(active) * both
    inverse = jnp.linalg.pinv(gram, rtol=10 * len(gram) * eps, hermitian=True)
    null = jnp.eye(len(gram), dtype=gram.dtype) - inverse @ gram
    # With more such rows than they have dimensions, moving one would take it off the kink.
    spare = active.sum() > jnp.trace(inverse @ gram) + 0.5
    gaps = differentiable_where(~spare | (active == 0), first)
    below, above = objective.family.slopes()
    slope = jnp.where(active > 0, 0, jnp.where(first < 0, below, above))

    def penalty(step: Array) -> Array:
        return objective.penalty.value(theta(step[None]))[0]

    def conditions(step: Array, multipliers: Array) -> tuple[Array, Array]:
        step, inside = step * unit, step
        forces = weight * slope / total + active * fixed.times((multipliers * free)[:, None])[:, 0]
        gradient = design.transpose_times(forces[:, None])[:, 0] + jax.grad(penalty)(step) / total
        residual = active * (gaps - constant(gaps) + design.times((step * free)[:, None])[:, 0])
        held = fixed.transpose_times(residual[:, None])[:, 0] * free / unit
        return jnp.where(free, gradient, inside), held + null @ multipliers

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        return jax.tree.map(jnp.subtract, state, conditions(*state))

    unbalanced = constant(conditions(zero, zero)[0])
    curvature = constant(jax.hessian(penalty)(zero)) * both * (unit / total)
    unique = jnp.linalg.eigvalsh(null @ curvature @ null + inverse @ gram + jnp.diag(~free))[0]
    sound = (unique > 100 * eps) & (jnp.abs(null @ unbalanced).max() < eps**0.25 / 10)
    start: tuple[Array, ...] = (zero, -inverse @ unbalanced)
    step = at_fixed_point(advance, start)[0]
    return undefined_unless(sound, step * unit)[None]
