"""A ridge's held-out predictions for every penalty and target, with no coefficients formed.

In the eigenvectors of a fold's Gram matrix, a ridge only shrinks each coordinate. So one
decomposition, of the columns' products or of the rows' if those are fewer, serves all the fits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._data.designs import Design
from jaxml._data.folds import Blocks
from jaxml._data.rows import Data
from jaxml._math import linalg
from jaxml._math.arrays import Array, Flag, namespace, on_host, portable, while_loop
from jaxml._math.rows import take_rows
from jaxml._objective.model import PenalizedLoss
from jaxml._programs import memory
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import host, take
from jaxml.penalties._norms import L2
from jaxml.solvers._glm.leave_one_out import effects_of
from jaxml.solvers._glm.problem import FitResults, Problems
from jaxml.solvers._glm.single import Fold, widened

# A model's predictions, as `(blocks, rows, targets)`, and the folds whose predictions are accepted.
Predicted = tuple[Array, np.ndarray]

_MAX_STEPS = 200
# A target is an outlier at this many times the interquartile range of so many rows.
_FAR, _SAMPLE = 300, 31
# The products that an eigendecomposition costs, for each cube of its size.
_DECOMPOSITION = 10


def takes(design: Design) -> bool:
    """Whether it is small enough to be dense, and has no level that a fit must settle."""
    unpenalised = any(factor.unpenalised for factor in design.factors)
    return design.shape[1] > 0 and design.can_be_dense and not unpenalised


def suits(problems: Problems) -> bool:
    """Whether the models are plain ridges, for which this is less work than their coefficients."""
    model, folds, (n, d) = problems.models.stacked, problems.folds, problems.design.shape
    ridge = model.family.least_squares and type(model.penalty) is L2
    if not (ridge and np.ndim(model.penalty.ridge()) == 1 and takes(problems.design)):
        return False
    if folds.k == n == len(folds) > 2:
        return True
    targets, r = model.family.outputs, min(n, d)
    own = 3 * n * d * r + _DECOMPOSITION * r**3 + n * r * targets
    return targets > 1 and (d > n or own < problems.models.size * d * d * (d / 3 + 3 * targets))


def require_room(problems: Problems) -> None:
    """Raises a `MemoryError` if the folds' bases and one model's predictions are too large."""
    (n, d), folds, size = problems.design.shape, problems.folds, problems.data.weight.dtype.itemsize
    targets, r = problems.models.stacked.family.outputs, min(n, d)
    bases = 1 if folds.k == n else len(folds)
    numbers = bases * r * targets + len(folds.ids) * n * (r + 4 * targets) + 8 * n * d
    available = memory.on_host() if on_host(problems) else memory.on_device()
    what, remedy = f"Scoring {targets:,} targets", "Take fewer targets or folds at once."
    memory.require_room(numbers * size, available, what, remedy)


def predictions(problems: Problems, blocks: Blocks) -> Iterator[Predicted]:
    """Each model's in turn, so that only one's are held at a time."""
    models, folds, blocks = problems.models, problems.folds, host(blocks)
    strengths = [host(models[index].penalty).ridge() for index in models.indices]

    def basis(fold: int) -> _Basis:
        return _of_fold(problems, np.int32(fold), blocks.padded(blocks.of(fold))[0])

    if not folds.k == folds.n == len(folds):
        bases = list(map(basis, range(len(folds))))
        for strength in strengths:
            parts, flags = zip(*(_held_out(each, strength) for each in bases), strict=True)
            yield _joined(parts, problems.data.weight.dtype), np.array(host(flags))
        return
    whole = _whole(problems)
    # A row that holds most of a column's spread, or of a target's, needs a basis of its own.
    apart = np.flatnonzero(~host(whole.resolved)[blocks.order]).tolist()
    own = [host([_held_out(each, s) for s in strengths]) for each in map(basis, apart)]
    for index, strength in enumerate(strengths):
        outputs, accepted = take(host(_left_out(whole, strength)), blocks.order)
        for fold, results in zip(apart, own, strict=True):
            outputs[fold], accepted[fold] = results[index][0][0, 0], results[index][1]
        yield outputs[:, None].astype(problems.data.weight.dtype, copy=False), accepted


class _Spectrum(NamedTuple):
    """The eigenpairs of the Gram matrix of standardised columns, over the sizes of their ridge.

    Attributes:
        values: Shape `(r,)`.
        vectors: Shape `(d, r)`. Those that the rows do not span are 0.
        stretch: What makes each column's ridge 1, or 0 for a constant column.
        least: The least curvature that a fit may lean on. Rounding would show in a smaller one.
    """

    values: Array
    vectors: Array
    stretch: Array
    least: Array

    @staticmethod
    def of(model: PenalizedLoss, train: Fold) -> tuple["_Spectrum", Array]:
        """With the rows along the eigenvectors. They are centred if there is an intercept."""
        xp, scaling, share = namespace(train), train.scaling, train.rows.weight
        stretch = xp.where(scaling.varies, scaling.metric(model.standardize) ** -0.5, 0)
        columns = train.rows.design.dense()[:, 1:] * stretch[None]
        (n, d), eps = columns.shape, float(np.finfo(share.dtype).eps)
        if d <= n:
            apart = xp.diag(xp.where(scaling.varies, 0, xp.max(share @ columns**2)))
            values, vectors = linalg.eigh(linalg.gram(columns, share) + apart)
            along = columns @ vectors
        else:
            root, products = xp.sqrt(share), columns @ columns.T
            values, vectors = linalg.eigh(products * xp.outer(root, root))
            values = xp.where(values > n * eps * values[-1], values, 0)
            by_row = vectors * xp.outer(root, xp.where(values > 0, values**-0.5, 0))
            vectors, along = columns.T @ by_row, products @ by_row
        # A column far from 0 was rounded more coarsely, relative to its spread, before we saw it.
        given = float(np.finfo(np.float32 if model.widened else train.dtype).eps)
        rounding = 10 * given * (1 + xp.abs(scaling.center) * scaling.factor) * stretch
        least = eps**0.5 * values[-1] + xp.max(rounding) ** 2
        return _Spectrum(values, vectors, stretch, least), along

    def is_regular(self, ridge: Array) -> Array:
        """Whether a ridge leaves the Hessian far from singular."""
        wide = len(self.stretch) > len(self.values)
        return (0 if wide else self.values[0]) + ridge > self.least


class _Basis(NamedTuple):
    """One fold in its eigenvectors.

    Attributes:
        held_out: Its held-out rows, shape `(blocks, rows, r)`.
        targets: The training targets' products with each direction, shape `(r, targets)`.
        rest: What the intercepts and the offsets add to the held-out rows.
    """

    spectrum: _Spectrum
    total: Array
    held_out: Array
    targets: Array
    rest: Array


def _decomposed(problems: Problems, fold: Array) -> tuple[Fold, _Spectrum, Array, Array]:
    """A fold's columns and their spectrum, and then its targets' means and products with that."""
    data, dtype = problems.training(fold), problems.data.weight.dtype
    # The targets, which are most of the work, are widened only if an outlier would swamp them.
    bare = widened(Data(data.x, data.y.reshape(len(data.y), -1)[:, :1], data.weight))
    train, model = Fold.of(problems, bare), problems.models[0]
    spectrum, along = _Spectrum.of(model, train)
    share, y = train.rows.weight, data.y if data.offset is None else data.y - data.offset
    # Measuring from a typical row keeps the digits of targets that are far from 0.
    xp, step = namespace(y), -(-len(y) // _SAMPLE)
    low, middle, high = xp.quantile(y[::step], np.array([0.25, 0.5, 0.75], dtype), axis=0)
    y = y - model.intercept * middle[None].astype(dtype)
    if (
        xp is np
        and (np.maximum(y.max(axis=0), -y.min(axis=0)) > _FAR * (high - low))[high > low].any()
    ):
        y = y.astype(share.dtype, copy=False)
    mean = model.intercept * (share.astype(y.dtype) @ y)
    targets = linalg.product((along * share[:, None]).astype(y.dtype).T, y - mean[None])
    return train, spectrum, (model.intercept * middle + mean).astype(y.dtype), targets


@portable
@exact_matmul
def coefficients(problems: Problems, fold: Array, strengths: Array) -> tuple[FitResults, Array]:
    """One fold's fit with a strength for each target, and whether it is accepted."""
    xp, (train, spectrum, level, targets) = namespace(problems), _decomposed(problems, fold)
    scaling, ridges = train.scaling, strengths / train.total
    coef = spectrum.vectors @ (targets / (spectrum.values[:, None] + ridges[None]))
    coef = coef * (spectrum.stretch * scaling.factor)[:, None]
    params = Coefficients(*(a.astype(train.dtype) for a in (coef, level - scaling.center @ coef)))
    rank = (problems.models.stacked.intercept + scaling.varies.sum()).astype("int32")
    accepted = spectrum.is_regular(ridges.min()) & xp.isfinite(params.intercept).all()
    return FitResults(params, xp.int32(0), xp.int32(1), rank), accepted


@portable
@exact_matmul
def _of_fold(problems: Problems, fold: Array, index: Array) -> _Basis:
    train, spectrum, level, targets = _decomposed(problems, fold)
    rows = problems.data.x.rows(lambda array: take_rows(array, index.ravel())).dense()
    held_out = train.scaling.columns(rows) * spectrum.stretch[None] @ spectrum.vectors
    held_out, rest = held_out.reshape(*index.shape, -1).astype(level.dtype), level[None, None]
    if problems.data.offset is not None:
        rest = rest + take_rows(problems.data.offset, index)
    bare = spectrum._replace(vectors=spectrum.vectors[:, :0].copy())
    return _Basis(bare, train.total, held_out, targets, rest)


@portable
@exact_matmul
def _held_out(basis: _Basis, strength: Array) -> tuple[Array, Array]:
    ridge, (blocks, rows, r) = strength / basis.total, basis.held_out.shape
    shrink = (1 / (basis.spectrum.values + ridge)).astype(basis.targets.dtype)
    outputs = linalg.product(basis.held_out.reshape(-1, r) * shrink[None], basis.targets)
    outputs = outputs.reshape(blocks, rows, -1)
    outputs += basis.rest
    return outputs, basis.spectrum.is_regular(ridge) & namespace(basis).isfinite(
        basis.targets[0]
    ).all()


@portable(static="dtype")
def _joined(parts: tuple[Array, ...], dtype: np.dtype) -> Array:
    return namespace(parts).concatenate(parts).astype(dtype, copy=False)


class _Whole(NamedTuple):
    """All the rows in their eigenvectors, as for a `_Basis`.

    Attributes:
        columns: The stretched columns, if leaving a row out changes their ridge.
        change: The share by which it does, shape `(n, d)`.
        resolved: Whether the other rows' sums keep enough digits.
        y: The targets, less `rest`.
        mean: The leverage that the intercept gives a row, for each unit of its weight.
    """

    spectrum: _Spectrum
    total: Array
    share: Array
    along: Array
    targets: Array
    columns: Array | None
    change: Array
    resolved: Array
    y: Array
    rest: Array
    mean: Array


@portable
@exact_matmul
def _whole(problems: Problems) -> _Whole:
    model, data = problems.models[0], widened(problems.data.masked())
    train = Fold.of(problems, data)
    (spectrum, along), effects = _Spectrum.of(model, train), effects_of(train, model)
    share, y = train.rows.weight, train.rows.y.T
    rest, mean = data.y.reshape(y.shape) - y, np.asarray(model.intercept, share.dtype)
    targets, moving = (along * share[:, None]).T @ y, None
    if model.standardize:
        moving = train.rows.design.dense()[:, 1:] * spectrum.stretch[None]
    parts = share, along, targets, moving, effects.change, effects.resolved, y, rest, mean
    return _Whole(spectrum, train.total, *parts)


@portable
@exact_matmul
def _left_out(whole: _Whole, strength: Array) -> tuple[Array, Array]:
    """Sherman and Morrison's formula, which needs one vector for each row and none for a target."""
    xp, ridge, along = namespace(whole), strength / whole.total, whole.along
    shrink, eps = 1 / (whole.spectrum.values + ridge), float(np.finfo(along.dtype).eps)
    coordinates = shrink[:, None] * whole.targets
    fitted, reach = along @ coordinates, whole.mean + along**2 @ shrink
    slack = 1 - whole.share * reach
    accepted = whole.resolved & (slack > eps**0.5) & whole.spectrum.is_regular(ridge)
    reach, rest = reach / slack, whole.rest
    if whole.columns is not None:
        reach, pull, settled = _with_own_scales(whole, ridge, shrink, slack, accepted)
        accepted, rest = accepted & settled, rest - pull @ whole.spectrum.vectors @ coordinates
    outputs = fitted - whole.y
    outputs *= (whole.share * reach)[:, None]
    outputs += fitted
    outputs += rest
    return outputs, accepted & xp.isfinite(outputs.sum(axis=1))


def _with_own_scales(
    whole: _Whole, ridge: Array, shrink: Array, slack: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    """Solves each row's Hessian, in whose ridge the variances are those of the other rows.

    Returns:
        Each row's product with its solution, the change in the ridge times that solution, and
        whether the iteration settled. It contracts by the largest `change` at each step.
    """
    xp, x, vectors = namespace(whole), whole.columns, whole.spectrum.vectors
    assert x is not None
    extra, tolerance = ridge * whole.change, float(np.finfo(x.dtype).eps) ** 0.7
    beyond = 1 / ridge if vectors.shape[0] > vectors.shape[1] else 0

    def inverse(rows: Array) -> Array:
        return (rows @ vectors * (shrink - beyond)[None]) @ vectors.T + beyond * rows

    first, gain = (whole.along * shrink[None]) @ vectors.T, whole.share / slack

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        correction = inverse(extra * state[0])
        correction += first * (gain * xp.vecdot(correction, x))[:, None]
        new = first / slack[:, None] - correction
        moved = xp.abs(new - state[0]).max(axis=1) > tolerance * xp.abs(new).max(axis=1)
        return new, moved & wanted, state[2] + 1

    def going(state: tuple[Array, Array, Array]) -> Flag:
        return state[1].any() & (state[2] < _MAX_STEPS)

    solution, moving, _ = while_loop(going, advance, (first / slack[:, None], wanted, xp.int32(0)))
    pull = extra * solution
    return (whole.mean + xp.vecdot(x - pull, first)) / slack, pull, ~moving
