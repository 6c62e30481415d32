"""One contract for every loss, likelihood, prior and information measure.

Each function is compared with its textbook formula in mpmath, for one example at a time. The
reference derivatives are finite differences of that formula at 60 digits.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from jaxml import information, likelihoods, losses, priors

log, exp, lgamma = mp.log, mp.exp, mp.loggamma


def softmax(z):
    return unit([exp(v) for v in z])


def unit(p):
    return [v / sum(p) for v in p]


def cross(p, q):
    return -sum(a * log(b) for a, b in zip(p, q, strict=True))


def kl(p, q):
    return cross(p, q) - cross(p, p)


def js(p, q):
    middle = [(a + b) / 2 for a, b in zip(p, q, strict=True)]
    return (kl(p, middle) + kl(q, middle)) / 2


def entropy(p):
    return cross(unit(p), unit(p))


def conditional(table):
    return entropy([*table[0], *table[1]]) - entropy([sum(row) for row in table])


def normal(y, loc, scale):
    return log(mp.npdf(y, loc, scale))


def laplace(y, loc, scale):
    return -abs(y - loc) / scale - log(2 * scale)


def student_t(y, loc, scale, df):
    kernel = (1 + ((y - loc) / scale) ** 2 / df) ** (-(df + 1) / 2)
    return log(kernel / (scale * mp.sqrt(df) * mp.beta(df / 2, 0.5)))


def half_normal(y, scale):
    return log(2) + normal(y, 0, scale)


def half_cauchy(y, scale):
    return log(2) + student_t(y, 0, scale, 1)


def weibull(y, shape, scale):
    return log(shape / scale * (y / scale) ** (shape - 1)) - (y / scale) ** shape


def log_normal(y, loc, scale):
    return normal(log(y), loc, scale) - log(y)


def gamma(y, a, rate):
    return a * log(rate) + (a - 1) * log(y) - rate * y - lgamma(a)


def dirichlet(y, a):
    terms = ((k - 1) * log(v) - lgamma(k) for v, k in zip(unit(y), a, strict=True))
    return sum(terms) + lgamma(sum(a))


def beta(y, a, b):
    return dirichlet([y, 1 - y], [a, b])


def binomial(y, n, z):
    return log(mp.binomial(n, y)) + y * z - n * log(1 + exp(z))


def negative_binomial(y, z, r):
    return log(mp.binomial(y + r - 1, y)) + r * log(r) + y * z - (y + r) * log(r + exp(z))


def symmetric(cov):
    return (mp.matrix(cov) + mp.matrix(cov).T) / 2


def quadratic(a, b, cov):
    gap = mp.matrix(a) - mp.matrix(b)
    return (gap.T * symmetric(cov) ** -1 * gap)[0]


def gaussian_kl(m, p, n, q):
    ratio = symmetric(q) ** -1 * symmetric(p)
    return (ratio[0, 0] + ratio[1, 1] - 2 - log(mp.det(ratio)) + quadratic(m, n, q)) / 2


class Case(NamedTuple):
    """Integer arguments are data; derivatives are taken in all the float ones."""

    function: object
    exact: object
    points: list
    label: str = ""


def with_logits(function, exact, points):
    return [
        Case(function, lambda *p: exact(*map(unit, p)), points),
        Case(
            functools.partial(function, logits=True),
            lambda *z: exact(*map(softmax, z)),
            [*points, tuple([-4 * v for v in each] for each in points[0])],
            "logits",
        ),
    ]


def prior(make, exact, points):
    @functools.wraps(make)
    def function(value, *hyper):
        return make(*hyper)({"w": value})

    return Case(function, exact, points)


ERRORS = [(0.3, 1.0), (2.5, -1.0)]
LOGITS = [[1.0, -0.5, 2.0], [0.5, 0.5, -1.0]]
P, Q = [0.125, 0.25, 0.625], [0.5, 0.25, 0.25]
PAIRS = [([0.2, 1.0, 3.0], [2.0, 0.7, 0.9]), ([1.0, 1.0, 2.0], [1.1, 1.0, 1.9]), (P, P)]
TABLES = [([[1.0, 2.0], [4.0, 0.5]],), ([[1.0, 2.0], [2.0, 4.2]],)]
COV, OTHER = [[2.0, 0.5], [0.5, 1.0]], [[1.0, -0.25], [-0.25, 3.0]]
LOCATED = [(0.3, 1.0, 2.0), (4.0, -1.0, 0.5)]
GAMMAS = [(0.5, 0.3, 2.0), (2.0, 1.0, 0.7), (20.0, 45.0, 2.0), (3.0, 45.0, 2.0), (3.0, 6.0, 2.0)]
BETAS = [(0.3, 0.5, 2.0), (0.8, 1.0, 1.0), (0.4, 30.0, 50.0), (0.9, 3.0, 20.0)]
TS = [(0.3, 1.0, 2.0, 1.5), (9.0, 0.0, 0.5, 4.0), (1.0, 1.0, 2.0, 1.0), (1.5, 0.0, 1.0, 60.0)]

CASES = [
    Case(losses.squared_error, lambda p, t: (p - t) ** 2, ERRORS),
    Case(losses.mse, lambda p, t: sum((a - b) ** 2 for a, b in zip(p, t, strict=True)) / 3, PAIRS),
    Case(losses.absolute_error, lambda p, t: abs(p - t), ERRORS),
    Case(
        losses.huber,
        lambda p, t, d: (p - t) ** 2 / 2 if abs(p - t) <= d else d * (abs(p - t) - d / 2),
        [(0.3, 1.0, 1.5), (4.0, 1.0, 1.5), (1.0, 1.0, 1.5)],
    ),
    Case(
        losses.pinball,
        lambda p, t, q: max(q * (t - p), (q - 1) * (t - p)),
        [(*each, 0.8) for each in ERRORS],
    ),
    Case(losses.hinge, lambda s, y: max(0, 1 - (2 * y - 1) * s), [(0.3, 1), (0.3, 0), (2.0, 1)]),
    Case(losses.smooth_labels, lambda p, s: (1 - s) * p[0] + s / 3, [(P, 0.1)]),
    Case(
        losses.cross_entropy,
        lambda z, y: -log(softmax(z)[y]),
        [(z, y) for z in LOGITS for y in (0, 2)],
    ),
    Case(losses.cross_entropy, lambda z, t: cross(t, softmax(z)), [(z, P) for z in LOGITS], "soft"),
    Case(
        lambda z, y, s: losses.cross_entropy(z, y, smoothing=s),
        lambda z, y, s: cross([(1 - s) * (c == y) + s / 3 for c in range(3)], softmax(z)),
        [(z, 1, 0.1) for z in LOGITS],
        "smoothed cross_entropy",
    ),
    Case(
        losses.binary_cross_entropy,
        lambda z, y: -binomial(1, 1, z) + (1 - y) * z,
        [(0.0, 1.0), (-2.0, 0.3), (3.0, 0.0)],
    ),
    Case(
        losses.kl_divergence,
        lambda z, t: kl(unit(t), softmax(z)),
        [(z, t) for z in LOGITS for t in (P, Q)],
    ),
    Case(information.self_information, lambda p: -log(p), [(0.3,), (1.0,)]),
    *with_logits(information.entropy, entropy, [pair[:1] for pair in PAIRS]),
    *with_logits(information.cross_entropy, cross, PAIRS),
    *with_logits(information.kl_divergence, kl, PAIRS),
    *with_logits(information.js_divergence, js, PAIRS),
    Case(information.conditional_entropy, conditional, TABLES),
    Case(
        information.mutual_information,
        lambda t: entropy([a + b for a, b in zip(*t, strict=True)]) - conditional(t),
        TABLES,
    ),
    Case(
        information.normal_kl,
        lambda m, s, n, t: log(t / s) + (s**2 + (m - n) ** 2) / (2 * t**2) - 0.5,
        [(0.0, 1.0, 2.0, 3.0), (1.0, 2.0, 1.0, 2.1)],
    ),
    Case(information.multivariate_normal_kl, gaussian_kl, [([0.0, 1.0], COV, [1.0, 3.0], OTHER)]),
    Case(likelihoods.normal, normal, LOCATED),
    Case(likelihoods.laplace, laplace, LOCATED),
    Case(likelihoods.student_t, student_t, TS),
    Case(
        likelihoods.multivariate_normal,
        lambda y, m, c: -quadratic(y, m, c) / 2 - log(mp.det(2 * mp.pi * symmetric(c))) / 2,
        [([0.5, 2.0], [1.0, -1.0], COV)],
    ),
    Case(likelihoods.bernoulli, lambda y, z: binomial(y, 1, z), [(1, 0.0), (0, 2.0), (1, -3.0)]),
    Case(
        likelihoods.binomial,
        binomial,
        [(0, 5, 0.3), (5, 5, -1.0), (2, 5, 0.0), (40, 90, -0.1), (80, 90, 0.5), (0, 0, 1.0)],
    ),
    Case(likelihoods.categorical, lambda y, z: log(softmax(z)[y]), [(1, z) for z in LOGITS]),
    Case(
        likelihoods.poisson,
        lambda y, z: y * z - exp(z) - lgamma(y + 1),
        [(0, 0.5), (3, -1.0), (50, 4.0), (50, 1.0)],
    ),
    Case(
        likelihoods.negative_binomial,
        negative_binomial,
        [(0, 1.0, 0.5), (0, -1.0, 30.0), (3, 1.0, 2.0), (50, 4.0, 20.0), (50, 0.0, 1.0)],
    ),
    Case(likelihoods.exponential, lambda y, r: log(r) - r * y, [(0.5, 2.0), (3.0, 0.1)]),
    Case(likelihoods.half_normal, half_normal, [(0.5, 2.0)]),
    Case(likelihoods.half_cauchy, half_cauchy, [(0.5, 2.0), (2.0, 2.0), (3e4, 0.1)]),
    Case(likelihoods.weibull, weibull, [(0.5, 0.7, 2.0), (3.0, 4.0, 2.0)]),
    Case(likelihoods.log_normal, log_normal, LOCATED),
    Case(likelihoods.gamma, gamma, GAMMAS),
    Case(likelihoods.beta, beta, BETAS),
    Case(likelihoods.dirichlet, dirichlet, [(P, [0.5, 1.0, 3.0]), (P, [15.0, 20.0, 70.0])]),
    Case(
        lambda y, w, m, s: likelihoods.mixture(y, w, likelihoods.normal, loc=m, scale=s),
        lambda y, w, m, s: log(mp.fdot(unit(w), [mp.npdf(y, each, s) for each in m])),
        [(0.5, [0.3, 0.7], [-1.0, 2.0], 1.5), (0.5, [0.0, 2.0], [-1.0, 2.0], 1.5)],
        "mixture",
    ),
    prior(priors.normal, normal, LOCATED),
    prior(priors.laplace, laplace, LOCATED),
    prior(priors.student_t, lambda y: student_t(y, 0, 1, mp.mpf(3)), [(0.3,), (5.0,)]),
    prior(priors.half_normal, half_normal, [(0.5, 2.0)]),
    prior(priors.half_cauchy, half_cauchy, [(0.5, 2.0)]),
    prior(priors.log_normal, log_normal, LOCATED),
    Case(lambda y: priors.gamma(3, 2)(y), lambda y: gamma(y, 3, 2), [(0.7,)], "prior gamma"),
    Case(lambda y: priors.beta(3, 2)(y), lambda y: beta(y, 3, 2), [(0.7,)], "prior beta"),
    Case(
        lambda y: priors.dirichlet(2)(y), lambda y: dirichlet(y, [2] * 3), [(P,)], "prior dirichlet"
    ),
]


def name_of(case):
    function = getattr(case.function, "func", case.function)
    if function.__name__ == "<lambda>":
        return case.label
    return f"{function.__module__.split('.')[1]}.{function.__name__} {case.label}".strip()


def flattened(case, point):
    """The point's float arguments as one vector, and a function that puts them back."""
    arrays = [np.asarray(each) for each in point]
    free = [a.dtype.kind == "f" for a in arrays]
    vector = np.concatenate([a.ravel() for a, f in zip(arrays, free, strict=True) if f])

    def restore(vector, data):
        start, data, arguments = 0, iter(data), []
        for array, is_free in zip(arrays, free, strict=True):
            part = vector[start : start + array.size]
            arguments.append(part.reshape(array.shape) if is_free else next(data))
            start += array.size * is_free
        return arguments

    return (
        vector.astype("float32"),
        [a for a, f in zip(arrays, free, strict=True) if not f],
        restore,
    )


def exact_derivatives(case, point):
    vector, data, restore = flattened(case, point)
    with mp.workdps(60):
        centre, h = np.array([mp.mpf(float(v)) for v in vector]), mp.mpf(10) ** -15
        steps = np.eye(len(vector), dtype=object) * h

        def f(step):
            return case.exact(*(a.tolist() for a in restore(centre + step, data)))

        gradient = [(f(a) - f(-a)) / (2 * h) for a in steps]
        hessian = np.zeros(steps.shape)
        for i, j in zip(*np.triu_indices(len(steps)), strict=True):
            a, b = steps[i], steps[j]
            hessian[i, j] = hessian[j, i] = (f(a + b) - f(a - b) - f(b - a) + f(-a - b)) / (
                4 * h * h
            )
        return float(f(0)), np.array(gradient, float), hessian


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_value_and_two_derivatives_in_both_modes_and_widths(case):
    vectors, data, restores = zip(*(flattened(case, point) for point in case.points), strict=True)
    data = [np.stack(each) for each in zip(*data, strict=True)]
    exact = zip(*(exact_derivatives(case, point) for point in case.points), strict=True)
    value, gradient, hessian = map(np.array, exact)

    def f(vector, data):
        return case.function(*restores[0](vector, data)).ravel()[0]

    def forward(vector, data, a, b):
        def first(v):
            return jax.jvp(lambda v: f(v, data), (v,), (a,))

        (value, slope), (_, curvature) = jax.jvp(first, (vector,), (b,))
        return value, slope, curvature

    def reverse(vector, data, a, b):
        def first(v):
            value, gradient = jax.value_and_grad(f)(v, data)
            return gradient @ a, value

        (slope, value), row = jax.value_and_grad(first, has_aux=True)(vector)
        return value, slope, row @ b

    point, i, j = np.indices(hessian.shape).reshape(3, -1)
    basis = np.eye(gradient.shape[1])
    expected = value[point], gradient[point, i], hessian[point, i, j]
    # Under x64 nothing hides a float32 input that is silently widened.
    with jax.enable_x64():
        for mode, dtype, tolerance in ((forward, "float32", 3e-5), (reverse, "float64", 1e-11)):
            at, a, b = (
                each.astype(dtype) for each in (np.stack(vectors)[point], basis[i], basis[j])
            )
            found = jax.jit(jax.vmap(mode))(at, [each[point] for each in data], a, b)
            assert {each.dtype.name for each in found} == {dtype}
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_batch_equals_its_examples(self):
        def batched(case):
            takes_batches = case.function.__module__ != __name__ and "priors" not in name_of(case)
            if takes_batches and case.function is not losses.smooth_labels:
                return case.function
            return jax.vmap(case.function)

        cases = [case for case in CASES if case.label != "logits"]
        # One batch size throughout lets the operations of the unjitted variant share programs.
        points = [(case.points[0], case.points[-1]) for case in cases]
        arguments = [[np.array(each) for each in zip(*pair, strict=True)] for pair in points]
        results = self.variant(
            lambda arguments: [batched(c)(*a) for c, a in zip(cases, arguments, strict=True)]
        )(arguments)
        for case, pair, found in zip(cases, points, results, strict=True):
            assert found.dtype == jnp.float32
            expected = [float(case.exact(*point)) for point in pair]
            first = np.asarray(found).reshape(2, -1)[:, 0]
            np.testing.assert_allclose(first, expected, 1e-5, 1e-6, err_msg=name_of(case))


# In learning/test_unlabelled_losses.
WITHOUT_LABELS = "entropy", "pseudo_label", "info_nce", "nt_xent", "masked_reconstruction"


def test_every_public_function_has_a_case():
    covered = {name_of(case).split()[0] for case in CASES} | {
        "likelihoods.mixture",
        "likelihoods.log_survival",  # In test_survival.
        *(f"priors.{name}" for name in ("gamma", "beta", "dirichlet")),
        *(f"priors.{name}" for name in ("flat", "parts", "Prior", "Parts")),  # In test_priors.
        *(f"losses.{name}" for name in WITHOUT_LABELS),
    }
    for module in (losses, information, likelihoods, priors):
        assert {f"{module.__name__[6:]}.{name}" for name in module.__all__} <= covered
