"""Bad input raises when it is concrete, and gives NaN when it is traced."""

import re

import jax
import numpy as np
import pytest

from jaxml import information, likelihoods, losses, metrics, priors

Z, V, NAN = np.zeros((2, 3)), np.array([0.5, 0.5]), np.nan
Y = np.array([0, 1])

# A function of the bad argument, that argument (whose last row is the bad one), and the message.
VALUES = [
    (lambda y: losses.cross_entropy(Z, y), [0, -1], "labels.*row 1 holds -1"),
    (lambda y: losses.cross_entropy(Z, y), [0, 3], "labels.*row 1 holds 3"),
    (lambda y: losses.cross_entropy(Z, y), [0, 1.5], "labels.*row 1 holds 1.5"),
    (lambda y: losses.cross_entropy(Z, y, smoothing=0.1), [0, 3], "labels.*row 1 holds 3"),
    (lambda t: losses.cross_entropy(Z, t), [[1, 0, 0], [1, 1, 0]], "sum of labels.*row 1 holds 2"),
    (lambda t: losses.cross_entropy(Z, t), [[1, 0, 0], [2, -1, 0]], "labels.*row 1 holds -1"),
    (lambda t: losses.kl_divergence(Z, t), [[1, 0, 0], [2, -1, 0]], "target_prob.*row 1 holds -1"),
    (lambda z: losses.cross_entropy(z, Y), [[0, 0], [NAN, 0]], "logits.*row 1 holds nan"),
    (lambda z: losses.kl_divergence(z, np.eye(2)), [[0, 0], [NAN, 0]], "logits.*row 1 holds nan"),
    (lambda y: losses.binary_cross_entropy(V, y), [0, 2], "labels.*row 1 holds 2"),
    (lambda y: losses.hinge(V, y), [-1, 2], "labels.*row 1 holds 2"),
    (lambda s: losses.hinge(s, Y), [0, NAN], "scores.*row 1 holds nan"),
    (lambda p: losses.absolute_error(p, V), [0, NAN], "prediction.*row 1 holds nan"),
    (lambda p: losses.huber(p, V), [0, NAN], "prediction.*row 1 holds nan"),
    (lambda d: losses.huber(V, V, d), [1, 0], "delta.*row 1 holds 0"),
    (lambda q: losses.pinball(V, V, q), [1, 2], "quantile.*row 1 holds 2"),
    (lambda s: likelihoods.normal(V, 0, s), [1, -1], "scale.*row 1 holds -1"),
    (lambda s: likelihoods.laplace(V, 0, s), [1, 0], "scale.*row 1 holds 0"),
    (lambda df: likelihoods.student_t(V, 0, 1, df), [1, -3], "df.*row 1 holds -3"),
    (lambda y: likelihoods.student_t(y, 0, 1, 3), [1, NAN], "y.*row 1 holds nan"),
    (lambda y: likelihoods.bernoulli(y, 0), [1, 2], "y.*row 1 holds 2"),
    (lambda y: likelihoods.categorical(y, V), [1, -1], "y.*row 1 holds -1"),
    (lambda y: likelihoods.poisson(y, 0), [1, -1], "y.*row 1 holds -1"),
    (lambda y: likelihoods.binomial(y, 3, 0), [1, 4], "y must not exceed trials.*row 1 holds 4"),
    (lambda z: likelihoods.binomial(1, 3, z), [1, NAN], "logits.*row 1 holds nan"),
    (lambda r: likelihoods.negative_binomial(1, 0, r), [1, 0], "concentration.*row 1 holds 0"),
    (lambda a: likelihoods.gamma(V, a, 1), [1, -0.5], "shape.*row 1 holds -0.5"),
    (lambda y: likelihoods.gamma(y, 30, 1), [1, NAN], "y.*row 1 holds nan"),
    (lambda y: likelihoods.beta(y, 1, 1), [1, NAN], "y.*row 1 holds nan"),
    (lambda r: likelihoods.exponential(-V, r), [1, -1], "rate.*row 1 holds -1"),
    (lambda y: likelihoods.dirichlet(y, 2), [V, 2 * V], "sum of y.*row 1 holds 2"),
    (
        lambda c: likelihoods.multivariate_normal(V, V, c),
        [np.eye(2), [[1, 2], [2, 1]]],
        "eigenvalue of cov.*row 1",
    ),
    (
        lambda c: likelihoods.multivariate_normal(V, V, c),
        [np.eye(2), [[1, 0], [0.5, 1]]],
        "cov must be symmetric.*row 1",
    ),
    (
        lambda w: likelihoods.mixture(V, w, likelihoods.exponential, rate=V),
        [V, [2, -1]],
        "weights.*row 1 holds -1",
    ),
    (
        lambda r: likelihoods.mixture(1, V, likelihoods.exponential, rate=r),
        [1, -1],
        "component 1, rate",
    ),
    (information.entropy, [V, [2, -1]], "p must.*row 1 holds -1"),
    (information.self_information, [1, 2], "p must.*row 1 holds 2"),
    (lambda q: information.kl_divergence(V, q), [V, [0, 0]], "sum of q.*row 1 holds 0"),
    (lambda z: information.entropy(z, logits=True), [V, [-np.inf] * 2], "largest of p.*row 1"),
    (lambda z: information.js_divergence(V, z, logits=True), [V, [0, NAN]], "q must.*row 1"),
    (information.mutual_information, [V, [1, -1]], "joint.*row 1 holds -1"),
    (lambda s: information.normal_kl(0, s, 0, 1), [1, -1], "scale_p.*row 1 holds -1"),
    (lambda s: priors.normal(0, s)(V), [1, -1], "scale.*row 1 holds -1"),
    (lambda w: priors.normal()({"w": w}), [1, NAN], r"params\['w'\].*row 1 holds nan"),
    (lambda w: metrics.accuracy(Y, Y, weight=w), [3, -1], "weight.*row 1 holds -1"),
    (lambda w: metrics.mse(V, V, weight=w), [0, 0], "sum of weight"),
    (lambda w: metrics.roc_auc(V, Y, weight=w), [1, np.inf], "weight.*row 1 holds inf"),
    (lambda p: metrics.accuracy(p, Y), [0, 0.7], "prediction must hold class labels.*row 1"),
    (lambda y: metrics.f1(Y, y, classes=2), [1, 2], "target.*row 1 holds 2"),
    (lambda y: metrics.f1(Y, y, average="macro", classes=3), [1, -1], "target.*row 1 holds -1"),
    (lambda y: metrics.recall(y, y, classes=[5, 3]), [3, 4], "prediction.*row 1 holds 4"),
    (lambda s: metrics.roc_auc(s, Y), [0, NAN], "scores.*row 1 holds nan"),
    (lambda p: metrics.log_loss(p, Y), [0.5, 1.5], "probabilities.*row 1 holds 1.5"),
    (lambda p: metrics.brier(p, Y), [V, 2 * V], "sum of probabilities.*row 1 holds 2"),
    (lambda y: metrics.mae(V, y), [0, np.inf], "target.*row 1 holds inf"),
    (lambda m: metrics.deviance(m, V), [1, -1], "prediction.*row 1 holds -1"),
]


@pytest.mark.parametrize(("function", "bad", "message"), VALUES, ids=[row[2] for row in VALUES])
def test_bad_values(function, bad, message):
    with pytest.raises(ValueError, match=message):
        function(np.array(bad))
    found = np.ravel(jax.jit(function)(np.array(bad)))
    assert np.isnan(found[-1])
    assert not np.isnan(found[:-1]).any()


def test_a_concrete_value_raises_inside_jit():
    with pytest.raises(ValueError, match="scale must be positive"):
        jax.jit(lambda y: likelihoods.normal(y, 0, -1.0))(V)


@pytest.mark.parametrize(
    ("loss", "bad"),
    [
        (losses.cross_entropy, 3),
        (losses.cross_entropy, [2, -1]),
        (losses.binary_cross_entropy, [2, 2]),
    ],
)
def test_a_bad_traced_label_spoils_the_gradient(loss, bad):
    assert np.isnan(jax.jit(jax.grad(lambda z, y: loss(z, y).sum()))(V, np.array(bad))).any()


def test_bad_traced_labels_give_impossible_counts():
    found = jax.jit(lambda y: metrics.confusion_matrix(y, y, classes=2))(np.array([0, 2]))
    assert (found == -1).all()


UNPAIRED = "smooth_labels", "entropy", "pseudo_label", "masked_reconstruction", "concordance"
PAIRED = [
    *(getattr(losses, name) for name in losses.__all__ if name not in UNPAIRED),
    *(
        getattr(metrics, name)
        for name in metrics.__all__
        if name.islower() and name not in UNPAIRED
    ),
    likelihoods.bernoulli,
    likelihoods.poisson,
    likelihoods.exponential,
    likelihoods.half_normal,
    likelihoods.half_cauchy,
    likelihoods.dirichlet,
    lambda a, b: likelihoods.categorical(b, a),
    *(
        lambda a, b, name=name: getattr(likelihoods, name)(a, b, 1)
        for name in ("normal", "laplace", "log_normal", "gamma", "beta", "binomial", "weibull")
    ),
    lambda a, b: likelihoods.negative_binomial(a, b, 1),
    lambda a, b: likelihoods.student_t(a, b, 1, 1),
    information.kl_divergence,
]


@pytest.mark.parametrize("function", PAIRED)
def test_a_column_against_a_vector_names_both_shapes(function):
    for call in (function, jax.jit(function)):
        with pytest.raises(ValueError, match=re.escape("(4, 1)")) as error:
            call(np.ones((4, 1)), np.ones(4))
        assert "(4,)" in str(error.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.cross_entropy(Z, Y[:, None]), r"\(2, 3\).*\(2, 1\)"),
        (lambda: losses.cross_entropy(Z, Y, smoothing=2), "smoothing"),
        (lambda: information.entropy(V, unit="bans"), "unit"),
        (lambda: information.mutual_information(V), "joint must be a table"),
        (lambda: likelihoods.multivariate_normal(V, V, np.eye(3)), r"cov has shape \(3, 3\)"),
        (lambda: likelihoods.mixture(0, V, likelihoods.exponential, rate=[1, 2, 3]), "rate has"),
        (lambda: metrics.f1(Y, Y, average="mean"), "average"),
        (lambda: metrics.f1([0, 1, 2], [0, 1, 2]), "average="),
        (lambda: metrics.f1(["a"], ["a"]), "classes="),
        (lambda: jax.jit(metrics.balanced_accuracy)(Y, Y), "classes="),
        (lambda: metrics.accuracy(["0", "1"], Y), "both hold strings"),
        (lambda: metrics.accuracy(["a", None], ["a", "b"]), "prediction.*row 1 holds None"),
        (lambda: metrics.mse(V, V, weight=[1, 1, 1]), r"weight has shape \(3,\)"),
        (lambda: metrics.mse([], []), "at least one row"),
    ],
)
def test_bad_shapes_and_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()
