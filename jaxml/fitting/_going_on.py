"""Starts a fit where an earlier one ended."""

import dataclasses
import itertools
from typing import Any

from jaxml._core.contracts import Model, Predictor, Solution
from jaxml._core.fit import Fit, require_single
from jaxml._core.status import warn
from jaxml._data.inputs import Inputs
from jaxml._input.checks import require_parameters
from jaxml._math.arrays import namespace
from jaxml._runtime.trees import host, identical, take
from jaxml.models._groups import bind, checked_model


def start_of(init: Any) -> Any:
    """The first parameters, given those or a fit."""
    require_single("init", init)
    if isinstance(init, Fit):
        return init.predictor.as_init(init.solution.params)
    require_parameters(init, "init")
    return init


def model_from(earlier: Fit, model: Model, inputs: Inputs) -> Model:
    """The model with the earlier fit's preprocessing."""
    model = checked_model(model).going_on(earlier.predictor, earlier.solution.params)
    if earlier.predictor.terms:  # Binding the parameters would blame their shape, and not say why.
        _require_same_meaning(earlier, bind([model], inputs)[0].predictors[0], inputs)
    return model


def checkpoint_of(earlier: Fit, predictor: Predictor, inputs: Inputs) -> Any:
    """The earlier fit's, as a batch of one."""
    _require_same_meaning(earlier, predictor, inputs)
    return take(inputs.precision.cast(host(earlier.solution.checkpoint)), (None, None, None))


def _require_same_meaning(earlier: Fit, predictor: Predictor, inputs: Inputs) -> None:
    """Raises if the earlier fit's parameters were for other classes, columns or levels."""
    old = earlier.predictor
    if old.classes != predictor.classes:
        raise ValueError(
            f"init was fitted to the classes {old.classes!r:.200}, but these rows have "
            f"{predictor.classes!r:.200}. Give both models all the labels as classes=."
        )
    if earlier.columns and inputs.columns:
        _require_same("column", earlier.columns, inputs.columns, "Give x its columns, in order")
    if bool(earlier.columns) == bool(inputs.columns) and old.terms and predictor.terms:
        remedy = "Use rows with the same levels, or all the rows with weight= to choose among them"
        _require_same("term", old.terms, predictor.terms, remedy)


def _require_same(kind: str, old: Any, new: Any, remedy: str) -> None:
    for before, now in itertools.zip_longest(old, new):
        if before != now:
            raise ValueError(
                f"init was fitted with the {kind} {before!r} where these rows have {now!r}. "
                f"{remedy}."
            )


def joined(earlier: Fit, solution: Solution, inputs: Inputs) -> Solution:
    """The solution with the earlier fit's history before its own, if it went on from that."""
    before, after = earlier.solution.checkpoint, solution.checkpoint
    if before is None or after is None:
        return solution
    points = (host(each.progress.iterate.stepped.theta) for each in (before, after))
    if identical(*points) and solution.steps > earlier.steps:
        warn(
            "Going on from init changed no parameter. If the schedule has ended at a rate of 0, "
            "lengthen it, or start it afresh with init=fit.params."
        )
    if before.in_epochs != after.in_epochs:
        return solution

    def whole(old: Any, new: Any) -> Any:
        return namespace(old, new).concatenate([inputs.precision.cast(host(old)), new])

    validation = solution.validation
    if validation is not None:
        old = earlier.validation
        validation = whole(host(earlier.history) * float("nan") if old is None else old, validation)
    history = whole(earlier.history, solution.history)
    return dataclasses.replace(solution, history=history, validation=validation)
