"""The constructors of generalised linear models."""

from typing import Any

from jaxml import families
from jaxml._core.contracts import Model, Solver
from jaxml.families._binary import Bernoulli
from jaxml.families._categorical import Categorical
from jaxml.models._linear.options import Strength, linear_model
from jaxml.penalties import Penalty

_NAMES = ("gaussian", "binomial", "probit", "poisson", "negative_binomial", "gamma")


def linear(
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
) -> Model:
    """Least squares, ridge, lasso or elastic net, for one target or several.

    A row's loss is half its squared error, so `l2` is the `alpha` of scikit-learn's `Ridge`.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, one per column, or a dict by
            column, in which a column that is not named gets 0.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Shaped like `l2`.
        standardize: Penalises the coefficients of columns scaled by the training rows' standard
            deviation. Coefficients are reported in the user's units either way.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A step from `jaxml.preprocessing`, a scikit-learn transformer, a function of
            one row, or a list of them. Each fold's steps learn from its training rows alone.
        penalty: A further one, from `jaxml.penalties` or your own, or a sum of those.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(linear(), [1, 2, 3, 4, 5], [1, 3, 4, 8, 13])
        >>> fit.params.coef.round(6)
        array([2.9])
    """
    options = standardize, intercept, solver, preprocess, penalty
    return linear_model(families.gaussian(), l2, l1, *options)


def logistic(
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
    classes: Any = None,
    class_weight: Any = None,
) -> Model:
    """Logistic regression. It predicts the probability of the last of the two classes.

    A row's loss is its log loss, so `l2` is scikit-learn's `1 / C`.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, one per column, or a dict by
            column, in which a column that is not named gets 0.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Shaped like `l2`.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A step from `jaxml.preprocessing`, a scikit-learn transformer, a function of
            one row, or a list of them. Each fold's steps learn from its training rows alone.
        penalty: A further one, from `jaxml.penalties` or your own, or a sum of those.
        classes: The two labels. A traced `y` without them must hold 0 and 1.
        class_weight: A factor on each class's loss in training: a dict by label, or `"balanced"`
            to give the classes of the training rows equal weight. Scores do not use it.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(logistic(), [-2, -1, 1, 2], ["no", "yes", "no", "yes"])
        >>> jm.classify(fit, [-3, 3]).tolist()
        ['no', 'yes']
    """
    options = standardize, intercept, solver, preprocess, penalty, classes, class_weight
    return linear_model(Bernoulli(), l2, l1, *options)


def softmax(
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
    classes: Any = None,
    class_weight: Any = None,
) -> Model:
    """Multinomial logistic regression. Without `l1`, coefficients sum to 0 over the classes.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, one per column, or a dict by
            column, in which a column that is not named gets 0.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Shaped like `l2`.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A step from `jaxml.preprocessing`, a scikit-learn transformer, a function of
            one row, or a list of them. Each fold's steps learn from its training rows alone.
        penalty: A further one, from `jaxml.penalties` or your own, or a sum of those.
        classes: The labels or their number, required when `y` is traced.
        class_weight: A factor on each class's loss in training: a dict by label, or `"balanced"`
            to give the classes of the training rows equal weight. Scores do not use it.
    """
    options = standardize, intercept, solver, preprocess, penalty, classes, class_weight
    return linear_model(Categorical(), l2, l1, *options)


def poisson(
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
) -> Model:
    """Poisson regression with a log link. Pass the log of each row's exposure as `offset`.

    A row's loss is its whole negative log-likelihood.

    Args:
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, one per column, or a dict by
            column, in which a column that is not named gets 0.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Shaped like `l2`.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A step from `jaxml.preprocessing`, a scikit-learn transformer, a function of
            one row, or a list of them. Each fold's steps learn from its training rows alone.
        penalty: A further one, from `jaxml.penalties` or your own, or a sum of those.
    """
    options = standardize, intercept, solver, preprocess, penalty
    return linear_model(families.poisson(), l2, l1, *options)


def glm(
    family: families.Family | str,
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
    classes: Any = None,
    class_weight: Any = None,
) -> Model:
    """A generalised linear model of any family.

    Args:
        family: From `jaxml.families`, or the name of one there that needs no argument.
        l2: Adds `l2 / 2 * sum(coef**2)` to the objective. A number, one per column, or a dict by
            column, in which a column that is not named gets 0.
        l1: Adds `l1 * sum(abs(coef))`, which sets some coefficients to exactly 0. Shaped like `l2`.
        standardize: Penalises the coefficients of columns scaled to unit variance.
        intercept: Whether to fit an intercept, which is never penalised.
        solver: By default, one that finds the exact optimum and shares work across fits.
        preprocess: A step from `jaxml.preprocessing`, a scikit-learn transformer, a function of
            one row, or a list of them. Each fold's steps learn from its training rows alone.
        penalty: A further one, from `jaxml.penalties` or your own, or a sum of those.
        classes: The two labels, for a family that takes one column of them.
        class_weight: A factor on each class's loss in training: a dict by label, or `"balanced"`
            to give the classes of the training rows equal weight. Scores do not use it.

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
    made = getattr(families, family)() if isinstance(family, str) else family
    options = standardize, intercept, solver, preprocess, penalty, classes, class_weight
    return linear_model(made, l2, l1, *options)
