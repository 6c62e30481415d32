"""Takes several starts of an iteration most of the way, and the best of them to the end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._core.status import Status
from jaxml._runtime.trees import take

_PATIENCE, _FIRST_LAP = 50, 30


class Run(NamedTuple):
    """An iteration in progress.

    Attributes:
        state: Whatever it needs for the next step.
        cost: The objective over the total weight.
        gain: What the last step achieved, without units.
        history: The cost before each step, then NaN. Its length is the limit on steps.
    """

    state: Any
    cost: jax.Array
    gain: jax.Array
    steps: jax.Array
    history: jax.Array

    @staticmethod
    def start(state: Any, cost: jax.Array, max_steps: int, steps: int = 0) -> "Run":
        history = jnp.full(max_steps, jnp.nan, cost.dtype)
        return Run(state, cost, jnp.full_like(cost, jnp.inf), jnp.int32(steps), history)

    def unfinished(self, tol: Any) -> jax.Array:
        return (self.gain > tol) & (self.steps < self.history.shape[-1])

    def promising(self, screen: Any, best: jax.Array, relative: bool) -> jax.Array:
        """Whether it is unfinished, and at its present pace would soon catch up with `best`."""
        lag = (self.cost - best) / (self.cost if relative else 1)
        return self.unfinished(jnp.maximum(screen, jnp.where(lag < jnp.inf, lag / _PATIENCE, 0)))

    def status(self, tol: Any, degenerate: jax.Array) -> jax.Array:
        code = jnp.where(degenerate, Status.RANK_DEFICIENT, Status.CONVERGED)
        code = jnp.where(self.gain <= tol, code, Status.STEP_LIMIT)
        return jnp.where(jnp.isfinite(self.cost), code, Status.DIVERGED).astype(jnp.int32)


def lowest(runs: Run) -> jax.Array:
    """The position of the lowest cost."""
    return jnp.argmin(jnp.where(jnp.isnan(runs.cost), jnp.inf, runs.cost))


def race(
    step: Callable[[Run], Run],
    runs: Run,
    screen: float,
    tol: jax.Array,
    choose: Callable[[Run], jax.Array] = lowest,
    relative: bool = False,
) -> tuple[Run, jax.Array]:
    """Steps each of a batch of runs until its gain is below `screen`, then the chosen one to `tol`.

    A run that is far behind and slow stops sooner. A first lap, to a looser limit, finds a good
    leader to measure that by. If finishing changes the choice, the new one is finished too.
    `relative` says that gains are fractions of the cost.

    Returns:
        All the runs, and the position of the chosen one.
    """
    size = len(runs.cost)

    def unsettled(carry: tuple[Run, jax.Array]) -> jax.Array:
        runs, number = carry
        return (number < 2 * size) | take(runs, choose(runs)).unfinished(tol)

    def turn(carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
        runs, number = carry
        leader = choose(runs)
        lap = jnp.minimum(number // size, 2)
        index = jnp.where(lap < 2, number % size, leader).astype(jnp.int32)
        limit = jnp.maximum(jnp.array([_FIRST_LAP * screen, screen, 0], runs.cost.dtype)[lap], tol)
        best = jnp.where(index == leader, jnp.inf, runs.cost[leader])
        run = jax.lax.while_loop(
            lambda run: run.promising(limit, best, relative), step, take(runs, index)
        )
        return jax.tree.map(lambda leaf, new: leaf.at[index].set(new), runs, run), number + 1

    runs = jax.lax.while_loop(unsettled, turn, (runs, jnp.int32(0)))[0]
    return runs, choose(runs)
