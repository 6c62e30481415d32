"""Ridge regression of many targets, scored from one eigendecomposition for each fold."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score

import jaxml as jm
from jaxml import models, preprocessing
from jaxml.solvers._glm import spectral
from jaxml.solvers._glm.exact import Exact

L2 = [0.1, 3.0, 100.0]


def simulate(n, d, targets, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(n, d)) + rng.normal(size=(n, 1))) * rng.uniform(0.2, 5, d) + 10
    signal = (x - 10) @ rng.normal(size=(d, targets)) * np.geomspace(1e-3, 1, targets)[None]
    return x, 50 + signal + rng.normal(size=(n, targets))


@pytest.fixture
def spectrally(monkeypatch):
    """Sends every ridge down the route, and lists the fits that it leaves to the others."""
    monkeypatch.setattr(spectral, "_DECOMPOSITION", -1e9)
    alone, fits = [], Exact.fits
    monkeypatch.setattr(Exact, "fits", lambda self, work: alone.append(1) or fits(self, work))
    return alone


@pytest.mark.parametrize("shape", [(60, 6), (30, 50)])
@pytest.mark.parametrize("folds", ["repeated", "one out"])
@pytest.mark.parametrize(("standardize", "intercept"), [(True, True), (False, True), (True, False)])
def test_scores_and_predictions_are_those_of_the_fits(
    shape, folds, standardize, intercept, spectrally
):
    (x, y), rng, n = simulate(*shape, 4), np.random.default_rng(1), shape[0]
    x[:, 2], x[:, 3] = 7.0, np.arange(n) == 5
    folds = (
        jm.leave_one_out(n) if folds == "one out" else jm.kfold(jax.random.key(0), n, 4, repeats=2)
    )
    options = {
        "grid": {"l2": L2},
        "weight": rng.uniform(0.5, 2, n),
        "offset": rng.normal(size=y.shape),
    }

    def run(*keep):
        model = lambda l2: models.linear(l2, standardize=standardize, intercept=intercept)  # noqa: E731
        keep = "predictions", "by_target", *keep
        return jm.cross_validate(model, x, y, folds, metrics="mae", keep=keep, **options)

    direct = run()
    assert spectrally == []
    fitted = run("fits")
    assert_allclose(direct.predictions, fitted.predictions, 1e-7)
    assert_array_equal(direct.status, fitted.status)
    for name in ("loss", "mae"):
        assert_allclose(direct.scores[name], fitted.scores[name], 1e-5)
        assert_allclose(direct.by_target[name], fitted.by_target[name], 1e-5, 1e-6)


@pytest.mark.parametrize("namespace", ["numpy", "device"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_targets_scores_match_scikit_learns(dtype, namespace, spectrally):
    (x, y), folds = simulate(90, 8, 5), np.arange(90) % 3
    metrics = {"r2": "r2", "worst": lambda prediction, y: abs(prediction - y).max()}
    model = models.linear(3.0, standardize=False)
    cv = jm.cross_validate(model, x.astype(dtype), y, folds, metrics=metrics, keep="by_target")
    assert spectrally == []
    z = Ridge(3.0).fit(x[folds != 1], y[folds != 1]).predict(x[folds == 1])
    errors, digits = z - y[folds == 1], 1e-3 if dtype == np.float32 else 1e-8
    assert_allclose(cv.by_target["loss"][1], (errors**2).mean(axis=0) / 2, digits)
    assert_allclose(cv.by_target["worst"][1], abs(errors).max(axis=0), digits)
    expected = r2_score(y[folds == 1], z, multioutput="raw_values")
    assert_allclose(cv.by_target["r2"][1], expected, atol=digits)


def test_by_target_under_jit_for_a_lasso_and_in_a_file(tmp_path):
    (x, y), folds = simulate(40, 3, 2), np.arange(40) % 2

    def run(y):
        return jm.cross_validate(models.linear(l1=2.0), x, y, folds, metrics="r2", keep="by_target")

    jm.save(run(y), tmp_path / "cv")
    with jax.enable_x64(True):
        results = jm.load(tmp_path / "cv").by_target, jax.jit(lambda y: run(y).by_target)(y)
    for by_target in results:
        for name, scores in run(y[:, 1]).by_target.items():
            assert_allclose(by_target[name][:, 1:], scores, 1e-6)
    with pytest.raises(ValueError, match="each target"):
        jm.cross_validate(models.logistic(), x, folds, np.arange(40) // 20, keep="by_target")


@pytest.mark.parametrize("folds", [np.arange(40) % 4, np.arange(40)])
def test_a_singular_fit_goes_to_the_accurate_route(folds, spectrally):
    x, y = simulate(40, 4, 3)
    x[:, 3] = x[:, 0] - x[:, 1]
    direct, fitted = (
        jm.cross_validate(models.linear, x, y, folds, grid={"l2": [0.0, 1.0]}, keep=keep)
        for keep in ((), "fits")
    )
    assert (direct.status[0] == jm.Status.RANK_DEFICIENT).all()
    assert_array_equal(direct.status, fitted.status)
    assert_allclose(direct.scores["loss"], fitted.scores["loss"], 1e-7)


@pytest.mark.parametrize("folds", [np.arange(40) % 4, np.arange(40)])
def test_a_held_out_row_changes_no_prediction_but_by_its_own_features(folds, spectrally):
    x, y = simulate(40, 5, 3)

    def predictions(y):
        return jm.cross_validate(models.linear(1.0), x, y, folds, keep="predictions").predictions

    for size in (1e3, 1e7, 1e100):
        changed = y + size * (np.arange(40) == 0)[:, None]
        assert_allclose(predictions(changed)[0], predictions(y)[0], 1e-8)


def test_tuning_each_target_matches_scikit_learn(tmp_path):
    x, y = simulate(80, 10, 12)
    grid, peer = (
        np.geomspace(0.1, 1e5, 7),
        RidgeCV(np.geomspace(0.1, 1e5, 7), alpha_per_target=True),
    )
    make = lambda l2: models.linear(l2, standardize=False)  # noqa: E731
    fit = jm.fit(jm.tune(make, jm.leave_one_out(80), grid={"l2": grid}, per_target=True), x, y)
    assert_allclose(fit.hyper["l2"], peer.fit(x, y).alpha_[None])
    assert len(set(peer.alpha_)) > 2 and fit.cv.by_target["loss"].shape == (7, 80, 12)
    assert_allclose(fit.params.coef, peer.coef_.T, 1e-7)
    assert_allclose(jm.fit(make(**fit.hyper), x, y).objective, fit.objective)
    jm.save(fit, tmp_path / "fit")
    assert_allclose(jm.predict(jm.load(tmp_path / "fit"), x), peer.predict(x), 1e-8)
    with pytest.raises(ValueError, match="for each target"):
        jm.laplace(fit, x, y)


def test_nested_tuning_of_each_target_on_a_table_equals_that_of_each_alone():
    (x, y), key = simulate(60, 2, 3), jax.random.key(0)
    table = pd.DataFrame(
        {"a": x[:, 0], "b": np.where(x[:, 1] > 12, np.nan, x[:, 1]), "c": [*"uvw"] * 20}
    )

    def scores(y, **options):
        make = lambda l2: models.linear(l2, preprocess=preprocessing.impute("mean"))  # noqa: E731
        tuned = jm.tune(make, np.arange(60) % 5, grid={"l2": L2}, metric="r2", **options)
        return jm.cross_validate(tuned, table, y, 2, key=key, keep="by_target").by_target["loss"]

    assert_allclose(scores(y, per_target=True), np.hstack([scores(each) for each in y.T]), 1e-8)


def test_an_l2_for_each_target_has_a_gradient():
    (x, y), folds, l2 = simulate(40, 3, 2), np.arange(40) % 2, np.array([[2.0, 30.0]])

    def loss(l2):
        return jm.cross_validate(models.linear(l2), x, y, folds).mean["loss"]

    with jax.enable_x64(True):
        slopes = jax.grad(loss)(l2)
    steps = 1e-4 * np.eye(2)[:, None]
    assert_allclose(slopes[0], [(loss(l2 + h) - loss(l2 - h)) / 2e-4 for h in steps], 1e-5)


@pytest.mark.parametrize(
    "model", [models.linear(np.ones((1, 3))), models.linear(np.ones((1, 2)), l1=1.0)]
)
def test_a_bad_l2_for_each_target(model):
    with pytest.raises(ValueError, match="for each target"):
        jm.fit(model, *simulate(20, 3, 2))


def test_targets_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr("jaxml._programs.memory.on_host", lambda: 10**6)
    with pytest.raises(MemoryError, match="targets"):
        jm.cross_validate(models.linear(1.0), *simulate(50, 60, 2000), np.arange(50) % 5)


@pytest.mark.parametrize("l2", [0.0, 5.0])
def test_errors_of_many_targets_are_those_of_each(l2):
    x, y = simulate(300, 3, 150)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": np.arange(300) % 40}).astype(
        {"c": "category"}
    )
    errors, last = (
        jm.laplace(jm.fit(models.linear(l2), table, a), table, a) for a in (y, y[:, -1])
    )
    assert_allclose(errors.se.coef[:, -1], last.se.coef, 1e-8)
    assert_allclose([errors.scale[-1], errors.df], [last.scale, last.df], 1e-8)
    assert_allclose(errors.predict(table[:3]).lower[:, -1], last.predict(table[:3]).lower, 1e-8)
    frame = errors.to_frame().reset_index()
    assert_allclose(frame[frame.target == 149]["se"], last.to_frame()["se"], 1e-8)
    assert "R-squared" in str(errors)
    with pytest.raises(ValueError, match="limit is 5000"):
        errors.wald()


def test_a_tuned_fit_prints_and_traces():
    (x, y), folds = simulate(40, 3, 4), np.arange(40) % 2
    model = jm.tune(models.linear, folds, grid={"l2": L2}, per_target=True)
    fit = jm.fit(model, x, y)
    assert "of 4 targets" in str(fit)
    with jax.enable_x64(True):
        assert_allclose(
            jax.jit(lambda y: jm.fit(model, x, y).params.coef)(y), fit.params.coef, 1e-7
        )
    masked = jm.tune(
        lambda l2: models.linear(l2 * np.arange(3)), folds, grid={"l2": L2}, per_target=True
    )
    with pytest.raises(ValueError, match="per_target"):
        jm.fit(masked, x, y[:, :3])


def test_float32_keeps_its_digits_beside_a_huge_row_and_sees_collinearity(spectrally):
    (x, y), folds = simulate(20, 50, 30), np.arange(20) % 4
    x[0], y[0] = 1e3 * x[0], 1e7 * y[0]
    model, (x, y) = models.linear(1.0, standardize=False), (np.float32(x), np.float32(y))
    narrow, wide = (
        jm.cross_validate(model, a, y, folds).scores["loss"] for a in (x, np.float64(x))
    )
    assert_allclose(narrow, wide, 1e-3)
    x = np.float32(1e4 + simulate(20, 2, 1)[0])
    x = np.column_stack([x, x.sum(axis=1)])
    assert jm.fit(models.linear([[0.0, 1.0]]), x, y[:, :2]).status == jm.Status.RANK_DEFICIENT


def test_tests_of_many_targets_hold_their_level():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(60):
        x, y = (
            rng.normal(size=(20, 3)),
            rng.normal(size=(20, 60)) * np.geomspace(1e-3, 1e3, 60)[None],
        )
        few, many = (jm.laplace(jm.fit(models.linear(), a, y), a, y) for a in (x[:, :1], x))
        p_values.append([many.wald().p_value, jm.likelihood_ratio(few, many).p_value])
    assert (stats.kstest(p_values, "uniform").pvalue > 0.01).all()


def test_a_targets_sandwich_errors_ignore_the_others_units():
    x, y = simulate(50, 3, 2)
    y = y * [[1e-6, 1e6]]
    both, one = (jm.laplace(jm.fit(models.linear(), x, a), x, a, robust=True) for a in (y, y[:, 0]))
    assert_allclose(both.se.coef[:, 0], one.se.coef, 1e-4)
