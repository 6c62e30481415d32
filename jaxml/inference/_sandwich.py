"""Sandwich errors: the covariance that the rows' own influences on the estimate imply."""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxml._data.inputs import Inputs, numbered
from jaxml._input.arrays import wrap
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, segment_sum
from jaxml._math.row_passes import row_sum
from jaxml._math.rows import map_blocks
from jaxml._objective.hessians import BLOCK_FLOATS
from jaxml._objective.linear import RowGradients
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import host
from jaxml.inference._bindings import Bindings
from jaxml.inference._curvature import Estimates, Expansion
from jaxml.inference._weights import observations

# A variance this far below what the Hessian suggests is the rounding of influences that cancel.
_CANCELLED = 1e-12


def sandwich_kind(robust: bool | str, clusters: object, weight_kind: str | None) -> str | None:
    """`"HC0"` to `"HC3"`, `"clustered"`, or None for errors from the Hessian alone."""
    if clusters is not None:
        if robust in ("HC2", "HC3"):
            raise ValueError(f"robust={robust!r} is for independent rows, so it takes no clusters.")
        return "clustered"
    if isinstance(robust, str):
        return robust
    return "HC1" if weight_kind == "sampling" else "HC0" if robust else None


def cluster_codes(labels: Any, bindings: Bindings, inputs: Inputs) -> list[Array]:
    """Each row's cluster as an integer from 0: in one way, or in two and in both at once."""
    counts = host(bindings.data.weight) > 0
    ways = [numbered("clusters", column, inputs.n) for column in _columns(labels)]
    if len(ways) > 2:
        raise ValueError(f"clusters must have one column or two, but it has {len(ways)}.")
    xp = namespace(ways, counts)
    for codes in ways:
        several = (counts & (codes != xp.asarray(codes)[counts.argmax()])).any()
        inputs.require(several, "The number of clusters", 1, "be at least 2")
    if len(ways) == 1:
        return ways
    size = {} if xp is np else {"size": inputs.n}
    return [*ways, xp.unique(xp.stack(ways, 1), axis=0, return_inverse=True, **size)[1].ravel()]


def _columns(labels: Any) -> list[Any]:
    """Columns of labels, each in its own type. A tuple holds columns, and a list rows."""
    if isinstance(table := wrap("clusters", labels), nw.DataFrame):
        return [column.to_native() for column in table.iter_columns()]
    if isinstance(labels, tuple) and all(map(np.ndim, labels)):
        return list(labels)
    if isinstance(labels, list) and labels and np.ndim(labels[0]):
        return list(map(list, zip(*labels, strict=True)))
    return list(labels.T) if getattr(labels, "ndim", 1) == 2 else [labels]


def _by_cluster(rows: Array, clusters: Array) -> Array:
    count = len(rows) if is_traced(clusters) else int(clusters.max()) + 1
    return segment_sum(rows, clusters, count)


@exact_matmul
@np.errstate(all="ignore")
def with_sandwich(
    expansion: Expansion, bindings: Bindings, sandwich: str, clusters: list[Array], inputs: Inputs
) -> Estimates:
    """The estimates with a sandwich covariance, and the degrees of freedom that go with it."""
    estimates, inverse, scores = expansion.estimates, expansion.inverse, expansion.scores
    weight, weight_kind = host(bindings.data.weight), bindings.likelihood.weight_kind
    assert scores is not None
    xp, spare = namespace(estimates, scores, weight, clusters), estimates.df / estimates.n
    eps, factor = float(np.finfo(weight.dtype).eps), xp.ones_like(weight)
    if (leverages := expansion.leverages) is not None:
        rest = 1 - leverages * (weight > 0 if weight_kind == "frequency" else weight)
        enough = rest > eps**0.5
        rule = f"be below 1 for {sandwich} (a level's only row has 1, and needs HC1)"
        inputs.require(enough, "Each row's leverage", 1 - rest, rule)
        factor = 1 / rest ** (2 if sandwich == "HC3" else 1)
    # Repeats of a row vary independently. Any other weight scales one row's influence.
    each = factor * (weight if weight_kind == "frequency" else weight**2)
    df, gains = xp.full_like(estimates.df, np.inf), []
    n = observations(weight_kind, weight).sum()
    # Pairs of rows that share both clusters would otherwise count twice.
    for codes, sign in zip(clusters, (1, 1, -1), strict=False):
        count = (_by_cluster(weight, codes) > 0).sum().astype(weight.dtype)
        gains.append(sign * count / (count - 1) * (n - 1) / (n * spare))
        df = xp.minimum(df, count - 1)
    half, variances = _meat(
        scores, inverse, each / (spare if sandwich == "HC1" else 1), weight, clusters, gains
    )
    cov = half @ inverse
    robust = estimates._replace(working_cov=(cov + cov.T) / 2, df=df)
    # No row moves a parameter that only its prior holds, nor does a cluster move its own mean.
    # Two ways of clustering may even give a negative variance.
    targets = estimates.scale.size
    ratios = variances / xp.where(variances > 0, inverse.diagonal(), 1)
    dispersion = ratios.reshape(-1, targets).mean(axis=0, keepdims=True)
    plain = estimates._replace(working_cov=inverse).variances().reshape(-1, targets)
    cancelled = robust.variances() < _CANCELLED * (dispersion * plain).ravel()
    return robust._replace(determined=estimates.determined & ~cancelled)


@exact_matmul
def with_bias(robust: Estimates, expansion: Expansion) -> Estimates:
    """Adds the squared bias that smoothing is expected to cause, as plain errors include it."""
    bias = expansion.inverse @ expansion.prior @ expansion.inverse * robust.scale**2
    return robust._replace(working_cov=robust.working_cov + bias)


@row_sum
def _meat(
    scores: RowGradients,
    inverse: Array,
    each: Array,
    weight: Array,
    clusters: list[Array],
    gains: list[Array],
) -> tuple[Array, Array]:
    """The inverse times the meat, and the coordinates' variances if there were no clusters."""

    def of_coordinates(take: Callable[[Array], Array]) -> tuple[Array, Array]:
        influence = scores.times(take(inverse))
        weighted = influence * each[None]
        variances = namespace(weighted).vecdot(weighted, influence)
        if clusters:
            rows, ways = influence.T * weight[:, None], zip(clusters, gains, strict=True)
            parts = [(gain * _by_cluster(rows, codes))[codes].T for codes, gain in ways]
            weighted = sum(parts[1:], parts[0]) * weight[None]
        return scores.transpose_times(weighted), variances

    stored = len(inverse) if scores.design is None else scores.design.per_row
    return map_blocks(of_coordinates, len(inverse), max(stored, 4 * BLOCK_FLOATS // len(weight)))
