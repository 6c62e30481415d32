"""Folds and single rows scored by their predictive densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxml as jm
from jaxml import families, likelihoods, models, preprocessing

KEY, RNG, N = jax.random.key(0), np.random.default_rng(0), 90
X, IDS = RNG.normal(size=(N, 3)), np.arange(N) % 3
Z = X @ [1, -1, 0]
Y = Z + RNG.normal(size=N)
COUNTS = RNG.poisson(np.exp(1 + Z / 2)) * (RNG.random(N) < 0.6)


def students(x, y, ids):
    """The exact predictive densities of least squares under flat priors."""
    design, logs = np.c_[np.ones(len(x)), x], np.zeros(len(x))
    for fold in np.unique(ids):
        train, new = design[ids != fold], design[ids == fold]
        coef, squares = np.linalg.lstsq(train, y[ids != fold])[:2]
        df, spread = len(train) - len(coef), (new @ np.linalg.inv(train.T @ train) * new).sum(1)
        logs[ids == fold] = stats.t.logpdf(
            y[ids == fold], df, new @ coef, (squares / df * (1 + spread)) ** 0.5
        )
    return logs


@pytest.mark.parametrize(("posterior", "error"), [("laplace", 1e-9), ("mcmc", 0.15)])
def test_a_conjugate_model_has_its_exact_densities(posterior, error, compilations):
    cv = jm.cross_validate(models.linear(), X, Y, IDS, posterior=posterior, key=KEY)
    exact = students(X, Y, IDS)
    assert bool(compilations) == (posterior == "mcmc")
    assert_allclose(cv.pointwise, exact, atol=error)
    assert_allclose([cv.elpd, -N * cv.mean["loss"]], exact.sum(), atol=5 * error)
    assert_allclose(cv.elpd_se, exact.std(ddof=1) * N**0.5, error)


def test_a_mode_has_the_likeliest_scale_of_its_training_rows():
    cv = jm.cross_validate(models.linear(), X, Y, IDS, posterior="mode", keep=("fits", "train"))
    errors = Y - jm.predict(cv.fits[0], X)
    scale = np.mean(errors[IDS != 0] ** 2) ** 0.5
    assert_allclose(cv.pointwise[IDS == 0], stats.norm.logpdf(errors[IDS == 0], 0, scale))
    assert_allclose(cv.train.scores["loss"][0], stats.norm.entropy(0, scale))
    assert_allclose(jm.log_predictive(cv.fits[0], X, Y, scale=scale)[::3], cv.pointwise[::3])
    with pytest.raises(ValueError, match="does not hold the scale"):
        jm.log_predictive(cv.fits[0], X, Y)


def test_a_gamma_mode_matches_scipy():
    y = RNG.gamma(3, 2, N)
    cv = jm.cross_validate(models.glm("gamma"), np.ones(N), y, IDS, posterior="mode")
    law = stats.gamma(*stats.gamma.fit(y[IDS != 0], floc=0))
    assert_allclose(cv.pointwise[::3], law.logpdf(y[::3]), 1e-5)


@pytest.mark.parametrize("count", [0, 3, 400])
def test_quadrature_matches_scipy(count):
    errors = jm.laplace(jm.fit(models.poisson(), X, COUNTS), X, COUNTS)
    row = np.array([8, -3, 20, 1.0])
    law = stats.norm(row @ np.append(*errors.params), (row @ errors.cov @ row) ** 0.5)
    mass = integrate.quad(
        lambda z: law.pdf(z) * stats.poisson.pmf(count, np.exp(z)),
        -9,
        12,
        points=[np.log(count + 1)],
        epsabs=0,
    )
    assert_allclose(jm.log_predictive(errors, row[None, :3], [count]), np.log(mass[0]), 1e-4)


def test_new_rows_go_through_what_the_fit_learnt():
    table = pd.DataFrame({"a": np.where(Z > 1.5, np.nan, X[:, 0]), "b": X[:, 1]})
    model, y = models.logistic(1.0, preprocess=preprocessing.impute()), np.where(Y > 0, "u", "d")
    cv = jm.cross_validate(model, table, y, IDS, posterior="laplace")
    train = table[IDS != 0], y[IDS != 0]
    errors, ups = jm.laplace(jm.fit(model, *train), *train), (IDS == 0) & (y == "u")
    assert_allclose(jm.log_predictive(errors, table[ups], y[ups]), cv.pointwise[ups], 1e-6)


def test_held_out_levels_have_their_priors_variance():
    groups = np.arange(N) // 10
    table, y = pd.DataFrame({"g": pd.Categorical(groups)}), Y + 3 * np.sin(groups)
    cv = jm.cross_validate(
        models.linear(0.5), table, y, groups % 3, posterior="laplace", groups=groups
    )
    train = table[groups % 3 > 0], y[groups % 3 > 0]
    errors = jm.laplace(jm.fit(models.linear(0.5), *train), *train)
    spread = errors.scale * (1 + 2 + (2 + 1 / 10) / 6) ** 0.5
    assert_allclose(cv.pointwise[:10], stats.t.logpdf(y[:10], errors.df, train[1].mean(), spread))
    with pytest.warns(jm.FitWarning):
        assert_allclose(jm.log_predictive(errors, table[:10], y[:10]), cv.pointwise[:10])
    assert_allclose(cv.elpd_se, 3 * np.bincount(groups, cv.pointwise).std(ddof=1))


@pytest.mark.parametrize("posterior", ["mode", "laplace"])
def test_a_frequency_weight_repeats_a_row(posterior):
    weight = RNG.integers(0, 3, N)
    rows, options = np.arange(N).repeat(weight), {"posterior": posterior, "grid": {"l2": [1, 50]}}
    a = jm.cross_validate(
        models.linear, X, Y, IDS, weight=weight, weight_kind="frequency", **options
    )
    b = jm.cross_validate(models.linear, X[rows], Y[rows], IDS[rows], **options)
    assert_allclose([a.elpd, a.elpd_se, a.mean["loss"]], [b.elpd, b.elpd_se, b.mean["loss"]])


def test_a_held_out_row_changes_no_chain():
    far = np.where(np.arange(N)[:, None] == 0, 1e4, X)
    split = [(np.flatnonzero(IDS), np.flatnonzero(IDS == 0))]
    a, b = (
        jm.cross_validate(models.poisson(), x, COUNTS, split, posterior="mcmc", key=KEY)
        for x in (X, far)
    )
    assert_allclose(a.pointwise[3::3], b.pointwise[3::3], 1e-4)
    assert np.isnan(a.pointwise[1])


def zero_inflated(z, count):
    poisson = likelihoods.poisson(count, z[0])
    return jax.nn.softplus(z[1]) - jnp.where(count == 0, jnp.logaddexp(z[1], poisson), poisson)


def test_likelihoods_compare_by_their_likelihood(tmp_path):
    def model(inflated):
        return (
            models.glm(families.custom(zero_inflated, outputs=2), 1.0)
            if inflated
            else models.poisson()
        )

    a, b = (jm.cross_validate(model(each), X, COUNTS, IDS, posterior="laplace") for each in (1, 0))
    result, test = jm.compare(a, b), stats.ttest_rel(b.pointwise, a.pointwise)
    assert_allclose([result.difference / result.se, result.p_value], test[:2])
    assert result.elpd > 2 * result.elpd_se
    tuned = jm.tune(model, IDS, grid={"inflated": [False, True]}, posterior="mode")
    fit = jm.fit(tuned, X, COUNTS)
    assert fit.hyper == {"inflated": True} and jm.predict(fit, X).shape == (N, 2)
    nested = jm.cross_validate(tuned, X, COUNTS, np.arange(N) // 45, posterior="mode")
    assert_allclose(
        nested.elpd,
        jm.cross_validate(model(1), X, COUNTS, np.arange(N) // 45, posterior="mode").elpd,
        1e-5,
    )
    jm.save(a, tmp_path / "cv")
    assert jm.load(tmp_path / "cv").elpd == a.elpd


def test_a_grid_may_change_the_likelihood():
    def model(df):
        return models.glm(families.custom(lambda z, y: -likelihoods.student_t(y, z, 1.0, df)))

    y = Z + RNG.standard_cauchy(N)
    assert jm.cross_validate(model, X, y, IDS, grid={"df": [30.0, 1.0]}, posterior="mode").best == {
        "df": 1
    }


def test_a_fold_with_no_posterior_fails_and_never_wins():
    with pytest.warns(jm.FitWarning, match="no finite optimum"):
        cv = jm.cross_validate(
            models.logistic, X, Z > 0, IDS, grid={"l2": [0, 9.0]}, posterior="mcmc", key=KEY
        )
    assert np.isnan(cv.elpd[0]) and cv.best == {"l2": 9}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (models.linear(l1=1.0), {"posterior": "laplace"}, "posterior='mcmc'"),
        (models.quantile(), {"posterior": "mode"}, "no density for a row"),
        (models.glm(families.tweedie(1.5)), {"posterior": "mode"}, "no density"),
        (models.linear(), {"posterior": "mcmc"}, "key is missing"),
        (models.linear(), {"posterior": "mode", "weight": Y**2}, "weight_kind"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        jm.cross_validate(model, X, abs(Y), IDS, **options)


WIDE = np.c_[X, RNG.normal(size=(N, 12)), np.arange(N) < 2]


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (models.linear(), X, np.c_[Y, Y * X[:, 0]]),
        (models.linear(3.0), WIDE, Y),
        (models.linear(l1=8.0), WIDE, Y),
        (models.logistic(1.0), WIDE, Y > 0),
        (models.logistic(l1=2.0), WIDE, Y > 0),
        (models.poisson(1.0), WIDE, COUNTS),
        (models.glm("gamma"), X, np.exp(Y / 2)),
        (models.softmax(1.0), X, np.digitize(Y, [-1, 1])),
        (models.ordinal(), X, np.digitize(Y, [-1, 1])),
        (models.linear(penalty=jm.penalties.group(9.0, [0, 0, 1])), X, Y),
        (models.custom(lambda key: jnp.ones(3), jnp.dot, jm.losses.squared_error), X, Y),
    ],
)
def test_a_newton_step_agrees_with_refits(model, x, y):
    result = jm.loo(jm.fit(model, x, y), x, y)
    exact = jm.cross_validate(model, x, y, np.arange(N), posterior="mode")
    assert_allclose(result.pointwise, exact.pointwise, atol=0.12)
    assert_allclose([result.elpd, result.se], [exact.elpd, exact.elpd_se], atol=0.6)
    assert_allclose(result.pointwise[result.refitted], exact.pointwise[result.refitted], 1e-4)
    assert result.refitted.mean() < 0.7 or model.penalty is not None


def test_leave_one_out_compares_and_compiles_nothing(compilations):
    a, b = (jm.loo(jm.fit(models.linear(), x, Y), x, Y) for x in (X, X[:, :1]))
    assert_allclose(jm.compare(a, b).elpd, a.elpd - b.elpd)
    assert not compilations and "elpd" in str(a)


def test_new_rows_have_their_own_trials():
    trials = RNG.integers(3, 9, (2, N))
    y = RNG.binomial(trials, 0.4)
    fit = jm.fit(models.glm(families.binomial(trials[0])), X, y[0])
    expected = stats.binom.logpmf(y[1], trials[1], jm.predict(fit, X))
    assert_allclose(jm.log_predictive(fit, X, y[1], trials=trials[1]), expected)
    with pytest.raises(ValueError, match="trials is missing"):
        jm.log_predictive(fit, X, y[1])


def test_a_rate_has_no_density():
    with pytest.raises(ValueError, match="as the offset"):
        jm.cross_validate(
            models.poisson(),
            X,
            COUNTS / 2,
            IDS,
            weight=np.full(N, 2),
            weight_kind="precision",
            posterior="mode",
        )


def test_a_distribution_is_paired_by_its_sample():
    a, b = (
        jm.cross_validate(models.distribution("normal"), y, None, IDS, posterior="mode")
        for y in (Y, Z)
    )
    flat = jm.cross_validate(models.linear(), np.ones(N), Y, IDS, posterior="mode")
    assert abs(jm.compare(a, flat).difference) < 1e-7
    with pytest.raises(ValueError, match="different targets"):
        jm.compare(a, b)
