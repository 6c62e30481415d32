"""What k-means and Gaussian mixtures share."""

from typing import Any

import numpy as np

from jaxml._core.contracts import Model
from jaxml._data.inputs import Inputs, numbered
from jaxml._data.reading import shaped
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._input.checks import is_traced
from jaxml._input.columns import column_order, header
from jaxml._input.domains import FINITE
from jaxml._runtime.trees import host
from jaxml.models._estimated import Estimated, matrix_of


class Clusters(Model, Estimated):
    """A model of `k` clusters. Binding fills in `start`, if the user gave one."""

    kind = "clusters"
    k: int
    start: Any

    @property
    def random(self) -> bool:
        return self.start is None and self.k > 1

    def iterates(self, data: Data) -> bool:
        return True


def clustered(inputs: Inputs, k: int) -> Data:
    """The rows to cluster. Any labels are numbered, and serve the metrics only."""
    x, y, weight = matrix_of(inputs), inputs.raw_y, host(inputs.all_weight)
    rows = inputs.n if is_traced(weight) else int(np.ceil(np.minimum(weight, k)).sum())
    if rows < k:
        raise ValueError(f"k is {k}, but x has only {rows} rows with weight.")
    y = None if y is None else numbered("y", y, inputs.n, inputs.categories)
    return Data(x, y, inputs.all_weight, None, inputs.labelled)


def given(name: str, value: Any, shape: tuple[int, ...], inputs: Inputs) -> Any:
    """One checked array of first parameters."""
    array = shaped(name, value, shape, inputs)
    inputs.require(FINITE.contains(array), name, array, FINITE.rule)
    return array


def given_means(init: Any, k: int, inputs: Inputs) -> Any:
    """The first centres, from an array or from an earlier fit's parameters."""
    means = getattr(init, "means", init)
    if order := column_order("init", header("init", means), "x", inputs.columns):
        means = tables.numbers("init", means)[:, order]
    return given("init", means, (k, inputs.matrix.shape[1]), inputs)
