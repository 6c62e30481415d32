"""Newton's method in a trust region, for models with few parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Problem, Solution, Solver
from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._input.checks import count
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, select, static
from jaxml.solvers._generic import Converging
from jaxml.solvers._stationary import Flat, Search

_MOST_PARAMETERS = 5000
# The longest step in the logarithm or log-odds of a constrained parameter. Beyond a few of these
# the slope underflows, and nothing would lead back.
_LONGEST_LOG_STEP = 5.0


@frozen
class Newton(Converging):
    """Newton's method in a trust region."""

    max_steps: int = static()

    @exact_matmul
    def minimize(self, problem: Problem, data: Data) -> Solution:
        flat = Flat(problem, data)
        if flat.start.size > _MOST_PARAMETERS:
            raise ValueError(
                f"newton takes up to {_MOST_PARAMETERS} parameters, but the model has "
                f"{flat.start.size}. Use solvers.lbfgs or solvers.descent."
            )
        value = jnp.zeros((), flat.start.dtype)  # The first step evaluates the start.
        return flat.minimize(lambda state: _advance(flat, state), value, 0, self.max_steps)


def _advance(flat: Flat, state: Search) -> Search:
    point, eps = state.point, flat.eps

    def expand(point: jax.Array) -> Any:
        value_and_size, gradient = jax.value_and_grad(flat.with_size, has_aux=True)(point)
        return gradient, value_and_size

    gradient, product, (here, bulk) = jax.linearize(expand, point, has_aux=True)
    # Later steps keep the value that they were accepted with, which may be rounded differently.
    state = state._replace(value=jnp.where(state.steps == 0, here, state.value))
    hessian = jax.lax.map(product, jnp.eye(point.size, dtype=point.dtype), batch_size=16)
    resolution = flat.resolution(point, jnp.diag(hessian), bulk)

    # Scaling by the diagonal removes the parameters' units. Where the diagonal vanishes, as in a
    # linear stretch of the loss, the gradient supplies a scale.
    floor = gradient**2 / (jnp.abs(state.value) + resolution)
    local = jnp.maximum(jnp.abs(jnp.diag(hessian)), jnp.where(floor > 0, floor * eps**0.5, 0))
    # With no curvature at all, that would send a parameter of tiny slope absurdly far.
    straight = jnp.abs(gradient) / jnp.maximum(jnp.abs(point), 1)
    local = jnp.where(jnp.diag(hessian) == 0, jnp.maximum(local, straight), local)
    # A diagonal that dips as it changes sign must not free its parameter to leap.
    size = jnp.maximum(local, state.scale / 2)
    scale = jnp.where(size > 0, size**-0.5, 1)
    curvature, axes = jnp.linalg.eigh(hessian * scale[:, None] * scale[None])
    slopes = (scale * gradient) @ axes
    stiffness = jnp.maximum(jnp.abs(curvature), eps * jnp.maximum(jnp.abs(curvature).max(), 1))
    newton = -scale * (axes @ (slopes / stiffness))
    decrement = jnp.sum(slopes**2 / stiffness)
    # A saddle or a maximum is left along its most negative curvature.
    saddle = (curvature[0] < -(eps**0.25)) & (decrement <= 1e3 * resolution)
    nudge = jnp.sqrt(jnp.maximum(jnp.abs(state.value), eps)) * saddle
    slopes = slopes.at[0].add(jnp.where(slopes[0] < 0, -nudge, nudge))
    close = (decrement <= resolution) & ~saddle
    # Near a bound that it should leave, a constrained parameter gains too little to show.
    emerging = saddle & flat.constrained.any()
    # Where the Hessian is indefinite, no curvature smaller than the negative one can be trusted.
    stiffness = jnp.maximum(stiffness, -curvature[0])

    def attempt(carry: Any) -> Any:
        damping, _, _, _, tries = carry
        damping = jnp.where(tries == 0, damping, jnp.maximum(4 * damping, stiffness.min() / 4))
        move = -slopes / (stiffness + damping)
        if flat.constrained.any():
            longest = jnp.max(jnp.where(flat.constrained, jnp.abs(scale * (axes @ move)), 0))
            move *= jnp.minimum(1, _LONGEST_LOG_STEP / longest)
        trial = point + scale * (axes @ move)
        value = flat(trial)
        expected = -jnp.sum(move * (slopes + stiffness * move / 2))
        return damping, trial, value, (state.value - value) / expected, tries + 1

    def rejected(carry: tuple[jax.Array, ...]) -> jax.Array:
        _, _, value, ratio, tries = carry
        level = (close | emerging) & (value <= state.value + 100 * resolution)
        return (tries == 0) | (~((ratio > 1e-3) | level) & (tries < 60))

    damping = jnp.where(close, 0, state.damping)
    first = damping, point, state.value, jnp.zeros_like(damping), jnp.int32(0)
    damping, trial, value, ratio, tries = jax.lax.while_loop(rejected, attempt, first)
    stuck = (tries >= 60) | ~jnp.isfinite(value)
    # A remembered scale can hide a gain, so it is forgotten before the last test.
    converged = close & jnp.all(size <= 4 * local)
    # With no way down, a gain that the noise in the values hides is still convergence.
    converged |= stuck & (decrement <= 1e3 * resolution) & ~emerging
    status = jnp.select(
        [converged, ~jnp.isfinite(decrement) | (value == -jnp.inf), stuck],
        jnp.int32([Status.CONVERGED, Status.DIVERGED, Status.STALLED]),
        state.status,
    )
    damping *= jnp.where(ratio > 0.75, 0.1, jnp.where(ratio > 0.25, 0.7, 2)).astype(value.dtype)
    history = state.history.at[state.steps].set(state.value / flat.data.weight.sum())
    point, value = select(stuck, (point, state.value), (trial, value))
    size, hidden_gain = jnp.where(close, 0, size), flat.hidden_gain(decrement, resolution, bulk)
    steps = state.steps + 1
    return Search(point, value, size, damping, newton, hidden_gain, steps, status, history)


def newton(*, max_steps: int = 1000) -> Solver:
    """Newton's method, damped until each step lowers the objective.

    It needs no tuning for badly scaled or non-convex objectives, and runs until rounding hides any
    further gain. Each step costs a Hessian, so it suits models with few parameters.

    Args:
        max_steps: After this many steps the fit has failed.
    """
    return Newton(count("max_steps", max_steps))
