"""An objective that falls without limit towards a constraint's edge has no optimum."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import constraints, likelihoods, models, solvers

SOLVERS = pytest.mark.parametrize(
    "solver", [solvers.newton(), solvers.lbfgs()], ids=["newton", "lbfgs"]
)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@SOLVERS
def test_a_centred_hierarchy_converges_only_at_a_local_optimum(solver, dtype):
    """With mean 0 and unit errors, the variance v is stationary where (1 + v)^2 = v mean(y^2)."""
    deviations = np.array([-1.5, -1, -0.5, 0.5, 1, 1.5])

    def fit(y):
        model = models.custom(
            lambda key: {"mean": 0.3, "scale": 4.0, "effects": y},
            lambda p, row: p["effects"] @ row,
            lambda output, y: -likelihoods.normal(y, output, 1.0),
            log_prior=lambda p: likelihoods.normal(p["effects"], p["mean"], p["scale"]).sum(),
            constraints={"scale": constraints.positive()},
            solver=solver,
        )
        return jm.fit(model, np.eye(6, dtype=dtype), y)

    with pytest.warns(jm.FitWarning):
        assert not fit(1 + deviations).usable
    wide = fit(1 + 5 * deviations)
    assert wide.converged
    variance = max(np.roots([1, 2 - np.mean((5 * deviations) ** 2), 1]))
    assert_allclose(wide.params["scale"] ** 2, variance, 1e-3)


@SOLVERS
def test_a_bound_that_rounding_holds_a_value_off(solver):
    """The loss `y (1 - p) ** y` has a limit at p = 1 only if y is positive."""
    model = models.custom(
        lambda key: 0.5,
        lambda p, row: p,
        lambda p, y: y * jnp.power(1 - p, y),
        constraints=constraints.interval(),
        solver=solver,
    )
    with pytest.warns(jm.FitWarning):
        assert jm.fit(model, [0.0], [-0.5]).status == jm.Status.NO_OPTIMUM
    for power in 0.5, 1.0:
        fit = jm.fit(model, [0.0], [power])
        assert fit.converged
        assert_allclose(fit.params, 1, 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("solver", [solvers.newton(), solvers.lbfgs()])
def test_a_loss_that_underflows_to_0_has_no_optimum_but_one_that_reaches_0_has(solver, dtype):
    x = np.random.default_rng(0).normal(size=(20, 2)).astype(dtype)

    def status(loss):
        model = models.custom(lambda key: jnp.zeros(2), jnp.dot, loss, solver=solver)
        return jm.fit(model, x, np.sign(x[:, 0])).status

    with pytest.warns(jm.FitWarning):
        assert status(lambda z, y: jnp.logaddexp(0, -y * z)) == jm.Status.NO_OPTIMUM
    assert status(lambda z, y: jnp.maximum(1 - y * z, 0) ** 2) == jm.Status.CONVERGED
    assert status(lambda z, y: jnp.maximum(1 - y * z, 0) ** 4) == jm.Status.CONVERGED
    assert jm.minimize(lambda v: v**8, dtype(1), solver=solver).status != jm.Status.NO_OPTIMUM
