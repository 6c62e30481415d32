"""Whether one model beats another by more than the noise of cross-validation."""

from typing import Any

import numpy as np

from jaxml._core.display import Table, Tabular
from jaxml._input.checks import is_traced, one_of
from jaxml._math.quantiles import t_critical, t_tail
from jaxml._runtime.trees import frozen, host, static
from jaxml._runtime.vmapped import leading, map_members
from jaxml.selection._classes import Classes, positive_of, ranks, titled
from jaxml.selection._elpd import Pointwise
from jaxml.selection._grid import Grid
from jaxml.selection._loo import LeaveOneOut
from jaxml.selection._result import CrossValidation


@frozen
class Comparison(Tabular):
    """The mean score of `a` less that of `b`, with a two-sided test that they are equal.

    Attributes:
        difference: The mean over folds, with the shape of the grid if there is one.
        se: Its standard error, corrected for the overlap of training sets.
        interval: The lower and upper ends of a confidence interval, at `level`.
        p_value: Of the test.
        classes: The labels in order, if the score depends on that order.
        elpd: For log predictive densities, the sum for `a` less that for `b`, and `elpd_se` its
            standard error.
    """

    difference: Any
    se: Any
    interval: tuple[Any, Any]
    p_value: Any
    metric: str = static()
    level: float = static()
    grids: tuple[Grid, Grid]
    classes: Classes = static(default=None)
    elpd: Any = None
    elpd_se: Any = None

    _batch_aware = ("positive_class",)

    @property
    def positive_class(self) -> Any:
        """The class that the score takes as positive, or None if it takes none."""
        return positive_of(self.classes)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.difference, max(len(grid.shape) for grid in self.grids))

    def _table(self) -> Table:
        names = "difference", "se", "low", "high", "p_value"
        values = map(np.ravel, (self.difference, self.se, *self.interval, self.p_value))
        title = f"Comparison: {self.metric}, a - b, with a {100 * self.level:g}% interval"
        sides = zip("ab", self.grids, strict=True)
        keywords = [(f"{side} {k}", v) for side, grid in sides for k, v in grid.columns()]
        columns = [*keywords, *zip(names, values, strict=True)]
        if self.elpd is not None:
            columns += [("elpd", np.ravel(self.elpd)), ("elpd se", np.ravel(self.elpd_se))]
        return Table(titled(title, self.classes), columns)


def compare(
    a: CrossValidation | LeaveOneOut,
    b: CrossValidation | LeaveOneOut,
    *,
    metric: str = "loss",
    level: float = 0.95,
) -> Comparison:
    """A paired t-test over folds, with Nadeau and Bengio's correction.

    Folds share training rows, so their scores are correlated and the plain test finds far too
    much. Here the variance of the mean difference is `var * (1 / k + n_test / n_train)`, where `k`
    is the results' `effective_folds`, which more splits of the same rows do not raise.

    Log predictive densities, from `posterior=` or `jm.loo`, are paired by row, or by any groups.

    Args:
        a: A result. To compare tuned models, cross-validate `jm.tune`.
        b: One from the same rows and folds. Results with grids are compared point by point.
        metric: The name of a score that both have.
        level: The interval's confidence.
    """
    if is_traced(a, b):
        raise ValueError("compare needs concrete results. Call it outside of jit.")
    return map_members(lambda a, b: _compare(a, b, metric, level), *host((a, b)))


def _by_row(
    a: Pointwise, b: Pointwise, total: Any, grids: tuple[Grid, Grid], level: float
) -> Comparison:
    """Of the mean losses, which are the densities' sums over the `total` weight, negated."""
    gaps = Pointwise(a.values - b.values, a.counts, b.groups if a.groups is None else a.groups)
    difference, se, freedom = -gaps.total / total, gaps.se / total, gaps.units - 1
    with np.errstate(invalid="ignore", divide="ignore"):
        p_value = 2 * t_tail(np.where(difference == 0, 0, difference / se), freedom)
    margin, elpd = t_critical(level, freedom) * se, (gaps.total, gaps.se)
    interval = difference - margin, difference + margin
    return Comparison(difference, se, interval, p_value, "loss", level, grids, None, *elpd)


def _compare(a: Any, b: Any, metric: str, level: float) -> Comparison:
    if isinstance(a, LeaveOneOut) or isinstance(b, LeaveOneOut):
        one_of("metric", metric, ("loss",))
        if (
            type(a) is not type(b)
            or a.targets != b.targets
            or not np.array_equal(a.counts, b.counts)
        ):
            raise ValueError("a and b must both come from jm.loo, for the same rows and targets.")
        return _by_row(a._pointwise, b._pointwise, a.counts.sum(), (Grid.of(None),) * 2, level)
    one_of("metric", metric, tuple(name for name in a.scores if name in b.scores))
    if a.axes.shape and b.axes.shape and a.axes.shape != b.axes.shape:
        raise ValueError(f"a has a grid of shape {a.axes.shape} but b has {b.axes.shape}.")
    if not _same_folds(a, b):
        raise ValueError("a and b come from different folds or weights, so they cannot be paired.")
    symmetric = metric in a.symmetric and metric in b.symmetric
    if not symmetric and not _same_order(a, b):
        raise ValueError(
            f"a has the classes {a.classes!r:.99} but b has {b.classes!r:.99}, and {metric} "
            "depends on their order: the last is the positive class. Give both one order."
        )
    if None not in (a.targets, b.targets) and a.targets != b.targets:
        raise ValueError("a and b were scored on different targets, so they cannot be paired.")
    if metric == "loss" and (a.loss_name != b.loss_name or a.loss_name is None):
        raise ValueError(
            "a and b have different losses. Give both a metric, and compare that, or give both a "
            "posterior= to compare their likelihoods."
        )
    if metric == "loss" and a.pointwise is not None:
        total = a.candidate_weight.sum(axis=-1) / a.reuse
        ours, theirs = np.broadcast_arrays(a.pointwise, b.pointwise)
        pair = a._pointwise._replace(values=ours), b._pointwise._replace(values=theirs)
        return _by_row(*pair, total, (a.axes, b.axes), level)
    weight, folds = a.candidate_weight, a.effective_folds
    if not (folds > 1).all():
        raise ValueError("compare needs at least two folds that hold out different rows.")
    share, rows = weight / weight.sum(axis=-1, keepdims=True), np.ones(a.folds.n, int)
    overlap = a.folds.totals(rows).sum() / a.folds.training_counts(rows).sum()
    freedom = _distinct_folds(a) - 1
    with np.errstate(invalid="ignore", divide="ignore"):
        gaps = np.where(share > 0, a.scores[metric] - b.scores[metric], 0)
        difference = (share * gaps).sum(axis=-1)
        variance = (share * (gaps - difference[..., None]) ** 2).sum(axis=-1) * folds / (folds - 1)
        se = np.sqrt(variance * (1 / folds + overlap))
        p_value = 2 * t_tail(np.where(difference == 0, 0, difference / se), freedom)
    margin = t_critical(level, float(freedom)) * se
    interval = difference - margin, difference + margin
    classes = None if symmetric else a.classes or b.classes
    return Comparison(difference, se, interval, p_value, metric, level, (a.axes, b.axes), classes)


def _same_folds(a: CrossValidation, b: CrossValidation) -> bool:
    ours, theirs = a.folds, b.folds
    same = np.array_equal(ours.ids, theirs.ids) and np.array_equal(ours.train, theirs.train)
    return same and np.allclose(a.candidate_weight, b.candidate_weight, rtol=1e-4, atol=0)


def _same_order(a: CrossValidation, b: CrossValidation) -> bool:
    """Whether two classifiers put the same rows in each position, under whatever names."""
    if a.classes is None or b.classes is None or a.classes == b.classes:
        return True
    ours, theirs = ranks(a.classes), ranks(b.classes)
    alike = ours == theirs or (ours == sorted(ours) and theirs == sorted(theirs))
    return alike and (a.targets == b.targets or None in (a.targets, b.targets))


def _distinct_folds(result: CrossValidation) -> int:
    """How many different sets of rows were scored. Random numbers' sums tell the sets apart."""
    sums = result.folds.totals(np.random.default_rng(0).random(result.folds.n))
    return len(np.unique(sums[(result.weight > 0).reshape(-1, len(sums)).all(axis=0)]))
