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
    (n, p), y = rows.design.shape, rows.y if model.family.least_squares else rows.y[:0]
    method = _wide if p - 1 > n and not model.penalty.blocks() else _tall
    method = method if rows.design.can_be_dense else _from_gram
    eps = float(np.finfo(np.float32).eps) if model.widened else eps
    return method(model, rows._replace(y=y.astype(rows.weight.dtype)), scaling, eps)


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


def _from_gram(model: PenalizedLoss, rows: Rows, scaling: Scaling, eps: float) -> Whitener:
    """A Gram matrix tells a combination of columns from 0 with half the digits that QR would."""
    design, targets, share = rows.design, rows.y.T, rows.weight
    xp, gram = namespace(share), design.gram(share)
    cross = design.transpose_times(share[:, None] * targets).T
    floor = max(100 * len(gram) ** 0.5 * float(np.finfo(share.dtype).eps), (10 * eps) ** 2)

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
        whitened, fitted = design.transformed(to_theta), cross @ to_theta
        to_theta = _least_norm(model, scaling, to_theta, directions, live)
        return Basis(whitened, to_theta, root.T @ root, live, (~live).sum(), fitted)

    return basis


def _tall(model: PenalizedLoss, rows: Rows, scaling: Scaling, eps: float) -> Whitener:
    design, targets, share = rows.design.dense(), rows.y.T, rows.weight
    xp, p = namespace(share), design.shape[1]
    factor = _triangle(xp.sqrt(share)[:, None] * xp.hstack([design, targets]))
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
        live = singular > _noise(eps, len(share), p) * singular[0] + xp.abs(right) @ axes.errors
        live &= (singular > noise) | (ridge > 0).any()
        directions = xp.where(free[:, None], whole, 0)
        stretch = xp.where(live, 1 / singular, 0)[None]
        to_theta = directions * stretch
        whitened = Dense(design @ to_theta)
        # Columns that are held at 0 have coordinates too, which need some curvature.
        root = xp.where(free[:, None], root[:, None] * to_theta, whole)
        root = xp.vstack([root, axes.root @ along * stretch])
        to_theta = _least_norm(model, scaling, to_theta, directions, live)
        fitted = xp.where(live[None], factor[:, p:].T @ left[: len(factor)], 0)
        return Basis(whitened, to_theta, root.T @ root, live, (~live).sum(), fitted)

    return basis


def _triangle(matrix: Array) -> Array:
    """The R of a QR factorisation. Rows on several devices are factorised where they lie."""
    factorise = functools.partial(linalg.qr, mode="r")
    if (mesh := devices.current(devices.ROWS)) is not None:
        split, outer = jax.P(devices.ROWS), jax.sharding.get_abstract_mesh()
        options: Any = {"mesh": outer if outer.manual_axes else mesh, "axis_names": {devices.ROWS}}
        options |= {"in_specs": split, "out_specs": split, "check_vma": False}
        matrix = jax.shard_map(factorise, **options)(matrix)
    return factorise(matrix)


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
    values, targets, share = rows.design.dense()[:, 1:], rows.y.T, rows.weight
    xp, (n, d) = namespace(values), values.shape
    metric = scaling.metric(model.standardize)
    drift = model.intercept * (share @ values)
    values = values - drift[None]

    alike = _are_alike(model, scaling) and not np.ndim(model.penalty.confines())

    def decompose(relative: Array, kept: Array) -> tuple[Array, ...]:
        stretch = xp.where(kept, relative**-0.5, 0)
        weighted = xp.sqrt(share)[:, None] * values * stretch[None]
        directions = stretch[:, None] * _row_space(weighted, None if alike else stretch)
        projected = values @ directions
        singular = xp.sqrt(share @ projected**2)
        # Each direction has its own level of rounding, which a far larger one does not raise.
        noise = _noise(eps, d, n) * xp.linalg.norm(directions, axis=0)
        live = singular > noise * max(1, d / n) ** 0.5
        return singular, live, xp.vstack([-drift @ directions, directions]), projected

    uniform = None if np.ndim(model.penalty.confines()) else decompose(metric, scaling.varies)

    def basis(ridge: Array, kept: Array | None, form: Array | None) -> Basis:
        kept = scaling.varies if kept is None else scaling.varies & kept
        level = xp.where(kept, ridge / metric, 0).max()
        floor = float(np.finfo(share.dtype).eps) ** 1.5
        relative = metric * xp.where(level > 0, xp.maximum(ridge / metric / level, floor), 1)
        singular, live, directions, projected = uniform or decompose(relative, kept)
        shrink = xp.where(live, (singular**2 + level) ** -0.5, 0)
        design = prepend_intercept(float(model.intercept), projected * shrink[None])
        to_theta = prepend_intercept(0, directions * shrink[None])
        to_theta = put(to_theta, (0, 0), float(model.intercept))
        penalty = xp.diag(prepend_intercept(0, level * shrink**2))
        deficiency = (level == 0) * (kept.sum() - live.sum())
        fitted = (share[:, None] * targets).T @ design
        live = prepend_intercept(model.intercept, live)
        return Basis(Dense(design), to_theta, penalty, live, deficiency, fitted)

    return basis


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
