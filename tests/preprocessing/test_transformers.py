"""What scikit-learn's transformers are given as steps, and what they need of new rows."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.feature_selection import RFECV, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LassoCV, Ridge
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler, TargetEncoder

import jaxml as jm
from jaxml import models
from jaxml.sklearn import Regressor

N = 60
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 3))
Y = X @ [1, -1, 0.5] + _rng.normal(size=N)
WEIGHT = _rng.integers(0, 4, N) * (1 + (X[:, 0] > 0))
TABLE = pd.DataFrame(X, columns=list("abc"))


class Centre:
    """It has no `get_params`, and keeps its `y`."""

    def fit(self, x, y, sample_weight=None):
        self.y, self.mean = y, np.average(x, 0, sample_weight)
        return self

    def transform(self, x):
        return x - self.mean


def ridge(step):
    return models.linear(30.0, standardize=False, preprocess=step)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        Centre(),
        make_pipeline("passthrough", FunctionTransformer(np.tanh), StandardScaler()),
        make_column_transformer(("passthrough", [1]), remainder=make_pipeline(StandardScaler())),
        make_union(StandardScaler(), FrozenEstimator(StandardScaler().fit(X**2))),
        make_pipeline(StandardScaler(), SelectFromModel(Ridge(), threshold=0)),
        make_pipeline(StandardScaler(), SelectFromModel(LassoCV(alphas=2), threshold=0)),
        make_column_transformer(
            (make_union(StandardScaler(), "drop"), [0]), (StandardScaler(), [1, 2])
        ),
    ],
)
def test_weights_equal_repeated_rows_in_every_part(step, routing):
    wanted = jm.fit(ridge(step), X.repeat(WEIGHT, 0), Y.repeat(WEIGHT))
    with sklearn.config_context(enable_metadata_routing=routing):
        fit = jm.fit(ridge(step), X, Y, weight=WEIGHT)
    assert_allclose(fit.params.coef, wanted.params.coef)
    assert_allclose(fit.params.intercept, wanted.params.intercept)


@pytest.mark.parametrize("routing", [False, True])
def test_parts_that_take_no_weights_stand_beside_those_that_do(routing):
    step = make_column_transformer((TargetEncoder(), ["g"]), (StandardScaler(), ["a"]))
    with sklearn.config_context(enable_metadata_routing=routing):
        fit = jm.fit(ridge(step), TABLE.assign(g=np.arange(N) % 3), Y, weight=WEIGHT)
    scaler = fit.preprocessing.named_transformers_["standardscaler"]
    assert type(scaler) is StandardScaler
    assert_allclose(scaler.mean_, np.average(X[:, 0], weights=WEIGHT))


def test_a_search_inside_a_step_gets_the_weights_that_it_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        inner = Ridge().set_fit_request(sample_weight=True)
        scorer = get_scorer("r2").set_score_request(sample_weight=True)
        fit = jm.fit(ridge(make_pipeline(RFECV(inner, cv=2, scoring=scorer))), X, Y, weight=WEIGHT)
    search = fit.preprocessing[0]
    assert_allclose(search.estimator_.coef_, Ridge().fit(search.transform(X), Y, WEIGHT).coef_)


def test_a_part_may_decline_the_weights():
    with sklearn.config_context(enable_metadata_routing=True):
        step = make_pipeline(StandardScaler().set_fit_request(sample_weight=False))
    fit = jm.fit(ridge(step), X, Y, weight=WEIGHT)
    assert_allclose(fit.preprocessing[0].mean_, X[WEIGHT > 0].mean(axis=0))


def test_a_pair_of_targets_comes_as_two_columns():
    fit = jm.fit(models.cox(preprocess=Centre()), X, (np.exp(Y), list(X[:, 2] < 1)))
    assert_allclose(fit.preprocessing.y, np.c_[np.exp(Y), X[:, 2] < 1])


def test_partial_least_squares_is_a_step():
    fit = jm.fit(models.linear(preprocess=PLSRegression(2)), X, Y)
    assert_allclose(jm.predict(fit, X), PLSRegression(2).fit(X, Y).predict(X))


def keeping(columns):
    return make_column_transformer(("passthrough", columns))


@pytest.mark.parametrize(
    "step",
    [
        ColumnTransformer(
            [("out", "drop", ["a", "b"]), ("in", StandardScaler(), ["a"])], remainder="passthrough"
        ),
        make_pipeline("passthrough", make_pipeline(keeping([True, False, True])), StandardScaler()),
        make_union(keeping(slice("a", "a")), keeping(make_column_selector("c"))),
        make_column_transformer((keeping([0, -1]), ["c", "b", "a"])),
    ],
)
def test_new_rows_need_only_the_columns_that_are_read(step):
    estimator = Regressor(ridge(step)).fit(TABLE, Y)
    wanted = make_pipeline(step, Ridge(30.0)).fit(TABLE, Y).predict(TABLE)
    assert_allclose(jm.predict(estimator.fit_, TABLE[["c", "a"]]), wanted)
    assert_allclose(estimator.predict(TABLE[["c", "a"]]), wanted)
    with pytest.raises(ValueError, match=r"lacks the columns \['c'\]"):
        jm.predict(estimator.fit_, TABLE[["a", "b"]])
