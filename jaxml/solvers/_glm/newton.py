"""Newton's method for one generalised linear model, in whitened coordinates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.sparse.linalg import cg

from jaxml._core.status import Status
from jaxml.solvers._glm.design import hessian
from jaxml.solvers._glm.families import Family
from jaxml.solvers._glm.whiten import Basis

_MAX_STEPS = 100
_LARGEST_HESSIAN = 768


class _State(NamedTuple):
    c: jax.Array
    decrement: jax.Array
    steps: jax.Array
    status: jax.Array


def _threshold(tol: float, curvature: jax.Array, z: jax.Array, total: jax.Array) -> jax.Array:
    """The Newton decrement of a step that moves the linear predictor by about `tol`.

    Args:
        tol: The step's size, on the scale of a logit or a logarithm.
        curvature: Weighted second derivatives, shape `(outputs, outputs, n)`.
        z: The linear predictor, shape `(outputs, n)`.
        total: The sum of the weights.
    """
    diagonal = jnp.einsum("kkn->kn", curvature)
    rounding = jnp.sum(jnp.where(diagonal > 0, diagonal * (1 + z**2), 0))
    grain = (4 * jnp.finfo(z.dtype).eps) ** 2
    return tol**2 * jnp.minimum(diagonal.sum(), total) + grain * rounding


def newton(
    family: Family, basis: Basis, y: jax.Array, offset: jax.Array, share: jax.Array, unit: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Minimises from coordinates 0, and returns them with the number of steps and the status.

    Args:
        family: The loss.
        basis: The coordinates.
        y: Targets, rows last.
        offset: The linear predictor at the start; `-inf` for a class that is left out.
        share: Row weights that sum to 1.
        unit: The mean curvature at the start, by which the objective is divided.
    """
    design, eps = basis.design, float(jnp.finfo(share.dtype).eps)
    outputs, r = family.outputs, design.shape[1]
    weight, counts = (share / unit)[None], (share > 0)[None]
    idle = ~(basis.live[None] & jnp.isfinite(offset).all(axis=1, keepdims=True))

    def slope(z: jax.Array) -> jax.Array:
        return jnp.where(counts, weight * family.slope(z, y), 0)

    def solve(curvature: jax.Array, gradient: jax.Array) -> jax.Array:
        if outputs * r > _LARGEST_HESSIAN:

            def product(v: jax.Array) -> jax.Array:
                moved = jnp.sum(curvature * (v @ design.T)[None], axis=1)
                return moved @ design + v @ basis.penalty + (idle + eps) * v

            return cg(product, gradient, tol=1e-3, maxiter=1000)[0]
        matrix = hessian(design.T, curvature)
        matrix += jnp.kron(jnp.eye(outputs, dtype=share.dtype), basis.penalty)
        matrix += jnp.diag(idle.ravel() + 4 * eps * jnp.diag(matrix).max())
        return cho_solve(cho_factor(matrix), gradient.ravel()).reshape(outputs, r)

    def advance(state: _State) -> _State:
        z = state.c @ design.T + offset
        pull = state.c @ basis.penalty
        gradient = slope(z) @ design + pull
        curvature = jnp.where(counts[None], weight[None] * family.curvature(z, y), 0)
        step = -solve(curvature, gradient)
        move = jnp.where(counts, step @ design.T, 0)
        decrement = -jnp.sum(gradient * step)
        stiffness = jnp.sum(step * (step @ basis.penalty))

        def along(t: jax.Array | float) -> jax.Array:
            return jnp.sum(slope(z + t * move) * move) + jnp.sum(pull * step) + t * stiffness

        enough = _threshold(eps**0.5 / 4, curvature, z, 1 / unit)
        at_floor = (decrement < 1e4 * enough) & (decrement > state.decrement / 2)
        settled = jnp.all(jnp.abs(move) <= 0.01 * (1 + jnp.abs(z)))
        converged = settled & ((decrement <= enough) | at_floor)
        # Under separation, steps stay long while their curvature fades, and nothing lies ahead.
        fading = decrement < 200 * eps * jnp.sum(share[None] * move**2)
        endless = fading & (along(50.0) < decrement / 100) & (stiffness < decrement / 1000)

        # Two slopes bound a convex function's change, with none of the cancellation in its values.
        def too_far(t: jax.Array) -> jax.Array:
            return ~(along(t / 2) + along(t) < -decrement / 10) & (t > 1e-20) & ~converged

        t = jax.lax.while_loop(too_far, lambda t: t / 2, jnp.ones_like(decrement))
        status = jnp.select(
            [converged, endless, ~jnp.isfinite(decrement), t <= 1e-20],
            jnp.int32([Status.CONVERGED, Status.NO_OPTIMUM, Status.DIVERGED, Status.STALLED]),
            int(Status.STEP_LIMIT),
        )
        return _State(state.c + t * step, decrement, state.steps + 1, status.astype(jnp.int32))

    first = _State(
        jnp.zeros((outputs, r), share.dtype),
        jnp.full((), jnp.inf, share.dtype),
        jnp.int32(0),
        jnp.int32(Status.STEP_LIMIT),
    )
    last = jax.lax.while_loop(
        lambda s: (s.status == int(Status.STEP_LIMIT)) & (s.steps < _MAX_STEPS), advance, first
    )
    return last.c, last.steps, last.status
