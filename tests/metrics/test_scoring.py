"""Built-in metrics applied to a model's raw output, as cross-validation calls them."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics as sk

from jaxml import metrics
from jaxml._math.output import Output
from jaxml.metrics._scoring import scoring_of

RNG = np.random.default_rng(0)
Z, WEIGHT = RNG.normal(size=(30, 3)), RNG.uniform(size=30)
TWO, THREE = RNG.integers(2, size=30), RNG.integers(3, size=30)

OF_LABELS = [
    (metrics.accuracy, sk.accuracy_score),
    (metrics.balanced_accuracy, sk.balanced_accuracy_score),
    (metrics.matthews, sk.matthews_corrcoef),
    (partial(metrics.f1, average="macro"), partial(sk.f1_score, average="macro")),
]
OF_TWO_LABELS = [
    (metrics.precision, sk.precision_score),
    (metrics.recall, sk.recall_score),
    (metrics.specificity, partial(sk.recall_score, pos_label=0)),
    (partial(metrics.fbeta, beta=2), partial(sk.fbeta_score, beta=2)),
]
OF_PROBABILITIES = [
    (metrics.roc_auc, partial(sk.roc_auc_score, multi_class="ovr")),
    (metrics.average_precision, sk.average_precision_score),
    (metrics.log_loss, sk.log_loss),
    (metrics.brier, sk.brier_score_loss),
]
OF_MEANS = [
    (metrics.mse, sk.mean_squared_error),
    (metrics.rmse, sk.root_mean_squared_error),
    (metrics.mae, sk.mean_absolute_error),
    (metrics.r2, sk.r2_score),
    (partial(metrics.deviance, family="poisson"), sk.mean_poisson_deviance),
]


def check_with_padding(pairs, kind, raw, y):
    """Each pair holds a metric and its expected value."""

    def padded(values, fill):
        return np.concatenate([np.full((2, *values.shape[1:]), fill, values.dtype), values])

    def score(raw, y, weight):
        return [scoring_of(metric)(Output(kind, raw), y, weight) for metric, _ in pairs]

    raws = np.stack([padded(raw, fill) for fill in (np.nan, np.inf, -np.inf)])
    found = jax.jit(jax.vmap(score, (0, None, None)))(raws, padded(y, -1), padded(WEIGHT, 0))
    assert_allclose(found, [[value] * 3 for _, value in pairs], rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "raw", "y"),
    [("logit", Z[:, 0], TWO * 1.0), ("logits", Z[:, :2], TWO), ("logits", Z, THREE)],
    ids=["logit", "two columns", "three columns"],
)
def test_classifiers(kind, raw, y):
    p = special.softmax(raw if raw.ndim == 2 else np.c_[0 * raw, raw], axis=1)
    binary = p.shape[1] == 2
    groups = (
        (OF_LABELS + OF_TWO_LABELS * binary, p.argmax(1)),
        (OF_PROBABILITIES, p[:, 1] if binary else p),
    )
    pairs = [(m, f(y, given, sample_weight=WEIGHT)) for group, given in groups for m, f in group]
    check_with_padding(pairs, kind, raw, y)


@pytest.mark.parametrize("kind", ["mean", "log_mean"])
def test_regressions(kind):
    mean, y = np.exp(Z[:, 0]), THREE * 1.0
    pairs = [(metric, f(y, mean, sample_weight=WEIGHT)) for metric, f in OF_MEANS]
    check_with_padding(pairs, kind, mean if kind == "mean" else Z[:, 0], y)


def score(metric, kind, raw, y, family=None):
    def call(raw, y):
        return scoring_of(metric).with_family(family)(Output(kind, raw), y, np.ones(len(y)))

    return float(jax.jit(call)(np.float32(raw), np.array(y)))


def test_saturated_probabilities_make_no_ties_and_no_infinities():
    z, y = np.array([200, 210, 220, 230]), [0, 0, 1, 1]
    assert score(metrics.roc_auc, "logit", z, y) == pytest.approx(1)
    assert score(metrics.roc_auc, "logits", np.c_[0 * z, z], y) == pytest.approx(1)
    assert score(metrics.log_loss, "logit", z, y) == pytest.approx(102.5)
    leading = np.c_[np.zeros((3, 2)), [210, 220, 230]] + np.eye(3) * 50
    assert score(metrics.roc_auc, "logits", leading, [0, 1, 2]) == pytest.approx(1)
    assert score(metrics.deviance, "log_mean", [-200], [1.0], "poisson") == pytest.approx(398)


def test_a_class_of_probability_zero():
    raw = [[1, 0, -np.inf], [0, 1, -np.inf], [0, 2, -np.inf]]
    assert score(metrics.roc_auc, "logits", raw, [0, 1, 2]) == pytest.approx((1 + 0.5 + 0.5) / 3)
    assert score(metrics.log_loss, "logits", raw, [0, 1, 2]) == np.inf


@pytest.mark.parametrize(
    "metric", [metrics.accuracy, metrics.f1, metrics.roc_auc, metrics.log_loss]
)
def test_a_failed_fit_scores_nan(metric):
    assert np.isnan(score(metric, "logit", [np.nan, 1], [0, 1]))


@pytest.mark.parametrize(
    ("metric", "kind", "raw", "message"),
    [
        (metrics.accuracy, "mean", Z[:, 0], "scores a classifier"),
        (metrics.mse, "logit", Z[:, 0], "scores a regression"),
        (metrics.f1, "logits", Z, "Choose an average"),
        (metrics.deviance, "mean", Z[:, 0], "family"),
    ],
)
def test_a_metric_that_does_not_fit_the_model(metric, kind, raw, message):
    with pytest.raises(ValueError, match=message):
        score(metric, kind, raw, TWO)


def test_equal_partials_give_equal_scorings():
    first = scoring_of(partial(metrics.fbeta, beta=2.0, average="macro", undefined=float("nan")))
    second = scoring_of(partial(partial(metrics.fbeta, average="macro"), beta=np.float32(2)))
    assert first == second
    assert hash(first) == hash(second)
    assert first != scoring_of(partial(metrics.fbeta, beta=3.0, average="macro"))


def test_directions():
    lower = {"false_positive_rate", "log_loss", "brier", "mse", "rmse", "mae", "deviance"}
    lower |= {"pinball", "calibration_error"}
    for name in metrics.__all__:
        if name.islower() and "curve" not in name and name != "confusion_matrix":
            expected = None if name == "calibration_slope" else name not in lower
            assert scoring_of(getattr(metrics, name)).higher_is_better == expected


def test_other_functions_have_no_scoring():
    for function in (lambda p, y: 0, np.mean, partial(metrics.mse, Z), "mse", []):
        assert scoring_of(function) is None


@pytest.mark.parametrize(
    "function",
    [metrics.roc_curve, partial(metrics.f1, average=None), partial(metrics.f1, classes=2)],
)
def test_built_in_metrics_that_cannot_score(function):
    with pytest.raises(ValueError, match=r"metrics\."):
        scoring_of(function)
