"""Proximal Newton's method for one fit. Its callers differ only in how they find a step."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array, Flag, cond, namespace, while_loop
from jaxml._math.row_passes import row_map, row_sum, row_sum_and_map
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml._objective.rows import Rows
from jaxml.families._family import Family
from jaxml.solvers._glm.hessians import without_shift

# A step that moves no linear predictor by more than this changes no curvature by much.
_SHORT = 0.25
_SHORTEST = 1e-20
# The `reach` of a step whose own error, about its square, is rounding. By bytes per number.
_LAST_STEP = {4: 1e-3, 8: 1e-7}

S = TypeVar("S", bound=Any)


class Move(NamedTuple):
    """A change in the linear predictor.

    Attributes:
        size: Its largest entry.
        reach: The most that it changes a linear predictor, relative to 1 plus its size.
    """

    z: Array
    size: Array
    reach: Array

    @staticmethod
    def of(objective: LinearObjective, step: Array, z: Array) -> "Move":
        """What a step in the coefficients does to the linear predictor `z`."""
        sizes, change = _measured(objective.family, objective.rows, objective.live, step, z)
        return Move(change, *sizes)

    @staticmethod
    def none(z: Array) -> "Move":
        """No change."""
        zero = namespace(z).zeros((), z.dtype)
        return Move(_zeros_like(z), zero, zero)


class Proposal(NamedTuple):
    """The next step, before any line search.

    Attributes:
        theta: Where a whole step leads.
        move: What it does to `z`.
        status: `STEP_LIMIT` to go on. With any other, this step is the last, and is taken whole.
        memory: What to pass to the next proposal.
    """

    theta: Array
    move: Move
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


@row_sum_and_map
def _measured(
    family: Family, rows: Rows, live: Array, step: Array, z: Array
) -> tuple[tuple[Array, Array], Array]:
    xp, change = namespace(z), rows.times(step)
    size = xp.abs(change)
    seen = xp.abs(without_shift(change, family, live)) if family.shift_invariant else size
    return (size.max(), (seen / (1 + xp.abs(z))).max()), change


@row_sum
def _slope_along(family: Family, rows: Rows, z: Array, change: Array, length: Array) -> Array:
    slope = family.slope(z + length * change, rows.y[None])
    return (slope * change).sum(axis=1)[0] @ rows.weight


@row_map
def _moved(z: Array, change: Array, length: Array) -> Array:
    return z + length * change


@row_map
def _zeros_like(z: Array) -> Array:
    return namespace(z).zeros_like(z)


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
    xp = namespace(theta)

    def advance(state: State) -> State:
        theta, z, gradient, _, _ = point = objective.at(state.theta, state.z)
        step = propose(point, state.memory)
        change = step.theta - theta
        # On a CPU, XLA's `max` may pass over NaN.
        size = xp.where(xp.isfinite(change).all(), step.move.size, np.inf)

        def searched() -> Array:
            growth = 0 if penalty.smooth else (penalty.rest(step.theta) - penalty.rest(theta))[0]
            expected = (gradient * change).sum() + growth

            def along(t: Array) -> Array:
                loss = _slope_along(family, rows, z, step.move.z, t)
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
        return State(theta, _moved(z, step.move.z, length), state.steps + 1, status, step.memory)

    z, running = objective.predictor(theta), xp.int32(Status.STEP_LIMIT)
    return until_stopped(advance, State(theta, z, xp.int32(0), running, memory), limit)
