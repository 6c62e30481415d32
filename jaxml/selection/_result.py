"""The result of a cross-validation."""

from typing import Any

import numpy as np

from jaxml._checks import is_traced, one_of
from jaxml._runtime.folds import Folds
from jaxml._runtime.trees import frozen, host, namespace, static
from jaxml._table import Columns, Table, Tabular, crossed, frame
from jaxml.selection._fits import Fits
from jaxml.selection._grid import Grid
from jaxml.status import statuses, usable


@frozen
class CrossValidation(Tabular):
    """Held-out scores. `"loss"`, the weighted mean of the model's own loss, is always among them.

    Attributes:
        scores: By name, shape `(*grid, fold)`, averaged over seeds. NaN where a fit failed.
        status: Codes of `Status` in that shape, the worst over seeds.
        weight: Each fold's held-out weight.
        folds: The folds.
        predictions: If kept, what `jm.predict` gives each row when it is held out, with shape
            `(*grid, n, ...)`. Axes for repeats and seeds come before `n` if there are several.
        fits: If kept, the `Fits`.
        loss_name: The kind of loss, or None if it differs between candidates.
        targets: A checksum of the scored targets, unless they were traced.
        train: If kept, the same scores on each fold's training rows.
        is_learning_curve: Whether the grid is one of training sizes, and so offers no choice.
    """

    scores: dict[str, Any]
    status: Any
    weight: Any
    folds: Folds
    axes: Grid
    predictions: Any
    fits: Fits | None
    higher_is_better: tuple[tuple[str, bool | None], ...] = static()
    loss_name: str | None = static()
    targets: int | None = static(default=None)
    train: "CrossValidation | None" = None
    is_learning_curve: bool = static(default=False)

    @property
    def grid(self) -> dict[str, Any]:
        """Each keyword's values."""
        return self.axes.values

    @property
    def mean(self) -> dict[str, Any]:
        """Each score's mean over folds, weighted by their held-out weight. Shape `grid`."""
        return {name: self._average(self.scores[name]) for name, _ in self.higher_is_better}

    @property
    def se(self) -> dict[str, Any]:
        """The weighted standard deviation of the `k` folds' scores, over `sqrt(k - 1)`.

        Repeats reuse the rows, so they do not add to `k`. It ignores the overlap of
        training sets: to compare two models, use `jm.compare`.
        """
        filled = (self.weight > 0).sum(axis=-1).astype(self.weight.dtype)
        folds = filled / (1 if self.folds.k == 1 else len(self.folds) // self.folds.k)
        folds = folds.reshape(folds.shape + (1,) * len(self.axes.shape))
        scale = 1 / namespace(folds).where(folds > 1, folds - 1, np.nan)
        with np.errstate(invalid="ignore"):
            return {
                name: (scale * self._average((self.scores[name] - mean[..., None]) ** 2)) ** 0.5
                for name, mean in self.mean.items()
            }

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
            higher_is_better: Needed for a metric that is not built in.
            one_se: Chooses the simplest candidate within one standard error of the best. It names
                the axis on which larger is simpler, or with a leading `-`, on which smaller is.
        """
        return self.axes.at(self.winner(metric, higher_is_better, one_se))

    def winner(
        self, metric: str = "loss", higher_is_better: bool | None = None, one_se: str | None = None
    ) -> Any:
        """The position of `best_by`'s choice in the flattened grid."""
        directions = dict(self.higher_is_better)
        one_of("metric", metric, tuple(directions))
        if metric == "loss" and self.loss_name is None:
            raise ValueError(
                "The grid changes the loss itself, so the candidates' losses cannot be compared. "
                "Pass a metric, and select by it."
            )
        higher = directions[metric] if higher_is_better is None else higher_is_better
        if higher is None:
            raise ValueError(f"Say which way {metric!r} improves, with higher_is_better=.")
        cost = host(self.mean[metric]).ravel() * (-1 if higher else 1)
        if len(cost) != len(self.axes):
            raise ValueError("This is a batch of results. Select inside jax.vmap.")
        xp = namespace(cost)
        if not is_traced(cost) and not (cost < np.inf).any():
            cause = "some fit failed" if not usable(self.status).all() else _UNDEFINED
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

    def _average(self, values: Any) -> Any:
        share = self.weight / self.weight.sum(axis=-1, keepdims=True)
        share = share.reshape(*share.shape[:-1], *[1] * len(self.axes.shape), -1)
        return (namespace(values, share).where(share == 0, 0, values) * share).sum(axis=-1)

    def to_frame(self, backend: str = "pandas", *, by_fold: bool = False) -> Any:
        """The scores as a tidy DataFrame, with a row for each candidate.

        Args:
            backend: `"pandas"`, `"polars"` or `"pyarrow"`.
            by_fold: Gives a row for each candidate and fold, in place of means and errors.
        """
        self._require_plain()
        return frame(host(self)._by_fold() if by_fold else self._tidy(), backend)

    def _by_fold(self) -> Columns:
        folds = [("fold", np.arange(len(self.folds))), ("weight", self.weight)]
        columns = crossed(self.axes.columns(), folds)
        for prefix, side in ("", self), ("train ", self.train):
            if side is not None:
                columns += [(prefix + name, side.scores[name].ravel()) for name in side.mean]
        return [*columns, ("status", statuses(self.status))]

    def _table(self) -> Table:
        plain, columns, note = host(self), self.axes.columns(), ""
        for name, mean in plain.mean.items():
            columns += [(name, mean.ravel()), (f"{name} se", plain.se[name].ravel())]
        if plain.train is not None:
            columns += [(f"train {name}", mean.ravel()) for name, mean in plain.train.mean.items()]
        columns.append(("status", statuses(plain.status.max(axis=-1))))
        choice = self.axes.names and not self.is_learning_curve
        if choice and self.loss_name and (plain.mean["loss"] < np.inf).any():
            note = f"lowest loss: {plain.axes.labels()[plain.winner()]}"
        title = f"CrossValidation: {len(self.folds)} folds of {self.folds.n} rows"
        return Table(title, columns, note)

    @property
    def _batched(self) -> bool:
        return np.ndim(self.status) != len(self.axes.names) + 1


_UNDEFINED = "it is undefined in some fold, such as one that lacks a class or has a single row"
