"""Naive Bayes for categories, counts and indicators."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.contracts import Bound, Predictor, Solution
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math import linalg
from jaxml._math.arrays import (
    Array,
    namespace,
    portable,
    scan,
    segment_sum,
)
from jaxml._math.logits import one_hot, safe_log, times
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, host, static
from jaxml.models._bayes.generative import Generative, ending
from jaxml.models._estimated import LogitsPredictor, cast, matrix_of

_MOST_CATEGORIES = 10_000


class Frequencies(NamedTuple):
    """The parameters of a discrete naive Bayes classifier.

    Attributes:
        weights: The probability of each of the `k` classes.
        probabilities: Within each class. Multinomial: of each column, shape `(k, d)`. Bernoulli:
            of a 1 in each column, likewise. Categorical: of each code, shape `(k, d, categories)`.
    """

    weights: Any
    probabilities: Any


def _weighted_logs(x: Array, p: Array) -> Array:
    """`x @ log(p).T`, where `0 log(0)` is 0."""
    xp = namespace(x, p)
    ruled_out = x @ (p == 0).T.astype(x.dtype) > 0
    return xp.where(ruled_out, -np.inf, x @ xp.log(xp.where(p == 0, 1, p)).T)


@frozen
class Tables:
    """A Bernoulli column is kept as two categories, since `1 - p` would round."""

    weights: Array
    probabilities: Array
    family: str = static()

    @portable
    @exact_matmul
    def logits(self, x: Array) -> Array:
        xp = namespace(self, x)
        p, prior = self.probabilities, safe_log(self.weights)[None]
        if self.family == "multinomial":
            return prior + _weighted_logs(x, p)
        if self.family == "bernoulli":
            return prior + _weighted_logs(1 - x, p[..., 0]) + _weighted_logs(x, p[..., 1])

        def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            table, codes = column
            # A code that no class has any probability for says nothing about the class.
            logs = xp.where(table.any(axis=0, keepdims=True), safe_log(table), 0).T
            return total + xp.pad(logs, [(0, 1), (0, 0)])[codes], None

        codes = xp.clip(xp.nan_to_num(x), 0, p.shape[-1]).astype(xp.int32).T
        return scan(add, xp.repeat(prior, len(x), 0), (p.swapaxes(0, 1), codes))[0]


def _largest_codes(data: Data) -> Array:
    return namespace(data).where(data.weight[:, None] > 0, data.x, 0).max(axis=0)


def _check_support(family: str, inputs: Inputs) -> None:
    x = host(inputs.matrix)
    if family == "bernoulli":
        ok, rule = (x == 0) | (x == 1), "hold 0 and 1 only (threshold it, as in x > 0)"
    elif family == "categorical":
        ok, rule = (x >= 0) & (x % 1 == 0), "hold category codes: whole numbers from 0"
    else:
        ok, rule = x >= 0, "hold counts, which are not negative"
    inputs.require(ok | (inputs.all_weight == 0)[:, None], "x", x, rule)


@frozen
class CountedPredictor(LogitsPredictor):
    family: str = static()

    def features(self, inputs: Inputs) -> Any:
        _check_support(self.family, inputs)
        return super().features(inputs)

    def unpack(self, params: Tables) -> Frequencies:
        p = params.probabilities
        return Frequencies(params.weights, p[..., 1] if self.family == "bernoulli" else p)


@frozen
class CountedClasses(Generative):
    """Discrete naive Bayes. Binding fills in `width`, the size of the table of categories."""

    smoothing: Any
    priors: Any
    family: str = static()
    categories: int | None = static()
    classes: _classes.Classes | None = static()
    width: int = static(default=0)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        if init is not None:
            raise ValueError("Naive Bayes is fitted by counting, so it takes no init.")
        x, (classes, priors) = matrix_of(inputs), self.read_classes(inputs)
        _check_support(self.family, inputs)
        numbers = cast(inputs, self, "smoothing")
        width = self._width(inputs) if self.family == "categorical" else 0
        bound = dataclasses.replace(self, priors=priors, classes=classes, width=width, **numbers)
        predictor = CountedPredictor("logits", classes, x.shape[1], self.family)
        return bound, Data(x, inputs.codes(classes), inputs.weight), predictor

    def _width(self, inputs: Inputs) -> int:
        x, weight = host((inputs.matrix, inputs.weight))
        limit = self.categories or _MOST_CATEGORIES
        inputs.require((x < limit) | (weight == 0)[:, None], "x", x, f"hold codes below {limit}")
        if self.categories is not None:
            return self.categories
        if is_traced(x):
            raise ValueError("x is traced, so its codes are unknown. Give the model categories=.")
        return int(np.max(x if is_traced(weight) else x[weight > 0])) + 1

    def revealing(self, params: Tables, data: Data, absent: Any) -> Data:
        data = super().revealing(params, data, absent)
        if absent is None or self.family != "categorical" or self.categories is not None:
            return data
        # Any weight at all on a larger code would add categories, each with its own smoothing.
        return data.revealing(absent, data.revealed & (data.x <= _largest_codes(data)[None]).all(1))

    def estimate(self, data: Data, key: Array) -> Solution:
        xp = namespace(self, data)
        assert self.classes is not None
        x, y, weight = (data := data.masked()).x, data.y, data.weight
        k, d = len(self.classes), x.shape[1]
        prior_counts = self.smoothing
        if self.family == "categorical":
            cells = (y[:, None] * d + xp.arange(d)[None]) * self.width + x.astype(xp.int32)
            counts = segment_sum(weight.repeat(d), cells.ravel(), k * d * self.width)
            counts = counts.reshape(k, d, self.width)
            if self.categories is None:  # Held-out rows must not add categories.
                exists = xp.arange(self.width)[None] <= _largest_codes(data)[:, None]
                prior_counts = self.smoothing * exists[None]
        else:
            held = one_hot(y, k).T * weight[None]
            counts = linalg.product(held, x)
            if self.family == "bernoulli":
                counts = xp.stack([linalg.product(held, 1 - x), counts], axis=-1)
        smoothed, mass = counts + prior_counts, segment_sum(weight, y, k)
        totals = smoothed.sum(axis=-1, keepdims=True)
        weights = mass if self.priors is None else xp.where(mass > 0, self.priors, 0)
        probabilities = smoothed / xp.where(totals > 0, totals, 1)
        tables = Tables(weights / weights.sum(), probabilities, self.family)
        objective = -times(mass, safe_log(tables.weights)).sum()
        objective -= times(counts, safe_log(probabilities)).sum()
        return Solution(tables, ending(0, objective, mass), xp.int32(1), objective)
