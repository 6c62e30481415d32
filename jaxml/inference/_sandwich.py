"""Sandwich errors: the covariance that the rows' own influences on the estimate imply."""

from typing import Any

import chex
import numpy as np

from jaxml._data.inputs import numbered
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, segment_sum
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import host
from jaxml.inference._bindings import Bindings
from jaxml.inference._curvature import Estimates, Expansion
from jaxml.inference._weights import observations

# A variance this far below what the Hessian suggests is the rounding of influences that cancel.
_CANCELLED = 1e-12


def sandwich_kind(robust: bool | str, clusters: Any, weight_kind: str | None) -> str | None:
    """`"HC0"`, `"HC1"`, `"clustered"`, or None for errors from the Hessian alone."""
    if clusters is not None:
        return "clustered"
    if isinstance(robust, str):
        return robust
    return "HC1" if weight_kind == "sampling" else "HC0" if robust else None


def cluster_codes(labels: Any, bindings: Bindings) -> Any:
    """Each row's cluster, as an integer from 0."""
    inputs = bindings.inputs
    codes, counts = numbered("clusters", labels, inputs.n), host(bindings.data.weight) > 0
    xp = namespace(codes, counts)
    several = (counts & (codes != xp.asarray(codes)[counts.argmax()])).any()
    inputs.require(several, "The number of clusters", 1, "be at least 2")
    return codes


def _by_cluster(rows: Array, clusters: Array) -> Array:
    count = len(rows) if is_traced(clusters) else int(clusters.max()) + 1
    return segment_sum(rows, clusters, count)


@exact_matmul
@np.errstate(all="ignore")
def with_sandwich(
    expansion: Expansion, weight: Array, weight_kind: str, sandwich: str, clusters: Array | None
) -> Estimates:
    """The estimates with a sandwich covariance, and the degrees of freedom that go with it.

    Args:
        expansion: With the rows' scores.
        weight: The rows' weights.
        weight_kind: What they mean.
        sandwich: From `sandwich_kind`.
        clusters: From `cluster_codes`, or None.
    """
    found, inverse, scores = expansion.estimates, expansion.inverse, expansion.scores
    assert scores is not None
    chex.assert_shape(scores, (len(inverse), len(weight)))
    xp, spare = namespace(found, scores, weight, clusters), found.df / found.n
    influence = inverse @ scores
    weighted = influence * weight[None]
    if clusters is None:
        # Repeats of a row vary independently. Any other weight scales one row's influence.
        cov = weighted @ (influence if weight_kind == "frequency" else weighted).T
        cov, df = cov / (spare if sandwich == "HC1" else 1), xp.full_like(found.df, np.inf)
    else:
        totals, n = _by_cluster(weighted.T, clusters), observations(weight_kind, weight).sum()
        count = (_by_cluster(weight, clusters) > 0).sum().astype(weight.dtype)
        cov, df = totals.T @ totals * (count / (count - 1) * (n - 1) / (n * spare)), count - 1
    # No row moves a parameter that only its prior holds, nor does a cluster move its own mean.
    each = weight if weight_kind == "frequency" else weight**2
    dispersion = (influence * scores).sum(axis=0) @ each / len(inverse)
    ours, plain = (((found.jacobian @ a) * found.jacobian).sum(axis=1) for a in (cov, inverse))
    cancelled = abs(ours) < _CANCELLED * dispersion * plain
    return found._replace(working_cov=cov, df=df, determined=found.determined & ~cancelled)
