"""The programs that jaxml keeps are bounded, and their guards change no value."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml as jm
from jaxml import likelihoods, losses, models
from jaxml._programs import cache, jaxprs, jit

LINE = models.custom(lambda key: jnp.zeros(2), jnp.dot, losses.binary_cross_entropy)


def use(n):
    x = np.random.default_rng(n).normal(size=(n, 2))
    return jm.classify(jm.fit(LINE, x, np.arange(n) % 2), x)


def test_old_programs_are_dropped_and_the_users_are_not(monkeypatch, compilations):
    users = jax.jit(lambda a: a + 1)
    users(1.0)
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    use(31)
    first = [weakref.ref(entry.function) for entry in cache._entries.values()]
    monkeypatch.setattr(cache, "MOST_OPERATIONS", sum(e.size for e in cache._entries.values()))
    use(32), use(33), gc.collect()
    assert first and not any(reference() for reference in first)
    compilations.clear()
    use(33), users(1.0)
    assert compilations == []


def test_a_new_shape_compiles_nothing_outside_the_cache(monkeypatch, compilations):
    def session(n):
        rng = np.random.default_rng(n)
        x, y, key = rng.normal(size=(n, 2)), np.arange(n) % 2, jax.random.key(0)
        model = models.logistic(1.0, preprocess=lambda row: jnp.append(row, row[0] ** 2))
        fit, folds = jm.fit(model, x, y), jm.kfold(key, n, 2, stratify=y)
        jm.metrics.accuracy(jm.classify(fit, x), y), jm.metrics.roc_auc(jm.predict(fit, x), y)
        jm.metrics.r2(x[:, 0], x[:, 1]), jm.metrics.log_loss(jm.predict(fit, x), y)
        jm.laplace(fit, x, y).predict(x)
        options = {"metrics": [jm.metrics.f1], "keep": ("predictions", "fits")}
        jm.cross_validate(model, x, y, folds, **options)

    session(41)
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    compilations.clear()
    session(42)
    kept = {f"jit({entry.function.__name__})" for entry in cache._entries.values()}
    assert set(compilations) <= kept


def factorise(a):
    spd = a @ a.T + jnp.eye(3)
    parts = jnp.linalg.cholesky(spd), jnp.linalg.eigvalsh(spd), jnp.linalg.solve(spd, a)
    others = jnp.linalg.slogdet(a)[1], jnp.linalg.svd(a, compute_uv=False), jnp.linalg.qr(a)[1]
    return sum(jnp.sum(jnp.sin(part)) for part in (*parts, *others))


TRANSFORMATIONS = {
    "none": lambda f: f,
    "grad": lambda f: jax.grad(lambda a: f(a).sum()),
    "vmap": lambda f: lambda a: jax.vmap(f)(jnp.stack([a, 2 * a])),
    "hessian": lambda f: lambda a: jax.hessian(lambda s: f(a + s).sum())(jnp.zeros(a.shape[1:])),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_no_batch_of_factorisations_reaches_a_cpu(name):
    a = np.random.default_rng(0).normal(size=(5, 3, 3))
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        plain, safe = (
            jax.jit(TRANSFORMATIONS[name](wrap(jax.vmap(factorise)))) for wrap in (jax.jit, jit)
        )
        assert_allclose(safe(a), plain(a), 1e-8, 1e-10)
        texts = [f.trace(a).lower(lowering_platforms=("cpu",)).as_text() for f in (plain, safe)]
    batched = [
        [line for line in text.splitlines() if "@lapack" in line and "5x" in line.split(" : ")[-1]]
        for text in texts
    ]
    assert batched[0] and not batched[1]


def test_a_model_with_a_covariance_for_each_row():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=1500), rng.normal(size=(1500, 6))
    cov = lambda p, row: jnp.exp(p[0] * row) * jnp.eye(6) + p[1] ** 2  # noqa: E731
    model = models.custom(
        lambda key: jnp.ones(2) / 4,
        cov,
        lambda cov, y: -likelihoods.multivariate_normal(y, jnp.zeros(6), cov),
    )
    fit = jm.fit(model, x, y)
    logs = [stats.multivariate_normal.logpdf(b, cov=c) for b, c in zip(y, jm.predict(fit, x))]  # noqa: B905
    assert fit.converged
    assert_allclose(fit.objective, -np.sum(logs))


def test_a_rule_survives_a_loop_at_second_order():
    """JAX alone gives 0 for the term that holds the square of the first derivative."""

    def squared(z):
        return jax.lax.map(lambda z: likelihoods.poisson(2.0, z) ** 2, z[None])[0]

    value, slope, curvature = stats.poisson.logpmf(2, np.e), 2 - np.e, -np.e
    expected = 2 * slope**2 + 2 * value * curvature
    assert_allclose(jax.grad(jax.grad(squared))(jnp.ones(())), expected, 1e-5)


def test_guards_do_not_pile_up():
    wrapped = jit(lambda a: jnp.linalg.cholesky(a))
    traced = jax.make_jaxpr(jax.vmap(jax.vmap(wrapped)))(jnp.ones((2, 2, 3, 3)))
    names = [eqn.primitive.name for jaxpr in jaxprs.walk(traced) for eqn in jaxpr.eqns]
    assert names.count("guard") == names.count("cholesky") == 1


@pytest.mark.parametrize("sampler", ["normal", "uniform", "bernoulli", "randint", "choice"])
def test_a_key_gives_the_same_draws_at_either_width(sampler):
    options = {"randint": {"minval": -3, "maxval": 1000}, "choice": {"a": 50}}.get(sampler, {})
    draw = jit(lambda key: getattr(jax.random, sampler)(key, shape=(200,), **options))
    narrow = np.asarray(draw(jax.random.key(3)))
    assert_allclose(
        narrow, getattr(jax.random, sampler)(jax.random.key(3), shape=(200,), **options)
    )
    with jax.enable_x64(True):
        wide = np.asarray(draw(jax.random.key(3)))
    assert_allclose(wide, narrow, atol=1e-4)
    assert wide.dtype.kind != "f" or not np.any(wide == wide.astype(np.float32))
