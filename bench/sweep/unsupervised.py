"""Clustering and the Bayes classifiers, beside scikit-learn."""

from functools import partial

import jax
import numpy as np

import jaxml as jm
from bench.sweep.case import Case

NEEDS = tuple(
    f"sklearn.{m}" for m in ("cluster", "mixture", "discriminant_analysis", "naive_bayes")
)


def digits():
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def blobs(n, d, k):
    rng = np.random.default_rng(0)
    labels = rng.integers(k, size=n)
    return rng.normal(size=(n, d)) + rng.normal(0, 5 / d**0.5, (k, d))[labels], labels


def counts(n=20_000, d=500, k=10):
    rng = np.random.default_rng(0)
    labels = rng.integers(k, size=n)
    return 1.0 * rng.poisson(rng.gamma(20, 0.01, (k, d))[labels]), labels


def _objective(make, x, y):
    return jm.fit(make(y.max() + 1), x, key=jax.random.key(0)).objective


def _kmeans(x, y):
    from sklearn.cluster import KMeans

    return KMeans(y.max() + 1, n_init=10, random_state=0).fit(x).inertia_


def _mixture(x, y):
    from sklearn.mixture import GaussianMixture

    mixture = GaussianMixture(y.max() + 1, n_init=10, tol=1e-5, max_iter=2000, random_state=0)
    return -len(x) * mixture.fit(x).lower_bound_


def _classifier(data, model, module, name):
    def peer(x, y):
        import sklearn

        return getattr(getattr(sklearn, module), name)().fit(x, y).predict_proba(x[:100])

    def own(x, y):
        return jm.predict(jm.fit(model, x, y), x[:100])

    return Case(data, own, peer, "scikit-learn", 1, 0.01, NEEDS)


def _clustering(data, make, peer, target):
    return Case(data, partial(_objective, make), peer, "scikit-learn", target, 2e-3, NEEDS)


CASES = {
    "kmeans-digits": _clustering(digits, jm.models.kmeans, _kmeans, 1),
    "kmeans-large": _clustering(partial(blobs, 100_000, 20, 20), jm.models.kmeans, _kmeans, None),
    "mixture": _clustering(partial(blobs, 10_000, 2, 5), jm.models.gaussian_mixture, _mixture, 2),
    "mixture-large": _clustering(
        partial(blobs, 50_000, 20, 5), jm.models.gaussian_mixture, _mixture, None
    ),
    "bayes-discriminant": _classifier(
        partial(blobs, 5000, 30, 5),
        jm.models.discriminant(),
        "discriminant_analysis",
        "LinearDiscriminantAnalysis",
    ),
    "bayes-gaussian": _classifier(
        partial(blobs, 100_000, 50, 10), jm.models.naive_bayes(), "naive_bayes", "GaussianNB"
    ),
    "bayes-multinomial": _classifier(
        counts, jm.models.naive_bayes("multinomial"), "naive_bayes", "MultinomialNB"
    ),
}
