"""Leave-one-out densities from one fit or one posterior."""

from typing import Any

import numpy as np

from jaxml._core.display import Table, Tabular
from jaxml._core.fit import Fit, check_fit
from jaxml._data.folds import Folds
from jaxml._math.arrays import Array
from jaxml._runtime.copies import like
from jaxml._runtime.trees import frozen, host, static
from jaxml._runtime.vmapped import leading
from jaxml.fitting._warnings import warn_of_failures
from jaxml.inference import Draws
from jaxml.inference._bindings import bindings_of, require_concrete, require_density
from jaxml.inference._deletion import by_importance, by_newton
from jaxml.inference._rows import at_fit, rows_for
from jaxml.inference._weights import observations, read_kind
from jaxml.models._groups import CandidateBatch, bind
from jaxml.selection._densities import Predicting
from jaxml.selection._elpd import Pointwise
from jaxml.selection._evaluation import checksum
from jaxml.selection._rounds import Plan, run

_MOST_REFITS = {"mode": 5000, "mcmc": 200}


@frozen
class LeaveOneOut(Tabular):
    """The result of `jm.loo`. `jm.compare` takes two.

    Attributes:
        pointwise: Each row's log-density given the others, times any frequency weight. NaN for a
            row of weight 0, or whose refit failed.
        refitted: Which rows were refitted, since their approximation was in doubt.
        pareto_k: From draws, the shape of the tail of each row's importance weights.
        counts: How many observations each row is.
        targets: A checksum of them.
    """

    pointwise: Array
    refitted: Array
    pareto_k: Array | None
    counts: Array
    targets: int | None = static()

    @property
    def elpd(self) -> Array:
        """The expected log predictive density: the sum of `pointwise`."""
        return like(self.pointwise, self._pointwise.total)

    @property
    def se(self) -> Array:
        """The standard error of `elpd`."""
        return like(self.pointwise, self._pointwise.se)

    @property
    def _pointwise(self) -> Pointwise:
        return Pointwise(*host((self.pointwise, self.counts)), None)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.pointwise, 1)

    def _table(self) -> Table:
        values = {"elpd": self.elpd, "se": self.se, "refitted": self.refitted.sum()}
        columns = [(name, np.ravel(value)) for name, value in values.items()]
        return Table(f"LeaveOneOut: {len(self.pointwise)} rows", columns)


def loo(
    result: Fit | Draws,
    x: Any,
    y: Any = None,
    *,
    weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
) -> LeaveOneOut:
    """Each row's log predictive density given all the others, with few refits or none.

    From draws it uses Pareto-smoothed importance sampling. From a fit it takes one Newton step for
    each row, and gives the density at that mode. Rows whose approximation is in doubt are refitted
    in one batch. What the fit's steps learnt, and any strengths that it chose, stay as they are.

    Args:
        result: That of `jm.fit` or `jm.sample`.
        x: The features that it was given.
        y: The targets that it was given.
        weight: Its weights. A row is left out with all its weight.
        weight_kind: As for `jm.log_posterior`. Draws remember their own.
        offset: Its offsets.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [0, 1, 2, 3, 4, 5], [1, 0, 3, 2, 6, 9]
        >>> float(loo(jm.fit(jm.models.poisson(), x, y), x, y).elpd.round(1))
        -10.4
    """
    draws = result if isinstance(result, Draws) else None
    check_fit(fit := result if draws is None else draws.fit, offset)
    require_concrete("loo", result, x, y, weight, offset)
    assert isinstance(fit, Fit)
    if not fit.usable:
        raise ValueError(f"result failed ({fit.status}), so nothing follows from it.")
    with rows_for(fit := fit.settled(), x, y, weight, offset) as (model, inputs):
        kind, inputs = read_kind(weight_kind or getattr(draws, "weight_kind", None), inputs)
        (batch,), solution = bind([model], inputs, fit.params), host(fit.solution)
        bindings = at_fit(host(bindings_of(batch.models[0], batch.data, kind)), fit, inputs)
        require_density(bindings)
        weight, shapes = bindings.data.weight, None
        rows, counts = np.flatnonzero(weight), observations(kind, weight)
        if draws is None:
            how, key = Predicting("mode", kind), np.zeros(2, np.uint32)
            logs, doubtful = by_newton(bindings, solution.rank, rows)
        else:
            how, key = Predicting("mcmc", kind, sampling=draws.sampling), np.asarray(draws.key)
            shapes = np.full(inputs.n, np.nan)
            logs, doubtful, shapes[rows] = by_importance(bindings, draws._drawn, rows)
        pointwise, refitted = np.full(inputs.n, np.nan), np.zeros(inputs.n, bool)
        pointwise[rows], refitted[rows] = logs * counts[rows], doubtful
        if refitted.any():
            pointwise[refitted] = _refitted(batch, refitted, Plan(key[None], {}, (), posterior=how))
        arrays = inputs.precision.cast((pointwise, refitted, shapes, counts))
        return LeaveOneOut(*inputs.precision.deliver(arrays), checksum([batch], [weight]))  # type: ignore[call-arg]


def _refitted(batch: CandidateBatch, rows: np.ndarray, plan: Plan) -> Array:
    assert plan.posterior is not None
    if (size := int(rows.sum())) > (most := _MOST_REFITS[plan.posterior.method]):
        raise ValueError(
            f"The approximation is in doubt for {size} rows, and the limit on refits is {most}. "
            f"Use jm.cross_validate with posterior={plan.posterior.method!r} and a few folds."
        )
    folds = Folds(np.where(rows, rows.cumsum() - 1, -1).astype(np.int32)[None], size)
    found = run([batch], folds, plan, None)[0]
    names = [f"without row {row}" for row in np.flatnonzero(rows)]
    warn_of_failures(found["status"][..., 0], [""], [batch], folds, names)
    return found["pointwise"][0, 0, rows]
