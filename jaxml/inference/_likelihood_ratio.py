"""The likelihood ratio test of nested models."""

import dataclasses

import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, Flag, namespace, special_functions
from jaxml._runtime.copies import like
from jaxml._runtime.failures import blanked
from jaxml._runtime.trees import host, identical
from jaxml._runtime.vmapped import map_members
from jaxml.families import Family
from jaxml.families._binary import Binomial, Probit
from jaxml.families._counts import Poisson
from jaxml.families._overdispersed import Overdispersed
from jaxml.inference._approximation import Laplace
from jaxml.inference._span import nesting
from jaxml.inference._tests import Test
from jaxml.models._linear.predictor import LinearPredictor


def likelihood_ratio(smaller: Laplace, larger: Laplace) -> Test:
    """Tests whether the further parameters of the larger of two nested models are all 0.

    The statistic is twice the gain in log-likelihood. With a dispersion, other than that of least
    squares, it is the fall in deviance over the larger model's. Both are taken as chi-squared.
    With several targets it has Bartlett's correction.
    Poisson's family lies on the edge of the negative binomial's, so between those two the p-value
    is the mean of those for `df` and `df - 1`.

    Args:
        smaller: From `jm.laplace`, of a fit with no penalty, and with plain errors.
        larger: Another such, of the same rows in the same order. Its model must hold the smaller
            as a special case. A linear model's columns must span the smaller's, and any difference
            between their offsets.

    Examples:
        >>> import jaxml as jm
        >>> x, y = np.array([[0, 0], [1, 0], [2, 1], [3, 1], [4, 0]]), [1, 2, 9, 14, 8]
        >>> models = (jm.laplace(jm.fit(jm.models.poisson(), a, y), a, y) for a in (x[:, :1], x))
        >>> float(likelihood_ratio(*models).p_value.round(4))
        0.003
    """
    for name, errors in ("smaller", smaller), ("larger", larger):
        if not isinstance(errors, Laplace):
            raise ValueError(
                f"{name} must come from jm.laplace(fit, x, y), but it is a {type(errors).__name__}."
            )
        if errors.sandwich:
            raise ValueError(
                f"{name} has sandwich errors, under which a likelihood ratio has no known "
                "distribution. Use larger.wald(terms)."
            )
    return like(larger.df, map_members(_test, smaller, larger))


def _test(smaller: Laplace, larger: Laplace) -> Test:
    few, many = host(smaller.estimates), host(larger.estimates)
    xp, eps = namespace(few, many), float(max(np.finfo(a.n.dtype).eps for a in (few, many)))
    families = [getattr(e.fit.predictor.model, "family", None) for e in (smaller, larger)]  # type: ignore[attr-defined]
    on_edge = list(map(type, families)) == [Poisson, Overdispersed]
    alike: Flag = smaller.noise == larger.noise and (on_edge or _same_family(*families))
    if larger.noise in ("normal", "fixed"):
        gain, size = many.log_likelihood - few.log_likelihood, xp.abs(many.log_likelihood)
        estimated = (few.df < np.inf) & (many.df < np.inf)
        alike &= estimated | ((few.df == many.df) & (few.scale == many.scale).all())
        if many.scale.size > 1:
            gain = gain * _bartlett(many.n, few.df, many.df)
    else:
        gain, size = (a / many.scale**2 for a in (few.loss - many.loss, xp.abs(many.loss)))
    df, rounding = xp.round(many.size - few.size), 100 * eps * (size + many.n)
    if on_edge:
        df = df + xp.isinf(host(larger.params.concentration))
    same_rows = xp.allclose(few.targets, many.targets, 1e3 * eps, 0)
    conditions: dict[str, Flag] = {
        "were fitted to different rows, targets or weights": same_rows,
        "have different kinds of likelihood, or different scales": alike,
        "have no finite likelihood, as when a target is fitted exactly": xp.isfinite(gain),
        "must have no penalty or prior": (few.penalty == 0) & (many.penalty == 0),
        "are in the wrong order, or have as many parameters": df > 0,
    }
    linear = (isinstance(each.fit.predictor, LinearPredictor) for each in (smaller, larger))
    if all(linear) and (smaller.span is None or larger.span is None):
        conditions["were loaded, and so cannot show that their columns are nested"] = False
    if smaller.span is not None and larger.span is not None:
        conditions |= nesting(host(smaller.span), host(larger.span), eps)
    conditions["are not nested, since the smaller fits better"] = gain >= -rounding
    sound: Flag = True
    for refusal, holds in conditions.items():
        if not is_traced(holds) and not holds:
            raise ValueError(f"smaller and larger {refusal}.")
        sound = sound & holds
    test = Test.of("Likelihood ratio test", blanked(sound, 2 * gain), df, xp.full_like(df, np.inf))
    if on_edge:
        fewer = Test.of("", test.statistic, xp.maximum(df - 1, 1), test.denominator_df).p_value
        fewer = xp.where(df > 1, fewer, gain <= rounding)
        test = dataclasses.replace(test, p_value=(test.p_value + fewer) / 2)
    return test


@np.errstate(all="ignore")
def _bartlett(n: Array, before: Array, after: Array) -> Array:
    """What gives one target's statistic the mean of chi-squared, since many targets' errors add up.

    The ratio of its two sums of squares has a beta distribution in the residual degrees of freedom.
    """
    digamma = special_functions(before, after).digamma
    mean = n * (digamma(before / 2) - digamma(after / 2))
    return namespace(mean).where(after < np.inf, (before - after) / mean, 1)


def _same_family(one: Family | None, other: Family | None) -> bool:
    """A custom model has no family, and passes, since what it holds cannot be known."""
    if one is None or other is None:
        return True
    if isinstance(one, Binomial):  # Labels are successes in one trial.
        return isinstance(other, Binomial) and isinstance(one, Probit) == isinstance(other, Probit)
    return one.name == other.name and (is_traced(one, other) or identical(one, other))
