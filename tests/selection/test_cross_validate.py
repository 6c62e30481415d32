"""Cross-validation against scikit-learn, and on inputs that trouble it."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import FOLDS, N, pairs, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, model_selection
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxml as jm
from jaxml import losses, metrics, models

FAMILIES = ["linear", "logistic", "softmax", "poisson"]
GRID = {"l2": [0.1, 10.0]}


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("breast_cancer", "logistic"),
        ("iris", "softmax"),
        ("digits", "softmax"),
        ("diabetes", "linear"),
    ],
)
def test_fold_scores_equal_a_scikit_learn_pipeline(name, family):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    regression = family == "linear"
    folds = jm.kfold(jax.random.key(0), len(y), 4, stratify=None if regression else y)
    scoring = ["neg_mean_squared_error"] if regression else ["neg_log_loss", "accuracy"]
    expected = []
    for l2 in GRID["l2"]:
        model = (
            Ridge(l2) if regression else LogisticRegression(C=1 / l2, solver="newton-cg", tol=1e-12)
        )
        pipeline = make_pipeline(StandardScaler(), model)
        found = model_selection.cross_validate(pipeline, x, y, cv=folds.indices(), scoring=scoring)
        expected.append([abs(found[f"test_{score}"]) for score in scoring])
    metric, names = (
        (metrics.mse, ["mse"]) if regression else (metrics.accuracy, ["loss", "accuracy"])
    )
    for dtype, tol in (np.float64, 1e-6), (np.float32, 1e-3):
        cv = jm.cross_validate(
            getattr(models, family), x.astype(dtype), y, folds, grid=GRID, metrics=[metric]
        )
        assert cv.scores["loss"].dtype == dtype
        assert_allclose(np.stack([cv.scores[name] for name in names], 1), expected, tol)


def awkward(kind, x, y):
    """Makes fold 0's training rows unlike the whole."""
    if kind == "outlier":
        x[0, 1] = 1e12
    elif kind == "constant":
        x[:, 2] = 0.3 + (np.arange(N) == 4)
    elif kind == "collinear":
        x[:, 3] = x[:, 2] + (np.arange(N) == 4)
    elif kind == "rare":
        x[:, 2] = np.isin(np.arange(N), [4, 5, 6])
        y[4:7] = 1, 0, 0
    return x, y


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.usefixtures("namespace")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_fold_equals_a_fit_to_its_rows_alone(family):
    make, grid = getattr(models, family), [0, 1e-4, 3]
    weight = np.random.default_rng(0).uniform(0.5, 2, N) * (np.arange(N) % 11 != 10)
    for seed, kind in enumerate(["plain", "outlier", "constant", "collinear", "rare"]):
        x, y = awkward(kind, *simulate(family, seed))
        cv = jm.cross_validate(make, x, y, FOLDS, grid={"l2": grid}, weight=weight, keep="fits")
        for (i, l2), fold in zip([*enumerate(grid)] * 2, [0, 0, 0, 1, 1, 1], strict=True):
            alone = jm.fit(make(l2), x, y, weight=weight * (fold != FOLDS))
            assert cv.status[i, fold] == alone.status, (kind, l2, fold)
            if alone.usable:
                assert_allclose(
                    cv.fits[i, fold].params.coef, alone.params.coef, 1e-4, 1e-6, err_msg=kind
                )
                assert_allclose(cv.fits[i, fold].objective, alone.objective, 1e-9)
        if kind == "constant":
            assert_array_equal(cv.fits.params.coef[:, 0, 2], 0)


@pytest.mark.usefixtures("namespace")
def test_float32_holds_when_a_rare_column_separates_a_fold():
    x, y = awkward("rare", *simulate("logistic"))
    grid = {"l2": [1e-3, 0.1, 3]}
    single, double = (
        jm.cross_validate(models.logistic, x.astype(t), y, FOLDS, grid=grid) for t in "fd"
    )
    assert_allclose(single.scores["loss"], double.scores["loss"], 1e-3)


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.TimeSeriesSplit(3, gap=2),
        model_selection.ShuffleSplit(3, random_state=0),
        model_selection.RepeatedKFold(n_splits=7, n_repeats=2, random_state=0),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_any_scikit_learn_splitter(splitter):
    x, y = simulate("linear")
    cv = jm.cross_validate(models.linear(2), x, y, splitter.split(x), metrics=[metrics.mse])
    pipeline = make_pipeline(StandardScaler(), Ridge(2))
    expected = model_selection.cross_val_score(
        pipeline, x, y, cv=splitter, scoring="neg_mean_squared_error"
    )
    assert_allclose(cv.scores["mse"], -expected)
    assert (cv.folds.train is None) == isinstance(splitter, model_selection.RepeatedKFold)


def test_weights_reach_the_score():
    cv = jm.cross_validate(
        models.linear(),
        np.zeros((4, 0)),
        [0, 10, 0, 10],
        [0, 0, 1, 1],
        weight=[9, 1, 9, 1],
        metrics=[metrics.mse],
    )
    assert_allclose(cv.mean["mse"], 9)


def test_scaling_does_not_leak():
    x = [0, 1, 2, 3, 4, 50]
    cv = jm.cross_validate(models.linear(l2=1), x, x, jm.kfold(None, 6, 3), metrics=[metrics.mse])
    assert_allclose(cv.mean["mse"], 20.125, 1e-4)


def test_a_class_absent_from_a_training_fold():
    y = ["a", "b"] * 4 + ["c"]
    with pytest.warns(jm.FitWarning, match="Class 'c' is absent from the training rows of fold 2"):
        cv = jm.cross_validate(
            models.softmax(l2=1), np.arange(9), y, jm.kfold(None, 9, 3), keep="predictions"
        )
    assert cv.status.tolist() == [0, 0, jm.Status.CLASS_ABSENT]
    assert_array_equal(cv.predictions[6:, 2], 0)
    assert cv.scores["loss"][2] == np.inf
    two = make_pipeline(StandardScaler(), LogisticRegression(C=2, tol=1e-12)).fit(np.c_[:6], y[:6])
    assert_allclose(cv.predictions[6:, :2], two.predict_proba(np.c_[6:9]), 1e-6)


def test_a_logistic_fold_with_one_class():
    with pytest.warns(jm.FitWarning, match="Class 1 is absent"):
        cv = jm.cross_validate(
            models.logistic(1),
            simulate("logistic")[0],
            (np.arange(N) % 8 == 0) * 1,
            FOLDS,
            keep="predictions",
        )
    assert_array_equal(cv.predictions[FOLDS == 0], 0)


def test_a_failed_candidate_never_wins():
    x, _ = simulate("logistic")
    with pytest.warns(
        jm.FitWarning, match=r"4 of 8 fits failed: no finite optimum \(l2=0 in every fold\)"
    ) as caught:
        cv = jm.cross_validate(models.logistic, x, x[:, 0] > 0.1, FOLDS, grid={"l2": [0, 1]})
    assert len(caught) == 1
    assert np.isnan(cv.mean["loss"][0])
    assert cv.best == {"l2": 1}
    assert "no finite optimum" in repr(cv)


def test_an_undefined_metric_has_no_winner_but_pooled_predictions_do():
    y = np.array([0, 1.1, 1.9, 3.2, 3.9, 5.1])
    cv = jm.cross_validate(
        models.linear,
        np.arange(6),
        y,
        np.arange(6),
        grid={"l2": [0, 1]},
        metrics=[metrics.r2],
        keep="predictions",
    )
    assert np.isnan(cv.scores["r2"]).all()
    with pytest.raises(ValueError, match=r"No candidate wins.*undefined"):
        cv.best_by("r2")
    assert_allclose(sk.r2_score(y, cv.predictions[0]), 0.9926285, 1e-7)


def test_mean_se_and_a_mixed_grid():
    x, y = simulate("linear")
    ids = np.repeat([0, 1, 2, 3], [10, 20, 30, 60])
    cv = jm.cross_validate(
        models.linear, x, y, ids, grid={**GRID, "intercept": [True, False]}, keep="fits"
    )
    cv = pickle.loads(pickle.dumps(cv))
    alone = jm.cross_validate(models.linear(10, intercept=False), x, y, pairs(ids))
    assert_allclose(cv.scores["loss"][1, 1], alone.scores["loss"])
    assert_allclose(alone.mean["loss"], np.average(alone.scores["loss"], weights=[1, 2, 3, 6]))
    assert_allclose(
        alone.se["loss"] ** 2 * 3, np.cov(alone.scores["loss"], aweights=[1, 2, 3, 6], ddof=0)
    )
    assert_array_equal(cv.fits.params.intercept[:, 1], 0)
    assert repr(cv).splitlines()[1].split() == ["l2", "intercept", "loss", "loss", "se", "status"]


def test_own_metrics_see_exactly_the_held_out_rows():
    x, y = simulate("logistic")
    own = {"worst": lambda p, y: np.abs(p - y).max(), "rows": lambda p, y, weight: len(weight)}
    cv = jm.cross_validate(models.logistic, x, y, FOLDS, grid=GRID, metrics=own, keep="predictions")
    assert_allclose(cv.scores["worst"][:, 1], np.abs(cv.predictions - y)[:, FOLDS == 1].max(1))
    assert_array_equal(cv.scores["rows"], 30)
    with pytest.raises(ValueError, match="higher_is_better"):
        cv.best_by("worst")
    with pytest.raises(ValueError, match="must take weight="):
        jm.cross_validate(models.logistic, x, y, FOLDS, grid=GRID, metrics=own, weight=1.0 + y)


def test_a_grid_over_the_loss_needs_a_metric():
    def robust(delta):
        return models.custom(
            lambda key: jnp.zeros(4), jnp.dot, functools.partial(losses.huber, delta=delta)
        )

    cv = jm.cross_validate(
        robust, *simulate("linear"), FOLDS, grid={"delta": [0.1, 2.0]}, metrics=[metrics.mse]
    )
    assert (cv.status == jm.Status.CONVERGED).all()
    with pytest.raises(ValueError, match="changes the loss"):
        _ = cv.best
    assert cv.best_by("mse") == {"delta": [0.1, 2.0][np.argmin(cv.mean["mse"])]}


def test_under_jit_and_vmap():
    x, y = simulate("softmax")
    keys = jax.random.split(jax.random.key(0), 2)

    def run(key, x, y, grid):
        folds = jm.kfold(key, N, 4, stratify=y)
        make = functools.partial(models.softmax, classes=3)
        own = {"top": lambda p, y, weight: weight @ p.max(1), "accuracy": metrics.accuracy}
        cv = jm.cross_validate(make, x, y, folds, grid={"l2": grid}, metrics=own)
        return cv, cv.best["l2"]

    traced = jax.jit(jax.vmap(run, (0, None, None, None)))
    grid = np.array(GRID["l2"])
    (batch, best), (plain, chosen) = traced(keys, x, y, grid), run(keys[1], x, y, grid)
    for name in plain.mean:
        assert_allclose(batch.mean[name][1], plain.mean[name], 1e-4)
    assert_allclose(best[1], chosen)
    for bad in (x * np.nan, y, grid), (x, np.where(np.arange(N) == 7, 3, y), grid):
        spoiled, _ = traced(keys, *bad)
        assert np.isnan(spoiled.scores["loss"]).all()
        assert (spoiled.status == jm.Status.BAD_INPUT).all()
    mixed, _ = traced(keys, x, y, np.array([-1.0, 10]))
    assert np.isnan(mixed.mean["loss"][:, 0]).all()
    assert_allclose(mixed.mean["loss"][:, 1], batch.mean["loss"][:, 1], 1e-4)
