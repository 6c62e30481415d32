"""Joint tables, marginals, conditionals, Bayes' rule and weighted moments.

A joint table has one axis per variable. Every function normalises the tables that it is given, so
counts serve as well as probabilities. A probability given an impossible event is NaN. A bad
concrete value raises, and a bad traced value makes the result NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import is_traced, same_shape
from jaxml._input.domains import floats, nan_unless, shape_of
from jaxml.metrics._kernels import masked, ratio, row_mean
from jaxml.metrics._labels import encode
from jaxml.metrics._rows import column, numbers, weigh

__all__ = [
    "bayes_rule",
    "conditional",
    "correlation",
    "covariance",
    "from_counts",
    "from_samples",
    "kurtosis",
    "marginal",
    "mean",
    "skewness",
    "variance",
]


def _normalised(name: str, table: ArrayLike) -> jax.Array:
    if not shape_of(table):
        raise ValueError(f"{name} must have an axis of outcomes, but it is a scalar.")
    ok = domains.has_mass(name, table, tuple(range(len(shape_of(table)))))
    (table,) = floats(table)
    return nan_unless(table / table.sum(), ok)


@matched
def from_counts(counts: ArrayLike) -> jax.Array:
    """The joint table that is proportional to some counts.

    Args:
        counts: Not negative, with one axis per variable.

    Examples:
        >>> from_counts([[1, 1], [2, 4]]).tolist()
        [[0.125, 0.125], [0.25, 0.5]]
    """
    return _normalised("counts", counts)


@matched
def from_samples(*variables: Any, weight: Any = None, values: Any = None) -> jax.Array:
    """The joint table of the relative frequencies in a sample.

    Args:
        *variables: One column of labels per variable: strings, booleans or whole numbers.
        weight: One per row.
        values: For each variable, its values in the order wanted, or their number if they run from
            0. By default, the labels' own order. Traced variables need it.

    Examples:
        >>> from_samples(["rain", "rain", "sun", "sun"], [1, 1, 0, 1]).tolist()
        [[0.0, 0.5], [0.25, 0.25]]
    """
    if not variables:
        raise ValueError("from_samples needs at least one variable.")
    columns = {f"variable {i}": column(f"variable {i}", v) for i, v in enumerate(variables)}
    same_shape(**columns)
    if values is None and is_traced(columns):
        raise ValueError("Pass values=, since traced variables do not reveal theirs.")
    values = [None] * len(columns) if values is None else values
    if not hasattr(values, "__len__") or len(values) != len(columns):
        raise ValueError(f"values must have one entry for each of the {len(columns)} variables.")
    rows = weigh(weight, len(columns["variable 0"]), **dict(zip(columns, variables, strict=True)))
    codes = [
        encode(rows, known, None, **{name: labels})
        for (name, labels), known in zip(columns.items(), values, strict=True)
    ]
    counts = jnp.zeros([each.classes for each in codes], rows.weight.dtype)
    (counts,) = floats(counts.at[tuple(each.indices[0] for each in codes)].add(rows.weight))
    return nan_unless(counts / counts.sum(), *(each.ok for each in codes))


@matched
def marginal(joint: ArrayLike, keep: int | Sequence[int]) -> jax.Array:
    """The distribution of some of the variables.

    Args:
        joint: Probabilities or counts, with one axis per variable.
        keep: Their axes, in the order wanted.

    Examples:
        >>> marginal([[1, 1], [2, 4]], 0).tolist()
        [0.25, 0.75]
    """
    table = _normalised("joint", joint)
    axes = normalize_axis_tuple(keep, table.ndim, "keep")  # type: ignore[arg-type]
    table = jnp.moveaxis(table, axes, range(len(axes)))
    return table.sum(axis=tuple(range(len(axes), table.ndim)))


@matched
def conditional(joint: ArrayLike, given: int | Sequence[int]) -> jax.Array:
    """The distribution of the other variables for each value of the given ones.

    Args:
        joint: Probabilities or counts, with one axis per variable.
        given: The axes of the given variables.

    Returns:
        The shape of `joint`, summing to 1 over the other axes.

    Examples:
        >>> conditional([[1, 1], [1, 3]], given=0).tolist()
        [[0.5, 0.5], [0.25, 0.75]]
    """
    table = _normalised("joint", joint)
    axes = normalize_axis_tuple(given, table.ndim, "given")  # type: ignore[arg-type]
    others = tuple(axis for axis in range(table.ndim) if axis not in axes)
    return ratio(table, table.sum(axis=others, keepdims=True), jnp.nan)


@matched
def bayes_rule(prior: ArrayLike, likelihood: ArrayLike, *, log: bool = False) -> jax.Array:
    """The posterior over some hypotheses, `prior * likelihood / evidence`.

    Args:
        prior: Shape `(hypotheses,)`.
        likelihood: The probability or density of what was observed, under each hypothesis. Shape
            `(hypotheses, ...)`, where any further axes list separate observations.
        log: Whether `likelihood` holds logarithms, which do not underflow.

    Returns:
        The shape of `likelihood`, summing to 1 over the first axis.

    Examples:
        >>> bayes_rule([0.25, 0.75], [0.75, 0.25]).tolist()
        [0.5, 0.5]
    """
    if len(shape_of(prior)) != 1 or shape_of(likelihood)[:1] != shape_of(prior):
        raise ValueError(
            f"prior has shape {shape_of(prior)} but likelihood has shape {shape_of(likelihood)}; "
            "they must be (hypotheses,) and (hypotheses, ...)."
        )
    ok = (domains.BELOW_INFINITY if log else domains.NONNEGATIVE)("likelihood", likelihood)
    prior, likelihood = floats(_normalised("prior", prior), likelihood)
    prior = jnp.expand_dims(prior, range(1, likelihood.ndim))
    if log:
        top = jnp.where(prior > 0, likelihood, -jnp.inf).max(axis=0, keepdims=True)
        likelihood = jnp.exp(jnp.where(prior > 0, likelihood - top, 0))
    joint = prior * likelihood
    return nan_unless(ratio(joint, joint.sum(0, keepdims=True), jnp.nan), domains.all_along(ok, 0))


def _centred(x: Any, weight: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, the deviations from it, and the weights."""
    x = numbers("x", x)
    rows = weigh(weight, len(x))
    ok = rows.check(domains.FINITE, "x", x) & rows.ok
    x, weight = floats(x, rows.weight)
    # Measuring from one of the rows keeps an offset out of the sums, and a constant exact.
    origin = jax.lax.stop_gradient(x[jnp.argmax(weight)])
    shifted = nan_unless(masked(x - origin[None], weight), ok)
    shift = row_mean(shifted, weight)
    return origin + shift, shifted - shift[None], weight


def _unbiased(value: jax.Array, weight: jax.Array, ddof: int) -> jax.Array:
    if not ddof:
        return value
    return value * ratio(weight.sum(), jnp.maximum(weight.sum() - ddof, 0), jnp.nan)


@matched
def mean(x: ArrayLike, *, weight: Any = None) -> jax.Array:
    """The mean over the first axis. With probabilities as the weights, the expected value.

    Args:
        x: Shape `(n, ...)`.
        weight: Counts or probabilities, shape `(n,)`.

    Examples:
        >>> float(mean([0, 4], weight=[0.75, 0.25]))
        1.0
    """
    return _centred(x, weight)[0]


@matched
def variance(x: ArrayLike, *, weight: Any = None, ddof: int = 0) -> jax.Array:
    """The weighted mean of the squared deviations over the first axis.

    Args:
        x: Shape `(n, ...)`.
        weight: Counts or probabilities, shape `(n,)`.
        ddof: Taken from the total weight. 1 is unbiased when the weights are counts.

    Examples:
        >>> float(variance([0, 4], weight=[3, 1], ddof=1))
        4.0
    """
    _, apart, weight = _centred(x, weight)
    return _unbiased(row_mean(apart**2, weight), weight, ddof)


def _products(apart: jax.Array, weight: jax.Array) -> jax.Array:
    if apart.ndim != 2:
        raise ValueError(f"x must have shape (rows, variables), but it has shape {apart.shape}.")
    return jnp.matmul(apart.T * (weight / weight.sum())[None], apart, precision="highest")


@matched
def covariance(x: ArrayLike, *, weight: Any = None, ddof: int = 0) -> jax.Array:
    """The covariance matrix of the columns.

    Args:
        x: Shape `(n, d)`.
        weight: Counts or probabilities, shape `(n,)`.
        ddof: Taken from the total weight. 1 is unbiased when the weights are counts.

    Examples:
        >>> covariance([[0, 4], [2, 0]]).tolist()
        [[1.0, -2.0], [-2.0, 4.0]]
    """
    _, apart, weight = _centred(x, weight)
    return _unbiased(_products(apart, weight), weight, ddof)


def _standardized(x: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    _, apart, weight = _centred(x, weight)
    apart = masked(apart, weight)
    apart = apart / jax.lax.stop_gradient(jnp.abs(apart).max(axis=0, keepdims=True))
    return apart / jnp.sqrt(row_mean(apart**2, weight))[None], weight


@matched
def correlation(x: ArrayLike, *, weight: Any = None) -> jax.Array:
    """The matrix of Pearson's correlations between the columns; NaN for a constant one.

    Args:
        x: Shape `(n, d)`.
        weight: Counts or probabilities, shape `(n,)`.

    Examples:
        >>> correlation([[0, 4], [2, 0]]).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """
    return jnp.clip(_products(*_standardized(x, weight)), -1, 1)


@matched
def skewness(x: ArrayLike, *, weight: Any = None) -> jax.Array:
    """The mean cube of the standardised values, over the first axis.

    Args:
        x: Shape `(n, ...)`.
        weight: Counts or probabilities, shape `(n,)`.

    Examples:
        >>> round(float(skewness([0, 1], weight=[0.8, 0.2])), 4)
        1.5
    """
    z, weight = _standardized(x, weight)
    return row_mean(z**3, weight)


@matched
def kurtosis(x: ArrayLike, *, weight: Any = None) -> jax.Array:
    """The excess kurtosis over the first axis, which is 0 for a Gaussian.

    Args:
        x: Shape `(n, ...)`.
        weight: Counts or probabilities, shape `(n,)`.

    Examples:
        >>> float(kurtosis([0, 1]))
        -2.0
    """
    z, weight = _standardized(x, weight)
    return row_mean(z**4, weight) - 3
