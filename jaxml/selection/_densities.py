"""Scores each fold's rows by their predictive density, under its mode or its posterior."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status, usable
from jaxml._data.factors import unseen_variances
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._input.checks import one_of
from jaxml._math import threefry
from jaxml._math.arrays import Array
from jaxml._runtime.trees import Batch, host, stack, take
from jaxml.inference._bindings import (
    Bindings,
    bindings_of,
    require_concrete,
    require_density,
    require_prior,
)
from jaxml.inference._draws import Sampling
from jaxml.inference._expansion import expanded
from jaxml.inference._laplace import NOT_SMOOTH
from jaxml.inference._mcmc import Mode, chains_from, mean_of, sampling_of
from jaxml.inference._predictive import Drawn, Normal, likeliest_scale, log_densities
from jaxml.inference._weights import observations, read_kind
from jaxml.models._linear.bound import BoundLinear
from jaxml.selection._scores import Choosing

LOSS_NAME = "negative log predictive density"

Belief = Drawn | Normal | Status


class Predicting(NamedTuple):
    """The options of `cross_validate` that say how rows are predicted."""

    method: str
    weight_kind: str | None
    chains: int = 4
    draws: int = 500
    sampling: Sampling | None = None

    @staticmethod
    def of(
        posterior: Any, weight_kind: Any, chains: int = 4, draws: int = 500
    ) -> "Predicting | None":
        one_of("posterior", posterior, (None, "mode", "laplace", "mcmc"))
        if posterior is None and weight_kind is not None:
            raise ValueError("weight_kind matters only with posterior=. Leave it out.")
        return posterior and Predicting(posterior, weight_kind, chains, draws)

    def checked(self, inputs: Inputs) -> "Predicting":
        """With the kind of a call's weights."""
        require_concrete("posterior=", inputs.features, inputs.raw_y, inputs.weight)
        sampling = sampling_of(self.chains, self.draws) if self.method == "mcmc" else None
        return self._replace(weight_kind=read_kind(self.weight_kind, inputs)[0], sampling=sampling)

    def require(self, models: Batch[Any], data: Any) -> None:
        """Raises if the models have no such posterior."""
        require_concrete("posterior=", models, data)
        if isinstance(model := models[0], Choosing):
            for each in model.options(data):
                self.require(*each)
            return
        require_density(bindings := bindings_of(model, data, str(self.weight_kind)))
        if self.method == "mcmc":
            require_prior(bindings)
        elif (
            self.method == "laplace"
            and isinstance(model, BoundLinear)
            and not model.linear.penalty.smooth
        ):
            raise ValueError(NOT_SMOOTH.replace("jm.sample", "posterior='mcmc'"))


def densities(
    how: Predicting, work: Work, solution: Solution, sides: dict[str, Folds]
) -> tuple[Solution, dict[str, np.ndarray], Array]:
    """Scores a batch of fits.

    Returns:
        The solution with the posteriors' statuses, and with their means if they were sampled; each
        side's mean loss, shape `(models, folds, seeds)`; and for each row, the sum of its weighted
        log-densities in the folds that hold it out, shape `(models, 1, n)`.
    """
    work, solution, sides = host((work, solution, sides))
    data, fits = (
        work.data.masked() if not isinstance(work.models[0], Choosing) else work.data,
        list(np.ndindex(work.shape)),
    )
    modes, wholes, keys = [], [], []
    for index in fits:
        model, rows = work.models[index[0]], data
        params, status, rank = take((solution.params, solution.status, solution.rank), index)
        while isinstance(model, Choosing):
            model, params, rows = model.choice(params, rows)
            rows = rows if isinstance(model, Choosing) else rows.masked()
        wholes.append(bindings_of(model, rows, str(how.weight_kind)).at(params))
        trains = rows.weighted(np.where(work.folds.trains(index[1]), rows.weight, 0))
        modes.append(Mode(wholes[-1].on(trains), status, rank))
        first = np.argmax(work.folds.tests(index[1]))
        keys.append(threefry.bits(work.keys[index[2]], int(first), 2))
    status, dtype = np.array(solution.status), data.weight.dtype
    losses = {side: np.full(work.shape, np.nan, dtype) for side in sides}
    pointwise, means = np.zeros((work.shape[0], 1, work.folds.n)), []
    for index, mode, whole, (belief, mean) in zip(
        fits, modes, wholes, _beliefs(how, modes, keys), strict=True
    ):
        means.append(mean)
        if isinstance(belief, Status):
            status[index] = belief
            pointwise[index[0], 0, work.folds.tests(index[1])] = np.nan
            continue
        if how.method == "mcmc":
            status[index] = Status.CONVERGED
        weight, unseen = whole.data.weight, None if how.method == "mode" else _unseen(whole, mode)
        for side, folds in sides.items():
            if len(held := np.flatnonzero(folds.tests(index[1]) & (weight > 0))):
                logs = log_densities(whole, belief, held, unseen)
                logs = logs * observations(whole.likelihood.weight_kind, weight[held])
                losses[side][index] = -logs.sum(dtype=float) / weight[held].sum()
                pointwise[index[0], 0, held] += logs / work.shape[2] if side == "test" else 0
    solution = dataclasses.replace(solution, status=status)
    if how.method == "mcmc" and not isinstance(work.models[0], Choosing):
        params = jax.tree.map(lambda a: a.reshape(*work.shape, *a.shape[1:]), stack(means))
        solution = dataclasses.replace(solution, params=params, objective=None, checkpoint=None)
    return solution, losses, pointwise.astype(dtype)


def _beliefs(how: Predicting, modes: Sequence[Mode], keys: Sequence[Array]) -> Any:
    """For each fit, its posterior or the reason for none, and the parameters that stand for it."""
    if how.sampling is None:
        of_mode = _normal if how.method == "laplace" else _point
        for mode in modes:
            trained = usable(mode.status) and mode.bindings.data.weight.any()
            yield of_mode(mode) if trained else Status(int(mode.status)), mode.bindings.start
        return
    for mode, found in zip(modes, chains_from(modes, keys, how.sampling), strict=True):
        params = mode.bindings.start
        if isinstance(found, Status) or found[0].status:
            yield found if isinstance(found, Status) else found[0].status, params
        else:
            yield found[0].drawn(params), mean_of(params, found[0])


def _point(mode: Mode) -> Belief:
    return Drawn.at(mode.bindings.start, likeliest_scale(mode.bindings, mode.bindings.start))


def _normal(mode: Mode) -> Belief:
    bindings, likelihood = mode.bindings, mode.bindings.likelihood
    ones = np.ones(likelihood.scale_shape, bindings.data.weight.dtype)
    pearson = likelihood.noise in ("normal", "gamma")
    estimates, soundness, *_ = expanded(bindings, ones, mode.rank, pearson)
    estimates = estimates if pearson else estimates._replace(df=np.full_like(estimates.df, np.inf))
    return Normal(bindings.start, estimates) if all(soundness) else Status.NOT_NORMAL


def _unseen(whole: Bindings, mode: Mode) -> Array | None:
    """The prior variance of each row's levels that the fit's training rows lack."""
    model, x = whole.model, whole.data.x
    if not (isinstance(model, BoundLinear) and x.factors) or model.linear.penalty.blocks():
        return None
    absent, ridge = x.shares(mode.bindings.data.weight) == 0, model.linear.penalty.ridge()
    return np.nan_to_num(unseen_variances(x, absent, np.asarray(ridge)), posinf=0)
