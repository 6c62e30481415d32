"""`laplace` on NumPy agrees with `laplace` compiled, and neither traces nor compiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from datasets import N, simulate
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, models, preprocessing

X, Y = simulate("linear")
LABELS, CLASSES, COUNTS = (simulate(name)[1] for name in ("logistic", "softmax", "poisson"))
WEIGHT, GROUPS = np.arange(N) % 3, np.arange(N) % 7
WIDTHS = [np.float32, np.float64]

OPTIONS = {
    "plain": {},
    "HC0": {"robust": True},
    "HC1": {"robust": "HC1", "weight_kind": "frequency"},
    "clusters": {"clusters": GROUPS, "weight_kind": "precision"},
    "sampling": {"weight_kind": "sampling"},
    "expected": {"information": "expected", "weight_kind": "precision"},
    "pearson": {"scale": "pearson", "weight_kind": "frequency"},
    "scale": {"scale": 1.5},
}
# A model, its targets, and the options with which it is also compiled.
CASES = {
    "linear": (models.linear(2.0, standardize=False), Y, "sampling"),
    "targets": (models.linear(intercept=False), np.c_[Y, COUNTS], "scale"),
    "polynomial": (models.linear(preprocess=preprocessing.polynomial(2)), Y, "HC0"),
    "logistic": (models.logistic(1.0), LABELS, "plain"),
    "binomial": (models.glm(families.binomial(20)), COUNTS, "HC1"),
    "probit": (models.glm(families.probit()), LABELS, "expected"),
    "softmax": (models.softmax(0.5), CLASSES, "clusters"),
    "poisson": (models.poisson(), COUNTS, "pearson"),
    "gamma": (models.glm(families.gamma()), COUNTS + 0.5, "expected"),
    "negative_binomial": (models.glm(families.negative_binomial(2.0)), COUNTS, "pearson"),
}


def errors_of(name, option, dtype, place=np.asarray):
    (model, y, _), options, x = CASES[name], OPTIONS[option], X.astype(dtype)
    weight = WEIGHT if "weight_kind" in options else None
    return jm.laplace(jm.fit(model, x, y, weight=weight), place(x), y, weight=weight, **options)


def numbers_of(found, x):
    names = "cov se p_values scale dispersion df effective_parameters log_likelihood log_evidence"
    numbers = {name: getattr(found, name) for name in [*names.split(), "aic", "bic"]}
    numbers |= {"interval": found.interval(), "mean": found.predict(x)}
    if found.noise != "none" and found.fit.predictor.kind != "logits":
        size = {"trials": 20} if found.fit.predictor.kind == "logit" else {"weight": 2.0}
        numbers["observation"] = found.predict(x, observation=True, **size)
    return numbers


@pytest.fixture
def jax_events():
    """A list that gains an entry whenever JAX traces, lowers or compiles."""
    events = []

    def record(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("name", CASES)
def test_the_host_neither_traces_nor_compiles(name, dtype, jax_events, compilations):
    for option in OPTIONS:
        if (name, option) == ("softmax", "pearson"):
            continue
        found = errors_of(name, option, dtype)
        for leaf in jax.tree.leaves(numbers_of(found, X[:3].astype(dtype))):
            assert isinstance(leaf, np.ndarray | np.generic)
            assert leaf.dtype == dtype
        assert "Laplace" in repr(found)
    assert np.isfinite(found.to_frame()["se"]).all()
    jm.plot.coefficients(found, ax=Figure().subplots())
    assert not compilations
    assert not jax_events


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("name", CASES)
def test_numpy_and_jax_agree(name, dtype):
    found = functools.partial(errors_of, name, CASES[name][2], dtype)
    x, tolerance = X[:3].astype(dtype), 5e-3 if dtype == np.float32 else 1e-9
    wanted = numbers_of(found(), x)
    with jax.enable_x64(dtype == np.float64):
        compiled = found(jax.device_put)
        assert isinstance(compiled.se.coef, jax.Array)
        numbers = numbers_of(compiled, jax.device_put(x.copy()))
    for ours, theirs in zip(*map(jax.tree.leaves, (numbers, wanted)), strict=True):
        size = np.max(abs(theirs), where=np.isfinite(theirs), initial=0)
        assert_allclose(ours, theirs, tolerance, tolerance * size / 10)


def test_the_expected_information_of_a_probit_on_labels():
    found = jm.laplace(jm.fit(models.glm("probit"), X, LABELS), X, LABELS, information="expected")
    family = sm.families.Binomial(sm.families.links.Probit())
    wanted = sm.GLM(LABELS, sm.add_constant(X, prepend=False), family).fit(tol=1e-13)
    assert_allclose(found.cov, wanted.cov_params(), 1e-5)


def test_blocks_of_rows_add_up(monkeypatch):
    wanted = errors_of("softmax", "HC1", np.float64).cov
    monkeypatch.setattr("jaxml._objective.hessians.BLOCK_FLOATS", 32)
    assert_allclose(errors_of("softmax", "HC1", np.float64).cov, wanted, atol=1e-12)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_extreme_data_raise_no_numpy_warning(dtype):
    x = (X * [1e-25, 1, 1, 0]).astype(dtype)
    for y in Y, np.ones(N):
        fit = jm.fit(models.linear(), x, y)
        for options in {}, {"robust": True}, {"clusters": GROUPS}:
            found = jm.laplace(fit, x, y, **options)
            assert np.isnan(numbers_of(found, x * 1e20)["se"].coef[3])
            assert repr(found)


@pytest.mark.parametrize("family", [families.binomial(), families.probit()], ids=lambda f: f.name)
def test_a_row_far_from_the_boundary_leaves_derivatives_alone(family):
    x, y = np.append(X[:, 1], 0).astype(np.float32), np.append(LABELS, 1)
    fit = jm.fit(models.glm(family), x[:-1], y[:-1])

    @jax.jit
    @jax.grad
    def slopes(x):
        found = jm.laplace(fit, x, y, robust=True, scale="pearson")
        return found.se.coef[0] + found.scale

    near, far = (slopes(np.append(x[:-1], z / fit.params.coef)) for z in (30, 300))
    assert jnp.isfinite(far).all()
    assert_allclose(far, near, 1e-2, 1e-5)
