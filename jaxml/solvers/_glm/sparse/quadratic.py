"""Minimises a quadratic plus a weighted L1 norm: the subproblem of every sparse solver.

The quadratic is given around `origin`, by its gradient there and its Hessian `H`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Product = Callable[[jax.Array], jax.Array]

_BURST = 10
_ROUNDS = 50
_LENGTHS = (1.0, 0.5, 0.25, 0.1)


class Quadratic(NamedTuple):
    """Any number of problems, with the coefficients on the last axis.

    Attributes:
        product: Multiplies by `H`.
        diagonal: That of `H`.
        l1: Each coefficient's weight. Infinity holds it at 0.
    """

    product: Product
    diagonal: jax.Array
    origin: jax.Array
    gradient: jax.Array
    l1: jax.Array

    def slope(self, theta: jax.Array) -> jax.Array:
        return self.gradient + self.product(theta - self.origin)

    def rates(self) -> jax.Array:
        """Safe step sizes: the inverse diagonal, over the top eigenvalue of the scaled Hessian."""
        scale = jnp.where(self.diagonal > 0, self.diagonal**-0.5, 0)
        noise = np.random.default_rng(0).uniform(-0.5, 1, scale.shape[-1]).astype(scale.dtype)

        def power(_: Any, v: jax.Array) -> jax.Array:
            return scale * self.product(scale * v / jnp.linalg.norm(v, axis=-1, keepdims=True))

        top = jax.lax.fori_loop(0, 15, power, jnp.broadcast_to(noise, scale.shape))
        return scale**2 / jnp.fmax(1, 1.2 * jnp.linalg.norm(top, axis=-1, keepdims=True))


def violation(theta: jax.Array, slope: jax.Array, l1: jax.Array) -> jax.Array:
    """How far each coefficient is from its optimality condition."""
    at_zero = jnp.maximum(jnp.abs(slope) - l1, 0)
    return jnp.where(theta == 0, at_zero, jnp.abs(slope + jnp.where(theta > 0, l1, -l1)))


def accelerated(
    problem: Quadratic, theta: jax.Array, rates: jax.Array, tol: jax.Array, limit: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Accelerated proximal gradient, restarting whenever the momentum points uphill.

    Returns:
        The solutions, whether each one's violations are within `tol`, and the steps taken.
    """
    cut = jnp.where(problem.l1 < jnp.inf, rates * problem.l1, jnp.inf)

    def step(_: Any, state: Any) -> Any:
        theta, ahead, age = state
        moved = ahead - rates * problem.slope(ahead)
        new = moved - jnp.clip(moved, -cut, cut)
        uphill = jnp.sum(problem.diagonal * (ahead - new) * (new - theta), -1, keepdims=True) > 0
        age = jnp.where(uphill, 0, age + 1)
        return new, new + age / (age + 3) * (new - theta), age

    def burst(carry: Any) -> Any:
        state = jax.lax.fori_loop(0, _BURST, step, carry[0])
        unmet = violation(state[0], problem.slope(state[0]), problem.l1) > tol
        return state, unmet.any(axis=-1), carry[2] + _BURST

    age = jnp.zeros_like(theta[..., :1])
    first = (theta, theta, age), jnp.ones(theta.shape[:-1], bool), jnp.int32(0)
    state, unmet, steps = jax.lax.while_loop(lambda c: c[1].any() & (c[2] < limit), burst, first)
    return state[0], ~unmet & jnp.isfinite(state[0]).all(axis=-1), steps


def exact(
    matrix: jax.Array, origin: jax.Array, gradient: jax.Array, l1: jax.Array, tol: jax.Array
) -> jax.Array:
    """Solves one problem, however ill-conditioned.

    Proximal steps propose which coefficients are not 0, and Newton steps solve for those.
    """
    diagonal, eps = jnp.diag(matrix), jnp.finfo(matrix.dtype).eps
    problem = Quadratic(lambda v: v @ matrix, diagonal, origin, gradient, l1)
    rates, identity = problem.rates(), np.eye(len(matrix), dtype=bool)
    finite = jnp.where(l1 < jnp.inf, l1, 0)

    def newton(carry: Any) -> Any:
        theta, _, count = carry
        live, slope = ((theta != 0) | (l1 == 0)) & (diagonal > 0), problem.slope(theta)
        # The jitter keeps a support with collinear columns solvable.
        extra = jnp.where(live, 2 * len(matrix) ** 0.5 * eps * diagonal, 1)
        system = jnp.where(live[:, None] & live[None], matrix, 0) + identity * extra[None]
        factor = jax.lax.linalg.cholesky(system.T, symmetrize_input=False)
        pull = jnp.where(live, slope + finite * jnp.sign(theta), 0)
        step = -jax.scipy.linalg.cho_solve((factor, True), pull)
        # Go to where the first coefficient reaches 0, or further with all that cross held at 0.
        reach = jnp.where((theta * step < 0) & (l1 > 0), -theta / step, jnp.inf)
        lengths = jnp.append(jnp.array(_LENGTHS, step.dtype), 0)
        lengths = jnp.maximum(lengths, jnp.minimum(reach.min(), 1))[:, None]
        moves = jnp.where(reach[None] <= lengths, -theta[None], lengths * step[None])
        changes = jnp.sum(moves * (pull[None] + moves @ matrix / 2), axis=1)
        move = moves[jnp.argmin(changes)]
        sound = jnp.isfinite(move).all()
        return jnp.where(sound, theta + move, theta), sound & (reach.min() < 1), count + 1

    def round_(carry: Any) -> Any:
        theta, done, _ = accelerated(problem, carry[0], rates, tol, 4 * _BURST)
        shrinking = lambda c: c[1] & (c[2] < len(matrix))  # noqa: E731
        theta = jax.lax.while_loop(shrinking, newton, (theta, ~done | (carry[2] == 0), 0))[0]
        return theta, (violation(theta, problem.slope(theta), l1) > tol).any(), carry[2] + 1

    return jax.lax.while_loop(lambda c: c[1] & (c[2] < _ROUNDS), round_, (origin, True, 0))[0]
