"""The fits that a cross-validation kept."""

from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Predictor, Solution
from jaxml._core.fit import Fit
from jaxml._runtime.trees import frozen, stack, static, take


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
        return Fit(solution, self.predictors[candidate], self.columns, self.has_offset).settled()

    def __getattr__(self, name: str) -> Any:
        if name not in (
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
