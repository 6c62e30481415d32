"""The adjusted Rand index, normalised mutual information and the silhouette."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as sk

from jaxml import metrics

N = 600
AGREEMENTS = [
    (metrics.adjusted_rand, sk.adjusted_rand_score),
    (metrics.normalized_mutual_information, sk.normalized_mutual_info_score),
]


@pytest.mark.parametrize(("metric", "reference"), AGREEMENTS)
def test_agreement_equals_scikit_learn_on_repeated_rows(metric, reference):
    rng = np.random.default_rng(0)
    for groups in 1, 2, 7, 200:
        a, weight = rng.integers(groups, size=N) - 1, rng.integers(3, size=N)
        b = np.where(rng.random(N) < 0.6, a, rng.integers(5, size=N)).astype(str)
        expected = reference(a.repeat(weight), b.repeat(weight))
        assert_allclose(metric(a, b, weight=weight), expected, atol=2e-6)
        assert_allclose(metric(b, a), reference(a, b), atol=2e-6)
    for same in np.zeros(N, int), np.arange(N), a:
        assert metric(same, 3 - same) == 1


def test_weights_that_sum_to_one_still_count_each_pair_once():
    a, b = np.arange(N) % 3, np.arange(N) % 6
    found = jax.jit(metrics.adjusted_rand)(a, b, weight=np.full(N, 1 / N))
    assert_allclose(found, sk.adjusted_rand_score(a, b), 1e-5)


def test_the_silhouette_equals_scikit_learn_on_repeated_rows_at_any_offset():
    rng = np.random.default_rng(1)
    labels, weight = rng.integers(3, size=N), rng.integers(3, size=N)
    labels[0], weight[0] = 3, 1
    x = np.float32(rng.normal(size=(N, 2)) + labels[:, None] + 1e4)
    expected = sk.silhouette_score(x.repeat(weight, 0).astype(float), labels.repeat(weight))
    x[weight == 0] = np.nan
    assert_allclose(metrics.silhouette(labels, x, weight=weight), expected, 1e-5)
    assert np.isnan(metrics.silhouette(0 * labels, x, weight=weight, classes=4))


def test_the_silhouette_needs_memory_linear_in_the_rows():
    shapes = jax.ShapeDtypeStruct((10**5,), "int32"), jax.ShapeDtypeStruct((10**5, 20), "float32")
    program = jax.jit(functools.partial(metrics.silhouette, classes=10)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100e6


def test_bad_input():
    with pytest.raises(ValueError, match="prediction has shape"):
        metrics.adjusted_rand([0, 1], [0, 1, 1])
    with pytest.raises(ValueError, match="target must hold class labels"):
        metrics.normalized_mutual_information([0, 1], [0.5, 1])
    with pytest.raises(ValueError, match="x must be finite, but row 1"):
        metrics.silhouette([0, 1], [0, np.inf])
