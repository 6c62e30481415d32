"""Single fits of generalised linear models, against independent references."""

import pickle

import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from datasets import POWER, PRICE, N, simulate
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

import jaxml as jm
from jaxml import models

pytestmark = pytest.mark.usefixtures("namespace")

FAMILIES = ["linear", "logistic", "softmax", "poisson"]


def reference(family, l2, total):
    tight = {"solver": "newton-cholesky", "tol": 1e-12}
    if family == "linear":
        return Ridge(l2, solver="svd")
    return (
        PoissonRegressor(alpha=l2 / total, **tight)
        if family == "poisson"
        else LogisticRegression(C=1 / l2, **tight)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_weighted_fit_equals_scikit_learn(family):
    x, y = simulate(family)
    weight = np.random.default_rng(1).uniform(0.1, 3, N)
    scale = np.sqrt(np.cov(x.T, aweights=weight, ddof=0).diagonal())
    fit = jm.fit(getattr(models, family)(l2=5), x, y, weight=weight)
    expected = reference(family, 5, weight.sum()).fit(x / scale, y, sample_weight=weight)
    assert fit.status == jm.Status.CONVERGED
    assert_allclose(fit.params.coef.T * scale, expected.coef_.squeeze(), atol=1e-8)
    predicted = getattr(expected, "predict_proba", expected.predict)(x / scale)
    assert_allclose(
        jm.predict(fit, x), predicted[:, 1] if family == "logistic" else predicted, 1e-7
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_integer_weights_repeat_rows_and_zero_deletes_them(family):
    x, y = simulate(family)
    weight = np.tile([0, 1, 2], N // 3)
    repeated = jm.fit(getattr(models, family)(l2=2), x.repeat(weight, 0), y.repeat(weight))
    x[weight == 0], y[weight == 0] = 1e300, -7
    weighted = jm.fit(getattr(models, family)(l2=2), x, y, weight=weight)
    assert_allclose(weighted.params.coef, repeated.params.coef, 1e-8)
    assert_allclose(weighted.objective, repeated.objective, 1e-10)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_predictions_do_not_depend_on_units(family, seed):
    x, y = simulate(family, seed)
    rng = np.random.default_rng(seed)
    other = (x + rng.normal(size=4) * 1e3) * 10.0 ** rng.integers(-30, 30, 4)
    for l2 in 0, 3:
        a, b = (jm.predict(jm.fit(getattr(models, family)(l2), v, y), v) for v in (x, other))
        assert_allclose(a, b, atol=1e-8)


def test_poisson_with_an_offset_equals_statsmodels():
    data = sm.datasets.cpunish.load_pandas()
    x, y = data.exog.to_numpy(), data.endog.to_numpy()
    offset = np.log(np.linspace(1, 9, len(y)))
    expected = sm.GLM(y, sm.add_constant(x), sm.families.Poisson(), offset=offset).fit(tol=1e-13)
    fit = jm.fit(models.poisson(), x, y, offset=offset)
    assert_allclose([fit.params.intercept, *fit.params.coef], expected.params, 1e-8)
    assert_allclose(fit.objective, -expected.llf, 1e-10)
    assert_allclose(jm.predict(fit, x, offset=offset), expected.mu, 1e-8)
    with pytest.raises(ValueError, match="offset"):
        jm.predict(fit, x)


def test_several_targets_and_one_penalty_per_column():
    x, y = simulate("linear")
    y, l2 = np.stack([y, y**2], axis=1), np.array([0, 1, 10, 100.0])
    fit = jm.fit(models.linear(l2, standardize=False), x, y)
    centred = x - x.mean(0)
    assert_allclose(
        fit.params.coef, np.linalg.solve(centred.T @ centred + np.diag(l2), centred.T @ y)
    )
    assert jm.predict(fit, x).shape == (N, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e4, 1), (0, 1e-4)])
def test_logistic_slope_in_any_units(dtype, shift, scale):
    x = (np.array([-2, -1, 1, 2]) * scale + shift).astype(dtype)
    fit = jm.fit(models.logistic(), x, [0, 1, 0, 1])
    assert fit.converged
    assert_allclose(fit.params.coef, [0.4196176 / scale], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("family", "x", "y"),
    [
        ("logistic", [-3, -2, -1, 1, 2, 3], [0, 0, 0, 1, 1, 1]),
        ("logistic", [0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1]),
        ("softmax", [0, 0, 0, 0, 1, 1], [0, 1, 2, 1, 0, 1]),
        ("poisson", [0, 0, 0, 0, 1, 1], [3, 1, 0, 2, 0, 0]),
        ("poisson", [0, 0, 0, 0, 1, 1], [0] * 6),
    ],
)
def test_no_finite_optimum(dtype, family, x, y):
    with pytest.warns(jm.FitWarning, match="no finite optimum"):
        fit = jm.fit(getattr(models, family)(), np.array(x, dtype), y)
    assert fit.status == jm.Status.NO_OPTIMUM
    assert not fit.converged


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_and_copied_columns(dtype):
    x, y = np.arange(1, 6, dtype=dtype), [1, 3, 4, 8, 13]
    constant = jm.fit(models.linear(), np.c_[x, np.full_like(x, 0.1)], y)
    assert_allclose([constant.params.intercept, *constant.params.coef], [-2.9, 2.9, 0], 1e-5)
    copied = jm.fit(models.linear(), np.c_[x, x], y)
    assert_allclose(copied.params.coef, [1.45, 1.45], 1e-5)
    assert (copied.status, copied.rank) == (jm.Status.RANK_DEFICIENT, 2)
    assert "rank 2" in repr(copied)
    uneven = jm.fit(models.linear(), np.c_[x, x + dtype(1000.1)], y)
    assert_allclose(uneven.params.coef, [1.45, 1.45], 1e-3)


@pytest.mark.parametrize("shape", [(N, 4), (10, 30)])
def test_unstandardised_deficient_fit_has_the_least_norm(shape):
    x, y = simulate("linear", 0, *shape)
    x[:, 3] = 100 * x[:, 0] - x[:, 1]
    fit = jm.fit(models.linear(standardize=False), x, y)
    assert fit.status == jm.Status.RANK_DEFICIENT
    assert_allclose(fit.params.coef, np.linalg.pinv(x - x.mean(0), 1e-12) @ y, atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_of_very_different_sizes(dtype):
    x = np.c_[1e7 * np.arange(1, 6), [0, 1, 0, 0, 1]]
    fit = jm.fit(models.linear(), x.astype(dtype), 1 + x @ [1e-7, 5])
    assert_allclose(fit.params.coef, [1e-7, 5], 1e-5)


def test_a_column_of_ones_replaces_the_intercept():
    fit = jm.fit(models.linear(intercept=False), np.c_[np.ones(7), POWER], PRICE)
    assert_allclose(fit.params.coef, [903.03995368, 13.76375217], 1e-9)
    assert fit.params.intercept == 0


@pytest.mark.parametrize(("low", "high", "degree", "noise"), [(-9, -3, 9, 0.01), (0, 20, 5, 1e7)])
def test_ill_conditioned_polynomials_match_exact_arithmetic(low, high, degree, noise):
    x = np.vander(np.linspace(low, high, 41), degree + 1, increasing=True)
    y = np.sin(x[:, 1]) + noise * np.random.default_rng(0).normal(size=41)
    with mpmath.workdps(80):
        exact = mpmath.qr_solve(mpmath.matrix(x), mpmath.matrix(y))[0]
    fit = jm.fit(models.linear(), x[:, 1:], y)
    assert_allclose([fit.params.intercept, *fit.params.coef], [float(v) for v in exact], 1e-7)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_more_columns_than_rows(family):
    x, y = simulate(family, 0, 10, 30)
    fit = jm.fit(getattr(models, family)(l2=0.5, standardize=False), x, y)
    assert_allclose(fit.params.coef, reference(family, 0.5, 10).fit(x, y).coef_.ravel(), atol=1e-8)


def test_softmax_with_too_many_coefficients_for_a_hessian():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 80)), np.arange(300) % 12
    fit = jm.fit(models.softmax(l2=3, standardize=False), x, y)
    assert_allclose(fit.params.coef.T, reference("softmax", 3, 300).fit(x, y).coef_, atol=1e-7)


def test_a_shift_of_all_logits_is_not_taken_for_separation():
    x, y = load_iris(return_X_y=True)
    for seed in range(12):
        weight = np.random.default_rng(seed).integers(1, 3, 150) if seed else None
        path = jm.coefficient_path(models.softmax, x, y, weight=weight)
        assert set(path.status) == {jm.Status.CONVERGED}


def test_a_fit_pickles_and_prints():
    x, y = simulate("softmax")
    labels = np.array(["pear", "apple", "fig"])[y]
    fit = pickle.loads(pickle.dumps(jm.fit(models.softmax(l2=1), x, labels)))
    assert fit.classes == ("apple", "fig", "pear")
    assert (jm.classify(fit, x) == np.array(fit.classes)[jm.predict(fit, x).argmax(1)]).all()
    assert repr(fit).splitlines()[1].split() == ["term", "apple", "fig", "pear"]
