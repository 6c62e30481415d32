"""The Hessian at a fit, and all that follows from it."""

from typing import Generic, NamedTuple, TypeVar

import chex
import jax
import numpy as np

from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math import linalg
from jaxml._math.arrays import Array, Flag, namespace, portable, stop_gradient
from jaxml._math.row_passes import row_sum, row_sum_and_map
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._objective.hessians import Curvature
from jaxml._objective.linear import RowGradients
from jaxml._runtime.precision import exact_matmul
from jaxml.inference._bindings import Bindings
from jaxml.inference._density import Density, Derivatives, Theta, raveled
from jaxml.inference._inverse import Inverse, NullSpace, invert
from jaxml.inference._span import Span

# How far, in standard errors, a fit may be from the mode.
_NEAR = 0.1
# Where the objective meets a bound as the distance to the power `p`, Newton's step in the logarithm
# of that distance is `1 / p`, however flat it has become. At a mode inside, the step vanishes.
_SLIDE = 0.1
MOST_PARAMETERS = 5000

T = TypeVar("T")


class Estimates(NamedTuple):
    """The numbers behind a `Laplace`. It and `Density` describe the other fields.

    Least squares keeps the matrices and the null space of one target alone, at a scale of 1, for
    all its `copies`. `whole` gives those of all the targets.

    Attributes:
        jacobian: The derivative of the user's parameters in working ones.
        working_cov: Finite, but meaningless for anything that `null_space` moves.
        determined: Which of the user's parameters have an error.
        loss: The weighted sum of the losses, at a dispersion of 1.
        targets: Sums that tell one set of targets and weights from another.
    """

    jacobian: Array
    working_cov: Array
    scale: Array
    df: Array
    n: Array
    size: Array
    log_likelihood: Array
    log_evidence: Array
    determined: Array
    null_space: NullSpace
    constants: Array | None
    loss: Array
    penalty: Array
    targets: Array
    deviances: Array | None

    @property
    def copies(self) -> int:
        """How many targets share the matrices."""
        return self.determined.size // len(self.jacobian)

    def first(self) -> "Estimates":
        """Those of one of the `copies`, at a scale of 1."""
        return self._replace(determined=self.determined[:: self.copies])

    def for_each(self, variances: Array) -> Array:
        """Variances from the `first`, with a last axis for the `copies` if there are several."""
        scale = self.scale.reshape(*[1] * variances.ndim, -1)
        return variances if self.copies == 1 else variances[..., None] * scale**2

    def whole(self) -> "Estimates":
        """With matrices over all the targets."""
        if (copies := self.copies) == 1:
            return self
        if (size := self.determined.size) > MOST_PARAMETERS:
            raise ValueError(
                f"This needs the covariance of all {size} parameters, and the limit is "
                f"{MOST_PARAMETERS}. Fit fewer targets at once."
            )
        xp, each = namespace(self), np.eye(copies, dtype=self.jacobian.dtype)
        basis, unit = self.null_space
        return self._replace(
            jacobian=xp.kron(self.jacobian, each),
            working_cov=xp.kron(self.working_cov, xp.diag(self.scale**2)),
            null_space=NullSpace(xp.kron(basis, each), unit.repeat(copies)),
        )

    @exact_matmul
    @np.errstate(all="ignore")
    def covariance(self) -> Array:
        """The covariance of the user's parameters."""
        return linalg.sparse_product(self.jacobian, self.mixed_covariance().T)

    def mixed_covariance(self) -> Array:
        """The covariance of the user's parameters with the working ones."""
        return linalg.sparse_product(self.jacobian, self.working_cov)

    @exact_matmul
    @np.errstate(all="ignore")
    def variances(self) -> Array:
        """The diagonal of the `whole` covariance."""
        return self.for_each(linalg.sandwiched_diagonal(self.jacobian, self.working_cov)).ravel()

    def without_errors(self) -> Array:
        """The numbers that lack an error for another reason than collinearity."""
        return ~self.determined & ~self.null_space.moves(self.jacobian.T)


class Soundness(NamedTuple, Generic[T]):
    """A flag or a message for each condition of the approximation, in the order of reporting."""

    same_data: T
    smooth: T
    interior: T
    regular: T
    spare_rows: T
    stationary: T


class Expansion(NamedTuple):
    """The result of `expand`.

    `inverse` is the inverse Hessian, and `prior` the penalty's Hessian. The rows' `scores` and
    `leverages` are for sandwich errors, and the `span` for a likelihood ratio test.
    """

    estimates: Estimates
    soundness: Soundness[Flag]
    inverse: Array
    prior: Array
    scores: RowGradients | None
    leverages: Array | None
    span: Span | None


class _Totals(NamedTuple):
    """Weighted sums over the rows. `magnitude` is of the losses' sizes."""

    n: Array
    loss: Array
    magnitude: Array
    objective: Derivatives
    pearson: Array | None
    targets: Array
    deviances: Array | None


def _on_edge(inverse: Inverse, objective: Derivatives, unit: Array) -> Array:
    """Which coordinates, if they are logarithms or log-odds, stand for a value on its bound."""
    xp = namespace(objective)
    variance, slope = xp.abs(inverse.matrix.diagonal()), xp.abs(objective.gradient)
    step = xp.fmax(abs(inverse.matrix @ objective.gradient), slope * variance)
    sliding = (step > _SLIDE) | (slope > _SLIDE * xp.abs(objective.hessian.diagonal()))
    # So near to the bound, in standard errors, that the gradient is all rounding.
    return sliding | (xp.finfo(slope.dtype).eps * variance * unit > 1)


@portable(static=("expected", "pearson", "sandwich"))
@exact_matmul
def expand(
    bindings: Bindings,
    reported: Array,
    scale: Array,
    rank: Array | None,
    expected: bool,
    pearson: bool,
    sandwich: str | None,
) -> Expansion:
    """Expands the objective about the parameters that the model was bound with.

    The fit `reported` its objective, and maybe its `rank`. With `pearson`, the noise's `scale` is
    estimated. With `expected`, Fisher's information replaces the loss's Hessian.
    """
    density = bindings.density()
    density = density.at(density.start, once=not sandwich)
    theta, likelihood = density.coordinates(density.start), density.likelihood
    point, copies = raveled(theta), density.copies
    constrained = raveled(density.constrained(theta))[::copies]
    totals, (losses, curvature) = _over_rows(density, theta, expected, pearson)
    xp, penalty = namespace(point), density.penalty(theta)
    n, loss, objective, magnitude = totals.n, totals.loss, totals.objective, totals.magnitude
    magnitude = magnitude + xp.abs(penalty)
    chex.assert_shape([objective.hessian, objective.prior], (point.size // copies,) * 2)
    idle, unused = density.idle(theta, objective, magnitude)
    first = objective._replace(gradient=objective.gradient[::copies])
    inverse = invert(first, point[::copies], ~idle[::copies], density.nullity(rank), density.levels)

    # A prior leaves fewer parameters to the data: the trace of the hat matrix.
    size = copies * (inverse.rank.astype(point.dtype) - xp.vdot(inverse.matrix, objective.prior))
    df = n - size / scale.size
    # Survey weights are in any units, and say nothing of a row's variance.
    sampled = likelihood.weight_kind == "sampling"
    typical = totals.targets[0] * likelihood.per_row / n if sampled else 1
    if totals.pearson is not None:
        scale = xp.sqrt(totals.pearson / (typical * df))
    spread = raveled([xp.broadcast_to(scale, array.shape) for array in theta])
    volume = (
        xp.where(idle, 0, HALF_LOG_TWO_PI + xp.log(spread)).sum() - copies * inverse.log_det / 2
    )
    log_likelihood = _log_likelihood(density, losses, scale)
    log_prior = density.log_prior(theta, scale) + density.log_jacobian(theta)
    log_evidence = log_likelihood + log_prior + volume
    if pearson and likelihood.noise == "normal":
        log_likelihood = _log_likelihood(density, losses, scale * xp.sqrt(df / n))
    jacobian = density.jacobian(theta)
    estimates = Estimates(
        jacobian=jacobian,
        working_cov=inverse.matrix if copies > 1 else inverse.matrix * xp.outer(spread, spread),
        scale=scale,
        df=df,
        n=n,
        size=size,
        log_likelihood=log_likelihood,
        log_evidence=log_evidence,
        determined=~(inverse.null_space.moves(jacobian.T).repeat(copies) | density.undetermined()),
        null_space=inverse.null_space,
        constants=density.constants,
        loss=loss,
        penalty=penalty,
        targets=totals.targets,
        deviances=totals.deviances,
    )

    errors = (
        objective.hessian.diagonal().repeat(copies) * (100 * np.finfo(point.dtype).eps * point) ** 2
    )
    rounding = errors.sum()
    gap = loss + penalty - likelihood.factor * reported
    # A loss that is not known to be a likelihood has units of its own: a typical row's loss.
    row_loss = magnitude / n
    unit = row_loss if likelihood.noise in ("none", "unknown") else typical * scale.max() ** 2
    bounded = is_traced(constrained) or constrained.any()
    sliding = _on_edge(inverse, first, xp.minimum(unit, row_loss)) if bounded else False
    edge = xp.where(idle[::copies], xp.logical_not(unused), sliding)
    stationary = inverse.decrement <= _NEAR**2 * unit + rounding
    if (targets := scale.size) > 1:  # Each is held to its own units.
        slopes = xp.where(idle, 0, objective.gradient).reshape(-1, copies)
        falls = (slopes * (inverse.matrix @ slopes) - errors.reshape(-1, copies)).reshape(
            -1, targets
        )
        stationary = ~(falls.sum(axis=0) > _NEAR**2 * typical * scale**2).any()
    soundness: Soundness[Flag] = Soundness(
        same_data=~(abs(gap) > magnitude / 50 + abs(rounding)),
        smooth=~density.has_kink(theta),
        interior=~(constrained & edge).any() & xp.isfinite(point).all(),
        regular=inverse.regular & unused & ~(constrained & inverse.entangled).any(),
        spare_rows=(df > 1e-3) | (not pearson),
        stationary=stationary,
    )
    scores, levered = density.scores(theta) if sandwich else None, sandwich in ("HC2", "HC3")
    leverages = density.leverages(curvature, inverse.matrix) if levered else None
    testable = not sandwich and (is_traced(penalty) or penalty == 0)
    span = density.span(curvature, inverse.matrix) if testable else None
    return Expansion(estimates, soundness, inverse.matrix, objective.prior, scores, leverages, span)


@row_sum_and_map
def _over_rows(
    density: Density, theta: Theta, expected: bool, pearson: bool
) -> tuple[_Totals, tuple[Array, Curvature | None]]:
    """The sums that need no inverse Hessian, and then each row's loss and curvature."""
    losses, weight = density.losses(theta), density.data.weight
    chex.assert_shape(losses, (len(weight), *density.likelihood.scale_shape))
    objective = density.derivatives(theta, expected)
    totals = _Totals(
        n=density.n,
        loss=(weight @ losses).sum(),
        magnitude=(weight @ abs(losses)).sum(),
        objective=objective._replace(curvature=None),
        pearson=weight @ density.pearson(theta, losses) if pearson else None,
        targets=_moments(density.data),
        deviances=density.deviances(losses),
    )
    return totals, (losses, objective.curvature)


@row_sum
def _log_likelihood(density: Density, losses: Array, scale: Array) -> Array:
    return density.log_likelihoods(losses, scale).sum()


def _moments(data: Data) -> Array:
    """The total weight, and the weighted sums of the targets' sizes and of their roots."""
    xp, (y, weight) = namespace(data), stop_gradient((data.y, data.weight))
    columns = [abs(a.astype(weight.dtype)).reshape(len(a), -1) for a in jax.tree.leaves(y)]
    sizes = xp.where(weight > 0, sum(column.sum(axis=1) for column in columns), 0)
    return xp.stack([weight.sum(), weight @ sizes, weight @ xp.sqrt(sizes)])
