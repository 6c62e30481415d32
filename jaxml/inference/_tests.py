"""Tests of several parameters at once: Wald's, and the likelihood ratio."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxml._core.display import Table, Tabular
from jaxml._core.fit import Fit
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, static
from jaxml.fitting._warnings import listed
from jaxml.models._linear.predictor import LinearPredictor


@frozen
class Test(Tabular):
    """A test that some parameters are all 0.

    Attributes:
        statistic: F if `denominator_df` is finite, and otherwise chi-squared.
        df: How many constraints are tested.
        denominator_df: That of the estimated noise or of the clusters, or infinity.
        p_value: The probability of so large a statistic.
        name: What was tested, and how.
    """

    __test__ = False  # It is not one of pytest's.
    statistic: Any
    df: Any
    denominator_df: Any
    p_value: Any
    name: str = static()

    @staticmethod
    @np.errstate(all="ignore")
    def of(name: str, squares: Array, df: Any, denominator_df: Array) -> "Test":
        """From a statistic on the scale of chi-squared."""
        xp, special = namespace(squares, denominator_df), special_functions(squares, denominator_df)
        finite, squares = denominator_df < np.inf, xp.maximum(squares, 0)
        spare = xp.where(finite, denominator_df, 1)
        above = special.betainc(spare / 2, df / 2, spare / (spare + squares))
        p_value = xp.where(finite, above, special.gammaincc(df / 2, squares / 2))
        numbers = xp.where(finite, squares / df, squares), df, denominator_df, p_value
        return Test(*(xp.asarray(a, squares.dtype)[()] for a in numbers), name)  # type: ignore[call-arg]

    def summary(self) -> str:
        """The test in one line."""
        finite = self.denominator_df < np.inf
        law = f"F({self.df:g}, {self.denominator_df:.6g})" if finite else f"chi2({self.df:g})"
        return f"{law} {self.statistic:.6g}, p {self.p_value:.3g}"

    def _table(self) -> Table:
        names = "statistic", "df", "denominator_df", "p_value"
        title = f"{self.name}: {'F' if self.denominator_df < np.inf else 'chi-squared'}"
        return Table(title, [(name, np.ravel(getattr(self, name))) for name in names])

    @property
    def _batched(self) -> bool:
        return np.ndim(self.statistic) > 0


def contrasts_of(fit: Fit, names: list[str], terms: Sequence[str] | None) -> np.ndarray:
    """The independent combinations of the named numbers that are 0 if some terms have no effect.

    With None, the terms are all but the intercepts. A reference level and a softmax's last class
    add nothing. Nor does the mean of a factor's levels, for which the intercept can stand in.
    """
    predictor, free = fit.predictor, np.ones(len(names), bool)
    aliases = [{name, re.sub(r"\[[^\]]*\]$", "", name)} for name in names]
    factors: Any = ()
    if isinstance(predictor, LinearPredictor):
        encoding, count = predictor.features.encoding, len(names) - len(predictor.own_names)
        outputs = count // (len(predictor.terms) + 1)
        sources = [*map(str, predictor.features.sources()), "intercept"]
        own = [*predictor.terms, "intercept"]
        # A column that is called "intercept" goes by the name of its term.
        sources[:-1] = [
            t if s == "intercept" else s for s, t in zip(sources[:-1], own, strict=False)
        ]
        aliases[:count] = [
            {names[j], sources[j // outputs], own[j // outputs]} for j in range(count)
        ]
        by_term = np.append(encoding.estimated(), predictor.has_intercept and terms is not None)
        by_output = np.arange(outputs) < outputs - predictor.model.family.shift_invariant
        free[:count], free[count:] = np.outer(by_term, by_output).ravel(), terms is not None
        factors = [
            np.arange(count).reshape(-1, outputs)[factor.start : factor.stop]
            for factor in encoding.factors
            if predictor.model.intercept and not factor.referenced
        ]
    for term in terms or ():
        if not any(term in each for each in aliases):
            raise ValueError(f"terms names {term!r}, but the fit's terms are {listed(names)}.")
    chosen = free & [terms is None or not each.isdisjoint(terms) for each in aliases]
    if terms is not None and not chosen.any():
        raise ValueError(f"terms is {list(terms)}, of which none was estimated.")
    contrasts = np.eye(len(names), dtype=np.int8)
    for levels in (levels[free[levels]] for places in factors for levels in places.T):
        if len(levels) and chosen[levels].all():
            contrasts[levels, levels[0]], chosen[levels[0]] = -1, False
    return contrasts[chosen]


@exact_matmul
@np.errstate(all="ignore")
def quadratic_form(contrasts: Array, values: Array, cov: Array) -> Array:
    """The contrasts' squared distance from 0 in their covariance, or NaN if that is singular."""
    xp, values, cov = namespace(values, cov), contrasts @ values, contrasts @ cov @ contrasts.T
    errors = xp.sqrt(cov.diagonal())
    correlation, ratios = cov / errors[:, None] / errors[None], values / errors
    margin = 30 * len(cov) * xp.finfo(cov.dtype).eps * np.eye(len(cov), dtype=cov.dtype)
    regular = linalg.is_positive_definite(correlation - margin)
    return blanked(regular, ratios @ linalg.inverse(correlation) @ ratios)
