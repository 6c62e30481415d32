"""The delta method, in two stages: one that is near linear, and a monotone one to the mean."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.coefficients import OrdinalCoefficients
from jaxml._core.fit import Fit
from jaxml._data.designs import Design
from jaxml._data.factors import levels
from jaxml._data.inputs import Inputs
from jaxml._math.arrays import Array, loop_map, namespace, portable, special_functions
from jaxml._math.logits import log_softmax
from jaxml._math.output import Output
from jaxml._math.rows import by_rows, map_blocks
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.params import Parts
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import frozen, host, static
from jaxml.families import Family, binomial, gaussian
from jaxml.families._ordinal import Cumulative, Thresholds
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, raveled, refilled, unraveled
from jaxml.inference._inverse import NullSpace, square_root
from jaxml.models._custom.staged import CustomPredictor
from jaxml.models._custom.tables import Reader
from jaxml.models._linear.predictor import LinearPredictor


class Delta(NamedTuple):
    """The uncertainty of some predictions.

    Attributes:
        z: The first stage's value.
        spread: The standard error of `z`.
        se: The standard error of the mean.
        ends: The ends of the mean's interval, in either order.
        known: Where the data determine them.
    """

    z: Array
    spread: Array
    se: Array
    ends: list[Array]
    known: Array


# The first stage's value, its variance, and where the data determine it.
_Linearized = tuple[Array, Array, Array]


def _linearized(z: Array, slopes: Array, spreads: Array, null_space: NullSpace) -> _Linearized:
    """From the slopes of `z` in the working coordinates, which lead, and `cov @ slopes`."""
    return z, (slopes * spreads).sum(axis=0), ~null_space.moves(slopes) & namespace(z).isfinite(z)


def _of_levels(
    params: OrdinalCoefficients, z: Array, slopes: Array, of_thresholds: Array
) -> tuple[Array, Array]:
    """An ordinal model's log-probabilities and their slopes, given those of `z` and thresholds."""
    count, given = len(of_thresholds) + 1, Cumulative(params.thresholds)
    codes = np.arange(count, dtype=np.int32)[:, None].repeat(len(z), 1)

    def of_level(y: Array) -> Array:
        scores = Thresholds(count).derivatives(params, z, y[None], 0 * z).scores
        return -given.slope(z, y)[:, None] * slopes - scores.T @ of_thresholds

    return given.output(z), loop_map(of_level, codes).swapaxes(0, 1)


@frozen
class LinearRows:
    """A linear predictor or, for `logits`, each class's log-odds against the rest.

    Attributes:
        unseen: The prior variance of each row's levels that no training row had.
        eps: The relative precision to which a constant column is known.
        levels: The parameters, if they are an ordinal model's.
    """

    z: Array
    x: Design
    unseen: Array
    eps: Array
    levels: OrdinalCoefficients | None
    logits: bool = static()

    @staticmethod
    def variances(z: Array, x: Design, estimates: Estimates) -> Array:
        """Those of a linear predictor, through the coefficients that have any."""
        zeros = np.zeros(len(z), z.dtype)
        return LinearRows(z, x, zeros, zeros[0], None, False).linearized(estimates)[1]

    def linearized(self, estimates: Estimates) -> _Linearized:
        assert estimates.constants is not None
        if estimates.copies > 1:
            _, variance, known = dataclasses.replace(self, z=self.z[:, 0]).linearized(
                estimates.first()._replace(scale=np.ones((), self.z.dtype))
            )
            return (
                self.z,
                estimates.for_each(variance),
                known[:, None] & namespace(self).isfinite(self.z),
            )
        xp, constants = namespace(estimates), estimates.constants[None]
        mixed, (n, *shape) = estimates.mixed_covariance(), self.z.shape

        def of_block(take: Callable[[Array], Array]) -> _Linearized:
            z, x, unseen = by_rows(take, (self.z, self.x, self.unseen))
            rows = dataclasses.replace(self, z=z, x=x)
            (z, slopes), (_, spreads) = rows._along(estimates.jacobian), rows._along(mixed)
            z, variance, known = _linearized(z, slopes, spreads, estimates.null_space)
            # A column that never varied may have another value here.
            apart = abs(x.dense() - constants) > 8 * self.eps * xp.abs(constants)
            apart &= ~levels(x.factors, x.shape[1])[None] | (constants > 0)
            lacking = apart.any(axis=1) | (unseen > 0 if self.logits else unseen == np.inf)
            lacking, unseen = (a.reshape(len(z), *[1] * (z.ndim - 1)) for a in (lacking, unseen))
            variance += xp.where(lacking, 0, unseen) * estimates.scale.mean() ** 2
            return z, variance, known & ~lacking

        return map_blocks(of_block, n, 4 * BLOCK_FLOATS // (mixed.shape[1] * math.prod(shape)))

    def _along(self, moves: Array) -> tuple[Array, Array]:
        """The value, and its slopes along some columns of moves in the user's parameters."""
        xp, z, (n, d) = namespace(self, moves), self.z, self.x.shape
        outputs, count = math.prod(z.shape[1:]), moves.shape[1]
        by_term = moves[: (d + 1) * outputs].reshape(d + 1, outputs * count)
        slopes = (self.x.times(by_term[:d]) + by_term[d:]).reshape(n, *z.shape[1:], count)
        if self.levels is not None:
            z, slopes = _of_levels(self.levels, z, slopes, moves[d + 1 :])
        if self.logits:
            logs = log_softmax(z)
            others = xp.where(np.eye(z.shape[1], dtype=bool)[None], -np.inf, logs[:, None])
            rest = special_functions(others).logsumexp(others, axis=2)
            z, slopes = logs - rest, slopes - xp.exp(others - rest[..., None]) @ slopes
        return z, xp.moveaxis(slopes, -1, 0)


@frozen
class _CustomRows:
    """The output of a model that the user wrote."""

    predict: Staged
    params: Parts
    x: Any
    offset: Array | None

    def linearized(self, estimates: Estimates) -> _Linearized:
        arrays = fitted(self.params)

        def output(point: Array) -> Array:
            params = refilled(self.params, unraveled(point, arrays))
            return self.predict(params, self.x, self.offset)

        z, product = jax.linearize(output, raveled(arrays))
        slopes = jax.vmap(product)(estimates.jacobian.T)
        spreads = jnp.tensordot(estimates.working_cov, slopes, 1)
        return _linearized(z, slopes, spreads, estimates.null_space)


@frozen
class _FamilyLink:
    """A family's inverse link, in closed form."""

    family: Family

    def mean(self, z: Array) -> Array:
        return Output(self.family.kind, self.family.output(z)).mean

    def change(self, z: Array, step: Array) -> Array:
        return self.family.mean_slope(z) * step


@frozen
class _StagedLink:
    """Any other inverse link, which JAX differentiates."""

    mean: Staged

    def change(self, z: Array, step: Array) -> Array:
        return jax.jvp(self.mean, (z,), (step,))[1]


def delta(fit: Fit, inputs: Inputs, estimates: Estimates, critical: Array, eps: float) -> Delta:
    """The errors of the predictions for `inputs`, and intervals of `critical` errors each way."""
    predictor, params = fit.predictor, inputs.precision.cast(fit.solution.params)
    if not isinstance(predictor, LinearPredictor):
        assert isinstance(predictor, CustomPredictor)
        inputs = dataclasses.replace((predictor.reader or Reader(None)).read(inputs), levels=())
        of_numbers = dataclasses.replace(predictor, reader=None)

        def predict(params: Parts, x: Any, offset: Array | None) -> Array:
            traced = dataclasses.replace(inputs.isolated(x=x), offset=offset)
            return of_numbers.predict(params, traced)

        arrays = params, inputs.x, inputs.offset
        custom = _CustomRows(stage(predict, *arrays), *arrays)
        return _propagate(*to_device((custom, _FamilyLink(gaussian()), estimates, critical)))
    z, logits = predictor.linear(params, inputs), predictor.kind == "logits"
    new, ordinal = predictor.features.read(inputs), logits and predictor.extra_names
    unseen, cuts = inputs.floats(predictor.unseen_variances(new)), host(params) if ordinal else None
    rows = LinearRows(z, new.design, unseen, inputs.precision.dtype.type(eps), cuts, logits)
    family = binomial() if logits else predictor.family(params)
    if family.portable and family.has_mean_slope:
        family = inputs.precision.cast(host(family))
        return _propagate(rows, _FamilyLink(family), estimates, critical)
    link = _StagedLink(stage(lambda z: predictor.present(predictor.output(params, z)), z))
    return _propagate(*to_device((rows, link, estimates, critical)))


@portable
@exact_matmul
def _propagate(
    rows: LinearRows | _CustomRows,
    link: _FamilyLink | _StagedLink,
    estimates: Estimates,
    critical: Array,
) -> Delta:
    z, variance, known = rows.linearized(estimates)
    spread = square_root(variance)
    ends = [link.mean(z + sign * critical * spread) for sign in (-1, 1)]
    return Delta(z, spread, namespace(spread).abs(link.change(z, spread)), ends, known)
