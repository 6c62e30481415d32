"""A user's likelihood on many rows, whose folds and candidates share their passes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.discrete.count_model import ZeroInflatedPoisson

import jaxml as jm
from jaxml import constraints, families, likelihoods, losses, models, preprocessing, priors, solvers
from jaxml.solvers._generic import OneByOne
from jaxml.solvers._lockstep import Lockstep

N = 10007
FOLDS = np.arange(N) % 4


def zero_inflated(z, y):
    count = likelihoods.poisson(y, z[0]) - jax.nn.softplus(z[1])
    return -jnp.where(y == 0, jnp.logaddexp(count, -jax.nn.softplus(-z[1])), count)


def counts(n=N, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3)) * [1, 30, 0.1] + [0, 100, 0]
    rate = np.exp(0.8 + 0.4 * x[:, 0] - 2 * x[:, 2])
    return x, 1.0 * rng.poisson(rate) * (rng.logistic(size=n) > 0.02 * x[:, 1] - 2.7)


def inflated(scale, solver=None):
    return models.custom(
        lambda key, row: {"w": jnp.zeros((len(row), 2)), "b": jnp.zeros(2)},
        lambda params, row: row @ params["w"] + params["b"],
        zero_inflated,
        log_prior=priors.parts({"w": priors.normal(0, scale)}, default=priors.flat()),
        preprocess=preprocessing.standardize(),
        solver=solver,
    )


@pytest.fixture
def alone(monkeypatch):
    """The fits that the shared passes left to the inner solver, as flat indices."""
    fits, replaced = [], OneByOne.replaced

    def solve(self, work):
        fits.extend(range(np.prod(work.shape)) if isinstance(self, Lockstep) else ())
        return original(self, work)

    original = OneByOne.solve
    monkeypatch.setattr(OneByOne, "solve", solve)
    monkeypatch.setattr(OneByOne, "replaced", lambda *a: fits.extend(a[3]) or replaced(*a))
    return fits


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shared_passes_reach_newtons_optima(dtype, alone):
    x, y = counts()
    weight = np.random.default_rng(1).integers(0, 9, N)
    options = {"grid": {"scale": [0.01, 0.1, 3.0]}, "weight": weight, "keep": "fits"}
    shared = jm.cross_validate(inflated, x.astype(dtype), y, FOLDS, **options)
    assert alone == [] and shared.fits.converged.all()
    each = jm.cross_validate(
        lambda scale: inflated(scale, solvers.newton()), x, y, FOLDS, **options
    )
    digits = 2e-4 if dtype == np.float32 else 1e-7
    assert_allclose(shared.fits.params["w"], each.fits.params["w"], atol=digits)
    assert_allclose(shared.fits.objective, each.fits.objective, digits / 10)
    assert_allclose(shared.scores["loss"], each.scores["loss"], digits / 10)


def test_constraints_hold_in_the_shared_passes(alone):
    y = np.random.default_rng(0).normal(3, 2, N)
    model = models.custom(
        lambda key: {"loc": 0.0, "scale": 1.0},
        lambda params, row: (params["loc"], params["scale"]),
        lambda output, y: -likelihoods.normal(y, *output),
        constraints={"scale": constraints.positive()},
    )
    fit = jm.fit(model, y, y)
    assert alone == []
    assert_allclose([fit.params["loc"], fit.params["scale"]], [y.mean(), y.std()], 1e-7)
    assert_allclose(jm.laplace(fit, y, y).se["loc"], y.std() / N**0.5, 1e-6)


def test_a_fit_with_no_optimum_goes_to_its_own_solver_and_leaves_the_others(alone):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, 2))
    y = (x[:, 0] > 0) ^ ((FOLDS == 2) & (rng.random(N) < 0.4))

    def model(solver):
        init, predict = lambda key: jnp.zeros(2), lambda w, row: row @ w
        return models.custom(init, predict, losses.binary_cross_entropy, solver=solver)

    with pytest.warns(jm.FitWarning):
        shared, each = (jm.cross_validate(model(s), x, y, FOLDS) for s in (None, solvers.newton()))
    assert alone == [2]
    assert_array_equal(shared.status, each.status)
    assert_allclose(shared.scores["loss"], each.scores["loss"], 1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_held_out_rows_change_no_fit_of_a_likelihood_with_two_modes(seed, alone):
    """A Cauchy's location has a mode at each of two clusters, and the start lies between them."""
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.choice([-6.0, 6.0], N), 0.5)
    model = models.custom(
        lambda key: 0.0, lambda loc, row: loc, lambda loc, y: jnp.log1p((y - loc) ** 2)
    )
    fits = []
    for held_out in (y, -6.0, 6.0, 1e150):
        changed = np.where(seed == FOLDS, held_out, y)
        fits.append(jm.cross_validate(model, y, changed, FOLDS, keep="fits").fits.params)
    assert seed not in alone
    assert {np.sign(each[seed - 1]) for each in fits[1:3]} == {-1, 1}
    assert_allclose([each[seed] for each in fits], fits[0][seed], 1e-12)
    train = seed != FOLDS
    assert_allclose(jm.fit(model, y[train], y[train]).params, fits[0][seed], 1e-7)


def test_a_derivative_through_the_shared_passes():
    x, y = counts()

    def score(scale):
        return jm.cross_validate(inflated(scale), x, y, FOLDS).mean["loss"]

    with jax.enable_x64(True):
        assert_allclose(jax.grad(score)(0.02), (score(0.02001) - score(0.01999)) / 2e-5, 1e-3)


def test_a_zero_inflated_poisson_from_a_formula_matches_statsmodels():
    x, y = counts(1500)
    table = pd.DataFrame({"age": x[:, 1], "dose": x[:, 0], "site": np.array([*"abc"] * 500)})
    family = families.custom(zero_inflated, outputs=["count", "zero"])
    fit = jm.fit(
        models.glm(family, preprocess=preprocessing.formula("age + dose + site")), table, y
    )
    design = np.column_stack([np.ones(1500), x[:, [1, 0]], table.site == "b", table.site == "c"])
    peer = ZeroInflatedPoisson(y, design, design).fit(method="bfgs", maxiter=500, disp=0)
    peer = peer.model.fit(peer.params, method="newton", disp=0)
    frame = jm.laplace(fit, table, y, scale=1).to_frame()
    names = ["intercept", "age", "dose", "site[T.b]", "site[T.c]"]
    frame = frame.reset_index().set_index(["output", "term"])
    frame = frame.loc[[(output, name) for output in ("zero", "count") for name in names]]
    assert_allclose(frame["estimate"], peer.params, 1e-5, 1e-7)
    # statsmodels' own Hessian leaves out the mixed derivatives.
    hessian = jax.hessian(
        lambda t: jax.vmap(zero_inflated)(design @ t.reshape(2, 5)[::-1].T, y).sum()
    )
    with jax.enable_x64(True), jax.disable_jit(False):
        errors = np.sqrt(np.linalg.inv(hessian(jax.device_put(peer.params))).diagonal())
    assert_allclose(frame["se"], errors, 1e-5)


def location_scale(z, y):
    return -likelihoods.normal(y, z[0], jnp.exp(z[1]))


@pytest.mark.parametrize("n", [400, N])
@pytest.mark.parametrize("l1", [None, 150.0])
def test_several_predictors_are_optimal_under_a_penalty(n, l1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 4))
    y = rng.normal(50 + 3 * x[:, 0], np.exp(0.5 * x[:, 1]))
    family = families.custom(location_scale, outputs=2)
    model = models.glm(family, l2=2.0, l1=l1, standardize=False)
    cv = jm.cross_validate(model, x, y, FOLDS[:n], keep=("fits", "predictions"))
    (coef, level), train = cv.fits[1].params, FOLDS[:n] != 1
    assert coef.shape == (4, 2) and cv.fits.converged.all()
    z = x @ coef + level[None]
    assert_allclose(cv.predictions[~train], z[~train], 1e-9)
    residual = ((y - z[:, 0]) * np.exp(-z[:, 1]))[train]
    slopes = np.column_stack([-residual * np.exp(-z[train, 1]), 1 - residual**2])
    gradient = x[train].T @ slopes + 2 * coef
    violation = np.abs(gradient + (l1 or 0) * np.sign(coef)) - (l1 or 0) * (coef == 0)
    assert max(violation.max(), np.abs(slopes.sum(axis=0)).max()) < 1e-6 * n
    assert (coef == 0).any() == bool(l1)


def test_several_predictors_are_saved(tmp_path):
    x, y = counts(300)
    model = models.glm(families.custom(zero_inflated, outputs=2), l2=1.0)
    jm.save(fit := jm.fit(model, x, y), tmp_path / "fit")
    assert_array_equal(jm.predict(jm.load(tmp_path / "fit", like=model), x), jm.predict(fit, x))


@pytest.mark.parametrize("outputs", [0, 17, 1.5, ["a", "a"], "ab"])
def test_bad_outputs(outputs):
    with pytest.raises(ValueError, match="outputs"):
        families.custom(zero_inflated, outputs=outputs)


def line(make_prior, traces, solver=None):
    def predict(w, row):
        traces.append(row)
        return row @ w

    init = lambda key: jnp.zeros(3)  # noqa: E731
    return models.custom(init, predict, losses.squared_error, log_prior=make_prior, solver=solver)


def ridge_losses(x, y, folds, strengths):
    def of(strength, k):
        a, b = x[folds != k], y[folds != k]
        w = np.linalg.solve(a.T @ a + strength * np.eye(3), a.T @ b)
        return np.mean((x[folds == k] @ w - y[folds == k]) ** 2)

    return [[of(strength, k) for k in range(4)] for strength in strengths]


def test_a_grid_of_numbers_is_traced_a_few_times_and_nothing_goes_stale(compilations):
    (x, y), folds, traces, state = counts(60), FOLDS[:60], [], {"factor": 1.0}

    def scores(values):
        def model(strength):
            return line(lambda w: -state["factor"] * strength * (w @ w), traces)

        traces.clear()
        cv = jm.cross_validate(model, x, y, folds, grid={"strength": values})
        assert_allclose(
            cv.scores["loss"], ridge_losses(x, y, folds, state["factor"] * values), 1e-8
        )
        return len(traces)

    few = scores(np.geomspace(0.1, 100, 7))
    compilations.clear()
    state["factor"] = 7.0
    assert scores(np.geomspace(0.1, 100, 9)) == few
    assert compilations == []
    assert scores(np.geomspace(0.1, 100, 40)) == few


@pytest.mark.parametrize(
    "strength", [lambda v: v if v > 1 else 3 * v, np.sqrt, float, lambda v: round(v) + 1]
)
def test_a_function_that_needs_the_value_gets_it(strength):
    (x, y), values = counts(60), np.geomspace(0.1, 100, 6)

    def model(v):
        return line(lambda w: -strength(v) * (w @ w), [])

    cv = jm.cross_validate(model, x, y, FOLDS[:60], grid={"v": values})
    expected = ridge_losses(x, y, FOLDS[:60], map(strength, values))
    assert_allclose(cv.scores["loss"], expected, 1e-8)


def test_a_grid_of_learning_rates_equals_its_lone_fits():
    (x, y), rates, traces = counts(60), np.geomspace(1e-3, 0.1, 12), []

    def model(rate):
        return line(None, traces, solvers.descent(optax.adam(rate), steps=20))

    cv = jm.cross_validate(model, x, y, FOLDS[:60], grid={"rate": rates}, keep="fits")
    assert len(traces) < len(rates)
    for place in (0, 5, 11):
        lone = jm.fit(model(rates[place]), x, y, weight=FOLDS[:60] != 1)
        assert_allclose(cv.fits[place, 1].params, lone.params, 1e-9)


def test_a_number_out_of_range_in_a_grid_is_an_error():
    x, y = counts(60)
    with pytest.raises(ValueError, match="scale"):
        jm.cross_validate(inflated, x, y, FOLDS[:60], grid={"scale": [1.0, 2.0, -0.5, 3.0, 4.0]})


@pytest.mark.parametrize("also_used", [False, True])
def test_a_function_that_asks_for_the_type_gets_a_float(also_used):
    (x, y), values = counts(60), np.geomspace(0.1, 100, 6)

    def model(v):
        def predict(w, row):
            return row @ w + (0 * v if also_used else 0)

        prior = lambda w: -(v if isinstance(v, float) else 1.0) * (w @ w)  # noqa: E731
        return models.custom(
            lambda key: jnp.zeros(3), predict, losses.squared_error, log_prior=prior
        )

    cv = jm.cross_validate(model, x, y, FOLDS[:60], grid={"v": values})
    assert_allclose(cv.scores["loss"], ridge_losses(x, y, FOLDS[:60], values), 1e-8)


def test_close_numbers_keep_their_digits_in_float32():
    (x, y), strengths = counts(60), np.arange(1, 7) * 10.0

    def model(year):
        return line(lambda w: -(year - 2020) * 1e6 * (w @ w), [])

    cv = jm.cross_validate(
        model, np.float32(x), y, FOLDS[:60], grid={"year": 2020 + strengths / 1e6}
    )
    assert_allclose(cv.scores["loss"], ridge_losses(x, y, FOLDS[:60], strengths), 1e-4)


def test_a_start_from_a_sample_lies_in_the_losss_domain():
    y = np.random.default_rng(0).pareto(2, 20_000)
    family = families.custom(lambda z, y: z - y - 2 * jnp.log(z - y))
    fit = jm.fit(models.glm(family), np.ones(len(y)), y)
    assert_allclose(np.mean(2 / (fit.params.intercept - y)), 1, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_a_level_with_only_zeros_has_no_optimum(seed, dtype):
    def hurdle(z, y):
        count = likelihoods.poisson(y, z[0]) - jnp.log(-jnp.expm1(-jnp.exp(z[0])))
        return jax.nn.softplus(z[1]) - jnp.where(y == 0, 0, z[1] + count)

    x, y = counts(900, seed)
    site = np.where((y == 0) & (np.arange(900) % 10 == 0), "c", np.array([*"ab"] * 450))
    table = pd.DataFrame(x.astype(dtype), columns=[*"uvw"]).assign(site=site)
    with pytest.warns(jm.FitWarning, match="no finite optimum"):
        jm.fit(models.glm(families.custom(hurdle, outputs=2)), table, y)


def test_the_outputs_names_place_an_offset_and_are_saved(tmp_path):
    x, y = counts(300)
    model, other = (
        models.glm(families.custom(zero_inflated, outputs=names), l2=1.0)
        for names in (["count", "zero"], ["zero", "count"])
    )
    fit = jm.fit(model, x, y, offset=pd.DataFrame({"zero": 0 * y, "count": 0 * y + 0.5}))
    assert_allclose(
        jm.fit(model, x, y).params.intercept - fit.params.intercept, [0.5, 0], atol=1e-6
    )
    jm.save(fit, tmp_path / "fit")
    with pytest.raises(ValueError, match="names of its outputs"):
        jm.load(tmp_path / "fit", like=other)


def test_several_predictors_take_no_precision_weights():
    (x, y), weight = counts(300), np.full(300, 100.0)
    fit = jm.fit(models.glm(families.custom(location_scale, outputs=2)), x, y, weight=weight)
    with pytest.raises(ValueError, match="its own spread"):
        jm.laplace(fit, x, y, weight=weight, weight_kind="precision", scale=1)
