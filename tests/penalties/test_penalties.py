"""Quadratic forms, bounds and sums of penalties, against closed forms, SciPy and statsmodels."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm
from datasets import FOLDS, credit, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import Lasso

import jaxml as jm
from jaxml import models, penalties, preprocessing
from jaxml.solvers._glm import routes

X, Y = simulate("linear")
_, LABELS = simulate("logistic")
STEPS = np.diff(np.eye(4), axis=0)
ROUGH = STEPS.T @ STEPS
TABLE, _ = credit(400)
PRICE, TABLE = TABLE["Price"].to_numpy(float), TABLE[["Age", "Time", "Records"]]


def smoothed(x, y, matrix):
    centred = x - x.mean(axis=0)
    coef = np.linalg.lstsq(centred.T @ centred + matrix, centred.T @ y)[0]
    return coef, y.mean() - x.mean(axis=0) @ coef


def violation(fit, x, y, l1=0.0, l2=0.0, matrix=0 * ROUGH, low=-np.inf, high=np.inf):
    """How far a proximal gradient step moves the standardised coefficients."""
    scale, residual = x.std(axis=0), jm.predict(fit, x) - y
    coef = fit.params.coef * scale
    ahead = coef - (x.T @ residual + matrix @ fit.params.coef) / scale - l2 * coef
    new = np.clip(ahead - np.clip(ahead, -l1, l1), low * scale, high * scale)
    return max(abs(new - coef).max(), abs(residual.sum()))


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_all_the_folds_share_their_work(family, namespace, monkeypatch):
    monkeypatch.setattr(routes, "solve_rejected", lambda *_: pytest.fail("rejected"))
    y, low, high = Y if family == "linear" else LABELS, np.array([0.5, -9, -np.inf, 0]), 0.6

    def smooth(strength):
        return getattr(models, family)(0.3, penalty=penalties.quadratic(strength * ROUGH))

    def kinked(strength):
        both = penalties.bounds(low, high) + penalties.quadratic(strength * ROUGH)
        return getattr(models, family)(l1=2.0, penalty=both)

    for make, terms in (smooth, {"l2": 0.3}), (kinked, {"l1": 2, "low": low, "high": high}):
        cv = jm.cross_validate(make, X, y, FOLDS, grid={"strength": [0.1, 9.0]}, keep="fits")
        for place, fold in np.ndindex(2, 4):
            fit, rows, matrix = cv.fits[place, fold], fold != FOLDS, ROUGH * (0.1, 9)[place]
            assert violation(fit, X[rows], y[rows], matrix=matrix, **terms) < 1e-5
    assert (cv.fits.params.coef >= low[None, None]).all() and np.isfinite(cv.fits.objective).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_sum_is_optimal_alone(seed):
    rng = np.random.default_rng(seed)
    family, d = ("linear", "logistic", "poisson")[seed % 3], 5 + 20 * (seed % 2)
    x, y = simulate(family, seed, (80, 20)[seed % 2], d)
    root, low = rng.normal(size=(d - 2, d)), rng.choice([-np.inf, -0.1, 0, 0.01], d)
    terms = {"l1": rng.uniform(0.2, 2), "l2": rng.choice([0, 1.0]), "matrix": root.T @ root}
    penalty = penalties.quadratic(terms["matrix"]) + penalties.bounds(low, 0.3)
    fit = jm.fit(getattr(models, family)(terms["l2"], terms["l1"], penalty=penalty), x, y)
    assert fit.converged and violation(fit, x, y, low=low, high=0.3, **terms) < 1e-5


def test_a_spline_is_smooth_across_a_gap_in_the_rows():
    t = np.r_[np.linspace(0, 0.3, 30), np.linspace(0.75, 1, 30)]
    x = scipy.interpolate.BSpline.design_matrix(t, np.linspace(-0.2, 1.2, 22), 3, True).toarray()
    y, bends = np.sin(5 * t) + np.cos(900 * t) / 9, np.diff(np.eye(18), 2, axis=0)
    assert not x[:, 9].any()
    model = models.linear(penalty=penalties.quadratic(bends.T @ bends), intercept=False)
    expected = np.linalg.solve(x.T @ x + bends.T @ bends, x.T @ y)
    for rows in x, scipy.sparse.csr_array(x):
        assert_allclose(jm.fit(model, rows, y).params.coef, expected, atol=1e-9)
    fit = jm.fit(models.linear(penalty=penalties.quadratic(bends.T @ bends)), x, y)
    assert fit.status == jm.Status.RANK_DEFICIENT
    assert_allclose(jm.predict(fit, np.eye(18)), expected, atol=1e-8)
    hat = x @ np.linalg.solve(x.T @ x + bends.T @ bends, x.T)
    errors = (y - hat @ y) / (1 - hat.diagonal())
    for folds, rtol in (np.arange(60), 1e-8), (np.arange(60) % 30, 0.2):
        loss = jm.cross_validate(model, x, y, folds).mean["loss"]
        assert_allclose(loss, np.mean(errors**2) / 2, rtol)


def test_errors_and_evidence_under_a_quadratic_form():
    matrix = ROUGH + np.eye(4)
    model = models.linear(penalty=penalties.quadratic(matrix), intercept=False)
    errors = jm.laplace(jm.fit(model, X, Y), X, Y, scale=2.0)
    assert_allclose(errors.se.coef**2, 4 * np.linalg.inv(X.T @ X + matrix).diagonal())
    cov = 4 * (X @ np.linalg.solve(matrix, X.T) + np.eye(len(Y)))
    assert_allclose(errors.log_evidence, scipy.stats.multivariate_normal(cov=cov).logpdf(Y))


def test_a_form_on_one_term_of_a_formula():
    step = preprocessing.formula("bs(Age, df=4) + Time")
    penalty = penalties.quadratic(50 * ROUGH, "bs(Age, df=4)")
    fit = jm.fit(models.linear(preprocess=step, penalty=penalty), TABLE, PRICE)
    design = pytest.importorskip("formulaic").model_matrix("bs(Age, df=4) + Time - 1", TABLE)
    coef = smoothed(design.to_numpy(), PRICE, np.pad(50 * ROUGH, (0, 1)))[0]
    assert_allclose(fit.params.coef, coef, 1e-8)


def test_bounds_are_those_of_scipy_and_scikit_learn():
    low, high = np.array([-1, 0, 0.2, -np.inf]), np.array([np.inf, 0.1, 0.2, -0.01])
    fit = jm.fit(models.linear(penalty=penalties.bounds(low, high)), X, Y)
    ends = np.r_[low - 1e-13, -np.inf], np.r_[high, np.inf]
    theirs = scipy.optimize.lsq_linear(np.c_[X, X[:, 0] ** 0], Y, ends, "bvls").x
    assert_allclose(np.r_[fit.params.coef, fit.params.intercept], theirs, atol=1e-9)

    def positive(l1):
        return models.linear(l1=l1, standardize=False, penalty=penalties.bounds(0))

    path = jm.coefficient_path(positive, X, Y, grid={"l1": "auto"})
    theirs = Lasso(path.grid["l1"][30] / len(Y), positive=True, tol=1e-14).fit(X, Y)
    assert_allclose(path.coef[30], theirs.coef_, atol=1e-8)


def test_bounds_by_name_leave_a_factor_its_reference():
    fit = jm.fit(models.linear(penalty=penalties.bounds({"Time": 1})), TABLE, PRICE)
    design = sm.add_constant(np.c_[TABLE["Age"], TABLE["Records"] == "yes"])
    theirs = sm.OLS(PRICE - TABLE["Time"], design).fit().params.to_numpy()
    assert_allclose(fit.params.coef, [theirs[1], 1, 0, theirs[2]], 1e-8)


def test_a_constant_column_keeps_within_its_bounds():
    x = np.c_[X[:, 0], np.full(len(X), 3.0)]
    fit = jm.fit(models.linear(penalty=penalties.bounds([None, 2])), x, Y)
    assert fit.params.coef[1] == 2
    assert_allclose(jm.predict(fit, x), jm.predict(jm.fit(models.linear(), x, Y), x))


def test_a_bound_or_a_form_can_prevent_separation():
    x, y = X[:, :2], X[:, 0] > np.median(X[:, 0])
    for penalty in penalties.bounds(high=2), penalties.quadratic([[1, 0], [0, 0]]):
        assert jm.fit(models.logistic(penalty=penalty), x, y).converged
        assert not jm.cross_validate(models.logistic(penalty=penalty), x, y, FOLDS).status.any()
    for penalty in penalties.bounds(low=0), penalties.quadratic([[0, 0], [0, 1]]):
        with pytest.warns(jm.FitWarning, match="no finite optimum"):
            jm.fit(models.logistic(penalty=penalty), x, y)


def test_the_group_lasso_within_bounds():
    x, groups = X / X.std(axis=0), [0, 0, 1, 1]
    penalty = penalties.bounds(-0.1, 0.2) + penalties.group(2.0, groups)
    fit = jm.fit(models.logistic(penalty=penalty), x, LABELS)

    def cost(v):
        z = x @ v[:4] + v[4]
        norms = np.linalg.norm(v[:4].reshape(2, 2), axis=1)
        return np.logaddexp(0, z).sum() - z @ LABELS + 2 * 2**0.5 * norms.sum()

    ends, start = [(-0.1, 0.2)] * 4 + [(None, None)], np.full(5, 0.1)
    theirs = scipy.optimize.minimize(cost, start, bounds=ends, method="SLSQP", tol=1e-14)
    assert_allclose(np.r_[fit.params.coef, fit.params.intercept], theirs.x, atol=1e-5)
    assert_allclose(fit.objective, theirs.fun, 1e-9)
    assert_allclose(expit(x @ fit.params.coef + fit.params.intercept).sum(), LABELS.sum())


def test_derivatives_in_a_bound_and_in_a_form():
    def coef(numbers):
        penalty = penalties.bounds(high=numbers[0]) + penalties.quadratic(numbers[1] * ROUGH)
        return jm.fit(models.linear(penalty=penalty), X, Y).params.coef

    point = np.array([0.05, 2.0])
    expected = np.transpose([(coef(point + h) - coef(point - h)) / 2e-6 for h in 1e-6 * np.eye(2)])
    assert_array_equal(coef(point).max(), 0.05)
    with jax.enable_x64():
        assert_allclose(jax.jacrev(coef)(point), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: penalties.bounds(1, 0), "bounds cross: low is 1"),
        (lambda: penalties.bounds({"Time": 2}, 1), "cross for column 'Time'"),
        (lambda: penalties.bounds([0, 0]), "each of the 3 columns"),
        (lambda: penalties.bounds({"time": 0}), "names 'time'"),
        (lambda: penalties.bounds(np.nan), "NaN"),
        (lambda: penalties.quadratic(STEPS), "square"),
        (lambda: penalties.quadratic([[1, 1], [0, 1]]), "symmetric"),
        (lambda: penalties.quadratic([[1, 2], [2, 1]]), "semi-definite"),
        (lambda: penalties.quadratic(np.eye(3)), "each of 4 terms"),
        (lambda: penalties.group(1.0) + penalties.group(2.0), "as one Penalty"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(models.linear(penalty=make()), TABLE, PRICE)


def test_bounds_add_up_to_their_intersection():
    parts = [penalties.bounds({0: 2.0}), penalties.bounds(high=3), penalties.bounds(-0.1)]
    one = penalties.bounds([2, -0.1, -0.1, -0.1], 3)
    ours, theirs = (jm.fit(models.linear(l1=1.0, penalty=p), X, Y) for p in (sum(parts), one))
    assert_allclose(ours.params.coef, theirs.params.coef, atol=1e-9)
    with pytest.raises(ValueError, match="The bounds cross for column"):
        jm.fit(models.linear(penalty=parts[0] + penalties.bounds(high=1)), X, Y)


def test_a_bound_must_allow_a_reference_level_its_zero():
    with pytest.raises(ValueError, match="column 'Records' exclude 0"):
        jm.fit(models.linear(penalty=penalties.bounds(0.5)), TABLE, PRICE)


def test_differences_between_levels_leave_one_as_the_reference():
    codes = np.arange(len(Y)) % 4
    x = pd.DataFrame({"grade": pd.Categorical(codes)})
    fit = jm.fit(models.linear(penalty=penalties.quadratic(30 * ROUGH)), x, Y)
    coef = smoothed(np.eye(4)[codes], Y, 30 * ROUGH)[0]
    assert fit.status == jm.Status.CONVERGED
    assert_allclose(fit.params.coef, coef - coef[0], atol=1e-10)
    assert np.isfinite(jm.laplace(fit, x, Y).se.coef).all()
    with pytest.raises(ValueError, match="by position"):
        penalties.quadratic(pd.DataFrame(ROUGH))


@pytest.mark.parametrize("terms", [8, 18, 40])
def test_a_spline_that_spans_the_intercept_is_rank_deficient_at_any_strength(terms):
    t = np.random.default_rng(terms).random(200)
    knots = np.arange(-3, terms + 1) / (terms - 3)
    x, y = scipy.interpolate.BSpline.design_matrix(t, knots, 3).toarray(), np.sin(5 * t)
    bends = np.diff(np.eye(terms), 2, axis=0)
    for strength in 10.0 ** np.arange(-2, 7):
        fit = jm.fit(models.linear(penalty=penalties.quadratic(strength * bends.T @ bends)), x, y)
        coef = np.linalg.solve(x.T @ x + strength * bends.T @ bends, x.T @ y)
        assert fit.status == jm.Status.RANK_DEFICIENT
        assert_allclose(jm.predict(fit, x), x @ coef, atol=1e-7)
