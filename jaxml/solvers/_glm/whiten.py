"""Coordinates in which one fit's design and ridge together are perfectly conditioned.

They come from QR and SVD factors of the training rows, since a Gram matrix squares the condition
number. Only a design that is too large to be dense makes do with one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._data.designs import Dense, Design, prepend_intercept
from jaxml._data.scaling import Scaling
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace, put
from jaxml._math.row_passes import row_map, row_sum, row_sum_and_map
from jaxml._math.subsets import solve_subsets
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.rows import Rows
from jaxml._runtime import devices


class Basis(NamedTuple):
    """Working coefficients are `c @ to_theta.T` for coordinates `c` of shape `(outputs, r)`.

    Attributes:
        design: The design in these coordinates, shape `(n, r)`.
        to_theta: Shape `(p, r)`.
        ridge: The penalty's Hessian, shape `(r, r)`.
        live: Which coordinates the data or the penalty determine. The others stay 0.
        deficiency: How many combinations of the columns that vary are undetermined.
        least_squares: The coordinates that best fit the targets.
    """

    design: Design
    to_theta: Array
    ridge: Array
    live: Array
    deficiency: Array
    least_squares: Array


# From each coefficient's ridge, on the weights' scale, the columns to keep if not all, and the
# penalty's form if it has one.
Whitener = Callable[[Array, Array | None, Array | None], Basis]


def whitener(model: PenalizedLoss, rows: Rows, scaling: Scaling, eps: float) -> Whitener:
    """Does the work that all the models share on standardised rows whose weights sum to 1.

    `eps` is the relative rounding of the data as they were given.
    """
    n, p = rows.design.shape
    method = _wide if p - 1 > n and not model.penalty.blocks() else _tall
    method = method if rows.design.can_be_dense else _from_gram
    eps = float(np.finfo(np.float32).eps) if model.widened else eps
    if not model.family.least_squares:
        rows = rows._replace(y=np.zeros((0, n), rows.weight.dtype))
    return method(model, rows, scaling, eps)


def _free(model: PenalizedLoss, scaling: Scaling, kept: Array | None) -> Array:
    varies = scaling.varies if kept is None else scaling.varies & kept
    return prepend_intercept(model.intercept, varies)


class _Axes(NamedTuple):
    """Directions in which a quadratic form is diagonal, like a ridge.

    However stiff the form, those that it leaves free then keep their own scale.

    Attributes:
        vectors: The directions as columns, or None for the coordinates' own.
        root: Rows whose Gram matrix is the form in these directions.
        errors: The relative error of each direction that it leaves free, and 0 for the others.
    """

    vectors: Array | None
    root: Array
    errors: Array

    @staticmethod
    def of(model: PenalizedLoss, form: Array | None, free: Array) -> "_Axes":
        """For the `free` part of a form. A coordinate that it omits stays an axis."""
        xp, p = namespace(form, free), len(free)
        if form is None:
            return _Axes(None, xp.zeros((0, p), "float32"), xp.zeros(p, "float32"))
        eps = float(np.finfo(model.penalty.blocks()[0].matrix.dtype).eps)
        used = free & (form.diagonal() > 0)
        norm = xp.sqrt(xp.where(used, form.diagonal(), 1))
        # Distinct negative eigenvalues keep the omitted coordinates apart, and first.
        omitted = xp.diag(xp.where(used, 0, -1 - xp.arange(p, dtype=form.dtype) / p))
        values, vectors = linalg.eigh(form * xp.outer(used / norm, used / norm) + omitted)
        vectors = xp.where(values[None] < -0.5, xp.round(vectors), used[:, None] * vectors)
        vectors, null = vectors / norm[:, None], values <= 4 * eps * abs(values[-1])
        orthonormal = linalg.qr(vectors)[0] * (used[:, None] == (values[None] >= -0.5))
        root = xp.diag(xp.sqrt(xp.where(null, 0, values)))
        # Rounding turns an eigenvector by more, the nearer the next eigenvalue is.
        error = eps * abs(values[-1]) / xp.min(values, where=~null, initial=np.inf) / p**0.5
        errors = xp.where(null & (values >= -0.5), xp.minimum(error, 1e-3), 0)
        return _Axes(xp.where(null[None], orthonormal, vectors), root, errors)

    def turned(self, rows: Array) -> Array:
        """Rows that multiply the coefficients, as rows that multiply these directions."""
        return rows if self.vectors is None else rows @ self.vectors

    def sizes(self, sizes: Array) -> Array:
        """Each direction's size before anything cancels, from those of the coefficients.

        Scaled by what is left after, a direction that nothing determines would be all rounding.
        """
        if self.vectors is not None:
            xp = namespace(self, sizes)
            sizes = xp.hypot(sizes @ xp.abs(self.vectors), self.root.diagonal())
        return sizes + (sizes == 0)

    def coefficients(self, columns: Array) -> Array:
        """Combinations of these directions, as coefficients."""
        return columns if self.vectors is None else self.vectors @ columns


@row_sum
def _cross(rows: Rows) -> Array:
    """The weighted products of the targets with the design's columns."""
    return rows.design.transpose_times(rows.weight[:, None] * rows.y.T).T


def _from_gram(model: PenalizedLoss, rows: Rows, scaling: Scaling, eps: float) -> Whitener:
    """A Gram matrix tells a combination of columns from 0 with half the digits that QR would."""
    xp, gram, cross = namespace(rows), rows.gram(), _cross(rows)
    floor = max(100 * len(gram) ** 0.5 * float(np.finfo(gram.dtype).eps), (10 * eps) ** 2)

    def basis(ridge: Array, kept: Array | None, form: Array | None) -> Basis:
        free, ridge = _free(model, scaling, kept), prepend_intercept(0, ridge)
        axes = _Axes.of(model, form, free)
        matrix = gram * xp.outer(free, free) + xp.diag(xp.where(free, ridge, 1))
        norm = axes.sizes(xp.sqrt(matrix.diagonal()))
        if form is not None:
            matrix = axes.turned(axes.turned(matrix).T) + axes.root**2
        values, vectors = linalg.eigh(matrix / xp.outer(norm, norm))
        live = values > floor * values[-1]
        along, stretch = vectors / norm[:, None], xp.where(live, values**-0.5, 0)[None]
        whole = axes.coefficients(along)
        directions = xp.where(free[:, None], whole, 0)
        to_theta = directions * stretch
        root = xp.where(free[:, None], xp.sqrt(ridge)[:, None] * to_theta, whole)
        root = xp.vstack([root, axes.root @ along * stretch])
        whitened, fitted = rows.design.transformed(to_theta), cross @ to_theta
        to_theta = _least_norm(model, scaling, to_theta, directions, live)
        return Basis(whitened, to_theta, root.T @ root, live, (~live).sum(), fitted)

    return basis


def _tall(model: PenalizedLoss, rows: Rows, scaling: Scaling, eps: float) -> Whitener:
    xp, (n, p), (factor, dense) = namespace(rows), rows.design.shape, _triangle(rows)
    # A column far from 0 was rounded more coarsely, relative to its spread, before we saw it.
    rounding = xp.where(scaling.varies, eps * scaling.center / scaling.scale, 0)
    rounding = xp.abs(prepend_intercept(0, rounding))

    def basis(ridge: Array, kept: Array | None, form: Array | None) -> Basis:
        free = _free(model, scaling, kept)
        root, axes = xp.sqrt(prepend_intercept(0, ridge)), _Axes.of(model, form, free)
        stacked = xp.vstack([factor[:, :p] * free[None], xp.diag(xp.where(free, root, 1))])
        norm = axes.sizes(xp.linalg.norm(stacked, axis=0))
        stacked = xp.vstack([axes.turned(stacked), axes.root])
        left, singular, right = linalg.svd(stacked / norm[None])
        along = right.T / norm[:, None]
        whole = axes.coefficients(along)
        noise = xp.minimum(rounding @ xp.abs(whole), 1e-2)
        live = singular > _noise(eps, n, p) * singular[0] + xp.abs(right) @ axes.errors
        live &= (singular > noise) | (ridge > 0).any()
        directions = xp.where(free[:, None], whole, 0)
        stretch = xp.where(live, 1 / singular, 0)[None]
        to_theta = directions * stretch
        whitened = dense.transformed(to_theta).design
        # Columns that are held at 0 have coordinates too, which need some curvature.
        root = xp.where(free[:, None], root[:, None] * to_theta, whole)
        root = xp.vstack([root, axes.root @ along * stretch])
        to_theta = _least_norm(model, scaling, to_theta, directions, live)
        fitted = xp.where(live[None], factor[:, p:].T @ left[: len(factor)], 0)
        return Basis(whitened, to_theta, root.T @ root, live, (~live).sum(), fitted)

    return basis


@row_sum_and_map
def _triangle(rows: Rows) -> tuple[Array, Rows]:
    """The R of a QR factorisation of the design and the targets, and the rows made dense.

    Rows on several devices are factorised where they lie.
    """
    xp, design = namespace(rows), rows.design.dense()
    matrix = xp.sqrt(rows.weight)[:, None] * xp.hstack([design, rows.y.T])
    factorise = functools.partial(linalg.qr, mode="r")
    if (mesh := devices.current(devices.ROWS)) is not None:
        split, outer = jax.P(devices.ROWS), jax.sharding.get_abstract_mesh()
        options: Any = {"mesh": outer if outer.manual_axes else mesh, "axis_names": {devices.ROWS}}
        options |= {"in_specs": split, "out_specs": split, "check_vma": False}
        matrix = jax.shard_map(factorise, **options)(matrix)
    return factorise(matrix), rows._replace(design=Dense(design))


def _least_norm(
    model: PenalizedLoss, scaling: Scaling, to_theta: Array, directions: Array, live: Array
) -> Array:
    """Slides along the null directions to the solution with the least penalised norm."""
    if _are_alike(model, scaling):
        return to_theta
    xp, eps = namespace(directions), float(np.finfo(directions.dtype).eps)
    null = xp.where(~live[None] & (xp.abs(directions) > 100 * eps), directions, 0)
    metric = prepend_intercept(0, scaling.metric(model.standardize))
    weighted = xp.where(null != 0, metric[:, None] * null, 0)
    gram, slopes = null.T @ weighted, weighted.T @ to_theta
    ridge, free = 4 * len(gram) ** 0.5 * eps * gram.diagonal(), ~live & (gram.diagonal() > 0)
    solved = solve_subsets(gram[None], ridge[None], slopes.T[None], free[None])
    return to_theta - null @ solved[0].T


def _are_alike(model: PenalizedLoss, scaling: Scaling) -> bool:
    """Whether every working coefficient is penalised in the same units."""
    return model.standardize and not np.ndim(scaling.levels)


def _wide(model: PenalizedLoss, rows: Rows, scaling: Scaling, eps: float) -> Whitener:
    """The solution lies in the span of the rows, so `n` coordinates do in place of `d`."""
    xp, metric = namespace(rows), scaling.metric(model.standardize)
    (n, p), alike = rows.design.shape, _are_alike(model, scaling)
    alike = alike and not np.ndim(model.penalty.confines())

    def decompose(relative: Array, kept: Array) -> tuple[Array, Array, Array, Rows]:
        stretch = xp.where(kept, relative**-0.5, 0)
        (singular, directions), projected = _projected(rows, stretch, model.intercept, alike)
        # Each direction has its own level of rounding, which a far larger one does not raise.
        noise = _noise(eps, p - 1, n) * xp.linalg.norm(directions[1:], axis=0)
        return singular, singular > noise * max(1, (p - 1) / n) ** 0.5, directions, projected

    uniform = None if np.ndim(model.penalty.confines()) else decompose(metric, scaling.varies)

    def basis(ridge: Array, kept: Array | None, form: Array | None) -> Basis:
        kept = scaling.varies if kept is None else scaling.varies & kept
        level = xp.where(kept, ridge / metric, 0).max()
        floor = float(np.finfo(metric.dtype).eps) ** 1.5
        relative = metric * xp.where(level > 0, xp.maximum(ridge / metric / level, floor), 1)
        singular, live, directions, projected = uniform or decompose(relative, kept)
        shrink = xp.where(live, (singular**2 + level) ** -0.5, 0)
        whitened = _stretched(projected, prepend_intercept(float(model.intercept), shrink))
        to_theta = prepend_intercept(0, directions * shrink[None])
        to_theta = put(to_theta, (0, 0), float(model.intercept))
        penalty = xp.diag(prepend_intercept(0, level * shrink**2))
        deficiency = (level == 0) * (kept.sum() - live.sum())
        live = prepend_intercept(model.intercept, live)
        return Basis(whitened.design, to_theta, penalty, live, deficiency, _cross(whitened))

    return basis


@row_sum_and_map
def _projected(
    rows: Rows, stretch: Array, intercept: bool, alike: bool
) -> tuple[tuple[Array, Array], Rows]:
    """The stretched design's singular values and directions, and the rows along those."""
    xp, values, share = namespace(rows), rows.design.dense()[:, 1:], rows.weight
    drift = intercept * (share @ values)
    values = values - drift[None]
    weighted = xp.sqrt(share)[:, None] * values * stretch[None]
    directions = stretch[:, None] * _row_space(weighted, None if alike else stretch)
    projected = values @ directions
    axes = xp.sqrt(share @ projected**2), xp.vstack([-drift @ directions, directions])
    return axes, rows._replace(design=Dense(prepend_intercept(1, projected)))


@row_map
def _stretched(rows: Rows, factors: Array) -> Rows:
    return rows._replace(design=Dense(rows.design.dense() * factors[None]))


def _row_space(matrix: Array, sizes: Array | None) -> Array:
    """The right singular vectors of a wide matrix, given its columns' `sizes` if they differ.

    An SVD would spread the rounding of the largest column over all. With the columns sorted, QR
    first confines each to the leading rows, and from there its rounding stays with it.
    """
    xp = namespace(matrix)
    if sizes is None:
        return linalg.svd(matrix.T)[0]
    order = xp.argsort(-sizes)
    span, triangle = linalg.qr(linalg.qr(matrix[:, order], mode="r").T)
    return (span @ linalg.svd(triangle)[0])[xp.argsort(order)]


def _noise(eps: float, long: int, short: int) -> float:
    """The singular value, relative to the largest, that rounding alone can produce."""
    return eps * 2 * (short**0.5 + long**0.25)
