"""Gradient descent with any Optax optimiser."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml._core.contracts import Bound, Problem, Solution, Solver, Work
from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._input.checks import count, require
from jaxml._math.rows import by_rows
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.staging import abstract
from jaxml._runtime.trees import frozen, select, static
from jaxml.solvers._generic import OneByOne
from jaxml.solvers._holdout import hold_out
from jaxml.solvers._privacy import RowGradients
from jaxml.solvers._sampling import Batches
from jaxml.solvers._stepper import State, Stepper, staged_optimizer

# A step is tiny below this many parameters times rows.
_TINY = 5000


@frozen
class _Cost:
    """The objective over the total weight, as estimated from `rows`.

    Attributes:
        share: The fraction of the training rows that `rows` are, or None for all.
        coupled: Whether a row's loss depends on the other rows.
    """

    problem: Problem
    rows: Data
    share: jax.Array | None
    total: jax.Array
    key: jax.Array
    coupled: bool = static(default=False)

    def __call__(self, theta: list[jax.Array]) -> jax.Array:
        loss = self.problem.loss(theta, self.rows, self.key)
        return (loss + self.problem.penalty(theta)) / (self.total * self.problem.unit)

    def by_row(self, theta: list[jax.Array]) -> RowGradients:
        """The gradient, in its parts."""
        if self.coupled:
            raise ValueError("It needs one gradient per row, but this model's loss couples rows.")
        problem, share = self.problem, 1 if self.share is None else self.share

        def loss(theta: list[jax.Array], row: jax.Array, key: jax.Array) -> jax.Array:
            own = by_rows(lambda leaf: leaf[row][None], self.rows)
            return problem.losses(theta, own, key)[0] / problem.unit

        keys = jax.random.split(self.key, len(self.rows.weight))
        rows = jax.vmap(jax.grad(loss), (None, 0, 0))(theta, jnp.arange(len(keys)), keys)
        prior = jax.grad(lambda theta: problem.penalty(theta) / (self.total * problem.unit))(theta)
        return RowGradients(rows, self.rows.weight * share, self.total * share, prior)


class _Progress(NamedTuple):
    """Early stopping's record: the validation losses are the `lowest` and the `latest`."""

    state: State
    best: list[jax.Array]
    lowest: jax.Array
    latest: jax.Array
    waited: jax.Array
    rounds: jax.Array


@frozen
class Descent(OneByOne):
    """See `descent`. Binding replaces the optimiser with its traced form, the `stepper`."""

    optimizer: Any = static()
    length: int = static()
    in_epochs: bool = static()
    batch_size: int | None = static()
    holdout: float = static()
    patience: int | None = static()
    stepper: Stepper | None = None
    tiny: bool = static(default=False)

    @property
    def random(self) -> bool:
        return self.batch_size is not None or self.holdout > 0

    def bind(self, model: Bound, data: Data, structure: Any) -> Solver:
        coupled = hasattr(model, "batch_loss")

        def first_cost(model: Bound, data: Data) -> _Cost:
            key = fixed_key()
            size = len(data.weight)
            rows = data.rows(jnp.arange(min(self.batch_size or size, size)))
            total = data.weight.sum()
            share = total if self.batch_size else None
            return _Cost(model.problem(data, key), rows, share, total, key, coupled)

        cost = jax.eval_shape(first_cost, *abstract((model, data)))
        theta = cost.problem.start
        stepper = staged_optimizer(self.optimizer, structure, theta, cost)
        tiny = len(cost.rows.weight) * sum(leaf.size for leaf in theta) < _TINY
        return dataclasses.replace(self, optimizer=None, stepper=stepper, tiny=tiny)

    def solve(self, work: Work) -> Solution:
        assert self.stepper is not None
        if self.stepper.random and not work.models[0].random:
            # Only the optimiser draws. The first seed gets its own key, and the rest get others.
            keys = np.array([[0, seed] for seed in range(len(work.keys))], np.uint32)
            work = dataclasses.replace(work, keys=keys)
        return super().solve(work)

    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array) -> Solution:
        init_key, solver_key, split_key = jax.random.split(key, 3)
        problem, validation_rows = model.problem(data, init_key), None
        if self.holdout:
            data, validation_rows = hold_out(model, problem, data, groups, self.holdout, split_key)
        found = self.minimize(problem, data, solver_key, validation_rows, key)
        return dataclasses.replace(found, params=problem.params(found.params))

    def minimize(
        self,
        problem: Problem,
        data: Data,
        key: jax.Array,
        validation_rows: Data | None = None,
        optimizer_key: jax.Array | None = None,
    ) -> Solution:
        stepper = self.stepper
        assert stepper is not None
        whole, total = data.masked(), data.weight.sum()
        first = stepper.first(problem.start, key if optimizer_key is None else optimizer_key)
        shuffle_key, noise_key = jax.random.split(key)
        batches = Batches(data, self.batch_size, shuffle_key) if self.batch_size else None

        def step(state: State, number: jax.Array, order: Any = None) -> tuple[State, jax.Array]:
            rows, share = (whole, None) if batches is None else batches.at(number, order)
            rows = dataclasses.replace(rows, revealed=None)  # As the optimiser was traced.
            cost = _Cost(problem, rows, share, total, jax.random.fold_in(noise_key, number))
            value, slope = jax.value_and_grad(cost)(state.theta)
            return stepper.update(state, value, slope, cost), value * problem.unit

        def epoch(state: State, number: jax.Array) -> tuple[State, jax.Array]:
            assert batches is not None
            order = batches.order(number, jnp.arange(batches.most * batches.size))

            def maybe(state: State, place: jax.Array) -> tuple[State, jax.Array]:
                state, value = jax.lax.cond(
                    place < batches.per_epoch,
                    lambda: step(state, number * batches.per_epoch + place, order),
                    lambda: (state, jnp.zeros_like(total)),
                )
                return state, value * batches.share(place)

            state, values = jax.lax.scan(maybe, state, jnp.arange(batches.most, dtype=jnp.int32))
            return state, values.sum()

        per_round: Any = batches.per_epoch if batches and self.in_epochs else 1
        round_ = epoch if batches and self.in_epochs else step
        if validation_rows is None:
            last, history = jax.lax.scan(round_, first, jnp.arange(self.length, dtype=jnp.int32))
            rounds: Any = self.length
            theta, validation = stepper.evaluation(last), None
        else:
            end, (history, validation) = self._stop_early(round_, first, problem, validation_rows)
            theta, rounds = end.best, end.rounds
        before, after = (problem.objective(point, whole) for point in (first.theta, theta))
        finite = jnp.all(jnp.stack([jnp.isfinite(leaf).all() for leaf in [after, *theta]]))
        sound = finite & (after - before <= 10 * jnp.abs(before))
        status = jnp.where(sound, jnp.int32(Status.FINISHED), jnp.int32(Status.DIVERGED))
        if validation_rows is not None:
            status = jnp.where(validation_rows.weight.any(), status, jnp.int32(Status.BAD_INPUT))
        steps = jnp.int32(rounds * per_round)
        return Solution(theta, status, steps, after, history, validation=validation)

    def _stop_early(
        self, round_: Any, first: State, problem: Problem, rows: Data
    ) -> tuple[_Progress, tuple[jax.Array, jax.Array]]:
        """Keeps the parameters that do best on `rows`, and stops when its patience runs out."""
        stepper, nan = self.stepper, jnp.full((), jnp.nan, rows.weight.dtype)
        assert stepper is not None

        def train(old: _Progress, number: jax.Array) -> Any:
            state, value = round_(old.state, number)
            theta = stepper.evaluation(state)
            loss = problem.loss(theta, rows) / rows.weight.sum()
            better = loss < old.lowest
            best, lowest = select(better, (theta, loss), (old.best, old.lowest))
            # Parameters that wait for the end of a period have not failed to improve.
            tried = loss != old.latest if stepper.periodic else 1
            waited = jnp.where(better, 0, old.waited + tried)
            return _Progress(state, best, lowest, loss, waited, old.rounds + 1), (value, loss)

        def maybe(old: _Progress, number: jax.Array) -> Any:
            hopeful = old.waited < (self.patience or self.length)
            return jax.lax.cond(hopeful, train, lambda old, _: (old, (nan, nan)), old, number)

        nothing = [jnp.full_like(leaf, jnp.nan) for leaf in first.theta]
        zero = jnp.int32(0)
        start = _Progress(first, nothing, jnp.full_like(nan, jnp.inf), nan, zero, zero)
        return jax.lax.scan(maybe, start, jnp.arange(self.length, dtype=jnp.int32))


def descent(
    optimizer: optax.GradientTransformation,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    holdout: float = 0.0,
    patience: int | None = None,
) -> Solver:
    """Takes a fixed number of steps with an Optax optimiser, and returns its last parameters.

    The gradient is that of the objective divided by the total weight, so a learning rate means
    what it does in a textbook. `Fit.history` records that cost before each step, or its mean
    over each epoch. A fit that ends non-finite, or over ten times as far above its start as the
    start is from 0, has diverged.

    Args:
        optimizer: An optimiser of `optax` or `optax.contrib`, run as its documentation says.
            Lookahead, SAM and schedule-free ones return their evaluation parameters.
        steps: How many steps to take. Give this or `epochs`.
        epochs: How many passes to make over the training rows.
        batch_size: Rows per step, reshuffled each epoch. By default, all of them.
        holdout: The fraction of the training rows, or of their groups, to set aside, class by
            class. The fit then returns the parameters that did best on them, checked after each
            step or epoch.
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
