"""The classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from jaxml._input.labels import categories_of
from jaxml._input.tables import read
from jaxml._input.unboxing import comparable
from jaxml._math.logits import log_softmax
from jaxml._math.output import Output
from jaxml.families._ordinal import Ordinal
from jaxml.fitting._api import from_output
from jaxml.sklearn._adapter import Adapter, row_weights


def _labels(y: Any) -> np.ndarray:
    """scikit-learn would make floats of nullable or long integers, and cut enums' names short."""
    if y is None or (isinstance(y, np.ndarray) and y.dtype != object):
        return column_or_1d(y, warn=True)
    labels = column_or_1d(read("y", y), warn=True)
    is_boxed_text = labels.dtype.kind == "U" and not isinstance(y, list | tuple)
    return labels.astype(object) if is_boxed_text else labels


def _numbered(labels: np.ndarray) -> np.ndarray:
    """Labels that scikit-learn can take. It knows no objects but text."""
    return np.unique(labels, return_inverse=True)[1] if labels.dtype == object else labels


class Classifier(ClassifierMixin, Adapter):
    """A jaxml classifier as a scikit-learn estimator.

    Args:
        model: A function of `jaxml.models`, or your own that returns a model, or a model.
        grid: As for `jm.tune`. If given, `fit` cross-validates it and refits the best candidate.
        folds: As scikit-learn's `cv`, so a number does not shuffle. Or `jm.Folds`, or fold ids.
        metric: As for `jm.tune`.
        one_se: As for `jm.tune`.
        random_state: Seeds a model that is random.
        **keywords: For `model`. All that it takes are parameters of the estimator.

    Attributes:
        fit_: The `jm.Fit`, whose `cv` holds the scores of the grid.
        best_params_: The keywords that were chosen from the grid.

    Examples:
        >>> from jaxml import models
        >>> estimator = Classifier(models.logistic, l2=1.0).fit([[0], [1], [2]], ["a", "a", "b"])
        >>> estimator.predict([[-1], [5]]).tolist()
        ['a', 'b']
    """

    _task = "classification"

    def __sklearn_tags__(self) -> Any:
        tags, family = super().__sklearn_tags__(), self._family()
        tags.classifier_tags.multi_class = getattr(family, "kind", None) != "logit"
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> Self:
        """Fits the model. `groups` are kept together in the folds. `offset` is as for `jm.fit`."""
        X, labels = self._checked(X, reset=True), _labels(y)
        assert_all_finite(labels, input_name="y")
        check_classification_targets(_numbered(labels))
        if len(classes := np.unique(labels)) == 1:
            raise ValueError(f"y holds one class, {classes[0]!r}, and a classifier needs two.")
        if len(classes) > 2 and not self.__sklearn_tags__().classifier_tags.multi_class:
            raise ValueError("Only binary classification is supported. Use models.softmax.")
        ordered = isinstance(self._family(), Ordinal) and categories_of("y", y).ordered
        self._fit(X, y if ordered else labels, sample_weight, groups, offset)
        dtype = classes.dtype if classes.dtype.kind in "OuM" else None
        self.classes_ = np.sort(np.array(self.fit_.classes, dtype))
        return self

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The logits, or for two classes the log-odds of the last."""
        logits = self._logits(X, offset)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The logarithm of each class's probability."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset=offset))

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Each class's probability, in the order of `classes_`."""
        return np.exp(log_softmax(self._logits(X, offset)))

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The most probable class."""
        logits = self._logits(X, offset)
        return self.classes_[logits.argmax(axis=1)]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> float:
        """The accuracy. It takes the arguments of `fit`, and does not depend on `groups`."""
        predicted = self.predict(X, offset=offset)
        weight = row_weights(sample_weight, len(predicted))
        labels, predicted = comparable(_labels(y)), comparable(predicted)
        if object in (labels.dtype, predicted.dtype):
            both = _numbered(np.concatenate([labels, predicted], dtype=object))
            labels, predicted = np.split(both, [len(labels)])
        return accuracy_score(labels, predicted, sample_weight=weight)

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's, shape `(classes, terms)`, or `(1, terms)` for two classes."""
        return self._by_class("coef", 2)

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's, shape `(classes,)` or `(1,)`."""
        return self._by_class("intercept", 1)

    def _by_class(self, name: str, rank: int) -> np.ndarray:
        values = self._linear(name)
        if values.ndim < rank:
            ours: Any = self.fit_.classes
            reverse = ours[0] != self.classes_[0] and len(self.classes_) == 2
            return -values[None] if reverse else values[None]
        return np.diff(values, axis=0) if len(values) == 2 else values

    def _logits(self, X: Any, offset: Any) -> np.ndarray:
        X, fit = self._new(X), self.fit_
        raw = np.asarray(from_output(fit, X, offset, lambda raw: raw))
        logits = Output(fit.predictor.kind, raw.ravel() if raw.shape[1:] == (1,) else raw).logits
        if np.isnan(logits).any():
            raise ValueError(f"The fit predicts NaN. Its status: {fit.status}.")
        return np.take(logits, np.argsort(np.array(fit.classes, object)), axis=1)
