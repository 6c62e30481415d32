"""CV+, against its definition and its coverage."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import models

KEY, RNG, N = jax.random.key(0), np.random.default_rng(0), 103
X, NEW, IDS = RNG.normal(size=(N, 3)), RNG.normal(size=(40, 3)), np.arange(N) % 5
Y = X @ [1, -1, 0] + RNG.standard_t(3, N)


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("y", [Y, np.round(Y), np.c_[Y, Y**2]])
def test_intervals_are_order_statistics(level, y, compilations):
    sets = jm.conformal(models.linear(1.0), X, y, IDS, level=level)
    fits = [jm.fit(models.linear(1.0), X[k != IDS], y[k != IDS]) for k in range(5)]
    scores = abs(y - np.array([jm.predict(fits[k], X)[i] for i, k in enumerate(IDS)]))[:, None]
    means, rank = (
        np.array([jm.predict(fit, NEW) for fit in fits])[IDS],
        int(np.ceil(level * (N + 1))),
    )
    expected = np.sort(means - scores, axis=0)[N - rank], np.sort(means + scores, axis=0)[rank - 1]
    assert_allclose(sets.predict(NEW), expected, atol=1e-6)
    assert not compilations


@pytest.mark.parametrize("edges", [[0], [-1, 1]])
def test_sets_count_the_lower_scores(edges, tmp_path):
    codes = np.digitize(Y, edges)
    sets = jm.conformal(
        models.softmax(1.0) if edges[1:] else models.logistic(1.0),
        X,
        np.array([*"abc"])[codes],
        IDS,
    )

    def scores(x):
        p = np.array([jm.predict(fit, x) for fit in sets.fits])
        return 1 - (p if edges[1:] else np.stack([1 - p, p], axis=2))

    own = scores(X)[IDS, np.arange(N), codes]
    expected = (own[:, None, None] < scores(NEW)[IDS]).sum(axis=0) < 0.9 * (N + 1)
    jm.save(sets, tmp_path / "sets")
    assert_array_equal(jm.load(tmp_path / "sets").predict(NEW), expected)


@pytest.mark.parametrize("grouped", [False, True])
def test_it_covers_a_wrong_models_new_rows(grouped):
    rng, covered = np.random.default_rng(1), []

    def draw(groups):
        x = rng.normal(size=(len(groups), 2))
        return x, x[:, 0] ** 2 + rng.normal(size=groups.max() + 1)[groups] * 2

    for _ in range(80):
        groups = np.arange(30).repeat(rng.integers(1, 12, 30)) if grouped else np.arange(60)
        sets = jm.conformal(
            models.linear(),
            *draw(groups),
            5,
            key=KEY,
            level=0.8,
            groups=groups if grouped else None,
        )
        x, y = draw(np.arange(200))
        low, high = sets.predict(x)
        covered.append(np.mean((low <= y) & (y <= high)))
    assert 0.785 < np.mean(covered) < 0.85


def test_a_network_has_intervals():
    low, high = jm.conformal(models.mlp(4), X, Y, IDS, key=KEY).predict(X)
    assert np.mean((low <= Y) & (high >= Y)) > 0.85


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (models.linear(), Y, {"folds": jm.time_series_folds(N, 3)}, "time series"),
        (models.linear(), Y, {"folds": IDS, "level": 0.995}, "needs 199 rows"),
        (models.linear(), Y, {"folds": IDS, "groups": IDS}, "needs 9 groups"),
        (models.cox(), (abs(Y), Y > 0), {"folds": IDS}, "survival times"),
    ],
)
def test_refusals(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        jm.conformal(model, X, y, **options)


def test_a_level_is_new_only_if_no_fold_had_it():
    x, y = pd.DataFrame({"g": np.repeat([*"abcd"], 5)}), np.sin(np.arange(20))
    sets = jm.conformal(models.linear(1.0), x, y, np.arange(20) // 5)
    assert np.isfinite(sets.predict(x)).all()
    with pytest.warns(jm.FitWarning, match="Row 1 ") as caught:
        sets.predict(pd.DataFrame({"g": ["a", "e"]}))
    assert len(caught) == 1
