"""Where `descent` is, in enough detail to go on as if it had never stopped."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Problem
from jaxml._math.special import with_slope_of
from jaxml._runtime.trees import agree, frozen, select, static
from jaxml.solvers._stepper import State, Stepper


class Point(NamedTuple):
    """Parameters, with the model's state that goes with them."""

    theta: list[jax.Array]
    state: list[jax.Array]


class Iterate(NamedTuple):
    """All that a step changes.

    Attributes:
        stepped: The optimiser's parameters and state.
        state: The model's.
        average: The moving average, if one is kept.
        steps: How many have been taken since training began.
        epochs: How many epochs have begun since then.
        ceiling: The cost above which the fit has diverged.
    """

    stepped: State
    state: list[jax.Array]
    average: Point | None
    steps: jax.Array
    epochs: jax.Array
    ceiling: jax.Array

    def latest(self, stepper: Stepper) -> Point:
        """What the optimiser would predict with."""
        return Point(stepper.evaluation(self.stepped), self.state)

    def scored(self, stepper: Stepper) -> Point:
        """What the fit would predict with."""
        return self.latest(stepper) if self.average is None else self.average


class Record(NamedTuple):
    """Early stopping's best point, and the `lowest` and `latest` validation losses."""

    best: Point
    lowest: jax.Array
    latest: jax.Array
    waited: jax.Array


class Progress(NamedTuple):
    """Where a call of the solver is.

    Attributes:
        rounds: Its steps or epochs, with those that early stopping skipped.
        last_cost: The objective over the total weight as the last call ended, or NaN.
    """

    iterate: Iterate
    record: Record | None
    rounds: jax.Array
    last_cost: jax.Array

    def result(self, stepper: Stepper) -> Point:
        """What the fit returns."""
        return self.iterate.scored(stepper) if self.record is None else self.record.best

    def with_optimizer(self, leaves: list[jax.Array]) -> "Progress":
        """The same, with another state of the optimiser."""
        stepped = self.iterate.stepped._replace(optimizer=leaves)
        return self._replace(iterate=self.iterate._replace(stepped=stepped))


@frozen
class Checkpoint:
    """Progress that NumPy can hold: the optimiser's random keys are raw data.

    Attributes:
        layout: The path and the shape of each leaf of the optimiser's state.
        in_epochs: Whether the fit's history has an entry for each epoch, not each step.
    """

    progress: Progress
    layout: tuple[str, ...] = static()
    in_epochs: bool = static()

    @staticmethod
    def of(progress: Progress, stepper: Stepper, in_epochs: bool) -> "Checkpoint":
        leaves = stepper.raw(progress.iterate.stepped.optimizer)
        return Checkpoint(progress.with_optimizer(leaves), stepper.layout, in_epochs)

    def restored(self, stepper: Stepper, theta: list[jax.Array]) -> Progress:
        """The progress, for a solver with this stepper and these first parameters."""
        leaves = stepper.restored(self.progress.iterate.stepped.optimizer, theta)
        return self.progress.with_optimizer(leaves)


def going_on(earlier: Progress, fresh: Progress, problem: Problem, stepper: Stepper) -> Progress:
    """An earlier fit's progress, in the form of a new call that starts from its parameters.

    Other rows may be standardised differently. The iterate then moves to where those parameters
    now lie, and so do the copies of it that an optimiser keeps.
    """
    old, result = earlier.iterate, earlier.result(stepper)
    if (old.average and not fresh.iterate.average) or (earlier.record and not fresh.record):
        # What set the fit's parameters apart from the iterate is no longer kept.
        gaps = map(jnp.subtract, result.theta, old.latest(stepper).theta)
        stepped = stepper.moved_to(old.stepped, list(map(jnp.add, old.stepped.theta, gaps)))
        old = old._replace(stepped=stepped, state=result.state, average=None)
    tolerance = float(jnp.finfo(old.ceiling.dtype).eps) ** 0.5
    same = agree(problem.params(problem.start), problem.params(result.theta), tolerance)
    gaps = map(jnp.subtract, problem.start, result.theta)
    shift = [with_slope_of(jnp.where(same, 0, gap), gap) for gap in gaps]

    def moved(point: Any) -> Any:
        return point._replace(theta=list(map(jnp.add, point.theta, shift)))

    stepped = stepper.moved_to(old.stepped, moved(old.stepped).theta)
    iterate = old._replace(stepped=stepped, average=None)
    if fresh.iterate.average is not None:
        average = iterate.latest(stepper) if old.average is None else moved(old.average)
        iterate = iterate._replace(average=average)
    record = fresh.record
    if record is not None:
        record = (earlier.record or record)._replace(best=moved(result))
    return Progress(iterate, record, fresh.rounds, earlier.last_cost)


def revalidated(record: Record, loss: jax.Array) -> Record:
    """The record, given its best point's loss on validation rows that may be other ones."""
    same = agree(loss, record.lowest, float(jnp.finfo(loss.dtype).eps) ** 0.5)
    return select(same, record, Record(record.best, loss, loss, jnp.zeros_like(record.waited)))
