"""Proximal Newton's method for one fit. Its callers differ only in how they find a step."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array, cond, namespace, while_loop
from jaxml.families._family import Family
from jaxml.solvers._glm.hessians import Curvature, without_shift
from jaxml.solvers._glm.optimality import Scales, check_optimality
from jaxml.solvers._glm.problem import Rows

# A step that moves no linear predictor by more than this changes no curvature by much.
_SHORT = 0.25
_SHORTEST = 1e-20
# The `reach` of a step whose own error, about its square, is rounding. By bytes per number.
_LAST_STEP = {4: 1e-3, 8: 1e-7}


class Regulariser(Protocol):
    """What the method needs of a penalty: see `Shrinkage`."""

    @property
    def smooth(self) -> bool: ...
    def gradient(self, theta: Array) -> Array: ...
    def rest(self, theta: Array) -> Array: ...


class Objective(NamedTuple):
    """One fit's loss and penalty.

    Attributes:
        free: Which coefficients are fitted, shaped like `theta`.
        column: The root mean square of each column of the design, shape `(1, 1, p)`.
    """

    family: Family
    rows: Rows
    penalty: Regulariser
    free: Array
    column: Array

    @property
    def live(self) -> Array:
        """The outputs that have any free coefficient."""
        return self.free[0].any(axis=1)

    def at(self, theta: Array, z: Array) -> "Point":
        """One pass over the rows, given the coefficients' linear predictor."""
        family, rows = self.family, self.rows
        slope = family.slope(z, rows.y[None])
        weighted = rows.weight[None, None] * slope
        gradient = rows.transpose_times(weighted) + self.penalty.gradient(theta)
        squares = namespace(slope).vecdot(weighted, slope)[..., None]
        return Point(theta, z, gradient, squares, Curvature.at(family, rows, z))


class Point(NamedTuple):
    """Some coefficients, and what a pass over the rows tells of them.

    Attributes:
        gradient: Of the loss and the penalty's quadratic part.
        squares: Each output's weighted sum of squared slopes.
    """

    theta: Array
    z: Array
    gradient: Array
    squares: Array
    curvature: Curvature

    def scales(self, objective: Objective) -> Scales:
        xp, weight = namespace(self.z), objective.rows.weight
        total, diagonal = weight.sum(), self.curvature.diagonal
        curvature = (diagonal @ weight / total)[None, :, None]
        if objective.family.least_squares:
            level = xp.sqrt(objective.rows.y**2 @ weight / total)[None, :, None]
        else:
            offset = xp.where(diagonal > 0, objective.rows.offset, 0)
            level = 1 + xp.sqrt(offset**2 @ weight / total)[None, :, None]
        return Scales(total, objective.column, curvature, level)

    def is_optimal(self, objective: Objective, violation: Array) -> Array:
        allowance = self.scales(objective).allowance(self.theta, self.squares)
        return check_optimality(violation, allowance, objective.free)[0]


class Step(NamedTuple):
    """A proposal.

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


def status_of(*outcomes: tuple[Array, Status]) -> Array:
    """The first status whose condition holds, or else `STEP_LIMIT`."""
    xp, status = namespace(outcomes), np.int32(Status.STEP_LIMIT)
    for condition, code in reversed(outcomes):
        status = xp.where(condition, np.int32(code), status)
    return status


def reach(objective: Objective, move: Array, z: Array) -> Array:
    """The most that a move changes a linear predictor, relative to 1 plus its size."""
    return (abs(without_shift(move, objective.family, objective.live)) / (1 + abs(z))).max()


def is_last(reach: Array, last_reach: Array) -> Array:
    """Whether a step is too short to need another, or rounding has stopped them shrinking."""
    return (reach <= _LAST_STEP[reach.dtype.itemsize]) | ((reach < 0.01) & (reach > last_reach / 2))


def minimize(
    objective: Objective,
    propose: Callable[[Point, Any], Step],
    theta: Array,
    memory: Any,
    limit: int,
) -> State:
    """Takes proposed steps, each shortened until it surely lowers the objective."""
    family, rows, penalty, _, _ = objective
    xp, y = namespace(theta), rows.y[None]

    def advance(state: State) -> State:
        theta, z, gradient, _, _ = point = objective.at(state.theta, state.z)
        step = propose(point, state.memory)
        change = step.theta - theta
        # On a CPU, XLA's `max` may pass over NaN.
        size = xp.where(xp.isfinite(change).all(), abs(step.move).max(), np.inf)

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
        failure = status_of(
            (~(size < np.inf), Status.DIVERGED), (length <= _SHORTEST, Status.STALLED)
        )
        status = xp.where(failure == int(Status.STEP_LIMIT), step.status, failure)
        theta = xp.where(length == 1, step.theta, theta + length * change)
        return State(theta, z + length * step.move, state.steps + 1, status, step.memory)

    z = rows.times(theta) + rows.offset[None]
    first = State(theta, z, xp.int32(0), xp.int32(Status.STEP_LIMIT), memory)
    return while_loop(
        lambda s: (s.status == int(Status.STEP_LIMIT)) & (s.steps < limit), advance, first
    )
