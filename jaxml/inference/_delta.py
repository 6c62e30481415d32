"""The delta method, in two stages: one that is near linear, and a monotone one to the mean."""

import copy
import math
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from jaxml._core.contracts import Predictor
from jaxml._data.designs import Design
from jaxml._data.inputs import Inputs
from jaxml._math.arrays import Array, loop_map, namespace, portable, special_functions
from jaxml._math.logits import log_softmax
from jaxml._math.output import Output
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.staging import Staged, stage
from jaxml._runtime.trees import frozen, host, static
from jaxml.families import Family, binomial, gaussian
from jaxml.families._ordinal import Ordinal
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, raveled, refilled, unraveled
from jaxml.inference._inverse import square_root
from jaxml.models._linear.predictor import LinearPredictor


class Delta(NamedTuple):
    """The uncertainty of some predictions.

    Attributes:
        z: The first stage's value.
        spread: Its standard error.
        se: That of the mean.
        ends: Those of the mean's interval, in either order.
        known: Where the data determine them.
    """

    z: Array
    spread: Array
    se: Array
    ends: list[Array]
    known: Array


class _Linearized(NamedTuple):
    """The first stage.

    Attributes:
        slopes: In the working coordinates, which lead.
        unseen: Where it depends on a column that never varied, at another value.
    """

    z: Array
    slopes: Array
    unseen: Array


@frozen
class _LinearRows:
    """A linear predictor or, for `logits`, each class's log-odds against the rest.

    Attributes:
        unseen: As for `NewRows`.
        eps: The relative precision to which a constant column is known.
        levels: The parameters, if they are an ordinal model's.
    """

    z: Array
    x: Design
    unseen: Array
    eps: Array
    levels: Any
    logits: bool = static()

    def _of_levels(self, slopes: Array, own: Array) -> tuple[Array, Array]:
        """An ordinal model's log-probabilities and their slopes, given the thresholds' too."""
        xp, z, count = namespace(self, slopes), self.z, len(own) + 1
        joint, given = Ordinal(count), Ordinal(count).given(self.levels)
        codes = np.arange(count, dtype=np.int32)[:, None].repeat(len(z), 1)

        def of_level(y: Array) -> Array:
            scores = joint.own_derivatives(self.levels, z, y[None], 0 * z).scores
            return -given.slope(z, y)[:, None] * slopes - scores.T @ own

        return given.output(z), xp.swapaxes(loop_map(of_level, codes), 0, 1)

    def linearized(self, found: Estimates) -> _Linearized:
        xp, z, x, (n, d) = namespace(self, found), self.z, self.x.dense(), self.x.shape
        assert found.constants is not None
        linear = (d + 1) * math.prod(z.shape[1:])
        jacobian = found.jacobian[:linear].reshape(d + 1, *z.shape[1:], -1)
        slopes = xp.tensordot(x, jacobian[:d], 1) + jacobian[d:]
        if self.levels is not None:
            z, slopes = self._of_levels(slopes, found.jacobian[linear:])
        if self.logits:
            logs = log_softmax(z)
            others = xp.where(np.eye(z.shape[1], dtype=bool)[None], -np.inf, logs[:, None])
            rest = special_functions(others).logsumexp(others, axis=2)
            z, slopes = logs - rest, slopes - xp.exp(others - rest[..., None]) @ slopes
        constants = found.constants[None]
        unseen = (abs(x - constants) > 8 * self.eps * abs(constants)).any(axis=1)
        unseen |= self.unseen
        return _Linearized(z, xp.moveaxis(slopes, -1, 0), unseen.reshape(n, *[1] * (z.ndim - 1)))


@frozen
class _CustomRows:
    """The output of a model that the user wrote."""

    predict: Staged
    params: Any
    x: Any
    offset: Array | None

    def linearized(self, found: Estimates) -> _Linearized:
        arrays = fitted(self.params)

        def output(point: Array) -> Array:
            params = refilled(self.params, unraveled(point, arrays))
            return self.predict(params, self.x, self.offset)

        z, product = jax.linearize(output, raveled(arrays))
        return _Linearized(z, jax.vmap(product)(found.jacobian.T), np.False_)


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


def delta(
    predictor: Predictor, params: Any, inputs: Inputs, found: Estimates, critical: Array, eps: float
) -> Delta:
    """The errors of the predictions for `inputs`, and intervals of `critical` errors each way."""
    if not isinstance(predictor, LinearPredictor):

        def predict(params: Any, x: Any, offset: Array | None) -> Array:
            traced = copy.copy(inputs)
            traced.x, traced.offset = x, offset
            return predictor.predict(params, traced)

        arrays = params, inputs.x, inputs.offset
        custom = _CustomRows(stage(predict, *arrays), *arrays)
        return _propagate(*to_device((custom, _FamilyLink(gaussian()), found, critical)))
    z, logits = predictor.linear(params, inputs), predictor.kind == "logits"
    x, _, unseen, _ = predictor.features.read(inputs)
    levels = host(params) if logits and predictor.own_names else None
    rows = _LinearRows(z, x, unseen, inputs.precision.dtype.type(eps), levels, logits)
    family = binomial() if logits else predictor.family(params)
    if family.portable and family.has_mean_slope:
        return _propagate(rows, _FamilyLink(inputs.precision.cast(host(family))), found, critical)
    link = _StagedLink(stage(lambda z: predictor.present(predictor.output(params, z)), z))
    return _propagate(*to_device((rows, link, found, critical)))


@portable
@exact_matmul
def _propagate(
    rows: _LinearRows | _CustomRows,
    link: _FamilyLink | _StagedLink,
    found: Estimates,
    critical: Array,
) -> Delta:
    z, slopes, unseen = rows.linearized(found)
    chex.assert_shape(slopes, (len(found.working_cov), *z.shape))
    xp = namespace(z, slopes)
    spread = square_root((slopes * xp.tensordot(found.working_cov, slopes, 1)).sum(axis=0))
    ends = [link.mean(z + sign * critical * spread) for sign in (-1, 1)]
    known = ~(found.null_space.moves(slopes) | unseen) & xp.isfinite(z)
    return Delta(z, spread, abs(link.change(z, spread)), ends, known)
