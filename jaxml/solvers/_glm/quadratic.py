"""Minimises a quadratic plus a penalty: all of least squares, and each step of Newton's method.

A piecewise linear penalty gets an active-set method, which collinear columns do not slow. It lets
the violators in, solves with their signs fixed, and steps as far as that gains. If that takes long,
or the penalty has no faces, accelerated proximal gradient steps take turns with it, or
with the ridges that majorise such a penalty.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml._math.arrays import Array, Numeric, cond, fori_loop, namespace, while_loop
from jaxml._math.subsets import CholeskyCache
from jaxml._objective.hessians import Hessians
from jaxml._objective.penalty import ScaledPenalty
from jaxml.penalties._blocks import QuadraticBlocks

_ROUNDS = 50
_FACES_AT_FIRST = 12
_BURST = 40
_RIDGES = 6
# The shares of a step that are tried, with all the coefficients that would cross a kink held on it.
_LENGTHS = (1.0, 0.0)
# Curvature that keeps collinear columns solvable. Less would let rounding move them apart.
_LEAST_JITTER = 1e-10


class Quadratic(NamedTuple):
    """Some fits' smooth terms, around `origin`. Arrays are shaped like `theta`.

    Attributes:
        times: Multiplies by the loss's Hessian.
        diagonal: The diagonal of the loss's Hessian.
        hessian: Its matrices, or None if they are too large.
        gradient: Of the loss and the penalty's quadratic part.
    """

    times: Callable[[Array], Array]
    diagonal: Array
    hessian: Hessians | None
    origin: Array
    gradient: Array
    free: Array
    factors: CholeskyCache | None = None

    @staticmethod
    def of(hessian: Hessians, origin: Array, gradient: Array, free: Array) -> "Quadratic":
        diagonal, factors = hessian.diagonal(origin.shape), CholeskyCache()
        return Quadratic(hessian.times, diagonal, hessian, origin, gradient, free, factors)

    def plus(self, blocks: QuadraticBlocks) -> "Quadratic":
        """With a penalty's blocks as part of the Hessian."""
        if self.hessian is not None:
            hessian = self.hessian.plus(blocks.dense())
            return Quadratic.of(hessian, self.origin, self.gradient, self.free)
        diagonal = self.diagonal + blocks.diagonal()[None, None]
        return self._replace(times=lambda v: self.times(v) + blocks.times(v), diagonal=diagonal)


class _Guess(NamedTuple):
    """Coefficients with their gradient, and those that may leave a kink in the next step."""

    theta: Array
    gradient: Array
    entering: Array
    unsolved: Array
    steps: Array


def minimize(problem: Quadratic, penalty: ScaledPenalty, tolerance: Numeric) -> Array:
    """The coefficients whose violations are within the `tolerance`, or else the best found."""
    if blocks := penalty.blocks:
        problem = problem.plus(blocks)
        penalty = penalty._replace(blocks=QuadraticBlocks(blocks.size))
    if penalty.smooth and problem.hessian is not None:
        step = problem.hessian.solve(penalty.ridge, problem.gradient, problem.free)
        return problem.origin - step
    xp, solver = namespace(problem.origin), _Solver(problem, penalty, tolerance)
    has_faces = penalty.unscaled.piecewise_linear

    def repeat(step: Callable[[_Guess], _Guess], point: _Guess, limit: Array) -> _Guess:
        first = point._replace(steps=xp.zeros_like(point.steps))
        return while_loop(lambda p: p.unsolved.any() & (p.steps < limit), step, first)

    def one_round(carry: tuple[_Guess, Array]) -> tuple[_Guess, Array]:
        point, rounds = carry
        if has_faces and problem.hessian is not None:
            point = repeat(solver.on_face, point, _FACES_AT_FIRST * (1 + rounds) ** 2)
        elif problem.hessian is not None and penalty.majorant(point.theta) is not None:
            point = repeat(solver.on_majorant, point, _RIDGES * (rounds > 1))
        return cond(point.unsolved.any(), lambda: solver.burst(point), lambda: point), rounds + 1

    most = _ROUNDS // 5 if has_faces and problem.hessian is not None else _ROUNDS
    first = solver.examined(problem.origin, problem.gradient, xp.int32(0)), xp.int32(0)
    return while_loop(lambda c: c[0].unsolved.any() & (c[1] < most), one_round, first)[0].theta


def dot(a: Array, b: Array) -> Array:
    """Each fit's inner product, over its outputs and coefficients."""
    return (a * b).sum(axis=(-2, -1), keepdims=True)


class _Solver:
    def __init__(self, problem: Quadratic, penalty: ScaledPenalty, tolerance: Numeric) -> None:
        self.problem, self.penalty, self.tolerance = problem, penalty, tolerance
        self.xp = namespace(problem.origin)
        self.diagonal = problem.diagonal + penalty.ridge
        self.free = problem.free & (self.diagonal > 0)
        self.rates = penalty.rates(self.diagonal)
        rounding = 2 * problem.origin[0].size ** 0.5 * float(np.finfo(self.diagonal.dtype).eps)
        self.ridge = penalty.ridge + max(rounding, _LEAST_JITTER) * self.diagonal

    def times(self, vectors: Array) -> Array:
        return self.problem.times(vectors) + self.penalty.gradient(vectors)

    def examined(self, theta: Array, gradient: Array, steps: Array) -> _Guess:
        violation = self.penalty.violation(theta, gradient, self.rates)
        violators = (violation > self.tolerance) & self.free
        unsolved = self.xp.any(violators, axis=(1, 2), keepdims=True)
        return _Guess(theta, gradient, violators, unsolved, steps)

    def on_face(self, point: _Guess) -> _Guess:
        """A Newton step in the coefficients that are off their kinks, or leaving them."""
        xp, theta, hessian = self.xp, point.theta, self.problem.hessian
        face = self.penalty.face(theta, point.gradient * point.entering)
        assert hessian is not None
        moving = self.free & (face.low < face.high) & point.unsolved
        gradient = point.gradient + face.slope
        step = -hessian.solve(self.ridge, gradient, moving, self.problem.factors)
        # Where rounding has left no Cholesky factor, a step down the gradient still gains.
        lost, size = xp.isnan(step), step[0].size
        step = cond(
            lost.any(), lambda: xp.where(lost, -gradient * self.rates / size, step), lambda: step
        )
        ahead = theta + step
        inside = xp.minimum(xp.maximum(ahead, face.low), face.high)
        crossing = (inside != ahead) & moving

        def whole() -> _Guess:
            return self.examined(ahead, point.gradient + self.times(step), point.steps + 1)

        def cut_short() -> _Guess:
            reach = xp.where(crossing, (inside - theta) / step, 2)
            first = xp.minimum(reach.min(axis=(1, 2), keepdims=True), 1)
            shares = np.array(_LENGTHS, step.dtype)[None, :, None, None]
            lengths = xp.maximum(first[:, None], shares)
            stopped = reach[:, None] <= lengths
            ends = xp.where(stopped, inside[:, None], theta[:, None] + lengths * step[:, None])
            moves = ends - theta[:, None]
            changes = hessian.times(moves) + self.penalty.ridge[:, None] * moves
            gains = dot(moves, gradient[:, None] + changes / 2)
            best = xp.arange(len(theta)), xp.argmin(gains[:, :, 0, 0], axis=1)
            new = self.examined(ends[best], point.gradient + changes[best], point.steps + 1)
            # No more may enter until those that are in have reached their optimum.
            crossed = crossing.any(axis=(1, 2), keepdims=True)
            entering = xp.where(crossed, point.entering & ~stopped[best], new.entering)
            return new._replace(entering=entering)

        return cond(crossing.any(), cut_short, whole)

    def on_majorant(self, point: _Guess) -> _Guess:
        """Minimises with the penalty's majorant, which lowers the objective whatever the units."""
        xp, hessian, majorant = self.xp, self.problem.hessian, self.penalty.majorant(point.theta)
        assert hessian is not None and majorant is not None
        ridge, moving = majorant[0], self.free & ~majorant[1] & point.unsolved
        gradient = point.gradient + ridge * point.theta
        step = -hessian.solve(self.ridge + ridge, gradient, moving, CholeskyCache())
        step = xp.where(xp.isfinite(step), step, 0)
        return self.examined(point.theta + step, point.gradient + self.times(step), point.steps + 1)

    def burst(self, point: _Guess) -> _Guess:
        """Accelerated proximal gradient steps, which restart when the momentum points uphill."""
        xp, problem, free = self.xp, self.problem, self.free
        rates = self.rates / self._largest_eigenvalue()

        def gradient(theta: Array) -> Array:
            return problem.gradient + self.times(theta - problem.origin)

        def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            theta, ahead, age = state
            new = xp.where(free, self.penalty.prox(ahead - rates * gradient(ahead), rates), theta)
            age = xp.where(dot((ahead - new) / rates, new - theta) > 0, 0, age + 1)
            return new, new + age / (age + 3) * (new - theta), age

        first = point.theta, point.theta, xp.zeros_like(point.theta[:, :1, :1])
        theta = xp.where(point.unsolved, fori_loop(0, _BURST, advance, first)[0], point.theta)
        return self.examined(theta, gradient(theta), point.steps)

    def _largest_eigenvalue(self) -> Array:
        """Bounds the largest eigenvalue of the Hessian scaled by the rates, by power iteration."""
        xp, scale = self.xp, self.xp.sqrt(self.rates) * self.free
        noise = np.random.default_rng(0).uniform(-0.5, 1, scale.shape[1:]).astype(scale.dtype)

        def power(_: Array, vector: Array) -> Array:
            return scale * self.times(scale * vector / xp.sqrt(dot(vector, vector)))

        top = fori_loop(0, 12, power, xp.broadcast_to(noise[None], scale.shape))
        return xp.fmax(1, 1.2 * xp.sqrt(dot(top, top)))
