"""Gradient descent with any Optax optimiser."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml._core.contracts import Bound, Solution, Solver, Work
from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._input.checks import callables, count, is_traced, require
from jaxml._input.domains import BELOW_ONE
from jaxml._math.arrays import namespace, scan
from jaxml._programs import transforming
from jaxml._programs.staging import abstract
from jaxml._runtime import progress as bars
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.trees import Batch, frozen, host, select, static, take
from jaxml.solvers._checkpoint import Checkpoint, Progress, going_on, revalidated
from jaxml.solvers._cost import Cost
from jaxml.solvers._generic import OneByOne
from jaxml.solvers._holdout import hold_out
from jaxml.solvers._loop import Loop
from jaxml.solvers._stepper import Stepper, staged_optimizer

# A step is tiny below this many parameters times rows.
_TINY = 5000
# A smaller batch's cost may be too far from the objective for a later call to judge by.
_TYPICAL_BATCH = 32


@frozen
class Descent(OneByOne):
    """Steps of an Optax optimiser. Binding replaces it and its schedule with the `stepper`.

    Attributes:
        restarts: Whether the schedule counts from the start of the call, not that of training.
        full_batches: Whether each epoch's short last batch is left out.
        leg: If the call is run in parts, the steps or epochs in each.
        earlier: One fit's checkpoint, from an earlier call or the last leg.
        keep_fits: Whether that fit is to leave one.
    """

    optimizer: Any = static()
    schedule: Callable[[Any], Any] | None = static()
    average: Any
    length: int = static()
    in_epochs: bool = static()
    batch_size: int | None = static()
    holdout: float = static()
    patience: int | None = static()
    restarts: bool = static(default=False)
    stepper: Stepper | None = None
    tiny: bool = static(default=False)
    full_batches: bool = static(default=False)
    leg: int | None = static(default=None)
    earlier: Checkpoint | None = None
    keep_fits: bool = static(default=False)

    @property
    def random(self) -> bool:
        return self.batch_size is not None or self.holdout > 0

    def bind(self, model: Bound, data: Data, structure: Any) -> Solver:
        def first_cost(model: Bound, data: Data) -> Cost:
            key = fixed_key()
            size = len(data.weight)
            rows = data.rows(jnp.arange(min(self.batch_size or size, size)))
            total = data.weight.sum()
            share = total if self.batch_size else None
            return Cost(model.problem(data, key), rows, share, total, key, model.couples_rows)

        cost, dtype = jax.eval_shape(first_cost, *abstract((model, data))), data.weight.dtype
        theta, time = cost.problem.start, np.zeros((), dtype if self.in_epochs else "int32")
        return dataclasses.replace(
            self,
            optimizer=None,
            schedule=None,
            average=None if self.average is None else self.average.astype(dtype),
            stepper=staged_optimizer(self.optimizer, self.schedule, structure, theta, cost, time),
            tiny=len(cost.rows.weight) * sum(leaf.size for leaf in theta) < _TINY,
            full_batches=model.full_batches,
        )

    def solve(self, work: Work) -> Solution:
        assert self.stepper is not None
        if work.checkpoint is not None and work.checkpoint.layout != self.stepper.layout:
            raise ValueError(
                "init is a fit whose optimiser's state does not suit this optimiser. To go on, use "
                "the same kind. To start this one afresh from the parameters, pass init=fit.params "
                "or, for a model with state, init=(fit.params, fit.state)."
            )
        if self.full_batches and not is_traced(counts := self._training_counts(work)):
            size, fewest = min(self.batch_size or 0, work.folds.n), counts[counts > 0]
            if (fewest < size).any():
                raise ValueError(
                    f"batch_size is {self.batch_size}, but a fit has {fewest.min()} rows to train "
                    "on, and a model with state sees full batches only. Lower batch_size."
                )
        if self.stepper.random and not work.models[0].random:
            # Only the optimiser draws. The first seed gets its own key, and the rest get others.
            keys = np.array([[0, seed] for seed in range(len(work.keys))], np.uint32)
            work = dataclasses.replace(work, keys=keys)
        return super().solve(work)

    def solve_by_epoch(self, work: Work, watch: Callable[[Solution], Any]) -> Solution:
        batches = -(-work.folds.n // (self.batch_size or work.folds.n))
        leg = 1 if self.in_epochs else min(batches, self.length)
        model, legs = work.models.stacked, -(-self.length // leg)
        model = dataclasses.replace(model, solver=dataclasses.replace(model.solver, leg=leg))
        parts = dataclasses.replace(work, models=Batch(model, work.models.size), keep_fits=True)

        def advance(solution: Solution, number: Any) -> tuple[Solution, Any]:
            with bars.part(0 if transforming() else int(number), legs):
                solution = self.solve(dataclasses.replace(parts, checkpoint=solution.checkpoint))
            return solution, (watch(solution), solution.history, solution.validation)

        solution, by_leg = scan(advance, self.blank(parts), np.arange(legs))
        curves, *costs = jax.tree.map(lambda leaf: namespace(leaf).moveaxis(leaf, 0, 3), by_leg)
        flat = jax.tree.map(lambda leaf: leaf.reshape(*work.shape, -1)[..., : self.length], costs)
        checkpoint = solution.checkpoint if work.keep_fits else None
        solution = dataclasses.replace(solution, history=flat[0], validation=flat[1])
        return dataclasses.replace(solution, checkpoint=checkpoint, curves=curves)

    def for_fit(self, work: Work, place: tuple[Any, ...]) -> "Descent":
        earlier = take(work.checkpoint, place)
        return dataclasses.replace(self, earlier=earlier, keep_fits=work.keep_fits)

    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array) -> Solution:
        init_key, loop_key, split_key = jax.random.split(key, 3)
        problem, validation_rows = model.problem(data, init_key), None
        if self.holdout:
            data, validation_rows = hold_out(model, problem, data, groups, self.holdout, split_key)
        loop = Loop(self, problem, data, validation_rows, loop_key)
        end, (history, validation) = loop.run(self._start(loop, key), self.leg or self.length)
        resumed = self.earlier is not None and not self.leg
        noisy = self.keep_fits and (self.batch_size or _TYPICAL_BATCH) < _TYPICAL_BATCH
        end, objective = loop.concluded(end, thorough=resumed or noisy)
        last, sound = end.result(loop.stepper), end.last_cost <= end.iterate.ceiling
        sound = (sound & jnp.isfinite(objective)) | (end.rounds < self.length)
        sound &= jnp.stack([jnp.isfinite(leaf).all() for leaf in last.theta]).all()
        status = jnp.where(sound, jnp.int32(Status.FINISHED), jnp.int32(Status.DIVERGED))
        if validation_rows is not None:
            status = jnp.where(validation_rows.weight.any(), status, jnp.int32(Status.BAD_INPUT))
        if self.full_batches and (batches := loop.batches) is not None:
            status = jnp.where(batches.count < batches.size, jnp.int32(Status.BAD_INPUT), status)
        return Solution(
            problem.with_state(last.state).params(last.theta),
            status,
            end.iterate.steps,
            objective,
            history,
            validation=validation,
            checkpoint=Checkpoint.of(end, loop.stepper, self.in_epochs) if self.keep_fits else None,
        )

    def _start(self, loop: Loop, key: jax.Array) -> Progress:
        fresh = loop.first(key)
        if self.earlier is None:
            return fresh
        earlier = self.earlier.restored(loop.stepper, loop.problem.start)
        if self.leg:
            return select(earlier.rounds == 0, fresh, earlier)
        start = going_on(earlier, fresh, loop.problem, loop.stepper)
        if (record := start.record) is None:
            return start
        return start._replace(record=revalidated(record, loop.validation_loss(record.best)))

    def _training_counts(self, work: Work) -> Any:
        """About how many rows each fold takes its batches from."""
        counts = host(work.folds).training_counts(host(work.data.weight) > 0)
        return (counts - (self.holdout * counts).round()).astype(int)


def descent(
    optimizer: optax.GradientTransformation,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    holdout: float = 0.0,
    patience: int | None = None,
    schedule: Callable[[jax.Array], Any] | None = None,
    average: jax.typing.ArrayLike | None = None,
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
        schedule: A factor on the optimiser's updates, such as `optax.cosine_decay_schedule(1, 20)`.
            It is a function of the steps taken or, with `epochs`, of the epochs and their fraction.
        average: The decay per step, such as 0.99, of a moving average of the parameters and of the
            model's state. The fit is then scored on that average, and returns it.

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
    if schedule is not None:
        callables(schedule=schedule)
    decay = None if average is None else hyperparameter("average", average, BELOW_ONE)
    in_epochs = epochs is not None
    return Descent(optimizer, schedule, decay, length, in_epochs, size, float(holdout), patience)
