import mpmath
import numpy as np
import pytest
from datasets import simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import models

pytestmark = pytest.mark.usefixtures("namespace")


@pytest.mark.parametrize("options", [{}, {"standardize": False}, {"intercept": False}])
def test_closed_form_equals_refitting(options):
    x, y = simulate("linear", 0, 25)
    x[:, 3] = np.arange(25) == 7
    y, weight, grid = np.c_[y, y**2], np.arange(25) % 4, [0, 0.5, 50]
    cv = jm.cross_validate(
        lambda l2: models.linear(l2, **options),
        x,
        y,
        jm.leave_one_out(25),
        grid={"l2": grid},
        weight=weight,
        keep="fits",
    )
    assert np.isfinite(cv.mean["loss"]).all()
    for i, row in np.ndindex(3, 12):
        alone = jm.fit(
            models.linear(grid[i], **options), x, y, weight=weight * (np.arange(25) != row)
        )
        assert_allclose(cv.fits[i, row].params.coef, alone.params.coef, 1e-8, 1e-10)


def test_an_ill_conditioned_polynomial_matches_exact_arithmetic():
    x = np.vander(np.linspace(2, 8, 30), 10, increasing=True)
    y = np.sin(x[:, 1]) + 0.1 * np.random.default_rng(0).normal(size=30)
    cv = jm.cross_validate(models.linear(), x[:, 1:], y, jm.leave_one_out(30), keep="predictions")
    for row in 0, 11, 29:
        with mpmath.workdps(60):
            coef = mpmath.qr_solve(*(mpmath.matrix(np.delete(a, row, 0)) for a in (x, y)))[0]
            assert_allclose(cv.predictions[row], float(mpmath.fdot(x[row], coef)), atol=1e-6)


def test_a_hundred_thousand_rows():
    x, y = simulate("linear", 0, 100_000)
    cv = jm.cross_validate(models.linear(), x, y, jm.leave_one_out(len(y)))
    q = np.linalg.qr(np.c_[np.ones(len(y)), x])[0]
    press = (y - q @ (q.T @ y)) / (1 - np.sum(q**2, axis=1))
    assert_allclose(cv.scores["loss"], press**2 / 2, atol=1e-10)
