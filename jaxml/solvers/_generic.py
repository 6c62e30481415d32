"""Runs a solver that knows nothing of the model on each fit of a batch."""

import abc
import math

import jax
import jax.numpy as jnp

from jaxml._runtime.inputs import Data
from jaxml._runtime.precision import to_device
from jaxml.model import Problem, Solution, Solver, Work


class OneByOne(Solver):
    """A solver of single problems."""

    @abc.abstractmethod
    def minimize(self, problem: Problem, data: Data, key: jax.Array) -> Solution:
        """Solves one problem. The solution's `params` are the list `theta`."""

    def solve(self, work: Work) -> Solution:
        return _solve(to_device(work))


@jax.jit
def _solve(work: Work) -> Solution:
    def one(index: jax.Array) -> Solution:
        candidate, fold, seed = jnp.unravel_index(index, work.shape)
        model, data = work.models[candidate], work.training(fold)
        init_key, solver_key = jax.random.split(work.key(seed))
        problem = model.problem(data, init_key)
        found = model.solver.minimize(problem, data, solver_key)
        params = problem.params(found.params)
        return Solution(params, found.status, found.steps, found.objective, found.history)

    at_once = None if jax.default_backend() == "cpu" else 256
    found = jax.lax.map(one, jnp.arange(math.prod(work.shape)), batch_size=at_once)
    return jax.tree.map(lambda leaf: leaf.reshape(*work.shape, *leaf.shape[1:]), found)
