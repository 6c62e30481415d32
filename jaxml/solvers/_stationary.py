"""A test of convergence that depends on the units of neither the objective nor the parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml._core.contracts import Problem, Solution
from jaxml._core.status import Status
from jaxml._data.rows import Data

# The spacing of the probes of an edge, in the logarithm of the distance from it, and their number.
_LOG_STEP, _PROBES = 3.0, 7
# Slopes within this ratio count as equal. Those of `distance ** 0.1` differ by 1.35.
_SAME_SLOPE = 1.25
# The power of the rounding below which an objective has faded away. A squared residual's is 2.
_FADED = 3.5
# Where to probe for a tail: along the large entries of Newton's step, along all of it, and along
# the way from the start.
_LENGTHS = (0, -2.5, 30), (-4, -8, 30), (-1, 1e-3, 30)


class Search(NamedTuple):
    """Where Newton's method or L-BFGS is.

    Attributes:
        scale: The method's measure of each parameter's units.
        damping: The damping of Newton's trust region. L-BFGS leaves it alone.
        newton: Newton's last step, which with `hidden_gain` shows whether the optimum is finite.
    """

    point: jax.Array
    value: jax.Array
    scale: jax.Array
    damping: jax.Array
    newton: jax.Array
    hidden_gain: jax.Array
    steps: jax.Array
    status: jax.Array
    history: jax.Array


class Flat:
    """A problem as a function of one vector, whose `constrained` coordinates have no units."""

    def __init__(self, problem: Problem, data: Data) -> None:
        self.problem, self.data = problem, data.masked()
        self.start, self.unravel = ravel_pytree(problem.start)
        self.eps = float(jnp.finfo(self.start.dtype).eps)
        self.sizes = np.array([leaf.size for leaf in problem.start])
        self.constrained = np.repeat(problem.constrained, self.sizes)

    def __call__(self, point: jax.Array) -> jax.Array:
        return self.problem.objective(self.unravel(point), self.data)

    def with_size(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The objective, and the sum of the sizes of its terms."""
        theta = self.unravel(point)
        losses = self.data.weight * self.problem.losses(theta, self.data, None)
        penalty = self.problem.penalty(theta)
        return losses.sum() + penalty, jnp.abs(losses).sum() + jnp.abs(penalty)

    def resolution(
        self, point: jax.Array, curvature: jax.Array, size: jax.Array | None = None
    ) -> jax.Array:
        """The least fall in the objective that rounding does not hide.

        `curvature` is about the Hessian's diagonal, and `size` is `with_size`'s second result.
        """
        size = self.with_size(point)[1] if size is None else size
        # Where the objective tends to 0, the rounding of the parameters is the limit.
        reach = jnp.maximum(jnp.abs(point), jnp.abs(point - self.start))
        grain = jnp.sum(jnp.abs(curvature) * (4 * self.eps * reach) ** 2)
        return self.eps * size + grain + jnp.sqrt(grain * size / len(self.data.weight)) / 4

    def hidden_gain(self, gain: jax.Array, resolution: jax.Array, size: jax.Array) -> jax.Array:
        """How much of a predicted `gain` a solver may put down to rounding of the parameters."""
        hidden = jnp.clip(gain, resolution, 1e3 * resolution)
        return jnp.where(resolution > 4 * self.eps * size, hidden, 0)

    def minimize(
        self, advance: Callable[[Search], Search], value: jax.Array, scale: float, max_steps: int
    ) -> Solution:
        """Advances from the start, with this first value and scale, until the status changes."""
        running, steps = jnp.int32(Status.STEP_LIMIT), jnp.int32(0)
        zero, zeros = jnp.zeros_like(value), jnp.zeros_like(self.start)
        history, units = jnp.full(max_steps, jnp.nan, value.dtype), zeros + scale
        first = Search(self.start, value, units, zero + 1, zeros, zero, steps, running, history)
        last = jax.lax.while_loop(
            lambda state: (state.status == running) & (state.steps < max_steps), advance, first
        )
        status = self._verdict(last)
        return Solution(self.unravel(last.point), status, last.steps, last.value, last.history)

    def _verdict(self, last: Search) -> jax.Array:
        """Corrects a status if the point is not finite, or lies on a tail that falls for ever."""
        point, whole = last.point, last.newton
        step = jnp.where(jnp.abs(whole) > 1e-3 * jnp.abs(point), whole, 0)
        if self.constrained.any():
            step = jnp.where(self._at_bound(point, step), 0, step)
        others = jnp.where(self.constrained[None], 0, jnp.stack([whole, point - self.start]))
        directions = jnp.vstack([step, others])

        def probe(item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            direction = directions[item[1]]
            return jax.jvp(self, (point + item[0] * direction,), (direction,))

        probes = np.array(_LENGTHS, point.dtype).ravel(), np.arange(3, dtype=np.int32).repeat(3)
        values, slopes = (part.reshape(3, 3) for part in jax.lax.map(probe, probes))
        value = values[0, 0]
        endless = self._is_on_tail(value, slopes[0], values[1])
        endless |= self._has_faded(value, values[2], last.history)
        endless |= self.unbounded_at_edge(point, last.hidden_gain, last.status)
        status = jnp.where(endless, jnp.int32(Status.NO_OPTIMUM), last.status)
        finite = jnp.isfinite(value) & jnp.isfinite(point).all()
        return jnp.where(finite, status, jnp.int32(Status.DIVERGED))

    def _is_on_tail(self, value: jax.Array, slopes: jax.Array, values: jax.Array) -> jax.Array:
        """On a tail, Newton's step stays long, and each one back multiplies the rise by about e.

        Ahead, the objective never turns upward. Where rounding hides the slopes, values show this.
        """
        (here, behind, ahead), (near, far, beyond) = slopes, values - value
        by_slopes = (here < 0) & (behind < 8 * here) & (ahead <= -here / 100)
        visible = near > 4 * self.eps * jnp.abs(value)
        return by_slopes | (visible & (far > 30 * near) & (beyond < near / 2))

    def _has_faded(self, value: jax.Array, values: jax.Array, history: jax.Array) -> jax.Array:
        """Whether the objective fell towards 0 until its slopes underflowed, and stays down.

        One that reaches 0, as a hinge does, drops there from a size that is far from underflow.
        """
        before, just_beyond, beyond = values
        least = jnp.min(history, where=history > 0, initial=np.inf)
        reaches = (just_beyond == 0) & (least > float(jnp.finfo(value.dtype).tiny) ** 0.9)
        faded = (least < self.eps**_FADED * history[0]) & (value >= 0) & ~reaches
        return faded & (beyond <= value) & (value < self.eps * before)

    def unbounded_at_edge(
        self, point: jax.Array, hidden_gain: jax.Array, status: jax.Array
    ) -> jax.Array:
        """Whether only rounding stopped a fall without limit towards the edge of a constraint.

        If the objective has a finite limit there, its slope in the logarithm of the distance dies
        away. If it falls like that logarithm, as a density's does when its scale shrinks, the
        slope is the same at points further inside. That is so of a scale with a true optimum
        too, but there neither that slope nor a gain of its size is left at the point.
        """
        if not self.constrained.any():
            return jnp.array(False)
        leaves = np.repeat(np.arange(len(self.sizes)), self.sizes)
        members = leaves == np.flatnonzero(self.problem.constrained)[:, None]
        directions = jnp.asarray(np.concatenate([members, -1.0 * members]), point.dtype)

        def rounded(point: jax.Array) -> jax.Array:
            values = self.problem.constrain(self.unravel(point))
            return ravel_pytree(self.problem.unconstrain(values))[0]

        def along(inward: jax.Array) -> jax.Array:
            # Beside a bound other than 0, a value runs out of digits and stops moving.
            beyond = point - _LOG_STEP * inward
            last = rounded(beyond)
            pinned = jnp.isfinite(last) & (inward * (last - beyond) > _LOG_STEP - 1)
            origin, steps = jnp.where(pinned, last, point), jnp.arange(_PROBES, dtype=point.dtype)
            slopes = jax.lax.map(
                lambda t: inward * jax.grad(self)(origin + t * _LOG_STEP * inward), steps
            )
            near, far = slopes[1:-1], slopes[2:]
            persists = (far > 0) & (far < _SAME_SLOPE * near)
            level = persists & (near < _SAME_SLOPE * far)
            falling = (status == int(Status.CONVERGED)) & (slopes[:1] > near / 2)
            unfinished = level & (falling | (hidden_gain > near / 10))
            return (pinned & persists[0]).any() | (unfinished[:-1] & level[1:]).any()

        return jax.lax.map(along, directions).any()

    def _at_bound(self, point: jax.Array, step: jax.Array) -> jax.Array:
        """Which coordinates lead along `step` to a finite value, on the edge of a constraint."""
        ahead = [self.problem.constrain(self.unravel(point + t * step)) for t in (0, 30, 60)]
        slows = [
            jnp.all(jnp.isfinite(c) & (abs(c - b) <= abs(b - a) / 2 + 4 * self.eps * abs(a)))
            for a, b, c in zip(*ahead, strict=True)
        ]
        return self.constrained & jnp.repeat(jnp.stack(slows), self.sizes)
