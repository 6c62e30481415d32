"""Newton's method for one fit with a ridge or no penalty, in whitened coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml._core.status import Status
from jaxml._data.designs import Dense
from jaxml._math.arrays import Array, cond, namespace, while_loop
from jaxml.families._family import Family
from jaxml.solvers._glm import newton, separation
from jaxml.solvers._glm.guide import is_by_output
from jaxml.solvers._glm.hessians import Curvature, Hessians, anchored, without_shift
from jaxml.solvers._glm.newton import Objective, Point, State, Step
from jaxml.solvers._glm.problem import Rows
from jaxml.solvers._glm.whiten import Basis

_MAX_STEPS = 100
_MAX_PRODUCTS = 1000
# Up to this many coefficients, one Hessian and its eigenvectors are worth a sure verdict.
_LARGEST_SEARCH = 2048
# The `reach` of a step whose own error, about its square, is rounding. By bytes per number.
_LAST_STEP = {4: 1e-3, 8: 1e-7}


class _Ridge(NamedTuple):
    matrix: Array
    smooth: bool = True

    def gradient(self, theta: Array) -> Array:
        return theta @ self.matrix

    def rest(self, theta: Array) -> Array:
        return 0


def minimize(family: Family, rows: Rows, basis: Basis, unpenalised: Array) -> State:
    """Minimises over the coordinates of a basis, in which the first Hessian is about the identity.

    Args:
        family: The loss.
        rows: Their offsets hold the first intercepts, which are `-inf` for an absent class.
        basis: The coordinates.
        unpenalised: Whether there is no ridge at all, so that the classes may be separated.
    """
    xp, rows = namespace(basis), rows._replace(design=Dense(basis.design))
    outputs, r, eps = family.outputs, len(basis.live), float(np.finfo(rows.weight.dtype).eps)
    free = (basis.live[None] & xp.isfinite(rows.offset).all(axis=1, keepdims=True))[None]
    free, ones = xp.broadcast_to(free, (1, outputs, r)), xp.ones((1, 1, r), rows.weight.dtype)
    objective = Objective(family, rows, _Ridge(basis.ridge), free, ones)

    def hessian_of(curvature: Curvature) -> Hessians:
        if family.least_squares:
            return Hessians((rows.design.gram(rows.weight) + basis.ridge)[None])
        matrices = anchored(curvature.hessian(rows), family, objective.live).matrices
        repeats = np.eye(matrices.shape[-1] // r, dtype=matrices.dtype)
        return Hessians(matrices + xp.kron(repeats, basis.ridge)[None])

    def direction(point: Point) -> Array:
        if is_by_output(outputs, r) and not family.least_squares:
            return _conjugate_gradients(objective, point, basis.ridge, eps)
        hessian = hessian_of(point.curvature)
        jitter = 4 * r**0.5 * eps * hessian.matrices.max()
        return hessian.solve(jitter[None, None, None], point.gradient, free)

    def propose(point: Point, last_reach: Array) -> Step:
        optimal = point.is_optimal(objective, abs(point.gradient))
        # The factors gave least squares more digits than a step with its gradient could.
        exact = optimal & family.least_squares
        step = -cond(exact, lambda: xp.zeros_like(point.theta), lambda: direction(point))
        move = rows.times(step)
        reach = newton.reach(objective, move, point.z)
        at_floor = (reach < 0.01) & (reach > last_reach / 2)
        converged = optimal & ((reach <= _LAST_STEP[step.dtype.itemsize]) | at_floor)
        decrement = -(point.gradient * step).sum()
        flat = decrement < eps**0.5 * (step**2).sum()
        endless = cond(
            flat & unpenalised,
            lambda: separation.falls_for_ever(objective, move),
            lambda: flat & False,
        )
        status = newton.status_of((endless, Status.NO_OPTIMUM), (converged, Status.CONVERGED))
        return Step(point.theta + step, move, status, reach)

    start = basis.least_squares[None] if family.least_squares else xp.zeros(free.shape, ones.dtype)
    last = newton.minimize(objective, propose, start, xp.full((), np.inf, ones.dtype), _MAX_STEPS)
    if family.least_squares or outputs * r > _LARGEST_SEARCH:
        return last

    def separated() -> Array:
        hessian = hessian_of(Curvature.at(family, rows, last.z))
        return separation.is_separated(objective, last.theta, hessian)

    doubtful = unpenalised & (last.status != int(Status.NO_OPTIMUM))
    found = cond(doubtful, separated, lambda: doubtful)
    return last._replace(status=xp.where(found, np.int32(Status.NO_OPTIMUM), last.status))


def _conjugate_gradients(objective: Objective, point: Point, ridge: Array, eps: float) -> Array:
    """Newton's step for many outputs, preconditioned by the Hessian's diagonal."""
    xp, rows, free = namespace(point.z), objective.rows, objective.free
    product: Callable[[Array], Array] = point.curvature.product(rows)
    diagonal = (point.curvature.diagonal * rows.weight[None]) @ rows.design.dense() ** 2
    diagonal = (diagonal + ridge.diagonal()[None] + eps)[None]

    def precondition(residual: Array) -> Array:
        return without_shift(residual / diagonal, objective.family, objective.live) * free

    class Iterate(NamedTuple):
        step: Array
        residual: Array
        direction: Array
        size: Array
        products: Array

    def advance(state: Iterate) -> Iterate:
        direction = state.direction
        change = product(direction) + direction @ ridge + eps * direction
        length = state.size / (direction * change).sum()
        residual = state.residual - length * change
        scaled = precondition(residual)
        size = (residual * scaled).sum()
        direction = scaled + size / state.size * direction
        return Iterate(
            state.step + length * state.direction, residual, direction, size, state.products + 1
        )

    gradient = without_shift(point.gradient, objective.family, objective.live)
    scaled = precondition(gradient)
    size = (gradient * scaled).sum()
    first = Iterate(xp.zeros_like(scaled), gradient, scaled, size, xp.int32(0))
    return while_loop(
        lambda s: (s.size > 1e-6 * size) & (s.products < _MAX_PRODUCTS), advance, first
    ).step
