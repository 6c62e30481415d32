"""Coordinate descent by bisection, for objectives whose kinks each involve one parameter.

For those, a point that no single parameter can improve is stationary. That is false of other kinks,
such as the absolute error's in a regression, so this solver is not public.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._runtime.data import Data
from jaxml._runtime.precision import exact_matmul, transforming
from jaxml._runtime.trees import Batch, frozen, static
from jaxml.model import Problem, Solution, Work
from jaxml.solvers._generic import OneByOne
from jaxml.solvers._stationary import Flat
from jaxml.status import Status

_MAX_SWEEPS = 5000


@frozen
class Coordinate(OneByOne):
    """Minimises over each parameter in turn, until a sweep gains nothing."""

    stationary = False  # The slope is not 0 at a kink, so this solver attaches its own derivatives.
    differentiable: bool = static(default=False)

    def solve(self, work: Work) -> Solution:
        stacked = dataclasses.replace(work.models.stacked, solver=Coordinate(transforming()))
        return super().solve(dataclasses.replace(work, models=Batch(stacked, work.models.size)))

    @exact_matmul
    def minimize(self, problem: Problem, data: Data, key: jax.Array) -> Solution:
        flat = Flat(*jax.lax.stop_gradient((problem, data)))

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
        status = jnp.select(
            [~finite, gaining], jnp.int32([Status.DIVERGED, Status.STEP_LIMIT]), jnp.int32(0)
        )
        if self.differentiable:
            moving = Flat(problem, data)
            point = _following(flat, moving, point, gradient)
            value = moving(point)
        return Solution(flat.unravel(point), status, steps, value)


def _following(flat: Flat, moving: Flat, point: jax.Array, gradient: jax.Array) -> jax.Array:
    """The optimum with its first derivatives. A parameter on a kink stays there."""
    hessian = jax.hessian(flat)(point)
    diagonal = jnp.diag(hessian)
    free = gradient**2 < 1e3 * diagonal * flat.resolution(point, diagonal)
    unit = jnp.where(free, diagonal**-0.5, 0)
    inverse = unit[:, None] * jnp.linalg.pinv(hessian * unit[:, None] * unit[None]) * unit[None]
    pull = jax.grad(moving)(point)
    return point - inverse @ (pull - jax.lax.stop_gradient(pull))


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
