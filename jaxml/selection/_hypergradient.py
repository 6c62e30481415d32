"""Tunes positive hyperparameters by descending the held-out loss in their logarithms.

Many of them can fit the folds' noise, so the descent stops early. It is first run with each fold
set aside in turn, and then on all the folds for as many steps as served those folds best.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml._core.contracts import Model
from jaxml._core.status import usable, warn
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._input.checks import count, is_traced
from jaxml._input.domains import POSITIVE
from jaxml._input.tables import by_position
from jaxml._math.arrays import namespace
from jaxml._programs import jit
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import frozen, host, select, static, take
from jaxml.fitting import _training
from jaxml.models._groups import CandidateBatch, bind, made
from jaxml.selection._classes import classes_of
from jaxml.selection._evaluation import loss_name
from jaxml.selection._grid import Grid
from jaxml.selection._result import CrossValidation
from jaxml.selection._rounds import Plan, run

Values = dict[str, Any]

_MOST_FOLDS, _MOST_SET_ASIDE = 50, 10
# About how far a step moves the logarithms: all of a keyword's together, and each on its own.
_COMMON_RATE, _ENTRY_RATE = 0.5, 0.15
# For this share of the steps they move together only, so the descent passes the best common scale.
_COMMON_SHARE = 0.3


@frozen
class Start:
    """The first values, by keyword, and the most steps to take from them."""

    values: Values
    steps: int = static()

    @staticmethod
    def of(start: Any, steps: Any) -> "Start":
        if not isinstance(start, Mapping) or not start:
            raise ValueError(
                f"start must map keywords to positive values, but it is {start!r:.60}."
            )
        read = {}
        for keyword, value in start.items():
            name = f"start[{keyword!r}]"
            read[keyword] = hyperparameter(name, by_position(name, value), POSITIVE, None)
        return Start(read, count("steps", steps))


@frozen
class _Binding:
    """The bound model as a function of the hyperparameters, for all the folds or for each.

    Attributes:
        traced: Gives the leaves that depend on them, and None for the others.
        constant: The reverse.
    """

    traced: Staged
    constant: list[Any]
    structure: Any = static()

    @staticmethod
    def of(make: Callable[[Values], Any], values: Values) -> "_Binding":
        constants = []

        def traced(values: Values) -> list[Any]:
            leaves, structure = jax.tree.flatten(make(values))
            constants.append(([None if is_traced(a) else a for a in leaves], structure))
            return [leaf if is_traced(leaf) else None for leaf in leaves]

        return _Binding(stage(traced, values), *constants[0])

    def __call__(self, values: Values) -> list[CandidateBatch]:
        leaves = (
            a if b is None else b for a, b in zip(self.traced(values), self.constant, strict=True)
        )
        pairs, no_predictor = jax.tree.unflatten(self.structure, leaves), cast(Any, None)
        return [CandidateBatch([0], models, data, [no_predictor]) for models, data in pairs]


class _Scores(NamedTuple):
    """Of the fold that was set aside."""

    loss: jax.Array
    status: jax.Array
    weight: jax.Array


def descended(
    start: Start, make: Callable[..., Model], folds: Folds, inputs: Inputs, init: Any
) -> tuple[Grid, CrossValidation]:
    """The one candidate that the descent ends at, and the scores, by step, that stopped it."""
    if not 3 <= len(folds) <= _MOST_FOLDS:
        raise ValueError(
            f"Tuning from start takes 3 to {_MOST_FOLDS} folds, but there are {len(folds)}."
        )
    first = inputs.floats(start.values)
    model, halved = (made(make(**v)) for v in (first, jax.tree.map(lambda a: a / 2, first)))
    batches = bind([model, halved], inputs, init)
    if (name := loss_name(batches)) is None:
        raise ValueError(
            "start changes the loss itself, so its values cannot be compared. Use a grid and a "
            "metric."
        )
    counts = host(inputs.training_weight) > 0
    trains, tests = (mask & counts[None] for mask in host(folds).masks())
    learns, context = model.learns(inputs), inputs.context

    def bound(values: Values) -> Any:
        inner = inputs.isolated().using(keep_fits=False)
        # A fold with no rows is dropped, but its steps must still have some to learn from.
        filled = (namespace(rows).where(rows.any(), rows, counts) for rows in trains)
        views = map(inner.within, filled if learns else [context.training])
        by_fold = (bind([make(**values)], view, init)[0] for view in views)
        return [(batch.models, batch.data) for batch in by_fold]

    keys = _training.seed_keys(context.key, 1, batches)
    aside = np.arange(len(folds))[-_MOST_SET_ASIDE:]
    masks = trains, tests, folds.groups if context.groups is None else context.groups
    arrays = to_device((_Binding.of(bound, first), first, masks, np.append(aside, -1), keys))
    paths, scores, sound = host(_paths(*arrays, steps=start.steps))
    if not is_traced(sound) and not sound[-1].all():
        warn(
            f"tune's descent could not go beyond step {np.argmin(sound[-1])}: there a fit "
            "failed, or the held-out loss is flat or has no slope. Try another start."
        )
    loss, status, weight = take(scores, np.s_[:-1])
    xp, used = namespace(loss), Folds(tests[aside].astype("int32") - 1, 1, trains[aside])
    record = CrossValidation(
        scores={"loss": loss.T},
        by_seed={"loss": loss.T[..., None]},
        status=status.T,
        weight=weight[:, 0],
        reuse=xp.full(start.steps + 1, used.reuse(counts.astype(loss.dtype), weight[:, 0] > 0)),
        folds=used,
        axes=Grid.of({"step": range(start.steps + 1)}),
        predictions=None,
        fits=None,
        higher_is_better=(("loss", False),),
        loss_name=name,
        classes=classes_of(batches[0].predictors),
    )
    mean = record.mean["loss"]
    best = xp.argmin(xp.where(xp.isnan(mean), np.inf, mean))
    return Grid.of([{keyword: path[-1, best] for keyword, path in paths.items()}]), record


@jit(static="steps")
def _paths(
    binding: _Binding, first: Values, masks: Any, aside: jax.Array, keys: Any, steps: int
) -> tuple[Values, _Scores, jax.Array]:
    """The values at each step, their scores, and whether their slopes are finite.

    It runs with each of some folds set aside, or for -1 with none.
    """
    means = optax.ema(0.5), optax.ema(0.9)

    def path(fold: jax.Array) -> tuple[Values, _Scores, jax.Array]:
        def advance(carry: Any, step: jax.Array) -> Any:
            values, (slopes, squares) = carry
            slope, scores = jax.grad(_held_out, has_aux=True)(values, binding, masks, fold, keys)
            sound = jnp.stack([jnp.isfinite(a).all() for a in slope.values()]).all()
            sound &= (step > 0) | jnp.stack([a.any() for a in slope.values()]).any()
            logs = {name: (slope[name] * value) for name, value in values.items()}
            both = {name: (each.sum(), each) for name, each in logs.items()}
            slope, slopes = means[0].update(both, slopes)
            square, squares = means[1].update(jax.tree.map(lambda a: jnp.mean(a**2), both), squares)
            unit = jax.tree.map(_normalised, slope, square)
            entry_rate = jnp.where(step >= _COMMON_SHARE * steps, _ENTRY_RATE, 0)
            moved = {
                name: values[name]
                * jnp.exp(-_COMMON_RATE * common - entry_rate * each * (each.size > 1))
                for name, (common, each) in unit.items()
            }
            return select(sound, (moved, (slopes, squares)), carry), (values, scores, sound)

        both = {name: (value.sum(), value) for name, value in first.items()}
        state = means[0].init(both), means[1].init(jax.tree.map(jnp.mean, both))
        return jax.lax.scan(advance, (first, state), jnp.arange(steps + 1))[1]

    return jax.lax.map(path, aside)


def _normalised(slope: jax.Array, square: jax.Array) -> jax.Array:
    return slope * jax.lax.rsqrt(jnp.where(square > 0, square, 1))


def _held_out(
    values: Values, binding: _Binding, masks: Any, aside: jax.Array, keys: Any
) -> tuple[jax.Array, _Scores]:
    """The other folds' mean loss, within the training rows of the fold that is set aside."""
    trains, tests, labels = masks
    is_aside, within = jnp.arange(len(trains)) == aside, (trains[aside] | (aside < 0))[None]
    tests = tests & (within | is_aside[:, None])
    folds = Folds(tests.astype("int32") - 1, 1, trains & within, labels)
    batches = binding(values)
    rebind = (lambda fold: [batches[fold]]) if len(batches) > 1 else None
    scores = run(batches[:1], folds, Plan(keys, {}, ()), rebind)[0]
    loss, status = scores["test"]["loss"][0, :, 0], scores["status"][0, :, 0]
    weight = batches[0].data.scored.weight
    weight = folds.totals(weight).astype(loss.dtype) * (folds.training_counts(weight > 0) > 0)
    counted = jnp.where(is_aside, 0, weight)
    mean = jnp.sum(counted * jnp.where(counted > 0, loss, 0)) / counted.sum()
    failed = jnp.any(~usable(status) & (counted > 0))
    loss, status = jnp.where(usable(status), loss, jnp.nan), status * (weight > 0)
    return mean * jnp.where(failed, jnp.nan, 1), _Scores(loss[aside], status[aside], weight[aside])
