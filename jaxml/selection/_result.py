"""The result of a cross-validation."""

from typing import Any

import jax
import numpy as np

from jaxml._checks import is_traced, one_of
from jaxml._runtime.folds import Folds
from jaxml._runtime.trees import frozen, host, namespace, stack, static, take
from jaxml._table import Table
from jaxml.model import Predictor, Solution
from jaxml.results import Fit, is_plain_result
from jaxml.selection._grid import Grid
from jaxml.status import Status, usable


@frozen
class Fits:
    """The fits of a cross-validation, with shape `(*grid, fold)`, then `seed` if there are several.

    A full index gives one `Fit`. The attributes of `Fit` give all at once, with those axes leading.
    """

    solutions: tuple[Solution, ...]
    predictors: tuple[Predictor, ...]
    places: tuple[tuple[int, int], ...] = static()
    grid_shape: tuple[int, ...] = static()
    columns: tuple[Any, ...] | None = static()
    has_offset: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        folds, seeds = self.solutions[0].status.shape[-2:]
        return *self.grid_shape, folds, *[seeds] * (seeds > 1)

    def __getitem__(self, index: Any) -> Fit:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape):
            raise IndexError(f"fits has shape {self.shape}, so it takes {len(self.shape)} indices.")
        whole = [range(size)[i] for size, i in zip(self.shape, index, strict=True)]
        split = len(self.grid_shape)
        candidate = int(np.ravel_multi_index(whole[:split], self.grid_shape)) if split else 0
        group, position = self.places[candidate]
        solution = take(self.solutions[group], (position, *whole[split:], 0)[:3])
        return Fit(solution, self.predictors[candidate], self.columns, self.has_offset)

    def __getattr__(self, name: str) -> Any:
        if name not in (
            "params",
            "status",
            "usable",
            "converged",
            "steps",
            "objective",
            "history",
            "rank",
            "hyper",
        ):
            raise AttributeError(name)
        fits = [
            Fit(take(self.solutions[group], position), predictor, None, False)
            for (group, position), predictor in zip(self.places, self.predictors, strict=True)
        ]
        values = [getattr(fit, name) for fit in fits]

        def gather(*leaves: Any) -> Any:
            if not hasattr(leaves[0], "shape"):
                return leaves[0]
            return stack(leaves).reshape(self.shape + leaves[0].shape[2:])

        try:
            return jax.tree.map(gather, *values)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The candidates' {name} differ in shape. Index the fits.") from error

    def __repr__(self) -> str:
        return f"Fits(shape={self.shape})"


@frozen
class CrossValidation:
    """Held-out scores. `"loss"`, the weighted mean of the model's own loss, is always among them.

    Attributes:
        scores: By name, shape `(*grid, fold)`, averaged over seeds. NaN where a fit failed.
        status: Codes of `Status` in that shape, the worst over seeds.
        weight: Each fold's held-out weight.
        folds: The folds.
        predictions: If kept, what `jm.predict` gives each row when it is held out, with shape
            `(*grid, n, ...)`. Axes for repeats and seeds come before `n` if there are several.
        fits: If kept, the `Fits`.
    """

    scores: dict[str, Any]
    status: Any
    weight: Any
    folds: Folds
    axes: Grid
    predictions: Any
    fits: Fits | None
    higher_is_better: tuple[tuple[str, bool | None], ...] = static()
    one_loss: bool = static()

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
        """The folds' weighted standard deviation over the root of their number, less one.

        Repeats reuse the rows, so they do not add to that number. It ignores the overlap of
        training sets: to compare two models, use `jm.compare`.
        """
        folds = len(self.folds) if self.folds.k == 1 else self.folds.k
        scale = 1 / (folds - 1) if folds > 1 else np.nan
        with np.errstate(invalid="ignore"):
            return {
                name: (scale * self._average((self.scores[name] - mean[..., None]) ** 2)) ** 0.5
                for name, mean in self.mean.items()
            }

    @property
    def best(self) -> dict[str, Any]:
        """The keywords of the candidate with the lowest mean loss."""
        return self.best_by("loss")

    def best_by(self, metric: str, *, higher_is_better: bool | None = None) -> dict[str, Any]:
        """The keywords of the candidate with the best mean of a metric. Ties go to the first.

        Args:
            metric: Its name.
            higher_is_better: Needed for a metric that is not built in.
        """
        return self.axes.at(self._winner(metric, higher_is_better))

    def _winner(self, metric: str, higher_is_better: bool | None) -> Any:
        directions = dict(self.higher_is_better)
        one_of("metric", metric, tuple(directions))
        if metric == "loss" and not self.one_loss:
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
        return xp.argmin(xp.where(xp.isnan(cost), np.inf, cost))

    def _average(self, values: Any) -> Any:
        share = self.weight / self.weight.sum(axis=-1, keepdims=True)
        share = share.reshape(*share.shape[:-1], *[1] * len(self.axes.shape), -1)
        return (values * share).sum(axis=-1)

    def _table(self) -> Table:
        plain = host(self)
        columns: dict[str, Any] = {}
        for name, mean in plain.mean.items():
            columns |= {name: mean.ravel(), f"{name} se": plain.se[name].ravel()}
        worst = plain.status.max(axis=-1).ravel()
        rows = [
            [*keywords.values(), *(column[i] for column in columns.values()), Status(worst[i])]
            for i, keywords in enumerate(plain.axes.candidates())
        ]
        note = ""
        if self.axes.names and self.one_loss and (columns["loss"] < np.inf).any():
            note = f"lowest loss: {plain.axes.labels()[plain._winner('loss', None)]}"
        title = f"CrossValidation: {len(self.folds)} folds of {self.folds.n} rows"
        return Table(title, [*self.axes.names, *columns, "status"], rows, note)

    def __repr__(self) -> str:
        if not is_plain_result(self, self.status, len(self.axes.names) + 1):
            return f"CrossValidation(scores={self.scores!r})"
        return str(self._table())


_UNDEFINED = "it is undefined in some fold, such as one that lacks a class or has a single row"
