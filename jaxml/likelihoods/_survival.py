"""The log-likelihood of a censored observation: that its value lies beyond the one seen."""

import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from jaxml._input.arguments import matched
from jaxml._input.domains import density_arguments, nan_unless
from jaxml._math.special import erfcx
from jaxml.likelihoods import _positive, _real


def _beyond(z: jax.Array) -> jax.Array:
    """For a standard normal. Far in the tail, `log_ndtr`'s derivatives lose all their digits."""
    above, below = jnp.where(z > 0, z, 0), jnp.where(z > 0, 0, z)
    tail = jnp.log(erfcx(above / math.sqrt(2)) / 2) - above**2 / 2
    return jnp.where(z > 0, tail, jnp.log1p(-ndtr(below)))


def _laplace(y: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
    z = (y - loc) / scale
    return jnp.where(z > 0, -z - jnp.log(2), jnp.log1p(-jnp.exp(jnp.where(z > 0, 0, z)) / 2))


# Each takes the family's own parameters. Those of `_POSITIVE` are given only a `y` above 0.
_REAL: dict[Callable[..., jax.Array], Callable[..., jax.Array]] = {
    _real.normal: lambda y, loc, scale: _beyond((y - loc) / scale),
    _real.laplace: _laplace,
}
_POSITIVE: dict[Callable[..., jax.Array], Callable[..., jax.Array]] = {
    _positive.exponential: lambda y, rate: -rate * y,
    _positive.weibull: lambda y, shape, scale: -jnp.exp(shape * (jnp.log(y) - jnp.log(scale))),
    _positive.log_normal: lambda y, loc, scale: _beyond((jnp.log(y) - loc) / scale),
}


def log_survival(
    family: Callable[..., jax.Array], y: ArrayLike, *parameters: ArrayLike, **named: ArrayLike
) -> jax.Array:
    """`log(P(Y > y))`, which is the log-likelihood of an observation censored at `y`.

    It stays accurate far in the tail, where `log(1 - cdf)` is `-inf`.

    Args:
        family: `normal`, `laplace`, `exponential`, `weibull` or `log_normal`.
        y: Where the observations were censored, any shape.
        *parameters: The family's, as it takes them.
        **named: Any of its parameters, by name.

    Examples:
        >>> from jaxml.likelihoods import weibull
        >>> float(log_survival(weibull, 3.0, shape=2.0, scale=1.0).round(4))
        -9.0
    """
    if (formula := _REAL.get(family) or _POSITIVE.get(family)) is None:
        names = ", ".join(each.__name__ for each in (*_REAL, *_POSITIVE))
        raise ValueError(f"family must be one of likelihoods' {names}, but it is {family!r:.60}.")
    given = inspect.signature(family).bind(y, *parameters, **named).arguments
    (y, *arrays), ok = matched(density_arguments)(**given)
    if family in _REAL:
        return nan_unless(formula(y, *arrays), *ok)
    return nan_unless(jnp.where(y <= 0, 0, formula(jnp.where(y <= 0, 1, y), *arrays)), *ok)
