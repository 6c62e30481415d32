"""Constraints, and the density that samplers get."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import N, simulate
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxml as jm
from jaxml import constraints, likelihoods, losses, models, priors

X, Y = simulate("linear")


@pytest.mark.parametrize(
    ("constraint", "size", "independent"),
    [
        (constraints.less_than([1, 2]), 2, lambda v: v),
        (constraints.interval(-1, [3, 5]), 2, lambda v: v),
        (constraints.simplex(), 3, lambda v: v[:, :-1]),
        (constraints.ordered(), 3, lambda v: v),
        (constraints.positive_definite(), 6, lambda v: v[:, *np.tril_indices(3)]),
    ],
)
def test_maps_invert_and_have_the_stated_jacobian(constraint, size, independent):
    @jax.jit
    def study(free):
        slope = jax.jacfwd(lambda u: independent(constraint.constrain(u)))(free)
        value = constraint.constrain(free)
        return value, constraint.unconstrain(value), slope, constraint.log_jacobian(free)

    for free in 2 * np.random.default_rng(0).normal(size=(10, 2, size)):
        with jax.enable_x64(True):
            value, back, slope, log_jacobian = jax.device_get(study(free))
        constraint.check("value", value)
        assert_allclose(back, free, atol=1e-8)
        assert_allclose(np.linalg.slogdet(slope.reshape(2 * size, -1))[1], log_jacobian)


def student(**options):
    return models.custom(
        lambda key: {"w": jnp.zeros(4), "noise": {"scale": 1.0, "df": 5.0}},
        lambda p, row: (row @ p["w"], p["noise"]["scale"], p["noise"]["df"]),
        lambda output, y: -likelihoods.student_t(y, *output),
        log_prior=priors.parts({"df": priors.gamma(2, 0.1)}, default=priors.flat()),
        **options,
    )


def test_the_fit_has_no_jacobian_and_the_posterior_has_one():
    model = student(
        constraints={"noise": constraints.positive(), "df": constraints.greater_than(1)}
    )
    fit = jm.fit(model, X, Y)

    def cost(v):
        return -stats.t.logpdf(Y, v[5], X @ v[:4], v[4]).sum() - stats.gamma.logpdf(v[5], 2, 0, 10)

    found = np.append(fit.params["w"], [fit.params["noise"][k] for k in ("scale", "df")])
    assert_allclose(found, optimize.minimize(cost, 1.02 * found, jac="3-point", tol=1e-9).x, 1e-5)
    posterior = jm.log_posterior(model, X, Y)
    position = posterior.unconstrain(fit.params)
    assert_allclose(posterior.logdensity(position), np.log(found[4] * (found[5] - 1)) - cost(found))
    assert_allclose(posterior.constrain(position)["noise"]["df"], found[5])


def test_a_mode_on_the_edge_converges():
    model = models.custom(
        lambda key: jnp.ones(4), jnp.dot, losses.squared_error, constraints=constraints.positive()
    )
    for seed in range(8):
        x, y = simulate("linear", seed)
        fit = jm.fit(model, x, y)
        assert fit.converged
        assert_allclose(fit.params, optimize.nnls(x, y)[0], 1e-6, 1e-9)


def test_nuts_recovers_a_conjugate_posterior():
    y, (warm_key, key) = [3, 0, 1], jax.random.split(jax.random.key(0))
    model = models.distribution(likelihoods.poisson, log_prior=priors.gamma(1, 2))
    posterior = jm.log_posterior(model, y)
    warm_up = blackjax.window_adaptation(blackjax.nuts, posterior.logdensity)
    with jax.numpy_rank_promotion("allow"):
        (state, tuned), _ = warm_up.run(warm_key, posterior.unconstrain({"rate": 1.0}), 300)
        step = blackjax.nuts(posterior.logdensity, **tuned).step
        advance = lambda state, key: (step(key, state)[0], state.position)  # noqa: E731
        positions = jax.lax.scan(advance, state, jax.random.split(key, 20_000))[1]
    rates = posterior.constrain(positions)["rate"][::10]
    assert stats.kstest(rates, stats.gamma(5, scale=1 / 5).cdf).pvalue > 0.01
    assert stats.kstest(rates, stats.gamma(4, scale=1 / 5).cdf).pvalue < 1e-20  # No Jacobian.


@pytest.mark.parametrize("scale", [None, 0.7, priors.half_normal(2)])
def test_a_linear_model_has_a_noise_scale(scale):
    posterior = jm.log_posterior(models.linear(3.0), X, Y, scale=scale)
    coef, noise = np.array([1.0, -0.5, 0.2, 0.1]), 0.7
    params = (coef, 0.3) if scale == 0.7 else jm.Scaled((coef, 0.3), noise)
    wanted = stats.norm.logpdf(Y, X @ coef + 0.3, noise).sum()
    wanted += stats.norm.logpdf(coef * X.std(0), 0, noise / 3**0.5).sum()
    wanted += stats.halfnorm.logpdf(noise, 0, 2) + np.log(noise) if callable(scale) else 0
    position = posterior.unconstrain(params)
    assert_allclose(posterior.logdensity(position), wanted)
    assert_allclose(np.hstack(jax.tree.leaves(posterior.constrain(position)))[:5], [*coef, 0.3])


def test_an_elastic_net_prior_is_normalised():
    x, y = simulate("logistic")
    posterior = jm.log_posterior(
        models.logistic([2.0, 0, 0, 1], [1.5, 3, 0, 0], False, False), x, y
    )
    coef, grid = np.array([1.0, -0.5, 0.2, 0.1]), np.linspace(-12, 12, 400_001)
    wanted = stats.bernoulli.logpmf(y, special.expit(x @ coef)).sum()
    wanted -= 2.5 + np.log(np.trapezoid(np.exp(-(grid**2) - 1.5 * abs(grid)), grid))
    wanted += stats.laplace.logpdf(-0.5, 0, 1 / 3) + stats.norm.logpdf(0.1)
    jacobian = -np.log(np.mean(x**2, axis=0)).sum() / 2
    assert_allclose(posterior.logdensity(posterior.unconstrain((coef, 0))), wanted + jacobian)


def test_mistakes_are_named():
    for message, rules in {
        r"constraints names \['sigma'\]": {"sigma": constraints.positive()},
        r"params\['w'\] must be above 0.0.*row 0": constraints.positive(),
        r"params\['noise'\]\['df'\] must lie strictly between": {"df": constraints.interval()},
        "a simplex needs two components": {"df": constraints.simplex()},
        "Call it": {"df": constraints.positive},
    }.items():
        with pytest.raises(ValueError, match=message):
            jm.fit(student(constraints=rules), X, Y)
    with pytest.raises(ValueError, match="no noise scale"):
        jm.log_posterior(models.poisson(), X, np.ones(N), scale=1)
    with pytest.raises(ValueError, match="position must hold arrays of shapes"):
        jm.log_posterior(models.linear(), X, Y).logdensity(jm.fit(models.linear(), X, Y).params)
