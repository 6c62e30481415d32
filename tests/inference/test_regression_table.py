"""Sandwiches, joint tests, deviances and the delta method, against statsmodels on real data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from datasets import credit
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

import jaxml as jm
from jaxml import families, likelihoods, losses, models, preprocessing

WHOLE = pd.concat(credit(600), axis=1)[
    ["Status", "Price", "Job", "Age", "Time", "Records", "Seniority"]
].dropna()
WHOLE["good"] = (WHOLE["Status"] == "good").astype(int)
X, PRICE, GOOD = WHOLE[["Job", "Age", "Time", "Records"]], WHOLE["Price"], WHOLE["good"]
NUMBERS, TERMS = WHOLE[["Age", "Time"]].to_numpy(float), "Job + Age + Time + Records"
WEIGHT = 1.0 + np.arange(len(X)) % 3


def errors(model, x, y, weight=None, offset=None, **options):
    fit = jm.fit(model, x, y, weight=weight, offset=offset)
    return jm.laplace(fit, x, y, weight=weight, offset=offset, **options)


def same_errors(ours, theirs):
    assert_allclose(np.sort(ours.to_frame()["se"]), np.sort(theirs), 1e-6)


@pytest.mark.parametrize("kind", ["HC2", "HC3"])
def test_leverage_corrections(kind, namespace):
    same_errors(
        errors(models.linear(), X, PRICE, robust=kind),
        smf.ols(f"Price ~ {TERMS}", WHOLE).fit(cov_type=kind).bse,
    )
    weighted = smf.wls(f"Price ~ {TERMS}", WHOLE, weights=WEIGHT).fit(cov_type=kind)
    same_errors(
        errors(models.linear(), X, PRICE, WEIGHT, robust=kind, weight_kind="precision"),
        weighted.bse,
    )
    repeated = smf.ols(
        f"Price ~ {TERMS}", WHOLE.loc[WHOLE.index.repeat(WEIGHT - 1)].reset_index()
    ).fit(cov_type=kind)
    same_errors(
        errors(models.linear(), X, PRICE, WEIGHT - 1, robust=kind, weight_kind="frequency"),
        repeated.bse,
    )


def test_hc3_of_a_logistic_regression_and_of_two_targets():
    design = sm.add_constant(NUMBERS)
    theirs = sm.GLM(GOOD, design, sm.families.Binomial()).fit(tol=1e-12)
    scores = design.T * (theirs.resid_response / (1 - theirs.get_hat_matrix_diag())).to_numpy()
    influence = theirs.cov_params().to_numpy() @ scores
    same_errors(
        errors(models.logistic(), NUMBERS, GOOD, robust="HC3"), np.linalg.norm(influence, axis=1)
    )
    both = errors(models.linear(), NUMBERS, WHOLE[["Price", "Seniority"]], robust="HC3")
    assert_allclose(both.se.coef[:, 1], sm.OLS(WHOLE["Seniority"], design).fit().HC3_se[1:], 1e-6)


def test_where_leverage_has_no_meaning():
    lone = np.c_[NUMBERS, np.arange(len(X)) == 5]
    with pytest.raises(ValueError, match=r"leverage must be below 1.*row 5"):
        errors(models.linear(), lone, PRICE, robust="HC3")
    with pytest.raises(ValueError, match="with one output"):
        errors(models.softmax(), NUMBERS, X["Job"], robust="HC2")
    with pytest.raises(ValueError, match="takes no clusters"):
        errors(models.linear(), NUMBERS, PRICE, robust="HC2", clusters=X["Time"])


FIRM, YEAR = np.arange(len(X)) // 20, np.array(list("abcdefghijkl"))[np.arange(len(X)) % 12]


@pytest.mark.parametrize(
    "clusters",
    [
        (FIRM, YEAR),
        np.c_[FIRM, YEAR],
        list(zip(FIRM, YEAR, strict=True)),
        pd.DataFrame({"firm": FIRM, "year": YEAR}, index=X.index),
        pl.DataFrame({"firm": FIRM, "year": YEAR}),
    ],
    ids=lambda clusters: type(clusters).__module__,
)
def test_two_way_clusters(clusters):
    theirs, ours = (
        smf.ols(f"Price ~ {TERMS}", WHOLE).fit(),
        errors(models.linear(), X, PRICE, clusters=clusters),
    )
    same_errors(ours, cov_cluster_2groups(theirs, FIRM, pd.factorize(YEAR)[0])[0].diagonal() ** 0.5)
    assert ours.df == 11 and "two-way" in str(ours)


def test_a_negative_two_way_variance_is_no_error_bar():
    rows, columns = np.repeat([0, 1], 4), np.tile([0, 0, 1, 1], 2)
    y = (rows == columns) + np.tile([0.01, -0.01], 4)
    assert np.isnan(
        errors(models.linear(), np.tile([0, 1], 4), y, clusters=(rows, columns)).se.intercept
    )


@pytest.mark.parametrize("robust", [False, "HC1"])
def test_wald_tests_of_a_columns_terms(robust):
    theirs = smf.ols(f"Price ~ {TERMS}", WHOLE).fit(cov_type=robust or "nonrobust")
    for ours in (
        errors(models.linear(), X, PRICE, robust=robust),
        errors(models.linear(preprocess=preprocessing.formula(TERMS)), X, PRICE, robust=robust),
    ):
        for terms in ["Job"], ["Job", "Age"], ["Job", "Age", "Time", "Records"]:
            chosen = [name for name in theirs.params.index if name.split("[")[0] in terms]
            expected, test = theirs.wald_test(chosen, scalar=True), ours.wald(terms)
            assert test.df == len(chosen)
            assert_allclose(
                [test.statistic, test.p_value], [expected.statistic, expected.pvalue], 1e-6
            )
        assert ours.wald().statistic == test.statistic
        assert f"R-squared {theirs.rsquared:.6g}; all terms: {test.summary()}" in str(ours)
    assert_allclose(ours.wald("intercept").p_value, theirs.pvalues["Intercept"], 1e-6)


def test_wald_tests_of_a_softmax_and_of_a_custom_model():
    theirs = sm.MNLogit(pd.factorize(X["Job"])[0], sm.add_constant(NUMBERS)).fit(disp=0)
    test = errors(models.softmax(), X[["Age", "Time"]], X["Job"]).wald("Age")
    expected = theirs.wald_test(np.eye(9)[1::3], scalar=True)
    assert_allclose([test.df, test.statistic], [3, expected.statistic], 1e-6)
    line = models.custom(
        lambda key: {"b": 0.0, "w": jnp.zeros(2)}, lambda p, r: r @ p["w"] + p["b"], losses.mse
    )
    assert_allclose(
        errors(line, NUMBERS, PRICE).wald("w").statistic,
        sm.OLS(PRICE, sm.add_constant(NUMBERS)).fit().fvalue,
        1e-6,
    )


def test_a_wald_test_that_cannot_be_made():
    ours = errors(models.linear(), X, PRICE, clusters=np.arange(len(X)) % 3)
    assert np.isnan(ours.wald().p_value) and ours.wald("Age").p_value > 0
    assert np.isnan(errors(models.linear(), NUMBERS[:, [0, 0, 1]], PRICE).wald("x0").p_value)
    with pytest.raises(ValueError, match="the fit's terms are"):
        ours.wald("job")
    with pytest.raises(ValueError, match="none was estimated"):
        ours.wald("Records[no]")


COUNTS, OFFSET = WHOLE["Seniority"].to_numpy(), np.log(WHOLE["Age"].to_numpy() / 30)
LOG = sm.families.links.Log()
FAMILIES = {
    "binomial": (families.binomial(), sm.families.Binomial(), np.c_[COUNTS % 4, 3 - COUNTS % 4]),
    "probit": (families.probit(), sm.families.Binomial(sm.families.links.Probit()), GOOD),
    "poisson": (families.poisson(), sm.families.Poisson(), COUNTS),
    "negative binomial": (
        families.negative_binomial(2),
        sm.families.NegativeBinomial(alpha=0.5),
        COUNTS,
    ),
    "gamma": (families.gamma(), sm.families.Gamma(LOG), PRICE),
    "tweedie": (families.tweedie(1.5), sm.families.Tweedie(var_power=1.5), COUNTS),
    "inverse gaussian": (families.tweedie(3), sm.families.InverseGaussian(LOG), PRICE),
}


@pytest.mark.parametrize("offset", [None, OFFSET], ids=["plain", "offset"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_table(name, offset):
    family, reference, y = FAMILIES[name]
    theirs, null = (
        sm.GLM(np.asarray(y, float), design, reference, offset).fit(
            tol=1e-13, tol_criterion="params"
        )
        for design in (sm.add_constant(NUMBERS), np.ones(len(X)))
    )
    ours = errors(models.glm(family), NUMBERS, y, offset=offset, information="expected")
    assert_allclose(ours.to_frame()[["estimate", "se"]], np.c_[theirs.params, theirs.bse], 1e-6)
    assert_allclose([ours.deviance, ours.null_deviance], [theirs.deviance, null.deviance], 1e-6)
    smaller = errors(models.glm(family), NUMBERS[:, :0], y, offset=offset)
    test = jm.likelihood_ratio(smaller, ours)
    assert_allclose(test.statistic, (null.deviance - theirs.deviance) / theirs.scale, 1e-6)
    assert_allclose(test.p_value, stats.chi2.sf(test.statistic, 2))
    assert f"null deviance {null.deviance:.6g}; all terms" in str(ours)


def test_the_null_deviance_of_a_softmax_with_offsets():
    offset = np.random.default_rng(0).normal(size=(len(X), 4))
    null = jm.fit(models.softmax(), NUMBERS[:, :0], X["Job"], offset=offset)
    ours = errors(models.softmax(), NUMBERS, X["Job"], offset=offset)
    assert_allclose(ours.null_deviance, 2 * null.objective)


def test_the_likelihood_ratio_of_least_squares_and_its_refusals():
    small, large = (errors(models.linear(), x, PRICE) for x in (X.drop(columns="Job"), X))
    fits = (smf.ols(f"Price ~ {terms}", WHOLE).fit() for terms in (TERMS, TERMS[6:]))
    test = jm.likelihood_ratio(small, large)
    assert_allclose(
        [test.statistic, test.p_value, test.df], next(fits).compare_lr_test(next(fits)), 1e-6
    )
    for pair, message in [
        ((large, small), "wrong order"),
        ((small.fit, large), "jm.laplace"),
        ((small, errors(models.linear(), X, PRICE + 1)), "different rows"),
        ((small, errors(models.linear(1.0), X, PRICE)), "no penalty"),
        ((small, errors(models.linear(), X, PRICE, robust=True)), "sandwich"),
        ((small, errors(models.poisson(), X, PRICE)), "kinds of likelihood"),
        (
            (
                errors(models.linear(), PRICE.round(-2).to_numpy(), PRICE),
                errors(models.linear(), X[["Age", "Records"]], PRICE),
            ),
            "not nested",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            jm.likelihood_ratio(*pair)


def test_marginal_effects_and_odds_ratios():
    theirs, ours = (
        sm.Logit(GOOD, sm.add_constant(NUMBERS)).fit(disp=0),
        errors(models.logistic(), NUMBERS, GOOD),
    )

    def effects(params):
        p = jax.nn.sigmoid(NUMBERS @ params.coef + params.intercept)
        return {"margin": jnp.mean(p * (1 - p)) * params.coef, "odds": jnp.exp(params.coef)}

    found, margins = ours.delta(effects), theirs.get_margeff()
    assert_allclose(found.estimate["margin"], margins.margeff, 1e-6)
    assert_allclose(
        np.transpose([end["margin"] for end in found.interval(0.9)]), margins.conf_int(0.1), 1e-6
    )
    assert_allclose(found.p_values["margin"], margins.pvalues, 1e-6)
    assert_allclose(found.se["odds"], (np.exp(theirs.params) * theirs.bse)[1:], 1e-6)
    assert found.to_frame()["term"].tolist() == ["margin[0]", "margin[1]", "odds[0]", "odds[1]"]


def test_only_what_the_data_determine_has_an_error():
    ours = errors(models.linear(), np.c_[NUMBERS[:, [0, 0]], np.ones(len(X))], PRICE)
    se = ours.delta(lambda p: jnp.array([p.coef[0] + p.coef[1], p.coef[0], p.coef[2]])).se
    assert_allclose(
        se, [sm.OLS(PRICE, sm.add_constant(NUMBERS[:, 0])).fit().bse.iloc[1], np.nan, np.nan], 1e-6
    )


def test_it_all_runs_under_jit():
    def run(x):
        large, small = (
            errors(models.poisson(), x, COUNTS),
            errors(models.poisson(), x[:, :1], COUNTS),
        )
        two_way = errors(models.poisson(), x, COUNTS, clusters=(FIRM, YEAR))
        tests = jm.likelihood_ratio(small, large), two_way.wald()
        return (
            [test.statistic for test in tests],
            large.r_squared,
            large.delta(lambda p: p.coef.prod()).se,
        )

    assert_allclose(*(jax.tree.leaves(f(NUMBERS)) for f in (jax.jit(run), run)), 2e-3)


def test_the_robust_errors_of_hubers_loss_match_its_spread():
    rng = np.random.default_rng(0)
    x, model = rng.normal(size=(200, 1)), models.glm(families.custom(losses.huber))
    ys = x[:, 0] + rng.standard_t(3, (400, 200)) * (1 + abs(x[:, 0]))

    def estimate(y):
        found = errors(model, x, y, robust=True)
        return found.params.coef[0], found.se.coef[0]

    estimates, se = jax.jit(lambda ys: jax.lax.map(estimate, ys))(ys)
    assert_allclose(np.median(se), np.std(estimates), 0.1)


def test_each_rows_log_likelihood_for_each_draw():
    rng, weight = np.random.default_rng(0), WEIGHT - 1
    coef, intercept, scale = (
        rng.normal(size=(2, 3, 2)),
        rng.normal(size=(2, 3)),
        500 + rng.random((2, 3)),
    )
    means, params = coef @ NUMBERS.T + intercept[..., None], models.Coefficients(coef, intercept)
    posterior = jm.log_posterior(
        models.linear(1.0), NUMBERS, PRICE, weight=weight, weight_kind="frequency"
    )
    expected = weight * stats.norm.logpdf(PRICE.to_numpy(), means, scale[..., None])
    assert_allclose(posterior.log_likelihood(jm.Scaled(params, scale)), expected)
    with pytest.raises(ValueError, match="Scaled"):
        posterior.log_likelihood(params)
    rates = jm.log_posterior(models.distribution(likelihoods.poisson), COUNTS)
    found = rates.log_likelihood({"rate": np.array([2.0, 7.0])})
    assert_allclose(found, stats.poisson.logpmf(COUNTS, [[2], [7]]))


@pytest.mark.parametrize("robust", [False, "HC3"])
def test_a_slight_ridge_leaves_a_factors_test_as_it_was(robust):
    plain, ridged = (errors(models.linear(l2), X, PRICE, robust=robust) for l2 in (0, 1e-4))
    for terms in "Job", None:
        one, other = plain.wald(terms), ridged.wald(terms)
        assert_allclose([one.df, one.statistic], [other.df, other.statistic], 1e-3)


def test_a_columns_name_is_not_taken_for_anothers():
    ours = errors(models.linear(), pd.DataFrame(NUMBERS, X.index, ["a", "a[1]"]), PRICE)
    assert_allclose(ours.wald("a").p_value, ours.p_values.coef[0])
    assert errors(models.linear(), pd.DataFrame(NUMBERS, X.index, [7, 0]), PRICE).wald(7).df == 1


def test_likelihoods_that_are_not_nested_are_refused():
    few = NUMBERS[:, :1]
    for smaller, larger in [
        (errors(models.logistic(), few, GOOD), errors(models.glm("probit"), NUMBERS, GOOD)),
        (errors(models.linear(), few, PRICE, scale=1.0), errors(models.linear(), NUMBERS, PRICE)),
        (
            errors(models.poisson(), few, COUNTS),
            errors(models.poisson(), NUMBERS, COUNTS, offset=OFFSET),
        ),
    ]:
        with pytest.raises(ValueError, match=r"kinds of likelihood|has an offset"):
            jm.likelihood_ratio(smaller, larger)
