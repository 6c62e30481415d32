"""One contract for every metric against scikit-learn, then the cases that are hard for them."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics as sk

from jaxml import metrics

N = 40
RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(4, size=N)
BINARY, THREE = RNG.integers(2, size=(2, N)), RNG.integers(3, size=(2, N))
SCORES = RNG.integers(1, 8, size=N) / 8, BINARY[1]
PROBABILITIES = RNG.multinomial(13, [1 / 3] * 3, N) / 16 + 1 / 16, THREE[1]
MEANS, TABLE = RNG.gamma(2, size=(2, N)), RNG.normal(size=(2, N, 2))
COUNTS = MEANS[0], RNG.poisson(MEANS[0]) * 1.0
AVERAGES = ("macro", "micro", "weighted", None)


def by_class(binary_metric, average):
    """scikit-learn's binary metric, for each class against the rest."""

    def reference(y, p, sample_weight):
        y, p = np.eye(3, dtype=int)[y], np.eye(3, dtype=int)[p]
        if average == "micro":
            return binary_metric(y.ravel(), p.ravel(), sample_weight=sample_weight.repeat(3))
        each = [binary_metric(y[:, c], p[:, c], sample_weight=sample_weight) for c in range(3)]
        weights = sample_weight @ y if average == "weighted" else None
        return np.average(each, weights=weights) if average else each

    return reference


def cases():
    specificity = partial(sk.recall_score, pos_label=0)
    for ours, theirs in (
        (metrics.precision, sk.precision_score),
        (metrics.recall, sk.recall_score),
        (metrics.f1, sk.f1_score),
        (partial(metrics.fbeta, beta=2), partial(sk.fbeta_score, beta=2)),
        (metrics.specificity, specificity),
        (metrics.false_positive_rate, lambda *a, **k: 1 - specificity(*a, **k)),
        (metrics.matthews, sk.matthews_corrcoef),
    ):
        yield ours, theirs, BINARY
        some = ("micro",) if ours is metrics.specificity else ("macro",)
        for average in AVERAGES if ours in (metrics.f1, metrics.matthews) else some:
            reference = by_class(theirs, average)
            if ours is metrics.f1:
                reference = partial(theirs, average=average)
            yield partial(ours, average=average, classes=3), reference, THREE
    yield metrics.accuracy, sk.accuracy_score, THREE
    yield partial(metrics.balanced_accuracy, classes=3), sk.balanced_accuracy_score, THREE
    yield partial(metrics.matthews, classes=3), sk.matthews_corrcoef, THREE
    yield partial(metrics.confusion_matrix, classes=3), sk.confusion_matrix, THREE
    for ours, theirs in (
        (metrics.roc_auc, partial(sk.roc_auc_score, multi_class="ovr")),
        (metrics.average_precision, sk.average_precision_score),
    ):
        yield ours, theirs, SCORES
        for average in AVERAGES if ours is metrics.roc_auc else ("macro",):
            yield partial(ours, average=average), partial(theirs, average=average), PROBABILITIES
    for data in (SCORES, PROBABILITIES):
        yield metrics.log_loss, sk.log_loss, data
        yield metrics.brier, sk.brier_score_loss, data
    yield metrics.mse, sk.mean_squared_error, TABLE
    yield metrics.rmse, sk.root_mean_squared_error, TABLE
    yield metrics.mae, sk.mean_absolute_error, TABLE
    yield partial(metrics.pinball, quantile=0.3), partial(sk.mean_pinball_loss, alpha=0.3), TABLE
    yield metrics.r2, sk.r2_score, TABLE
    yield metrics.r2, sk.r2_score, MEANS
    yield metrics.deviance, sk.mean_poisson_deviance, COUNTS
    yield partial(metrics.deviance, family="gamma"), sk.mean_gamma_deviance, MEANS
    yield partial(metrics.deviance, family="normal"), sk.mean_squared_error, MEANS
    twice = lambda *a, **k: 2 * sk.log_loss(*a, **k)  # noqa: E731
    yield partial(metrics.deviance, family="bernoulli"), twice, SCORES


CASES = list(cases())


def name_of(case):
    function, options = getattr(case[0], "func", case[0]), getattr(case[0], "keywords", {})
    return "-".join(map(str, [function.__name__, *options.values()]))


def spoiled(values):
    """Rows of zero weight hold what no metric accepts."""
    values = values.copy()
    values[WEIGHT == 0] = np.nan if values.dtype.kind == "f" else -7
    return values


def on_repeated_rows(case):
    p, y = (each.repeat(WEIGHT, axis=0) for each in case[2])
    return case[1](y, p, sample_weight=np.ones(len(y)))


def weighted(cases):
    def everything(weight, data):
        return [case[0](*each, weight=weight) for case, each in zip(cases, data, strict=True)]

    return everything


def check_repeats(transform, cases):
    data = [tuple(map(spoiled, case[2])) for case in cases]
    for case, found in zip(cases, transform(weighted(cases))(WEIGHT * 1.0, data), strict=True):
        assert found.dtype == jnp.float32
        assert_allclose(found, on_repeated_rows(case), rtol=1e-5, atol=1e-7, err_msg=name_of(case))


def test_integer_weights_equal_scikit_learn_on_repeated_rows():
    check_repeats(jax.jit, CASES)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_each_metric(self):
        first = {name_of(case).split("-")[0]: case for case in reversed(CASES)}
        check_repeats(self.variant, list(first.values()))


def test_both_widths_under_vmap():
    weights = np.stack([WEIGHT * 0.3, np.ones(N)])

    batched = jax.vmap(weighted(CASES), (0, None))
    with jax.enable_x64():
        data = [tuple(case[2]) for case in CASES]
        found = jax.device_get(jax.jit(batched)(weights, data))
        narrow = jax.tree.map(lambda a: np.float32(a) if a.dtype == float else a, (weights, data))
        assert {each.dtype.name for each in jax.eval_shape(batched, *narrow)} == {"float32"}
    for case, values in zip(CASES, found, strict=True):
        _, theirs, (p, y) = case
        expected = [theirs(y, p, sample_weight=weight) for weight in weights]
        assert_allclose(values, expected, rtol=1e-11, err_msg=name_of(case))


SMOOTH = ("log_loss", "brier", "mse", "rmse", "mae", "r2", "deviance")


@pytest.mark.parametrize("case", [c for c in CASES if name_of(c).startswith(SMOOTH)], ids=name_of)
def test_two_derivatives_in_both_modes(case):
    ours, theirs, (p, y) = case
    direction = np.random.default_rng(1).normal(size=p.shape) * p
    if p is PROBABILITIES[0]:
        direction -= direction.mean(axis=1, keepdims=True)

    def f(t):
        return ours(spoiled(p) + t * direction, y, weight=WEIGHT)

    def derivatives(t):
        forward = jax.jvp(lambda t: jax.jvp(f, (t,), (1.0,))[1], (t,), (1.0,))
        return forward, jax.value_and_grad(jax.grad(f))(t)

    h = 1e-4
    low, mid, high = (theirs(y, p + t * direction, sample_weight=WEIGHT) for t in (-h, 0, h))
    expected = [(high - low) / (2 * h), (high - 2 * mid + low) / h**2]
    with jax.enable_x64():
        assert_allclose(jax.jit(derivatives)(0.0), [expected] * 2, rtol=1e-4, atol=1e-6)


def test_every_metric_has_a_case():
    covered = {name_of(case).split("-")[0] for case in CASES}
    curves = {"roc_curve", "precision_recall_curve", "RocCurve", "PrecisionRecallCurve"}
    clustering = {"adjusted_rand", "normalized_mutual_information", "silhouette"}  # In learning/.
    elsewhere = {"concordance", "calibration_error", "calibration_slope"}
    assert covered | curves | clustering | elsewhere == set(metrics.__all__)


def test_curves_equal_scikit_learn():
    scores, y = SCORES
    roc = sk.roc_curve(y, scores, sample_weight=WEIGHT, drop_intermediate=False)
    precision, recall, _ = sk.precision_recall_curve(y, scores, sample_weight=WEIGHT)
    for curve, expected in (
        (metrics.roc_curve, roc),
        (metrics.precision_recall_curve, (precision[::-1], recall[::-1], roc[2])),
    ):
        assert_allclose(curve(spoiled(scores), y, weight=WEIGHT), expected, rtol=1e-6)
        batched = jax.jit(jax.vmap(lambda s, w, curve=curve: curve(s, y, weight=w)))
        points = np.array(batched(spoiled(scores)[None], WEIGHT[None]))[:, 0]
        assert points.shape == (3, N + 1)
        distinct = np.append(True, (points[:, 1:] != points[:, :-1]).any(axis=0))
        assert_allclose(points[:, distinct], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([20, 21, 22, 23], 1), ([1e-4, 2e-4, 3e-4, 4e-4], 1), ([0.2, 0.6, 0.6, 0.9], 0.875)],
)
def test_auc_is_exact_on_any_scale(scores, expected):
    y = np.array([0, 0, 1, 1])
    assert metrics.roc_auc(scores, y) == expected
    assert jax.jit(metrics.roc_auc)(np.float32(scores), y) == expected


def test_auc_counts_pairs_whatever_the_ties_and_weights():
    rng = np.random.default_rng(2)
    scores = rng.choice([-np.inf, -1, -0.0, 0, 2, np.inf], (200, 12))
    y, weight = rng.permuted(np.tile([0, 1], (200, 6)), axis=1), rng.gamma(0.3, size=(200, 12))
    pairs = (weight * y)[:, :, None] * (weight * (1 - y))[:, None]
    wins = (scores[:, :, None] > scores[:, None]) + (scores[:, :, None] == scores[:, None]) / 2
    found = jax.jit(jax.vmap(lambda s, y, w: metrics.roc_auc(s, y, weight=w)))(scores, y, weight)
    assert_allclose(found, (pairs * wins).sum((1, 2)) / pairs.sum((1, 2)), atol=1e-6)


def test_concrete_float64_is_not_rounded_into_ties_or_certainty():
    assert metrics.roc_auc(special.expit([20, 21, 22, 23]), [0, 0, 1, 1]) == 1
    assert_allclose(metrics.log_loss([1 - 1e-9, 1e-60], [0, 1]), np.log(1e69) / 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("metric", "prediction", "target"),
    [
        (metrics.precision, [0, 0], [0, 1]),
        (metrics.roc_auc, [0.1, 0.7], [1, 1]),
        (metrics.roc_auc, [0.1, 0.7], ["a", "a"]),
        (metrics.average_precision, [0.1, 0.7], [0, 0]),
        (metrics.matthews, [1, 1], [0, 1]),
        (metrics.r2, [0, 1, 2], [0.1, 0.1, 0.1]),
    ],
)
def test_undefined_is_nan_unless_the_caller_picks_a_value(metric, prediction, target):
    assert np.isnan(metric(prediction, target))
    assert metric(prediction, target, undefined=0.25) == 0.25


def test_log_loss_is_not_clipped():
    for f in (metrics.log_loss, jax.jit(metrics.log_loss)):
        assert_allclose(f(np.float32([1e-30, 0.5]), np.array([1, 0])), 34.88535, rtol=1e-6)
        assert f(np.float32([0, 0.5]), np.array([1, 0])) == np.inf


def test_counts_are_exact_past_the_integers_of_float32():
    n = 2**24 + 2**20 + 3

    @jax.jit
    def scores(y):
        p, ones = y.at[:3].set(1), 1 + y.astype("float32")
        return [
            (metrics.confusion_matrix(p, y, weight=w, classes=2), metrics.accuracy(p, y, weight=w))
            for w in (None, ones)
        ]

    for matrix, accuracy in scores(np.zeros(n, "int8")):
        assert_array_equal(matrix, [[n - 3, 3], [0, 0]])
        assert_allclose(accuracy, (n - 3) / n, rtol=6e-8)


def test_r2_far_from_the_origin():
    y = np.float32(1e6 + np.arange(8))
    assert_allclose(metrics.r2(y + 0.5, y), 1 - 0.25 / 5.25, rtol=1e-6)


def test_a_class_in_neither_argument_is_left_out_of_the_macro_mean():
    found = metrics.f1(*BINARY, average="macro", classes=3)
    assert_allclose(found, sk.f1_score(*BINARY[::-1], average="macro"), rtol=1e-6)


@pytest.mark.parametrize(
    "hold",
    [
        lambda v: v.tolist(),
        lambda v: v.astype(bool),
        lambda v: 2.0 * v - 1,
        lambda v: v + 2**40,
        lambda v: pd.Series(v, dtype="Int64"),
        lambda v: np.array(["ham", "spam"])[v].tolist(),
        lambda v: pd.Series(np.array(["ham", "spam"])[v]),
        lambda v: pd.Series(np.array(["ham", "spam"])[v], dtype="category"),
    ],
)
def test_labels_as_users_hold_them(hold):
    (p, y), scores = BINARY, pd.Series(SCORES[0])
    assert_allclose(metrics.accuracy(hold(p), hold(y)), sk.accuracy_score(y, p), rtol=1e-6)
    assert_allclose(metrics.recall(hold(p), hold(y)), sk.recall_score(y, p), rtol=1e-6)
    assert_allclose(metrics.roc_auc(scores, hold(y)), sk.roc_auc_score(y, scores), rtol=1e-6)
    assert_allclose(metrics.log_loss(scores, hold(y)), sk.log_loss(y, scores), rtol=1e-6)


def test_classes_choose_the_positive_one():
    p, y = np.array(["ham", "spam"])[BINARY]
    expected = sk.precision_score(y, p, pos_label="ham")
    assert_allclose(metrics.precision(p, y, classes=["spam", "ham"]), expected, rtol=1e-6)


def test_large_float64_targets_keep_their_differences():
    rng = np.random.default_rng(0)
    target = 1.7e9 + rng.normal(0, 60, 40)
    prediction = target + rng.normal(0, 10, 40)
    for ours, theirs in [
        (metrics.r2, sk.r2_score),
        (metrics.mse, sk.mean_squared_error),
        (metrics.rmse, sk.root_mean_squared_error),
        (metrics.mae, sk.mean_absolute_error),
    ]:
        assert_allclose(ours(prediction, target), theirs(target, prediction), 1e-5)
