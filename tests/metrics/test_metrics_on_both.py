"""Every built-in metric as cross-validation applies it, on NumPy and on JAX."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics as sk

from jaxml import metrics
from jaxml._data.folds import Folds
from jaxml._runtime.precision import to_device
from jaxml.metrics._scoring import scoring_of
from jaxml.selection import _metric_scores

N, FITS = 150, (3, 2)
RNG = np.random.default_rng(0)
# Uneven folds, of which the last has no weight, and some rows in none.
IDS = RNG.permutation(np.repeat([-1, 0, 1, 2, 3], [6, 70, 35, 35, 4]))
FOLDS = Folds(np.int32([IDS]), 4)
WEIGHT = np.where(IDS == 3, 0, RNG.integers(4, size=N))
TWO, THREE, X = RNG.integers(2, size=N), RNG.integers(3, size=N), RNG.normal(size=(N, 2))
# Few distinct rows make ties.
Z = np.float32(RNG.normal(size=(25, *FITS, 3)))[RNG.integers(25, size=N)].astype(float)


def of_labels(function, **options):
    return lambda y, p: function(y, p.argmax(axis=1), **options)


def of_probabilities(function, **options):
    return lambda y, p: function(y, p[:, 1] if p.shape[1] == 2 else p, **options)


def harrell(y, risk):
    time, event = y[:, 0], y[:, 1] > 0
    pairs = event[:, None] & ((time > time[:, None]) | ((time == time[:, None]) & ~event))
    return np.mean(np.sign(risk[:, None] - risk)[pairs] + 1) / 2


def binned_gap(y, p):
    return abs(np.bincount((10 * p).astype(int), y - p)).sum() / len(y)


def logistic_slope(y, p):
    return sm.Logit(y, sm.add_constant(special.logit(p))).fit(disp=0, tol=1e-14).params[1]


ANY_CLASSES = [
    (metrics.accuracy, of_labels(sk.accuracy_score)),
    (metrics.balanced_accuracy, of_labels(sk.balanced_accuracy_score)),
    (metrics.matthews, of_labels(sk.matthews_corrcoef)),
    (metrics.log_loss, sk.log_loss),
    (metrics.brier, of_probabilities(sk.brier_score_loss)),
    (metrics.average_precision, of_probabilities(sk.average_precision_score)),
    *(
        (partial(ours, average=average), read(theirs, average=average))
        for average in ("macro", "micro", "weighted")
        for ours, read, theirs in [
            (metrics.f1, of_labels, sk.f1_score),
            (metrics.roc_auc, of_probabilities, partial(sk.roc_auc_score, multi_class="ovr")),
        ]
    ),
]
SPECIFICITY = of_labels(sk.recall_score, pos_label=0)
TWO_CLASSES = [
    (metrics.precision, of_labels(sk.precision_score)),
    (metrics.recall, of_labels(sk.recall_score)),
    (metrics.specificity, SPECIFICITY),
    (metrics.false_positive_rate, lambda y, p: 1 - SPECIFICITY(y, p)),
    (partial(metrics.fbeta, beta=2), of_labels(sk.fbeta_score, beta=2)),
    (metrics.calibration_error, of_probabilities(binned_gap)),
    (metrics.calibration_slope, of_probabilities(logistic_slope)),
]
BERNOULLI = partial(metrics.deviance, family="bernoulli"), lambda y, p: 2 * sk.log_loss(y, p)
MEANS = [
    (metrics.mse, sk.mean_squared_error),
    (metrics.rmse, sk.root_mean_squared_error),
    (metrics.mae, sk.mean_absolute_error),
    (metrics.r2, sk.r2_score),
    (partial(metrics.pinball, quantile=0.3), partial(sk.mean_pinball_loss, alpha=0.3)),
    (partial(metrics.deviance, family="normal"), sk.mean_squared_error),
]
POSITIVE_MEANS = [
    (partial(metrics.deviance, family="poisson"), sk.mean_poisson_deviance),
    (partial(metrics.deviance, family="gamma"), sk.mean_gamma_deviance),
]
AGREEMENTS = [
    (metrics.adjusted_rand, of_labels(sk.adjusted_rand_score)),
    (metrics.normalized_mutual_information, of_labels(sk.normalized_mutual_info_score)),
]
CASES = {
    "logit": ("logit", Z[..., 0], TWO * 1.0, [*ANY_CLASSES, *TWO_CLASSES, BERNOULLI]),
    "two logits": ("logits", Z[..., :2], TWO, ANY_CLASSES + TWO_CLASSES),
    "three logits": ("logits", Z, THREE, ANY_CLASSES),
    "mean": ("mean", np.exp(Z[..., 0]), THREE + 0.5, MEANS + POSITIVE_MEANS),
    "log mean": ("log_mean", Z[..., 0], THREE + 0.5, MEANS + POSITIVE_MEANS),
    "risk": ("log_mean", Z[..., 0], np.c_[THREE, TWO] * 1.0, [(metrics.concordance, harrell)]),
    "two means": ("mean", Z[..., :2], X, MEANS),
    "clusters": ("clusters", Z, THREE, AGREEMENTS),
    "silhouette": ("clusters", Z, X, [(metrics.silhouette, of_labels(sk.silhouette_score))]),
}


def predicted(kind, raw):
    if kind in ("mean", "log_mean"):
        return raw if kind == "mean" else np.exp(raw)
    return special.softmax(np.c_[0 * raw, raw] if kind == "logit" else raw, axis=1)


def spoiled(values, dtype):
    """Rows of zero weight hold what no metric accepts."""
    values = values.astype(dtype if values.dtype.kind == "f" else "int32")
    values[WEIGHT == 0] = np.nan if values.dtype.kind == "f" else -7
    return values


def scores(functions, kind, raw, y, weight, folds=FOLDS, place=lambda arrays: arrays):
    blocks, scorings = folds.blocks(), tuple(map(scoring_of, functions))
    arrays = place((raw[blocks.rows()], y, weight, blocks))
    return _metric_scores.built_in_scores(*arrays, kind, scorings, folds.n, False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_both_namespaces_equal_scikit_learn_on_repeated_rows(case, dtype, compilations):
    kind, raw, y, pairs = CASES[case]
    arguments = [ours for ours, _ in pairs], kind, spoiled(raw, dtype), spoiled(y, dtype)
    on_host = scores(*arguments, WEIGHT.astype(dtype))
    assert not compilations
    assert {type(each) for each in on_host} == {np.ndarray}
    with jax.enable_x64(dtype == "float64"):
        compiled = jax.device_get(scores(*arguments, WEIGHT.astype(dtype), place=to_device))
    tolerance = 3e-6 if dtype == "float32" else 1e-8 if case == "silhouette" else 1e-12
    for (ours, theirs), first, second in zip(pairs, on_host, compiled, strict=True):
        assert first.dtype == second.dtype == dtype
        assert first.shape == (FITS[0], 4, FITS[1])
        assert np.isnan(first[:, 3]).all()
        assert_allclose(first, second, tolerance, tolerance, err_msg=str(ours))
        for model, fold, seed in (0, 0, 1), (1, 1, 0), (2, 2, 1):
            rows = np.repeat(np.arange(N), WEIGHT * (fold == IDS))
            expected = theirs(y[rows], predicted(kind, raw[rows, model, seed]))
            assert_allclose(
                first[model, fold, seed], expected, tolerance, tolerance, True, str(ours)
            )


def test_every_metric_has_a_case():
    covered = {getattr(f, "func", f).__name__ for *_, pairs in CASES.values() for f, _ in pairs}
    arrays = {"confusion_matrix", "roc_curve", "precision_recall_curve"}
    assert covered | arrays == set(filter(str.islower, metrics.__all__))


@pytest.mark.parametrize("case", CASES)
def test_chunks_change_nothing_and_a_failed_fit_spoils_only_its_own_score(case, monkeypatch):
    kind, raw, y, pairs = CASES[case]
    functions, weight, failed = [ours for ours, _ in pairs], np.ones(N), raw.copy()
    expected = np.array(scores(functions, kind, raw, y, weight))
    failed[np.argmax(IDS == 1), 2, 0], expected[:, 2, 1, 0] = np.nan, np.nan
    assert_allclose(scores(functions, kind, failed, y, weight), expected, 1e-12, 1e-15)
    monkeypatch.setattr(_metric_scores, "_CHUNK", 150)
    assert_allclose(scores(functions, kind, failed, y, weight), expected, 1e-12, 1e-15)


@pytest.mark.parametrize("row", [[0, np.nan, 1], [-np.inf] * 3])
def test_one_row_without_a_likeliest_class_spoils_a_large_fold(row):
    n = 20_000
    raw, y = np.zeros((n, 1, 1, 3), "float32"), np.zeros(n, "int32")
    raw[n // 2] = row
    arguments = [metrics.accuracy], "logits", raw, y, np.ones(n, "float32"), Folds(y[None], 1)
    assert np.isnan([scores(*arguments), scores(*arguments, place=to_device)]).all()


def test_leave_one_out_in_two_layers():
    folds, raw = Folds(np.int32([np.arange(N), np.arange(N)[::-1]]), N), Z[..., 0]
    functions = metrics.accuracy, metrics.roc_auc
    accuracy, auc = scores(functions, "logit", raw, TWO, WEIGHT * 0.5, folds)
    right = np.where(WEIGHT > 0, (raw.T > 0) == TWO, np.nan).transpose(1, 2, 0)
    assert_array_equal(accuracy, np.concatenate([right, right[:, ::-1]], axis=1))
    assert np.isnan(auc).all()


@pytest.mark.parametrize("name", [name for name in metrics.__all__ if name.islower()])
@pytest.mark.parametrize("x64", [False, True])
def test_a_metric_of_host_data_compiles_nothing_and_returns_a_jax_array(name, x64, compilations):
    metric, weight = getattr(metrics, name), pd.Series(WEIGHT / 2)
    y = np.c_[THREE, TWO] if name == "concordance" else TWO
    soft = "curve" in name or name in ("log_loss", "brier", "roc_auc", "average_precision")
    given = spoiled(special.expit(X[:, 0]) if soft else 1.0 * (X[:, 0] > 0), float) + (
        name == "deviance"
    )
    with jax.enable_x64(x64):
        found = metric(given, spoiled(y, float).tolist(), weight=weight)
        unweighted = metric(given[WEIGHT > 0], y[WEIGHT > 0])
    assert not compilations
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((found, unweighted)))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float64" if x64 else "float32"}


def test_the_deviance_of_text_labels_compiles_nothing(compilations):
    assert_allclose(metrics.deviance([0.5, 0.5], ["a", "b"], family="bernoulli"), np.log(4), 1e-6)
    assert not compilations


def test_the_plots_of_a_classifier_compile_nothing(compilations):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from jaxml import plot

    axes = figure.subplots(3)
    plot.roc(Z[:, 0, 0], THREE, weight=WEIGHT, ax=axes[0])
    plot.precision_recall(X[:, 0], TWO, ax=axes[1])
    plot.confusion_matrix(TWO, THREE, weight=WEIGHT / 2, ax=axes[2])
    assert not compilations


def test_float32_sums_do_not_drift_on_the_host():
    n = 2**20
    tenth, y = np.full((n, 2), 0.1, "float32"), np.arange(n) % 2
    assert_allclose(metrics.mae(tenth, 0 * tenth, weight=tenth[:, 0]), 0.1, 1e-7)
    found = metrics.roc_curve(np.float32(np.arange(n)), y, weight=tenth[:, 0])
    assert_allclose(np.asarray(found.true_positive_rate)[::2], np.linspace(0, 1, n // 2 + 1), 2e-7)


def test_counts_are_exact_on_the_host_past_the_integers_of_float32():
    weight, y = np.array([2**24, 1, 1, 1, 1]), np.zeros(5, int)
    found = metrics.confusion_matrix([0, 0, 0, 0, 1], y, weight=weight)
    assert_array_equal(found, [[2**24 + 3, 1], [0, 0]])
    assert float(metrics.accuracy([0, 1, 1, 1, 1], y, weight=np.float32(weight))) < 1
