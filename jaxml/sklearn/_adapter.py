"""What both estimators do: hold a model's keywords as parameters, check data, tune and fit."""

import contextlib
import functools
import inspect
from typing import Any, ClassVar, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxml import fitting
from jaxml._core.contracts import Model
from jaxml._data.inputs import column
from jaxml._math.arrays import Array
from jaxml._runtime.keys import KIND
from jaxml.models._custom.functions import FunctionModel
from jaxml.models._custom.mlp import MLP
from jaxml.models._groups import made
from jaxml.models._linear.model import GLM
from jaxml.selection import tune
from jaxml.selection._cross_validate import candidates
from jaxml.selection._grid import Grid
from jaxml.selection._read_folds import is_whole
from jaxml.selection._tune import Tuned

_OWN = "model", "grid", "folds", "metric", "one_se", "random_state"


def _defaults(model: Any) -> dict[str, Any]:
    """The keywords of a function that makes a model, for those that have a default."""
    parameters = inspect.signature(model).parameters.values() if callable(model) else ()
    return {
        p.name: p.default for p in parameters if p.default is not p.empty and p.name not in _OWN
    }


def row_weights(weight: Any, n: int) -> Array | None:
    """Reads `sample_weight`, which may be one number for all the rows, or a column."""
    if weight is None:
        return None
    if not np.any(weight := np.asarray(weight)):
        raise ValueError("sample_weight is zero for every row.")
    return weight * np.ones(n) if weight.ndim == 0 else column("sample_weight", weight)


class Adapter(BaseEstimator):
    """Its parameters are its own, and all the keywords of its `model`."""

    _task: str
    # A score does not depend on the groups, so routing them to `fit` needs no word on `score`.
    __metadata_request__score: ClassVar = {"groups": False}

    def __init__(
        self,
        model: Any,
        *,
        grid: Any = None,
        folds: Any = 5,
        metric: Any = "loss",
        one_se: str | None = None,
        random_state: Any = None,
        **keywords: Any,
    ) -> None:
        self.model, self.grid, self.folds, self.metric = model, grid, folds, metric
        self.one_se, self.random_state = one_se, random_state
        # A clone is given the defaults too, which another `model` may not take.
        defaults = _defaults(model)
        self._keywords = {k: v for k, v in keywords.items() if v is not defaults.get(k, ...)}

    def _get_param_names(self) -> list[str]:
        return sorted({*_OWN, *self._keywords, *_defaults(self.model)})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """As for any estimator. A keyword may share its name with a method, as `predict` does."""
        params = _defaults(self.model) | self._keywords | {k: vars(self)[k] for k in _OWN}
        for name, value in list(params.items()):
            if deep and hasattr(value, "get_params") and not isinstance(value, type):
                params |= {f"{name}__{k}": v for k, v in value.get_params().items()}
        return dict(sorted(params.items()))

    def __getattr__(self, name: str) -> Any:
        if name[0] != "_" and "_keywords" in vars(self) and name in self._get_param_names():
            return self.get_params(deep=False)[name]
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_keywords" in vars(self) and name not in _OWN and name in self._get_param_names():
            name, value = "_keywords", self._keywords | {name: value}
        super().__setattr__(name, value)

    def __sklearn_clone__(self) -> Self:
        """A copy of a function such as `jax.nn.relu` would not be known for it, nor pickle."""
        new = super().__sklearn_clone__()
        new._keywords = {
            name: value if callable(value) else new._keywords.get(name, value)
            for name, value in self._keywords.items()
        }
        return new

    def __repr__(self) -> str:
        defaults = {p.name: p.default for p in inspect.signature(Adapter).parameters.values()}
        own = {k: vars(self)[k] for k in _OWN[1:] if vars(self)[k] is not defaults[k]}
        shown = (f"{name}={value!r:.200}" for name, value in (self._keywords | own).items())
        model = getattr(self.model, "__name__", type(self.model).__name__)
        return f"{type(self).__name__}({', '.join([model, *shown])})"

    def set_params(self, **params: Any) -> Self:
        """As for any estimator. The keywords may be those of a new `model`, or have no default."""
        self.model = params.get("model", self.model)
        if callable(self.model):
            taken = inspect.signature(self.model).parameters
            takes_any = any(p.kind == p.VAR_KEYWORD for p in taken.values())
            names = [k for k in params if k in taken or (takes_any and "__" not in k)]
            self._keywords = self._keywords | {k: params[k] for k in names if k not in _OWN}
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags, model = super().__sklearn_tags__(), self._model_so_far()
        tags.input_tags.sparse = isinstance(model, GLM | MLP)
        tags.input_tags.allow_nan = bool(getattr(model, "steps", ()))
        tags.input_tags.three_d_array = isinstance(model, FunctionModel)
        return tags

    @property
    def _make(self) -> Any:
        if not callable(self.model):
            if self._keywords or self.grid is not None:
                raise ValueError(
                    "With keywords or a grid, model must be a function that takes them, such as "
                    "models.logistic without the call."
                )
            return lambda: self.model
        task = {"task": self._task} if _defaults(self.model).get("task", ...) is None else {}
        return functools.partial(self.model, **task | self._keywords)

    def _family(self) -> Any:
        """That of a linear model, and None for any other."""
        return getattr(self._model_so_far(), "family", None)

    def _model_so_far(self) -> Model | None:
        """None if it cannot be made. A search reads the tags before it supplies its keywords."""
        with contextlib.suppress(TypeError, ValueError):
            return self._first_model()
        return None

    def _first_model(self) -> Model:
        """That of the grid's first candidate, whose kind is that of them all."""
        model = made(candidates(self._make, Grid.of(self.grid))[0] if self.grid else self._make())
        while isinstance(model, Tuned):
            model = made(candidates(model.make, model.grid)[0])
        return model

    def _checked(self, X: Any, reset: bool) -> Any:
        """Tables, and whatever a step will see first, stay as they are for jaxml to check."""
        if reset:
            self._first_model()  # A wrong keyword is the error to report, whatever X is.
        tags = self.__sklearn_tags__().input_tags
        if nw.dependencies.is_into_dataframe(X) or tags.allow_nan:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        dtype = "numeric" if tags.three_d_array else [np.float64, np.float32]
        options = {"accept_sparse": tags.sparse and "csr", "allow_nd": tags.three_d_array}
        return validate_data(self, X, reset=reset, dtype=dtype, **options)

    def _fit(self, X: Any, y: Any, weight: Any, groups: Any, offset: Any) -> Self:
        model = self._make() if self.grid is None else self._tuned(y, groups)
        bits = check_random_state(self.random_state).randint(2**32, size=2, dtype=np.uint32)
        key = jax.random.wrap_key_data(bits, impl=KIND)
        weight = row_weights(weight, len(y))
        fit = fitting.fit(model, X, y, weight=weight, offset=offset, key=key, groups=groups)
        if (fit.classes is not None) != is_classifier(self):
            other = "Regressor" if is_classifier(self) else "Classifier"
            raise ValueError(f"The model does not do {self._task}. Use jaxml.sklearn.{other}.")
        self.fit_, self.best_params_, self.n_iter_ = fit, fit.hyper, int(fit.steps)
        return self

    def _tuned(self, y: Any, groups: Any) -> Model:
        folds = self.folds
        for name in self._keywords.keys() & set(Grid.of(self.grid).names):
            if self._keywords[name] is not _defaults(self.model).get(name, ...):
                raise ValueError(f"{name} is both a parameter and in the grid. Leave one out.")
        if is_whole(folds) and groups is not None:
            folds = (StratifiedGroupKFold if is_classifier(self) else GroupKFold)(folds)
        elif is_whole(folds) or folds is None:
            folds = check_cv(folds, y, classifier=is_classifier(self))
        return tune(self._make, folds, grid=self.grid, metric=self.metric, one_se=self.one_se)

    def _new(self, X: Any) -> Any:
        check_is_fitted(self)
        if self.fit_.columns and self.fit_.predictor.unused(self.fit_.columns):
            X = self.fit_.columns_of(X)
        return self._checked(X, reset=False)

    def _linear(self, name: str) -> np.ndarray:
        """One of a linear model's parameters, with its outputs first."""
        check_is_fitted(self)
        if not isinstance(getattr(self.fit_.predictor, "model", None), GLM):
            raise AttributeError(
                f"Only a linear model has {name}_. The parameters are fit_.params."
            )
        return np.transpose(getattr(self.fit_.params, name))
