"""One contract for every family, penalty and design, at both widths and on both namespaces."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from scipy.sparse import csr_array
from sklearn.metrics import mean_tweedie_deviance

from jaxml import penalties
from jaxml._data.designs import Dense, Standardized
from jaxml._data.factors import Factor
from jaxml._data.sparse_designs import Categorical as CategoricalDesign
from jaxml._data.sparse_designs import SideBySide, Sparse
from jaxml._math.arrays import namespace as namespace_of
from jaxml._math.arrays import portable
from jaxml._math.sparse import Entries
from jaxml.families._binary import Binomial, Probit
from jaxml.families._categorical import Categorical
from jaxml.families._continuous import Gamma, Gaussian
from jaxml.families._counts import NegativeBinomial, Poisson
from jaxml.families._tweedie import Tweedie
from jaxml.penalties._norms import L1, L2

RNG = np.random.default_rng(0)
COUNTS, FLAGS = RNG.poisson(2, (2, 9)) * 1.0, RNG.integers(0, 2, (1, 9))


@pytest.fixture(params=["f4", "f8"])
def run(request, namespace):
    """Calls a function of pytrees, and checks its results against float64 ones."""

    def call(function, arguments, expected, floor=0):
        def cast(leaf):
            leaf = np.asarray(leaf)
            leaf = leaf.astype(request.param if leaf.dtype.kind == "f" else "int32")
            return jax.device_put(leaf) if namespace == "jax" else leaf

        with jax.enable_x64(request.param == "f8"):
            found = portable(function)(*jax.tree.map(cast, arguments))
        tolerance = max(floor, 2e-5 if request.param == "f4" else 1e-11)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == request.param
            assert isinstance(ours, jax.Array) == (namespace == "jax")
            assert_allclose(ours, theirs, tolerance, tolerance)

    return call


def binomial(cdf):
    return lambda z, y: -stats.binom.logpmf(y[0], y.sum(0) if len(y) == 2 else 1, cdf(z[0]))


def tweedie(power):
    def loss(z, y):
        rows = zip(y[0], np.exp(z[0]), strict=True)
        return np.array([mean_tweedie_deviance([a], [b], power=power) / 2 for a, b in rows])

    return loss


FAMILIES = [
    (Gaussian((2,)), COUNTS, lambda z, y: ((z - y) ** 2).sum(0) / 2),
    (Gamma(), COUNTS[:1] + 1, lambda z, y: (y / np.exp(z) - np.log(y) + z - 1)[0]),
    (Poisson(), COUNTS[:1], lambda z, y: -stats.poisson.logpmf(y, np.exp(z))[0]),
    (
        NegativeBinomial(3.0),
        COUNTS[:1],
        lambda z, y: -stats.nbinom.logpmf(y, 3, 3 / (3 + np.exp(z)))[0],
    ),
    *((Tweedie(p, p <= 2), COUNTS[:1] + (p >= 2), tweedie(p)) for p in (1.0, 1.4, 2.0, 2.2)),
    (Binomial(), FLAGS, binomial(special.expit)),
    (Binomial(), COUNTS, binomial(special.expit)),
    (Probit(), FLAGS, binomial(special.ndtr)),
    (Probit(), COUNTS, binomial(special.ndtr)),
    (
        Categorical((3,)),
        np.arange(9)[None] % 3,
        lambda z, y: -special.log_softmax(z, 0)[y[0], range(9)],
    ),
]


@pytest.mark.parametrize(("family", "y", "loss"), FAMILIES, ids=lambda a: getattr(a, "name", ""))
def test_a_familys_derivatives_and_start_follow_from_its_loss(family, y, loss, run):
    outputs, step = family.outputs, 1e-3
    z, axes = np.random.default_rng(1).normal(size=(outputs, 9)), step * np.eye(outputs)[..., None]
    weight = np.arange(1, 10) / 45

    def slope(z):
        return np.array([loss(z + axis, y) - loss(z - axis, y) for axis in axes]) / (2 * step)

    hessian = np.array([slope(z + axis) - slope(z - axis) for axis in axes]) / (2 * step)
    best = optimize.minimize(
        lambda v: loss(v[:, None] + 0 * z, y) @ weight, np.zeros(outputs), tol=1e-9
    )

    def derivatives(family, z, y, weight):
        xp, curvature, coupling = namespace_of(z), family.curvature(z, y), family.coupling(z, y)
        coupling = 0 * z if coupling is None else coupling
        same = np.eye(outputs, dtype=bool)[..., None]
        matrix = xp.where(same, curvature[None], -coupling[None] * coupling[:, None])
        return family.slope(z, y), matrix, family.start(y, weight, 0 * z)

    run(lambda family, z, y: [family.loss(z, y).sum(0)], (family, z, y), [loss(z, y)])
    run(derivatives, (family, z, y, weight), [slope(z), hessian, best.x], floor=1e-4)


@pytest.mark.parametrize("penalty", [L2(0.7), L1(np.array([0.0, 0.5, 2])), L2(0.7) + L1(0.5)])
def test_a_penaltys_parts_follow_from_its_value(penalty, run):
    coef = np.array([0.3, -0.2, 2.5])[:, None, None]
    exact = jax.tree.map(np.asarray, penalty)

    def whole(column, value):
        return exact.value(np.eye(3)[column][:, None, None] * value)[0]

    def nearest(column):
        def cost(value):
            rest = whole(column, value) - exact.ridge() * value**2 / 2
            return 0.8 * rest + (value - coef[column, 0, 0]) ** 2 / 2

        return optimize.minimize_scalar(cost, bounds=(-5, 5), options={"xatol": 1e-9}).x

    def log_density(column):
        grid = np.linspace(-60, 60, 24_001)
        values = exact.value(np.eye(3)[column][:, None, None] * grid)
        mass = np.trapezoid(np.exp(-2 * values), grid)
        return -2 * whole(column, coef[column, 0, 0]) - np.log(mass) if values.any() else 0

    def parts(penalty, coef):
        moved = penalty.prox(coef, 0.8)
        violation = penalty.violation(moved, (moved - coef) / 0.8, 0.8) * (not penalty.smooth)
        return moved.ravel(), violation.ravel(), penalty.log_prior(coef, 0 * coef + 2).ravel()

    expected = [[f(column) for column in range(3)] for f in (nearest, lambda _: 0, log_density)]
    run(parts, (penalty, coef), expected, floor=1e-4)


def test_a_sum_of_quadratic_blocks_has_the_whole_matrix_as_its_form():
    pair = penalties.quadratic(np.array([[2.0, -1], [-1, 3]]), ["c", "a"])
    bound = (L2(1.0) + pair + penalties.quadratic(np.eye(1), "a")).bind(list("abc"), np.ones(3))
    assert_allclose(bound.form(), [[4, 0, -1], [0, 0, 0], [-1, 0, 2]])


X = RNG.normal(size=(9, 5)) * (RNG.random((9, 5)) < [0.4, 1, 0.3, 0, 0.4])
CENTER, FACTOR, MATRIX = RNG.normal(size=5), RNG.random(5), RNG.normal(size=(5, 3))
CODES = np.array([[0, 1, 1, 0, 0, 1, 1, 1, 0], [3, 3, 4, 4, 3, 3, 4, 3, 3]], np.int32).T
DUMMIES = np.eye(5)[CODES].sum(axis=1)


def compressed(x):
    return Sparse(Entries.of(csr_array(x)), None, x.shape[1], x.shape[1])


def view(x):
    return np.c_[np.ones(9), (x - CENTER) * FACTOR]


CATEGORICAL = CategoricalDesign(CODES, np.ones(()), 5, (Factor(0, 2), Factor(3, 5)))
MIXED = SideBySide(Dense(X[:, 1:2] + 50), np.array([2]), CATEGORICAL)
TABLE = DUMMIES + np.outer(X[:, 1] + 50, np.arange(5) == 2)


@pytest.mark.parametrize(
    ("design", "matrix"),
    [
        (Dense(X), X),
        (compressed(X), X),
        (compressed(np.r_[X, X][::-1]).rows(lambda a: a[:8:-1]), X),
        (CATEGORICAL, DUMMIES),
        (MIXED, TABLE),
        (Dense(X).standardized(CENTER, FACTOR), view(X)),
        (Standardized(Dense(X), CENTER, FACTOR), view(X)),
        (compressed(X).standardized(CENTER, FACTOR), view(X)),
        (MIXED.standardized(CENTER, FACTOR), view(TABLE)),
        (
            MIXED.columns(np.array([4, 0, 1])).standardized(CENTER[:3], FACTOR[:3]),
            view(TABLE[:, [4, 0, 1, 1, 1]])[:, :4],
        ),
        (compressed(X).transformed(MATRIX), X @ MATRIX),
    ],
)
def test_a_design_acts_as_its_matrix(design, matrix, run):
    coef, weight, index = matrix[:2].T, np.arange(9.0), np.array([0, 2])

    def answers(design, coef, weight, index):
        z, some = design.times(coef), design.rows(lambda a: a[2:5]).columns(index).dense()
        scaling, squares = design.moments(weight, True), design.squares(weight[:, None])[:, 0]
        spread = scaling.scale * scaling.varies
        return (
            z,
            design.transpose_times(z),
            design.gram(weight),
            squares,
            some,
            scaling.center,
            spread,
        )

    z, gram, mean = matrix @ coef, matrix.T * weight @ matrix, np.average(matrix, 0, weight)
    spread = np.sqrt(np.average((matrix - mean) ** 2, 0, weight)) * (np.ptp(matrix[1:], 0) > 0)
    expected = z, matrix.T @ z, gram, gram.diagonal(), matrix[2:5, index], mean, spread
    run(answers, (design, coef, weight, index), expected)


def test_a_probits_slope_in_its_far_tail(run):
    z = np.linspace(-40, 40, 2001)[None]
    hazard = np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
    run(lambda z: [Probit().slope(z, 0 * z)], (z,), [hazard])
