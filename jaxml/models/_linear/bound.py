"""A generalised linear model in the forms that solvers take."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.baseline import Baseline
from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._core.contracts import Bound, Problem, Solver, Work
from jaxml._data.factors import Factors, with_unseen_effects
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, Mode, running, vmap
from jaxml._math.output import Kind
from jaxml._math.rows import Block, by_rows, sum_blocks
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._objective.linear import LinearObjective, as_theta, to_user
from jaxml._objective.model import PenalizedLoss, linear_predictor
from jaxml._objective.penalty import ScaledPenalty
from jaxml._runtime import devices
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import Batch, frozen, host, stack, static, take
from jaxml.families import Family
from jaxml.families._counts import NegativeBinomial
from jaxml.families._cox import Cox
from jaxml.families._quantile import Pinball
from jaxml.families._tweedie import Tweedie
from jaxml.families._weighted import ClassWeighted
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.rescaled import first_coefficients

# The families whose deviance depends on their numbers, so that no name tells it.
_WITH_NUMBERS = NegativeBinomial, Pinball, Tweedie


@frozen
class BoundLinear(Bound):
    """`init` is the start that the user gave."""

    linear: PenalizedLoss
    solver: Solver
    init: LinearParams | None

    def having(self, **parts: Any) -> "BoundLinear":
        """With another `family` or `penalty`."""
        return dataclasses.replace(self, linear=dataclasses.replace(self.linear, **parts))

    @property
    def family(self) -> Family:
        return self.linear.family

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
    def deviance(self) -> Any:
        family = self.family
        return family.deviance or (family if isinstance(family, _WITH_NUMBERS) else None)

    @property
    def portable(self) -> bool:
        return self.family.portable and self.linear.penalty.portable and self.solver.portable

    @property
    def couples_scores(self) -> bool:
        return self.family.couples_rows and self.family.extra.shape is None

    @property
    def scored_beside_training(self) -> bool:
        return self.family.extra.implicit

    @exact_matmul
    def evaluate(self, params: LinearParams, data: Data) -> tuple[Array, Array]:
        # The losses need no columns' scales, which only the penalty takes.
        model = dataclasses.replace(self.linear.given(params), standardize=False)
        objective = LinearObjective.in_user_units(model, data)
        z, family = objective.predictor(objective.from_user(params))[0], objective.family
        raw = family.output(z.T.reshape(len(data.weight), *self.family.shape))
        return raw, family.loss(z, objective.rows.y).sum(axis=0)

    def revealing(self, params: Any, data: Data, absent: Any) -> Data:
        if absent is not None and (self.family.couples_rows or self.family.kinked):
            return data.revealing(absent, False)
        return super().revealing(params, data, absent)

    @exact_matmul
    def evaluate_blocks(
        self, models: Batch["BoundLinear"], which: Array, params: Coefficients, rows: Data
    ) -> tuple[Array, Array]:
        """One matrix product serves all the fits of a block."""
        coupled = self.family.couples_rows
        if coupled and (jax.tree.leaves(self.family) or not self.couples_scores):
            return super().evaluate_blocks(models, which, params, rows)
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

        def of_block(block: tuple[Array, Array, Array]) -> Array:
            z, y, weight = block
            return self.linear.given(params).family_on(y, weight).loss(z, y[None])

        if coupled:
            raw, losses = self.family.output(z), vmap(of_block, (z, y, rows.weight))
        elif jax.tree.leaves(self.family):
            raw, losses = (a.swapaxes(0, 1) for a in vmap(of_fit, (which, z.swapaxes(0, 1))))
        else:
            raw, losses = self.family.output(z), self.family.loss(z, y[:, None])
        losses = losses[:, :, 0] if losses.shape[2] == 1 else losses.sum(axis=2)
        return raw.swapaxes(2, 3).reshape(blocks, fits, n, *self.family.shape), losses

    def baselines(self, work: Work, params: Any) -> Baseline | None:
        if not isinstance(family := self.family, Cox):
            return None
        (work, params), (count, folds, seeds) = host((work, params)), work.shape

        def of_fold(fold: int) -> Baseline:
            fits = jax.tree.map(lambda a: a[:, fold].reshape(count * seeds, *a.shape[3:]).T, params)
            offset = None if (data := work.training(fold)).offset is None else data.offset[:, None]
            with running(Mode.NUMPY):
                z = linear_predictor(fits, data.x, offset).T
                found = family.baseline(np.asarray(z), data.y.T, data.weight)
            return jax.tree.map(lambda a: a.reshape(count, seeds, -1), found)

        return stack(list(map(of_fold, range(folds))), axis=1)

    def for_scoring(self) -> "BoundLinear":
        family, model = self.family, dataclasses.replace(self, solver=Exact())
        return model.having(family=family.family) if isinstance(family, ClassWeighted) else model

    @exact_matmul
    def objectives(
        self, models: Batch["BoundLinear"], params: Coefficients, data: Data, absent: Any
    ) -> Array:
        if absent is not None or self.family.couples_rows:
            return super().objectives(models, params, data, absent)
        data, shape = data.drop_zero_weight(), params.intercept.shape[:2]
        which = models.indices.repeat(shape[1])
        fits = jax.tree.map(lambda leaf: leaf.reshape(len(which), *leaf.shape[2:]), params)

        def of_block(block: Block) -> Array:
            rows = by_rows(lambda leaf: block.take(leaf)[None], data)
            losses = self.evaluate_blocks(models, which, take(fits, None), rows)[1][0]
            return (losses * block.weigh(data.weight)[None]).sum(axis=1)

        size = max(128, 2 * BLOCK_FLOATS // (len(which) * self.family.outputs))
        loss = sum_blocks(of_block, len(data.weight), size, devices.row_shards())
        unit, theta = self.linear.units(data), vmap(as_theta, fits)

        def penalty(fit: tuple[Array, Array]) -> Array:
            return ScaledPenalty.of(models[fit[0]].linear, unit).value(fit[1])[0]

        return (loss + vmap(penalty, (which, theta))).reshape(shape)

    def initial(self, data: Data, key: jax.Array) -> LinearParams | None:
        return self.init

    @exact_matmul
    def penalty(self, params: LinearParams, data: Data) -> Array:
        return ScaledPenalty.of(self.linear, self.linear.units(data)).value(as_theta(params))[0]

    @exact_matmul
    def problem(self, data: Data, key: jax.Array) -> "_LinearProblem":
        model, shape, dtype = self.linear, self.family.shape, data.weight.dtype
        moments, factors = model.scaling(data), data.x.factors
        center = jnp.where(moments.varies & (not model.standardize), 0, moments.center)
        scaling = Scaling(center, moments.unit(model.standardize), moments.varies)
        zeros = (jnp.zeros(each, dtype) for each in ((len(center), *shape), shape))
        first = self.init or Coefficients(*zeros)
        if self.init is None and not self.family.convex:
            first = first_coefficients(self.family, data, model.intercept)
        stretch = jnp.where(scaling.varies, scaling.scale, 0).reshape(-1, *[1] * len(shape))
        start = [stretch * first.coef, center @ first.coef + first.intercept]
        shares = data.x.shares(data.weight) if factors else None
        return _LinearProblem(start, model, scaling, shares, factors)


@frozen
class _LinearProblem(Problem):
    """Works on standardised columns, or on the user's own with `standardize=False`."""

    start: list[jax.Array]
    model: PenalizedLoss
    scaling: Scaling
    shares: Array | None
    factors: Factors = static()

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        objective = LinearObjective.of(self.model, data, self.scaling)
        return objective.row_losses(self._working(theta)).sum(axis=0)

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        return ScaledPenalty.standardized(self.model, self.scaling).value(self._working(theta))[0]

    @exact_matmul
    def params(self, theta: list[jax.Array]) -> Coefficients:
        center, factor = self.scaling.center, self.scaling.factor
        coef, intercept = to_user(self._working(theta)[0], center, factor, self.model.family.shape)
        coef = coef if self.shares is None else with_unseen_effects(self.factors, self.shares, coef)
        return Coefficients(coef, intercept)

    def _working(self, theta: list[jax.Array]) -> Array:
        return as_theta(Coefficients(theta[0], self.model.intercept * theta[1]))
