"""The regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, column_or_1d

from jaxml import fitting, metrics
from jaxml._input.survival import times_and_events
from jaxml.families._cox import Cox
from jaxml.sklearn._adapter import Adapter, row_weights


class Regressor(RegressorMixin, Adapter):
    """A jaxml regression as a scikit-learn estimator.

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
        >>> Regressor(models.linear).fit([[0], [1], [2]], [1, 3, 5]).coef_.round(6)
        array([2.])
    """

    _task = "regression"

    def __sklearn_tags__(self) -> Any:
        tags, family = super().__sklearn_tags__(), self._family()
        tags.target_tags.multi_output = family is None or family.least_squares
        tags.target_tags.positive_only = family is not None and family.support is not None
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> Self:
        """Fits the model. `groups` are kept together in the folds. `offset` is as for `jm.fit`."""
        X = self._checked(X, reset=True)
        if y is None:
            raise ValueError("Regressor requires y to be passed, but the target y is None.")
        y = np.column_stack(times_and_events("y", y)) if self._is_cox else y
        y = check_array(y, ensure_2d=False, dtype=[np.float64, np.float32], input_name="y")
        if y.shape[1:] == (1,) and not self.__sklearn_tags__().target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        return self._fit(X, y, sample_weight, groups, offset)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """What `jm.predict` gives."""
        X = self._new(X)
        return np.asarray(fitting.predict(self.fit_, X, offset=offset))

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> float:
        """R-squared or, for `models.cox`, the concordance. It does not depend on `groups`."""
        predicted = self.predict(X, offset=offset)
        weight = row_weights(sample_weight, len(predicted))
        if self._is_cox:
            return float(metrics.concordance(predicted, times_and_events("y", y), weight=weight))
        return r2_score(y, predicted, sample_weight=weight)

    @property
    def _is_cox(self) -> bool:
        return isinstance(self._family(), Cox)

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's, shape `(terms,)` or `(targets, terms)`."""
        return self._linear("coef")

    @property
    def intercept_(self) -> Any:
        """A linear model's: a number, or shape `(targets,)`."""
        return self._linear("intercept")[()]
