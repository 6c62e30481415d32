"""Proximal Newton's method for one fit. Its callers differ only in how they find a step."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array, Flag, cond, namespace, while_loop
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml.solvers._glm.hessians import without_shift

# A step that moves no linear predictor by more than this changes no curvature by much.
_SHORT = 0.25
_SHORTEST = 1e-20
# The `reach` of a step whose own error, about its square, is rounding. By bytes per number.
_LAST_STEP = {4: 1e-3, 8: 1e-7}

S = TypeVar("S", bound=Any)


class Proposal(NamedTuple):
    """The next step, before any line search.

    Attributes:
        theta: Where a whole step leads.
        move: What it adds to `z`.
        status: `STEP_LIMIT` to go on. With any other, this step is the last, and is taken whole.
        memory: What to pass to the next proposal.
    """

    theta: Array
    move: Array
    status: Array
    memory: Any


class State(NamedTuple):
    """Where the method is. `status` is `STEP_LIMIT` until it stops for another reason."""

    theta: Array
    z: Array
    steps: Array
    status: Array
    memory: Any


def status_of(*outcomes: tuple[Flag, Status]) -> Array:
    """The first status whose condition holds, or else `STEP_LIMIT`."""
    xp, status = namespace(outcomes), np.array(Status.STEP_LIMIT, np.int32)
    for condition, code in reversed(outcomes):
        status = xp.where(condition, np.int32(code), status)
    return status


def until_stopped(advance: Callable[[S], S], state: S, limit: int) -> S:
    """Advances a state until its `status` is not `STEP_LIMIT`, or its `steps` reach a limit."""
    running = int(Status.STEP_LIMIT)
    return while_loop(lambda s: (s.status == running) & (s.steps < limit), advance, state)


def reach(objective: LinearObjective, move: Array, z: Array) -> Array:
    """The most that a move changes a linear predictor, relative to 1 plus its size."""
    xp, move = namespace(move, z), without_shift(move, objective.family, objective.live)
    return (xp.abs(move) / (1 + xp.abs(z))).max()


def is_last(reach: Array, last_reach: Array) -> Array:
    """Whether a step is too short to need another, or rounding has stopped them shrinking."""
    return (reach <= _LAST_STEP[reach.dtype.itemsize]) | ((reach < 0.01) & (reach > last_reach / 2))


def minimize(
    objective: LinearObjective,
    propose: Callable[[Evaluation, Any], Proposal],
    theta: Array,
    memory: Any,
    limit: int,
) -> State:
    """Takes proposed steps, each shortened until it surely lowers the objective."""
    family, rows, penalty = objective.family, objective.rows, objective.penalty
    xp, y = namespace(theta), rows.y[None]

    def advance(state: State) -> State:
        theta, z, gradient, _, _ = point = objective.at(state.theta, state.z)
        step = propose(point, state.memory)
        change = step.theta - theta
        # On a CPU, XLA's `max` may pass over NaN.
        size = xp.where(xp.isfinite(change).all(), xp.abs(step.move).max(), np.inf)

        def searched() -> Array:
            growth = 0 if penalty.smooth else (penalty.rest(step.theta) - penalty.rest(theta))[0]
            expected = (gradient * change).sum() + growth

            def along(t: Array) -> Array:
                loss = (family.slope(z + t * step.move, y) * step.move).sum(axis=1)[0] @ rows.weight
                return loss + (penalty.gradient(theta + t * change) * change).sum() + growth

            # Two slopes bound a convex function's change, without the cancellation in its values.
            def too_far(t: Array) -> Array:
                gains = along(t / 2) + along(t) < expected / 10
                return ~gains & (t * size > _SHORT / 100) & (t > _SHORTEST)

            return while_loop(too_far, lambda t: t / 2, xp.ones_like(size))

        length = xp.ones_like(size)
        if not family.least_squares:
            going = (step.status == int(Status.STEP_LIMIT)) & (size < np.inf)
            length = cond(going & (size > _SHORT * family.convex), searched, lambda: length)
        diverged, stalled = ~(size < np.inf), length <= _SHORTEST
        failure = status_of((diverged, Status.DIVERGED), (stalled, Status.STALLED))
        status = xp.where(failure == int(Status.STEP_LIMIT), step.status, failure)
        theta = xp.where(length == 1, step.theta, theta + length * change)
        return State(theta, z + length * step.move, state.steps + 1, status, step.memory)

    z, running = objective.predictor(theta), xp.int32(Status.STEP_LIMIT)
    return until_stopped(advance, State(theta, z, xp.int32(0), running, memory), limit)
