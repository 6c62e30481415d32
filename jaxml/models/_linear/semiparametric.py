"""The constructors of linear models that leave the distribution of `y` open."""

import dataclasses
import re
from collections.abc import Hashable
from typing import Any

import jax

from jaxml._core.contracts import Model
from jaxml._input.domains import Domain
from jaxml._runtime.options import hyperparameter
from jaxml.families._cox import Cox
from jaxml.families._ordinal import Ordinal
from jaxml.families._quantile import Pinball
from jaxml.models._linear.options import Strength, linear_model
from jaxml.penalties import Penalty
from jaxml.preprocessing._strata import Strata

_INSIDE = Domain("lie strictly between 0 and 1", lambda p: (p > 0) & (p < 1))


def cox(
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
    strata: Hashable = None,
) -> Model:
    """Cox's proportional hazards, with Efron's ties. `y` is `(time, event)`, or those two columns.

    With `(start, stop, event)`, a row is at risk only after its start.

    It predicts the risk relative to that of the mean training row, which `params.intercept` takes
    away. The loss is the negative log partial likelihood.

    Args:
        l2: As for `linear`.
        l1: As for `linear`.
        standardize: As for `linear`.
        preprocess: As for `linear`.
        penalty: As for `linear`.
        strata: A column of `x`, each of whose levels has its own baseline hazard. It is no feature,
            though a formula may name it in an interaction.

    Examples:
        >>> import jaxml as jm, numpy as np
        >>> treated, time, died = [0, 0, 1, 0, 1, 1], [1, 2, 3, 4, 5, 6], [1, 1, 1, 1, 0, 1]
        >>> np.exp(jm.fit(cox(), treated, (time, died)).params.coef).round(4)
        array([0.1849])
    """
    if not isinstance(strata, Hashable):
        raise ValueError(
            f"strata must name one column, but it is {strata!r:.60}. Join them in one."
        )
    model = linear_model(Cox(strata), l2, l1, standardize, True, None, preprocess, penalty)
    if strata is None:
        return model
    word = rf"(?<![\w.]){re.escape(str(strata))}(?![\w.])"
    named = any(re.search(word, getattr(step, "text", "")) for step in model.steps)
    return dataclasses.replace(model, steps=(Strata(strata, named), *model.steps))


def ordinal(
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
    classes: Any = None,
) -> Model:
    """Proportional odds: `P(y <= k) = sigmoid(params.thresholds[k] - x @ params.coef)`.

    `y` holds numbers, or an ordered categorical. It predicts each level's probability, and the loss
    is the log loss. The thresholds are never penalised.

    Args:
        l2: As for `linear`.
        l1: As for `linear`.
        standardize: As for `linear`.
        preprocess: As for `linear`.
        penalty: As for `linear`.
        classes: The levels or their number, required when `y` is traced.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(ordinal(), [1, 2, 3, 4, 5, 6], [1, 2, 1, 3, 2, 3])
        >>> jm.classify(fit, [0, 3.5, 7]).tolist()
        [1, 2, 3]
    """
    return linear_model(Ordinal(), l2, l1, standardize, True, None, preprocess, penalty, classes)


def quantile(
    quantile: jax.typing.ArrayLike = 0.5,
    l2: Strength = 0.0,
    l1: Strength | None = None,
    standardize: bool = True,
    intercept: bool = True,
    *,
    preprocess: Any = None,
    penalty: Penalty | None = None,
) -> Model:
    """Quantile regression. A row's loss is `losses.pinball`.

    Args:
        quantile: Strictly between 0 and 1.
        l2: As for `linear`.
        l1: As for `linear`.
        standardize: As for `linear`.
        intercept: As for `linear`.
        preprocess: As for `linear`.
        penalty: As for `linear`.

    Examples:
        >>> import jaxml as jm
        >>> jm.fit(quantile(0.5), [0, 1, 2, 3, 4], [0, 2, 50, 6, 8]).params.coef.round(6)
        array([2.])
    """
    level = hyperparameter("quantile", quantile, _INSIDE)
    return linear_model(Pinball(level), l2, l1, standardize, intercept, None, preprocess, penalty)
