"""Linear models whose family has numbers of its own to fit: Cox's, ordinal and overdispersed."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Bound, Predictor, Solution, Solver, Work
from jaxml._core.status import Status, usable
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, loop_map, namespace, on_host, portable, stop_gradient, vmap
from jaxml._math.rows import by_rows
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host, recast, take
from jaxml.families._family import Family, rows_last
from jaxml.families._joint import Joint
from jaxml.families._overdispersed import Overdispersed
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.concentration import best_optima
from jaxml.models._linear.model import GLM
from jaxml.models._linear.predictor import LinearPredictor, linear_predictor
from jaxml.solvers._glm.exact import Exact


@frozen
class JointGLM(GLM):
    """A model of a `Joint` family."""

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        bound: Any
        bound, data, predictor = super().bind(inputs, init[:2] if isinstance(init, tuple) else init)
        family, start = bound.family, bound.init
        if start is not None:
            fields = family.params._fields
            if len(init) != len(fields):
                raise ValueError(f"The parameters must be ({', '.join(fields)}).")
            own = [shaped(name, init[2], family.own_shape, inputs) for name in fields[2:]]
            start = family.params(*start, *own)
        bound = recast(bound, BoundJoint, solver=Profiled(), init=start)
        return bound, data, recast(predictor, JointPredictor)


@frozen
class BoundJoint(BoundLinear):
    """Its parameters hold the family's own numbers too."""

    family: Joint

    @property
    def couples_scores(self) -> bool:
        return self.family.params is Coefficients  # Its own numbers belong to its training rows.

    def evaluate(self, params: Any, data: Data) -> tuple[Array, Array]:
        z = linear_predictor(params, data.x, data.offset)
        family = self.family.given(params).on(rows_last(data.y), data.weight)
        return family.output(z), family.row_losses(z, data.y)

    @exact_matmul
    def evaluate_blocks(
        self, models: Batch[Any], which: Array, params: Any, rows: Data
    ) -> tuple[Array, Array]:
        if not self.couples_scores:
            return Bound.evaluate_blocks(self, models, which, params, rows)

        def of_block(block: tuple[Array, Any]) -> tuple[Array, Array]:
            own, fits = by_rows(lambda leaf: leaf[block[0]], rows), block[1]
            z = own.x.times(fits.coef.T).T + fits.intercept[:, None]
            z, y = z if own.offset is None else z + own.offset[None], rows_last(own.y)
            return z, self.family.given(fits).on(y, own.weight).loss(z, y)

        return vmap(of_block, (np.arange(len(rows.weight), dtype=np.int32), params))

    def objectives(self, models: Batch[Any], params: Any, data: Data, absent: Any) -> Array:
        return Bound.objectives(self, models, params, data, absent)


@frozen
class Profiled(Solver):
    """Minimises the profile loss, and then finds the family's own numbers at each optimum."""

    portable = True

    def solve(self, work: Work) -> Solution:
        if isinstance(work.models.stacked.family, Overdispersed):
            found = best_optima(self._local_optima, work)
        else:
            found = self._local_optima(work)
        return jax.tree.map(lambda a: namespace(a).repeat(a, work.shape[2], 2), found)

    def _local_optima(self, work: Work) -> Solution:
        """The fits for one seed."""
        bound = work.models.stacked
        plain = Batch(recast(bound, BoundLinear, solver=Exact(), init=None), work.models.size)
        found = Exact().solve(dataclasses.replace(work, models=plain, keys=work.keys[:1]))
        arrays = dataclasses.replace(work, keys=None), take(found.params, np.s_[:, :, 0])
        params = host(_completed(*(arrays if on_host(arrays) else to_device(arrays))))
        params, status = take(params, np.s_[:, :, None]), host(found.status)
        if bound.family.kind == "logits":
            xp, edges = namespace(params, status), params.thresholds
            with np.errstate(invalid="ignore"):
                absent = xp.isinf(edges).any(axis=-1) | (xp.diff(edges) == 0).any(axis=-1)
            status = xp.where(absent & usable(status), np.int32(Status.CLASS_ABSENT), status)
        rank = host(found.rank) - np.int32(not bound.family.has_intercept)
        if bound.couples_scores:
            params, status = _settled_without_events(work.models, params, status)
        return dataclasses.replace(found, params=params, status=status, rank=rank)


def _settled_without_events(
    models: Batch[BoundJoint], params: Coefficients, status: Array
) -> tuple[Coefficients, Array]:
    """Rows with no event have no loss, so a penalty on every column alone sets the optimum."""
    xp, penalties = (
        namespace(models, params, status),
        host(Batch(models.stacked.shrinkage, models.size)),
    )
    shrinks = vmap(lambda i: xp.asarray(penalties[i].shrinks()).all(), models.indices)
    flat = (params.intercept == -np.inf) & shrinks[:, None, None]
    flat = flat & (status == int(Status.NO_OPTIMUM))
    coef = xp.where(flat[..., None], stop_gradient(params.coef), params.coef)
    return Coefficients(coef, xp.where(flat, 0, params.intercept)), xp.where(flat, 0, status)


@portable
@exact_matmul
def _completed(work: Work, params: Coefficients) -> Any:
    if work.models[0].family.params is Coefficients:
        return params

    def of_fold(fold: Array) -> Any:
        data = work.training(fold)
        data = work.models[0].revealing(None, data, work.absent).counted()

        def of_model(item: tuple[Array, Coefficients]) -> Any:
            family, fit = work.models[item[0]].family, item[1]
            z = linear_predictor(fit, data.x, data.offset)
            return family.completed(fit, z, rows_last(data.y), data.weight)

        return loop_map(of_model, (work.models.indices, take(params, np.s_[:, fold])))

    found = loop_map(of_fold, np.arange(len(work.folds), dtype=np.int32), heavy=work.folds.n > 5000)
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found)


@frozen
class JointPredictor(LinearPredictor):
    """Predicts at the fit's own numbers."""

    @property
    def has_intercept(self) -> bool:
        return self.model.intercept and self.model.family.has_intercept

    @property
    def own_names(self) -> list[str]:
        return self.model.family.own_names(self.classes)

    def family(self, params: Any) -> Family:
        return self.model.family.given(host(params))
