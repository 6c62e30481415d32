"""The result of a cross-validation."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._core.display import Columns, Table, Tabular, crossed, frame
from jaxml._core.status import statuses, usable
from jaxml._data.folds import Folds
from jaxml._input.checks import is_traced, one_of
from jaxml._math.arrays import namespace
from jaxml._math.special import with_slope_of
from jaxml._runtime.copies import like
from jaxml._runtime.failures import differentiable_where
from jaxml._runtime.trees import frozen, host, static
from jaxml._runtime.vmapped import leading
from jaxml.selection._classes import Classes, positive_of, titled
from jaxml.selection._elpd import Pointwise
from jaxml.selection._fits import Fits
from jaxml.selection._grid import Grid

Summary = Callable[[Any, Any], Any]


@frozen
class CrossValidation(Tabular):
    """Held-out scores. `"loss"`, the weighted mean of the model's own loss, is always among them.

    Attributes:
        scores: By name, shape `(*grid, fold)`, averaged over seeds. NaN where a fit failed.
        by_seed: The same before that average, shape `(*grid, fold, seed)`.
        curves: If kept, `by_seed` after each epoch, shape `(*grid, fold, seed, epoch)`. NaN beyond
            a candidate's last epoch.
        by_target: If kept, `scores` for each target, shape `(*grid, fold, target)`.
        status: Codes of `Status` in that shape, the worst over seeds.
        weight: Each fold's held-out weight, with the grid's axes only if the candidates' differ.
        reuse: How often a scored row is scored, on average over the scores. Shape `grid`.
        folds: The folds.
        predictions: If kept, what `jm.predict` gives each row when it is held out, with shape
            `(*grid, n, ...)`. Axes for repeats and seeds come before `n` if there are several.
        fits: If kept, the `Fits`.
        loss_name: The kind of loss, or None if it differs between candidates.
        targets: A checksum of the scored targets, unless they were traced.
        train: If kept, the same scores on each fold's training rows.
        is_learning_curve: Whether the grid is one of training sizes, and so offers no choice.
        classes: A classifier's labels, in order.
        symmetric: The scores that do not depend on that order.
        limits: With traced weights, what the folds of one row of weight 0 would score.
        pointwise: With `posterior=`, each row's held-out log-density times any frequency weight,
            averaged over repeats. Shape `(*grid, n)`, with NaN for a row that was not scored.
        counts: With it, how many observations each scored row is.
    """

    scores: dict[str, Any]
    by_seed: dict[str, Any]
    status: Any
    weight: Any
    reuse: Any
    folds: Folds
    axes: Grid
    predictions: Any
    fits: Fits | None
    higher_is_better: tuple[tuple[str, bool | None], ...] = static()
    loss_name: str | None = static()
    targets: int | None = static(default=None)
    train: "CrossValidation | None" = None
    is_learning_curve: bool = static(default=False)
    classes: Classes = static(default=None)
    symmetric: tuple[str, ...] = static(default=())
    limits: dict[str, Any] | None = None
    curves: dict[str, Any] | None = None
    by_target: dict[str, Any] | None = None
    pointwise: Any = None
    counts: Any = None

    _batch_aware = (
        "grid",
        "positive_class",
        "candidate_weight",
        "effective_folds",
        "mean",
        "se",
        "direction",
    )

    @property
    def grid(self) -> dict[str, Any]:
        """Each keyword's values."""
        return self.axes.values

    @property
    def positive_class(self) -> Any:
        """The last of two classes, which metrics and predictions take as positive, or None."""
        return positive_of(self.classes)

    @property
    def candidate_weight(self) -> Any:
        """`weight` in the shape of the scores."""
        weight, shape = host(self.weight), np.shape(self.status)
        idle = (1,) * (len(shape) - weight.ndim)
        weight = weight.reshape(*weight.shape[:-1], *idle, weight.shape[-1])
        return namespace(weight).broadcast_to(weight, shape)

    @property
    def effective_folds(self) -> Any:
        """The number of folds over `reuse`: `k` for any number of repeats of `k` folds."""
        filled, reuse = host(((self.candidate_weight > 0).sum(axis=-1), self.reuse))
        folds = filled.astype(reuse.dtype) / reuse
        return namespace(folds).where(folds > 1 + 64 * jnp.finfo(reuse.dtype).eps, folds, 1)

    @property
    def mean(self) -> dict[str, Any]:
        """Each score's mean over folds, weighted by their held-out weight. Shape `grid`."""
        return self._summaries(lambda scores, share: (scores * share).sum(axis=-1), self.limits)

    @property
    def se(self) -> dict[str, Any]:
        """The weighted standard deviation of the folds' scores, over `sqrt(effective_folds - 1)`.

        So splits that score the same rows again do not shrink it. It ignores the overlap of
        training sets: to compare two models, use `jm.compare`.
        """
        folds = self.effective_folds
        scale = 1 / namespace(folds).where(folds > 1, folds - 1, np.nan)

        def error(scores: Any, share: Any) -> Any:
            gaps = scores - (scores * share).sum(axis=-1, keepdims=True)
            return (scale * (gaps**2 * share).sum(axis=-1)) ** 0.5

        return self._summaries(error, None)

    @property
    def elpd(self) -> Any:
        """The expected log predictive density: the sum of `pointwise`. Shape `grid`."""
        return like(self.scores, self._pointwise.total)

    @property
    def elpd_se(self) -> Any:
        """Its standard error, from the spread of the rows or of any groups' sums."""
        return like(self.scores, self._pointwise.se)

    @property
    def _pointwise(self) -> Pointwise:
        if self.pointwise is None:
            raise ValueError("The result has no elpd. Give cross_validate a posterior=.")
        return Pointwise(*host((self.pointwise, self.counts, self.folds.groups)))

    @property
    def best(self) -> dict[str, Any]:
        """The keywords of the candidate with the lowest mean loss."""
        return self.best_by("loss")

    def best_by(
        self, metric: str, *, higher_is_better: bool | None = None, one_se: str | None = None
    ) -> dict[str, Any]:
        """The keywords of the candidate with the best mean of a metric. Ties go to the first.

        Args:
            metric: Its name.
            higher_is_better: Needed for a metric that declares no direction.
            one_se: Chooses the simplest candidate within one standard error of the best. It names
                the axis on which larger is simpler, or with a leading `-`, on which smaller is.
        """
        return self.axes.at(self.winner(metric, higher_is_better, one_se))

    def winner(
        self, metric: str = "loss", higher_is_better: bool | None = None, one_se: str | None = None
    ) -> Any:
        """The position of `best_by`'s choice in the flattened grid."""
        higher = self.direction(metric, higher_is_better)
        if metric == "loss" and self.loss_name is None:
            raise ValueError(
                "The grid changes the loss itself, so the candidates' losses cannot be compared. "
                "Pass a metric and select by it, or pass posterior= to compare likelihoods."
            )
        cost = host(self.mean[metric]).ravel() * (-1 if higher else 1)
        xp = namespace(cost)
        if not is_traced(cost) and not (cost < np.inf).any():
            cause = "some fit failed" if not usable(host(self.status)).all() else _UNDEFINED
            raise ValueError(
                f"No candidate wins: each has a NaN or infinite mean {metric}, as {cause}."
            )
        cost = xp.where(xp.isnan(cost), np.inf, cost)
        best = xp.argmin(cost)
        if one_se is None:
            return best
        near = cost <= cost[best] + xp.nan_to_num(host(self.se[metric]).ravel()[best])
        simplicity = xp.where(near, self.axes.simplicity(one_se), -np.inf)
        return xp.argmin(xp.where(simplicity == simplicity.max(), cost, np.inf))

    def direction(self, metric: str, higher_is_better: bool | None = None) -> bool:
        """Whether a higher score is better: as given, or else as the metric declares."""
        directions = dict(self.higher_is_better)
        one_of("metric", metric, tuple(directions))
        higher = directions[metric] if higher_is_better is None else higher_is_better
        if higher is None:
            raise ValueError(f"Say which way {metric!r} improves, with higher_is_better=.")
        return higher

    def _summaries(self, summary: Summary, limits: dict[str, Any] | None) -> dict[str, Any]:
        weight, scores = self.candidate_weight, host(self.scores)
        found = {
            name: _over_folds(summary, scores[name], weight, (limits or {}).get(name, np.nan))
            for name, _ in self.higher_is_better
        }
        return {name: like(self.scores, value) for name, value in found.items()}

    def to_frame(self, backend: str = "pandas", *, by_fold: bool = False) -> Any:
        """The scores as a tidy DataFrame, with a row for each candidate.

        Args:
            backend: `"pandas"`, `"polars"` or `"pyarrow"`.
            by_fold: Gives a row for each candidate and fold, in place of means and errors.
        """
        self._require_plain()
        return frame(host(self)._by_fold() if by_fold else self._tidy(), backend)

    def _by_fold(self) -> Columns:
        columns = crossed(self.axes.columns(), [("fold", np.arange(len(self.folds)))])
        columns.append(("weight", self.candidate_weight.ravel()))
        for prefix, side in ("", self), ("train ", self.train):
            if side is not None:
                columns += [(prefix + name, side.scores[name].ravel()) for name in side.mean]
        return [*columns, ("status", statuses(self.status))]

    def _table(self) -> Table:
        plain, columns, note = host(self), self.axes.columns(), ""
        for name, mean in plain.mean.items():
            columns += [(name, mean.ravel()), (f"{name} se", plain.se[name].ravel())]
        if plain.pointwise is not None:
            columns += [("elpd", np.ravel(plain.elpd)), ("elpd se", np.ravel(plain.elpd_se))]
        if plain.train is not None:
            columns += [(f"train {name}", mean.ravel()) for name, mean in plain.train.mean.items()]
        columns.append(("status", statuses(plain.status.max(axis=-1))))
        choice = self.axes.names and not self.is_learning_curve
        if choice and self.loss_name and (plain.mean["loss"] < np.inf).any():
            note = f"lowest loss: {plain.axes.labels()[plain.winner()]}"
            note = ". ".join(filter(None, [note, plain.axes.edge_note(plain.best)]))
        title = f"CrossValidation: {len(self.folds)} folds of {self.folds.n} rows"
        return Table(titled(title, self.classes), columns, note)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.status, len(self.axes.shape) + 1)


def _over_folds(summary: Summary, scores: Any, weight: Any, limits: Any) -> Any:
    """Summarises scores by their shares of the weight. A NaN stays in its own derivatives."""

    def of(scores: Any, weight: Any) -> Any:
        return summary(scores, weight / weight.sum(axis=-1, keepdims=True))

    empty = weight == 0
    with np.errstate(invalid="ignore"):
        value = of(namespace(scores, weight).where(empty, 0, scores), weight)
    if not is_traced(value):
        return value
    scores = jnp.where(empty, limits, scores)
    finite = jnp.isfinite(scores)
    # The stand-ins differ, since a standard deviation of 0 has no derivative.
    stand_ins = jnp.broadcast_to(jnp.arange(scores.shape[-1], dtype=scores.dtype), scores.shape)
    scores = with_slope_of(jnp.where(finite, scores, stand_ins), scores)
    twin = of(scores, differentiable_where(finite | ~empty, jnp.asarray(weight)))
    return differentiable_where((finite | empty).all(axis=-1), with_slope_of(value, twin))


_UNDEFINED = "it is undefined in some fold, such as one that lacks a class or has a single row"
