"""The default solver of linear models, on the host, on one device or over a mesh."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._core.contracts import Solution, Solver, Work
from jaxml._data.designs import Design
from jaxml._data.factors import untied, with_unseen_effects
from jaxml._data.folds import Blocks, Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, loop_map, namespace, on_host, portable, stop_gradient, vmap
from jaxml._objective.model import linear_predictor
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host, take, transposed
from jaxml.families._family import rows_last
from jaxml.solvers._glm import derivative, dispatch, single, spectral
from jaxml.solvers._glm.problem import FitResults, Problems


@frozen
class Exact(Solver):
    """Finds each fit's optimum, which no seed changes, and differentiates it implicitly."""

    portable = True

    def solve(self, work: Work) -> Solution:
        seeds = work.shape[2]
        return jax.tree.map(lambda a: namespace(a).repeat(a[:, :, None], seeds, 2), self.fits(work))

    def held_out(self, work: Work, blocks: Blocks) -> Iterator[tuple[Array, np.ndarray]] | None:
        models, folds = Batch(work.models.stacked.linear, work.models.size), work.folds
        problems = Problems(models, work.data, folds, 0)
        if folds.train is not None or not spectral.suits(problems):
            return None
        spectral.require_room(problems)
        each = enumerate(spectral.predictions(problems, blocks))
        return (self._completed(work, blocks, index, *predicted) for index, predicted in each)

    def _completed(
        self, work: Work, blocks: Blocks, index: int, outputs: Array, accepted: np.ndarray
    ) -> tuple[Array, np.ndarray]:
        """One model's outputs and statuses, with its own fit for each fold that was rejected."""
        model, status = work.models[index], np.zeros(len(accepted), np.int32)
        shape = (*outputs.shape[:2], *model.family.shape)
        if accepted.all():
            return outputs.reshape(shape), status
        outputs, data = np.array(outputs).reshape(shape), host(work.data)
        for fold in np.flatnonzero(~accepted).tolist():
            alone = dataclasses.replace(work, models=Batch.of([model]), folds=work.folds.only(fold))
            solution, own = (
                take(host(self.fits(alone)), (0, 0)),
                blocks.of(fold),
            )
            rows = data.rows(host(blocks).padded(own)[0].ravel())
            z = linear_predictor(solution.params, rows.x, rows.offset)
            outputs[own], status[fold] = z.reshape(len(own), *shape[1:]), solution.status
        return outputs, status

    def fits(self, work: Work) -> Solution:
        """The solutions, shape `(models, folds)`."""
        folds, model, data = work.folds.exclusions(), work.models.stacked.linear, work.data
        models, d = Batch(model, work.models.size), data.x.shape[1]
        penalties, unconfined = host(Batch(model.penalty, models.size)), d
        if not is_traced(penalties):
            confined = (np.broadcast_to(penalties[i].confines(), d).sum() for i in models.indices)
            unconfined = d - int(min(confined))
            if unconfined:
                self.require_factorable(data.x)
        problems = stop_gradient(Problems(models, data, folds, unconfined))
        params, status, steps, rank = self.optima(problems, folds)
        if model.penalty.restricts:
            params = _feasible(params, problems)
        work = dataclasses.replace(work, folds=folds, keys=work.keys[:0])
        if is_traced(work):
            params = derivative.attach(*to_device((work, params, status)))
        if any(factor.unpenalised or factor.tied for factor in data.x.factors):
            params = _levels_settled(params, data, folds)
        if (extra := model.family.extra).shape is not None:
            arrays = dataclasses.replace(work, keys=None), params
            params = _with_extra(*(arrays if on_host(arrays) else to_device(arrays)))
        if extra.replaces_intercept:
            xp, rank = namespace(penalties), host(rank) - np.int32(1)
            shrinks = vmap(lambda i: xp.asarray(penalties[i].shrinks()).all(), models.indices)
            params, status = extra.judged(*host((params, status, shrinks[:, None])))
        return Solution(params, status, steps, None, rank=rank)

    def require_factorable(self, x: Design) -> None:
        """Raises if a design is too wide for a model with some unpenalised term."""
        if not single.is_factorable(x):
            raise ValueError(
                f"x has {x.shape[1]:,} terms, and the limit for a sparse or categorical x without "
                f"a penalty on every column is {single.MOST_FACTORISED:,}. Give l2 or l1 a value "
                "above 0."
            )

    def optima(self, problems: Problems, folds: Folds) -> FitResults:
        """Every fit, given the folds of `problems` as they are on the host, if they are known."""
        return dispatch.optima(problems, folds)


@portable
def _feasible(params: Coefficients, problems: Problems) -> Coefficients:
    """Moves within their bounds the coefficients of constant columns, and those out by rounding."""
    xp, (models, folds, d) = namespace(params, problems), params.coef.shape[:3]

    def of_model(fit: tuple[Array, Array]) -> Array:
        return problems.models[fit[0]].penalty.prox(fit[1].transpose(1, 2, 0), 0).transpose(2, 0, 1)

    def means(fold: Array) -> Array:
        return problems.design.shares(problems.data.weight * problems.folds.trains(fold))

    old = params.coef.reshape(models, folds, d, -1)
    new = loop_map(of_model, (problems.models.indices, old))
    centers = loop_map(means, np.arange(folds, dtype=np.int32))
    shift = (centers[None, :, :, None] * (new - old)).sum(2)
    shift = xp.reshape(shift * problems.models.stacked.intercept, params.intercept.shape)
    return Coefficients(new.reshape(params.coef.shape), params.intercept - shift)


@portable
def _levels_settled(params: Coefficients, data: Data, folds: Folds) -> Coefficients:
    """Gives the factors' levels the values that a fold's objective leaves open."""
    xp = namespace(params, data)

    def of_fold(fold: Array) -> Coefficients:
        shares = data.x.shares(data.weight * folds.trains(fold))
        coef = xp.asarray(params.coef)[:, fold].swapaxes(0, 1)
        coef, shift = untied(data.x.factors, shares, coef)
        coef = with_unseen_effects(data.x.factors, shares, coef).swapaxes(0, 1)
        return Coefficients(coef, xp.asarray(params.intercept)[:, fold] + shift)

    return transposed(loop_map(of_fold, np.arange(len(folds), dtype=np.int32)))


@portable
@exact_matmul
def _with_extra(work: Work, params: Coefficients) -> LinearParams:
    """Adds the family's extra parameters to each optimum of its profile loss."""

    def of_fold(fold: Array) -> LinearParams:
        data = work.models[0].revealing(None, work.training(fold), work.absent).drop_zero_weight()

        def of_model(item: tuple[Array, Coefficients]) -> LinearParams:
            extra, fit = work.models[item[0]].family.extra, item[1]
            z = linear_predictor(fit, data.x, data.offset)
            return extra.fitted(fit, z, rows_last(data.y), data.weight)

        return loop_map(of_model, (work.models.indices, take(params, np.s_[:, fold])))

    folds = np.arange(len(work.folds), dtype=np.int32)
    return transposed(loop_map(of_fold, folds, heavy=work.folds.n > 5000))
