"""A generalised linear model, and how it binds to data."""

import dataclasses
from typing import Any

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Bound, Model, Predictor, Solver
from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped, shaped_offset
from jaxml._data.rows import Data
from jaxml._data.stager import Stager
from jaxml._input.labels import Categories
from jaxml._math.arrays import Array
from jaxml._runtime.copies import copied
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import frozen, static
from jaxml.families import Family
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties import Penalty
from jaxml.penalties._norms import L1, L2
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.rescaled import Rescaled


@frozen
class GLM(Model):
    """Its hyperparameters are its leaves.

    Attributes:
        fitted: Whether a fit keeps it. Its classes then have their order, whatever holds `y`.
        snapshots: If so, the user's functions as they were at the fit.
    """

    l2: Array
    l1: Array | None
    penalty: Penalty | None
    solver: Solver | None
    family: Family
    standardize: bool = static()
    intercept: bool = static()
    classes: Classes | None = static()
    preprocess: Any = static()
    fitted: bool = static(default=False)
    snapshots: Snapshots = dataclasses.field(default_factory=dict, repr=False)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        x, features = inputs.transformed(self.preprocess, self.snapshots.get("preprocess", ()))
        if self.fitted and self.classes is not None:
            inputs.categories = Categories(self.classes, ordered=True)
        stage = Stager(inputs, self.snapshots)
        family, y, classes = self.family.bind(inputs, self.classes, stage)
        data = Data(
            x, y, inputs.weight, shaped_offset(inputs, family.shape, classes, inputs.targets)
        )
        l2 = _strength("l2", self.l2, inputs, x)
        l1 = None if self.l1 is None else _strength("l1", self.l1, inputs, x)
        own = None if self.penalty is None else copied(inputs.numbers_of(self.penalty))
        shrinkage = L2(l2) if l1 is None else L2(l2) + L1(l1)
        shrinkage = shrinkage if own is None else shrinkage + own
        start = None if init is None else _start(init, inputs, x.shape[1], family.shape)
        solver: Solver = Exact() if family.convex else Rescaled()
        bound = BoundLinear(family, shrinkage, solver, start, self.standardize, self.intercept)
        if self.solver is not None:
            solver = self.solver.bind(bound, data, lambda theta: Coefficients(*theta))
            bound = dataclasses.replace(bound, solver=solver)
        options = self.standardize, self.intercept, classes, self.preprocess
        snapshots = stage.snapshots | {"preprocess": features}
        kept = GLM(l2, l1, own, None, self.family, *options, True, snapshots)
        width = inputs.matrix.shape[1]
        return (
            bound,
            data,
            LinearPredictor(family.kind, classes, self.preprocess, width, kept, inputs.targets),
        )


def _strength(name: str, value: Array, inputs: Inputs, x: Array) -> Array:
    value, columns = inputs.floats(value), x.shape[1:]
    if value.shape not in ((), columns):
        raise ValueError(
            f"{name} must be a number or one per column, {columns}, but it has shape "
            f"{value.shape}. To try several values, pass them to cross_validate as a grid."
        )
    return value


def _start(init: Any, inputs: Inputs, width: int, shape: tuple[int, ...]) -> Coefficients:
    if not isinstance(init, tuple | list) or len(init) != 2:
        raise ValueError("The parameters must be a pair, (coef, intercept).")
    coef = shaped("coef", init[0], (width, *shape), inputs)
    return Coefficients(coef, shaped("intercept", init[1], shape, inputs))
