"""Histories and descent paths."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import POWER, PRICE

import jaxml as jm
from jaxml import models, plot, solvers

X, Y = POWER / 100, PRICE / 1000
DESIGN = np.column_stack([X, np.ones(len(X))])


def by_hand(rate, steps):
    """The iterates of gradient descent on half the mean squared error, and their costs."""
    points = [np.zeros(2)]
    for _ in range(steps):
        points.append(points[-1] - rate * DESIGN.T @ (DESIGN @ points[-1] - Y) / len(Y))
    return np.array(points), cost(np.array(points))


def cost(points):
    return np.mean((points @ DESIGN.T - Y[None]) ** 2, axis=1) / 2


def descended(rate, **options):
    model = models.linear(standardize=False, solver=solvers.descent(optax.sgd(rate), **options))
    return jm.fit(model, X, Y, key=jax.random.key(0))


def test_a_diverged_history_does_not_flatten_the_others(line, rendered):
    with pytest.warns(jm.FitWarning, match="diverged"):
        wild = descended(1e9, steps=30)
    ax = plot.history({"_slow": descended(0.1, steps=30), "$wild$": wild})
    expected = by_hand(0.1, 29)[1]
    np.testing.assert_allclose(line(ax, " _slow"), [np.arange(30), expected])
    assert (
        ax.get_ylim()[0] < expected.min() < expected.max() < ax.get_ylim()[1] < 2 * expected.max()
    )
    assert {"_slow", "$wild$ (diverged)", "step"} <= set(rendered(ax))
    assert "diverged" in rendered(plot.history(wild))


def test_early_stopping_marks_the_epoch_that_was_kept(line):
    fit = descended(0.2, epochs=40, batch_size=2, holdout=0.3, patience=3)
    ax = plot.history(fit)
    epochs = 1 + np.arange(len(fit.validation))
    np.testing.assert_array_equal(line(ax, "validation"), [epochs, fit.validation])
    star = next(each for each in ax.lines if each.get_marker() == "*")
    assert star.get_xydata().tolist() == [[epochs[-1] - 3, fit.validation.min()]]
    assert ax.get_xlabel() == "epoch"


def test_a_path_over_an_objective_is_exact_in_float64(line, rendered):
    total = jm.objective(models.linear(), X, Y)
    optimizers = {"good": optax.sgd(0.5), "bad": optax.sgd(5.0)}
    ax = plot.descent_path(lambda p: total(p) / len(Y), (0, 0), optimizers, names=["$w$", "_b"])
    np.testing.assert_allclose(line(ax, "good").T, by_hand(0.5, 50)[0], rtol=1e-12)
    np.testing.assert_allclose(line(ax, "bad").T[:3], by_hand(5.0, 2)[0], rtol=1e-12)
    (rings,) = ax.collections
    for level, ring in list(zip(rings.levels, rings.get_paths(), strict=True))[2:]:
        on_ring = ring.vertices[ring.codes != ring.CLOSEPOLY]
        np.testing.assert_allclose(cost(on_ring), level, rtol=0.05)
    assert ax.get_xlim()[1] < 50
    assert {"bad (diverged)", "$w$", "_b"} <= set(rendered(ax))
    assert not jax.config.jax_enable_x64


def test_a_second_path_on_a_graph_widens_it(line):
    ax = plot.descent_path(jnp.square, 1.0, optax.sgd(0.1), label="right")
    plot.descent_path(jnp.square, path=[-4, -2, -1], label="left", ax=ax)
    points = 0.8 ** np.arange(51)
    np.testing.assert_allclose(line(ax, "right"), [points, points**2])
    np.testing.assert_allclose(line(ax, "left"), [[-4, -2, -1], [16, 4, 1]])
    ((x, y),) = [each.get_xydata().T for each in ax.lines if each.get_gid() == "landscape"]
    np.testing.assert_allclose(y, x**2)
    assert x[0] < -4 and x[-1] > 1


def test_a_plateau_is_shown_with_the_minimum_beyond_it():
    ax = plot.descent_path(lambda w: -jnp.exp(-(w**2)), path=[3.0, 2.999, 2.998])
    assert ax.get_xlim()[0] < 0 and ax.get_ylim()[0] < -1


def test_the_axes_follow_the_order_in_which_a_dict_was_written(line):
    path = [{"w": 1.0, "b": 5.0}, {"b": 4.0, "w": 0.5}]
    ax = plot.descent_path(lambda p: p["w"] ** 2 + p["b"], path=path, label="path")
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("w", "b")
    assert line(ax, "path").tolist() == [[1, 0.5], [5, 4]]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((jnp.sum, np.zeros(3), optax.sgd(0.1)), {}, "one or two numbers, but start has 3"),
        ((jnp.square, np.zeros(2), optax.sgd(0.1)), {}, "must return a scalar"),
        ((jnp.square, 1.0, 0.1), {}, "Optax optimiser"),
        ((jnp.square, 1.0), {}, "either start and optimizer, or path"),
        ((jnp.square, np.nan, optax.sgd(0.1)), {}, "start must be finite"),
        ((jnp.square,), {"path": [1.0], "limits": (2, 1)}, "limits must be"),
        ((jnp.square,), {"path": [1.0], "names": ["a", "b"]}, "names has 2"),
        ((jnp.square,), {"path": [1.0, [1.0, 2.0]]}, "one shape"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        plot.descent_path(*arguments, **options)


def test_a_batch_of_results_is_refused():
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), descended(0.2, steps=30))
    with pytest.raises(ValueError, match="fit is a batch"):
        plot.history(batch)
