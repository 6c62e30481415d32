"""What the conjugate priors share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxml._core.display import Table, Tabular
from jaxml._data.inputs import Inputs
from jaxml._data.read_inputs import read_inputs
from jaxml._input import tables
from jaxml._input.checks import count
from jaxml._input.indexes import require_one_order
from jaxml._math.arrays import Array, namespace
from jaxml._math.quantiles import tail_of
from jaxml._programs import jit
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import precision_for, to_device
from jaxml._runtime.trees import host
from jaxml._runtime.vmapped import leading
from jaxml.inference._weights import read_kind

T = TypeVar("T")


class Conjugate(Tabular):
    """A distribution of one parameter, which observations turn into another of its family."""

    @property
    @abc.abstractmethod
    def mean(self) -> Array:
        """The parameter's mean."""

    @property
    @abc.abstractmethod
    def variance(self) -> Array:
        """The variance of the parameter, or of each component."""

    @property
    @abc.abstractmethod
    def mode(self) -> Array:
        """The MAP estimate, or NaN where there is not just one."""

    @abc.abstractmethod
    def __call__(self, params: Any) -> jax.Array:
        """The summed log-density of the float leaves of `params`."""

    @abc.abstractmethod
    def _quantile(self, p: float) -> Array:
        """The quantile of the parameter, or of each component."""

    @abc.abstractmethod
    def _draw(self, key: jax.Array, draws: int) -> Array:
        """`sample`, for hyperparameters that are JAX arrays."""

    @abc.abstractmethod
    def _rows(self, inputs: Inputs, **options: Any) -> tuple[Array, ...]:
        """The checked observations, with whatever else their likelihood needs of each."""

    @abc.abstractmethod
    def _updated(self, weight: Array, *rows: Array) -> Self:
        """The posterior."""

    @abc.abstractmethod
    def _log_evidence(self, weight: Array, *rows: Array) -> Array:
        """The log-probability of all the observations together."""

    @abc.abstractmethod
    def _log_predictive(self, weight: Array, *rows: Array) -> Array:
        """The log-probability of each observation alone, whatever its weight."""

    def _as_frequencies(self, kind: str, weight: Array, *rows: Array) -> tuple[Array, ...]:
        """Rows whose weights count repeats. With no noise scale, a precision acts as one does."""
        return weight, *rows

    def update(
        self, y: Any, *, weight: Any = None, weight_kind: str = "frequency", **options: ArrayLike
    ) -> Self:
        """The posterior, given observations and the options that this prior's constructor lists.

        Weights count repeats of a row, unless `weight_kind` is `"precision"`.
        """
        return self._on_rows(self._updated, y, weight, weight_kind, options)

    def log_evidence(
        self, y: Any, *, weight: Any = None, weight_kind: str = "frequency", **options: ArrayLike
    ) -> Array:
        """The log-probability of a sequence of observations, with the parameter integrated out."""
        return self._on_rows(self._log_evidence, y, weight, weight_kind, options)

    def log_predictive(self, y: Any, **options: ArrayLike) -> Array:
        """The log-probability that the next observation is each of `y`, shape `(n,)`."""
        return self._on_rows(self._log_predictive, y, None, "frequency", options)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central credible interval."""
        tail = tail_of(level)
        return host(self)._quantile(tail), host(self)._quantile(1 - tail)

    def sample(self, key: jax.Array, draws: int) -> Array:
        """Values of the parameter, with a first axis of draws."""
        with precision_for(self) as precision:
            held = to_device(precision.cast(self))
            return precision.deliver(_sample(held, checked_key(key), count("draws", draws)))

    def _on_rows(
        self, method: Callable[..., T], y: Any, weight: Any, kind: str, options: dict[str, Any]
    ) -> T:
        """Reads observations, and calls `method(weight, *rows)`."""
        require_one_order(y=y, weight=weight, **options)
        given = tables.read("y", y)
        y = host(given) if given.ndim else host(given)[None]
        weight = None if weight is None else host(tables.numbers("weight", weight)).ravel()
        if weight is not None and len(weight) != len(y):
            raise ValueError(f"weight has {len(weight)} rows but y has {len(y)}.")
        with precision_for(given) as precision:
            kind, inputs = read_kind(kind, read_inputs(precision, np.zeros(len(y)), y, weight))
            weight, rows = host((inputs.weight, self._rows(inputs, **options)))
            xp = namespace(weight, rows)
            if inputs.n:  # A row that counts takes the place of each that does not.
                index = xp.where(weight > 0, xp.arange(inputs.n), xp.argmax(weight > 0))
                rows = tuple(xp.asarray(row)[index] for row in rows)
            result = method(*self._as_frequencies(kind, weight, *rows))
            return inputs.deliver(precision.cast(result))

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


@jit(static="draws")
def _sample(prior: Conjugate, key: jax.Array, draws: int) -> Array:
    return prior._draw(key, draws)
