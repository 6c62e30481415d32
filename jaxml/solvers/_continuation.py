"""Minimises a loss with a kink, by a run of ever less smoothed ones."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Bound, Problem, Solution, Solver
from jaxml._core.status import Status, usable
from jaxml._data.rows import Data
from jaxml._math.quantiles import typical_size
from jaxml._runtime.trees import frozen, select
from jaxml.solvers._generic import Converging

# The last width, over a typical row's loss, by bytes per number. The parameters err by about that.
_NARROWEST = {4: 3e-4, 8: 1e-8}
# If the steps run out below this width, the fit is near enough to use.
_NARROW = 1e-2
_SHRINKAGE = 10
_MAX_STAGES = 40


class _Stage(NamedTuple):
    theta: list[jax.Array]
    width: jax.Array
    steps: jax.Array
    number: jax.Array
    status: jax.Array


def _typical_loss(problem: Problem, data: Data, theta: list[jax.Array]) -> jax.Array:
    """A typical row's loss. It passes over the rows on the kink, unless most are."""
    losses, share = problem.losses(theta, data, None), data.weight / data.weight.sum()
    first = typical_size(problem.losses(problem.start, data, None), share)
    return jnp.maximum(typical_size(losses, share), 1e-4 * first)


@frozen
class Continuation(Converging):
    """Runs the `inner` solver at each width, from the last one's optimum."""

    inner: Converging

    def bind(self, model: Bound, data: Data, structure: Any) -> Solver:
        return Continuation(self.inner.bind(model, data, structure))  # type: ignore[arg-type]

    def minimize(self, problem: Problem, data: Data) -> Solution:
        data, running = data.masked(), jnp.int32(-1)

        def advance(stage: _Stage) -> _Stage:
            smoothed = dataclasses.replace(problem.smoothed(stage.width), start=stage.theta)  # type: ignore[type-var]
            solved = self.inner.minimize(smoothed, data)
            typical = _typical_loss(problem, data, solved.params)
            last = _NARROWEST[typical.dtype.itemsize] * typical
            # Past the margin, a hinge is flat where its smoothed form still falls.
            perfect = problem.objective(solved.params, data) == 0
            slow = (solved.status <= int(Status.STALLED)) & (stage.width < _NARROW * typical)
            sound = usable(solved.status)
            status = jnp.select(
                [perfect | (sound & (stage.width <= 1.01 * last)), sound, slow],
                [jnp.int32(Status.CONVERGED), running, jnp.int32(Status.FINISHED)],
                solved.status,
            )
            better = problem.objective(solved.params, data) <= problem.objective(stage.theta, data)
            theta = select(sound | better | ~slow, solved.params, stage.theta)
            width = jnp.maximum(jnp.minimum(stage.width, typical) / _SHRINKAGE, last)
            return _Stage(theta, width, stage.steps + solved.steps, stage.number + 1, status)

        width, zero = _typical_loss(problem, data, problem.start), jnp.int32(0)
        last = jax.lax.while_loop(
            lambda stage: (stage.status == running) & (stage.number < _MAX_STAGES),
            advance,
            _Stage(problem.start, width, zero, zero, running),
        )
        status = jnp.where(last.status == running, jnp.int32(Status.STEP_LIMIT), last.status)
        return Solution(last.theta, status, last.steps, problem.objective(last.theta, data))

    def follow(self, problem: Problem, data: Data, theta: list[jax.Array]) -> list[jax.Array]:
        typical = jax.lax.stop_gradient(_typical_loss(problem, data, theta))
        narrowest = problem.smoothed(_NARROWEST[typical.dtype.itemsize] * typical)
        return self.inner.follow(narrowest, data, theta)
