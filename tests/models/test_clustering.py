"""k-means and Gaussian mixtures."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import jaxml as jm
from jaxml import metrics, models

KEY = jax.random.key(0)
X, Y = load_iris(return_X_y=True)
WEIGHT = np.random.default_rng(0).integers(4, size=150)
START, FOLDS = X[[0, 60, 120]], np.arange(150) % 3
COVARIANCES = {
    "full": np.stack([np.eye(4)] * 3),
    "tied": np.eye(4),
    "diag": np.ones((3, 4)),
    "spherical": np.ones(3),
}


def blobs(seed, distance=8.0):
    return np.random.default_rng(seed).normal(size=(150, 4)) + distance * np.eye(3, 4)[Y]


def test_kmeans_equals_scikit_learn_from_the_same_start():
    for seed in range(5):
        x = blobs(seed, 1.0)
        reference = KMeans(3, init=x[:3], n_init=1, tol=0).fit(x, sample_weight=WEIGHT)
        fit = jm.fit(models.kmeans(3), x, weight=WEIGHT, init=x[:3])
        assert fit.status == jm.Status.CONVERGED
        assert_allclose(fit.params.means, reference.cluster_centers_, atol=1e-12)
        assert_allclose(fit.objective, reference.inertia_)
        assert_array_equal(jm.classify(fit, x), reference.labels_)
        assert_array_equal(jm.predict(fit, x), np.eye(3)[reference.labels_])
        assert np.all(np.diff(fit.history) < 0)


def test_restarts_find_the_best_clusters_of_iris():
    fit = jm.fit(models.kmeans(3), X, key=KEY)
    assert_allclose(fit.objective, KMeans(3, n_init=30, random_state=0).fit(X).inertia_)
    slope = jax.jit(jax.grad(jm.objective(models.kmeans(3), X)))(np.float32(fit.params.means))
    assert_allclose(slope, 0, atol=1e-3)


def test_many_blocks_of_rows_with_a_small_distant_cluster():
    labels = np.repeat([0, 1, 2], [4000, 3000, 11])
    x = np.random.default_rng(0).normal(size=(7011, 4)) + np.eye(3, 4)[labels] * [20, 0, 900, 0]
    fit = jm.fit(models.gaussian_mixture(3), x, key=KEY)
    order = np.argsort(-fit.params.weights)
    assert_array_equal(jm.classify(fit, x), order[labels])
    expected = [np.cov(x[labels == c].T, ddof=0) for c in range(3)]
    assert_allclose(fit.params.covariances[order], expected, atol=1e-9)


@pytest.mark.parametrize("make", [models.kmeans, models.gaussian_mixture])
def test_offset_scale_and_rows_without_weight_change_nothing(make):
    fit = jm.fit(make(3), X, weight=WEIGHT, key=KEY)
    for scale in 1e-12, 1e9:
        moved = np.where(WEIGHT[:, None] > 0, (X + 1e5) * scale, 1e200)
        other = jm.fit(make(3), moved, weight=WEIGHT, key=KEY)
        order, known = (np.argsort(each.params.means[:, 2]) for each in (other, fit))
        assert_allclose(other.params.means[order] / scale - 1e5, fit.params.means[known], 1e-6)


def test_kmeans_in_float32_beside_a_huge_outlier():
    x, labels = np.float32(blobs(0)), np.minimum(Y, 1)
    x[100:] = x[50:100]
    x[-1], labels[-1] = 1e9, 2
    fit = jm.fit(models.kmeans(3), x, key=KEY)
    assert fit.params.means.dtype == np.float32
    assert sk.adjusted_rand_score(labels, jm.classify(fit, x)) == 1


def test_an_empty_cluster_is_refilled():
    x = blobs(1)
    fit = jm.fit(models.kmeans(3), x, init=[[0] * 4, [1e3] * 4, [2e3] * 4])
    assert fit.status == jm.Status.CONVERGED
    assert sk.adjusted_rand_score(Y, jm.classify(fit, x)) == 1


@pytest.mark.parametrize("make", [models.kmeans, models.gaussian_mixture])
def test_fewer_distinct_rows_than_clusters(make):
    x = X[[0, 100] * 75]
    fit = jm.fit(make(3), x, key=KEY)
    assert fit.status == jm.Status.RANK_DEFICIENT
    assert_allclose(np.sort(fit.params.weights), [0, 0.5, 0.5])
    assert_allclose(fit.params.means[jm.classify(fit, x)], x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("form", COVARIANCES)
def test_the_mixture_equals_scikit_learn_from_the_same_start(form):
    start = models.Gaussians(np.array([0.2, 0.3, 0.5]), START, COVARIANCES[form])
    model = models.gaussian_mixture(3, form)
    fit = jm.fit(model, X, weight=WEIGHT, init=start)
    names = "weights_init", "means_init", "precisions_init"
    options = dict(zip(names, start, strict=True), tol=0, reg_covar=0, max_iter=int(fit.steps))
    reference = GaussianMixture(3, covariance_type=form, **options).fit(X.repeat(WEIGHT, 0))
    assert fit.status == jm.Status.CONVERGED
    for name, value in fit.params._asdict().items():
        assert_allclose(value, getattr(reference, f"{name}_"), 1e-9)
    assert_allclose(jm.predict(fit, X), reference.predict_proba(X), atol=1e-9)
    assert_allclose(fit.objective, -WEIGHT @ reference.score_samples(X))

    for seed in range(10):
        x = blobs(seed, 1.0).round(seed % 2)
        x[: 10 * seed] = x[0]
        history = jm.fit(model, x, init=start._replace(means=x[[0, -1, -2]])).history
        assert len(history) > 2
        assert np.all(np.diff(history) < 1e-9)


@pytest.mark.parametrize("form", COVARIANCES)
def test_momentum_reaches_the_optimum_of_plain_em_in_fewer_steps(form):
    model, steps = models.gaussian_mixture(2, form, restarts=1, tol=1e-10, max_steps=20_000), []
    for seed in range(4):
        x = np.random.default_rng(seed).normal(size=(2000, 2))
        x[:600, 0] += 1.6
        fast = jm.fit(model, x, key=KEY)
        plain = jm.fit(model, x, init=jm.fit(models.kmeans(2), x, key=KEY).params.means)
        assert fast.status == plain.status == jm.Status.CONVERGED
        assert np.all(np.diff(fast.history) < 1e-12)
        assert_allclose(fast.objective, plain.objective, 1e-7)
        steps.append([fast.steps, plain.steps])
    fast, plain = np.sum(steps, axis=0)
    assert fast < plain / 2


def test_the_objective_has_the_gradient_of_the_density():
    def reference(params):
        parts = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0))
        cov = (params.covariances + params.covariances.mT) / 2
        with jax.numpy_rank_promotion("allow"):
            logs = parts(X, params.means, cov) + jax.numpy.log(params.weights)[:, None]
        return -jax.nn.logsumexp(logs, axis=0).sum()

    params = models.Gaussians(np.full(3, 1 / 3), START, COVARIANCES["full"])
    objective = jm.objective(models.gaussian_mixture(3), X)
    found, expected = (jax.jit(jax.value_and_grad(f))(params) for f in (objective, reference))
    assert_allclose(found[0], expected[0], 1e-5)
    for own, other in zip(found[1][1:], expected[1][1:], strict=True):
        assert_allclose(own, other, atol=1e-3)


def test_one_component_in_float32_far_from_the_origin():
    fit = jm.fit(models.gaussian_mixture(1), np.float32([20000, 20001, 20002, 20003]))
    assert fit.params.covariances.dtype == np.float32
    assert_allclose(fit.params.covariances, 1.25, 1e-6)


def test_the_floor_leaves_distant_tight_clusters_alone():
    x = blobs(0, 1e7)
    x[:, 3] = 0.1
    fit = jm.fit(models.gaussian_mixture(3), x, key=KEY)
    assert fit.status == jm.Status.CONVERGED
    own = jm.classify(fit, x)[0]
    assert_allclose(fit.params.covariances[own], np.cov(x[:50].T, ddof=0), atol=1e-7)


def test_a_collapsed_component_stays_finite_and_is_reported():
    x = blobs(0)
    x[:50] = x[0]
    fit = jm.fit(models.gaussian_mixture(3), x, key=KEY)
    assert fit.status == jm.Status.RANK_DEFICIENT
    assert sk.adjusted_rand_score(Y, jm.classify(fit, x)) == 1


def test_the_next_restart_wins_if_the_best_collapses_late():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(400, 2)) + rng.integers(0, 3, (400, 1)) * 1.2
    fit = jm.fit(models.gaussian_mixture(4, "spherical"), x, key=KEY)
    assert fit.status == jm.Status.CONVERGED
    assert fit.params.weights.min() * 400 > 2


def test_the_step_limit_is_a_failure():
    with pytest.warns(jm.FitWarning, match="step limit"):
        fit = jm.fit(models.kmeans(3, max_steps=1), X, init=X[:3])
    assert not fit.converged


def test_held_out_likelihood_chooses_the_number_of_components(compilations):
    def run(seed):
        options = {"grid": {"k": [1, 3, 6]}, "key": KEY}
        return jm.cross_validate(models.gaussian_mixture, blobs(seed), None, FOLDS, **options)

    assert run(0).best == {"k": 3}
    compilations.clear()
    assert run(1).best == {"k": 3}
    assert not compilations


def test_clustering_metrics_score_held_out_rows():
    x, names = blobs(2, 4.0), np.array(["a", "b", "b"])[Y]
    scored = [metrics.adjusted_rand, metrics.normalized_mutual_information, metrics.silhouette]
    options = {"grid": {"k": [1, 3]}, "key": KEY, "keep": "fits"}
    cv = jm.cross_validate(models.kmeans, x, names, FOLDS, metrics=scored, **options)
    held, fit = FOLDS == 1, cv.fits[1, 1]
    found = jm.classify(fit, x)[held]
    expected = {
        "loss": np.sum((x[held] - fit.params.means[found]) ** 2, axis=1).mean(),
        "adjusted_rand": sk.adjusted_rand_score(names[held], found),
        "normalized_mutual_information": sk.normalized_mutual_info_score(names[held], found),
        "silhouette": sk.silhouette_score(x[held], found),
    }
    for name, value in expected.items():
        assert_allclose(cv.scores[name][1, 1], value, err_msg=name)
    assert cv.best_by("silhouette") == {"k": 3}
    with pytest.raises(ValueError, match="changes the loss"):
        cv.best  # noqa: B018
    few, many = (
        jm.cross_validate(models.kmeans(k), x, names, FOLDS, metrics=scored, key=KEY)
        for k in (1, 3)
    )
    with pytest.raises(ValueError, match="different losses"):
        jm.compare(few, many)
    with pytest.raises(ValueError, match="cannot score clusters"):
        jm.cross_validate(models.kmeans, x, names, FOLDS, metrics=metrics.accuracy, **options)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (models.kmeans(3), {}, "key is missing"),
        (models.kmeans(151), {"key": KEY}, "k is 151, but x has only 150 rows"),
        (models.kmeans(3), {"init": X[:2]}, r"init must have shape \(3, 4\)"),
        (models.kmeans(3), {"init": START, "offset": Y}, "offset does not apply"),
        (
            models.gaussian_mixture(3, "tied"),
            {"init": models.Gaussians([1, 1, 1], START, 2 - np.eye(4))},
            "init.covariances.* positive definite",
        ),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(model, X, **options)
