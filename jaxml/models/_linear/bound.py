"""A generalised linear model in the forms that solvers take."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Bound, Problem, Solver
from jaxml._data.factors import Factors, with_unseen_effects
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace, vmap
from jaxml._math.output import Kind
from jaxml._math.rows import Block, by_rows, sum_blocks
from jaxml._runtime import devices
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import Batch, frozen, static, take
from jaxml.families import Family
from jaxml.families._family import rows_last
from jaxml.families._weighted import ClassWeighted
from jaxml.models._linear.predictor import linear_predictor
from jaxml.penalties import Penalty
from jaxml.solvers._glm.hessians import BLOCK_FLOATS
from jaxml.solvers._glm.rescaled import first_coefficients


def _per_column(values: jax.Array, coef: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (coef.ndim - 1))


@frozen
class BoundLinear(Bound):
    """`init` is the start that the user gave."""

    family: Family
    shrinkage: Penalty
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

    @property
    def portable(self) -> bool:
        return self.family.portable and self.shrinkage.portable and self.solver.portable

    def evaluate(self, params: Coefficients, data: Data) -> tuple[Array, Array]:
        z = linear_predictor(params, data.x, data.offset)
        family = self.family.on(rows_last(data.y), data.weight)
        return family.output(z), family.row_losses(z, data.y)

    def revealing(self, params: Any, data: Data, absent: Any) -> Data:
        if absent is not None and (self.family.couples_rows or self.family.kinked):
            return data.revealing(absent, False)
        return super().revealing(params, data, absent)

    @exact_matmul
    def evaluate_blocks(
        self, models: Batch["BoundLinear"], which: Array, params: Coefficients, rows: Data
    ) -> tuple[Array, Array]:
        """One matrix product serves all the fits of a block."""
        (blocks, n), fits, outputs = rows.weight.shape, len(which), self.family.outputs
        d = params.coef.shape[2]
        coef = params.coef.reshape(blocks, fits, d, outputs).swapaxes(2, 3)
        z = rows.x.times_by_block(coef.reshape(blocks, fits * outputs, d))
        z = z.reshape(blocks, fits, outputs, n)
        z = z + params.intercept.reshape(blocks, fits, outputs, 1)
        y, offset = jax.tree.map(
            lambda a: a.reshape(blocks, n, -1).swapaxes(1, 2), (rows.y, rows.offset)
        )
        z = z if offset is None else z + offset[:, None]

        def of_fit(fit: tuple[Array, Array]) -> tuple[Array, Array]:
            family = models[fit[0]].family
            return family.output(fit[1]), family.loss(fit[1], y)

        if jax.tree.leaves(self.family):
            raw, losses = (a.swapaxes(0, 1) for a in vmap(of_fit, (which, z.swapaxes(0, 1))))
        else:
            raw, losses = self.family.output(z), self.family.loss(z, y[:, None])
        losses = losses[:, :, 0] if losses.shape[2] == 1 else losses.sum(axis=2)
        return raw.swapaxes(2, 3).reshape(blocks, fits, n, *self.family.shape), losses

    def for_scoring(self) -> "BoundLinear":
        weighted = isinstance(self.family, ClassWeighted)
        return dataclasses.replace(self, family=self.family.family) if weighted else self  # type: ignore[attr-defined]

    @exact_matmul
    def objectives(
        self, models: Batch["BoundLinear"], params: Coefficients, data: Data, absent: Any
    ) -> Array:
        if absent is not None:
            return super().objectives(models, params, data, absent)
        data, shape = data.counted(), params.intercept.shape[:2]
        which = models.indices.repeat(shape[1])
        fits = jax.tree.map(lambda leaf: leaf.reshape(len(which), *leaf.shape[2:]), params)

        def of_block(block: Block) -> Array:
            rows = by_rows(lambda leaf: block.take(leaf)[None], data)
            losses = self.evaluate_blocks(models, which, take(fits, None), rows)[1][0]
            return (losses * block.weigh(data.weight)[None]).sum(axis=1)

        size = max(128, 2 * BLOCK_FLOATS // (len(which) * self.family.outputs))
        loss = sum_blocks(of_block, len(data.weight), size, devices.row_shards())
        unit = self.penalised_unit(data)
        penalty = vmap(lambda fit: models[fit[0]].shrinkage_of(fit[1], unit), (which, fits.coef))
        return (loss + penalty).reshape(shape)

    def initial(self, data: Data, key: jax.Array) -> Coefficients | None:
        return self.init

    @exact_matmul
    def penalty(self, params: Coefficients, data: Data) -> Array:
        return self.shrinkage_of(params.coef, self.penalised_unit(data))

    def penalised_unit(self, data: Data) -> Array:
        """The penalised size of each column's unit coefficient."""
        if self.standardize:
            return data.x.moments(data.weight, self.intercept).unit(True)
        return namespace(data).ones(data.x.shape[1], data.weight.dtype)

    def shrinkage_of(self, coef: Array, unit: Array) -> Array:
        """The penalty on the user's coefficients, given the `penalised_unit`."""
        coef, unit = coef.reshape(len(coef), self.family.outputs, 1), unit[:, None, None]
        return self.shrinkage.standardized(unit).value(coef * unit)[0]

    def scaling(self, data: Data) -> Scaling:
        """That of the columns which have a coefficient to fit."""
        return data.x.moments(data.weight, self.intercept).keeping(self.shrinkage.form())

    @exact_matmul
    def problem(self, data: Data, key: jax.Array) -> "_LinearProblem":
        scaling, shape, dtype = self._working(data), self.family.shape, data.weight.dtype
        coef, intercept = self.init or Coefficients(
            jnp.zeros((data.x.shape[1], *shape), dtype), jnp.zeros(shape, dtype)
        )
        if self.init is None and not self.family.convex:
            coef, intercept = first_coefficients(self.family, data, self.intercept)
        stretch = jnp.where(scaling.varies, scaling.scale, 0)
        start = [coef * _per_column(stretch, coef), intercept + scaling.center @ coef]
        model, factors = dataclasses.replace(self, solver=None), data.x.factors  # type: ignore[arg-type]
        shares = data.x.shares(data.weight) if factors else None
        return _LinearProblem(start, model, scaling, shares, factors)

    def _working(self, data: Data) -> Scaling:
        scaling = self.scaling(data)
        center = jnp.where(scaling.varies & (not self.standardize), 0, scaling.center)
        return Scaling(center, scaling.unit(self.standardize), scaling.varies)


@frozen
class _LinearProblem(Problem):
    """Works on standardised columns, or on the user's own with `standardize=False`."""

    start: list[jax.Array]
    model: BoundLinear
    scaling: Scaling
    shares: jax.Array | None
    factors: Factors = static()

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        family = self.model.family
        z = data.x.working_times(self.scaling, theta[0].reshape(len(theta[0]), family.outputs))
        z = z.reshape(len(z), *family.shape) + self.model.intercept * theta[1][None]
        return family.row_losses(z if data.offset is None else z + data.offset, data.y)

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        unit = self.scaling.scale
        return self.model.shrinkage_of(theta[0] / _per_column(unit, theta[0]), unit)

    @exact_matmul
    def params(self, theta: list[jax.Array]) -> Coefficients:
        coef = theta[0] / _per_column(self.scaling.scale, theta[0])
        intercept = self.model.intercept * theta[1] - self.scaling.center @ coef
        return Coefficients(with_unseen_effects(self.factors, self.shares, coef), intercept)
