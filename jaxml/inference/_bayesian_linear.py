"""Linear regression with a conjugate prior, whose posterior and predictions are exact."""

import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from jaxml import likelihoods
from jaxml._core.coefficients import Coefficients
from jaxml._core.display import Table, Tabular, entries, picked
from jaxml._data.inputs import Inputs, column
from jaxml._data.reading import matrix_of_width
from jaxml._input import tables
from jaxml._input.checks import is_traced, one_of
from jaxml._input.domains import FINITE, POSITIVE, Domain
from jaxml._input.indexes import require_one_order
from jaxml._math.arrays import Array, namespace
from jaxml._math.quantiles import t_critical
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._programs import jit
from jaxml._runtime.copies import like
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.precision import exact_matmul, in_float64, to_device
from jaxml._runtime.trees import frozen, host, static
from jaxml.fitting import _training
from jaxml.inference._inverse import square_root
from jaxml.inference._observation import new_precision
from jaxml.inference._prediction import Prediction
from jaxml.inference._weights import observations, precisions, read_kind

_WIDTH = Domain("be positive", lambda v: v > 0)


@frozen
class _Summary:
    """All that the posterior needs of the prior and the rows.

    Attributes:
        factor: The triangular factor of `[columns - center, 1, y - level]`, stacked on the prior's
            rows. Without an intercept, a row of the prior holds that coefficient at 0.
        count: The number of observations, less the number of coefficients with a flat prior.
        log_root: The log-determinant of the prior's rows, and of the roots of the rows' precisions.
        scale: The noise scale, or None if it is unknown.
        noise_prior: The shape and the rate of the prior on the noise's precision, or zeros.
    """

    factor: Array
    center: Array
    level: Array
    count: Array
    log_root: Array
    scale: Array | None
    noise_prior: Array
    intercept: bool = static()

    def design(self, x: Array) -> Array:
        return jnp.pad(x - self.center[None], [(0, 0), (0, 1)], constant_values=self.intercept)


@frozen
class BayesianLinear(Tabular):
    """The result of `jm.bayesian_linear`: a multivariate t, or a normal if the noise is known.

    Attributes:
        params: The posterior mean, `.coef` and `.intercept`.
        spread: The t's scale matrix, for the coefficients and then the intercept.
        scale: The noise's standard deviation: as given, or from its posterior mean precision.
        df: The t's degrees of freedom, infinite for a normal.
        log_evidence: The log-density of all the targets so far. A flat prior counts as 1.
        weight_kinds: The kinds of weight that were named so far.
    """

    params: Coefficients
    spread: Array
    scale: Array
    df: Array
    log_evidence: Array
    summary: _Summary
    columns: tuple[Any, ...] | None = static(default=None)
    weight_kinds: frozenset[str] = static(default=frozenset())

    @property
    def cov(self) -> Array:
        """The posterior covariance of the coefficients and then the intercept. NaN if `df <= 2`."""
        df = host(self.df)
        return like(self.df, host(self.spread) / namespace(df).where(df > 2, 1 - 2 / df, np.nan))

    @property
    def se(self) -> Coefficients:
        """The posterior standard deviations, shaped like `params`."""
        deviations = square_root(host(self.cov).diagonal())
        return like(self.df, Coefficients(deviations[:-1], deviations[-1]))

    def interval(self, level: float = 0.95) -> tuple[Coefficients, Coefficients]:
        """The lower and the upper ends of central credible intervals, shaped like `params`."""
        (coef, intercept), spread, df = host((self.params, self.spread, self.df))
        width = t_critical(level, df) * square_root(spread.diagonal())
        lower, upper = (Coefficients(coef + w[:-1], intercept + w[-1]) for w in (-width, width))
        return like(self.df, (lower, upper))

    def update(
        self, x: Any, y: Any, *, weight: Any = None, weight_kind: str | None = None
    ) -> "BayesianLinear":
        """The posterior after more rows, which is that of all the rows at once.

        By default, `weight_kind` is that of the earlier rows, if they had just one.
        """
        if weight_kind is None and len(self.weight_kinds) == 1:
            (weight_kind,) = self.weight_kinds
        with self._reading(x, y, weight) as inputs:
            kind, inputs = read_kind(weight_kind, inputs)
            posterior = _posterior(self._held(inputs).summary, inputs, kind)
        kinds = self.weight_kinds | _named(weight, weight_kind)
        return dataclasses.replace(posterior, columns=self.columns, weight_kinds=kinds)

    def predict(
        self, x: Any, *, level: float = 0.95, observation: bool = False, weight: Any = None
    ) -> Prediction:
        """The mean of new rows, with an interval for it or, with `observation`, for a new `y`.

        Both are t with `df` degrees of freedom, and `se` is the scale of the mean's. `weight` is
        the precision of each new `y`, which is needed if the earlier rows had precision weights.
        """
        require_one_order(x=x, weight=weight)
        with self._reading(x) as inputs:
            held = self._held(inputs)
            needed = observation and "precision" in self.weight_kinds
            arrays = held, inputs.matrix, new_precision(weight, needed, inputs)
            mean, se, total = host(_moments(*to_device(arrays)))
            width = t_critical(level, held.df) * (total if observation else se)
            mean, se, lower, upper = inputs.deliver((mean, se, mean - width, mean + width))
        return Prediction(mean, se, lower, upper, float(level), observation)

    def log_predictive(self, x: Any, y: Any, *, weight: Any = None) -> Array:
        """The log-density of each new row's `y`, whose precision is `weight`, as in `predict`."""
        require_one_order(x=x, y=y, weight=weight)
        with self._reading(x, y) as inputs:
            precision = new_precision(weight, "precision" in self.weight_kinds, inputs)
            arrays = self._held(inputs), inputs.matrix, _targets(inputs), precision
            return inputs.deliver(host(_log_predictive(*to_device(arrays))))

    def _reading(self, x: Any, y: Any = None, weight: Any = None) -> AbstractContextManager[Inputs]:
        x = tables.with_columns(x, self.columns)
        return _training.reading(x, y, weight, float64=in_float64(self.params))

    def _held(self, inputs: Inputs) -> "BayesianLinear":
        matrix_of_width(inputs, len(self.params.coef))
        return inputs.precision.cast(host(self))

    def _table(self) -> Table:
        d = len(self.params.coef)
        terms = [*tables.names_or_positions(self.columns, d), "intercept"]
        values = terms, *map(entries, host((self.params, self.se, *self.interval())))
        columns = list(zip(("term", "mean", "sd", "2.5%", "97.5%"), values, strict=True))
        return Table(
            f"Bayesian linear regression: scale {self.scale:.6g}; df {self.df:.6g}",
            picked(columns, np.arange(-self.summary.intercept, d)),
            f"log evidence {self.log_evidence:.6g}",
        )

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.df)


def _targets(inputs: Inputs) -> Array:
    return column("y", inputs.floats(host(inputs.y)))


def _named(weight: object, weight_kind: str | None) -> frozenset[str]:
    return frozenset([] if weight is None or weight_kind is None else [weight_kind])


def _posterior(summary: _Summary, inputs: Inputs, weight_kind: str) -> BayesianLinear:
    rows = inputs.matrix, _targets(inputs), inputs.weight
    posterior, regular = host(_absorb(*to_device((summary, *rows)), weight_kind=weight_kind))
    if not is_traced(regular) and not regular:
        raise ValueError(
            "x has collinear columns or too few rows, so the posterior is improper. Give a "
            "finite prior_scale."
        )
    if not is_traced(regular) and not posterior.df > 0:
        raise ValueError("x has too few rows to estimate the noise. Give scale or a prior on it.")
    return inputs.deliver(posterior, regular & (posterior.df > 0))


@jit(static="weight_kind")
@exact_matmul
def _absorb(
    before: _Summary, x: Array, y: Array, weight: Array, weight_kind: str
) -> tuple[BayesianLinear, Array]:
    rows = jnp.hstack([before.design(x), (y - before.level)[:, None]])
    rows = jnp.where(weight[:, None] > 0, rows, 0) * square_root(weight)[:, None]
    factor = jnp.linalg.qr(jnp.vstack([before.factor, rows]), mode="r")
    count = before.count + observations(weight_kind, weight).sum()
    log_root = before.log_root + jnp.log(precisions(weight_kind, weight)).sum() / 2
    after = dataclasses.replace(before, factor=factor, count=count, log_root=log_root)
    root, misfit, d = factor[:-1, :-1], factor[-1, -1] ** 2, x.shape[1]
    identity, pivots = jnp.eye(d + 1, dtype=x.dtype), jnp.abs(jnp.diag(root))
    to_user = identity.at[d].set(jnp.append(-after.center, after.intercept))
    mean = to_user @ solve_triangular(root, factor[:-1, -1])
    half = to_user @ solve_triangular(root, identity)
    evidence = after.log_root - jnp.log(pivots).sum() - after.count * HALF_LOG_TWO_PI
    if after.scale is None:
        shape, rate = after.noise_prior
        df, squares = 2 * shape + after.count, 2 * rate + misfit
        scale: Array = jnp.sqrt(squares / df)
        # The improper prior 1 / scale is half as dense as the limit of gammas, on the precision.
        shape, rate, proper = *jnp.where(shape > 0, after.noise_prior, 1), shape > 0
        evidence += jnp.where(proper, shape * jnp.log(rate) - gammaln(shape), -math.log(2))
        evidence += gammaln(df / 2) - df / 2 * jnp.log(squares / 2)
    else:
        scale, df = after.scale, jnp.full((), jnp.inf, x.dtype)
        evidence -= after.count * jnp.log(scale) + misfit / scale**2 / 2
    params = Coefficients(mean[:d], mean[d] + after.level)
    posterior = BayesianLinear(params, scale**2 * half @ half.T, scale, df, evidence, after)
    noise = 4 * jnp.finfo(x.dtype).eps * len(rows) ** 0.25 * (d + 1) ** 0.5
    return posterior, jnp.all(pivots > noise * jnp.linalg.norm(root, axis=0))


@jit
@exact_matmul
def _moments(posterior: BayesianLinear, x: Array, precision: Array) -> tuple[Array, Array, Array]:
    """The mean of each row, and the scales of that mean and of an observation."""
    summary = posterior.summary
    whitened = solve_triangular(summary.factor[:-1, :-1], summary.design(x).T, trans=1)
    leverage = jnp.sum(whitened**2, axis=0)
    mean = summary.factor[:-1, -1] @ whitened + summary.level
    total = jnp.sqrt(1 / precision + leverage)
    return mean, posterior.scale * square_root(leverage), posterior.scale * total


@jit
def _log_predictive(posterior: BayesianLinear, x: Array, y: Array, precision: Array) -> Array:
    mean, _, total = _moments(posterior, x, precision)
    if posterior.summary.scale is None:
        return likelihoods.student_t(y, mean, total, posterior.df)
    return likelihoods.normal(y, mean, total)


def _per_column(name: str, value: Any, domain: Domain, width: int) -> Array:
    value = tables.numbers(name, tables.by_position(name, value))
    if value.shape not in ((), (width,)):
        raise ValueError(f"{name} must be a number or {width} of them, but it is {value.shape}.")
    return hyperparameter(name, value, domain, value.ndim) * np.ones(width, np.float32)


def bayesian_linear(
    x: Any,
    y: Any,
    *,
    prior_loc: ArrayLike = 0.0,
    prior_scale: ArrayLike = np.inf,
    scale: ArrayLike | None = None,
    precision_prior: Any = None,
    intercept: bool = True,
    weight: Any = None,
    weight_kind: str | None = None,
) -> BayesianLinear:
    """The exact posterior of a linear regression with independent normal priors on `coef`.

    With the defaults, its intervals are those of ordinary least squares.

    Args:
        x: An `(n, d)` array or table.
        y: One target per row.
        prior_loc: The prior mean of the coefficients: a number, or one per column.
        prior_scale: Their prior standard deviation, or one per column; `inf` is flat. If `scale`
            is unknown, it is in multiples of `scale`, which keeps the prior conjugate.
        scale: The noise's standard deviation, if it is known.
        precision_prior: Otherwise, a `conjugate.gamma` on `1 / scale**2`. By default the prior
            density of `scale` is `1 / scale`.
        intercept: Whether to fit one. Its prior is flat; for another, add a column of ones.
        weight: One per row.
        weight_kind: Needed for weights other than 0 and 1. `"frequency"` for repeats of a row, or
            `"precision"` for a row whose noise is `scale / sqrt(weight)`.

    Examples:
        >>> posterior = bayesian_linear([1], [3], prior_scale=1, scale=1, intercept=False)
        >>> posterior.params.coef.round(6), posterior.se.coef.round(4)
        (array([1.5]), array([0.7071]))
    """
    one_of("intercept", intercept, (True, False))
    if scale is not None and precision_prior is not None:
        raise ValueError("Give scale, if the noise is known, or else precision_prior, not both.")
    if precision_prior is not None and not hasattr(precision_prior, "rate"):
        raise ValueError("precision_prior must come from conjugate.gamma.")
    noise_prior = (0.0, 0.0) if precision_prior is None else jax.tree.leaves(precision_prior)
    scale = None if scale is None else hyperparameter("scale", scale, POSITIVE)
    with _training.reading(x, y, weight) as inputs:
        if not inputs.n:
            raise ValueError("x has no rows.")
        width, (kind, inputs) = inputs.matrix.shape[1], read_kind(weight_kind, inputs)
        loc = _per_column("prior_loc", prior_loc, FINITE, width)
        spread = _per_column("prior_scale", prior_scale, _WIDTH, width)
        prior = inputs.floats((loc, spread, scale, namespace(noise_prior).asarray(noise_prior)))
        rows = inputs.matrix, _targets(inputs), inputs.weight
        summary = _prior(*to_device((*prior, *rows)), intercept=bool(intercept))
        posterior = _posterior(summary, inputs, kind)
    kinds = _named(weight, weight_kind)
    return dataclasses.replace(posterior, columns=inputs.columns, weight_kinds=kinds)


@jit(static="intercept")
@exact_matmul
def _prior(
    loc: Array, spread: Array, scale: Array | None, noise: Array, *rows: Array, intercept: bool
) -> _Summary:
    """The prior as rows of data, about a centre that makes no difference but to rounding."""
    x, y, weight = jax.lax.stop_gradient(rows)
    first, share = jnp.argmax(weight > 0), intercept * weight / weight.sum()
    center, level = (intercept * a[first] + share @ (a - a[first][None]) for a in (x, y))
    flat = spread == jnp.inf
    root = jnp.where(flat, 0, (1 if scale is None else scale) / jnp.where(flat, 1, spread))
    diagonal = jnp.concatenate([root, jnp.array([not intercept, 0], x.dtype)])
    factor = jnp.diag(diagonal).at[: len(root), -1].set(root * loc)
    count, log_root = -(flat.sum() + intercept).astype(x.dtype), jnp.log(root + flat).sum()
    return _Summary(factor, center, level, count, log_root, scale, noise, intercept)
