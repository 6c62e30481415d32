"""Runs a solver that knows nothing of the model on each fit of a batch."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Bound, Problem, Solution, Solver, Work
from jaxml._core.status import usable
from jaxml._data.rows import Data
from jaxml._math.arrays import put
from jaxml._math.special import with_slope_of
from jaxml._programs import Jitted, jit, transforming
from jaxml._runtime.batching import in_chunks, over_fits
from jaxml._runtime.failures import undefined_unless
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import is_float, select
from jaxml.solvers._implicit import at_optimum


class OneByOne(Solver):
    """A solver of single problems, which is differentiated through its steps.

    Attributes:
        tiny: Whether a step does so little that even a CPU should take several fits at once.
    """

    tiny: bool = False

    @abc.abstractmethod
    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array) -> Solution:
        """Fits a model to the rows that have weight."""

    def differentiable_fit(
        self, model: Bound, data: Data, groups: Any, key: jax.Array, absent: Any
    ) -> Solution:
        """The same fit with all its derivatives, given the `Work.absent` rows."""
        if absent is None:
            return self.fit(model, data, groups, key)
        if self.random:  # Any weight at all would change which rows are drawn.
            return self.fit(model, data.revealing(absent, False), groups, key)
        still, rows = jax.lax.stop_gradient((model, data))
        solution = jax.lax.stop_gradient(self).fit(still, rows, groups, key)
        twin = self.fit(model, model.revealing(solution.params, data, absent), groups, key)
        return with_slopes_of(solution, twin)

    def for_fit(self, work: Work, place: tuple[Any, ...]) -> "OneByOne":
        """The solver with what it needs to know of the fit at one place of `Work.shape`."""
        return self

    def solve(self, work: Work) -> Solution:
        solution = in_chunks(_program(), padded(work), math.prod(work.shape))
        return jax.tree.map(lambda leaf: leaf.reshape(*work.shape, *leaf.shape[1:]), solution)

    def replaced(self, work: Work, solution: Solution, fits: np.ndarray) -> Solution:
        """A solution with this solver's fits at some flat indices."""
        place, new = np.unravel_index(fits, work.shape), in_chunks(_fits, padded(work), fits)
        return jax.tree.map(lambda old, own: put(old, place, own), solution, new)

    def blank(self, work: Work) -> Solution:
        """Zeros in the form of what `solve` gives."""
        shapes = _program().eval_shape(padded(work), np.zeros(1, np.int32))
        return jax.tree.map(lambda a: np.zeros(work.shape + a.shape[1:], a.dtype), shapes)


class Converging(OneByOne):
    """A solver that ends at an optimum, and is differentiated there."""

    @abc.abstractmethod
    def minimize(self, problem: Problem, data: Data) -> Solution:
        """Solves one problem. The solution's `params` are the list `theta`."""

    def follow(self, problem: Problem, data: Data, theta: list[jax.Array]) -> list[jax.Array]:
        """The optimum `theta`, as a function of the problem and its `masked` data."""
        return at_optimum(lambda theta: problem.objective(theta, data), theta)

    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array) -> Solution:
        problem = model.problem(data, jax.random.split(key)[0])
        solution = self.minimize(problem, data)
        return dataclasses.replace(solution, params=problem.params(solution.params))

    def differentiable_fit(
        self, model: Bound, data: Data, groups: Any, key: jax.Array, absent: Any
    ) -> Solution:
        key = jax.random.split(key)[0]
        still, rows = jax.lax.stop_gradient((model, data))
        problem = still.problem(rows, key)
        solution = self.minimize(problem, rows)
        near = select(usable(solution.status), solution.params, problem.start)
        if absent is not None:
            data = model.revealing(problem.params(near), data, absent)
            data = data.revealing(absent, data.revealed & _has_slope(problem, near, rows))
        moving, data = model.problem(data, key), data.masked()
        theta = self.follow(moving, data, near)
        solution = dataclasses.replace(solution, params=problem.params(solution.params))
        return at_convergence(solution, moving.params(theta), moving.objective(theta, data))


def _has_slope(problem: Problem, theta: list[jax.Array], data: Data) -> jax.Array:
    """Which rows' losses have a finite gradient. It uses reverse mode, which every loss has."""
    losses, pull_back = jax.vjp(lambda theta: problem.losses(theta, data, None), theta)
    gradient, push_forward = jax.vjp(pull_back, jnp.zeros_like(losses))
    return jnp.isfinite(push_forward(jax.tree.map(jnp.ones_like, gradient))[0])


def with_slopes_of(values: Any, twins: Any) -> Any:
    """A pytree with the derivatives of another that holds the same values."""
    return jax.tree.map(lambda a, b: with_slope_of(a, b) if is_float(a) else a, values, twins)


def at_convergence(solution: Solution, params: Any, objective: jax.Array) -> Solution:
    """A solution with the derivatives of its optimum. The way there has none."""
    history = solution.history
    if history is not None:
        history = undefined_unless(np.False_, jnp.broadcast_to(objective, history.shape))
    twin = dataclasses.replace(solution, params=params, objective=objective, history=history)
    return with_slopes_of(solution, twin)


def _program() -> Jitted:
    return _differentiable_fits if transforming() else _fits


def padded(work: Work) -> Work:
    """The work as programs take it. Its first fits are the real ones, and keep their indices."""
    models = work.models.compact()
    return to_device(
        dataclasses.replace(work, models=models if transforming() else models.padded())
    )


def _one_fit(work: Work, index: jax.Array) -> tuple[Any, Any, Data, Any, jax.Array]:
    place = candidate, fold, seed = jnp.unravel_index(index, work.shape)
    model = work.models[candidate]
    solver = model.solver.for_fit(work, place)
    return solver, model, work.training(fold), work.folds.groups, work.key(seed)


@jit
def _fits(work: Work, indices: jax.Array) -> Solution:
    def one(index: jax.Array) -> Solution:
        solver, *rest = _one_fit(work, index)
        return solver.fit(*rest)

    return over_fits(one, indices, work.data, work.models[0].solver.tiny)


@jit
def _differentiable_fits(work: Work, indices: jax.Array) -> Solution:
    @jax.checkpoint
    def one(index: jax.Array) -> Solution:
        solver, *rest = _one_fit(work, index)
        return solver.differentiable_fit(*rest, work.absent)

    return over_fits(one, indices, work.data)
