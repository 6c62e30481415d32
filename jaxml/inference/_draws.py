"""Draws from a posterior, as the user holds them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Predictor
from jaxml._core.display import Columns, Table, Tabular, path_name, picked
from jaxml._core.fit import Batched, Fit, positive_class
from jaxml._core.status import Status
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped_offset
from jaxml._math.arrays import Array
from jaxml._math.output import Kind
from jaxml._math.quantiles import tail_of
from jaxml._programs.staging import Staged
from jaxml._runtime.copies import like
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import frozen, host, static, take
from jaxml._runtime.vmapped import leading
from jaxml.inference._chains import Chains, numbers_of, optional
from jaxml.inference._contrasts import names_of
from jaxml.inference._density import fitted, refilled, unraveled
from jaxml.inference._predictive import Drawn, linear_predictors
from jaxml.models._linear.predictor import LinearPredictor


@frozen
class Sampling:
    """How to sample a posterior.

    Attributes:
        scale: The noise scale, or None if any is to be sampled.
        prior: That of a sampled scale, or None for `1 / scale`.
    """

    chains: int = static()
    draws: int = static()
    scale: Array | None = None
    prior: Staged | None = None


@frozen
class Draws(Tabular, Batched):
    """The result of `jm.sample`. `jm.predict` takes it, and an index gives one draw as a `Fit`.

    Attributes:
        fit: A `Fit` whose parameters are the posterior means.
        weight_kind: What the weights meant.
    """

    fit: Fit
    chains: Chains
    determined: Array
    sampling: Sampling
    key: Array
    weight_kind: str = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of chains and of draws in each."""
        return self.chains.scale.shape[:2]

    @property
    def params(self) -> Any:
        """The parameters, which lead with `(chains, draws)`. Undetermined ones are NaN."""
        flags = unraveled(host(self.determined), self._template)
        pairs = zip(flags, host(self.chains.arrays), strict=True)
        return self._unpacked([np.where(known[None, None], a, np.nan) for known, a in pairs])

    @property
    def scale(self) -> Array:
        """The noise scale of each draw, which is 1 for a model that has none."""
        return self.chains.scale

    @property
    def others(self) -> dict[str, Array]:
        """By name, the draws of any noise scale, and of the strengths of a formula's effects."""
        values = np.moveaxis(np.asarray(self.chains.others), 2, 0)
        return like(self.scale, dict(zip(self.chains.names, values, strict=True)))

    @property
    def mean(self) -> Any:
        """The posterior means, shaped like one draw's parameters."""
        return self._shaped(self._numbers.mean(axis=(1, 2)))

    @property
    def sd(self) -> Any:
        """The posterior standard deviations."""
        return self._shaped(self._numbers.std(axis=(1, 2), ddof=1))

    @property
    def rhat(self) -> Any:
        """The rank-normalised split R-hat of each parameter."""
        return self._shaped(self.chains.rhat)

    @property
    def ess(self) -> Any:
        """The effective number of draws of each parameter, for the bulk of its distribution."""
        return self._shaped(self.chains.ess)

    @property
    def divergences(self) -> int:
        """How many transitions diverged."""
        return int(self.chains.divergences.sum())

    @property
    def status(self) -> Status:
        """`CONVERGED`, or `NOT_MIXED`."""
        return self.fit.status

    @property
    def usable(self) -> bool:
        """Whether the chains mixed, and none diverged."""
        return bool(self.fit.usable)

    @property
    def names(self) -> list[str]:
        """A name for each number of the parameters."""
        return names_of(self.fit)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and the upper ends of central intervals, each shaped like the parameters."""
        lower, upper = self._ends(level)
        return self._shaped(lower), self._shaped(upper)

    def to_arviz(self) -> Any:
        """A `DataTree` with a `posterior` group. A linear model's terms are its coordinates."""
        leaves = jax.tree.leaves_with_path(host(self.params))
        drawn = {path_name(p, "params"): a for p, a in leaves if np.shape(a)[:2] == self.shape}
        drawn |= host(self.others)
        labels = {}
        if isinstance(predictor := self.fit.predictor, LinearPredictor):
            labels = {"coords": {"term": predictor.terms}, "dims": {"coef": ["term"]}}
        return optional("arviz_base").from_dict({"posterior": drawn}, **labels)

    def __getitem__(self, index: Any) -> Fit:
        if np.shape(index) != (2,):
            raise IndexError("Give a chain and a draw, as in draws[0, 0].")
        params = refilled(self.fit.solution.params, take(self.chains.arrays, tuple(index)))
        solution = dataclasses.replace(self.fit.solution, params=params)
        return dataclasses.replace(self.fit, solution=solution)

    def _apply(self, function: Callable[[Fit], Any]) -> Any:
        inner = self.fit.predictor
        predictor = _ByDraw(inner, self._drawn, self.shape, inner.kind, inner.classes)
        return function(dataclasses.replace(self.fit, predictor=predictor))

    @property
    def _drawn(self) -> Drawn:
        return self.chains.drawn(host(self.fit.solution.params))

    @property
    def _template(self) -> list[Array]:
        return host(list(fitted(self.fit.solution.params)))

    @property
    def _numbers(self) -> np.ndarray:
        """Shape `(numbers, chains, draws)`, with the `others` last."""
        numbers = numbers_of(host([*self.chains.arrays, self.chains.others]))
        numbers[np.flatnonzero(~host(self.determined))] = np.nan
        return numbers

    def _ends(self, level: float) -> np.ndarray:
        return np.quantile(self._numbers, [tail_of(level), 1 - tail_of(level)], axis=(1, 2))

    def _shaped(self, vector: Array) -> Any:
        return self._unpacked([piece[()] for piece in unraveled(host(vector), self._template)])

    def _unpacked(self, arrays: list[Array]) -> Any:
        params = refilled(self.fit.solution.params, like(self.scale, arrays))
        return self.fit.predictor.unpack(params)

    def _layout(self) -> tuple[list[str], np.ndarray]:
        """The names of the numbers that a table shows, and their places among `_numbers`."""
        order = np.arange(size := len(self.determined))
        if isinstance(predictor := self.fit.predictor, LinearPredictor):
            order = predictor.layout(self.fit.params, estimated=True)[1]
        names = [*self.names, *self.chains.names]
        order = np.append(order, np.arange(size, len(self.chains.rhat)))
        return [names[place] for place in order], order

    def _tidy(self) -> Columns:
        numbers, (names, order), chains = self._numbers, self._layout(), host(self.chains)
        moments = numbers.mean(axis=(1, 2)), numbers.std(axis=(1, 2), ddof=1)
        columns = *moments, *self._ends(0.95), chains.ess.round(), chains.tail_ess.round()
        header = "mean", "sd", "2.5%", "97.5%", "ess", "tail ess", "rhat"
        return [
            ("term", names),
            *picked(list(zip(header, (*columns, chains.rhat), strict=True)), order),
        ]

    def _table(self) -> Table:
        title = "Draws: {}; {} chains of {}".format(self.status, *self.shape)
        parts = title, f"{self.divergences} divergences", positive_class(self.fit)
        return Table("; ".join(filter(None, parts)), self._tidy())

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.determined, 1)


@frozen
class _ByDraw(Predictor):
    """Predicts for all the draws at once. Its outputs lead with their `shape`."""

    inner: Any
    drawn: Drawn
    shape: tuple[int, ...] = static()
    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()

    def predict(self, params: Any, inputs: Inputs) -> Array:
        drawn = inputs.precision.cast(self.drawn)
        if isinstance(self.inner, LinearPredictor):
            raw = self._of_linear(params, drawn, inputs)
        else:
            self.inner.predict(params, inputs)  # It checks the rows.
            of_draw = lambda a: self.inner.predict(refilled(params, a), inputs.isolated())  # noqa: E731
            raw = jax.vmap(of_draw)(to_device(drawn.arrays))
        return jax.tree.map(lambda a: a.reshape(*self.shape, *a.shape[1:]), host(raw))

    def _of_linear(self, params: Any, drawn: Drawn, inputs: Inputs) -> Array:
        inner, shape = self.inner, np.shape(params.intercept)
        (rows := inner.features.read(inputs)).warn()
        offset = shaped_offset(inputs, shape, inner.classes, inner.targets)
        offset, unseen = inner.for_unknown(host(params), rows, offset)
        x, offset = host((rows.design, offset))
        z = linear_predictors(drawn, x, offset, unseen)
        if (
            rows.notes
        ):  # All new levels have had one effect. Each takes those draws in its own order.
            coef, groups = np.array(drawn.arrays[0]), inner.features.new_groups(inputs)
            coef[:, inner.effects.hidden(bases=False) if inner.effects else []] = 0
            known = linear_predictors(
                drawn._replace(arrays=[coef, *drawn.arrays[1:]]), x, offset, None
            )
            orders = np.random.default_rng(0).random((len(z), 1, groups.max() + 1)).argsort(axis=0)
            z = known + np.take_along_axis(z - known, orders[..., groups], axis=0)
        z = z.swapaxes(1, 2)
        if len(params) > 2:
            draws = (refilled(params, take(drawn.arrays, draw)) for draw in range(len(z)))
            return np.stack(
                [inner.output(each, own[:, 0]) for each, own in zip(draws, z, strict=True)]
            )
        return inner.output(params, z.reshape(-1, *shape)).reshape(*z.shape[:2], *shape)

    def present(self, raw: Array) -> Array:
        return self.inner.present(raw)

    def has_float32_params(self, params: Any) -> bool:
        return self.inner.has_float32_params(params)

    def unused(self, columns: tuple[Any, ...]) -> set[Any]:
        return self.inner.unused(columns)
