"""Every client of a linear model's objective agrees with JAX's derivatives of the loss.

The losses here are written apart from the families, as sums over weighted rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import extend, families, models, penalties

N, RNG = 130, np.random.default_rng(0)
X = RNG.normal(size=(N, 3)) * [1, 2, 0.5] + [1, 0, -2]
WEIGHT, FOLDS = np.arange(N) % 4.0, np.arange(N) % 7 % 3
SIGNAL = (X - X.mean(axis=0)) @ [0.6, -0.2, 0.5]
REAL = SIGNAL + RNG.logistic(size=N)
COUNTS = RNG.negative_binomial(2, 2 / (2 + np.exp(1 + SIGNAL))) * 1.0
LEVELS = np.digitize(REAL, [-0.7, 0.7])
SURVIVAL = np.c_[RNG.exponential(np.exp(-SIGNAL)), RNG.random(N) < 0.7]


@extend.frozen
class Balanced(extend.Family):
    """Half the squared residual, plus `pull` times half the square of the residuals' mean."""

    name, portable, couples_rows, noise, comparable = "balanced", True, True, "fixed", True
    pull: float
    share: object = None

    def on(self, y, weight):
        return Balanced(self.pull, weight / weight.sum())

    def mean(self, values):
        return (values @ self.share)[..., None]

    def loss(self, z, y):
        return ((z - y) ** 2 + self.pull * self.mean(z - y) ** 2) / 2

    def slope(self, z, y):
        return z - y + self.pull * self.mean(z - y)

    def curvature(self, z, y):
        return extend.namespace(z).ones_like(z)

    def mixing(self, z, y):
        return lambda moves: self.pull * self.mean(moves) + 0 * moves


@extend.frozen
class Lopsided(extend.Family):
    """Four times the pinball loss of the quantile 0.25."""

    name, portable, kinked = "lopsided", True, True

    def loss(self, z, y):
        return extend.namespace(z).maximum(y - z, 3 * (z - y))

    def slope(self, z, y):
        return extend.namespace(z).where(z > y, 3.0, -1.0)

    def curvature(self, z, y):
        return 0 * z

    def slopes(self):
        return -1.0, 3.0


def rowwise(loss):
    return lambda z, y, weight, *extra: weight @ loss(z, y, *extra)


def negative_binomial(z, y, size):
    return -stats.nbinom.logpmf(y, size, size / (size + jnp.exp(z)))


def tweedie(z, y):
    return 2 * jnp.exp(z / 2) + 2 * y * jnp.exp(-z / 2) - 4 * jnp.sqrt(y)


def ordinal(z, y, thresholds):
    edges = jnp.r_[-1e3, thresholds, 1e3]
    return -jnp.log(special.expit(edges[y + 1] - z) - special.expit(edges[y] - z))


def cox(z, y, weight):
    at_risk = (y[None, :, 0] >= y[:, None, 0]) @ (weight * jnp.exp(z))
    return (weight * y[:, 1]) @ (jnp.log(jnp.where(at_risk > 0, at_risk, 1)) - z)


def balanced(z, y, weight, pull=5.0):
    return (weight @ (z - y) ** 2 + pull * (weight @ (z - y)) ** 2 / weight.sum()) / 2


def glm(family):
    return functools.partial(models.glm, family)


class Case(NamedTuple):
    make: Callable
    y: np.ndarray
    loss: Callable
    intercept: bool = True


SMOOTH = {
    "gaussian": Case(models.linear, REAL, rowwise(lambda z, y: (z - y) ** 2 / 2)),
    "targets": Case(
        models.linear, np.c_[REAL, COUNTS], rowwise(lambda z, y: ((z - y) ** 2).sum(1) / 2)
    ),
    "logistic": Case(models.logistic, REAL > 0, rowwise(lambda z, y: jnp.logaddexp(0, z) - y * z)),
    "probit": Case(
        glm("probit"), REAL > 0, rowwise(lambda z, y: -special.log_ndtr(jnp.where(y, z, -z)))
    ),
    "softmax": Case(
        models.softmax, LEVELS, rowwise(lambda z, y: -jax.nn.log_softmax(z)[np.arange(N), y])
    ),
    "poisson": Case(
        models.poisson, COUNTS, rowwise(lambda z, y: -stats.poisson.logpmf(y, jnp.exp(z)))
    ),
    "gamma": Case(
        glm("gamma"), COUNTS + 1, rowwise(lambda z, y: y / jnp.exp(z) + z - jnp.log(y) - 1)
    ),
    "tweedie": Case(glm(families.tweedie(1.5)), COUNTS, rowwise(tweedie)),
    "known concentration": Case(
        glm(families.negative_binomial(2.0)),
        COUNTS,
        rowwise(lambda z, y: negative_binomial(z, y, 2.0)),
    ),
    "estimated concentration": Case(glm("negative_binomial"), COUNTS, rowwise(negative_binomial)),
    "ordinal": Case(models.ordinal, LEVELS, rowwise(ordinal), intercept=False),
    "cox": Case(models.cox, SURVIVAL, cox, intercept=False),
    "coupled": Case(glm(Balanced(5.0)), REAL, balanced),
}
KINKED = {
    "quantile": Case(
        functools.partial(models.quantile, 0.25),
        REAL,
        rowwise(lambda z, y: jnp.maximum(y - z, 3 * (z - y)) / 4),
    ),
    "kinked": Case(glm(Lopsided()), REAL, rowwise(lambda z, y: jnp.maximum(y - z, 3 * (z - y)))),
}
CASES = SMOOTH | KINKED

FORM = np.array([[3.0, -2], [-2, 3]])
# The options, and the penalty on the coefficients of the user's and of standardised columns.
PENALTIES = {
    "ridge": ({"l2": np.array([0, 3.0, 7])}, lambda _, std: [0, 1.5, 3.5] @ (std**2).sum(1)),
    "raw ridge": ({"l2": 3.0, "standardize": False}, lambda raw, _: 1.5 * (raw**2).sum()),
    "form": (
        {"l2": 1.0, "penalty": penalties.quadratic(FORM, [2, 0])},
        lambda raw, std: ((std**2).sum() + (raw[[2, 0]] * (FORM @ raw[[2, 0]])).sum()) / 2,
    ),
    "lasso": ({"l1": 4.0}, lambda _, std: 4 * abs(std).sum()),
    "group": (
        {"penalty": penalties.group(3.0, [0, 1, 1])},
        lambda _, std: 3 * np.linalg.norm(std[0]) + 3 * 2**0.5 * np.linalg.norm(std[1:]),
    ),
    "bounds": (
        {"l2": 1.0, "penalty": penalties.bounds(-0.1, 0.3)},
        lambda raw, std: (std**2).sum() / 2 + 1e6 * np.maximum(abs(raw - 0.1) - 0.2, 0).sum(),
    ),
}
QUADRATIC = "ridge", "raw ridge", "form"


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        yield


def flat(params):
    return np.concatenate([np.ravel(a) for a in params])


@functools.cache
def reference(name):
    """The loss of the flat parameters and the weights, its Hessian, and each row's gradient."""
    case = CASES[name]
    shape = {"targets": (2,), "softmax": (3,)}.get(name, ())
    k = int(np.prod(shape))

    def loss(point, weight):
        z = X @ point[: 3 * k].reshape(3, *shape) + point[3 * k : 4 * k].reshape(shape)
        return case.loss(z, case.y, weight, *[point[4 * k :]] * (len(point) > 4 * k))

    return jax.jit(loss), jax.jit(jax.jacfwd(jax.grad(loss), (0, 1)))


def penalty_of(kind, point, outputs, weight=WEIGHT):
    raw = point[: 3 * outputs].reshape(3, outputs)
    spread = np.sqrt(np.cov(X.T, aweights=weight, ddof=0).diagonal())
    return PENALTIES[kind][1](raw, raw * spread[:, None])


@pytest.mark.parametrize("kind", PENALTIES)
@pytest.mark.parametrize("name", CASES)
def test_a_fit_minimises_the_objective_that_it_reports(name, kind):
    case = CASES[name]
    fit = jm.fit(case.make(**PENALTIES[kind][0]), X, case.y, weight=WEIGHT)
    point, outputs = flat(fit.params), np.size(fit.params.intercept)

    def objective(point):
        return reference(name)[0](point, WEIGHT) + penalty_of(kind, point, outputs)

    assert_allclose(fit.objective, objective(point), 1e-9)
    steps = 1e-4 * np.r_[np.eye(len(point)), -np.eye(len(point))]
    assert min(objective(point + step) for step in steps) > fit.objective - 1e-8


@pytest.mark.parametrize("name", CASES)
def test_the_held_out_loss_on_uneven_folds(name):
    case, loss = CASES[name], reference(name)[0]
    cv = jm.cross_validate(case.make(l2=2.0), X, case.y, FOLDS, weight=WEIGHT, keep=("fits",))
    for fold in range(3):
        point, held = flat(cv.fits[fold].params), WEIGHT * (fold == FOLDS)
        trained = loss(point, WEIGHT - held)
        # Cox's held-out rows are scored by what they add to the training rows' loss.
        wanted = loss(point, WEIGHT) - trained if name == "cox" else loss(point, held)
        assert_allclose(cv.scores["loss"][fold], wanted / held.sum(), 1e-9)
        lone = jm.fit(case.make(l2=2.0), X, case.y, weight=WEIGHT - held)
        assert_allclose(cv.fits[fold].objective, lone.objective, 1e-9)


@pytest.mark.parametrize("kind", QUADRATIC)
@pytest.mark.parametrize("name", SMOOTH)
def test_errors_follow_from_the_hessian_and_the_rows_gradients(name, kind):
    case, rows = CASES[name], {"weight": WEIGHT, "weight_kind": "frequency"}
    fit = jm.fit(case.make(**PENALTIES[kind][0]), X, case.y, weight=WEIGHT)
    point, outputs = flat(fit.params), np.size(fit.params.intercept)
    hessian, scores = map(np.array, reference(name)[1](point, WEIGHT))

    # Second differences of a quadratic are exact.
    axes, prior = np.eye(len(point)), functools.partial(penalty_of, kind, outputs=outputs)
    hessian += [[prior(a + b) - prior(a) - prior(b) for a in axes] for b in axes]
    basis = axes if case.intercept else np.delete(axes, 3, axis=1)
    if name == "softmax":  # Its logits sum to 0.
        basis = np.kron(np.eye(4), [[1, 0], [0, 1], [-1, -1]])
    cov = basis @ np.linalg.inv(basis.T @ hessian @ basis) @ basis.T
    shown = np.ix_(*[basis.any(axis=1)] * 2)

    plain = jm.laplace(fit, X, case.y, scale=1, **rows)
    assert_allclose(plain.cov[shown], cov[shown], 1e-6, 1e-10)
    influence = cov @ scores
    robust = jm.laplace(fit, X, case.y, robust=True, **rows)
    assert_allclose(robust.cov[shown], (influence * WEIGHT @ influence.T)[shown], 1e-6, 1e-10)

    totals, n = influence * WEIGHT @ np.eye(9)[np.arange(N) % 9], WEIGHT.sum()
    clustered = jm.laplace(fit, X, case.y, clusters=np.arange(N) % 9, **rows)
    size = plain.effective_parameters / (outputs if name == "targets" else 1)
    wanted = totals @ totals.T * 9 / 8 * (n - 1) / (n - size)
    assert_allclose(clustered.cov[shown], wanted[shown], 1e-6, 1e-10)


def test_a_kinked_family_has_the_errors_of_its_quantile():
    ours, quantile = (jm.laplace(jm.fit(c.make(), X, REAL), X, REAL) for c in KINKED.values())
    assert_allclose(ours.cov, quantile.cov, 1e-6)


def test_each_candidate_of_a_coupled_family_keeps_its_own_numbers():
    def model(pull):
        return models.glm(Balanced(pull), intercept=False, standardize=False)

    cv = jm.cross_validate(model, X, REAL + 2, FOLDS, grid={"pull": [0.0, 9.0]}, keep=("fits",))
    x, y, held = X[FOLDS > 0], REAL[FOLDS > 0] + 2, 1.0 * (FOLDS == 0)
    mean, pull = x.mean(axis=0), 9 * len(x)
    coef = np.linalg.solve(x.T @ x + pull * np.outer(mean, mean), x.T @ y + pull * mean * y.mean())
    assert_allclose(cv.fits[1, 0].params.coef, coef, 1e-6)
    assert_allclose(cv.scores["loss"][1, 0], balanced(X @ coef, REAL + 2, held, 9) / held.sum())


@pytest.mark.parametrize("name", ["gaussian", "targets", "softmax", "ordinal", "cox"])
def test_a_large_factor_has_the_errors_of_its_dummies(name):
    """Its block of the Hessian is eliminated, and that of a dense matrix is not."""
    case, level = CASES[name], np.arange(N) % 40
    table = pd.DataFrame({"a": X[:, 0], "level": pd.Categorical(level), "b": X[:, 1]})
    dummies = np.c_[X[:, 0], np.eye(40)[level], X[:, 1]]
    for options in {}, {"robust": True}, {"clusters": np.arange(N) % 9}:
        ours, dense = (
            jm.laplace(
                jm.fit(case.make(l2=2.0, standardize=False), x, case.y), x, case.y, **options
            )
            for x in (table, dummies)
        )
        assert_allclose(ours.cov, dense.cov, 1e-6, 1e-10)
        assert_allclose(ours.log_evidence, dense.log_evidence, 1e-8)
        assert_allclose(ours.predict(table).se, dense.predict(dummies).se, 1e-6)


def test_a_family_whose_numbers_are_python_floats_can_be_tuned():
    def model(l2):
        return models.glm(Balanced(5.0), l2=l2)

    tuned = jm.fit(jm.tune(model, FOLDS, grid={"l2": [1.0, 1e4]}), X, REAL)
    assert_allclose(tuned.params.coef, jm.fit(model(1.0), X, REAL).params.coef)
