"""The training loop of one fit by `descent`: its steps, its epochs and its early stopping."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Problem
from jaxml._data.rows import Data
from jaxml._programs import lanes
from jaxml._runtime.trees import agree, is_float, select
from jaxml.solvers._checkpoint import Iterate, Point, Progress, Record
from jaxml.solvers._cost import Cost
from jaxml.solvers._sampling import Batches
from jaxml.solvers._stepper import Stepper


def _far_above(cost: jax.Array) -> jax.Array:
    return cost + 10 * jnp.abs(cost)


class Loop:
    """One fit by a bound `Descent`. A round is a step or an epoch, whichever that counts."""

    def __init__(
        self, options: Any, problem: Problem, data: Data, validation: Data | None, key: jax.Array
    ) -> None:
        self.options, self.problem, self.validation_rows = options, problem, validation
        self.stepper: Stepper = options.stepper
        self.whole, self.total = data.masked(), data.weight.sum()
        shuffle_key, self.noise_key = jax.random.split(key)
        self.batches = None
        if options.batch_size:
            self.batches = Batches(data, options.batch_size, shuffle_key, options.full_batches)

    def first(self, optimizer_key: jax.Array) -> Progress:
        """Where training begins."""
        stepped, state = self.stepper.first(self.problem.start, optimizer_key), self.problem.state
        zero, nan = jnp.int32(0), jnp.full_like(self.total, jnp.nan)
        point, record = Point(stepped.theta, state), None
        average = None if self.options.average is None else point
        if self.validation_rows is not None:
            nothing = point._replace(theta=[jnp.full_like(leaf, jnp.nan) for leaf in point.theta])
            record = Record(nothing, jnp.full_like(nan, jnp.inf), nan, zero)
        return Progress(Iterate(stepped, state, average, zero, zero, nan), record, zero, nan)

    def run(self, progress: Progress, rounds: int) -> tuple[Progress, tuple[Any, Any]]:
        """Takes some rounds, and gives each one's cost and validation loss, or NaN if skipped."""
        options, nan = self.options, jnp.full_like(self.total, jnp.nan)
        may_overrun, blank = options.length % rounds > 0, (nan, progress.record and nan)

        def advance(old: Progress, _: None) -> tuple[Progress, Any]:
            going: Any = old.rounds < options.length
            if options.patience and old.record is not None:
                going &= old.record.waited < options.patience
            if options.patience or may_overrun:
                new, losses = lanes.if_any(going, lambda: self._round(old), lambda: (old, blank))
            else:
                new, losses = self._round(old)
            return new._replace(rounds=old.rounds + 1), losses

        return jax.lax.scan(advance, progress, length=rounds)

    def validation_loss(self, point: Point) -> jax.Array:
        """The mean loss of the rows set aside."""
        rows = self.validation_rows
        assert rows is not None
        return self.problem.with_state(point.state).loss(point.theta, rows) / rows.weight.sum()

    def concluded(self, end: Progress, thorough: bool) -> tuple[Progress, jax.Array]:
        """The progress with its `last_cost` and `ceiling`, and the objective if it is over.

        The first step's cost nearly always shows that the fit has not diverged. The pass over the
        rows at the start is made only if it does not, or to be `thorough`.
        """
        start, last = Point(self.problem.start, self.problem.state), end.result(self.stepper)
        nan, ceiling = jnp.full_like(self.total, jnp.nan), end.iterate.ceiling

        def cost(point: Point) -> jax.Array:
            objective = self.problem.with_state(point.state).objective(point.theta, self.whole)
            return objective.astype(nan.dtype)

        # As turns of one loop, the two passes are compiled once.
        def visit(wanted: jax.Array, is_last: jax.Array) -> tuple[jax.Array, jax.Array]:
            value = lanes.if_any(wanted, lambda: cost(select(is_last, last, start)), lambda: nan)
            return wanted & (thorough | ~(value <= ceiling * self.total)), value

        over = end.rounds >= self.options.length
        after, before = jax.lax.scan(visit, over, jnp.array([True, False]))[1]
        # Going on with the same objective keeps the ceiling that it had.
        first = jax.lax.stop_gradient(before / self.total)
        same = agree(first, end.last_cost, float(jnp.finfo(nan.dtype).eps) ** 0.5)
        ceiling = jnp.where(same, ceiling, jnp.fmax(ceiling, _far_above(first)))
        iterate = end.iterate._replace(ceiling=ceiling)
        return end._replace(iterate=iterate, last_cost=after / self.total), after

    def _round(self, old: Progress) -> tuple[Progress, tuple[Any, Any]]:
        by_epoch = self.batches is not None and self.options.in_epochs
        iterate, cost = self._epoch(old.iterate) if by_epoch else self._next_step(old)
        if (record := old.record) is None:
            return old._replace(iterate=iterate), (cost, None)
        point = iterate.scored(self.stepper)
        loss = self.validation_loss(point)
        better = loss < record.lowest
        best, lowest = select(better, (point, loss), (record.best, record.lowest))
        # Parameters that wait for the end of a period have not failed to improve.
        tried = loss != record.latest if self.stepper.periodic else 1
        record = Record(best, lowest, loss, jnp.where(better, 0, record.waited + tried))
        return old._replace(iterate=iterate, record=record), (cost, loss)

    def _next_step(self, old: Progress) -> tuple[Iterate, jax.Array]:
        epoch, batch = old.iterate.steps, None
        if self.batches is not None:
            steps, per_epoch = old.iterate.steps, self.batches.per_epoch
            epoch = jax.lax.div(steps, per_epoch)
            batch = self.batches.at(epoch, jax.lax.rem(steps, per_epoch))
        time = old.rounds if self.options.restarts else old.iterate.steps
        iterate, cost = self._step(old.iterate, batch or (self.whole, None), time)
        return iterate._replace(epochs=epoch + 1), cost

    def _epoch(self, iterate: Iterate) -> tuple[Iterate, jax.Array]:
        batches, epoch = self.batches, iterate.epochs
        assert batches is not None
        order = batches.order(epoch, jnp.arange(batches.most * batches.size))

        def maybe(old: Iterate, place: jax.Array) -> tuple[Iterate, jax.Array]:
            time = epoch + place.astype(self.total.dtype) / batches.per_epoch
            new, cost = jax.lax.cond(
                place < batches.per_epoch,
                lambda: self._step(old, batches.at(epoch, place, order), time),
                lambda: (old, jnp.zeros_like(self.total)),
            )
            return new, cost * batches.share_of_epoch(place)

        iterate, costs = jax.lax.scan(maybe, iterate, jnp.arange(batches.most, dtype=jnp.int32))
        return iterate._replace(epochs=epoch + 1), costs.sum()

    def _step(self, old: Iterate, batch: Any, time: jax.Array) -> tuple[Iterate, jax.Array]:
        rows, share = batch
        rows = dataclasses.replace(rows, revealed=None)  # As the optimiser was traced.
        key = jax.random.fold_in(self.noise_key, old.steps)
        cost = Cost(self.problem.with_state(old.state), rows, share, self.total, key)
        (value, state), slope = jax.value_and_grad(cost.with_state, has_aux=True)(old.stepped.theta)
        stepped = self.stepper.update(old.stepped, value, slope, cost, time)
        value = (value * self.problem.unit).astype(self.total.dtype)
        ceiling = jnp.where(old.steps == 0, _far_above(jax.lax.stop_gradient(value)), old.ceiling)
        new = Iterate(stepped, state, None, old.steps + 1, old.epochs, ceiling)
        return new._replace(average=old.average and self._averaged(old.average, new)), value

    def _averaged(self, average: Point, new: Iterate) -> Point:
        """The steps' weights fall geometrically with their age, and sum to 1."""
        decay = self.options.average
        gain = (1 - decay) / (1 - decay**new.steps)

        def toward(old: jax.Array, latest: jax.Array) -> jax.Array:
            if not is_float(old):
                return latest
            old = jnp.where(jnp.isfinite(old), old, latest)
            return jnp.where(jnp.isfinite(latest), old + gain * (latest - old), latest)

        return jax.tree.map(toward, average, new.latest(self.stepper))
