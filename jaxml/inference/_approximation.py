"""A normal approximation of a posterior, or of an estimate's sampling distribution."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from jaxml._core.display import Columns, Table, Tabular, cell, frame, picked
from jaxml._core.fit import Fit, positive_class
from jaxml._data.inputs import Inputs
from jaxml._input.checks import count, one_of
from jaxml._math.arrays import Array, Flag, namespace
from jaxml._math.quantiles import t_critical, t_tail
from jaxml._runtime.copies import like
from jaxml._runtime.failures import blanked
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import precision_for, to_device
from jaxml._runtime.trees import frozen, host, static, take
from jaxml.families._binary import Probit
from jaxml.inference._bindings import Bindings, require_concrete
from jaxml.inference._contrasts import Contrasts, names_of
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, raveled, refilled, unraveled
from jaxml.inference._derived import Derived, derived
from jaxml.inference._diagnostics import KINDS, Influence, influence, residuals
from jaxml.inference._displacement import drawn_from, interval_ends, positive_numbers
from jaxml.inference._effects import contrast, marginal_effects
from jaxml.inference._inverse import square_root
from jaxml.inference._prediction import Prediction, RowArguments, predict
from jaxml.inference._rows import own_rows
from jaxml.inference._span import Span
from jaxml.inference._survival import proportional_hazards
from jaxml.inference._tests import (
    Test,
    Tests,
    contrasts_of,
    fixed_terms,
    of_smooths,
    smooths_among,
    wald,
)
from jaxml.models._custom.space import Space
from jaxml.models._linear.predictor import LinearPredictor

# Printing tests all the terms of a penalised or robust fit only if that takes no time to speak of.
_MOST_TESTED = 1000


@frozen
class Laplace(Tabular):
    """The result of `jm.laplace`. It prints as a table of coefficients.

    The table gives each level of a factor against the first. `se`, `cov`, `p_values` and `interval`
    are those of `params`, where a penalised factor has a coefficient for every level.

    Attributes:
        valid: False, with NaN results, if a traced call would have raised had it been concrete.
        span: What `jm.likelihood_ratio` needs of a linear model's columns, if it can test the fit.
        events: For Cox's model, how many times were not censored.
        sandwich: None, `"HC0"` to `"HC3"`, `"Powell"`, `"clustered"` or `"two-way"`.
        weight_kind: What the weights meant, or None if there were none.
    """

    fit: Fit
    estimates: Estimates
    valid: Flag
    space: Space | None
    span: Span | None
    events: Array | None
    sandwich: str | None = static()
    noise: str = static()
    weight_kind: str | None = static()

    _batch_aware = (
        *("params", "names", "scale", "dispersion", "df", "effective_parameters"),
        *("log_likelihood", "log_evidence", "aic", "bic"),
    )

    @property
    def params(self) -> Any:
        """The fit's parameters."""
        return self.fit.params

    @property
    def cov(self) -> Array:
        """The covariance of the fitted numbers, in the order of `names` and of `ravel_pytree`."""
        estimates = host(self.estimates).whole()
        both = estimates.determined[:, None] & estimates.determined[None]
        return like(self.df, blanked(both, estimates.covariance()))

    @property
    def se(self) -> Any:
        """Standard errors, shaped like `params`.

        One that the data do not determine is NaN. An intercept that was not fitted has 0.
        """
        return self._shaped(self._blanked(self._errors))

    @property
    def p_values(self) -> Any:
        """Two-sided Wald tests that each parameter is 0, shaped like `params`."""
        return self._shaped(self._tests(self._values, self._blanked(self._errors))[1])

    @property
    def scale(self) -> Array:
        """The square root of the dispersion: for least squares, the noise's standard deviation."""
        return self.estimates.scale

    @property
    def dispersion(self) -> Array:
        """The factor on the variance of `y`: 1, unless it was given or estimated."""
        return like(self.df, host(self.scale) ** 2)

    @property
    def df(self) -> Array:
        """The degrees of freedom of intervals and tests. They are normal where it is infinite."""
        return self.estimates.df

    @property
    def effective_parameters(self) -> Array:
        """How many parameters the data determine. A prior makes it fewer than were fitted."""
        return self.estimates.size

    @property
    def log_likelihood(self) -> Array:
        """At the fit, with constants. Least squares uses the likeliest scale unless given one."""
        return self.estimates.log_likelihood

    @property
    def log_evidence(self) -> Array:
        """The log of the integral of likelihood x prior, at `scale`. A flat prior counts as 1."""
        return self.estimates.log_evidence

    @property
    def aic(self) -> Array:
        """`2 k - 2 log_likelihood`, for `k` effective parameters, of which `scale` is not one."""
        return self._criterion(2)

    @property
    def bic(self) -> Array:
        """`k log(n) - 2 log_likelihood`, for `n` rows with their repeats, or for Cox's events."""
        n = host(self.estimates.n if self.events is None else self.events)
        return self._criterion(namespace(n).log(n))

    def _criterion(self, cost: Array | int) -> Array:
        size, log_likelihood = host((self.effective_parameters, self.log_likelihood))
        return like(self.df, cost * size - 2 * log_likelihood)

    @property
    def deviance(self) -> Array:
        """For a built-in family, twice the loss beyond a perfect fit's, at a dispersion of 1.

        For least squares it is the sum of each target's squared residuals.
        """
        return like(self.df, self._deviances[0])

    @property
    def null_deviance(self) -> Array:
        """The deviance of the intercept and the offset alone."""
        return like(self.df, self._deviances[1])

    @property
    @np.errstate(all="ignore")
    def r_squared(self) -> Array:
        """The share of the `null_deviance` that the columns explain."""
        return like(self.df, 1 - self._deviances[0] / self._deviances[1])

    @property
    def _deviances(self) -> Array:
        if self.estimates.deviances is None:
            raise ValueError("Only a generalised linear model of a built-in family has deviances.")
        return host(self.estimates.deviances)

    @property
    def names(self) -> list[str]:
        """A name for each row of `cov`."""
        if self._batch_shape:
            return take(self, 0).names
        return names_of(self.fit)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and the upper ends, each shaped like `params`.

        A constrained parameter's interval is symmetric in its logarithm or log-odds, and so stays
        in range.
        """
        lower, upper = map(self._blanked, self._ends(self._values, self._errors, level))
        return self._shaped(lower), self._shaped(upper)

    def wald(self, terms: str | Sequence[str] | None = None) -> Test:
        """Tests that some parameters are all 0, from their covariance.

        Of collinear terms it tests the combinations that the data determine, and `df` is their
        rank. The result is NaN if there are none, or too few clusters for their covariance.

        Args:
            terms: Names as in the printed table. A column's name means all its terms, and an
                array's all its entries. By default, all but an intercept and random effects.
        """
        given = None if terms is None else [str(term) for term in np.ravel(np.array(terms, object))]
        contrasts = contrasts_of(self.fit, self.names, given)
        if smooths := smooths_among(self.fit, contrasts):
            return like(self.df, of_smooths(smooths, self._values, host(self.estimates)))
        estimates, scales = host(self.estimates).whole(), 1 if self.sandwich else self.scale.size
        return like(self.df, wald(contrasts, self._values, estimates, scales))

    def delta(self, function: Callable[[Any], Any]) -> Derived:
        """A function of the parameters, such as a marginal effect, with its standard error.

        Args:
            function: A JAX function from `params` to an array, or to any pytree of arrays.

        Examples:
            >>> import jaxml as jm
            >>> x, y = [1, 2, 3, 4, 5], [1, 3, 4, 8, 13]
            >>> errors = jm.laplace(jm.fit(jm.models.linear(), x, y), x, y)
            >>> float(errors.delta(lambda p: -p.intercept / p.coef[0]).se.round(4))
            0.3992
        """
        return derived(self.fit, host(self.estimates).whole(), function)

    def anova(self) -> Tests:
        """Wald's test of each column, or each term of a formula, beside all the others.

        Beside an interaction, a main effect is tested at the other column's 0 or first level.
        """
        return like(
            self.df,
            Tests.of("Wald tests", {name: self.wald(name) for name in fixed_terms(self.fit)}),
        )

    def marginal_effects(
        self, x: Any, columns: Any = None, *, weight: Any = None, offset: Any = None
    ) -> Derived:
        """The mean change in the prediction for a unit of each column, through any steps.

        A column of numbers has the mean of its rows' derivatives. Each level of another has its
        mean difference from the first. The result's arrays are dicts by those names. The groups
        of a random effect stand for their population, unless the rows are all of one.

        Args:
            x: The rows over which to average.
            columns: Their names. By default, all that have fixed effects.
            weight: The rows' weights in that average.
            offset: Their offsets, if the fit had some.
        """
        require_concrete("marginal_effects", self, x, weight, offset)
        estimates = host(self.estimates).whole()
        return like(self.df, marginal_effects(self.fit, estimates, x, columns, weight, offset))

    def contrast(
        self, a: Any, b: Any, *, ratio: bool = False, average: bool = False, offset: Any = None
    ) -> Derived:
        """The prediction for each row of `a`, less that for the same row of `b`.

        Args:
            a: Some rows.
            b: As many rows. Either may have just one.
            ratio: Divides them instead, as for a risk or hazard ratio.
            average: Compares their mean predictions, as for an average treatment effect.
            offset: That of both, if the fit had some.
        """
        require_concrete("contrast", self, a, b, offset)
        estimates = host(self.estimates).whole()
        return like(self.df, contrast(self.fit, estimates, (a, b), offset, ratio, average))

    def residuals(
        self, x: Any, y: Any, kind: str = "deviance", *, weight: Any = None, offset: Any = None
    ) -> Array:
        """Each row's residual, at a dispersion of 1. The arguments are the fit's.

        Args:
            x: The features.
            y: The targets.
            kind: `"deviance"`, `"pearson"`, or `"response"` for `y` less its prediction, which for
                Cox's model is the martingale residual.
            weight: The weights. Precisions scale a residual, and repeats do not.
            offset: The offsets.
        """
        one_of("kind", kind, KINDS)
        with self._own_rows(x, y, weight, offset) as (bindings, inputs):
            return inputs.deliver(residuals(bindings, kind))

    def influence(self, x: Any, y: Any, *, weight: Any = None, offset: Any = None) -> Influence:
        """Each fitted row's leverage, standardised residual and Cook's distance."""
        with self._own_rows(x, y, weight, offset) as (bindings, inputs):
            scale, rank = inputs.precision.cast(host((self.scale, self.fit.rank)))
            return inputs.deliver(influence(bindings, np.asarray(scale), rank))

    def proportional_hazards(
        self, x: Any, y: Any, *, weight: Any = None, offset: Any = None
    ) -> Tests:
        """Tests on the fitted rows that no term's effect changes with time, as R's `cox.zph`."""
        with self._own_rows(x, y, weight, offset) as (bindings, inputs):
            return inputs.deliver(proportional_hazards(self.fit, bindings, fixed_terms(self.fit)))

    def _own_rows(self, *rows: Any) -> AbstractContextManager[tuple[Bindings, Inputs]]:
        return own_rows(self.fit, *rows, kind=self.weight_kind or "frequency")  # type: ignore[misc]

    def to_frame(self, backend: str = "pandas", *, exponentiate: bool = False) -> Any:
        """The table of coefficients as a tidy DataFrame.

        Args:
            backend: `"pandas"`, `"polars"` or `"pyarrow"`.
            exponentiate: Gives odds, rate or hazard ratios, with their own errors and intervals.
                The tests stay as they are, and so does a concentration. A softmax's ratios are
                against the geometric mean of the classes.
        """
        self._require_plain()
        linear = isinstance(predictor := self.fit.predictor, LinearPredictor)
        if exponentiate and linear and isinstance(predictor.model.family, Probit):  # type: ignore[attr-defined]
            raise ValueError("A probit's coefficients are no logarithms. Use marginal_effects.")
        return frame(self._tidy(exponentiate), backend)

    def predict(
        self,
        x: Any,
        *,
        offset: Any = None,
        level: float = 0.95,
        observation: bool = False,
        trials: Any = None,
        weight: Any = None,
    ) -> Prediction:
        """What `jm.predict` gives for new rows, with a standard error and an interval.

        Those are NaN for a row whose prediction depends on what the data do not determine.

        Args:
            x: The new rows.
            offset: Their offsets, if the fit had some.
            level: The probability of the interval.
            observation: Whether the interval is for a new `y`, noise included, and not its mean.
            trials: For a new binomial observation, its number of trials.
            weight: For any other new observation, its precision. After a fit with precision
                weights it is needed, in their units.
        """
        new = RowArguments(x, offset, trials, weight)
        precise = self.weight_kind == "precision"
        return predict(self.fit, self.estimates, self.noise, precise, new, level, observation)

    def sample(self, key: jax.Array, draws: int) -> Any:
        """Parameters with a first axis of draws, which are normal or t before any constraint.

        Those that the data do not determine are NaN.
        """
        params = self.fit.solution.params
        with precision_for(fitted(params)) as precision:
            arrays = to_device(
                precision.cast((fitted(params), host(self.estimates).whole(), self.space))
            )
            drawn = host(
                drawn_from(checked_key(key), *arrays, self._positive, count("draws", draws))
            )
            return self.fit.predictor.unpack(refilled(params, precision.deliver(drawn)))

    @property
    def _values(self) -> Array:
        return raveled(host(fitted(self.fit.solution.params)))

    @property
    def _positive(self) -> Array:
        """Which numbers are a family's extra parameters, and above 0."""
        linear = isinstance(predictor := self.fit.predictor, LinearPredictor)
        family = predictor.model.family if linear else None  # type: ignore[attr-defined]
        return positive_numbers(family, fitted(self.fit.solution.params))

    @property
    def _errors(self) -> Array:
        return square_root(host(self.estimates).variances())

    def _tests(self, values: Array, errors: Array) -> tuple[Array, Array]:
        """Each estimate over its error, and the p-value of the ratio."""
        xp = namespace(values, errors)
        tested = ~xp.isnan(errors) & ((values != 0) | (errors != 0)) & ~self._positive
        with np.errstate(all="ignore"):
            ratios = xp.where(tested, values, 1) / xp.where(tested, errors, 1)
        return blanked(tested, ratios), blanked(tested, 2 * t_tail(ratios, host(self.df)))

    def _blanked(self, vector: Array) -> Array:
        return blanked(host(self.estimates.determined), vector)

    @np.errstate(all="ignore")
    def _ends(self, values: Array, errors: Array, level: float) -> tuple[Array, Array]:
        width = t_critical(level, host(self.df)) * errors
        if self.space is None or not any(self.space.constrained):
            xp, positive = namespace(values, width), self._positive
            ratio = xp.exp(width / xp.where(positive, values, np.inf))
            lower = xp.where(positive, values / ratio, values - width)
            return lower, xp.where(positive, values * ratio, values + width)
        arrays = fitted(self.fit.solution.params)
        with precision_for(arrays) as precision:
            return host(interval_ends(*to_device(precision.cast((self.space, arrays, width)))))

    def _shaped(self, vector: Array) -> Any:
        params = self.fit.solution.params
        pieces = [piece[()] for piece in unraveled(vector, fitted(params))]
        return self.fit.predictor.unpack(refilled(params, like(self.df, pieces)))

    def _reported(self, level: float) -> tuple[Array, ...]:
        """Estimates, errors and intervals' ends, with each level of a factor against the first."""
        values, estimates = Contrasts.of(self.fit)(self._values), host(self.estimates)
        contrasts, first = Contrasts.of(self.fit, estimates.copies), estimates.first()
        errors = square_root(estimates.for_each(contrasts.variances(first)).ravel())
        known = contrasts.determined(first).repeat(estimates.copies)
        return values, *(blanked(known, a) for a in (errors, *self._ends(values, errors, level)))

    def _tidy(self, exponentiate: bool = False) -> Columns:
        values, errors, lower, upper = self._reported(0.95)
        tests = self._tests(values, errors)
        if exponentiate:
            with np.errstate(over="ignore", invalid="ignore"):
                values, lower, upper = (
                    np.where(self._positive, a, np.exp(a)) for a in (values, lower, upper)
                )
                errors = np.where(self._positive, errors, errors * values)
        columns = values, errors, *tests, lower, upper
        header = "estimate", "se", "t" if host(self.df) < np.inf else "z", "p", "2.5%", "97.5%"
        numbers = list(zip(header, map(np.asarray, columns), strict=True))
        if isinstance(predictor := self.fit.predictor, LinearPredictor):
            names, order = predictor.layout(self.params, estimated=True)
            shown = np.flatnonzero(~np.isin(order, Contrasts.of(self.fit).firsts))
            names, numbers = picked(names, shown), picked(numbers, order[shown])
        else:
            names = [("term", self.names)]
        return names + numbers

    def _table(self) -> Table:
        title = f"Laplace: {self.estimates.n:.10g} observations"
        if self.events is not None:
            title += f"; {self.events:.10g} events"
        if self.weight_kind in ("precision", "sampling"):
            title += f"; {self.weight_kind} weights"
        if self.sandwich == "clustered":
            title += f"; clustered errors ({float(self.df) + 1:.0f} clusters)"
        elif self.sandwich == "two-way":
            title += f"; two-way clustered errors ({float(self.df) + 1:.0f} clusters or more)"
        elif self.sandwich:
            title += f"; sandwich errors ({self.sandwich})"
        if np.any(host(self.scale) != 1):
            title += f"; scale {np.array2string(np.asarray(self.scale), precision=5)}"
        coding = "levels against the first" * bool(Contrasts.of(self.fit).firsts.size)
        title = "; ".join(filter(None, [title, coding, positive_class(self.fit)]))
        note = f"log-likelihood {self.log_likelihood:.6g}; AIC {self.aic:.6g}; BIC {self.bic:.6g}"
        notes = [self._overall(), note * (not np.isnan(self.log_likelihood))]
        lines = ["; ".join(filter(None, notes)), *self._of_effects()]
        return Table(title, self._tidy(), "\n".join(filter(None, lines)))

    def _of_effects(self) -> list[str]:
        """A line for each random effect, and one with a test for each smooth."""
        if (effects := host(self.fit.predictor.effects)) is None:
            return []
        lines, numbers = effects.summary(), (self._values, host(self.estimates))
        for place, effect in enumerate(effects.each):
            if effect.span.smooth and np.size(self.params.intercept) == 1:
                lines[place] += f"; {of_smooths([effect], *numbers).summary()}"
        return lines

    def _overall(self) -> str:
        """How much a linear model's columns explain, and the test that they explain nothing."""
        estimates, predictor = host(self.estimates), self.fit.predictor
        if estimates.deviances is None or not isinstance(predictor, LinearPredictor):
            return ""
        (deviance, null), parts = estimates.deviances, []
        if self.noise == "normal":
            parts.append(f"R-squared {cell(np.squeeze(host(self.r_squared))[()])}")
        else:
            parts.append(f"deviance {deviance:.6g}; null deviance {null:.6g}")
        outputs = np.size(self.params.intercept) - predictor.model.family.shift_invariant
        extra = sum(np.isfinite(numbers).sum() for numbers in host(self.params[2:]))
        df = np.round(estimates.size) - predictor.has_intercept * outputs - extra
        if predictor.effects is not None:
            test = None
        elif self.sandwich or estimates.penalty:
            few = estimates.determined.size <= _MOST_TESTED
            test = (
                self.wald()
                if few and len(contrasts_of(self.fit, self.names, None).places)
                else None
            )
        else:
            with np.errstate(all="ignore"):
                squares = np.sum((null - deviance) / estimates.scale**2)
            test = Test.of("", squares, df, estimates.df, self.scale.size) if df > 0 else None
        if test is not None and not np.isnan(test.statistic):
            parts.append(f"all terms: {host(test).summary()}")
        return "; ".join(parts)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.valid)
