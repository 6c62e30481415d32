"""Steps that learn inside each fold."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from datasets import credit, pairs, pipeline
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

import jaxml as jm
from jaxml import models
from jaxml.preprocessing import formula, impute, polynomial, standardize

X, Y = credit(600)
FOLDS, NUMBERS = np.arange(len(X)) % 3, list(X.select_dtypes("number"))
NOTES = (X["Home"] + " " + X["Job"] + " " + X["Marital"] + " t" + X["Age"].astype(str)).fillna("")
COLUMNS = make_column_transformer(
    (SimpleImputer(), NUMBERS), (OneHotEncoder(handle_unknown="ignore"), ["Job", "Home"])
)
ENCODER = TargetEncoder(cv=StratifiedKFold(3))


def logit(l2=1.0):
    return LogisticRegression(C=1 / l2, solver="newton-cholesky", tol=1e-12)


def log_losses(model, x):
    return -cross_val_score(model, x, Y, cv=pairs(FOLDS), scoring="neg_log_loss")


@pytest.mark.parametrize("strategy", ["mean", "median", -1.0])
@pytest.mark.parametrize("indicator", [False, True])
def test_imputing_equals_scikit_learn(strategy, indicator):
    options = (
        {"strategy": "constant", "fill_value": -1} if strategy == -1 else {"strategy": strategy}
    )
    expected = log_losses(
        pipeline(X, logit(), SimpleImputer(add_indicator=indicator, **options)), X
    )
    model = models.logistic(1.0, preprocess=impute(strategy, indicator=indicator))
    for x in X, pl.from_pandas(X):
        assert_allclose(jm.cross_validate(model, x, Y, FOLDS).scores["loss"], expected, 1e-6)
    assert ("Income[missing]" in repr(jm.fit(model, X, Y))) == indicator


@pytest.mark.parametrize("strategy", ["mean", "median"])
def test_a_weight_repeats_a_row_when_imputing(strategy):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x, weight = rng.integers(9, size=(12, 3)).astype(float), rng.integers(4, size=12)
        x[rng.random(x.shape) < 0.2] = np.nan
        model = models.linear(1.0, preprocess=impute(strategy))
        fit = jm.fit(model, x, np.arange(12), weight=weight / 10)
        assert_allclose(fit.preprocessing, getattr(np, "nan" + strategy)(x.repeat(weight, 0), 0))


def test_a_constant_or_empty_column_stays_constant_when_imputed():
    x = np.c_[np.arange(30), np.where(np.arange(30) % 4, 0.1, np.nan), np.full(30, np.nan)]
    fit = jm.fit(models.linear(preprocess=impute()), x.astype("f4"), np.arange(30) ** 2)
    assert_array_equal(fit.params.coef[1:], 0)


@pytest.mark.parametrize(
    ("steps", "x"),
    [
        ([COLUMNS], X),
        ([COLUMNS], pl.from_pandas(X)),
        ([TfidfVectorizer(min_df=2)], NOTES),
        ([TfidfVectorizer()], NOTES.tolist()),
        ([SimpleImputer(), SelectKBest(k=3)], X[NUMBERS]),
        ([ENCODER], X[["Job", "Home"]]),
    ],
)
def test_a_transformer_is_fitted_as_in_a_pipeline(steps, x):
    theirs = make_pipeline(*steps, StandardScaler(with_mean=False), logit(5.0))
    cv = jm.cross_validate(models.logistic(5.0, preprocess=steps), x, Y, FOLDS, keep="fits")
    assert_allclose(cv.scores["loss"], log_losses(theirs, x), 1e-6)
    fit = pickle.loads(pickle.dumps(jm.fit(models.logistic(5.0, preprocess=steps), x, Y)))
    assert_allclose(jm.predict(fit, x[:7]), theirs.fit(x, Y).predict_proba(x[:7])[:, 1], 1e-6)
    assert list(fit.to_frame()["term"][1:]) == list(theirs[:-2].get_feature_names_out())


def test_steps_of_all_kinds_go_in_one_list():
    steps = [impute(), SelectKBest(k=2), standardize(), polynomial(2), jnp.tanh]
    fit = jm.fit(models.logistic(1.0, preprocess=steps), X[NUMBERS], Y)
    chosen = make_pipeline(SimpleImputer(), SelectKBest(k=2), StandardScaler())
    features = np.tanh(polynomial(2)(chosen.fit_transform(X[NUMBERS], Y)))
    expected = jm.predict(jm.fit(models.logistic(1.0), features, Y), features[:5])
    assert_allclose(jm.predict(fit, X[:5]), expected, 1e-6)
    assert set(fit.preprocessing[1].get_feature_names_out()) < set(NUMBERS)


@pytest.mark.parametrize("convert", [lambda x: x, pl.from_pandas])
def test_a_formula_equals_statsmodels(convert):
    x, text = X[X["Job"].notna()], "bs(Age, df=4) + Records * Job + np.log(Amount)"
    expected = smf.ols("Price ~ " + text, x).fit()
    fit = jm.fit(models.linear(preprocess=formula(text)), convert(x), x["Price"].to_numpy())
    errors = jm.laplace(fit, convert(x), x["Price"].to_numpy()).to_frame().set_index("term")
    names = ["Records[T.yes]:Job[T.others]", "np.log(Amount)", "Job[T.partime]"]
    assert_allclose(errors.loc[names, "estimate"], expected.params[names], 1e-6)
    assert_allclose(errors.loc[names, "se"], expected.bse[names], 1e-6)
    assert_allclose(jm.predict(fit, convert(x[:4])), expected.predict(x[:4]), 1e-6)
    with pytest.warns(jm.FitWarning, match="'pilot' in x"):
        assert np.isfinite(jm.predict(fit, x[:4].assign(Job="pilot", Age=99))).all()


@pytest.mark.parametrize(
    ("step", "columns"),
    [
        (None, ["Age", "Job", "Home"]),
        (impute(indicator=True), list(X)),
        (impute("median"), list(X)),
        ([impute(), formula("bs(Age, df=5) + scale(Income) * Job + Home")], list(X)),
        (COLUMNS, list(X)),
        ([impute(0), SelectKBest(k=3)], NUMBERS),
        (TfidfVectorizer(), ["notes"]),
        ([standardize(), jnp.tanh], ["Age", "Amount"]),
    ],
)
def test_no_held_out_row_moves_a_fit(step, columns):
    held, x = FOLDS == 0, X.assign(notes=NOTES)
    other = x.astype(dict.fromkeys(NUMBERS, float))
    other.loc[held, NUMBERS] = 1000 * other.loc[held, NUMBERS].to_numpy()[::-1]
    other.loc[held, ["Job", "notes"]] = "another thing"
    model = models.logistic(1.0, preprocess=step)
    fits = [
        jm.cross_validate(model, table[columns], y, FOLDS, keep="fits").fits[0]
        for table, y in ((x, Y), (other, Y.where(~held, "bad")))
    ]
    alone = jm.fit(model, x[columns][~held], Y[~held])
    for fit in fits:
        assert_allclose(*(jm.predict(f, x[columns][~held]) for f in (fit, alone)), 1e-6)


class Spy(TransformerMixin, BaseEstimator):
    """Records the rows that each clone is fitted to. They are numbered in the first column."""

    seen = []  # noqa: RUF012

    def fit(self, x, y=None):
        self.seen.append(set(x[:, 0].astype(int)))
        return self

    def transform(self, x):
        return x


def test_penalties_share_one_run_of_a_step_which_sees_training_rows_only():
    x, inner = np.c_[np.arange(600), X["Age"]], np.arange(600) // 3 % 2
    make = lambda l2: models.logistic(l2, preprocess=Spy())  # noqa: E731
    Spy.seen.clear()
    jm.cross_validate(make, x, Y, FOLDS, grid={"l2": "auto"})
    assert Spy.seen == [set(train) for train, _ in pairs(FOLDS)]
    Spy.seen.clear()
    jm.cross_validate(jm.tune(make, inner, grid={"l2": [1.0, 9.0]}), x, Y, FOLDS)
    rows = [(i != FOLDS) & (inner != j) for i in range(3) for j in (-1, 0, 1)]
    assert Spy.seen == [set(np.flatnonzero(each)) for each in rows]


def test_nested_cross_validation_equals_scikit_learn():
    def make(l2, k):
        return models.logistic(l2, preprocess=[impute(), SelectKBest(k=k)])

    x, inner = X[NUMBERS], np.arange(600) // 3 % 4
    tuned = jm.tune(make, inner, grid={"l2": [1.0, 100.0], "k": [2, 8]})
    cv = jm.cross_validate(tuned, x, Y, FOLDS, keep=("fits", "predictions", "train"))
    grid = {"logisticregression__C": [1, 0.01], "selectkbest__k": [2, 8]}
    theirs = make_pipeline(SimpleImputer(), SelectKBest(), StandardScaler(), logit())
    for fold, (train, test) in enumerate(pairs(FOLDS)):
        search = GridSearchCV(theirs, grid, cv=pairs(inner[train]), scoring="neg_log_loss")
        expected = search.fit(x.iloc[train], Y[train]).predict_proba(x.iloc[test])[:, 1]
        assert_allclose(cv.predictions[test], expected, 1e-6)
        assert_allclose(jm.predict(cv.fits[fold], x.iloc[test]), expected, 1e-6)
        scores = cv.fits[fold].cv.mean["loss"].ravel()
        assert_allclose(scores, -search.cv_results_["mean_test_score"], 1e-6)
        assert_allclose(cv.train.scores["loss"][fold], -search.score(x.iloc[train], Y[train]), 1e-6)


def test_folds_of_many_rows_train_side_by_side_with_repeats():
    rng = np.random.default_rng(0)
    x, folds = rng.normal(size=(6000, 3)), jm.kfold(jax.random.key(0), 6000, 3, repeats=2)
    y, gaps = x[:, 0] + rng.normal(size=6000), np.where(rng.random(x.shape) < 0.1, np.nan, x)
    ours, expected = (
        jm.cross_validate(
            models.linear(1.0, preprocess=step), rows, y, folds, keep=("fits", "predictions")
        )
        for step, rows in ((impute(0), gaps), (None, np.nan_to_num(gaps)))
    )
    assert_allclose(ours.predictions, expected.predictions, 1e-8)
    assert_allclose(ours.fits.params.coef, expected.fits.params.coef, 1e-8)
    assert_allclose(ours.se["loss"], expected.se["loss"], 1e-8)


def test_imputing_can_be_traced_and_other_steps_say_that_they_cannot():
    x, y = X[["Age", "Income"]].to_numpy(), X["Time"].to_numpy()

    def score(step, x):
        return jm.cross_validate(models.linear(1.0, preprocess=step), x, y, FOLDS % 2).mean["loss"]

    with jax.enable_x64(True):
        value, slopes = jax.jit(jax.value_and_grad(lambda x: score(impute(), x)))(x)
    change = np.outer(np.arange(600) == 0, [0, 1])
    expected = (score(impute(), x + change) - score(impute(), x - change)) / 2
    assert_allclose([value, slopes[0, 1]], [score(impute(), x), expected], 1e-4)
    for step in SimpleImputer(), formula("x0"), impute(indicator=True):
        with pytest.raises(ValueError, match="cannot be traced"):
            jax.jit(lambda x, step=step: score(step, x))(x)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda: impute, "Call it"),
        (lambda: StandardScaler, "Call it"),
        (lambda: impute("mode"), "strategy must be"),
        (lambda: formula("Price ~ Age"), "right-hand side alone"),
        (lambda: formula("Agee"), "cannot be evaluated"),
        (lambda: formula("bs(Income, df=4)"), r"'Income'\) has a missing value in row 29.*impute"),
        (lambda: formula("stray"), "numbers as text"),
        (lambda: polynomial(2), "takes dense numbers"),
    ],
)
def test_a_mistake_is_named(step, message):
    x = X.assign(stray=pd.Series(["1", "2", "n/a"] * 200))
    with pytest.raises(ValueError, match=message):
        jm.fit(models.logistic(1.0, preprocess=step()), x, Y)


def test_a_formula_and_its_model_must_agree_on_the_intercept():
    for text, intercept in ("0 + Age", True), ("Records", False):
        with pytest.raises(ValueError, match="disagree"):
            models.linear(intercept=intercept, preprocess=formula(text))
    x = X[["Records", "Age"]].rename(columns={"Age": "Intercept"})
    fit = jm.fit(
        models.linear(intercept=False, preprocess=formula("0 + Records + Intercept")), x, X["Price"]
    )
    assert_allclose(fit.params.coef, smf.ols("Price ~ 0 + Records + Age", X).fit().params)


@pytest.mark.parametrize(
    "term", ["I(Age - Age.mean())", "I(Age > np.median(Age))", "Time:Age.rank()"]
)
def test_a_term_that_reads_other_rows_is_refused(term):
    with pytest.raises(ValueError, match="depends on the other rows"):
        jm.fit(models.logistic(1.0, preprocess=formula(f"center(Price) + {term}")), X, Y)


@pytest.mark.parametrize("text", ["Job", "C(Job, contr.sum)"])
def test_a_level_that_a_formula_never_saw_has_the_mean_effect_and_no_error(text):
    fit = jm.fit(models.linear(preprocess=formula(text)), X, X["Price"])
    with pytest.warns(jm.FitWarning, match="'pilot'"):
        found = jm.laplace(fit, X, X["Price"]).predict(pd.DataFrame({"Job": ["pilot", "fixed"]}))
    assert_allclose(found.mean, [X["Price"].mean(), X["Price"][X["Job"] == "fixed"].mean()])
    assert_array_equal(np.isnan(found.se), [True, False])
    with pytest.raises(ValueError, match="only in case"):
        jm.predict(fit, pd.DataFrame({"Job": ["Fixed"]}))


def test_numbers_in_a_formula_may_be_levels_but_not_text():
    x = pd.DataFrame({"year": [2007, 2008, None] * 4, "a": np.arange(12)})
    fit = jm.fit(models.linear(preprocess=formula("C(year) + a")), x, np.arange(12) ** 2)
    assert list(fit.to_frame()["term"][1:3]) == ["C(year)[T.2008]", "C(year)[T.(missing)]"]
    with pytest.raises(ValueError, match="holds 'n/a' in row 1, but the fit was given numbers"):
        jm.predict(fit, x[:2].assign(a=["1", "n/a"]))


@pytest.mark.parametrize("step", [[impute(), formula("Income + Job")], COLUMNS])
@pytest.mark.parametrize("convert", [lambda x: x, pl.from_pandas])
def test_new_rows_need_only_the_columns_that_are_read(step, convert):
    fit = jm.fit(models.logistic(1.0, preprocess=step), convert(X.assign(y=Y)), Y)
    new = X[:5].drop(columns=["Marital", "Records"])
    assert_array_equal(jm.predict(fit, convert(new)), jm.predict(fit, convert(X.assign(y=Y)[:5])))
    with pytest.raises(ValueError, match=r"lacks the columns \['Job'\]"):
        jm.predict(fit, convert(new.drop(columns="Job")))


def test_a_held_out_gap_adds_no_indicator():
    x = X[["Age", "Time"]].mask((FOLDS == 0)[:, None] & np.eye(600, 2, dtype=bool))
    cv = jm.cross_validate(
        models.logistic(1.0, preprocess=impute(indicator=True)), x, Y, FOLDS, keep="fits"
    )
    assert [len(cv.fits[fold].params.coef) for fold in range(3)] == [2, 3, 3]


def test_a_model_keeps_its_transformer_as_it_was():
    step = SelectKBest(k=1)
    model = models.logistic(preprocess=step)
    step.set_params(k=2)
    assert len(jm.fit(model, X[["Age", "Time"]], Y).params.coef) == 1
