"""Plain Newton steps, with no line search and no rank test.

A fit counts only if it settles at a regular Hessian, which makes it the one optimum whatever its
start, so a neighbour's solution is a safe start.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.solvers._glm.design import Rows, hessian
from jaxml.solvers._glm.families import Family

_MAX_STEPS = 25


class Memo(NamedTuple):
    """The rows' curvatures, scaled to a trace of 1, and the Hessian that they give."""

    profile: jax.Array
    matrix: jax.Array

    @staticmethod
    def blank(design: jax.Array, outputs: int) -> "Memo":
        (p, n), dtype = design.shape, design.dtype
        return Memo(jnp.zeros((outputs, outputs, n), dtype), jnp.zeros((outputs * p,) * 2, dtype))

    def refreshed(self, design: jax.Array, curvature: jax.Array) -> tuple["Memo", jax.Array]:
        """A memo that is close to these curvatures, and the trace by which to multiply it."""
        mass = jnp.einsum("kkn->", curvature)
        profile = curvature / mass
        alike = jnp.abs(profile - self.profile).sum() < 0.15
        memo = jax.lax.cond(alike, lambda: self, lambda: Memo(profile, hessian(design, profile)))
        return memo, mass


class Settled(NamedTuple):
    """Where Newton's method stopped, with its last upper Cholesky factor and total curvature."""

    theta: jax.Array
    z: jax.Array
    factor: jax.Array
    mass: jax.Array
    steps: jax.Array
    done: jax.Array
    memo: Memo | None


def settle(
    family: Family, rows: Rows, penalty: jax.Array, theta: jax.Array, tol: float, memo: Memo | None
) -> Settled:
    """Takes Newton steps, the last of which moves no linear predictor by much more than `tol`.

    With a `memo`, a Hessian is reused for as long as the rows' curvatures stay close to its own.
    """
    design, y, offset, weight, free = rows
    outputs, size = len(theta), theta.size
    fitted = jnp.tile(free, outputs)
    identity, both = np.eye(size, dtype=bool), fitted[:, None] & fitted[None]
    ridge = jnp.where(identity, jnp.where(fitted, jnp.tile(penalty, outputs), 1)[None], 0)
    floor = 1e-4 if theta.dtype == jnp.float32 else 1e-9

    def advance(state: Settled) -> Settled:
        theta, z, memo = state.theta, state.z, state.memo
        gradient = (design @ (weight[None] * family.slope(z, y)).T).T + penalty[None] * theta
        curvature, mass = weight[None, None] * family.curvature(z, y), state.mass
        if memo is None:
            matrix = hessian(design, curvature)
        else:
            memo, mass = memo.refreshed(design, curvature)
            matrix = mass * memo.matrix
        # LAPACK stores by columns, so transposing a symmetric matrix saves a copy.
        factor = jax.lax.linalg.cholesky(
            (jnp.where(both, matrix, 0) + ridge).T, symmetrize_input=False
        )
        step = jax.scipy.linalg.cho_solve((factor, True), jnp.where(fitted, gradient.ravel(), 0))
        step = step.reshape(theta.shape)
        move = step @ design
        reach = jnp.max(jnp.where(weight[None] > 0, jnp.abs(move) / (1 + jnp.abs(z) / 4), 0))
        length = jnp.minimum(1, 2 / reach)
        theta, z = theta - length * step, z - length * move
        return Settled(theta, z, factor.T, mass, state.steps + 1, ~(reach > tol), memo)

    zero, blank = jnp.zeros((), theta.dtype), jnp.zeros((size, size), theta.dtype)
    first = Settled(theta, theta @ design + offset, blank, zero, jnp.int32(0), False, memo)  # type: ignore[arg-type]
    last = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), advance, first)
    # A pivot that is small beside its row means collinear columns. NaN fails the test too.
    signs = np.where(identity, 1, -floor).astype(theta.dtype)
    regular = jnp.sum(signs * last.factor**2, axis=0) + 0 * last.theta.ravel() > 0
    return last._replace(done=last.done & regular.all())
