"""A generalised linear model in the forms that solvers and predictions take."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Bound, Model, Predictor, Problem, Solver
from jaxml._core.display import Columns, crossed, entries
from jaxml._data.inputs import Inputs
from jaxml._data.reading import matrix_of_width, shaped_offset
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._input.tables import names_or_positions
from jaxml._math.output import Kind
from jaxml._programs import jit
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.snapshots import Snapshot, recall
from jaxml._runtime.staging import abstract, map_rows
from jaxml._runtime.trees import frozen, static
from jaxml.preprocessing import Polynomial
from jaxml.solvers._glm.design import Coefficients
from jaxml.solvers._glm.families import Family
from jaxml.solvers._glm.own import Own, first_coefficients


@jit
@exact_matmul
def linear_predictor(params: Coefficients, x: jax.Array, offset: jax.Array | None) -> jax.Array:
    """`x @ coef + intercept + offset`."""
    z = x @ params.coef + params.intercept[None]
    return z if offset is None else z + offset


def _per_column(values: jax.Array, coef: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (coef.ndim - 1))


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
    inverse_link: Any = static(default=None)
    model: Model | None = None
    targets: tuple[Any, ...] | None = static(default=None)

    def predict(self, params: Coefficients, inputs: Inputs) -> jax.Array:
        return self.output(self.linear(params, inputs))

    def output(self, z: jax.Array) -> jax.Array:
        """The raw output, given the linear predictor."""
        if self.inverse_link is None:
            return z
        link = recall(self._traces("inverse_link"), self.inverse_link, abstract(z, 1))
        return map_rows(to_device(link), z)

    def features(self, inputs: Inputs) -> Any:
        """The columns that the coefficients multiply."""
        matrix_of_width(inputs, self.width)
        return inputs.transformed(self.preprocess, self._traces("preprocess"))[0]

    def _traces(self, name: str) -> Snapshot:
        return self.model.snapshots.get(name, ())  # type: ignore[union-attr]

    def linear(self, params: Coefficients, inputs: Inputs) -> jax.Array:
        """The linear predictor of new rows."""
        x = self.features(inputs)
        offset = shaped_offset(inputs, params.coef.shape[1:], self.classes, self.targets)
        return linear_predictor(*to_device((params, x, offset)))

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
        fitted = ["intercept"] * self.model.intercept  # type: ignore[union-attr]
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


@frozen
class BoundLinear(Bound):
    """A penalty is one number or one per column. `init` is the start that the user gave."""

    family: Family
    l2: Any
    l1: Any
    solver: Solver
    init: Coefficients | None
    standardize: bool = static()
    intercept: bool = static()

    @property
    def kind(self) -> Kind:  # type: ignore[override]
        return self.family.kind

    @property
    def loss_name(self) -> str:
        return self.family.loss_name

    @property
    def loss_identity(self) -> Any:
        return self.family.loss_identity

    @property
    def deviance(self) -> str | None:
        return self.family.deviance

    def outputs(self, params: Coefficients, data: Data) -> jax.Array:
        return self.family.output(linear_predictor(params, data.x, data.offset))

    def losses(self, outputs: jax.Array, data: Data) -> jax.Array:
        return self.family.output_loss(outputs, data.y)

    def initial(self, data: Data, key: jax.Array) -> Coefficients | None:
        return self.init

    @exact_matmul
    def penalty(self, params: Coefficients, data: Data) -> jax.Array:
        scale = self._scaling(data).scale
        return self.shrinkage(params.coef * _per_column(scale, params.coef))

    def shrinkage(self, coef: jax.Array) -> jax.Array:
        """The penalty on coefficients that are already on the penalised scale."""
        by_column = coef.reshape(len(coef), self.family.outputs)
        ridge = jnp.sum(self.l2 * jnp.sum(by_column**2, axis=1)) / 2
        return ridge if self.l1 is None else ridge + jnp.sum(self.l1 * jnp.abs(by_column).sum(1))

    @exact_matmul
    def problem(self, data: Data, key: jax.Array) -> "_LinearProblem":
        scaling, shape = self._scaling(data), self.family.shape
        coef, intercept = self.init or Coefficients(
            jnp.zeros((data.x.shape[1], *shape), data.x.dtype), jnp.zeros(shape, data.x.dtype)
        )
        if self.init is None and isinstance(self.family, Own):
            coef, intercept = first_coefficients(self.family, data, self.intercept)
        stretch = jnp.where(scaling.varies, scaling.scale, 0)
        start = [coef * _per_column(stretch, coef), intercept + scaling.center @ coef]
        return _LinearProblem(start, dataclasses.replace(self, solver=None), scaling)  # type: ignore[arg-type]

    def _scaling(self, data: Data) -> Scaling:
        scaling = Scaling.of(data.x, data.weight, self.intercept)
        if self.standardize:
            return scaling
        center = jnp.where(scaling.varies, 0, scaling.center)
        return Scaling(center, jnp.ones_like(center), scaling.varies)


@frozen
class _LinearProblem(Problem):
    """Works on standardised columns, or on the user's own with `standardize=False`."""

    start: list[jax.Array]
    model: BoundLinear
    scaling: Scaling

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        working = Coefficients(theta[0], self.model.intercept * theta[1])
        z = linear_predictor(working, self.scaling.columns(data.x), data.offset)
        return self.model.family.loss(z, data.y)

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        return self.model.shrinkage(theta[0])

    @exact_matmul
    def params(self, theta: list[jax.Array]) -> Coefficients:
        coef = theta[0] / _per_column(self.scaling.scale, theta[0])
        return Coefficients(coef, self.model.intercept * theta[1] - self.scaling.center @ coef)
