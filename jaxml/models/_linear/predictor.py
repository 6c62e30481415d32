"""What a fit keeps of a generalised linear model."""

from typing import Any

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Predictor
from jaxml._core.display import Columns, crossed, entries
from jaxml._data.inputs import Inputs
from jaxml._data.reading import matrix_of_width, shaped_offset
from jaxml._input.tables import names_or_positions
from jaxml._math.arrays import Array, portable
from jaxml._math.output import Kind
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, host, static
from jaxml.preprocessing import Polynomial


@portable
@exact_matmul
def linear_predictor(params: Coefficients, x: Array, offset: Array | None) -> Array:
    """`x @ coef + intercept + offset`."""
    z = x @ params.coef + params.intercept[None]
    return z if offset is None else z + offset


@frozen
class LinearPredictor(Predictor):
    """Predicts for a generalised linear model.

    Attributes:
        model: Without its solver. It lets `jm.laplace` rebuild the objective.
        targets: The names of the columns of `y`, if it was a table.
    """

    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()
    preprocess: Any = static()
    width: int = static()
    model: Any
    targets: tuple[Any, ...] | None = static(default=None)

    def predict(self, params: Coefficients, inputs: Inputs) -> Array:
        return self.output(self.linear(params, inputs))

    def output(self, z: Array) -> Array:
        """The raw output, given the linear predictor."""
        return self.model.family.fitted_output(z, self.model.snapshots)

    def features(self, inputs: Inputs) -> Any:
        """The columns that the coefficients multiply."""
        matrix_of_width(inputs, self.width)
        return inputs.transformed(self.preprocess, self.model.snapshots["preprocess"])[0]

    def linear(self, params: Coefficients, inputs: Inputs) -> Array:
        """The linear predictor of new rows."""
        x = self.features(inputs)
        offset = shaped_offset(inputs, params.coef.shape[1:], self.classes, self.targets)
        return linear_predictor(host(params), x, offset)

    def terms(self, columns: tuple[Any, ...] | None, count: int) -> list[str]:
        """The names of the `count` coefficients."""
        names = names_or_positions(columns, self.width)
        if isinstance(self.preprocess, Polynomial):
            return self.preprocess.names(names)
        return names if self.preprocess is None else [f"feature {j}" for j in range(count)]

    def outputs(self, shape: tuple[int, ...]) -> Columns:
        """A column that names the classes or targets, given the intercept's shape. None for one."""
        if not shape:
            return []
        return [
            ("class" if self.classes else "target", self.classes or self.targets or range(*shape))
        ]

    def layout(
        self, params: Coefficients, columns: tuple[Any, ...] | None
    ) -> tuple[Columns, np.ndarray]:
        """The columns that name each row of a table, and those rows' places in the flat `params`.

        The intercept comes first, if it was fitted.
        """
        fitted = ["intercept"] * self.model.intercept
        names = self.terms(columns, len(params.coef))
        if columns and not fitted and self.preprocess is None:
            names = list(map(str, columns))  # A column may be the only intercept here.
        terms = [("term", fitted + names)]
        slopes, levels = np.size(params.coef), np.size(params.intercept) * len(fitted)
        order = np.roll(np.arange(slopes + levels), levels)
        return crossed(terms, self.outputs(np.shape(params.intercept))), order

    def tidy(self, params: Coefficients, columns: tuple[Any, ...] | None) -> Columns:
        names, order = self.layout(params, columns)
        return [*names, ("coef", entries(params)[order])]

    def describe(self, params: Coefficients, columns: tuple[Any, ...] | None) -> Columns:
        tidy = self.tidy(params, columns)
        if not np.ndim(params.intercept):
            return tidy
        (_, terms), (_, outputs), (_, values) = tidy
        k = len(params.intercept)
        return [("term", terms[::k]), *((str(outputs[j]), values[j::k]) for j in range(k))]
