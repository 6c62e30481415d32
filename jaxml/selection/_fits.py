"""The fits that a cross-validation kept."""

from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Predictor, Solution
from jaxml._core.fit import Fit
from jaxml._math.arrays import namespace
from jaxml._runtime.trees import frozen, stack, static, take

_GATHERED = (
    "params",
    "status",
    "usable",
    "converged",
    "steps",
    "objective",
    "history",
    "validation",
    "rank",
    "hyper",
)


@frozen
class Kept:
    """The fits to some folds that were solved together.

    Attributes:
        solutions: Each group's.
        seen: What each group's predictors must know of each fold, if anything.
        predictors: Each candidate's.
        places: Each candidate's group, and its position in that.
    """

    solutions: tuple[Solution, ...]
    seen: tuple[Any, ...]
    predictors: tuple[Predictor, ...]
    places: tuple[tuple[int, int], ...] = static()

    def one(self, candidate: int, fold: int, seed: int) -> tuple[Solution, Predictor]:
        """What makes one `Fit`."""
        (group, position), predictor = self.places[candidate], self.predictors[candidate]
        if self.seen[group] is not None:
            predictor = predictor.having_seen(take(self.seen[group], fold))
        return take(self.solutions[group], (position, fold, seed)), predictor

    def values(self, name: str) -> list[Any]:
        """An attribute of each candidate's fits, which leads with `(folds, seeds)`."""
        pairs = zip(self.places, self.predictors, strict=True)
        return [
            getattr(Fit(take(self.solutions[group], position), predictor, None, False), name)
            for (group, position), predictor in pairs
        ]


@frozen
class Fits:
    """The fits of a cross-validation, with shape `(*grid, fold)`, then `seed` if there are several.

    A full index gives one `Fit`. The attributes of `Fit` give all at once, with those axes leading.
    """

    parts: tuple[Kept, ...]
    grid_shape: tuple[int, ...] = static()
    columns: tuple[Any, ...] | None = static()
    has_offset: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        folds, seeds = self.parts[0].solutions[0].status.shape[-2:]
        return *self.grid_shape, folds * len(self.parts), *[seeds] * (seeds > 1)

    def __getitem__(self, index: Any) -> Fit:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape):
            raise IndexError(f"fits has shape {self.shape}, so it takes {len(self.shape)} indices.")
        whole = [range(size)[i] for size, i in zip(self.shape, index, strict=True)]
        split = len(self.grid_shape)
        candidate = int(np.ravel_multi_index(whole[:split], self.grid_shape)) if split else 0
        part, fold = divmod(whole[split], self.shape[split] // len(self.parts))
        solution, predictor = self.parts[part].one(candidate, fold, (*whole, 0)[split + 1])
        return Fit(solution, predictor, self.columns, self.has_offset).settled()

    def __getattr__(self, name: str) -> Any:
        if name not in _GATHERED:
            raise AttributeError(name)

        def over_folds(*leaves: Any) -> Any:
            return (
                namespace(leaves).concatenate(leaves) if hasattr(leaves[0], "shape") else leaves[0]
            )

        def gather(*leaves: Any) -> Any:
            if not hasattr(leaves[0], "shape"):
                return leaves[0]
            return stack(leaves).reshape(self.shape + leaves[0].shape[2:])

        values = [part.values(name) for part in self.parts]
        try:
            return jax.tree.map(gather, *jax.tree.map(over_folds, *values))
        except (ValueError, TypeError) as error:
            raise ValueError(f"The fits' {name} differ in shape. Index the fits.") from error

    def __repr__(self) -> str:
        return f"Fits(shape={self.shape})"
