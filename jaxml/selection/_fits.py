"""The fits that a cross-validation kept."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Predictor, Solution
from jaxml._core.fit import Batched, Fit
from jaxml._math.arrays import namespace
from jaxml._runtime.copies import like
from jaxml._runtime.trees import frozen, host, is_plain, static, take
from jaxml._runtime.vmapped import leading

_GATHERED = (
    "params",
    "state",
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
        solutions: Each batch's.
        seen: What each batch's predictors must know of each fold, if anything.
        predictors: Each candidate's.
        places: Each candidate's batch, and its position in that.
    """

    solutions: tuple[Solution, ...]
    seen: tuple[Any, ...]
    predictors: tuple[Predictor, ...]
    places: tuple[tuple[int, int], ...] = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of folds and of seeds."""
        return self.solutions[0].status.shape[-2:]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes that `jax.vmap` added before those of the candidates, folds and seeds."""
        return leading(self.solutions[0].status, 3)

    def one(self, candidate: int, fold: int, seed: int) -> Fit:
        """One fit, without what it knows of `x`."""
        (batch, position), predictor = self.places[candidate], self.predictors[candidate]
        if self.seen[batch] is not None:
            predictor = predictor.having_seen(take(host(self.seen[batch]), fold))
        solution = take(host(self.solutions[batch]), (position, fold, seed))
        return Fit(like(self.solutions[batch].status, solution), predictor, None, False)

    def values(self, name: str, candidates: Iterable[int]) -> list[Any]:
        """An attribute of each of some candidates' fits, which leads with `(folds, seeds)`."""
        pairs = ((self.places[each], self.predictors[each]) for each in candidates)
        fits = (
            Fit(take(host(self.solutions[batch]), position), predictor, None, False)
            for (batch, position), predictor in pairs
        )
        # These fits share their predictor, so they cannot be taken apart as a batch is.
        if name == "hyper":
            return [fit.predictor.hyper(fit.solution.params) for fit in fits]
        return [getattr(fit, name) for fit in fits]


@frozen
class Listed:
    """Like `Kept`, for fits that are held one by one, in the order of their indices."""

    fits: tuple[Fit, ...]
    shape: tuple[int, ...] = static()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.fits[0]._batch_shape

    def one(self, candidate: int, fold: int, seed: int) -> Fit:
        return self.fits[(candidate * self.shape[0] + fold) * self.shape[1] + seed]

    def values(self, name: str, candidates: Iterable[int]) -> list[Any]:
        def gather(*leaves: Any) -> Any:
            if not isinstance(leaves[0], np.ndarray | np.generic | jax.Array | int | float):
                return (
                    np.fromiter(leaves, object).reshape(self.shape)
                    if name == "hyper"
                    else leaves[0]
                )
            xp = _namespace(leaves) if hasattr(leaves[0], "dtype") else np
            return xp.array(leaves).reshape(self.shape + np.shape(leaves[0]))

        def of_candidate(candidate: int) -> Any:
            fits = [self.one(candidate, *index) for index in np.ndindex(self.shape)]
            whole = name in ("status", "history", "validation")
            return jax.tree.map(gather, *(getattr(f.solution if whole else f, name) for f in fits))

        return list(map(of_candidate, candidates))


@frozen
class Fits(Batched):
    """The fits of a cross-validation, with shape `(*grid, fold)`, then `seed` if there are several.

    A whole index gives one `Fit`. Fewer indices, or slices, give a batch, which `jm.predict` takes
    too. The attributes of `Fit` give all its fits' at once, with its axes leading.
    """

    parts: tuple[Kept | Listed, ...]
    grid_shape: tuple[int, ...] = static()
    columns: tuple[Any, ...] | None = static()
    has_offset: bool = static()
    picks: tuple[int | range, ...] | None = static(default=None)

    _batch_aware = ("shape",)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._batch_shape, *(len(pick) for pick in self._picks if isinstance(pick, range))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.parts[0].batch_shape

    @property
    def _picks(self) -> tuple[int | range, ...]:
        """What is left of each axis of the grid, of the folds and of the seeds."""
        folds, seeds = self.parts[0].shape
        whole = *map(range, self.grid_shape), range(folds * len(self.parts))
        return self.picks or (*whole, range(seeds) if seeds > 1 else 0)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        self._require_single("fits")  # An index could be for the batch's axes or for its own.
        index = index if isinstance(index, tuple) else (index,)
        if ... in index:
            place, rest = index.index(...), len(self.shape) - len(index) + 1
            index = *index[:place], *[slice(None)] * rest, *index[place + 1 :]
        if len(index) > len(self.shape):
            raise IndexError(f"fits has shape {self.shape}, so it takes {len(self.shape)} indices.")
        given = iter(index)
        picks: Any = tuple(
            pick[next(given, slice(None))] if isinstance(pick, range) else pick
            for pick in self._picks
        )
        if any(isinstance(pick, range) for pick in picks):
            return dataclasses.replace(self, picks=picks)
        *point, fold, seed = picks
        part, fold = divmod(fold, self.parts[0].shape[0])
        fit = self.parts[part].one(self._candidates(point)[0], fold, seed)
        return dataclasses.replace(fit, columns=self.columns, has_offset=self.has_offset).settled()

    def _candidates(self, picks: Iterable[int | range]) -> list[int]:
        positions = np.arange(math.prod(self.grid_shape)).reshape(self.grid_shape)
        return np.ravel(
            positions[np.ix_(*(np.array(pick, int, ndmin=1) for pick in picks))]
        ).tolist()

    def __getattr__(self, name: str) -> Any:
        if name not in _GATHERED:
            raise AttributeError(name)
        if self._batch_shape:
            return self._map(lambda member: getattr(member, name))
        *point, folds, seeds = self._picks

        def over_folds(*leaves: Any) -> Any:
            if not hasattr(leaves[0], "shape"):
                return leaves[0]
            whole = _namespace(leaves).concatenate(leaves)
            return whole[np.ix_(np.array(folds, int, ndmin=1), np.array(seeds, int, ndmin=1))]

        def gather(*leaves: Any) -> Any:
            if not hasattr(leaves[0], "shape"):
                return leaves[0]
            return _namespace(leaves).stack(leaves).reshape(self.shape + leaves[0].shape[2:])

        values = [part.values(name, self._candidates(point)) for part in self.parts]
        try:
            return jax.tree.map(gather, *jax.tree.map(over_folds, *values))
        except (ValueError, TypeError) as error:
            raise ValueError(f"The fits' {name} differ in shape. Index the fits.") from error

    def __repr__(self) -> str:
        return f"Fits(shape={self.shape})"


def _namespace(leaves: tuple[Any, ...]) -> Any:
    """NumPy cannot hold random keys."""
    return namespace(leaves) if is_plain(leaves[0]) else jnp
