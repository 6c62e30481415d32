"""From a model and its data to draws from its posterior."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.contracts import Model, Solution
from jaxml._core.fit import Fit
from jaxml._core.status import Status, warn
from jaxml._core.user_losses import returned_scalar
from jaxml._data.folds import Folds
from jaxml._input.checks import count, require_parameters
from jaxml._math.arrays import Array
from jaxml._programs.staging import stage
from jaxml._runtime.keys import random_bits
from jaxml._runtime.trees import host, take
from jaxml.fitting import _training
from jaxml.fitting._advice import advice
from jaxml.inference._bindings import (
    Bindings,
    bindings_of,
    given_scale,
    require_concrete,
    require_posterior,
)
from jaxml.inference._chains import Chains, optional, sampled
from jaxml.inference._density import refilled
from jaxml.inference._draws import Draws, Sampling
from jaxml.inference._joint import Joint, Whitened, whitened
from jaxml.inference._predictive import likeliest_scale
from jaxml.inference._sample import encoded
from jaxml.inference._weights import read_kind
from jaxml.models._groups import all_in_float32, bind

_FEWEST_DRAWS = 10


class Mode(NamedTuple):
    """A fit's bindings, which start at its parameters, and its solver's status and rank."""

    bindings: Bindings
    status: Array
    rank: Array | None


def sampling_of(chains: int, draws: int) -> Sampling:
    """Reads the options of those names."""
    optional("blackjax"), optional("arviz_stats")
    return Sampling(count("chains", chains), count("draws", draws, _FEWEST_DRAWS))


def chains_from(
    modes: Sequence[Mode], keys: Sequence[Array], sampling: Sampling
) -> list[tuple[Chains, Array] | Status]:
    """Each posterior's chains and which numbers it determines, or why it has none."""

    def start(mode: Mode) -> Whitened | Status:
        bindings, scale = mode.bindings, sampling.scale
        free = scale is None and bindings.likelihood.noise in ("normal", "gamma")
        if scale is None:
            scale = likeliest_scale(bindings, bindings.start)
            scale = np.where((scale > 0) & (scale < np.inf), scale, 1)
        return whitened(
            Joint(bindings, scale, sampling.prior, free, strengths=True), mode.status, mode.rank
        )

    starts = list(map(start, modes))
    ready = {place: each for place, each in enumerate(starts) if isinstance(each, Whitened)}
    runs = sampled([*ready.values()], [keys[p] for p in ready], sampling.chains, sampling.draws)
    found = iter(runs)
    return [each if isinstance(each, Status) else (next(found), each.determined) for each in starts]


def mean_of(params: Any, chains: Chains) -> Any:
    """A solver's parameters, with the posterior means as those that are fitted."""
    return refilled(
        params, [a.mean(axis=(0, 1), dtype=float).astype(a.dtype) for a in chains.arrays]
    )


def sample(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array,
    chains: int = 4,
    draws: int = 1000,
    weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    scale: Any = None,
    init: Any = None,
    labelled: Any = None,
) -> Draws:
    """Draws from a model's posterior, by Hamiltonian Monte Carlo. It needs the `bayes` extra.

    Chains that have not mixed, or that diverge, are returned as a failure, with a `FitWarning`.

    Args:
        model: A generalised linear model, a distribution or a custom model, whose loss is a
            negative log-likelihood. Its penalty or `log_prior` is the prior.
        x: Features, as for `jm.fit`.
        y: Targets or class labels.
        key: A random key.
        chains: How many chains.
        draws: How many draws to keep of each.
        weight: One per row.
        weight_kind: As for `jm.log_posterior`.
        offset: Added to each row's raw output.
        scale: As for `jm.log_posterior`: a known noise scale, or its log-prior.
        init: The first parameters of the search for the mode.
        labelled: False for the rows whose `y` is unknown.

    Examples:
        >>> import jaxml as jm
        >>> x = np.linspace(-1, 1, 100)
        >>> draws = sample(jm.models.linear(), x, 2 * x + np.cos(99 * x), key=jax.random.key(0))
        >>> draws.params.coef.shape, draws.mean.coef.round()
        ((4, 1000, 1), array([2.]))
    """
    require_parameters(init, "init")
    sampling, rows = sampling_of(chains, draws), (encoded(model, x), y, weight, offset, labelled)
    float32 = functools.partial(all_in_float32, [model], init)
    with _training.reading(*rows, float32, models=[model]) as inputs:
        kind, inputs = read_kind(weight_kind, inputs.using(key=key))
        (batch,), folds = bind([model], inputs, init), Folds.everything(inputs.n)
        require_concrete("sample", batch, key, scale)
        bindings = host(bindings_of(batch.models[0], batch.data, kind))
        require_posterior(bindings, scale)
        if callable(scale):
            shape = jax.ShapeDtypeStruct(bindings.likelihood.scale_shape, inputs.precision.dtype)
            prior = stage(lambda a: returned_scalar("scale", scale(a), a.dtype), shape)
            sampling = dataclasses.replace(sampling, prior=host(prior))
        elif scale is not None:
            sampling = dataclasses.replace(sampling, scale=given_scale(scale, bindings, inputs))
        keys = random_bits(key, range(3), 2)
        work, modes = _training.train(batch, folds, keys[:1])
        mode = take(host(modes), (0, 0, 0))
        start = Mode(bindings.on(bindings.data.masked()).at(mode.params), mode.status, mode.rank)
        if isinstance(found := chains_from([start], [keys[1]], sampling)[0], Status):
            remedy = " ".join(advice(Status(int(mode.status)), batch, 0, folds, 0))
            raise ValueError(
                f"The fit's status is: {Status(int(mode.status))}, so there is no posterior to "
                f"sample. {remedy}"
            )
        run, determined = found
        status = np.int32(run.status)
        solution = take(Solution(mean_of(mode.params, run), status, mode.steps, None), (None,) * 3)
        solution = take(host(_training.with_objective(work, solution)), (0, 0, 0))
        if status:
            warn(" ".join([_failure(run), *advice(run.status, batch, 0, folds, 0)]))
        solution, run = inputs.precision.deliver((solution, run))
    fit = Fit(solution, batch.predictors[0], inputs.columns, offset is not None)
    return Draws(fit, run, determined, sampling, keys[2], kind)


def _failure(run: Chains) -> str:
    rhat = np.nanmax(run.rhat, initial=1)
    ess = np.nanmin([run.ess, run.tail_ess], initial=np.prod(run.scale.shape[:2]))
    return (
        f"The chains failed, with {run.divergences.sum()} divergences, an R-hat of up to "
        f"{rhat:.3g} and an effective size of down to {ess:.0f}."
    )
