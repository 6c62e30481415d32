"""Runs a solver that knows nothing of the model on each fit of a batch."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxml._runtime.batching import AT_ONCE, in_chunks, on_cpu
from jaxml._runtime.data import Data
from jaxml._runtime.precision import to_device, transforming
from jaxml._runtime.trees import select
from jaxml._special import with_slope_of
from jaxml.model import Bound, Problem, Solution, Solver, Work
from jaxml.solvers._implicit import at_optimum
from jaxml.status import usable


class OneByOne(Solver):
    """A solver of single problems.

    Attributes:
        stationary: Whether it ends where the gradient of `Problem.objective` is 0. Such a solver
            is differentiated implicitly, and any other through its steps.
        tiny: Whether a step does so little that even a CPU should take several fits at once.
    """

    stationary: ClassVar[bool] = True
    tiny: bool = False

    @abc.abstractmethod
    def minimize(self, problem: Problem, data: Data, key: jax.Array) -> Solution:
        """Solves one problem. The solution's `params` are the list `theta`."""

    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array, traced: bool) -> Solution:
        """Fits a model to the rows that have weight."""
        init_key, solver_key = jax.random.split(key)
        problem = model.problem(data, init_key)
        if not (traced and self.stationary):
            found = self.minimize(problem, data, solver_key)
            return dataclasses.replace(found, params=problem.params(found.params))
        found = self.minimize(*jax.lax.stop_gradient((problem, data)), solver_key)
        rows = data.masked()
        near = select(usable(found.status), found.params, problem.start)
        theta = at_optimum(lambda theta: problem.objective(theta, rows), near)
        return dataclasses.replace(
            found,
            params=problem.params(jax.tree.map(with_slope_of, found.params, theta)),
            objective=with_slope_of(found.objective, problem.objective(theta, rows)),
        )

    def solve(self, work: Work) -> Solution:
        program = _traced if transforming() else _concrete
        found = in_chunks(program, to_device(work), math.prod(work.shape))
        return jax.tree.map(lambda leaf: leaf.reshape(*work.shape, *leaf.shape[1:]), found)


def _fit_each(work: Work, indices: jax.Array, traced: bool) -> Solution:
    def one(index: jax.Array) -> Solution:
        candidate, fold, seed = jnp.unravel_index(index, work.shape)
        model = work.models[candidate]
        return model.solver.fit(
            model, work.training(fold), work.folds.groups, work.key(seed), traced
        )

    at_once = (16 if work.models[0].solver.tiny and not traced else None) if on_cpu() else AT_ONCE
    return jax.lax.map(jax.checkpoint(one) if traced else one, indices, batch_size=at_once)


_concrete = jax.jit(lambda work, indices: _fit_each(work, indices, traced=False))
_traced = jax.jit(lambda work, indices: _fit_each(work, indices, traced=True))
