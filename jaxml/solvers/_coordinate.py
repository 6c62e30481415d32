"""Coordinate descent by bisection, for objectives whose kinks each involve one parameter.

With such kinks, a point that no single parameter can improve is stationary. Others, such as the
absolute error's in a regression, allow false stops, so this solver is not public.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml._core.contracts import Problem, Solution
from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen
from jaxml.solvers._generic import Converging
from jaxml.solvers._implicit import at_optimum
from jaxml.solvers._stationary import Flat

_MAX_SWEEPS = 5000
_SIDES = np.array([-1, 1], np.int8)


@frozen
class Coordinate(Converging):
    """Minimises over each parameter in turn, until a sweep gains nothing."""

    @exact_matmul
    def minimize(self, problem: Problem, data: Data) -> Solution:
        flat = Flat(problem, data)

        def improve(index: jax.Array, carry: Any) -> Any:
            point, strides, gain = carry
            value, slope = _along(flat, point, index, strides[index])
            move = jnp.abs(value - point[index])
            gain += jnp.abs(slope) * jnp.maximum(move - 4 * flat.eps * jnp.abs(value), 0)
            stride = jnp.where(move > 0, move, strides[index])
            return point.at[index].set(value), strides.at[index].set(stride), gain

        def sweep(state: Any) -> Any:
            point, strides, steps, _ = state
            first = point, strides, jnp.zeros((), point.dtype)
            point, strides, gain = jax.lax.fori_loop(0, point.size, improve, first)
            # Slopes show gains far below those that the objective's value does.
            enough = flat.eps**0.5 * flat.resolution(point, jnp.zeros_like(point))
            return point, strides, steps + 1, gain > enough

        strides = jnp.where(flat.start == 0, 1e-3, 1e-3 * jnp.abs(flat.start))
        point, _, steps, gaining = jax.lax.while_loop(
            lambda state: state[3] & (state[2] < _MAX_SWEEPS),
            sweep,
            (flat.start, strides, jnp.int32(0), True),
        )
        value, gradient = jax.value_and_grad(flat)(point)
        finite = jnp.isfinite(value) & jnp.isfinite(point).all() & jnp.isfinite(gradient).all()
        failures = jnp.int32([Status.DIVERGED, Status.STEP_LIMIT])
        status = jnp.select([~finite, gaining], failures, jnp.int32(Status.CONVERGED))
        nudged, size = flat.with_size(point * (1 + 4 * flat.eps))
        hidden_gain = flat.hidden_gain(jnp.zeros_like(value), abs(nudged - value), size)
        unbounded = finite & flat.unbounded_at_edge(point, hidden_gain, status)
        status = jnp.where(unbounded, jnp.int32(Status.NO_OPTIMUM), status)
        return Solution(flat.unravel(point), status, steps, value)

    @exact_matmul
    def follow(self, problem: Problem, data: Data, theta: list[jax.Array]) -> list[jax.Array]:
        """A parameter on a kink moves with the kink, and the others keep their slopes at 0."""
        moving, still = Flat(problem, data), Flat(*jax.lax.stop_gradient((problem, data)))
        point = ravel_pytree(theta)[0]
        gradient, product = jax.linearize(jax.grad(still), point)
        diagonal = jnp.diag(jax.vmap(product)(jnp.eye(point.size, dtype=point.dtype)))
        free = gradient**2 < 1e3 * diagonal * still.resolution(point, diagonal)
        kinks = jax.lax.map(lambda index: _kink(moving, point, index), jnp.arange(point.size))
        optimum = at_optimum(lambda others: moving(jnp.where(free, others, kinks)), point)
        return moving.unravel(jnp.where(free, optimum, kinks))


def _kink(flat: Flat, point: jax.Array, index: jax.Array) -> jax.Array:
    """One parameter, as the place where the objective's branches on either side of it meet."""
    here = point[index]
    reach = jnp.maximum(16 * flat.eps * jnp.abs(here), jnp.finfo(here.dtype).tiny ** 0.5)
    along = jax.value_and_grad(lambda value: flat(point.at[index].set(value)))
    gap, jump = (above - below for below, above in jax.vmap(along)(here + reach * _SIDES))
    sharp = jump > flat.eps**0.5 * jnp.abs(along(here + reach)[1])
    return here - jnp.where(sharp, gap - jax.lax.stop_gradient(gap), 0) / jnp.where(sharp, jump, 1)


def _along(
    flat: Flat, point: jax.Array, index: jax.Array, stride: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Where one parameter's slope changes sign, and that slope at `point`."""
    axis, here = (jnp.arange(point.size) == index).astype(point.dtype), point[index]

    def slope(value: jax.Array) -> jax.Array:
        return jax.jvp(flat, (point.at[index].set(value),), (axis,))[1]

    first = slope(here)
    way = -jnp.sign(first)

    def probe(state: Any) -> Any:
        """Reaches further until the slope turns, and from then on halves the bracket."""
        near, far, bracketed, tries = state
        # A kink is most often at 0, which halving would only approach.
        middle = jnp.where(jnp.sign(near) * jnp.sign(far) < 0, 0, (near + far) / 2)
        trial = jnp.where(bracketed, middle, far)
        falling = way * slope(trial) < 0
        further = jnp.where(bracketed, far, trial + 4 * (trial - near))
        near, far = jnp.where(falling, trial, near), jnp.where(falling, further, trial)
        return near, far, bracketed | ~falling, tries + ~falling

    def unfinished(state: Any) -> jax.Array:
        near, far, bracketed, tries = state
        # Near a kink at 0 the bracket never gets narrow beside its ends.
        wide = (jnp.abs(far - near) > flat.eps * jnp.abs(near)) & (tries < 100)
        wide &= (far != 0) | (jnp.abs(near) > flat.eps * jnp.abs(here))
        return (wide | ~bracketed) & jnp.isfinite(far) & (way != 0)

    stride = jnp.maximum(stride, 4 * flat.eps * jnp.abs(here))
    state = here, here + way * stride, False, jnp.int32(0)
    near, far, _, _ = jax.lax.while_loop(unfinished, probe, state)
    return jnp.where((far == 0) | ~jnp.isfinite(far), far, near), first
