"""Zeros, infinities and extremes in float32: values, and gradients in both modes."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxml import information, likelihoods, losses

INF = np.inf
BENCH = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "accuracy.py"))
RULED_OUT = [0.1192029, 0, -0.1192029]
CONFIDENT = [-7.271353e-8, 5.315785e-8, 1.955568e-8]


def unit_normals(v):
    return likelihoods.mixture(0.5, v[0], likelihoods.normal, loc=v[1], scale=1.0)


def mixture_gradient():
    weights, loc = np.array([0.4, 0, 0.6]), np.array([-1, 0, 2])
    ratio = stats.norm.pdf(0.5, loc) / (weights @ stats.norm.pdf(0.5, loc))
    return [ratio - 1, weights * ratio * (0.5 - loc)]


ROWS = {
    "ruled out, label": (
        lambda z: losses.cross_entropy(z, 2),
        [1, -INF, 3],
        0.126928011,
        RULED_OUT,
    ),
    "ruled out, one-hot": (
        lambda z: losses.cross_entropy(z, [0, 0, 1]),
        [1, -INF, 3],
        0.126928011,
        RULED_OUT,
    ),
    "ruled out, KL": (
        lambda z: losses.kl_divergence(z, [0, 0, 1]),
        [1, -INF, 3],
        0.126928011,
        RULED_OUT,
    ),
    "label ruled out": (lambda z: losses.cross_entropy(z, 1), [0, -INF, 0], INF, [0.5, -1, 0.5]),
    "target ruled out": (
        lambda z: losses.kl_divergence(z, [0.5, 0.5]),
        [0, -INF],
        INF,
        [0.5, -0.5],
    ),
    "certain": (lambda z: losses.cross_entropy(z, 0), [INF, 0, -INF], 0, [0, 0, 0]),
    "certain, one-hot": (lambda z: losses.cross_entropy(z, [1, 0]), [INF, 0], 0, [0, 0]),
    "confident": (lambda z: losses.cross_entropy(z, 0), [16.75, 0, -1], 7.271353e-8, CONFIDENT),
    "confident, KL": (
        lambda z: losses.kl_divergence(z, [1, 0, 0]),
        [16.75, 0, -1],
        7.271353e-8,
        CONFIDENT,
    ),
    "KL past underflow": (
        lambda z: losses.kl_divergence(z, [0.5, 0.5]),
        [0, -200],
        100 - np.log(2),
        [0.5, -0.5],
    ),
    "offset": (
        lambda z: losses.cross_entropy(z, 0),
        np.array([2, 0, -1]) + 1e6,
        0.169846,
        special.softmax([2, 0, -1]) - [1, 0, 0],
    ),
    "binary, infinite": (
        lambda z: losses.binary_cross_entropy(z, [1, 0]).sum(),
        [INF, -INF],
        0,
        [0, 0],
    ),
    "binary, wrong": (lambda z: losses.binary_cross_entropy(z, 0), INF, INF, 1),
    "Bernoulli at 0": (lambda z: likelihoods.bernoulli(1, z), 0, -np.log(2), 0.5),
    "KL with a zero": (
        lambda q: information.kl_divergence([0.25, 0, 0.75], q),
        [0.5, 0, 0.5],
        0.1308120359,
        [0.5, 1, -0.5],
    ),
    "entropy of a softmax": (
        lambda z: information.entropy(jax.nn.softmax(z)),
        [1, -INF, 3],
        0.3653338551,
        [0.2099872, 0, -0.2099872],
    ),
    "entropy of logits": (
        lambda z: information.entropy(z, logits=True),
        [1, -INF, 3],
        0.3653338551,
        [0.2099872, 0, -0.2099872],
    ),
    "KL of logits": (
        lambda z: information.kl_divergence([0, -INF, 0], z, logits=True),
        [1, -INF, 3],
        1.126928011 - np.log(2),
        [-0.3807971, 0, 0.3807971],
    ),
    "KL, tiny masses": (
        lambda q: information.kl_divergence([1e-30, 1e-30], q),
        [1e-30, 3e-30],
        np.log(4 / 3) / 2,
        [-0.25e30, 1e30 / 12],
    ),
    "Poisson, tiny rate": (lambda z: likelihoods.poisson(2, z), -120, -240.6931, 2),
    "Poisson, zero rate": (lambda z: likelihoods.poisson(0, z), -INF, 0, 0),
    "binomial, certain": (lambda z: likelihoods.binomial(9, 9, z), INF, 0, 0),
    "binomial, underflow": (lambda z: likelihoods.binomial(9, 10, z), -200, np.log(10) - 1800, 9),
    "negative binomial": (
        lambda z: likelihoods.negative_binomial(7, z, 1e7),
        np.log(4),
        -2.8211007,
        3,
    ),
    "negative binomial, zero mean": (lambda z: likelihoods.negative_binomial(0, z, 2), -INF, 0, 0),
    "negative binomial, huge mean": (
        lambda z: likelihoods.negative_binomial(3, z, 1),
        200,
        -200,
        -1,
    ),
    "Student t": (lambda y: likelihoods.student_t(y, 0, 1, 1e7), 1, -1.4189386, -1),
    "Cauchy, far out": (
        lambda y: likelihoods.student_t(y, 0, 1, 1),
        1e25,
        -np.log(np.pi * 1e50),
        -2e-25,
    ),
    "gamma near 0": (lambda y: likelihoods.gamma(y, 1, 2), 1e-12, np.log(2), -2),
    "mixture": (unit_normals, [[0.4, 0, 0.6], [-1, 0, 2]], -2.0439385, mixture_gradient()),
}


@pytest.mark.parametrize(("f", "x", "value", "gradient"), ROWS.values(), ids=ROWS)
def test_value_and_gradient(f, x, value, gradient):
    found = jax.jit(lambda x: (f(x), jax.jacfwd(f)(x), jax.jacrev(f)(x)))(np.float32(x))
    assert_allclose(found[0], value, rtol=2e-6)
    for slope in found[1:]:
        assert_allclose(slope, gradient, rtol=1e-5, atol=1e-7 * np.max(np.abs(gradient)))


def test_poisson_at_a_huge_count():
    def f(z):
        return likelihoods.poisson(4e6, z)

    z = np.float32(np.log(4e6))
    value, *slopes = jax.jit(lambda z: (f(z), jax.jacfwd(f)(z), jax.jacrev(f)(z)))(z)
    assert_allclose(value, -8.51984, rtol=1e-6)
    # The gradient is the count less the rate, and float32 holds that rate to the nearest 0.25.
    assert_allclose(slopes, 4e6 - np.exp(float(z)), atol=0.5)


@pytest.mark.parametrize("case", BENCH["accuracy_cases"](200), ids=lambda case: case.name)
def test_accuracy_targets(case):
    assert BENCH["largest_error"](case.ours, case, BENCH["exact_values"](case)) <= case.target


@pytest.mark.parametrize("logits", [False, True])
def test_divergences_of_close_distributions_at_any_scale(logits):
    rng = np.random.default_rng(1)
    p = rng.dirichlet(np.ones(6), 90)
    q = p * (1 + np.repeat([1e-3, 1e-4, 1e-5], 30)[:, None] * rng.normal(size=p.shape))
    p, q = p * 10 ** rng.uniform(-3, 3, (90, 1)), q * 10 ** rng.uniform(-3, 3, (90, 1))
    p, q = np.float32([np.log(p), np.log(q)] if logits else [p, q])

    def exact(p, q):
        p, q = (np.array([mp.exp(v) if logits else mp.mpf(v) for v in x.tolist()]) for x in (p, q))
        middle = p / p.sum() + q / q.sum()
        kl = BENCH["exact_kl"]
        return kl(p, q), (kl(p, middle) + kl(q, middle)) / 2

    with mp.workdps(50):
        expected = np.array(list(map(exact, p, q)), float).T
    both = information.kl_divergence, information.js_divergence
    found = jax.jit(lambda p, q: [f(p, q, logits=logits) for f in both])(p, q)
    assert_allclose(found, expected, rtol=1e-4)


def test_kl_loss_of_close_distributions_is_never_negative():
    rng = np.random.default_rng(2)
    z = np.float32(rng.normal(size=(300, 6)))
    gaps = np.repeat([1e-2, 1e-5, 0], 100)[:, None]
    target = np.float32(special.softmax(z + gaps * rng.normal(size=z.shape), axis=1))
    found = np.asarray(jax.jit(losses.kl_divergence)(z, target))
    expected = stats.entropy(target.astype(float), special.softmax(z.astype(float), axis=1), axis=1)
    assert (found >= 0).all()
    assert_allclose(found, expected, rtol=1e-3, atol=1e-11)


def test_divergence_is_infinite_where_q_rules_out_what_p_allows():
    for f in (information.kl_divergence, information.cross_entropy):
        assert jax.jit(f)(np.array([0.25, 0.75]), np.array([0.0, 1.0])) == INF
        assert jax.jit(lambda p, f=f: f(p, [-INF, 0], logits=True))(np.array([-500.0, 0])) == INF


def test_entropy_of_a_nearly_certain_outcome():
    assert_allclose(jax.jit(information.entropy)(np.array([1, 1e-10])), 1e-10 * 24.02585, rtol=1e-5)


def test_tables_with_empty_rows_and_cells():
    table = np.array([[3.0, 0, 1], [0, 0, 0], [1, 0, 5]])
    conditional = stats.entropy(table.ravel()) - stats.entropy(table.sum(1))
    for f, expected in (
        (information.conditional_entropy, conditional),
        (information.mutual_information, stats.entropy(table.sum(0)) - conditional),
    ):
        value, gradient = jax.jit(jax.value_and_grad(f))(table)
        assert_allclose(value, expected, rtol=1e-5)
        assert np.isfinite(gradient).all()


def test_edges_of_the_support_equal_scipy():
    y, a = (each.ravel() for each in np.meshgrid([-1, 0, 1, 2.0], [0.5, 1, 2, 30]))

    @jax.jit
    def ours(y, a):
        return [
            likelihoods.gamma(y, a, 2),
            likelihoods.beta(y, a, a),
            likelihoods.exponential(y, a),
            likelihoods.half_normal(y, a),
            likelihoods.log_normal(y, 0, a),
        ]

    expected = [
        stats.gamma.logpdf(y, a, scale=0.5),
        stats.beta.logpdf(y, a, a),
        stats.expon.logpdf(y, scale=1 / a),
        stats.halfnorm.logpdf(y, scale=a),
        stats.lognorm.logpdf(y, a),
    ]
    assert_allclose(ours(y, a), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (lambda v: likelihoods.student_t(2, 0, 1, v), lambda v: BENCH["exact_t"](2, v)),
        (
            lambda v: likelihoods.negative_binomial(9, 1, v),
            lambda v: BENCH["exact_negative_binomial"](9, 1, v),
        ),
        (
            lambda v: likelihoods.negative_binomial(0, 1, v),
            lambda v: BENCH["exact_negative_binomial"](0, 1, v),
        ),
    ],
    ids=["Student t", "negative binomial", "negative binomial at 0"],
)
def test_newton_steps_stay_accurate_near_a_limiting_family(ours, exact):
    values = np.float32([3, 30, 1e3, 1e6])
    with mp.workdps(60):
        expected = [[float(mp.diff(exact, float(v), n)) for v in values] for n in (1, 2)]
    found = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(ours))))(values)
    assert_allclose(found, expected, rtol=1e-4)


def test_mixture_of_different_supports():
    def f(rate):
        parts = [lambda y: likelihoods.normal(y, 0, 1), lambda y: likelihoods.gamma(y, 2, rate)]
        return likelihoods.mixture(jnp.array([-1.0, 0.0]), [1, 3], parts).sum()

    value, slope = jax.jit(jax.value_and_grad(f))(2.0)
    assert_allclose(value, np.log(stats.norm.pdf([-1, 0]) / 4).sum(), rtol=1e-6)
    assert slope == 0


def test_mixture_of_multivariate_normals():
    rng = np.random.default_rng(3)
    y, loc, root = rng.normal(size=(5, 2)), rng.normal(size=(3, 2)), rng.normal(size=(3, 2, 2))
    cov, weights = root @ root.mT + np.eye(2), rng.dirichlet(np.ones(3), 5)
    each = [stats.multivariate_normal.pdf(y, m, c) for m, c in zip(loc, cov, strict=True)]
    found = likelihoods.mixture(y, weights, likelihoods.multivariate_normal, loc=loc, cov=cov)
    assert_allclose(found, np.log((weights.T * each).sum(0)), rtol=1e-5)


def test_cross_entropy_over_many_classes_with_ties():
    z = np.float32(np.random.default_rng(4).integers(3, size=(4, 50)))
    target = np.float32(special.softmax(-z, axis=1))
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(losses.cross_entropy)))(z, target)
    assert_allclose(value, -(target * special.log_softmax(z, axis=1)).sum(1), rtol=1e-6)
    assert_allclose(slope, special.softmax(z, axis=1) - target, atol=1e-7)


def test_half_precision_is_computed_in_float32():
    found = jax.jit(losses.cross_entropy)(jnp.array([16.75, 0, -1], jnp.bfloat16), 0)
    assert found.dtype == jnp.float32
    assert_allclose(found, 7.271353e-8, rtol=1e-5)
