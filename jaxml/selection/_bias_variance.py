"""The result of resampling or of simulation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._core.display import Table, Tabular, entries, entry_names
from jaxml._input import tables
from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._math.quantiles import tail_of
from jaxml._runtime.copies import like
from jaxml._runtime.precision import Precision
from jaxml._runtime.trees import frozen, host, static
from jaxml._runtime.vmapped import leading
from jaxml.selection._classes import Classes, positive_of, titled


@frozen
class BiasVariance(Tabular):
    """Estimates from many samples, on the leading axis, and what they estimate.

    Every summary has the structure of one estimate, and `mse == variance + bias**2`. A summary is
    of all the samples, so it is NaN for an entry that any of them leaves undefined.

    Attributes:
        classes: The labels, if the estimates are a classifier's probabilities.
        names: A name for each entry, if they are a linear model's parameters.
    """

    estimates: Any
    truth: Any
    unbatched_rank: int | None = static(default=None)
    classes: Classes = static(default=None)
    names: tuple[str, ...] | None = static(default=None)

    _batch_aware = ("positive_class",)

    @property
    def positive_class(self) -> Any:
        """The class whose probability a binary classifier's estimates are, or None."""
        return positive_of(self.classes)

    @property
    def undefined(self) -> Any:
        """How many samples gave an estimate with a NaN or infinite entry."""
        leaves = jax.tree.leaves(host(self.estimates))
        xp = namespace(leaves)
        finite = [xp.isfinite(a).all(axis=tuple(range(1, a.ndim))) for a in leaves]
        return (~xp.stack(finite).all(axis=0)).sum()

    @property
    def mean(self) -> Any:
        """The mean of the estimates."""
        return self._summary(lambda a, _: a.mean(axis=0))

    @property
    def bias(self) -> Any:
        """That mean less the truth."""
        return self._summary(lambda a, truth: a.mean(axis=0) - truth)

    @property
    def variance(self) -> Any:
        """The estimates' variance, with ddof 0."""
        return self._summary(lambda a, _: a.var(axis=0))

    @property
    def se(self) -> Any:
        """The estimates' standard deviation."""
        return self._summary(lambda a, _: a.std(axis=0, ddof=1))

    @property
    def mse(self) -> Any:
        """Their mean squared distance from the truth."""
        return self._summary(lambda a, truth: ((a - truth[None]) ** 2).mean(axis=0))

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central range of the estimates: for a bootstrap, the percentile interval."""
        tail = tail_of(level)

        def quantile(q: float) -> Any:
            return self._summary(lambda a, _: namespace(a).quantile(a, q, axis=0))

        return quantile(tail), quantile(1 - tail)

    def _summary(self, function: Callable[[Any, Any], Any]) -> Any:
        def of(estimates: Any, truth: Any) -> Any:
            # NumPy adds along this axis one by one, which float32 does not bear.
            wide = estimates if is_traced(estimates, truth) else estimates.astype(float)
            with np.errstate(invalid="ignore", over="ignore"):
                return function(wide, truth).astype(estimates.dtype)

        return like(self.estimates, jax.tree.map(of, *host((self.estimates, self.truth))))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        rank = self.unbatched_rank
        return () if rank is None else leading(jax.tree.leaves(self.truth)[0], rank)

    def _table(self) -> Table:
        plain = host(self)
        trees = plain.truth, plain.bias, plain.variance, plain.mse, *plain.interval()
        names = "truth", "bias", "variance", "mse", "2.5%", "97.5%"
        terms = ("term", self.names or entry_names(plain.truth, "estimate"))
        title = f"BiasVariance: {len(jax.tree.leaves(self.estimates)[0])} samples"
        title += f", {plain.undefined} of them undefined" if plain.undefined else ""
        return Table(
            titled(title, self.classes), [terms, *zip(names, map(entries, trees), strict=True)]
        )


def summarised(estimates: Any, truth: Any, precision: Precision) -> BiasVariance:
    """The result, with the truth in the shape of an estimate."""

    def shaped(estimate: Any, value: Any) -> Any:
        value, shape = host(tables.numbers("truth", value)), estimate.shape[1:]
        if value.shape not in ((), shape, (*shape, 1)):
            raise ValueError(f"truth has shape {value.shape} but an estimate has shape {shape}.")
        value = value.reshape(shape) if value.ndim else value
        return namespace(value).broadcast_to(value, shape).astype(precision.dtype)

    estimates = jax.tree.map(lambda a: a.astype(precision.dtype), host(estimates))
    if np.isscalar(truth):
        truth = jax.tree.map(lambda _: truth, estimates)
    truth = jax.tree.map(shaped, estimates, truth)
    return precision.deliver(BiasVariance(estimates, truth, jax.tree.leaves(truth)[0].ndim))
