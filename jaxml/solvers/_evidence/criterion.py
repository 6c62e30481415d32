"""Laplace's approximation to the negative log-evidence, with all the coefficients integrated.

A symmetric `change` turns a span's covariance into `factor @ (I + change) @ factor.T`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jaxml._core.status import Status
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, Numeric, namespace, portable
from jaxml._math.rows import sum_blocks
from jaxml._math.special import stirling_error
from jaxml._objective.hessians import BLOCK_FLOATS, Curvature, quadratic_forms
from jaxml._objective.model import PenalizedLoss
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import host
from jaxml.families._family import Family
from jaxml.penalties._effects import Span, covered
from jaxml.solvers._evidence.system import Columns, Factorised, Gram

DISPERSED = "normal", "gamma", "quasi"
_MOST_STEPS = 60
# A Newton step that moves no linear predictor by more than this leaves the Hessian as it is.
_STILL = 1e-5
# The change in the linear predictor over which a Hessian is differenced.
_NUDGE = 1e-5
# The least eigenvalue, at a unit diagonal, of terms that are not collinear.
COLLINEAR = 1e-12


class Expansion(NamedTuple):
    """The weighted loss about some coefficients."""

    coef: np.ndarray
    z: np.ndarray
    loss: float
    gradient: np.ndarray
    gram: Gram


class Point(NamedTuple):
    """The mode at some strengths. `draws` are each span's coefficients in its prior's units."""

    factors: Sequence[np.ndarray]
    expansion: Expansion
    hessian: Factorised
    draws: list[np.ndarray]
    dispersion: float
    value: float
    status: Status


@portable
def _at(family: Family, z: Array, y: Array) -> tuple[Array, Array, Curvature]:
    return family.loss(z, y), family.slope(z, y), Curvature.of(family, z, y)


class Criterion:
    """For rows that all have weight, in float64.

    Attributes:
        first: The expansion about the intercept alone.
        nullity: How many combinations of one output's fixed terms nothing determines.
        freedom: The observations, less the coefficients that have no prior.
    """

    def __init__(self, model: PenalizedLoss, data: Data, spans: Sequence[Span]) -> None:
        self.columns = columns = Columns(model, data, spans)
        self.design, self.rows, self.noise = data.x, columns.rows, model.family.noise
        self.family, self.gain = model.family_on(self.rows.y, data.weight), model.family.loss_factor
        self.constant = model.family.least_squares
        coef, p = np.zeros(columns.size), columns.shape[1]
        coef[: len(columns.live) : p] = self.rows.start(model, data.weight)
        self.first = self.expanded(coef, None)
        flat = (
            columns.live[:p]
            & np.r_[True, ~covered(spans, columns.width, lines=False)[columns.terms]]
        )
        block = np.ix_(flat, flat)
        own, prior = self.first.gram.rest[block], columns.fixed[block].toarray()
        self.nullity = nullity(own + prior)
        self.n = float(data.weight.sum())
        self.freedom = self.n - (nullity(prior) - self.nullity)
        singular = self.nullity or model.family.shift_invariant
        self.damping = (
            1e-9
            * singular
            * np.tile(np.r_[flat], columns.shape[0])
            * self.first.gram.rest.diagonal()
        )

    def squares(self) -> np.ndarray:
        """The mean square of each of the user's terms."""
        x, weight = self.design, self.rows.weight
        return sum_blocks(
            lambda block: x.rows(block.take).squares(block.weigh(weight)[:, None])[:, 0] / self.n,
            len(weight),
            max(x.shape[1], BLOCK_FLOATS // x.per_row),
        )

    def expanded(self, coef: np.ndarray, near: Expansion | None) -> Expansion:
        """Least squares keeps the Hessian of an expansion that is `near`."""
        z = self.columns.times(coef) + self.rows.offset
        losses, slopes, curvature = self._at(z)
        gram = near.gram if near and self.constant else self.columns.gram(curvature)
        loss = float((losses @ self.rows.weight).sum())
        return Expansion(coef, z, loss, self.columns.transpose_times(slopes), gram)

    def at(self, factors: Sequence[np.ndarray], here: Expansion, rough: bool = False) -> Point:
        """By Newton's method from an expansion. If `rough`, by one step."""
        columns, status, left = self.columns, Status.NO_OPTIMUM, 0 * here.coef
        for _ in range(_MOST_STEPS):
            hessian = Factorised(columns, factors, here.gram, self.damping)
            if np.isnan(hessian.log_det) and not self.family.convex:
                curvature = Curvature(np.abs(self._at(here.z)[2].diagonal))
                hessian = Factorised(columns, factors, columns.gram(curvature), self.damping)
            draws, objective = self._penalised(here, factors)
            slope = here.gradient.copy()
            slope[: len(columns.live)] += columns.fixed @ here.coef[: len(columns.live)]
            slope = hessian.moved(slope, transpose=True)
            for index, own in zip(columns.indices, draws, strict=True):
                slope[index] += own
            step = -hessian.moved(hessian.solve(slope[:, None])[:, 0])
            if not np.isfinite(step).all():
                break
            if not self.constant and abs(columns.times(step)).max() < _STILL * self._reach(here):
                status, left = Status.CONVERGED, step
                break
            for halvings in range(40):
                ahead = self.expanded(here.coef + step / 2**halvings, here)
                if self._penalised(ahead, factors)[1] <= objective + 1e-12 * abs(objective):
                    here = ahead
                    break
            if rough or self.constant:
                status = Status.CONVERGED
                break
        # Under a prior of almost no variance, a step that moves no row may still move the draws.
        mode = here._replace(coef=here.coef + left, loss=here.loss + here.gradient @ left)
        draws, objective = self._penalised(mode, factors)
        dispersion, value = self._profiled(self.gain * objective)
        value += hessian.log_det / 2
        return Point(factors, here, hessian, draws, dispersion / self.gain, value, status)

    def balance(self, point: Point, exact: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each span, the squares of its draws that the prior expects, and those that it gets.

        Half their difference is the gradient in a change of its covariance. Unless `exact`, it
        ignores that the Hessian of the loss moves with the mode.
        """
        pairs, inverse = [], point.hessian.inverse
        drift = self._drift(point) if exact and not self.constant else None
        for index, draws in zip(self.columns.indices, point.draws, strict=True):
            identity = np.eye(width := index.shape[1])
            expected = (identity[None] - inverse.diagonal_blocks(index)).sum(axis=0)
            found = draws.T @ draws / point.dispersion
            if drift is not None:
                for a, b in zip(*np.tril_indices(width), strict=True):
                    change, push = np.outer(identity[a], identity[b]), np.zeros(self.columns.size)
                    push[index] = draws @ (change + change.T) / 2
                    found[a, b] = found[b, a] = found[a, b] - drift(push)
            pairs.append((expected, found))
        return pairs

    def information(self, point: Point, changes: Sequence[tuple[int, np.ndarray]]) -> np.ndarray:
        """The average information of some spans' changes, which stands in for the Hessian."""
        moves = np.zeros((self.columns.size, len(changes)))
        for column, (span, change) in enumerate(changes):
            moves[self.columns.indices[span], column] = point.draws[span] @ change
        matrix = moves.T @ (moves - point.hessian.solve(moves)) / (2 * point.dispersion)
        if self.noise not in DISPERSED:
            return matrix
        falls = (
            np.array([np.vdot(point.draws[s] @ c, point.draws[s]) for s, c in changes])
            / point.dispersion
        )
        return matrix - np.outer(falls, falls) / (2 * self.freedom)

    def _drift(self, point: Point) -> Callable[[np.ndarray], float]:
        """The slope of the log-determinant, as the prior's pull on the draws eases by a push.

        Each push takes a Gram matrix, unless one pass for the rows' leverages can serve them all.
        """
        hessian, here, columns = point.hessian, point.expansion, self.columns
        if columns.has_leverages:
            nudge = _NUDGE * self._reach(here)
            ahead, behind = (self._at(here.z + side * nudge)[2].diagonal for side in (1, -1))
            inverse = hessian.change @ hessian.inverse.rest @ hessian.change.T
            leverages = quadratic_forms(self.rows.design, inverse)
            gradient = columns.transpose_times(leverages[None] * (ahead - behind) / (2 * nudge))
            return hessian.solve(hessian.moved(gradient, transpose=True)[:, None])[:, 0].dot

        def along(push: np.ndarray) -> float:
            move = columns.times(hessian.moved(hessian.solve(push[:, None])[:, 0]))
            if not (size := abs(move).max() / _NUDGE):
                return 0
            ahead = columns.gram(self._at(here.z + move / size)[2])
            change = Gram(*(a - b for a, b in zip(ahead, here.gram, strict=True)))
            return size * hessian.inverse.dot(hessian.rotated(change))

        return along

    def _reach(self, here: Expansion) -> float:
        """The scale of the linear predictor."""
        return 1 if self.family.log_scale or self.family.convex else np.ptp(here.z) or 1

    def _at(self, z: np.ndarray) -> tuple[Array, Array, Curvature]:
        arrays = self.family, z, self.rows.y
        return host(_at(*(arrays if self.family.portable else to_device(arrays))))

    def _penalised(
        self, here: Expansion, factors: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], float]:
        """The draws and the objective."""
        pairs, rest = (
            zip(self.columns.indices, factors, strict=True),
            here.coef[: len(self.columns.live)],
        )
        draws = [here.coef[index] @ np.linalg.inv(factor).T for index, factor in pairs]
        squares = rest @ self.columns.fixed @ rest + sum(np.vdot(own, own) for own in draws)
        return draws, here.loss + squares / 2

    def _profiled(self, objective: float) -> tuple[float, float]:
        """The best dispersion, and the terms of the criterion in it."""
        if self.noise not in DISPERSED:
            return 1.0, objective

        def value(log: float) -> float:
            return float(dispersed(self.noise, objective, np.array(log), self.n, self.freedom))

        log = np.log(2 * objective / self.freedom)
        if self.noise == "gamma" and np.isfinite(log):
            log = scipy.optimize.fminbound(value, log - 5, log + 1, xtol=1e-9)
        return np.exp(log), value(log)


def dispersed(noise: str, objective: Numeric, log: Array, n: Numeric, freedom: Numeric) -> Array:
    """The terms of the criterion in the dispersion, at its logarithm."""
    precision = namespace(log).exp(-log)
    beyond = n * stirling_error(precision[None])[0] if noise == "gamma" else 0
    return objective * precision + freedom * log / 2 + beyond


def degrees_of_freedom(
    span: Span, family: Family, draws: Array, shrinkage: Array
) -> tuple[Array, Array]:
    """A span's effective and reference degrees of freedom, from those of its `draws`.

    A smooth's need its block of the inverse Hessian, which is its `shrinkage`.
    """
    if not span.smooth:
        return draws, draws
    lines = family.outputs - family.shift_invariant
    return lines + draws, lines + len(shrinkage) - (shrinkage**2).sum()


def nullity(matrix: Array) -> int:
    """In how many directions a symmetric matrix is flat, whatever its terms' units."""
    unit = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    values = np.linalg.eigvalsh(np.nan_to_num(matrix / np.outer(unit, unit)))
    return int((abs(values) < COLLINEAR * len(values)).sum())
