"""Maximises the evidence over the spans' covariances, any of which may end up singular.

Fellner-Schall steps get near. Newton's method, with the average information, then finishes in the
covariances' triangular roots, in which a boundary is an ordinary minimum.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from jaxml._core.status import Status
from jaxml.solvers._evidence.criterion import Criterion, Point

# Variances, as multiples of the least that the data could resolve: the least that is tried, and the
# largest that counts as 0.
_FLOOR, _NOTHING = 1e-8, 1e-4
_ROUGH_STEPS, _MOST_STEPS = 8, 200
# The most that one Fellner-Schall step changes a variance by.
_LARGEST_RATIO = 100
# Newton's method takes over once such steps change no standard deviation by this share.
_NEAR = 0.3
# Twice the gain in log-evidence that may be left: at the end, and if rounding stops the search.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-6, 1e-3


def _power(
    matrix: np.ndarray, exponent: float, low: float = 1e-300, high: float = np.inf
) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    return axes * abs(values).clip(low, high)[None] ** exponent @ axes.T


class Search:
    """`units` hold, for each span, the root of the least covariance that its rows could resolve."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion, self.units, self.starts = criterion, [], []
        for index in criterion.columns.indices:
            blocks = criterion.first.gram.diagonal_blocks(index)
            total = blocks.sum(axis=0)
            size = np.sqrt(np.where(total.diagonal() > 0, total.diagonal(), 1))
            white = _power(np.nan_to_num(total / np.outer(size, size)), -0.5, 1e-10) / size[:, None]
            sizes = abs(np.einsum("ai,lab,bi->l", white, blocks, white)) / len(white)
            sizes = sizes[sizes > 1e-12 * sizes.max()] if sizes.max() > 0 else np.ones(1)
            self.units.append(white / np.sqrt(sizes.max()))
            self.starts.append(white / np.sqrt(np.median(sizes)))

    def axes(self, span: int, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A covariance's principal axes in the user's units, and its variances in falling order."""
        left, roots, _ = np.linalg.svd(np.linalg.solve(self.units[span], factor))
        return self.units[span] @ left, roots**2

    def covariance(self, span: int, factor: np.ndarray) -> tuple[np.ndarray, int]:
        """Without the variances that count as 0, and its rank."""
        axes, variances = self.axes(span, factor)
        kept = variances > _NOTHING
        return axes * (kept * variances)[None] @ axes.T, int(kept.sum())

    def run(self) -> tuple[Point, int]:
        """The best point, with its status, and the number of steps."""
        criterion = self.criterion
        point = criterion.at(self.starts, criterion.first, rough=True)
        for _ in range(_ROUGH_STEPS):
            if point.status or not np.isfinite(point.value):
                break
            pairs = criterion.balance(point, exact=False)
            ratios = [_ratio(*pair) for pair in pairs]
            roots = [_power(ratio, 0.5, 1 / _LARGEST_RATIO, _LARGEST_RATIO) for ratio in ratios]
            gain = sum(
                np.vdot(s - e, r - np.eye(len(r))) for (e, s), r in zip(pairs, roots, strict=True)
            )
            point = self._moved(point, roots, rough=True)
            if gain < 0.1 or all(abs(root - np.eye(len(root))).max() < _NEAR for root in roots):
                break
        if not criterion.constant:
            point = criterion.at(point.factors, point.expansion)
        for steps in range(_MOST_STEPS):
            if point.status or not np.isfinite(point.value):
                return point._replace(status=Status.NO_OPTIMUM), steps
            ahead = self._step(point)
            if isinstance(ahead, Status):
                return point._replace(status=ahead), steps
            point = ahead
        return point._replace(status=Status.STEP_LIMIT), _MOST_STEPS

    def _step(self, point: Point) -> Point | Status:
        pairs = self.criterion.balance(point, exact=True)
        moves, decrement = self._newton(
            point, [(expected - found) / 2 for expected, found in pairs]
        )
        if decrement > _TOLERANCE:
            inexact = not self.criterion.constant and decrement > _LOOSE_TOLERANCE
            slack = 1e-12 * abs(point.value) + 1e-5 * inexact
            for halvings in range(12):
                ahead = self._moved(point, [np.eye(len(m)) + m / 2**halvings for m in moves])
                if not ahead.status and ahead.value < point.value + slack * (not halvings):
                    return ahead
            return Status.CONVERGED if decrement < _LOOSE_TOLERANCE else Status.STALLED
        # A variance near 0 has no slope in its root, even where the evidence would have it grow.
        roots = []
        for expected, found in pairs:
            ratios, axes = np.linalg.eigh(_ratio(expected, found))
            grows = (ratios > 1.01) & (np.diag(axes.T @ expected @ axes) < 0.01)
            roots.append(
                axes * np.where(grows, 10, 1)[None] @ axes.T if grows.any() else np.eye(len(axes))
            )
        if all((root == np.eye(len(root))).all() for root in roots):
            return Status.CONVERGED
        ahead = self._moved(point, roots)
        return ahead if ahead.value < point.value + 1e-5 else Status.CONVERGED

    def _newton(self, point: Point, slopes: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
        """Each factor's step, as the triangle that is added to the identity, and the decrement."""
        entries, bends = [], []
        for span, (factor, slope) in enumerate(zip(point.factors, slopes, strict=True)):
            held = (self.axes(span, factor)[1] < 2 * _FLOOR) & (slope.diagonal() > 0)
            own = [(a, b) for a, b in zip(*np.tril_indices(len(slope)), strict=True) if not held[b]]
            rows, columns = np.array(own, int).reshape(-1, 2).T
            bend = 2 * slope[np.ix_(rows, rows)] * (columns[:, None] == columns[None])
            size = np.sqrt(abs(bend.diagonal())) + 1e-150
            bends.append(_power(bend / np.outer(size, size), 1) * np.outer(size, size))
            entries += [(span, a, b) for a, b in own]
        moves = [np.zeros_like(slope) for slope in slopes]
        if not entries:
            return moves, 0
        changes = []
        for span, a, b in entries:
            change = np.outer(*np.eye(len(slopes[span]))[[a, b]])
            changes.append((span, change + change.T))
        gradient = np.array([2 * slopes[span][a, b] for span, a, b in entries])
        hessian = self.criterion.information(point, changes) + scipy.linalg.block_diag(*bends)
        size = np.sqrt(abs(hessian.diagonal())) + 1e-150
        step = -_power(hessian / np.outer(size, size), -1, 1e-8) @ (gradient / size) / size
        for (span, a, b), value in zip(entries, step, strict=True):
            moves[span][a, b] = value
        return moves, -gradient @ step

    def _moved(self, point: Point, roots: Sequence[np.ndarray], rough: bool = False) -> Point:
        factors = []
        for span, (factor, root) in enumerate(zip(point.factors, roots, strict=True)):
            axes, variances = self.axes(span, factor @ root)
            factors.append(axes * np.sqrt(np.maximum(variances, _FLOOR))[None])
        return self.criterion.at(factors, point.expansion, rough)


def _ratio(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The factor by which Fellner and Schall would multiply a covariance."""
    root = _power(expected, -0.5, 1e-14)
    return root @ found @ root
