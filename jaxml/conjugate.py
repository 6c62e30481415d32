"""Priors whose posterior is of the same family.

Each is a frozen pytree. `update` returns the posterior, and updates may be chained in any order.
Calling one on some parameters gives their log-density, so it also serves as a `log_prior`.
"""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxml import priors
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs, column
from jaxml._data.reading import per_row
from jaxml._input import tables
from jaxml._input.domains import FINITE, NONNEGATIVE, POSITIVE
from jaxml._math.arrays import Array, namespace, segment_sum, special_functions
from jaxml._math.quantiles import root
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.trees import frozen, host, static
from jaxml.inference._conjugate import Conjugate
from jaxml.inference._weights import observations, precisions

__all__ = ["Beta", "Dirichlet", "Gamma", "Normal", "beta", "dirichlet", "gamma", "normal"]


def _counts(inputs: Inputs) -> Array:
    y = column("y", inputs.floats(host(inputs.y)))
    inputs.require_of_y(y >= 0, y, "not be negative")
    return y


def _beta_quantile(a: Array, b: Array, p: float) -> Array:
    special, reach = special_functions(a, b), 700 + 0 * a
    return special.expit(root(lambda u: special.betainc(a, b, special.expit(u)) - p, -reach, reach))


def _peak(concentration: Array) -> Array:
    xp = namespace(concentration)
    excess = xp.maximum(concentration - 1, 0)
    return excess / xp.where(excess.sum() > 0, excess.sum(), np.nan)


@frozen
class Beta(Conjugate):
    """A beta distribution of a probability, with shapes `a` and `b`. See `beta`."""

    a: Array
    b: Array

    _batch_aware = ("mean", "variance", "interval")

    @property
    def mean(self) -> Array:
        return self.a / (self.a + self.b)

    @property
    def variance(self) -> Array:
        return self.a * self.b / (self.a + self.b) ** 2 / (self.a + self.b + 1)

    @property
    def mode(self) -> Array:
        xp, (a, b) = namespace(self), (self.a, self.b)
        peak = xp.where((a < 1) != (b < 1), b < 1, _peak(xp.stack([a, b]))[0])
        return peak[()]

    def __call__(self, params: Any) -> jax.Array:
        return priors.beta(self.a, self.b)(params)

    def _quantile(self, p: float) -> Array:
        return _beta_quantile(self.a, self.b, p)

    def _draw(self, key: jax.Array, draws: int) -> Array:
        return jax.random.beta(key, self.a, self.b, (draws,), self.a.dtype)

    def _rows(self, inputs: Inputs, trials: Any = 1) -> tuple[Array, ...]:  # type: ignore[override]
        y, trials = _counts(inputs), per_row("trials", trials, NONNEGATIVE, inputs)
        inputs.require_of_y(y <= trials, y, "not exceed trials, which is 1 by default")
        return y, trials - y

    def _updated(self, weight: Array, *rows: Array) -> "Beta":
        return Beta(self.a + weight @ rows[0], self.b + weight @ rows[1])

    def _log_evidence(self, weight: Array, *rows: Array) -> Array:
        after = self._updated(weight, *rows)
        return after._log_mass() - self._log_mass() + weight @ self._log_orders(*rows)

    def _log_predictive(self, weight: Array, *rows: Array) -> Array:
        after = Beta(self.a + rows[0], self.b + rows[1])
        return after._log_mass() - self._log_mass() + self._log_orders(*rows)

    def _log_mass(self) -> Array:
        return special_functions(self).betaln(self.a, self.b)

    @staticmethod
    def _log_orders(successes: Array, failures: Array) -> Array:
        xp, special = namespace(successes, failures), special_functions(successes, failures)
        return -special.betaln(successes + 1, failures + 1) - xp.log1p(successes + failures)


@frozen
class Dirichlet(Conjugate):
    """A Dirichlet distribution, with a `concentration` for each of `classes`. See `dirichlet`."""

    concentration: Array
    classes: tuple[Any, ...] = static()

    @property
    def mean(self) -> Array:
        return self.concentration / self.concentration.sum()

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean) / (self.concentration.sum() + 1)

    @property
    def mode(self) -> Array:
        return _peak(self.concentration)

    def __call__(self, params: Any) -> jax.Array:
        return priors.dirichlet(self.concentration)(params)

    def _quantile(self, p: float) -> Array:
        return _beta_quantile(self.concentration, self.concentration.sum() - self.concentration, p)

    def _draw(self, key: jax.Array, draws: int) -> Array:
        alpha = self.concentration[None]
        return jax.random.dirichlet(key, alpha, (draws,), alpha.dtype)

    def _rows(self, inputs: Inputs) -> tuple[Array, ...]:  # type: ignore[override]
        return (inputs.with_classes(self.classes).codes(self.classes),)

    def _updated(self, weight: Array, *rows: Array) -> "Dirichlet":
        counts = segment_sum(weight, rows[0], len(self.classes))
        return Dirichlet(self.concentration + counts, self.classes)

    def _log_evidence(self, weight: Array, *rows: Array) -> Array:
        return self._updated(weight, *rows)._log_mass() - self._log_mass()

    def _log_predictive(self, weight: Array, *rows: Array) -> Array:
        return namespace(self, rows).log(self.mean)[rows[0]]

    def _log_mass(self) -> Array:
        gammaln = special_functions(self).gammaln
        return gammaln(self.concentration).sum() - gammaln(self.concentration.sum())


@frozen
class Gamma(Conjugate):
    """A gamma distribution of a Poisson rate, with `shape` and `rate`. See `gamma`."""

    shape: Array
    rate: Array

    _batch_aware = ("mean", "variance", "mode", "interval")

    @property
    def mean(self) -> Array:
        return self.shape / self.rate

    @property
    def variance(self) -> Array:
        return self.mean / self.rate

    @property
    def mode(self) -> Array:
        return namespace(self).maximum(self.shape - 1, 0) / self.rate

    def __call__(self, params: Any) -> jax.Array:
        return priors.gamma(self.shape, self.rate)(params)

    def _quantile(self, p: float) -> Array:
        xp, special = namespace(self), special_functions(self)
        excess = lambda u: special.gammainc(self.shape, xp.exp(u)) - p  # noqa: E731
        high = xp.log(10 * self.shape + 100)
        return xp.exp(root(excess, high - 700, high)) / self.rate

    def _draw(self, key: jax.Array, draws: int) -> Array:
        return jax.random.gamma(key, self.shape, (draws,), self.shape.dtype) / self.rate

    def _rows(self, inputs: Inputs, exposure: Any = 1) -> tuple[Array, ...]:  # type: ignore[override]
        return _counts(inputs), per_row("exposure", exposure, POSITIVE, inputs)

    def _updated(self, weight: Array, *rows: Array) -> "Gamma":
        return Gamma(self.shape + weight @ rows[0], self.rate + weight @ rows[1])

    def _log_evidence(self, weight: Array, *rows: Array) -> Array:
        after = self._updated(weight, *rows)
        return after._log_mass() - self._log_mass() + weight @ self._log_base(*rows)

    def _log_predictive(self, weight: Array, *rows: Array) -> Array:
        after = Gamma(self.shape + rows[0], self.rate + rows[1])
        return after._log_mass() - self._log_mass() + self._log_base(*rows)

    def _log_mass(self) -> Array:
        xp, special = namespace(self), special_functions(self)
        return special.gammaln(self.shape) - self.shape * xp.log(self.rate)

    @staticmethod
    def _log_base(y: Array, exposure: Array) -> Array:
        xp, special = namespace(y, exposure), special_functions(y, exposure)
        return y * xp.log(exposure) - special.gammaln(y + 1)


def _log_normal(y: Array | float, loc: Array | float, scale: Array) -> Array:
    return -(((y - loc) / scale) ** 2) / 2 - namespace(scale).log(scale) - HALF_LOG_TWO_PI


@frozen
class Normal(Conjugate):
    """A normal distribution of a mean, with `loc` and `scale`. See `normal`."""

    loc: Array
    scale: Array

    _batch_aware = ("mean", "variance", "mode", "interval")

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return self.scale**2

    @property
    def mode(self) -> Array:
        return self.loc

    def __call__(self, params: Any) -> jax.Array:
        return priors.normal(self.loc, self.scale)(params)

    def _quantile(self, p: float) -> Array:
        return self.loc + self.scale * float(special_functions().ndtri(p))

    def _draw(self, key: jax.Array, draws: int) -> Array:
        return self.loc + self.scale * jax.random.normal(key, (draws,), self.scale.dtype)

    def _rows(self, inputs: Inputs, scale: Any = None) -> tuple[Array, ...]:  # type: ignore[override]
        if scale is None:
            raise ValueError("scale is missing: give the observations' standard deviation.")
        return column("y", inputs.floats(host(inputs.y))), per_row("scale", scale, POSITIVE, inputs)

    def _updated(self, weight: Array, *rows: Array) -> "Normal":
        y, noise = rows
        gains = weight * (self.scale / noise) ** 2
        total = 1 + gains.sum()
        return Normal(self.loc / total + (gains / total) @ y, self.scale / total**0.5)

    def _as_frequencies(self, kind: str, weight: Array, *rows: Array) -> tuple[Array, ...]:
        return observations(kind, weight), rows[0], rows[1] / precisions(kind, weight) ** 0.5

    def _log_evidence(self, weight: Array, *rows: Array) -> Array:
        after = self._updated(weight, *rows)
        joint = weight @ _log_normal(rows[0], after.loc, rows[1])
        joint += _log_normal(after.loc, self.loc, self.scale)
        return joint - _log_normal(0, 0, after.scale)

    def _log_predictive(self, weight: Array, *rows: Array) -> Array:
        return _log_normal(rows[0], self.loc, namespace(self, rows).hypot(self.scale, rows[1]))


def beta(a: ArrayLike = 1.0, b: ArrayLike = 1.0) -> Beta:
    """A prior on a probability. Its observations are successes out of `trials=`, by default 1.

    Examples:
        >>> float(beta(2, 2).update([1, 1, 0, 1]).mean)
        0.625
    """
    return Beta(hyperparameter("a", a, POSITIVE), hyperparameter("b", b, POSITIVE))


def dirichlet(concentration: ArrayLike, classes: Any = None) -> Dirichlet:
    """A prior on class probabilities. Its observations are labels; counts go in `weight=`.

    Args:
        concentration: One per class, or one number for all `classes`.
        classes: The labels in that order, or their number. By default, positions from 0.

    Examples:
        >>> dirichlet(1, classes=["a", "b", "c"]).update(["a", "c"], weight=[4, 3]).mean
        array([0.5, 0.1, 0.4])
    """
    labels = _classes.declared(classes)
    if labels is not None and not np.isscalar(classes) and tuple(classes) != labels:
        raise ValueError(f"classes must list each label once, in order, as {labels} does.")
    if labels is not None and jax.numpy.isscalar(concentration):
        concentration = hyperparameter("concentration", concentration, POSITIVE)
        concentration = concentration * np.ones(len(labels), concentration.dtype)  # type: ignore[union-attr]
    values = hyperparameter(
        "concentration", tables.by_position("concentration", concentration), POSITIVE, rank=1
    )
    labels = labels or tuple(range(max(2, len(values))))
    if len(labels) != len(values):
        raise ValueError(f"concentration has {len(values)} entries for {len(labels)} classes.")
    return Dirichlet(values, labels)


def gamma(shape: ArrayLike, rate: ArrayLike) -> Gamma:
    """A prior on a Poisson rate. Its observations are counts over `exposure=`, by default 1.

    Examples:
        >>> float(gamma(2, 1).update([3, 7], exposure=[1, 2]).mean)
        3.0
    """
    return Gamma(hyperparameter("shape", shape, POSITIVE), hyperparameter("rate", rate, POSITIVE))


def normal(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Normal:
    """A prior on a mean. Its observations are normal, with a known standard deviation `scale=`.

    Examples:
        >>> float(normal(0, 1).update([1, 2, 3], scale=1).mean)
        1.5
    """
    return Normal(hyperparameter("loc", loc, FINITE), hyperparameter("scale", scale, POSITIVE))
