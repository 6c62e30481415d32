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


def places_of(fit: Fit, names: list[str], terms: Sequence[str] | None) -> np.ndarray:
    """Where among the `names` some terms lie, or for None all but the intercepts.

    Those that the others fix are left out: a reference level, or a softmax's last class.
    """
    predictor, aliases = fit.predictor, [_aliases(name) for name in names]
    free = np.ones(len(names), bool)
    if isinstance(predictor, LinearPredictor):
        encoding, outputs = predictor.features.encoding, len(names) // (len(predictor.terms) + 1)
        for place, column in enumerate(np.repeat([*encoding.columns(), "intercept"], outputs)):
            aliases[place] |= {column, [*predictor.terms, "intercept"][place // outputs]}
        by_term = np.append(encoding.estimated(), predictor.model.intercept and terms is not None)
        by_output = np.arange(outputs) < outputs - (predictor.kind == "logits")
        free = np.outer(by_term, by_output).ravel()
    if terms is None:
        return np.flatnonzero(free)
    for term in terms:
        if not any(term in each for each in aliases):
            raise ValueError(f"terms names {term!r}, but the fit's terms are {listed(names)}.")
    if not (chosen := free & [not each.isdisjoint(terms) for each in aliases]).any():
        raise ValueError(f"terms is {list(terms)}, of which none was estimated.")
    return np.flatnonzero(chosen)


def _aliases(name: str) -> set[str]:
    """A name, and what it is without its levels and indices."""
    bare = re.sub(r"\[[^\]]*\]", "", name)
    return {name, bare}


@exact_matmul
@np.errstate(all="ignore")
def quadratic_form(values: Array, cov: Array) -> Array:
    """`values @ inverse(cov) @ values`, or NaN if the covariance is singular."""
    xp = namespace(values, cov)
    errors = xp.sqrt(cov.diagonal())
    correlation, ratios = cov / errors[:, None] / errors[None], values / errors
    margin = 30 * len(cov) * xp.finfo(cov.dtype).eps * np.eye(len(cov), dtype=cov.dtype)
    regular = linalg.is_positive_definite(correlation - margin)
    return blanked(regular, ratios @ linalg.inverse(correlation) @ ratios)
