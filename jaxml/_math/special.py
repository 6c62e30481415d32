"""Special functions that avoid the cancellation in textbook log-densities and divergences.

Each `where` gives its unused branch harmless inputs, so derivatives of any order stay finite.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, special_functions, stop_gradient
from jaxml._math.logits import safe_log, times

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

# B(2k) / (2k (2k - 1)), where B are the Bernoulli numbers.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)

# (-1)**k (2k - 1)!!
_ERFCX = (1, -1, 3, -15, 105, -945, 10395, -135135)

# The series below serve ratios within this distance of 1, on the log scale.
NEAR = 1 / 3


def _is_double(x: Array) -> bool:
    return x.dtype == jnp.float64


def _polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """`sum_k coefficients[k] * x**k`."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def atanh_excess(v: jax.Array) -> jax.Array:
    """`atanh(v) / v - 1`, for `|v| <= tanh(NEAR / 2)`."""
    terms = 11 if _is_double(v) else 5
    return v * v * _polynomial(v * v, [1 / (2 * k + 3) for k in range(terms)])


def divergence(x: Array, gap: Array, log_ratio: Array) -> Array:
    """`x log(x / m) - x + m`, which is never negative.

    Args:
        x: Not negative.
        gap: `x - m`. Where `m` is close to `x`, the result is as accurate as this is.
        log_ratio: `log(x / m)`, which callers can form even where `m` underflows. Unused at
            `x = 0`, where it may be anything infinite.
    """
    xp = namespace(x, gap, log_ratio)
    near = (xp.abs(log_ratio) < NEAR) & (x > 0)
    safe = xp.where(near, x, 1)
    # The derivative of a quotient squares its divisor, which may be tiny.
    unit = stop_gradient(safe)
    relative = xp.where(near, gap, 0) / unit
    v = relative / (2 * (safe / unit) - relative)
    series = v * unit * relative + 2 * safe * v * atanh_excess(v)
    return xp.where(near, series, times(x, log_ratio) - gap)


def log_ratio(x: Array, log_m: Array) -> Array:
    """`log(x / m)` for `divergence`: `-inf` at `x = 0`, even if `m` is 0 too."""
    xp = namespace(x, log_m)
    return xp.where(x == 0, -xp.inf, safe_log(x) - log_m)


def high_bits(x: Array) -> jax.Array:
    """A constant near `x` with half its digits, so that products of two such numbers are exact."""
    info = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(stop_gradient(x), info.nexp, (info.nmant - 1) // 2)


def log_gamma(x: Array) -> Array:
    """`log(abs(gamma(x)))`."""
    return special_functions(x).gammaln(x)


def erfcx(x: Array) -> Array:
    """`exp(x**2) * erfc(x)`. JAX's is 0 in a narrow band, where `erfc` underflows."""
    xp, large = namespace(x), x > (25 if _is_double(x) else 9)
    far = xp.where(large, x, 100)
    series = _polynomial(0.5 / far / far, _ERFCX) / (math.sqrt(math.pi) * far)
    return xp.where(large, series, special_functions(x).erfcx(xp.where(large, 0, x)))


def _series_start(x: Array) -> int:
    return 12 if _is_double(x) else 5


def _stirling_series(x: jax.Array) -> jax.Array:
    inverse = 1 / x
    return inverse * _polynomial(inverse * inverse, _STIRLING[: 7 if _is_double(x) else 4])


def stirling_error(x: Array) -> Array:
    """`log(gamma(x))` minus Stirling's `(x - 1/2) log(x) - x + log(2 pi) / 2`, for `x > 0`."""
    xp = namespace(x)
    large = x >= _series_start(x)
    small = xp.where(large, 1, x)
    direct = log_gamma(small) - (small - 0.5) * xp.log(small) + small - HALF_LOG_TWO_PI
    return xp.where(large, _stirling_series(xp.where(large, x, 1)), direct)


def stirling_slopes(x: Array) -> tuple[Array, Array]:
    """`digamma(x) - log(x)` and its derivative, for `x > 0`, with no cancellation at large `x`."""
    xp, shift = namespace(x), 2 * _series_start(x) // 3
    inverse, orders = 1 / (x + shift), range(1, 2 * len(_STIRLING), 2)
    first = [-k * c for k, c in zip(orders, _STIRLING, strict=True)]
    second = [-(k + 1) * c for k, c in zip(orders, first, strict=True)]
    square, poles = inverse * inverse, [1 / (x + k) for k in range(shift)]
    value = square * _polynomial(square, first) - inverse / 2 + xp.log1p(shift / x) - sum(poles)
    slope = square * (inverse * _polynomial(square, second) + 0.5) - shift * inverse / x
    return value, slope + sum(pole * pole for pole in poles)


def gamma_kernel(shape: Array, x: Array, log_x: Array, gap: Array) -> Array:
    """`(shape - 1) log(x) - x - log(gamma(shape))`, given `gap = shape - 1 - x`.

    The Poisson, binomial, gamma, beta and Dirichlet densities are sums of this. At a large shape
    its three terms cancel almost wholly, so there it takes Loader's saddle-point form.
    """
    xp = namespace(shape, x, log_x, gap)
    large = shape >= _series_start(shape) + 1
    small = xp.where(large, 1, shape)
    direct = times(small - 1, log_x) - x - log_gamma(small)
    k = xp.where(large, shape - 1, 1)
    log_k = xp.log(k)
    saddle = divergence(k, gap, log_k - log_x) + _stirling_series(k) + log_k / 2 + HALF_LOG_TWO_PI
    return xp.where(large, -saddle, direct)


def with_slope_of(value: Array, twin: Array) -> Array:
    """Returns `value`, with the derivatives of `twin`, another formula for the same function.

    A formula whose value cancels often has derivatives that are both accurate and short.
    """
    return _with_slope_of(value, twin) if is_traced(value, twin) else value


@jax.custom_jvp
def _with_slope_of(value: Array, twin: Array) -> Array:
    return value


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[1]))
