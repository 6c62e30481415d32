"""Optax's L-BFGS, with a test of convergence that does not trust its curvature estimate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg

from jaxml._core.contracts import Problem, Solution, Solver
from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._input.checks import count
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, static
from jaxml.solvers._generic import Converging
from jaxml.solvers._stationary import Flat, Search

_PROBES = 16


@frozen
class LBFGS(Converging):
    """L-BFGS, restarted in rescaled coordinates until a Newton step would gain nothing."""

    max_steps: int = static()
    memory: int = static()

    @exact_matmul
    def minimize(self, problem: Problem, data: Data) -> Solution:
        flat = Flat(problem, data)

        def advance(state: Search) -> Search:
            return _examine(flat, self._run(flat, state), state)

        return flat.minimize(advance, flat(flat.start), 1, self.max_steps)

    def _run(self, flat: Flat, state: Search) -> Search:
        """Runs L-BFGS in scaled coordinates until it stops gaining, or is due a new scaling."""
        optimizer = optax.lbfgs(memory_size=self.memory)
        unit = jnp.where(state.value == 0, 1, jnp.abs(state.value))
        limit = jnp.minimum(2 * state.steps + 100, self.max_steps)

        def cost(move: jax.Array) -> jax.Array:
            return flat(state.point + state.scale * move) / unit

        def advance(carry: Any) -> Any:
            move, memory, _, steps, history, _ = carry
            value, grad = optax.value_and_grad_from_state(cost)(move, state=memory)
            change, memory = optimizer.update(
                grad, memory, move, value=value, grad=grad, value_fn=cost
            )
            new = optax.tree.get(memory, "value")
            history = history.at[steps].set(value * unit / flat.data.weight.sum())
            gained = new < value
            move, value = jnp.where(gained, move + change, move), jnp.where(gained, new, value)
            return move, memory, value, steps + 1, history, gained

        zero = jnp.zeros_like(state.point)
        first = zero, optimizer.init(zero), state.value / unit, state.steps, state.history, True
        move, _, value, steps, history, _ = jax.lax.while_loop(
            lambda carry: carry[5] & (carry[3] < limit), advance, first
        )
        point = state.point + state.scale * move
        return state._replace(point=point, value=value * unit, steps=steps, history=history)


def _examine(flat: Flat, state: Search, before: Search) -> Search:
    """Measures the true curvature: to rescale, and to see what a Newton step would still gain."""
    point = state.point
    gradient, product = jax.linearize(jax.grad(flat), point)
    # With few parameters the probes are the axes and the diagonal is exact. With more, each probe
    # covers several parameters, with random signs.
    lanes = jnp.arange(point.size) % _PROBES
    signs = jax.random.rademacher(jax.random.key(0), point.shape, point.dtype) * state.scale
    probes = jax.lax.map(lambda lane: product(signs * (lanes == lane)), jnp.arange(_PROBES))
    diagonal = jnp.abs(probes[lanes, jnp.arange(point.size)] / signs)
    bulk = flat.with_size(point)[1]
    resolution = flat.resolution(point, diagonal, bulk)
    size = jnp.maximum(diagonal, gradient**2 / (jnp.abs(state.value) + resolution))
    scale = jnp.where(size > 0, jnp.sqrt((jnp.abs(state.value) + resolution) / size), state.scale)

    newton = -cg(product, gradient, M=lambda v: scale**2 * v, tol=1e-4, maxiter=100)[0]
    newton = jnp.where(jnp.isfinite(newton).all(), newton, 0)
    diagonal_gain = jnp.sum(jnp.where(size > 0, gradient**2 / size, 0))
    decrement = jnp.maximum(jnp.abs(gradient @ newton), diagonal_gain / point.size)
    close = decrement <= 100 * resolution
    value = flat(point + newton)
    better = value < state.value + jnp.where(close, 100 * resolution, 0)
    value = jnp.where(better, value, state.value)
    stuck = ~(value < before.value) & (before.steps > 0)
    status = jnp.select(
        [close | (stuck & (decrement <= 1e3 * resolution)), ~jnp.isfinite(decrement), stuck],
        jnp.int32([Status.CONVERGED, Status.DIVERGED, Status.STALLED]),
        state.status,
    )
    point = jnp.where(better, point + newton, point)
    # Conjugate gradients stop before they reach a parameter whose slope and curvature both vanish.
    alone = jnp.where(diagonal > 0, -gradient / diagonal, 0)
    newton = jnp.where(jnp.abs(alone) > jnp.abs(newton), alone, newton)
    hidden_gain = flat.hidden_gain(jnp.maximum(decrement, diagonal_gain), resolution, bulk)
    state = state._replace(point=point, value=value, scale=scale, status=status)
    return state._replace(newton=newton, hidden_gain=hidden_gain)


def lbfgs(*, max_steps: int = 2000, memory: int = 10) -> Solver:
    """L-BFGS with a line search, for smooth objectives with many parameters.

    It runs until rounding hides any further gain, and rescales the parameters as it goes.

    Args:
        max_steps: After this many steps the fit has failed.
        memory: How many past steps inform the curvature.
    """
    return LBFGS(count("max_steps", max_steps), count("memory", memory))
