"""Damped Newton's method for many fits at once, each on a sample of its own training rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml._math import linalg
from jaxml._math.arrays import Array

_MAX_STEPS = 30
_LEAST_DAMPING, _MOST_DAMPING = 1e-6, 1e12
# On a tail that falls for ever, a whole step divides the curvature by e or more.
_STEADY = 1.5


class Expansion(NamedTuple):
    """Some fits' objectives, as their samples estimate them. `size` sums the terms' sizes."""

    value: np.ndarray
    size: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray


def draw(weight: np.ndarray, size: int) -> np.ndarray:
    """One row from each of so many equal runs of the weight, so that weights act as repeats do."""
    running = np.cumsum(weight, dtype=float)
    places = (np.arange(size) + np.random.default_rng(0).uniform(0.01, 0.99, size)) / size
    return np.searchsorted(running, places * running[-1]).astype(np.int32)


def minimize(
    expand: Callable[[np.ndarray, np.ndarray], Expansion],
    start: np.ndarray,
    wanted: np.ndarray,
    rows: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levenberg and Marquardt's steps, until a whole one is within the noise of so many `rows`.

    Args:
        expand: Takes all the points, shape `(fits, p)`, and the indices of those to expand at.
        start: The first points.
        wanted: Which fits to solve.
        rows: The size of each sample.

    Returns:
        The points, their Hessians, and which lie by a minimum whose curvature is steady.
    """
    (count, p), going = start.shape, np.flatnonzero(wanted)
    theta, ahead, hessians = start.copy(), start.copy(), np.zeros((count, p, p))
    solved, damping, foreseen = np.zeros(count, bool), np.ones(count), np.zeros(count)
    kept: dict[int, Expansion] = {}

    def advance(fit: int, new: Expansion) -> bool:
        """Takes or rejects the step to `ahead`, chooses the next, and says whether to go on."""
        old, sound = kept.get(fit), all(np.isfinite(part).all() for part in new)
        gain = 1.0 if old is None else (old.value - new.value) / foreseen[fit]
        if accepted := sound and gain > 1e-3:
            theta[fit], hessians[fit], kept[fit] = ahead[fit], new.hessian, new
            if old is not None and not damping[fit]:
                solved[fit] = linalg.are_within(old.hessian, new.hessian, _STEADY)
        if solved[fit] or fit not in kept:
            return False
        _, size, gradient, hessian = kept[fit]
        step = -linalg.solve_positive(hessian, gradient)
        if accepted and -gradient @ step <= p * size / rows:
            damping[fit] = 0
        else:
            factor = 4 if not accepted else 0.1 if gain > 0.75 and old is not None else 1
            step, damping[fit] = _damped(gradient, hessian, factor * damping[fit])
        ahead[fit], foreseen[fit] = theta[fit] + step, -step @ (gradient + hessian @ step / 2)
        return bool(foreseen[fit] > 0)

    for _ in range(_MAX_STEPS):
        if len(going):
            each = zip(going.tolist(), *expand(ahead, going), strict=True)
            going = going[[advance(fit, Expansion(*parts)) for fit, *parts in each]]
    return theta, hessians, solved


def _damped(gradient: np.ndarray, hessian: np.ndarray, damping: float) -> tuple[Array, float]:
    """The step at the least damping, from this one, that leaves the Hessian positive definite."""
    diagonal, damping = np.abs(hessian.diagonal()), max(damping, _LEAST_DAMPING)
    scale = np.diag(np.where(diagonal > 0, diagonal, np.abs(gradient) + (gradient == 0)))
    while damping < _MOST_DAMPING and not linalg.is_positive_definite(
        hessian + damping * scale / 2
    ):
        damping *= 4
    return -linalg.solve_positive(hessian + damping * scale, gradient), damping
