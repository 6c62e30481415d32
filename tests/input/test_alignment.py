"""Masks, indexes and column names, which `np.asarray` would drop."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics as sk

import jaxml as jm
from jaxml import families, information, likelihoods, losses, metrics, models, priors, probability
from jaxml._input.indexes import require_one_order

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(12, 4)), columns=list("uvst"))
X, Y = TABLE[["u", "v"]], TABLE[["s", "t"]]
SHARES = np.array([0.2, 0.3, 0.5])
HIDDEN = np.ma.array(SHARES, mask=[False, True, False])
PAIRED = [
    losses.absolute_error,
    losses.cross_entropy,
    lambda a, b: likelihoods.normal(a, 0.0, scale=b),
    likelihoods.dirichlet,
    information.kl_divergence,
    probability.bayes_rule,
    lambda a, b: probability.variance(a, weight=b),
    metrics.r2,
    lambda a, b: metrics.roc_auc(a, [0, 1, 1], weight=b),
    lambda a, b: jm.reinforcement.policy_gradient_loss(np.eye(3), [0, 1, 2], a, baseline=b),
    priors.gamma,
    lambda a, b: jm.fit(models.linear(), a, b),
]


@pytest.mark.parametrize("function", PAIRED)
@pytest.mark.parametrize("hidden", [HIDDEN, list(HIDDEN), tuple(HIDDEN)])
def test_a_masked_entry_is_refused_in_either_place(function, hidden):
    for pair in (hidden, SHARES), (SHARES, hidden):
        with pytest.raises(ValueError, match="row 1 is masked"):
            function(*pair)


def test_masks_are_found_in_lists_options_parameters_and_labelled_rows():
    for call in [
        lambda: information.entropy([SHARES, HIDDEN]),
        lambda: jm.fit(models.linear(), [SHARES, HIDDEN], [0, 1]),
        lambda: models.linear(l2=HIDDEN),
        lambda: priors.normal()({"w": HIDDEN}),
        lambda: jm.fit(models.linear(), SHARES, HIDDEN, labelled=[True, True, False]),
    ]:
        with pytest.raises(ValueError, match="masked"):
            call()


def test_a_masked_entry_that_does_not_count_is_allowed():
    assert_allclose(metrics.mae(np.zeros(3), HIDDEN, weight=~HIDDEN.mask), 0.35, 1e-6)
    assert_allclose(losses.masked_reconstruction(np.zeros(3), HIDDEN, [1, 0, 0]), 0.04, 1e-6)
    assert_allclose(metrics.mae(np.zeros(3), np.ma.array(SHARES)), 1 / 3, 1e-6)


@pytest.mark.parametrize("function", PAIRED)
def test_two_series_in_different_orders_are_refused(function):
    series = pd.Series(SHARES)
    with pytest.raises(ValueError, match="different orders"):
        function(series, series[::-1])


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index,
        lambda v: pd.Index(v.astype(str)),
        lambda v: pd.Index(np.where(v == 0, np.nan, v)),
        pd.CategoricalIndex,
        lambda v: pd.to_datetime(v, unit="D"),
        lambda v: pd.MultiIndex.from_arrays([v // 2, v % 2]),
    ],
)
def test_indexes_are_refused_just_if_one_is_a_shuffle_of_the_other(labels):
    for first, second in np.random.default_rng(1).integers(0, 3, (80, 2, 3)):
        a, b = (pd.Series(0, labels(values)) for values in (first, second))
        if sorted(first) == sorted(second) and list(first) != list(second):
            with pytest.raises(ValueError, match=r"x\['a'\]\[0\] and y"):
                require_one_order(x={"a": (a, 1.0)}, y=b)
        else:
            require_one_order(x={"a": (a, 1.0)}, y=b)


def test_indexes_of_different_kinds_go_by_position():
    panel = pd.MultiIndex.from_product([["p", "q"], [0, 1]], names=["site", "day"])
    others = [range(4), list("abcd"), pd.date_range("2020", periods=4, tz="UTC"), panel]
    require_one_order(series=tuple(pd.Series(0, index) for index in others))
    with pytest.raises(ValueError, match="different orders"):
        require_one_order(x=pd.Series(0, panel), y=pd.Series(0, panel).swaplevel().sort_index())


def test_trials_keep_their_index():
    trials, y = pd.Series(np.arange(12) + 5), pd.Series(np.arange(12) % 4)
    for model, data in [
        (lambda t: models.glm(families.binomial(t)), (X, y)),
        (lambda t: models.glm(families.probit(t)), (X.to_numpy(), y)),
        (lambda t: models.distribution("binomial", trials=t), (y,)),
    ]:
        with pytest.raises(ValueError, match="trials have the same index"):
            jm.fit(model(trials[::-1]), *data)
    fit = pickle.loads(pickle.dumps(jm.fit(models.glm(families.binomial(trials)), X, y)))
    assert_allclose(jax.jit(jm.predict)(fit, X.to_numpy()), jm.predict(fit, X), 1e-5)


def test_a_lazy_query_is_refused_everywhere():
    lazy, fit = pl.LazyFrame({"u": SHARES}), jm.fit(models.linear(), X, Y)
    for call in [
        lambda: jm.fit(models.linear(), SHARES, lazy),
        lambda: jm.predict(fit, lazy),
        lambda: jm.kfold(None, 3, 2, groups=lazy),
        lambda: metrics.mse(SHARES, lazy),
    ]:
        with pytest.raises(ValueError, match="collect"):
            call()


@pytest.mark.parametrize("hold", [lambda table: table, lambda t: pl.DataFrame(t.to_dict("list"))])
def test_functions_match_columns_by_name(hold):
    prediction, target = hold(X), hold(2 * X[["v", "u"]])
    assert_allclose(metrics.r2(prediction, target), sk.r2_score(2 * X, X), 1e-5)
    assert_allclose(losses.squared_error(prediction, target), X**2, 1e-5)
    assert_allclose(metrics.mae(prediction, hold(Y)), sk.mean_absolute_error(Y, X), 1e-5)
    with pytest.raises(ValueError, match="'v' in different places"):
        metrics.mse(prediction, hold(TABLE[["v", "s"]]))


def test_a_mean_and_a_covariance_are_matched_to_the_columns():
    found = likelihoods.multivariate_normal(X[["v", "u"]], X.mean(), X.cov())
    assert_allclose(found, stats.multivariate_normal(X.mean(), X.cov()).logpdf(X), 1e-5)


def test_scores_are_matched_to_the_classes_that_name_their_columns():
    p, y = RNG.dirichlet(np.ones(3), 12), list("abc") * 4
    table = pd.DataFrame(p, columns=list("abc"))[list("cab")]
    assert_allclose(metrics.log_loss(table, y), sk.log_loss(y, p), 1e-5)
    assert_allclose(metrics.roc_auc(table, y), sk.roc_auc_score(y, p, multi_class="ovr"), 1e-5)


def test_an_offset_is_matched_to_the_targets():
    offset = Y * [0.5, 3]
    fit = jm.fit(models.linear(), X, Y, offset=offset[["t", "s"]])
    design = np.c_[X, np.ones(12)]
    expected = design @ np.linalg.lstsq(design, Y - offset)[0] + offset
    assert_allclose(jm.predict(fit, X, offset=offset[["t", "s"]]), expected, 1e-8)
    with pytest.raises(ValueError, match=r"offset\[y.columns\]"):
        jm.fit(models.mlp(), X, Y, offset=offset[["t", "s"]])


def test_tables_in_a_dict_are_matched_by_name_and_index():
    model = models.custom(lambda key: np.zeros(2), lambda p, row: p @ row["x"], losses.mse)
    fit = jm.fit(model, {"x": X}, X @ [1, 2])
    assert_allclose(jm.predict(fit, {"x": TABLE[["t", "v", "u"]]}), X @ [1, 2], 1e-6)
    with pytest.raises(ValueError, match=r"x\['x'\] and y"):
        jm.fit(model, {"x": X[::-1]}, X @ [1, 2])


@pytest.mark.parametrize("given", [X["u"], X[["u"]]])
def test_one_column_is_known_by_its_name(given):
    fit = jm.fit(models.linear(), given, Y["s"])
    expected = jm.predict(fit, X["u"].to_numpy())
    for new in TABLE, X["u"], X["u"].rename(None):
        assert_array_equal(jm.predict(fit, new), expected)
    assert_allclose(jm.predict(fit, X[["u"]].iloc[3]), expected[3])
    for new in X["v"], X[["v"]], pl.Series("v", X["v"].to_numpy()):
        with pytest.raises(ValueError, match="'u'"):
            jm.predict(fit, new)


def test_a_column_cannot_pass_for_the_intercept():
    x, y = X.set_axis(["intercept", "intercept (column)"], axis=1), Y["s"]
    fit = jm.fit(models.linear(), x, y)
    terms = ["intercept", "intercept (column) (column)", "intercept (column)"]
    assert list(fit.to_frame()["term"]) == terms
    assert sorted(jm.laplace(fit, x, y).names) == sorted(terms)
    assert list(jm.fit(models.linear(intercept=False), x, y).to_frame()["term"]) == list(x)
