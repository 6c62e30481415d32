"""A fit's predicted means for some rows, with their slopes in its parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.fit import Fit, check_fit
from jaxml._data.designs import Design
from jaxml._data.inputs import Inputs
from jaxml._math.arrays import Array, Flag
from jaxml._math.output import Output
from jaxml._programs import jit
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import host
from jaxml.fitting import _training
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, raveled, refilled, unraveled
from jaxml.models._custom.tables import Reader
from jaxml.models._linear.predictor import LinearPredictor

# The step of central differences in the linear predictor, and in any thresholds.
_NUDGE = 1e-5


class Means(NamedTuple):
    """The predictions for `n` rows, each of `k` numbers.

    Attributes:
        values: Shape `(n, k)`. A row of `jm.predict` has the `shape`.
        total: From weights `(n,)` to the slopes of the weighted sum, `(k, parameters)`.
        each: From some rows' indices to their slopes, `(rows, k, parameters)`.
        unseen: Words for the levels that no training row had.
    """

    values: np.ndarray
    shape: tuple[int, ...]
    total: Callable[[np.ndarray], np.ndarray]
    each: Callable[[np.ndarray], np.ndarray]
    unseen: list[str]


def means_of(fit: Fit, x: Any, offset: Any) -> Means:
    """In float64. A custom model's logits are turned into probabilities."""
    check_fit(fit, offset)
    with _training.reading(fit.columns_of(x), offset=offset, float64=True) as inputs:
        params = inputs.precision.cast(host(fit.solution.params))
        if isinstance(fit.predictor, LinearPredictor):
            return _of_linear(fit.predictor, params, inputs)
        return _of_custom(fit.predictor, params, inputs)


def _of_linear(predictor: LinearPredictor, params: Any, inputs: Inputs) -> Means:
    rows, z = predictor.features.read(inputs), np.asarray(predictor.linear(params, inputs))
    x: Design = host(rows.design)

    def mean(z: np.ndarray, params: Any) -> np.ndarray:
        return np.asarray(predictor.present(predictor.output(params, z)))

    def slope(in_z: Any = 0.0, in_thresholds: np.ndarray | None = None) -> np.ndarray:
        def moved(step: float) -> np.ndarray:
            if in_thresholds is None:
                return mean(z + step * in_z, params)
            return mean(z, params._replace(thresholds=params.thresholds + step * in_thresholds))

        return (moved(_NUDGE) - moved(-_NUDGE)).reshape(len(z), -1) / (2 * _NUDGE)

    values, family, outputs = mean(z, params), predictor.family(params), z[0].size
    if family.portable and family.has_mean_slope and outputs == 1 == values[0].size:
        in_z = np.asarray(inputs.precision.cast(family).mean_slope(z)).reshape(-1, 1, 1)
    else:
        units = np.eye(outputs).reshape(outputs, 1, *z.shape[1:])
        in_z = np.stack([slope(unit) for unit in units], 2)
    in_extra = np.zeros((*in_z.shape[:2], sum(map(np.size, params[2:]))))
    if predictor.model.family.extra.replaces_intercept:
        for place, unit in enumerate(np.eye(in_extra.shape[2])):
            in_extra[..., place] = slope(in_thresholds=unit)

    def total(weight: np.ndarray) -> np.ndarray:
        weighted = (in_z * weight[:, None, None]).reshape(len(z), -1)
        sums = np.vstack([x.transpose_times(weighted), weighted.sum(axis=0)])
        # Several groups stand for their population, whose effects do not move with the estimates.
        for span in predictor.effects.random if predictor.effects else ():
            sums[span.index] *= sums[span.index].any(axis=(1, 2)).sum() < 2
        linear = sums.reshape(len(sums), -1, outputs).swapaxes(0, 1).reshape(in_z.shape[1], -1)
        return np.hstack([linear, np.tensordot(weight, in_extra, 1)])

    def each(index: np.ndarray) -> np.ndarray:
        columns = np.column_stack([x.rows(lambda a: a[index]).dense(), np.ones(len(index))])
        linear = columns[:, None, :, None] * in_z[index][:, :, None]
        return np.concatenate([linear.reshape(*linear.shape[:2], -1), in_extra[index]], axis=2)

    return Means(values.reshape(len(z), -1), values.shape[1:], total, each, rows.notes)


def _of_custom(predictor: Any, params: Any, inputs: Inputs) -> Means:
    notes = predictor.features.read(inputs).notes if predictor.features else []
    inputs = dataclasses.replace((predictor.reader or Reader(None)).read(inputs), levels=())
    arrays, of_numbers = fitted(params), dataclasses.replace(predictor, reader=None)

    def mean(point: Array, x: Any, offset: Array | None) -> Array:
        traced = dataclasses.replace(inputs.isolated(x=x), offset=offset)
        raw = of_numbers.predict(refilled(params, unraveled(point, arrays)), traced)
        if not hasattr(raw, "shape"):
            raise ValueError("The model's output is not one array. Use Laplace.delta.")
        return Output(predictor.kind, raw).mean

    given = raveled(arrays), inputs.x, inputs.offset
    values, slopes = host(_with_slopes(*to_device((stage(mean, *given), *given))))
    slopes = slopes.reshape(inputs.n, -1, slopes.shape[-1])
    flat = values.reshape(inputs.n, -1)
    return Means(
        flat, values.shape[1:], lambda w: np.tensordot(w, slopes, 1), slopes.__getitem__, notes
    )


@jit
@exact_matmul
def _with_slopes(mean: Staged, point: Array, x: Any, offset: Array | None) -> tuple[Any, Any]:
    return mean(point, x, offset), jax.jacfwd(lambda point: mean(point, x, offset))(point)


@np.errstate(invalid="ignore")
def errors_of(slopes: np.ndarray, estimates: Estimates) -> np.ndarray:
    """The standard errors of functions with these slopes, on a last axis. NaN if undetermined."""
    flat = slopes.reshape(-1, slopes.shape[-1])
    working, lost = flat @ estimates.jacobian, estimates.without_errors()
    variance = ((working @ estimates.working_cov) * working).sum(axis=1)
    # Differences leave rounding where a slope should be 0.
    needed: Flag = (abs(flat[:, lost]) > 1e-7 * abs(flat).max(axis=1, keepdims=True)).any(axis=1)
    known = ~estimates.null_space.moves(working.T) & ~needed
    return np.where(known, np.sqrt(variance), np.nan).reshape(slopes.shape[:-1])
