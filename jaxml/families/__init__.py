"""The families of `models.glm`: a distribution of `y`, and its link to the linear predictor."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.typing import ArrayLike

from jaxml._input.checks import callables, count, is_traced, one_of
from jaxml._input.domains import NONNEGATIVE, POSITIVE, Domain
from jaxml._input.indexes import row_labels
from jaxml._runtime.options import hyperparameter
from jaxml.families._binary import Binomial, Probit
from jaxml.families._continuous import Gamma, Gaussian
from jaxml.families._counts import NegativeBinomial, Poisson
from jaxml.families._custom import Custom
from jaxml.families._family import Family
from jaxml.families._overdispersed import Overdispersed
from jaxml.families._tweedie import Tweedie

__all__ = [
    "Family",
    "binomial",
    "custom",
    "gamma",
    "gaussian",
    "negative_binomial",
    "poisson",
    "probit",
    "tweedie",
]


# Each is another derivative to compile. Many classes are for `models.softmax`.
_MOST_OUTPUTS = 16


def _trials(trials: Any) -> Any:
    return None if trials is None else hyperparameter("trials", trials, NONNEGATIVE, rank=None)


def gaussian() -> Family:
    """Normal noise with the identity link: the family of `models.linear`.

    Examples:
        >>> gaussian().name
        'gaussian'
    """
    return Gaussian()


def poisson() -> Family:
    """Counts with a log link: the family of `models.poisson`.

    Examples:
        >>> poisson().name
        'poisson'
    """
    return Poisson()


def binomial(trials: ArrayLike | None = None) -> Family:
    """Successes out of trials, with a logit link. It predicts the probability of a success.

    Args:
        trials: One number, or one per row; `y` then counts the successes. Without it, `y` is two
            columns, successes and failures, or else one column of two class labels.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(jm.models.glm(binomial()), [0, 1], [[1, 3], [9, 1]])
        >>> jm.predict(fit, [0, 1]).round(6)
        array([0.25, 0.9 ])
    """
    return Binomial(_trials(trials), index=row_labels(trials))


def probit(trials: ArrayLike | None = None) -> Family:
    """Successes out of trials, with a probit link. It predicts the probability of a success.

    Args:
        trials: One number, or one per row; `y` then counts the successes. Without it, `y` is two
            columns, successes and failures, or else one column of two class labels.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(jm.models.glm(probit(trials=1000)), [0, 1], [500, 975])
        >>> fit.params.coef.round(2)
        array([1.96])
    """
    return Probit(_trials(trials), index=row_labels(trials))


def gamma() -> Family:
    """Positive amounts whose spread is proportional to their mean, with a log link.

    A row's loss is half its deviance, `y / mean - log(y / mean) - 1`. The shape does not change the
    coefficients, and `jm.laplace` estimates its reciprocal, the dispersion.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(jm.models.glm(gamma()), [0, 0, 1, 1], [1, 3, 4, 8])
        >>> jm.predict(fit, [0, 1]).round(6)
        array([2., 6.])
    """
    return Gamma()


def tweedie(power: ArrayLike) -> Family:
    """Amounts of variance `dispersion * mean**power`, with a log link.

    Between 1 and 2, an amount is the sum of a Poisson number of gamma ones, as insurance claims
    are, and may be 0. A power of 1 is Poisson's, 2 the gamma's and 3 the inverse Gaussian's. A
    row's loss is half its deviance, and `jm.laplace` estimates the dispersion.

    Args:
        power: From 1 to 3. Above 2 the loss is not convex, so the folds share no work.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(jm.models.glm(tweedie(1.5)), [0, 0, 1, 1], [0, 3, 4, 8])
        >>> jm.predict(fit, [0, 1]).round(6)
        array([1.5, 6. ])
    """
    power = hyperparameter("power", power, Domain("be from 1 to 3", lambda p: (p >= 1) & (p <= 3)))
    return Tweedie(power, not is_traced(power) and bool(power <= 2))


def negative_binomial(concentration: ArrayLike | None = None) -> Family:
    """Counts of variance `mean + mean**2 / concentration`, with a log link.

    The loss is the whole negative log-likelihood.

    Args:
        concentration: A positive number: the reciprocal of statsmodels' `alpha`. By default each
            fit estimates it, as `params.concentration`.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(jm.models.glm(negative_binomial(2.0)), [0, 0, 1, 1], [0, 4, 1, 9])
        >>> jm.predict(fit, [0, 1]).round(6)
        array([2., 5.])
    """
    if concentration is None:
        return Overdispersed()
    value = hyperparameter("concentration", concentration, POSITIVE)
    return NegativeBinomial(value)


def custom(
    loss: Callable[[Any, Any], Any],
    *,
    inverse_link: Callable[[Any], Any] | None = None,
    output: str = "mean",
    outputs: int | Sequence[str] = 1,
) -> Family:
    """Your own family, as functions of one row, in any units.

    A convex loss shares work across folds and penalties as the built-in families do. With any
    other, each fit goes to a local minimum by Newton's method, from its own training rows.

    Args:
        loss: `loss(output, y_row)` gives a scalar with two derivatives. `y` may have several
            columns, such as a time and whether it was censored.
        inverse_link: Turns the linear predictor into the output. By default they are equal.
        output: What the output means to `jm.predict` and to metrics: `"mean"`, `"log_mean"` or
            `"logit"`. With a logit, one column of `y` holds two class labels, passed on as 0 and 1.
        outputs: How many linear predictors a row has, or their names. With several, `loss` takes
            them as a vector, `coef` has a column for each, and `inverse_link` applies to each.

    Examples:
        >>> import jaxml as jm
        >>> huber = jm.models.glm(custom(jm.losses.huber))
        >>> jm.fit(huber, [0, 1, 2, 3, 4], [0, 1, 50, 3, 4]).params.coef.round(6)
        array([1.])
    """
    callables(loss=loss, inverse_link=inverse_link or loss)
    one_of("output", output, ("mean", "log_mean", "logit"))
    names = tuple(map(str, outputs)) if isinstance(outputs, list | tuple) else None
    size = count("outputs", outputs if names is None else len(names))
    if size > _MOST_OUTPUTS or len(set(names or range(size))) < size:
        raise ValueError(f"outputs must be distinct, and at most {_MOST_OUTPUTS}.")
    if size > 1 and output == "logit":
        raise ValueError("output='logit' is for one linear predictor. Leave it out for several.")
    shape, names = ((size,), names) if size > 1 else ((), None)
    return Custom((loss, inverse_link), output, shape, names)  # type: ignore[arg-type]
