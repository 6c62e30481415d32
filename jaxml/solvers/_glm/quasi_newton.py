"""Preconditioned L-BFGS on many convex problems in lockstep, with one gradient pass per step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

_MEMORY = 8


class Progress(NamedTuple):
    """Points of shape `(*problems, size)`, the passes that each took, and which are unsolved."""

    theta: jax.Array
    steps: jax.Array
    active: jax.Array


class _State(NamedTuple):
    progress: Progress
    gradient: jax.Array
    direction: jax.Array
    length: jax.Array
    pairs: jax.Array
    passes: jax.Array


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b, axis=-1, keepdims=True)


def descend(
    gradient_at: Callable[[jax.Array], jax.Array],
    precondition: Callable[[jax.Array], jax.Array],
    finished: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    theta: jax.Array,
    active: jax.Array,
    limit: jax.Array | int,
) -> Progress:
    """Runs until every active problem has finished, or for `limit` passes.

    Args:
        gradient_at: The gradients of all problems.
        precondition: Applies an estimate of each inverse Hessian.
        finished: Given points, next steps and Newton decrements, which steps are the last needed.
        theta: The starts.
        active: Which problems to solve.
        limit: The most passes to make.
    """

    def direction_from(gradient: jax.Array, pairs: jax.Array, newest: jax.Array) -> jax.Array:
        known = jnp.minimum(newest, _MEMORY)

        def unwind(age: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            q, alphas = carry
            step, change = pairs[(newest - age) % _MEMORY]
            alpha = _dot(step, q)
            return q - alpha * change, alphas.at[age].set(alpha)

        def rewind(turn: jax.Array, q: jax.Array) -> jax.Array:
            age = known - 1 - turn
            step, change = pairs[(newest - age) % _MEMORY]
            return q + (alphas[age] - _dot(change, q)) * step

        blank = jnp.zeros((_MEMORY, *active.shape, 1), theta.dtype)
        q, alphas = jax.lax.fori_loop(0, known, unwind, (-gradient, blank))
        return jax.lax.fori_loop(0, known, rewind, precondition(q))

    def advance(state: _State) -> _State:
        (theta, steps, active), old = state.progress, state.gradient
        step = state.length * state.direction
        new = gradient_at(theta + step)
        before, after = _dot(old, step), _dot(new, step)
        # If the slope has not reversed by as much as it was, the step did not overshoot.
        accept = (after <= -0.8 * before) & active[..., None]
        # Pairs are scaled to a product of 1, and a pair of zeros has no effect.
        pair = jnp.stack([step, new - old]) * jax.lax.rsqrt(after - before)[None]
        pair = jnp.where((accept & (after > before))[None], pair, 0)
        pairs = state.pairs.at[state.passes % _MEMORY].set(pair)
        gradient = jnp.where(accept, new, old)
        direction = direction_from(gradient, pairs, state.passes)
        decrement = -_dot(gradient, direction)[..., 0]
        done = accept[..., 0] & finished(theta, direction, jnp.abs(decrement))
        theta += jnp.where(accept, step, 0) + jnp.where(done[..., None], direction, 0)
        length = jnp.where(accept, 1, state.length / 4)
        progress = Progress(theta, steps + active, active & ~done)
        return _State(progress, gradient, direction, length, pairs, state.passes + 1)

    first = _State(
        Progress(theta, jnp.zeros(active.shape, jnp.int32), active),
        jnp.zeros_like(theta),
        jnp.zeros_like(theta),
        jnp.ones_like(theta[..., :1]),
        jnp.zeros((_MEMORY, 2, *theta.shape), theta.dtype),
        jnp.int32(0),
    )
    unfinished = lambda state: state.progress.active.any() & (state.passes < limit)  # noqa: E731
    return jax.lax.while_loop(unfinished, advance, first).progress
