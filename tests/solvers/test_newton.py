"""Newton's method on badly scaled curves, against SciPy started at the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import jaxml as jm
from jaxml import constraints, losses, models

T = np.linspace(0, 1.15, 24)


def decays(b, t, xp=jnp):
    return sum(b[k] * xp.exp(-b[k + 1] * t) for k in (0, 2, 4))


def arrhenius(b, t, xp=jnp):
    return b[0] * xp.exp(b[1] / (60 * t + b[2]))


@pytest.mark.parametrize(
    ("curve", "truth", "start"),
    [
        (decays, [0.1, 1, 0.9, 3, 1.6, 5], [0.5, 0.7, 3.6, 4.2, 4, 6.3]),
        (arrhenius, [6e-3, 6e3, 400], [2e-2, 4e3, 300]),
    ],
    ids=["decays", "arrhenius"],
)
def test_the_optimum_does_not_depend_on_units(curve, truth, start):
    rng = np.random.default_rng(0)
    y = curve(truth, T, np) * (1 + 1e-6 * rng.normal(size=len(T)))
    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    best = least_squares(lambda b: curve(b, T, np) - y, truth, "cs", x_scale="jac", **tight).x
    for _ in range(5):
        units, height = 10 ** rng.uniform(-8, 8, len(truth)), 10 ** rng.uniform(-8, 8)
        predict = lambda b, t, u=units, h=height: h * curve(b / u, t)  # noqa: E731
        model = models.custom(jax.random.normal, predict, losses.squared_error)
        fit = jm.fit(model, T, height * y, init=units * start)
        assert fit.converged
        assert_allclose(fit.params / units, best, 1e-6)


def test_a_constrained_parameter_leaves_a_bound_that_is_not_its_optimum():
    model = models.custom(
        lambda key: 1.0, jnp.multiply, losses.squared_error, constraints=constraints.positive()
    )
    for start in 1e-40, 1e-8, 1e30:
        fit = jm.fit(model, T, 3 * T, init=start)
        assert fit.converged
        assert_allclose(fit.params, 3)
