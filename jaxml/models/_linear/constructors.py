"""Generalised linear models."""

import dataclasses
from typing import Any

import jax

from jaxml import families
from jaxml._core.contracts import Bound, Model, Predictor, Solver, checked_solver
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped, shaped_offset
from jaxml._data.rows import Data
from jaxml._data.stager import Stager
from jaxml._input import tables
from jaxml._input.checks import one_of
from jaxml._input.domains import NONNEGATIVE
from jaxml._input.labels import Categories
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import frozen, static
from jaxml.models._linear.bound import BoundLinear, LinearPredictor
from jaxml.models._linear.targets import inverse_link, targets
from jaxml.solvers._glm.design import Coefficients
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.own import Own
from jaxml.solvers._glm.rescaled import Rescaled

_NAMES = ("gaussian", "binomial", "probit", "poisson", "gamma")


@frozen
class GLM(Model):
    """A generalised linear model. Its hyperparameters are its leaves.

    Attributes:
        fitted: Whether a fit keeps it. Its classes then have their order, whatever holds `y`.
        snapshots: If so, the user's functions as they were at the fit.
    """

    l2: Any
    l1: Any
    solver: Solver | None
    family: families.Family
    standardize: bool = static()
    intercept: bool = static()
    classes: _classes.Classes | None = static()
    preprocess: Any = static()
    fitted: bool = static(default=False)
    snapshots: Snapshots = dataclasses.field(default_factory=dict, repr=False)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        x, features = inputs.transformed(self.preprocess, self.snapshots.get("preprocess", ()))
        if self.fitted and self.classes is not None:
            inputs.categories = Categories(self.classes, ordered=True)
        stage = Stager(inputs, self.snapshots)
        family, y, classes = targets(self.family, self.classes, inputs, stage)
        offset = shaped_offset(inputs, family.shape, classes, inputs.targets)
        data = Data(x, y, inputs.weight, offset)
        l2 = _strength("l2", self.l2, inputs, x)
        l1 = None if self.l1 is None else _strength("l1", self.l1, inputs, x)
        start = None if init is None else _start(init, inputs, x.shape[1], family.shape)
        solver: Solver = Rescaled() if isinstance(family, Own) else Exact()
        bound = BoundLinear(family, l2, l1, solver, start, self.standardize, self.intercept)
        if self.solver is not None:
            solver = self.solver.bind(bound, data, lambda theta: Coefficients(*theta))
            bound = dataclasses.replace(bound, solver=solver)
        width, link = inputs.matrix.shape[1], inverse_link(self.family)
        snapshots = stage.snapshots | {"preprocess": features}
        kept = dataclasses.replace(
            self, l2=l2, l1=l1, solver=None, classes=classes, fitted=True, snapshots=snapshots
        )
        predictor = LinearPredictor(
            family.kind, classes, self.preprocess, width, link, kept, inputs.targets
        )
        return bound, data, predictor


def _checked_strength(name: str, value: Any) -> Any:
    return hyperparameter(name, tables.by_position(name, value), NONNEGATIVE, rank=None)


def _strength(name: str, value: Any, inputs: Inputs, x: Any) -> Any:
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


def _glm(
    family: families.Family | str,
    l2: Any,
    l1: Any,
    standardize: bool,
    intercept: bool,
    solver: Any,
    preprocess: Any,
    classes: Any = None,
) -> GLM:
    one_of("standardize", standardize, (True, False))
    one_of("intercept", intercept, (True, False))
    if l1 is not None and solver is not None:
        raise ValueError("l1 needs the proximal solver, which gives exact zeros. Leave solver out.")
    if preprocess is not None and not callable(preprocess):
        raise ValueError(
            "preprocess must be a function of one row, such as preprocessing.polynomial(2). "
            "It is then standardised. To learn anything else from a fold, use models.custom."
        )
    l2, l1 = _checked_strength("l2", l2), None if l1 is None else _checked_strength("l1", l1)
    solver, classes = checked_solver(solver), _classes.declared(classes)
    family = families.Family(family) if isinstance(family, str) else family
    return GLM(l2, l1, solver, family, bool(standardize), bool(intercept), classes, preprocess)


def linear(
    l2: jax.typing.ArrayLike = 0.0,
    l1: jax.typing.ArrayLike | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
) -> Model:
    """Least squares, ridge, lasso or elastic net, for one target or several.

    A row's loss is half its squared error, so `l2` is the `alpha` of scikit-learn's `Ridge`.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, or one per column.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Likewise.
        standardize: Penalises the coefficients of columns scaled by the training rows' standard
            deviation. Coefficients are reported in the user's units either way.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A function from a row to its features, such as `preprocessing.polynomial(2)`.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(linear(), [1, 2, 3, 4, 5], [1, 3, 4, 8, 13])
        >>> fit.params.coef.round(6)
        array([2.9])
    """
    return _glm("gaussian", l2, l1, standardize, intercept, solver, preprocess)


def logistic(
    l2: jax.typing.ArrayLike = 0.0,
    l1: jax.typing.ArrayLike | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    classes: Any = None,
) -> Model:
    """Logistic regression. It predicts the probability of the last of the two classes.

    A row's loss is its log loss, so `l2` is scikit-learn's `1 / C`.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, or one per column.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Likewise.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A function from a row to its features, such as `preprocessing.polynomial(2)`.
        classes: The two labels. A traced `y` without them must hold 0 and 1.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(logistic(), [-2, -1, 1, 2], ["no", "yes", "no", "yes"])
        >>> jm.classify(fit, [-3, 3]).tolist()
        ['no', 'yes']
    """
    return _glm("bernoulli", l2, l1, standardize, intercept, solver, preprocess, classes)


def softmax(
    l2: jax.typing.ArrayLike = 0.0,
    l1: jax.typing.ArrayLike | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    classes: Any = None,
) -> Model:
    """Multinomial logistic regression. Without `l1`, coefficients sum to 0 over the classes.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, or one per column.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Likewise.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A function from a row to its features, such as `preprocessing.polynomial(2)`.
        classes: The labels or their number, required when `y` is traced.
    """
    return _glm("categorical", l2, l1, standardize, intercept, solver, preprocess, classes)


def poisson(
    l2: jax.typing.ArrayLike = 0.0,
    l1: jax.typing.ArrayLike | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
) -> Model:
    """Poisson regression with a log link. Pass the log of each row's exposure as `offset`.

    A row's loss is its whole negative log-likelihood.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, or one per column.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Likewise.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A function from a row to its features, such as `preprocessing.polynomial(2)`.
    """
    return _glm("poisson", l2, l1, standardize, intercept, solver, preprocess)


def glm(
    family: families.Family | str,
    l2: jax.typing.ArrayLike = 0.0,
    l1: jax.typing.ArrayLike | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    classes: Any = None,
) -> Model:
    """A generalised linear model of any family.

    Args:
        family: From `jaxml.families`, or the name of one there that needs no argument.
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, or one per column.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Likewise.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A function from a row to its features, such as `preprocessing.polynomial(2)`.
        classes: The two labels, for a family that takes one column of them.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(glm(families.binomial(trials=10)), [0, 1], [5, 8])
        >>> jm.predict(fit, [0, 1]).round(6)
        array([0.5, 0.8])
    """
    if not (family in _NAMES if isinstance(family, str) else isinstance(family, families.Family)):
        hint = " Call it, or wrap your own loss in families.custom." * callable(family)
        raise ValueError(
            f"family must come from jaxml.families or be one of {_NAMES}, but it is "
            f"{family!r:.60}.{hint}"
        )
    return _glm(family, l2, l1, standardize, intercept, solver, preprocess, classes)
