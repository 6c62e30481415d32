"""Fits that could settle in the wrong place: they reach the optimum, or say that they failed."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats

import jaxml as jm
from jaxml import Status, models, penalties

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


def softmax_is_separated(x, y, low, high, null):
    """A linear program, over directions within some limits that the rows of `null` send to 0."""
    design, eye = np.c_[np.ones(len(x)), x], np.eye(3)
    margins = np.array(
        [np.kron(eye[k] - e, a) for a, k in zip(design, y, strict=True) for e in eye]
    )
    ties = np.kron(eye, np.c_[np.zeros(len(null)), null])
    limits = np.tile(np.c_[np.r_[-1, low], np.r_[1, high]], (3, 1))
    best = optimize.linprog(
        -margins.sum(0), -margins, 0 * margins[:, 0], ties, 0 * ties[:, 0], limits
    )
    return best.fun < -1e-6


@pytest.mark.parametrize("kind", ["above", "below", "lasso", "group", "smooth", "opposed"])
def test_a_bounded_softmax_is_separated_when_a_linear_program_says_so(kind):
    verdicts = set()
    for seed in range(6):
        rng, y = np.random.default_rng(seed), np.arange(24) % 3
        x = rng.normal(size=(24, 3))
        x[:, 0] = (np.arange(24) < 9) & ((y == 1) | (seed % 2 == 0))
        low, high, null, options = np.zeros(3), np.ones(3), np.zeros((1, 3)), {}
        penalty = penalties.bounds(0)
        if kind == "below":
            low, high, penalty = low - 1, high - 1, penalties.bounds(None, 0)
        elif kind == "lasso":
            high[2], options = 0, {"l1": [0, 0, 0.5]}
        elif kind == "group":
            high[2], penalty = 0, penalty + penalties.group(0.5, [[2]])
        elif kind != "above":
            null[0, :2] = 1, -1 if kind == "smooth" else 1
            x[:, 0] += null[0, 1] * x[:, 1]
            penalty = penalty + penalties.quadratic(null.T @ null)
        separated = softmax_is_separated(x, y, low, high, null)
        fit = jm.fit(models.softmax(penalty=penalty, **options), x, y)
        assert (fit.status == Status.NO_OPTIMUM) == separated
        verdicts.add(separated)
    assert verdicts == ({False} if kind == "opposed" else {False, True})


def few_wide_counts(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_t(3, 12).clip(-6, 6)
    return x, rng.poisson(np.exp(1 + 1.3 * x) * rng.gamma(4, 1 / 4, 12))


def least_negative_binomial_loss(x, y):
    def loss(line, size):
        mean = np.exp(line[0] + line[1] * x)
        return -stats.nbinom.logpmf(y, size, size / (size + mean)).sum()

    sizes = np.geomspace(0.5, 1e5, 14)
    return min(optimize.minimize(loss, [1, 1.3], (size,), "Nelder-Mead").fun for size in sizes)


@pytest.mark.parametrize("seed", [3, 137])
def test_the_negative_binomial_finds_the_best_of_several_maxima(seed):
    (x, y), model = few_wide_counts(seed), models.glm("negative_binomial")
    fit = jm.fit(model, x, y)
    assert fit.converged and fit.objective <= least_negative_binomial_loss(x, y) + 1e-6
    more = np.r_[x, x[:4]], np.r_[y, 5, 0, 90, 2]
    fold = jm.cross_validate(model, *more, [(np.arange(12), np.arange(12, 16))] * 2, keep="fits")
    assert_allclose(fold.fits[0].objective, fit.objective, rtol=1e-8)


@pytest.mark.parametrize("strength", [1e10, 1e14, 1e24])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("make", [models.linear, models.logistic])
def test_a_stiff_smoothing_penalty_keeps_the_straight_line(make, dtype, strength):
    rng, line = np.random.default_rng(1), np.vander(np.linspace(-1, 1, 12), 2)
    x, bends = rng.normal(size=(150, 12)).astype(dtype), np.diff(np.eye(12), 2, axis=0)
    y = 1 * (x @ line[:, 0] + rng.logistic(size=150) > 0)
    limit = line @ jm.fit(make(), x @ line, y).params.coef
    penalty = penalties.quadratic(strength * bends.T @ bends)
    for l2 in 0, 1e-4:
        fit = jm.fit(make(l2, penalty=penalty), x, y)
        assert fit.converged
        assert_allclose(fit.params.coef, limit, atol=1e-3)
    if strength > 1e20 or dtype == "float32":
        assert jm.fit(make(l1=1e-3, penalty=penalty), x, y).status == Status.STALLED


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("terms, order", [(2, 1), (100, 1), (12, 2), (120, 2), (25, 3)])
def test_a_direction_that_neither_rows_nor_form_determine(terms, order, dtype):
    """A whole basis sums to the intercept, and differences leave its level free."""
    rng = np.random.default_rng(terms)
    u, differences = rng.random(1500), np.diff(np.eye(terms), order, axis=0)
    x = np.maximum(0, 1 - abs(u[:, None] * (terms - 1) - np.arange(terms)))
    y, form = np.sin(6 * u) + rng.normal(size=1500), 1.37 * differences.T @ differences
    fit = jm.fit(models.linear(penalty=penalties.quadratic(form)), x.astype(dtype), y)
    assert fit.status == Status.RANK_DEFICIENT and abs(fit.params.coef).max() < 3
    assert_allclose(jm.predict(fit, x), x @ np.linalg.solve(x.T @ x + form, x.T @ y), atol=1e-5)


def test_a_widened_call_knows_how_its_columns_were_rounded():
    rng = np.random.default_rng(5)
    x = (rng.normal(size=(200, 2)) @ [[1, 0, 1], [0, 1, 1]]).astype("float32")
    y = x[:, 0] + rng.normal(size=200)
    plain, widened = (jm.fit(models.linear(), x, y + level) for level in (0, 1.7e9))
    assert widened.status == plain.status == Status.RANK_DEFICIENT
    assert_allclose(widened.params.coef, plain.params.coef, atol=1e-4)
    assert np.isnan(jm.laplace(widened, x, y + 1.7e9).se.coef).all()
    for fold in jm.cross_validate(models.linear(), x, y + 1.7e9, np.arange(200) % 2).status:
        assert fold == Status.RANK_DEFICIENT


def long_smooth(strength):
    bends = np.diff(np.eye(120), 2, axis=0)
    return models.linear(penalty=penalties.quadratic(strength * bends.T @ bends))


def test_float32_rows_do_not_round_a_long_form():
    rng, grid = np.random.default_rng(4), {"strength": [1.37e7]}
    u, folds = rng.random(600), np.arange(600) % 3
    x = np.maximum(0, 1 - abs(120 * u[:, None] - np.arange(1, 121))).astype("float32")
    y, model = np.sin(6 * u) + rng.normal(size=600), long_smooth(1.37e7)
    design, root = np.c_[x, np.ones(600)], 1.37e7**0.5 * np.diff(np.eye(120, 121), 2, axis=0)
    coef = np.linalg.lstsq(np.r_[design, root], np.r_[y, np.zeros(118)])[0][:-1]
    for params in [
        jm.fit(model, x, y).params,
        jm.fit(jm.tune(long_smooth, folds, grid=grid), x, y).params,
        jm.coefficient_path(long_smooth, x, y, grid=grid),
    ]:
        assert_allclose(params.coef.ravel(), coef, atol=1e-5)
    narrow, wide = (jm.cross_validate(model, a, y, folds).mean for a in (x, x.astype(float)))
    assert_allclose(narrow["loss"], wide["loss"], 1e-9)
    status = jax.jit(lambda strength: jm.fit(long_smooth(strength), x, y).solution.status)
    assert [status(1.37), status(1.37e7)] == [Status.CONVERGED, Status.STALLED]


def test_a_stiff_penalty_on_a_design_too_large_to_be_dense():
    rng, line = np.random.default_rng(2), np.vander(np.linspace(-1, 1, 60), 2)
    x, bends = sparse.random(40_000, 60, 0.02, "csr", rng=rng), np.diff(np.eye(60), 2, axis=0)
    y = x @ line[:, 0] + rng.normal(size=40_000)
    limit = line @ np.linalg.lstsq(np.c_[x @ line, np.ones(len(y))], y)[0][:2]
    fit = jm.fit(models.linear(penalty=penalties.quadratic(1e20 * bends.T @ bends)), x, y)
    assert fit.converged
    assert_allclose(fit.params.coef, limit, atol=1e-6)


def test_a_large_eigenvalue_excuses_no_negative_one():
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    for axes in np.eye(4), turn:
        with pytest.raises(ValueError, match="semi-definite"):
            penalties.quadratic(axes @ np.diag([1e7, 3, 0, -40]) @ axes.T)
    rounded = (turn @ np.diag([1e7, 3, 0, 0]) @ turn.T).astype("float32")
    assert_allclose(penalties.quadratic(rounded.astype(float)).matrix, rounded, rtol=1e-6)


@pytest.mark.parametrize("penalty", [{"l2": 2.0}, {"l1": 2.0}])
def test_cox_without_events_is_at_the_optimum_of_its_penalty(penalty):
    rng, folds = np.random.default_rng(0), np.arange(45) % 3
    x, y = rng.normal(size=(45, 2)), (rng.exponential(size=45), folds == 1)
    cv = jm.cross_validate(models.cox(**penalty), x, y, folds, keep="fits")
    assert cv.fits[1].converged and not cv.fits[1].params.coef.any()
    assert np.isfinite(cv.mean["loss"])
