"""The density of each of some rows, averaged over what is believed of the parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxml._data.designs import Design
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, loop_map, namespace, portable
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._objective.model import linear_predictor
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import host, take
from jaxml.families._family import rows_last
from jaxml.inference._bindings import Bindings
from jaxml.inference._curvature import Estimates
from jaxml.inference._delta import LinearRows
from jaxml.inference._density import fitted, refilled
from jaxml.inference._displacement import displaced, positive_numbers, root_of
from jaxml.models._linear.bound import BoundLinear

_FLOATS_AT_ONCE = 2**21
_NORMAL_DRAWS = 1024
_NODES, _MASSES = np.polynomial.hermite_e.hermegauss(31)
_MOST_STEPS = 100


class Drawn(NamedTuple):
    """Equally likely parameters.

    Attributes:
        params: One set of a solver's parameters, which supplies all that is not fitted.
        arrays: Its `fitted` arrays, each with a first axis of draws. So has the noise's `scale`.
    """

    params: Any
    arrays: list[Array]
    scale: Array

    @staticmethod
    def at(params: Any, scale: Array) -> "Drawn":
        """One point."""
        return Drawn(params, take(list(fitted(params)), None), scale[None])


class Normal(NamedTuple):
    """Laplace's approximation about some parameters."""

    params: Any
    estimates: Estimates


def linear_predictors(drawn: Drawn, x: Design, offset: Array | None, unseen: Array | None) -> Array:
    """Shape `(draws, outputs, n)`.

    A row's `unseen` levels have effects from their prior, of this variance at a scale of 1.
    """
    (coef, level, *_), (n, d) = drawn.arrays, x.shape
    z = x.times(coef.swapaxes(0, 1).reshape(d, level.size)).T.reshape(len(level), -1, n)
    z = z + level.reshape(len(z), -1, 1)
    if unseen is not None and len(z) > 1:
        noise = _antithetic(len(z), z.shape[1], 1).astype(z.dtype) * drawn.scale.reshape(len(z), -1)
        z = z + noise[..., None] * unseen[None, None] ** 0.5
    return z if offset is None else z + rows_last(offset)[None]


@portable
@exact_matmul
def losses_by_draw(bindings: Bindings, drawn: Drawn, unseen: Array | None = None) -> Array:
    """The losses at a scale of 1, shape `(draws, targets, n)`."""
    model, data, factor = bindings.model, bindings.data, bindings.likelihood.factor
    if not isinstance(model, BoundLinear):
        losses = jax.vmap(lambda arrays: model.evaluate(refilled(drawn.params, arrays), data)[1])
        return factor * losses(drawn.arrays)[:, None]
    z, y = linear_predictors(drawn, data.x, data.offset, unseen), rows_last(data.y)
    z = namespace(z).where(data.weight[None, None] > 0, z, 0)
    if model.family.extra.shape is None:
        return factor * model.family.loss(z, y[None])

    def of_draw(draw: tuple[list[Array], Array]) -> Array:
        return model.family.given(refilled(drawn.params, draw[0])).loss(draw[1], y)

    return (
        of_draw(take((drawn.arrays, z), 0))[None]
        if len(z) == 1
        else loop_map(of_draw, (drawn.arrays, z))
    )


def log_likelihoods(bindings: Bindings, drawn: Drawn, unseen: Array | None = None) -> np.ndarray:
    """The weighted log-likelihoods of concrete rows, shape `(draws, n)`."""
    losses = host(losses_by_draw(*placed(bindings, drawn, unseen)))
    scale = drawn.scale.reshape(len(losses), -1, 1)
    return np.asarray(bindings.likelihood.log_likelihoods(losses, scale, bindings.data))


def placed(bindings: Bindings, *others: Any) -> tuple[Any, ...]:
    """Where the model's losses can be evaluated."""
    on_numpy = bindings.family is not None and bindings.family.portable
    return (host if on_numpy else to_device)((bindings, *others))


def in_blocks(
    function: Callable[[Bindings, np.ndarray], Any], bindings: Bindings, rows: np.ndarray, cost: int
) -> Any:
    """Joins a function's results for blocks of the `rows`, each of which takes `cost` floats.

    It gets the block's bindings and its rows. Compiled functions get blocks of few sizes.
    """
    size = max(1, min(_FLOATS_AT_ONCE // cost, 1 << (len(rows) - 1).bit_length()))
    pads = bindings.family is None or not bindings.family.portable
    blocks = (rows[start : start + size] for start in range(0, len(rows), size))
    indices = (np.resize(block, size) if pads else block for block in blocks)
    parts = [function(bindings.on(bindings.data.rows(index)), index) for index in indices]
    return jax.tree.map(lambda *each: np.concatenate(each, -1)[..., : len(rows)], *host(parts))


@np.errstate(all="ignore")
def log_densities(
    bindings: Bindings, belief: Drawn | Normal, rows: np.ndarray, unseen: Array | None
) -> np.ndarray:
    """The log predictive density of some concrete `rows`, which count once each."""
    data, family = bindings.data, bindings.family
    if bindings.likelihood.weight_kind == "frequency":
        bindings = bindings.on(data.weighted(np.ones_like(data.weight)))
    if isinstance(belief, Normal):
        plain = family is not None and family.portable and family.extra.shape is None
        if family and plain and (family.least_squares or (family.outputs == 1 and family.convex)):
            normal = belief
            return in_blocks(
                lambda some, index: _integrated(some, normal, take(unseen, index)),
                bindings,
                rows,
                len(_NODES) * family.outputs,
            )
        belief = _drawn(bindings, belief)
    drawn = belief

    def averaged(some: Bindings, index: np.ndarray) -> np.ndarray:
        logs = log_likelihoods(some, drawn, take(unseen, index))
        return logs[0] if len(logs) == 1 else scipy.special.logsumexp(logs, 0) - np.log(len(logs))

    return in_blocks(averaged, bindings, rows, len(drawn.scale) * (family.outputs if family else 8))


@np.errstate(all="ignore")
def likeliest_scale(bindings: Bindings, params: Any) -> np.ndarray:
    """The noise scale at which the rows that have weight are likeliest, or else 1."""
    likelihood, weight = bindings.likelihood, bindings.data.weight
    ones, rows = np.ones(likelihood.scale_shape, weight.dtype), np.flatnonzero(weight)
    if likelihood.noise not in ("normal", "gamma"):
        return ones
    point, data = Drawn.at(params, ones), Data(None, bindings.data.y[rows], weight[rows])
    losses = in_blocks(lambda some, _: losses_by_draw(*placed(some, point)), bindings, rows, 8)
    scale = np.sqrt(2 * losses[0] @ data.weight / likelihood.size(weight)).reshape(ones.shape)
    if likelihood.noise == "normal":
        return scale

    def cost(log: float) -> Array:
        return -likelihood.log_likelihoods(losses, np.full((1, 1, 1), np.exp(log)), data).sum()

    bounds = np.log(scale) + np.array([-5, 1])
    return ones * float(np.exp(scipy.optimize.fminbound(cost, *bounds, xtol=1e-8)))


def _antithetic(draws: int, width: int, seed: int) -> np.ndarray:
    """Fixed standard normal draws, in opposite pairs."""
    half = np.random.default_rng(seed).standard_normal((-(-draws // 2), width))
    return np.concatenate([half, -half])[:draws] / np.sqrt(np.mean(half**2, axis=0))[None]


def _drawn(bindings: Bindings, belief: Normal) -> Drawn:
    """Fixed draws. Where the scale of normal noise was estimated, they are Student's."""
    (params, estimates), spread = belief, np.ones(_NORMAL_DRAWS)
    estimates, arrays = estimates.whole(), list(fitted(params))
    cov, df = estimates.working_cov, float(estimates.df)
    if df < np.inf and bindings.likelihood.noise == "normal":
        levels = (np.arange(_NORMAL_DRAWS) + 0.5) / _NORMAL_DRAWS
        spread = (
            scipy.special.chdtri(df, np.random.default_rng(2).permutation(levels)) / df
        ) ** -0.5
    noise = (spread[:, None] * _antithetic(_NORMAL_DRAWS, len(cov), 0) @ root_of(cov).T).astype(
        cov.dtype
    )
    moved = noise, arrays, estimates.jacobian, positive_numbers(bindings.family, arrays)
    space = getattr(bindings.model, "space", None)
    arrays = host(displaced(*(moved if space is None else to_device(moved)), space))
    if bindings.family is not None and bindings.family.extra.replaces_intercept:
        arrays[2:] = [np.sort(thresholds) for thresholds in arrays[2:]]
    return Drawn(params, arrays, np.multiply.outer(spread, estimates.scale).astype(cov.dtype))


def _integrated(bindings: Bindings, belief: Normal, unseen: Array | None) -> Array:
    """Over a normal linear predictor: in closed form, or by adaptive Gauss-Hermite quadrature."""
    (params, estimates), data, family = belief, bindings.data, bindings.family
    assert family is not None
    mean = linear_predictor(params, data.x, data.offset)
    variance = rows_last(LinearRows.variances(mean, data.x, estimates))
    mean, y, dispersion = rows_last(mean), rows_last(data.y), estimates.scale.reshape(-1, 1) ** 2
    variance = variance + dispersion * (0 if unseen is None else unseen[None])
    strength = data.weight[None] / dispersion
    if family.least_squares:
        return _student(y - mean, variance + 1 / strength, float(estimates.df)).sum(axis=0)
    spread, peak = np.sqrt(variance), np.zeros_like(mean)
    for _ in range(_MOST_STEPS):
        z = mean + spread * peak
        bend = 1 + strength * variance * family.curvature(z, y)
        step = (peak + strength * spread * family.slope(z, y)) / bend
        peak -= step / np.maximum(1, abs(step) * spread)
        if not (abs(step) * np.sqrt(bend) > 0.01).any():
            break
    nodes = _NODES[:, None, None].astype(mean.dtype)
    scores = peak[None] + nodes / np.sqrt(bend)[None]
    losses = family.loss(mean[None] + spread[None] * scores, y[None])
    logs = bindings.likelihood.log_likelihoods(losses, estimates.scale.reshape(1, 1, 1), data)
    logs = logs + (nodes**2 - scores**2 - np.log(bend)[None])[:, 0] / 2
    return scipy.special.logsumexp(logs, 0, _MASSES[:, None]) - HALF_LOG_TWO_PI


def _student(error: Array, variance: Array, df: float) -> Array:
    if df == np.inf:
        return -(error**2 / variance + np.log(variance)) / 2 - HALF_LOG_TWO_PI
    constant = float(scipy.special.betaln(df / 2, 0.5))
    return -((df + 1) * np.log1p(error**2 / (df * variance)) + np.log(df * variance)) / 2 - constant
