"""What the conjugate priors share."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxml._core.display import Table, Tabular
from jaxml._data.inputs import Inputs, column
from jaxml._data.read_inputs import read_inputs
from jaxml._input import tables
from jaxml._input.checks import count
from jaxml._input.domains import Domain
from jaxml._input.indexes import require_one_order
from jaxml._math.arrays import namespace
from jaxml._math.quantiles import tail_of
from jaxml._programs import jit
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import precision_for, to_device
from jaxml._runtime.trees import host
from jaxml._runtime.vmapped import leading
from jaxml.inference._weights import read_kind


def per_row(name: str, value: Any, domain: Domain, inputs: Inputs) -> Any:
    """An argument that is one number or one per observation, as the latter."""
    value = inputs.floats(host(tables.numbers(name, value)))
    if value.ndim and len(value := column(name, value)) != inputs.n:
        raise ValueError(f"{name} has {len(value)} rows but y has {inputs.n}.")
    inputs.require(domain.contains(value), name, value, domain.rule)
    return value * np.ones(inputs.n, value.dtype)


class Conjugate(Tabular):
    """A distribution of one parameter, which observations turn into another of its family."""

    @property
    @abc.abstractmethod
    def mean(self) -> Any:
        """The parameter's mean."""

    @property
    @abc.abstractmethod
    def variance(self) -> Any:
        """Its variance, or that of each component."""

    @property
    @abc.abstractmethod
    def mode(self) -> Any:
        """The MAP estimate, or NaN where there is not just one."""

    @abc.abstractmethod
    def __call__(self, params: Any) -> jax.Array:
        """The summed log-density of the float leaves of `params`."""

    @abc.abstractmethod
    def _quantile(self, p: float) -> Any:
        """The quantile of the parameter, or of each component."""

    @abc.abstractmethod
    def _draw(self, key: jax.Array, draws: int) -> jax.Array:
        """`sample`, for hyperparameters that are JAX arrays."""

    @abc.abstractmethod
    def _rows(self, inputs: Inputs, **options: Any) -> tuple[Any, ...]:
        """The checked observations, with whatever else their likelihood needs of each."""

    @abc.abstractmethod
    def _updated(self, weight: Any, *rows: Any) -> Self:
        """The posterior."""

    @abc.abstractmethod
    def _log_evidence(self, weight: Any, *rows: Any) -> Any:
        """The log-probability of all the observations together."""

    @abc.abstractmethod
    def _log_predictive(self, *rows: Any) -> Any:
        """The log-probability of each observation alone."""

    def _as_frequencies(self, kind: str, weight: Any, *rows: Any) -> tuple[Any, ...]:
        """Rows whose weights count repeats. With no noise scale, a precision acts as one does."""
        return weight, *rows

    def update(
        self, y: Any, *, weight: Any = None, weight_kind: str = "frequency", **options: Any
    ) -> Self:
        """The posterior, given observations and the options that this prior's constructor lists.

        Weights count repeats of a row, unless `weight_kind` is `"precision"`.
        """
        with _reading(y, weight, options) as inputs:
            rows = self._weighted(inputs, options, weight_kind)
            return _delivered(self._updated(*rows), inputs)

    def log_evidence(
        self, y: Any, *, weight: Any = None, weight_kind: str = "frequency", **options: Any
    ) -> Any:
        """The log-probability of a sequence of observations, with the parameter integrated out."""
        with _reading(y, weight, options) as inputs:
            rows = self._weighted(inputs, options, weight_kind)
            return _delivered(self._log_evidence(*rows), inputs)

    def log_predictive(self, y: Any, **options: Any) -> Any:
        """The log-probability that the next observation is each of `y`, shape `(n,)`."""
        with _reading(y, None, options) as inputs:
            rows = self._weighted(inputs, options, "frequency")[1:]
            return _delivered(self._log_predictive(*rows), inputs)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of the central credible interval."""
        tail = tail_of(level)
        return host(self)._quantile(tail), host(self)._quantile(1 - tail)

    def sample(self, key: jax.Array, draws: int) -> Any:
        """Values of the parameter, with a first axis of draws."""
        with precision_for(self) as precision:
            held = to_device(precision.cast(self))
            return precision.deliver(_sample(held, checked_key(key), count("draws", draws)))

    def _weighted(self, inputs: Inputs, options: dict[str, Any], kind: str) -> tuple[Any, ...]:
        """The weights and the rows, with a row that counts in place of each that does not."""
        kind, inputs = read_kind(kind, inputs)
        weight, rows = host((inputs.weight, self._rows(inputs, **options)))
        xp = namespace(weight, rows)
        if inputs.n:
            index = xp.where(weight > 0, xp.arange(inputs.n), xp.argmax(weight > 0))
            rows = tuple(xp.asarray(row)[index] for row in rows)
        return self._as_frequencies(kind, weight, *rows)

    def _table(self) -> Table:
        numbers = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}  # type: ignore[arg-type]
        classes = numbers.pop("classes", None)
        shown = (f"{k}={np.array2string(np.asarray(v), threshold=8)}" for k, v in numbers.items())
        values = self.mean, self.variance**0.5, self.mode, *self.interval()
        header = "mean", "sd", "mode", "2.5%", "97.5%"
        columns = [("class", classes)] * bool(classes)
        columns += zip(header, map(np.atleast_1d, values), strict=True)
        return Table(f"{type(self).__name__}({', '.join(shown)})", columns)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(jax.tree.leaves(self)[0], hasattr(self, "classes"))


@contextlib.contextmanager
def _reading(y: Any, weight: Any, options: dict[str, Any]) -> Iterator[Inputs]:
    require_one_order(y=y, weight=weight, **options)
    given = tables.read("y", y)
    y = host(given) if given.ndim else host(given)[None]
    weight = None if weight is None else host(tables.numbers("weight", weight)).ravel()
    if weight is not None and len(weight) != len(y):
        raise ValueError(f"weight has {len(weight)} rows but y has {len(y)}.")
    with precision_for(given) as precision:
        yield read_inputs(precision, np.zeros(len(y)), y, weight)


@jit(static="draws")
def _sample(prior: Conjugate, key: jax.Array, draws: int) -> jax.Array:
    return prior._draw(key, draws)


def _delivered(tree: Any, inputs: Inputs) -> Any:
    return inputs.deliver(inputs.precision.cast(tree))
