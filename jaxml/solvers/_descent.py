"""Gradient descent with any Optax optimiser."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxml._checks import count, require
from jaxml._runtime.data import Data
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.staging import Staged, abstract, stage
from jaxml._runtime.trees import frozen, select, static
from jaxml.model import Bound, Problem, Solution, Solver
from jaxml.solvers._generic import OneByOne
from jaxml.solvers._sampling import Batches, hold_out
from jaxml.status import Status

# A step is tiny below this many parameters times rows.
_TINY = 5000


@frozen
class _Cost:
    """The objective over the total weight, as estimated from `rows`."""

    problem: Problem
    rows: Data
    total: jax.Array
    key: jax.Array

    def __call__(self, theta: list[jax.Array]) -> jax.Array:
        loss = self.problem.loss(theta, self.rows, self.key)
        return (loss + self.problem.penalty(theta)) / (self.total * self.problem.unit)


class _State(NamedTuple):
    theta: list[jax.Array]
    optimizer: list[jax.Array]


@frozen
class Descent(OneByOne):
    """See `descent`. Binding replaces the optimiser with its traced `init` and `update`."""

    optimizer: Any = static()
    length: int = static()
    in_epochs: bool = static()
    batch_size: int | None = static()
    holdout: float = static()
    patience: int | None = static()
    init: Staged | None = None
    update: Staged | None = None
    tiny: bool = static(default=False)

    @property
    def random(self) -> bool:
        return self.batch_size is not None or self.holdout > 0

    def bind(self, model: Bound, data: Data, structure: Any) -> Solver:
        optimizer = optax.with_extra_args_support(self.optimizer)
        layouts = []

        def init(theta: list[jax.Array]) -> list[jax.Array]:
            state, layout = jax.tree.flatten(optimizer.init(structure(theta)))
            layouts.append(layout)
            return [jnp.asarray(leaf) for leaf in state]

        def update(state: _State, value: jax.Array, slope: list[jax.Array], cost: _Cost) -> _State:
            params, grad = structure(state.theta), structure(slope)
            change, memory = optimizer.update(
                grad,
                jax.tree.unflatten(layouts[0], state.optimizer),
                params,
                value=value,
                grad=grad,
                value_fn=lambda params: cost(jax.tree.leaves(params)),
            )
            new = _State(*map(jax.tree.leaves, (optax.apply_updates(params, change), memory)))
            return jax.tree.map(lambda a, like: jnp.asarray(a, like.dtype), new, state)

        def first_cost(model: Bound, data: Data) -> _Cost:
            key = fixed_key()
            size = len(data.weight)
            rows = data.rows(jnp.arange(min(self.batch_size or size, size)))
            return _Cost(model.problem(data, key), rows, data.weight.sum(), key)

        cost = jax.eval_shape(first_cost, *abstract((model, data)))
        theta = cost.problem.start
        start = stage(init, theta)
        step = stage(update, _State(theta, start.shape), cost.total, theta, cost)
        tiny = len(cost.rows.weight) * sum(leaf.size for leaf in theta) < _TINY
        return dataclasses.replace(self, optimizer=None, init=start, update=step, tiny=tiny)

    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array) -> Solution:
        init_key, solver_key, split_key = jax.random.split(key, 3)
        problem, judges = model.problem(data, init_key), None
        if self.holdout:
            data, judges = hold_out(data, groups, self.holdout, split_key)
        found = self.minimize(problem, data, solver_key, judges)
        return dataclasses.replace(found, params=problem.params(found.params))

    def minimize(
        self, problem: Problem, data: Data, key: jax.Array, judges: Data | None = None
    ) -> Solution:
        assert self.init is not None
        whole, total = data.masked(), data.weight.sum()
        first = _State(problem.start, self.init(problem.start))
        shuffle_key, noise_key = jax.random.split(key)
        batches = Batches(data, self.batch_size, shuffle_key) if self.batch_size else None

        def step(state: _State, number: jax.Array, order: Any = None) -> tuple[_State, jax.Array]:
            assert self.update is not None
            rows = whole if batches is None else batches.at(number, order)
            cost = _Cost(problem, rows, total, jax.random.fold_in(noise_key, number))
            value, slope = jax.value_and_grad(cost)(state.theta)
            return self.update(state, value, slope, cost), value * problem.unit

        def epoch(state: _State, number: jax.Array) -> tuple[_State, jax.Array]:
            assert batches is not None
            order = batches.order(number, jnp.arange(batches.most * batches.size))

            def maybe(state: _State, place: jax.Array) -> tuple[_State, jax.Array]:
                state, value = jax.lax.cond(
                    place < batches.per_epoch,
                    lambda: step(state, number * batches.per_epoch + place, order),
                    lambda: (state, jnp.zeros_like(total)),
                )
                return state, value * batches.share(place)

            state, values = jax.lax.scan(maybe, state, jnp.arange(batches.most, dtype=jnp.int32))
            return state, values.sum()

        per_round = batches.per_epoch if batches and self.in_epochs else 1
        round_ = epoch if batches and self.in_epochs else step
        if judges is None:
            last, history = jax.lax.scan(round_, first, jnp.arange(self.length, dtype=jnp.int32))
            theta, rounds, validation = last.theta, self.length, None
        else:
            theta, rounds, history, validation = self._stop_early(round_, first, problem, judges)
        before, after = (problem.objective(point, whole) for point in (first.theta, theta))
        finite = jnp.all(jnp.stack([jnp.isfinite(leaf).all() for leaf in [after, *theta]]))
        sound = finite & (after - before <= 10 * jnp.abs(before))
        status = jnp.where(sound, jnp.int32(Status.FINISHED), jnp.int32(Status.DIVERGED))
        steps = jnp.int32(rounds * per_round)
        return Solution(theta, status, steps, after, history, validation=validation)

    def _stop_early(self, round_: Any, first: _State, problem: Problem, judges: Data) -> Any:
        """Keeps the parameters that do best on `judges`, and stops when its patience runs out."""
        nan = jnp.full((), jnp.nan, judges.weight.dtype)

        def train(carry: Any, number: jax.Array) -> Any:
            state, best, lowest, waited, rounds = carry
            state, value = round_(state, number)
            loss = problem.loss(state.theta, judges) / judges.weight.sum()
            better = loss < lowest
            best, lowest = select(better, (state.theta, loss), (best, lowest))
            waited = jnp.where(better, 0, waited + 1)
            return (state, best, lowest, waited, rounds + 1), (value, loss)

        def maybe(carry: Any, number: jax.Array) -> Any:
            hopeful = carry[3] < (self.patience or self.length)
            return jax.lax.cond(hopeful, train, lambda carry, _: (carry, (nan, nan)), carry, number)

        nothing = [jnp.full_like(leaf, jnp.nan) for leaf in first.theta]
        start = first, nothing, jnp.full_like(nan, jnp.inf), jnp.int32(0), jnp.int32(0)
        last, curves = jax.lax.scan(maybe, start, jnp.arange(self.length, dtype=jnp.int32))
        return last[1], last[4], *curves


def descent(
    optimizer: optax.GradientTransformation,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    holdout: float = 0.0,
    patience: int | None = None,
) -> Solver:
    """Takes a fixed number of steps with an Optax optimiser, and returns the last iterate.

    The gradient is that of the objective divided by the total weight, so a learning rate means
    what it does in a textbook. `Fit.history` records that cost before each step, or its mean
    over each epoch. A fit that ends non-finite, or over ten times as far above its start as the
    start is from 0, has diverged.

    Args:
        optimizer: Any Optax optimiser.
        steps: How many steps to take. Give this or `epochs`.
        epochs: How many passes to make over the training rows.
        batch_size: Rows per step, reshuffled each epoch. By default, all of them.
        holdout: The fraction of the training rows, or of their groups, to set aside. The fit then
            returns the parameters that did best on them, checked after each step or epoch.
        patience: With `holdout`, stops after this many checks without a new best.

    Examples:
        >>> import jaxml as jm
        >>> model = jm.models.linear(solver=descent(optax.sgd(0.5), steps=50))
        >>> jm.fit(model, [1, 2, 3], [2, 4, 6]).params.coef.round(6)
        array([2.])
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError("optimizer must be an Optax optimiser, such as optax.adam(0.01).")
    if (steps is None) == (epochs is None):
        raise ValueError("Give descent either steps or epochs.")
    length = count("steps", steps) if epochs is None else count("epochs", epochs)
    size = None if batch_size is None else count("batch_size", batch_size)
    require(0 <= holdout < 1, "holdout", holdout, "be a fraction from 0 up to 1")
    if patience is not None and not holdout:
        raise ValueError("patience needs rows to judge by. Pass holdout, such as 0.1.")
    patience = None if patience is None else count("patience", patience)
    return Descent(optimizer, length, epochs is not None, size, float(holdout), patience)
