"""A test of convergence that depends on the units of neither the objective nor the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml._core.contracts import Problem
from jaxml._core.status import Status
from jaxml._data.rows import Data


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

        Args:
            point: The parameters.
            curvature: The diagonal of the Hessian, or an estimate of it.
            size: The second result of `with_size`, if it is at hand.
        """
        size = self.with_size(point)[1] if size is None else size
        # Where the objective tends to 0, the rounding of the parameters is the limit.
        reach = jnp.maximum(jnp.abs(point), jnp.abs(point - self.start))
        grain = jnp.sum(jnp.abs(curvature) * (4 * self.eps * reach) ** 2)
        return self.eps * size + grain + jnp.sqrt(grain * size / len(self.data.weight)) / 4

    def verdict(self, point: jax.Array, step: jax.Array, status: jax.Array) -> jax.Array:
        """Corrects a status if `point` is not finite, or lies on a tail that falls for ever.

        On such a tail, Newton's `step` stays long however flat it gets, the slope ahead never
        turns upward, and the slope behind grows far faster than a parabola's.
        """
        step = jnp.where(jnp.abs(step) > 1e-3 * jnp.abs(point), step, 0)
        if self.constrained.any():
            step = jnp.where(self._at_bound(point, step), 0, step)

        def slope(t: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(self, (point + t * step,), (step,))

        values, (here, behind, ahead) = jax.lax.map(slope, jnp.array([0, -2.5, 30], point.dtype))
        endless = (here < 0) & (behind < 8 * here) & (ahead <= -here / 100)
        status = jnp.where(endless, jnp.int32(Status.NO_OPTIMUM), status)
        finite = jnp.isfinite(values[0]) & jnp.isfinite(point).all()
        return jnp.where(finite, status, jnp.int32(Status.DIVERGED))

    def _at_bound(self, point: jax.Array, step: jax.Array) -> jax.Array:
        """Which coordinates lead along `step` to a finite value, on the edge of a constraint."""
        ahead = [self.problem.constrain(self.unravel(point + t * step)) for t in (0, 30, 60)]
        slows = [
            jnp.all(jnp.isfinite(c) & (abs(c - b) <= abs(b - a) / 2 + 4 * self.eps * abs(a)))
            for a, b, c in zip(*ahead, strict=True)
        ]
        return self.constrained & jnp.repeat(jnp.stack(slows), self.sizes)
