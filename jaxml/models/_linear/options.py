"""Checks the options of a linear model."""

from collections.abc import Mapping
from typing import Any

from jax.typing import ArrayLike

from jaxml import families
from jaxml._core.contracts import checked_solver
from jaxml._data.classes import declared
from jaxml._input import tables
from jaxml._input.checks import one_of
from jaxml._input.domains import NONNEGATIVE
from jaxml._math.arrays import namespace
from jaxml._runtime.options import hyperparameter
from jaxml.families._weighted import ClassWeight
from jaxml.models._linear.model import GLM, NamedStrengths
from jaxml.penalties import Penalty
from jaxml.preprocessing._features import steps_of

# An `l1` or `l2`: a number, one for each column, or a dict by column.
Strength = ArrayLike | Mapping[Any, ArrayLike]


def _checked_strength(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        values = [hyperparameter(f"{name}[{k!r}]", v, NONNEGATIVE) for k, v in value.items()]
        return NamedStrengths(tuple(value), namespace(values).asarray(values))
    return hyperparameter(name, tables.by_position(name, value), NONNEGATIVE, rank=None)


def linear_model(
    family: families.Family,
    l2: Any,
    l1: Any,
    standardize: bool,
    intercept: bool,
    solver: Any,
    preprocess: Any,
    penalty: Penalty | None,
    classes: Any = None,
    class_weight: Any = None,
) -> GLM:
    one_of("standardize", standardize, (True, False))
    one_of("intercept", intercept, (True, False))
    if not isinstance(penalty, Penalty | None):
        raise ValueError(f"penalty must come from jaxml.penalties, but it is {penalty!r:.60}.")
    if solver is not None and (l1 is not None or not (penalty is None or penalty.smooth)):
        name = "penalty" if l1 is None else "l1"
        raise ValueError(
            f"{name} needs the proximal solver, which gives exact zeros. Leave solver out."
        )
    l2, l1 = _checked_strength("l2", l2), None if l1 is None else _checked_strength("l1", l1)
    steps = steps_of(preprocess)
    for step in steps[-1:]:
        step.require_intercept(bool(intercept))
    options = bool(standardize), bool(intercept), declared(classes), steps
    for name, option in ("solver", solver), ("class_weight", class_weight):
        if option is not None and family.couples_rows:
            raise ValueError(
                f"The {family.name} family's loss depends on all its rows together, which only the "
                f"default solver and equal classes allow. Leave {name} out."
            )
    solver, class_weight = checked_solver(solver), ClassWeight.of(class_weight)
    return GLM(l2, l1, penalty, solver, family, class_weight, *options)
