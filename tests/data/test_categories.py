"""Tables with text and categorical columns, against scikit-learn and statsmodels."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from datasets import credit, pairs, pipeline
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.model_selection import cross_val_score

import jaxml as jm
from jaxml import models, plot, solvers

RAW, STATUS = credit()
X = RAW.drop(columns=["Income", "Assets", "Debt"])
GOOD, FOLDS = (STATUS == "good").to_numpy(), np.arange(len(X)) % 4
SMALL = X[["Age", "Job", "Time", "Records"]].fillna("fixed")
LOGIT = {"solver": "newton-cholesky", "tol": 1e-12}


def reference(name, strength):
    """A model, its counterpart in scikit-learn, the target, and the score that is the loss."""
    n, amount = len(X) * 3 // 4, np.log(RAW["Price"] + RAW["Debt"].fillna(0))
    squared, count = "neg_mean_squared_error", RAW["Seniority"] // 4 + GOOD
    return {
        "ridge": (models.linear(strength), linear_model.Ridge(strength), amount, squared, 2),
        "lasso": (
            models.linear(0.1, strength),
            linear_model.ElasticNet(
                (strength + 0.1) / n,
                l1_ratio=strength / (strength + 0.1),
                tol=1e-13,
                max_iter=10**6,
            ),
            amount,
            squared,
            2,
        ),
        "logistic": (
            models.logistic(strength),
            linear_model.LogisticRegression(C=1 / strength, **LOGIT),
            STATUS,
            "neg_log_loss",
            1,
        ),
        "softmax": (
            models.softmax(strength),
            linear_model.LogisticRegression(C=1 / strength, **LOGIT),
            count % 3,
            "neg_log_loss",
            1,
        ),
    }[name]


@pytest.mark.parametrize("name", ["ridge", "lasso", "logistic", "softmax"])
def test_fold_scores_equal_a_scikit_learn_pipeline(name, namespace):
    for strength in 0.3, 10.0:
        model, theirs, y, scoring, factor = reference(name, strength)
        expected = -cross_val_score(pipeline(X, theirs), X, y, cv=pairs(FOLDS), scoring=scoring)
        assert_allclose(
            factor * jm.cross_validate(model, X, y, FOLDS).scores["loss"], expected, 1e-6
        )


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype({"Home": "category", "Job": object}),
        lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
        lambda x: x.convert_dtypes(),
        lambda x: pl.read_csv(io.StringIO(x.to_csv(index=False))),
        lambda x: pl.from_pandas(x).with_columns(pl.col("Home").cast(pl.Categorical)),
        pa.Table.from_pandas,
        lambda x: x.to_numpy(),
        lambda x: x.to_numpy().tolist(),
    ],
)
def test_every_way_to_hold_a_table_gives_one_fit(convert):
    expected, fit = (jm.fit(models.logistic(1.0), x, STATUS) for x in (X, convert(X)))
    assert_allclose(fit.params.coef, expected.params.coef, 1e-9)
    assert_allclose(jm.predict(fit, convert(X[:9])), jm.predict(expected, X)[:9], 1e-9)


def test_terms_are_named_in_the_order_of_the_columns_and_of_their_levels():
    sizes = pd.Categorical(list("SLSMLM"), ["S", "M", "XL", "L"])
    x = pd.DataFrame({"a": ["y", None, "missing"] * 2, "b": np.arange(6), "size": sizes})
    terms = ["a[missing]", "a[y]", "a[(missing)]", "b", "size[S]", "size[M]", "size[L]"]
    enum = pl.DataFrame(x.to_dict("list") | {"a": ["y", None, "missing"] * 2})
    for table in x, enum.cast({"size": pl.Enum(list(sizes.categories))}):
        fit = jm.fit(models.linear(1.0), table, np.arange(6))
        assert list(fit.to_frame()["term"]) == ["intercept", *terms]
        path = jm.coefficient_path(models.linear, table, np.arange(6), grid={"l2": [0.0, 1.0]})
        assert list(path.terms) == terms
    assert plot.coefficient_path(path, x=x).get_legend_handles_labels()[1][0] in terms
    assert [t.get_text() for t in plot.coefficients(fit, x=x).get_yticklabels()] == terms


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize("intercept", [True, False])
def test_unpenalised_estimates_and_errors_equal_statsmodels(family, intercept):
    y = {"linear": RAW["Price"], "logistic": GOOD * 1, "poisson": RAW["Seniority"]}[family]
    theirs = {"linear": smf.ols, "logistic": smf.logit, "poisson": smf.poisson}[family]
    expected = theirs(f"y ~ {intercept:d} + Age + Job + Time + Records", SMALL.assign(y=y))
    expected = expected.fit(disp=False, tol=1e-12)
    fit = jm.fit(getattr(models, family)(intercept=intercept), SMALL, y)
    errors = jm.laplace(fit, SMALL, y)
    table = errors.to_frame().set_index("term")
    names = [name.replace("[T.", "[").replace("Inter", "inter") for name in expected.params.index]
    assert fit.status == jm.Status.CONVERGED and sorted(table.index) == sorted(names)
    assert_allclose(table.loc[names, ["estimate", "se"]].T, [expected.params, expected.bse], 1e-6)
    assert_allclose(errors.aic, expected.aic, 1e-9)
    assert len(fit.params.coef) == 8 and fit.params.coef[6] == errors.se.coef[6] == 0
    assert_allclose(errors.predict(SMALL[:5]).se, expected.get_prediction(SMALL[:5]).se, 1e-5)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("l2", [0.0, 2.0])
def test_a_fold_equals_a_fit_to_its_rows_whatever_levels_they_lack(family, l2, namespace):
    x, model = SMALL.copy(), getattr(models, family)(l2)
    x.loc[[0, 4, 8, 12], "Job"], x.loc[[1, 5, 9, 13], "Job"] = "a first", "the last"
    y = np.where(np.arange(len(x)) < 16, np.arange(len(x)) // 4 % 2, GOOD)
    cv = jm.cross_validate(model, x, y, FOLDS, keep=("fits", "predictions"))
    assert (cv.status == jm.Status.CONVERGED).all()
    for fold, level in enumerate(["a first", "the last"]):
        train, test = fold != FOLDS, fold == FOLDS
        for fit in cv.fits[fold], jm.fit(model, x[train], y[train]):
            with pytest.warns(
                jm.FitWarning, match=f"had '{level}' in x \\(column 'Job'\\)"
            ) as told:
                assert_allclose(jm.predict(fit, x[test]), cv.predictions[test], 1e-6)
            assert len(told) == 1 and told[0].filename == __file__
        coef = cv.fits[fold].to_frame().set_index("term")["coef"]
        mean = coef[[f"Job[{job}]" for job in x["Job"][train]]].mean()
        assert_allclose(coef[f"Job[{level}]"], mean * (l2 == 0), atol=1e-12)
        assert l2 or coef[f"Job[{min(x['Job'][train])}]"] == 0


def test_a_penalty_per_column_has_one_number_for_each_of_the_table():
    fit = jm.fit(models.linear(l2=[0, 0, 0, 1e12]), SMALL, RAW["Price"])
    expected = smf.ols("y ~ Job + Age + Time", SMALL.assign(y=RAW["Price"])).fit().params
    assert_allclose(
        fit.params.coef[:6], [expected.iloc[4], 0, *expected[1:4], expected.iloc[5]], 1e-6
    )
    factors = np.array([1, 0, 1, 1])
    path = jm.coefficient_path(lambda l1: models.logistic(l1=l1 * factors), SMALL, GOOD)
    assert_array_equal(path.coef[0] != 0, [0, 0, 1, 1, 1, 0, 0, 0])
    assert np.count_nonzero(path.coef[1]) > 3
    with pytest.raises(ValueError, match=r"one per column, \(4,\)"):
        jm.fit(models.linear(l2=np.ones(8)), SMALL, GOOD)


def test_leave_one_out_equals_refitting():
    x, y = X[:60], RAW["Expenses"][:60] + np.arange(60)
    cv = jm.cross_validate(models.linear(2.0), x, y, jm.leave_one_out(60))
    theirs = pipeline(x, linear_model.Ridge(2.0))
    scores = cross_val_score(
        theirs, x, y, cv=pairs(np.arange(60)), scoring="neg_mean_squared_error"
    )
    assert_allclose(cv.scores["loss"], -scores / 2, 1e-6)


@pytest.mark.parametrize("l2", [0.0, 3.0])
def test_other_solvers_and_custom_families_find_the_same_fit(l2):
    weight = 1.0 * (SMALL["Job"] != "others")
    expected = jm.fit(models.logistic(l2), SMALL, GOOD, weight=weight).params.coef
    own = jm.families.custom(lambda z, y: jnp.logaddexp(0, z) - y * z)
    for model in models.logistic(l2, solver=solvers.newton()), models.glm(own, l2):
        fit = jm.fit(model, SMALL, 1.0 * GOOD, weight=weight)
        assert_allclose(fit.params.coef, expected, 1e-6, 1e-9)


def test_derivatives_in_the_penalty_and_the_weights():
    def score(l2, shift):
        weight = 1 + shift * np.sin(np.arange(len(X)))
        return jm.cross_validate(models.logistic(l2), SMALL, GOOD, FOLDS, weight=weight).mean[
            "loss"
        ]

    with jax.enable_x64(True):
        slopes = jax.grad(score, (0, 1))(5.0, 0.1)
    steps = score(5.01, 0.1) - score(4.99, 0.1), score(5.0, 0.11) - score(5.0, 0.09)
    assert_allclose(slopes, np.array(steps) / 0.02, 1e-3)


def test_a_network_takes_a_table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"kind": rng.choice(["up", "down", None], 400), "t": rng.normal(size=400)})
    y = x["t"] * x["kind"].map({"up": 1, "down": -1}).fillna(0)
    x.loc[:3, "t"] = np.nan
    model = models.mlp(16, preprocess=jm.preprocessing.impute())
    fit = jm.fit(model, x, y, key=jax.random.key(0))
    assert np.std((jm.predict(fit, x) - y)[4:]) < 0.1 * y.std()
    with pytest.warns(jm.FitWarning, match="'sideways'"):
        assert np.isfinite(jm.predict(fit, x[:2].assign(kind="sideways"))).all()


def test_nothing_is_compiled(compilations):
    model = lambda l2: models.logistic(l2, preprocess=jm.preprocessing.impute("median"))  # noqa: E731
    jm.cross_validate(
        model, RAW, STATUS, FOLDS, grid={"l2": "auto"}, metrics="roc_auc", keep="fits"
    )
    fit = pickle.loads(pickle.dumps(jm.fit(model(1.0), RAW, STATUS)))
    assert "Home[owner]" in repr(jm.laplace(fit, RAW, STATUS))
    assert (jm.classify(fit, RAW) == STATUS).mean() > 0.75 and not compilations


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            ["1.5", "2", "n/a", "4"] * 6,
            "numbers as text, with cells such as 'n/a' in row 2. Convert",
        ),
        (["n/a"] * 20 + list("1234"), "numbers as text, with cells such as 'n/a' in row 0"),
        (["3", "1,5"] * 12, "numbers as text, with cells such as '1,5' in row 1"),
        (["$1,200.50", "(3)", "12%"] * 8, "numbers as text"),
        (["01234", "98765"] * 12, "numbers as text.*categorical dtype"),
        ([f"{j} kg" for j in range(24)], "numbers as text, with cells such as '0 kg' in row 0"),
        ([f"id{j}" for j in range(24)], "nearly all distinct.*'id0' in row 0. Drop the column"),
        (["Tea", "tea ", "milk"] * 8, "only in case, spacing or Unicode form.*'Tea' in row 0"),
        (["Tea", "Tea."] * 12, "holds 'Tea', and also 'Tea.' in row 1"),
        (["a"] * 23 + ["Grand total"], "'Grand total' in row 23, which looks like a row of totals"),
        (["caf\u00e9", "cafe\u0301"] * 12, "only in case, spacing or Unicode form"),
        (["2020-01-31", "2020-02-01 10:00"] * 12, "dates or times, such as '2020-01-31' in row 0"),
        (["31/1/20", "1.2.2020", "3-Feb-20", "Feb 4, 2020"] * 6, "dates or times"),
        (list(pd.date_range("2020", periods=24).date), r"date values, such as .* in row 0. Turn"),
        ([1.0, 2.0, None] * 8, "missing value in row 2.*preprocessing.impute"),
    ],
)
def test_a_column_that_would_mislead_is_refused(library, cells, message):
    x, y = library.DataFrame({"a": np.arange(24), "b": cells}), np.arange(24) % 5
    with pytest.raises(ValueError, match=rf"x \(column 'b'\).*{message}"):
        jm.fit(models.linear(1.0), x, y)
    if isinstance(cells[0], str):
        meant = x.astype({"b": "category"}) if library is pd else x.cast({"b": pl.Categorical})
        assert len(jm.fit(models.linear(1.0), meant, y).params.coef) == 1 + len(set(cells))


@pytest.mark.parametrize(
    "levels", [["18-24", "25-34", "65+"], ["36 months", "60 months"], ["1st", "2nd"], ["May", "3"]]
)
def test_ordinary_levels_with_digits_are_taken(levels):
    fit = jm.fit(models.linear(1.0), pd.Series(levels * 12), np.arange(12 * len(levels)))
    assert len(fit.params.coef) == len(levels)


def test_a_row_of_weight_zero_may_hold_any_text():
    x = SMALL.copy()
    x.loc[0, "Job"], weight = "Fixed ", np.arange(len(x)) > 0
    fit, expected = (
        jm.fit(models.linear(), x, GOOD, weight=weight),
        jm.fit(models.linear(), x[1:], GOOD[1:]),
    )
    errors = jm.laplace(fit, x, GOOD, weight=weight), jm.laplace(expected, x[1:], GOOD[1:])
    pd.testing.assert_frame_equal(*(each.to_frame() for each in errors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Job": "Fixed"}, "only in case"),
        ({"Job": 3}, "holds 3, but the fit's levels are such as 'fixed'"),
        ({"Age": "old"}, "holds 'old' in row 0, but the fit was given numbers"),
        ({"Age": np.nan}, "missing value in row 0"),
    ],
)
def test_new_rows_must_be_like_the_old(change, message):
    with pytest.raises(ValueError, match=message):
        jm.predict(jm.fit(models.linear(), SMALL, GOOD), SMALL[:3].assign(**change))


def test_new_rows_may_hold_a_categorical_as_numbers_or_as_gaps():
    x = X[["Time", "Home"]].astype({"Time": "category"})
    fit = jm.fit(models.linear(1.0, preprocess=jm.preprocessing.impute()), x, GOOD)
    gaps = x[x["Home"].isna()]
    assert_array_equal(jm.predict(fit, gaps.astype(float)), jm.predict(fit, gaps))


def test_there_is_a_limit_on_levels(monkeypatch):
    monkeypatch.setattr("jaxml._data.encoding.MOST_LEVELS", 5)
    with pytest.raises(ValueError, match=r"'Records'\) has 2 levels, and the limit"):
        jm.fit(models.linear(1.0), SMALL, GOOD)


@pytest.mark.parametrize("family", ["linear", "poisson"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_lasso_breaks_its_ties_alike_on_every_route(family, nested):
    if nested and family == "linear":
        pytest.skip("Its routes never start from held-out rows.")
    for seed in range(8):
        rng, folds = np.random.default_rng(seed), np.arange(90) % 3
        codes = rng.integers((4, 2), size=(90, 2))
        x = pd.DataFrame(np.c_[codes, codes[:, :nested] // 2]).astype("category")
        y, model = rng.poisson(np.exp(codes.sum(axis=1) / 2)), getattr(models, family)(l1=0.5)
        expected = jm.fit(model, x[folds > 0], y[folds > 0]).params.coef
        for held in y, y + 10**5 * (folds == 0):
            cv = jm.cross_validate(model, x, held, folds, keep="fits")
            assert_allclose(cv.fits[0].params.coef, expected, atol=1e-5)
        assert np.count_nonzero(expected[:4]) < 4


def test_a_held_out_level_moves_no_network():
    x, y = SMALL[:90], RAW["Price"][:90] / 1e3
    model = models.mlp(4, solver=solvers.descent(optax.adam(0.01), steps=20))
    first, second = (
        jm.cross_validate(model, table, y, FOLDS[:90], key=jax.random.key(0), keep="predictions")
        for table in (x, x.assign(Job=x["Job"].where(np.arange(90) != 4, "a new one")))
    )
    assert_allclose(first.predictions[0], second.predictions[0], 1e-9)


def test_the_posterior_of_a_table_peaks_at_the_fit():
    model = models.logistic(1.0, preprocess=jm.preprocessing.impute())
    posterior, fit = jm.log_posterior(model, RAW, STATUS), jm.fit(model, RAW, STATUS)
    with jax.enable_x64(True):
        slope = jax.grad(posterior.logdensity)(posterior.unconstrain(fit.params))
    assert slope.coef.size == fit.params.coef.size and abs(np.asarray(slope.coef)).max() < 1e-6


def test_levels_that_separate_the_classes_are_named():
    with pytest.warns(jm.FitWarning, match=r"no finite optimum(?s:.*)no row in Job\[rare\]\."):
        jm.fit(models.logistic(), SMALL.assign(Job=SMALL["Job"].where(X.index > 0, "rare")), GOOD)
