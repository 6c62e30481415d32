"""Tests of several parameters at once: Wald's, and the likelihood ratio."""

import collections
import re
from collections.abc import Sequence

import jax
import numpy as np

from jaxml._core.display import Table, Tabular
from jaxml._core.fit import Fit
from jaxml._input.checks import is_traced, one_of
from jaxml._input.spelling import as_named
from jaxml._math import linalg
from jaxml._math.arrays import Array, cond, namespace, special_functions, stop_gradient
from jaxml._runtime.copies import like
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, host, stack, static, take
from jaxml.fitting._advice import listed
from jaxml.inference._contrasts import Contrasts
from jaxml.inference._curvature import Estimates
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties._effects import Effect, covered


@frozen
class Test(Tabular):
    """A test that some parameters are all 0.

    Attributes:
        statistic: F if `denominator_df` is finite, and otherwise chi-squared.
        df: How many constraints are tested.
        denominator_df: The degrees of freedom of the estimated noise or the clusters, or infinity.
        p_value: The probability of so large a statistic.
        name: What was tested, and how.
    """

    __test__ = False  # It is not one of pytest's.
    statistic: Array
    df: Array
    denominator_df: Array
    p_value: Array
    name: str = static()

    @staticmethod
    @np.errstate(all="ignore")
    def of(name: str, squares: Array, df: Array, denominator_df: Array, scales: int = 1) -> "Test":
        """From a statistic on the scale of chi-squared, which rests on so many estimated scales."""
        xp, special = namespace(squares, denominator_df), special_functions(squares, denominator_df)
        if scales > 1:  # The F distribution with the mean and variance of a sum of independent Fs.
            each = denominator_df
            pooled, matches = (
                4 + (df + 2) * (each - 4) / (df / scales + 2),
                (each > 4) & (each < np.inf),
            )
            squares = xp.where(matches, squares * (1 - 2 / each) / (1 - 2 / pooled), squares)
            denominator_df = xp.where(matches, pooled, each)
        finite, squares = denominator_df < np.inf, xp.maximum(squares, 0)
        spare = xp.where(finite, denominator_df, 1)
        above = special.betainc(spare / 2, df / 2, spare / (spare + squares))
        p_value = xp.where(finite, above, special.gammaincc(df / 2, squares / 2))
        numbers = xp.where(finite, squares / df, squares), df, denominator_df, p_value
        return Test(*(xp.asarray(a, squares.dtype)[()] for a in numbers), name)  # type: ignore[call-arg]

    def summary(self) -> str:
        """The test in one line."""
        finite = float(self.denominator_df) < np.inf
        law = f"F({self.df:g}, {self.denominator_df:.6g})" if finite else f"chi2({self.df:g})"
        return f"{law} {self.statistic:.6g}, p {self.p_value:.3g}"

    def _table(self) -> Table:
        names = "statistic", "df", "denominator_df", "p_value"
        title = f"{self.name}: {'F' if float(self.denominator_df) < np.inf else 'chi-squared'}"
        return Table(title, [(name, np.ravel(getattr(self, name))) for name in names])

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.statistic)


@frozen
class Tests(Tabular):
    """Several tests. Each array has an entry for each of the `terms`. A name gives one `Test`."""

    __test__ = False  # It is not one of pytest's.
    statistic: Array
    df: Array
    denominator_df: Array
    p_value: Array
    terms: tuple[str, ...] = static()
    name: str = static()

    @staticmethod
    def of(name: str, tests: dict[str, Test]) -> "Tests":
        numbers = stack([jax.tree.leaves(test) for test in host(list(tests.values()))])
        return Tests(*numbers, tuple(tests), name)  # type: ignore[call-arg, arg-type]

    def __getitem__(self, term: str) -> Test:
        one_of("term", term, self.terms)
        numbers = take(host(jax.tree.leaves(self)), (..., self.terms.index(term)))
        return Test(*like(self.df, numbers), f"{self.name}, {term}")  # type: ignore[call-arg, arg-type]

    def _table(self) -> Table:
        finite = np.isfinite(self.denominator_df).any()
        names = "statistic", "df", *["denominator_df"] * bool(finite), "p_value"
        columns = [
            ("term", self.terms),
            *((name, np.asarray(getattr(self, name))) for name in names),
        ]
        return Table(f"{self.name}: {'F' if finite else 'chi-squared'}", columns)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.statistic)[:-1]


def _fixed(predictor: LinearPredictor) -> np.ndarray:
    estimated = predictor.features.encoding.estimated()
    return estimated & ~covered(
        predictor.effects.random if predictor.effects else (), len(estimated)
    )


def fixed_terms(fit: Fit) -> dict[str, np.ndarray]:
    """The estimated terms of each column or formula term, but for random effects."""
    if not isinstance(predictor := fit.predictor, LinearPredictor):
        raise ValueError("The fit must be of a generalised linear model. Use Laplace.wald.")
    encoding, terms = predictor.features.encoding, collections.defaultdict(list)
    sources = predictor.features.sources()
    for place in np.flatnonzero(_fixed(predictor)):
        source = sources[place]
        terms[str(source) if encoding.names else f"x{source}"].append(place)
    if not terms:
        raise ValueError("The fit has no fixed term but the intercept.")
    return {name: np.array(places) for name, places in terms.items()}


def contrasts_of(fit: Fit, names: list[str], terms: Sequence[str] | None) -> Contrasts:
    """The rows of a table that are 0 if some terms have no effect.

    With None, the terms are all but the intercepts and random effects. A factor's first level and
    a softmax's last class add nothing.
    """
    predictor, free = fit.predictor, np.ones(len(names), bool)
    aliases = [{name, re.sub(r"\[[^\]]*\]$", "", name)} for name in names]
    if isinstance(predictor, LinearPredictor):
        encoding, count = predictor.features.encoding, len(names) - len(predictor.extra_names)
        outputs = count // (len(predictor.terms) + 1)
        labels, sources = [*predictor.terms, "intercept"], [*map(str, predictor.features.sources())]
        for j, label in enumerate(np.repeat(np.array(labels, object), outputs)):
            aliases[j] = {names[j], label}
        for j, source in enumerate(np.repeat(np.array(sources, object), outputs)):
            # A column that is called "intercept" goes by the name of its term.
            aliases[j] |= {source, source if encoding.names else f"x{source}"} - {"intercept"}
        by_term = _fixed(predictor) if terms is None else encoding.estimated()
        by_term = np.append(by_term, predictor.has_intercept and terms is not None)
        by_output, intercept = np.ones(outputs, bool), fit.params.intercept
        if predictor.model.family.shift_invariant:
            absent = np.flatnonzero(False if is_traced(intercept) else np.isinf(intercept))
            by_output[np.delete(np.arange(outputs), absent)[-1]] = False
        free[:count], free[count:] = np.outer(by_term, by_output).ravel(), terms is not None
    contrasts = Contrasts.of(fit)
    free[contrasts.firsts] = False
    known = set().union(*aliases)
    terms = terms and [str(as_named(term, known)) for term in terms]
    for term in terms or ():
        if term not in known:
            raise ValueError(f"terms names {term!r}, but the fit's terms are {listed(names)}.")
    chosen = free & [terms is None or not each.isdisjoint(terms) for each in aliases]
    if terms is not None and not chosen.any():
        raise ValueError(f"terms is {list(terms)}, of which none was estimated.")
    return contrasts.rows(np.flatnonzero(chosen))


@exact_matmul
@np.errstate(all="ignore")
def wald(contrasts: Contrasts, values: Array, estimates: Estimates, scales: int) -> Test:
    """Tests that each determined combination of some contrasts of the fitted `values` is 0.

    The covariance rests on so many `scales`, one for each target, which were estimated apart.
    """
    xp, null_space = namespace(values, estimates), stop_gradient(estimates.null_space)
    slopes = stop_gradient(contrasts(estimates.jacobian)) * (null_space.unit > 0)[None]
    sizes = abs(slopes * null_space.unit[None]).max(axis=1, initial=0)
    live = sizes > 0
    values = xp.where(live, contrasts(values), 0)
    cov = contrasts(contrasts(estimates.covariance()).T)

    def estimable() -> tuple[Array, Array, Array]:
        """Values, covariance and what to test, in a basis that leads with the null space."""
        scale = live / xp.where(live, sizes, 1)
        moves = (slopes * scale[:, None]) @ null_space.basis.T
        directions, lengths, _ = linalg.svd(xp.hstack([moves, 2 * xp.diag(~live)], dtype=cov.dtype))
        # Each target has its own null space and its own units, which the basis must not mix.
        noise = stop_gradient(estimates.scale).ravel()
        basis = directions.T * (scale / noise[contrasts.places % len(noise)])[None]
        lost = (live & contrasts.involve(estimates.without_errors())).any()
        return xp.where(lost, np.nan, basis @ values), basis @ cov @ basis.T, lengths <= 1

    collinear = (live & contrasts.involve(~estimates.determined)).any()
    values, cov, tested = cond(collinear, estimable, lambda: (values, cov, live))
    identity, rank = xp.eye(len(cov), dtype=cov.dtype), tested.sum().astype(cov.dtype)
    cov = xp.where(tested[:, None] & tested[None], cov, identity)
    errors = xp.sqrt(cov.diagonal())
    correlation, ratios = cov / errors[:, None] / errors[None], xp.where(tested, values / errors, 0)
    margin = 30 * len(cov) * xp.finfo(cov.dtype).eps * identity
    regular = linalg.is_positive_definite(correlation - margin) & (rank > 0)
    squares = ratios @ linalg.solve_positive(correlation, ratios)
    squares = blanked(regular & contrasts.valid, squares)
    return Test.of("Wald test", squares, rank, estimates.df, len(set(contrasts.places % scales)))


def smooths_among(fit: Fit, contrasts: Contrasts) -> list[Effect]:
    """The smooths of a fit with one output, if their terms are all that is tested."""
    if fit.predictor.effects is None or np.size(fit.params.intercept) > 1:
        return []
    tested, each = set(contrasts.places.tolist()), host(fit.predictor.effects).each
    smooths = [e for e in each if e.span.smooth and tested.issuperset(e.span.whole)]
    return smooths if sum(len(effect.span.whole) for effect in smooths) == len(tested) else []


@np.errstate(all="ignore")
def of_smooths(smooths: Sequence[Effect], values: Array, estimates: Estimates) -> Test:
    """Tests that some curves are 0 on the training rows, in the directions that they can vary in.

    Those are as many as their reference degrees of freedom, after Wood (2013).
    """
    terms = np.concatenate([effect.span.whole for effect in smooths])
    sizes = np.sqrt(np.concatenate([np.append(e.line, e.squares) for e in smooths]))
    slopes = estimates.jacobian[terms] * sizes[:, None]
    variances, axes = np.linalg.eigh(slopes @ estimates.working_cov @ slopes.T)
    rank = int(sum(np.ceil(effect.reference_df - 0.05) for effect in smooths))
    squares = ((values[terms] * sizes @ axes) ** 2 / variances)[-rank:].sum()
    squares = blanked(estimates.determined[terms].all(), np.asarray(squares))
    return Test.of("Wald test", squares, np.array(rank), estimates.df)
