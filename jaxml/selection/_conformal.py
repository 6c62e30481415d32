"""Prediction intervals and sets by CV+ (Barber, Candès, Ramdas and Tibshirani, 2021)."""

from typing import Any

import jax
import numpy as np

from jaxml import fitting
from jaxml._core.contracts import Model
from jaxml._core.display import Table, Tabular
from jaxml._core.fit import Fit
from jaxml._core.status import usable, warn, withheld
from jaxml._data.folds import Folds
from jaxml._input import tables
from jaxml._input.labels import positions
from jaxml._input.unboxing import comparable
from jaxml._math.arrays import Array
from jaxml._math.output import Output
from jaxml._math.quantiles import tail_of
from jaxml._runtime.copies import like
from jaxml._runtime.trees import frozen, host, static
from jaxml.fitting._api import reading_new
from jaxml.inference._bindings import require_concrete
from jaxml.metrics._rows import column
from jaxml.models._custom.staged import CustomPredictor
from jaxml.selection._cross_validate import cross_validate

_ROWS_AT_ONCE = 2**14


@frozen
class Conformal(Tabular):
    """The result of `jm.conformal`.

    Attributes:
        fits: Each fold's.
        scores: Each fold's held-out scores in rising order, shape `(targets, rows)`: absolute
            errors, or 1 less the probability of the true class.
        masses: The running sums of their weights, from 0. Each row or group weighs 1 in all.
        level: The coverage that it aims for.
    """

    fits: tuple[Fit, ...]
    scores: tuple[Array, ...]
    masses: tuple[Array, ...]
    level: float = static()

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """A classifier's labels, in the order of its sets' columns."""
        return self.fits[0].classes

    def predict(self, x: Any, *, offset: Any = None) -> Any:
        """The lower and the upper ends for new rows, or a classifier's flags, `(rows, classes)`."""
        require_concrete("Conformal.predict", x, offset)
        with withheld() as messages:
            each = [_means(fit, fitting.predict(fit, x, offset=offset)) for fit in self.fits]
        if messages and (new := np.all([_unseen(f, x, offset) for f in self.fits], axis=0)).any():
            warn(f"Row {new.argmax()} of x has a level that no training row had.")
        means, reference = np.stack(each), self.fits[0].solution.status
        if self.classes:
            folds = zip(self.scores, self.masses, 1 - means, strict=True)
            below = sum(mass[0][np.searchsorted(own[0], new)] for own, mass, new in folds)
            return like(reference, below < self._needed)
        flat, ends = means.reshape(*means.shape[:2], -1), []
        for sign in -1, 1:
            bound = np.empty(flat.shape[1:], means.dtype)
            for target, start in np.ndindex(flat.shape[2], -(-len(bound) // _ROWS_AT_ONCE)):
                rows = slice(start * _ROWS_AT_ONCE, (start + 1) * _ROWS_AT_ONCE)
                bound[rows, target] = sign * self._quantile(sign * flat[:, rows, target], target)
            ends.append(bound.reshape(means.shape[1:]))
        return like(reference, tuple(ends))

    @property
    def _units(self) -> int:
        return round(sum(float(mass[0, -1]) for mass in self.masses))

    @property
    def _needed(self) -> float:
        """The weight of the scores that must lie within a bound. The new row's own counts too."""
        return self.level * (self._units + 1) * (1 - 1e-12)

    def _quantile(self, shifts: np.ndarray, target: int) -> np.ndarray:
        """For each row, the least of its folds' shifted scores that has the needed weight up to it.

        Bisection moves each end to one of those values, so that it finishes exactly.
        """
        scores = [np.concatenate([[-np.inf], own[target], [np.inf]]) for own in self.scores]
        masses, shifts = [mass[target] for mass in self.masses], shifts.astype(float)
        # Some fold has at least the needed share of its weight within the bound, and some no more.
        share = self._needed / self._units
        places = (np.searchsorted(mass, share * mass[-1]).clip(1, len(mass) - 1) for mass in masses)
        own = shifts + np.array(list(map(np.take, scores, places)))[:, None]
        low, high = own.min(axis=0), own.max(axis=0)
        while len(rows := np.flatnonzero(low < high)):
            middle = np.minimum((low[rows] + high[rows]) / 2, np.nextafter(high[rows], -np.inf))
            mass, before, after = np.zeros(len(rows)), low[rows], high[rows]
            for each, running, shift in zip(scores, masses, shifts[:, rows], strict=True):
                count = np.searchsorted(each[1:-1], middle - shift, "right")
                before = np.maximum(before, each[count] + shift)
                after = np.minimum(after, each[count + 1] + shift)
                mass += running[count]
            enough = mass >= self._needed
            high[rows] = np.where(enough, np.minimum(before, middle), high[rows])
            low[rows] = np.where(enough, low[rows], np.maximum(after, np.nextafter(middle, np.inf)))
        return high

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.scores[0])[:-2]

    def _table(self) -> Table:
        medians = [np.median(own) for own in self.scores]
        rows = [own.shape[1] for own in self.scores]
        title = f"Conformal: {100 * self.level:g}% {'sets' if self.classes else 'intervals'} by CV+"
        return Table(
            title, [("fold", np.arange(len(rows))), ("rows", rows), ("median score", medians)]
        )


def _unseen(fit: Fit, x: Any, offset: Any) -> np.ndarray:
    """Which rows have a level that is new to one fold, as it need not be to the others."""
    with reading_new(fit, x, offset) as inputs:
        return np.asarray(fit.predictor.features.read(inputs).unseen)  # type: ignore[attr-defined]


def _means(fit: Fit, predictions: Any) -> np.ndarray:
    """Means, or each class's probability, from what `jm.predict` gives."""
    kind = fit.predictor.kind
    if not hasattr(predictions, "shape") or kind == "clusters":
        raise ValueError(
            "conformal needs a model that predicts one array: y's mean, or its classes."
        )
    means = np.asarray(host(predictions))
    if isinstance(fit.predictor, CustomPredictor):
        means = np.asarray(Output(kind, means).mean)
    return np.column_stack([1 - means, means]) if kind == "logit" and fit.classes else means


def _scores(fit: Fit, means: np.ndarray, y: Any) -> np.ndarray:
    """Shape `(targets, rows)`."""
    if fit.classes:
        labels = column("y", y)
        labels = labels.ravel() if labels.shape[1:] == (1,) else labels
        if labels.ndim == 1 and np.isin(labels, known := comparable(fit.classes)).all():
            return 1 - means[np.arange(len(means)), positions(labels, known)][None]
    elif not isinstance(y, tuple) and fit.predictor.kind in ("mean", "log_mean"):
        values = np.asarray(tables.numbers("y", y))
        if values.size == means.size:
            return abs(values.reshape(means.shape) - means).reshape(len(means), -1).T
    raise ValueError(
        "conformal needs a model that predicts y's mean, or its class. This one's output has "
        "another meaning or shape, as for survival times or counts of successes."
    )


def _weights(folds: Folds, level: float) -> np.ndarray:
    """Each row's, unless the folds give no guarantee at this level."""
    if len(folds.ids) > 1 or folds.train is not None or (folds.ids < 0).any():
        raise ValueError(
            "conformal needs folds that hold each row out once, and train on all the others. The "
            "rows of a time series are not exchangeable, so its folds give no guarantee."
        )
    groups = np.arange(folds.n) if folds.groups is None else np.asarray(folds.groups)
    if (units := len(np.unique(groups))) < (least := int(np.ceil(level / (1 - level) - 1e-9))):
        what = "rows" if folds.groups is None else "groups"
        raise ValueError(f"A level of {level} needs {least} {what}, but there are {units}.")
    return 1 / np.bincount(groups)[groups]


def conformal(
    model: Model,
    x: Any,
    y: Any,
    folds: Any,
    *,
    key: jax.Array | None = None,
    level: float = 0.9,
    groups: Any = None,
    offset: Any = None,
) -> Conformal:
    """Prediction intervals, or sets of classes, that hold whether or not the model is right.

    For exchangeable rows, a new `y` is typically covered with probability `level`, and provably
    with `2 * level - 1`, less a term that vanishes as the folds grow. That is an average over
    rows, and not a promise for each.

    Args:
        model: Any that predicts the mean of `y`, or its class.
        x: Features, as for `jm.fit`.
        y: Targets or class labels. Each of several targets is covered on its own.
        folds: As for `cross_validate`. Each row must be held out once.
        key: A random key, if the folds or the fits are random.
        level: The coverage to aim for.
        groups: Labels of rows that belong together. The guarantee is then for a row of a new group.
        offset: Added to each row's raw output.

    Examples:
        >>> import jaxml as jm
        >>> x = np.arange(40.0)
        >>> sets = conformal(jm.models.linear(), x, x + np.tile([1, -1], 20), np.arange(40) % 5)
        >>> np.round(sets.predict([10.0]))
        array([[ 9.],
               [11.]])
    """
    tail_of(level)
    require_concrete("conformal", model, x, y, folds, key, offset)
    options: dict[str, Any] = {"key": key, "groups": groups, "offset": offset}
    cv = cross_validate(model, x, y, folds, keep=("fits", "predictions"), **options)
    weight, ids = _weights(host(cv.folds), level), np.asarray(cv.folds.ids[0])
    if not usable(host(cv.status)).all():
        raise ValueError("Some fold's fit failed, so there are no scores to calibrate by.")
    assert cv.fits is not None
    fits = tuple(cv.fits[fold] for fold in range(len(cv.folds)))
    scores = _scores(fits[0], _means(fits[0], cv.predictions), y)
    by_fold = np.split(np.argsort(ids, stable=True), np.bincount(ids).cumsum()[:-1])
    orders = [rows[scores[:, rows].argsort(axis=1)] for rows in by_fold]
    masses = (np.pad(weight[order].cumsum(axis=1), [(0, 0), (1, 0)]) for order in orders)
    return Conformal(
        fits, tuple(np.take_along_axis(scores, o, 1) for o in orders), tuple(masses), float(level)
    )
