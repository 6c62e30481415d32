"""Takes several starts of an iteration most of the way, and the best of them to the end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array, namespace, put, while_loop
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
    cost: Array
    gain: Array
    steps: Array
    history: Array

    @staticmethod
    def start(state: Any, cost: Array, max_steps: int, steps: int = 0) -> "Run":
        """A batch of runs, with the cost's shape."""
        xp = namespace(state, cost)
        history = xp.full((*cost.shape, max_steps), np.nan, cost.dtype)
        taken = xp.full(cost.shape, steps, "int32")
        return Run(state, cost, xp.full_like(cost, np.inf), taken, history)

    def unfinished(self, tol: Any) -> Array:
        return (self.gain > tol) & (self.steps < self.history.shape[-1])

    def promising(self, screen: Any, best: Array, relative: bool) -> Array:
        """Whether it is unfinished, and at its present pace would soon catch up with `best`."""
        xp = namespace(self, screen)
        lag = (self.cost - best) / (self.cost if relative else 1)
        return self.unfinished(xp.maximum(screen, xp.where(lag < np.inf, lag / _PATIENCE, 0)))

    def status(self, tol: Any, degenerate: Array) -> Array:
        xp = namespace(self, tol)
        code = xp.where(degenerate, Status.RANK_DEFICIENT, Status.CONVERGED)
        code = xp.where(self.gain <= tol, code, Status.STEP_LIMIT)
        return xp.where(xp.isfinite(self.cost), code, Status.DIVERGED).astype(xp.int32)


def lowest(runs: Run) -> Array:
    """The position of the lowest cost."""
    xp = namespace(runs)
    return xp.argmin(xp.where(xp.isnan(runs.cost), np.inf, runs.cost))


def race(
    step: Callable[[Run], Run],
    runs: Run,
    screen: float,
    tol: Array,
    choose: Callable[[Run], Array] = lowest,
    relative: bool = False,
) -> tuple[Run, Array]:
    """Steps each of a batch of runs until its gain is below `screen`, then the chosen one to `tol`.

    A run that is far behind and slow stops sooner. A first lap, to a looser limit, finds a good
    leader to measure that by. If finishing changes the choice, the new one is finished too.
    `relative` says that gains are fractions of the cost.

    Returns:
        All the runs, and the position of the chosen one.
    """
    xp = namespace(runs, tol)
    size = len(runs.cost)

    def unsettled(carry: tuple[Run, Array]) -> Array:
        runs, number = carry
        return (number < 2 * size) | take(runs, choose(runs)).unfinished(tol)

    def turn(carry: tuple[Run, Array]) -> tuple[Run, Array]:
        runs, number = carry
        leader = choose(runs)
        lap = xp.minimum(number // size, 2)
        index = xp.where(lap < 2, number % size, leader).astype(xp.int32)
        limit = xp.maximum(xp.array([_FIRST_LAP * screen, screen, 0], runs.cost.dtype)[lap], tol)
        best = xp.where(index == leader, np.inf, runs.cost[leader])
        run = while_loop(lambda run: run.promising(limit, best, relative), step, take(runs, index))
        return jax.tree.map(lambda leaf, new: put(leaf, index, new), runs, run), number + 1

    runs = while_loop(unsettled, turn, (runs, xp.int32(0)))[0]
    return runs, choose(runs)
