import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxml import likelihoods

Y = np.array([-1.0, 0.0, 1e-9, 0.3, 2.0, 60.0, 600.0])


@pytest.mark.parametrize(
    ("family", "parameters", "reference"),
    [
        (likelihoods.normal, (0.5, 2.0), stats.norm(0.5, 2)),
        (likelihoods.laplace, (0.5, 2.0), stats.laplace(0.5, 2)),
        (likelihoods.exponential, (0.5,), stats.expon(0, 2)),
        (likelihoods.weibull, (0.7, 2.0), stats.weibull_min(0.7, 0, 2)),
        (likelihoods.log_normal, (0.0, 0.4), stats.lognorm(0.4)),
    ],
)
def test_log_survival_matches_scipy_and_its_slope_is_the_hazard(family, parameters, reference):
    def log_survival(y):
        return likelihoods.log_survival(family, y, *parameters)

    with jax.enable_x64(True):
        assert_allclose(log_survival(Y), reference.logsf(Y), 1e-9, 1e-300)
        slopes = jax.vmap(jax.grad(log_survival))(Y)
    assert np.isfinite(slopes).all()
    assert_allclose(slopes[2:], -np.exp(reference.logpdf(Y[2:]) - reference.logsf(Y[2:])), 1e-7)


def test_log_survival_refuses_bad_input():
    with pytest.raises(ValueError, match="family"):
        likelihoods.log_survival(likelihoods.poisson, 1.0, 0.0)
    with pytest.raises(ValueError, match="scale"):
        likelihoods.log_survival(likelihoods.weibull, 1.0, 1.0, -1.0)


def test_a_normals_tail_keeps_its_derivatives_in_float32():
    slope = jax.grad(lambda y: likelihoods.log_survival(likelihoods.normal, y, 0.0, 1.0))
    for y in (30.0, 1000.0, 5000.0):
        assert_allclose(slope(y), -y - 1 / y, 1e-5)
        assert_allclose(jax.grad(slope)(y), -1, 2e-3)
