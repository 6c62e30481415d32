"""What is saved loads whole, or not at all."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import stored
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from stored import CASES, FOLDS, TABLE, X, Y

import jaxml as jm
from jaxml import losses, models, preprocessing
from jaxml.saving import _container, _values

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.jaxml"


def released(name):
    return CASES[name].load(VERSION_1 / f"{name}.jaxml")


def test_a_new_process_predicts_the_same_bits_and_prints_the_same_table(tmp_path):
    expected = stored.save_all(tmp_path)
    script = (
        "import json, pathlib, stored, sys; json.dump(stored.load_all(pathlib.Path()), sys.stdout)"
    )
    folders = Path(stored.__file__).parent, Path(jm.__file__).parents[1]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, cwd=tmp_path, env=env
    )
    assert json.loads(done.stdout or "null") == expected, done.stderr.decode()


@pytest.mark.parametrize("version", [1, 2])
def test_the_files_of_each_version_open(version):
    folder = Path(__file__).with_name(f"version_{version}")
    expected, found = json.loads((folder / "expected.json").read_text()), stored.load_all(folder)
    assert found.pop("cross_validation") == expected.pop("cross_validation")
    for name, old in expected.items():
        assert found[name]["printed"] == old["printed"]
        assert_allclose(found[name]["predicted"], old["predicted"], 1e-6, 1e-9, err_msg=name)


@pytest.mark.parametrize("name", ["linear", "binomial", "cox", "ordinal", "formula"])
def test_a_loaded_fit_has_its_standard_errors(name):
    case = CASES[name]
    ours, theirs = (jm.laplace(fit, case.x, case.y).cov for fit in (released(name), case.fit()))
    assert_allclose(ours, theirs, 1e-6, 1e-12)


@pytest.mark.parametrize("name", ["mlp", "stateful"])
def test_training_goes_on_from_a_file(name):
    case = CASES[name]
    ours, theirs = (case._replace(options={"init": a}).fit() for a in (released(name), case.fit()))
    assert ours.steps == theirs.steps == 2 * released(name).steps
    assert_allclose(case.predict(ours), case.predict(theirs), 1e-5)
    assert_allclose(ours.history, theirs.history, 1e-5)


def test_a_cross_validation_keeps_its_fits_and_predictions(path):
    old, new = stored.cross_validation(), jm.load(VERSION_1 / "cross_validation.jaxml")
    assert new.best == old.best and new.fits.shape == (2, 3) and jm.compare(new, old)
    assert_allclose(new.predictions, old.predictions)
    assert_allclose(new.fits[1].params.coef, old.fits[1].params.coef, atol=1e-12)
    assert_allclose(jm.predict(new.fits[:, 0], TABLE), jm.predict(old.fits[:, 0], TABLE))
    assert_array_equal(new.fits.status, old.fits.status)
    assert released("tuned").cv.best == released("tuned").hyper

    def make(power=1, name="a"):
        return jm.tune(
            lambda l2: models.linear(l2, preprocess=lambda r: r**power), FOLDS, grid={"l2": [1, 9]}
        )

    grid = [{"power": 2}, {"name": "b"}]
    jm.save(old := jm.cross_validate(make, X, Y, np.arange(24) % 2, grid=grid, keep="fits"), path)
    new = jm.load(path, like=make)
    assert str(new) == str(old) and new.fits[0, 1].hyper == old.fits[0, 1].hyper
    assert_array_equal(new.fits.hyper["l2"], old.fits.hyper["l2"])
    assert_array_equal(jm.predict(new.fits, X), jm.predict(old.fits, X))


def test_a_loaded_fit_serves_under_jit_and_export():
    fit, x = released("logistic"), X.astype("f4")
    one = jax.vmap(lambda row: jm.predict(fit, row[None])[0])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), "float32")
    exported = jax.export.export(jax.jit(one))(shape)
    assert_allclose(exported.call(x[:5]), jm.predict(fit, x[:5]), 1e-5)


def test_damage_is_refused_or_harmless(path):
    rng, refused = np.random.default_rng(0), 0
    for name in ["linear", "tuned", "mlp", "kmeans"] * 150:
        content = bytearray((VERSION_1 / f"{name}.jaxml").read_bytes())
        place, size = rng.integers(len(content)), rng.choice([1, 1, 8, 300])
        flipped = bytes([content[place] ^ 1 << rng.integers(8)])
        content[place : place + rng.choice([0, 1, size, len(content)])] = [
            flipped,
            rng.bytes(size),
            b"",
        ][rng.integers(3)]
        path.write_bytes(content)
        try:
            found = jm.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert jax.tree.all(
                jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), found, released(name))
            )
    assert refused > 500


def test_other_files_are_refused_by_name(path):
    whole = (VERSION_1 / "linear.jaxml").read_bytes()
    contents = {
        b"": "damaged",
        pickle.dumps(print): "damaged",
        (2**60).to_bytes(8, "little") + whole[8:]: "damaged",
        whole.replace(b'"jaxml":"1"', b'"jaxml":"3"'): "version 3",
        whole[:-1] + b"\x07": "altered",
    }
    for content, message in contents.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"fit.jaxml .*{message}"):
            jm.load(path)
    path.write_bytes(whole)
    os.truncate(path, 2**34)
    with pytest.raises(ValueError, match="damaged"):
        jm.load(path)
    with pytest.raises(FileNotFoundError):
        jm.load(path.with_name("absent"))


def test_names_in_a_file_are_never_run(path, monkeypatch):
    description, arrays = _container.read(VERSION_1 / "mlp.jaxml")
    text = json.dumps(description)
    for old, new in (
        ('"relu"', '"os.system"'),
        ('"impute"', '"eval"'),
        ('"width": 4', '"width": 1e12'),
    ):
        assert old in text
        _container.write(path, json.loads(text.replace(old, new)), arrays)
        with pytest.raises(ValueError, match="description is wrong"):
            jm.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    jm.save(released("cox"), path)
    path.chmod(0o600)
    before = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda _: 1 / 0)
        jm.save(released("gamma"), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
    jm.save(released("gamma"), path)
    assert str(jm.load(path)) == str(released("gamma")) and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "like", "message"),
    [
        ("custom", None, "needs your model's functions"),
        ("formula", None, "needs your formula"),
        ("activation", models.linear(), "another kind of model"),
        ("activation", models.mlp(activation=jnp.tanh), "what the activation computes"),
        ("family", models.glm(jm.families.custom(losses.mse)), "what the inverse link computes"),
        ("steps", models.linear(preprocess=[jnp.sin, stored.SHRINK]), "the function in preprocess"),
        (
            "formula",
            models.linear(preprocess=[stored.IMPUTE, preprocessing.formula("b + c")]),
            "the formula's terms",
        ),
        (
            "stateful",
            models.stateful(
                lambda key: (stored.line(key), jnp.zeros(2)),
                lambda *a: stored.centred(a[0], 0 * a[1], *a[2:]),
                losses.mse,
                solver=stored.adam(),
            ),
            "what predict computes",
        ),
    ],
)
def test_like_must_be_the_same_model(name, like, message):
    with pytest.raises(ValueError, match=f"{name}.jaxml .*{message}"):
        jm.load(VERSION_1 / f"{name}.jaxml", like=like)


def test_code_is_refused_by_name(path):
    steps = {"preprocess": [None, np.square]}
    results = {
        "fitted PCA": jm.fit(models.linear(preprocess=PCA(1)), X, Y),
        r"grid\['preprocess'\] holds <ufunc": jm.cross_validate(
            lambda preprocess: models.linear(), X, Y, FOLDS, grid=steps
        ),
        "jm.minimize": jm.minimize(lambda v: v**2, 1.0),
        "but it is a str": "fit.jaxml",
    }
    for message, result in results.items():
        with pytest.raises(ValueError, match=message):
            jm.save(result, path)
    assert not path.exists()


def test_a_grid_of_built_in_parts_makes_the_same_models_again():
    old = jm.load(VERSION_1 / "parts.jaxml")
    new = jm.cross_validate(stored.assembled, X, Y, FOLDS, grid=old.axes.candidates())
    assert_allclose(new.scores["loss"], old.scores["loss"], 1e-6)
    assert old.axes.candidates()[1]["activation"] is jnp.tanh


def test_every_status_keeps_its_code():
    names = "CONVERGED FINISHED RANK_DEFICIENT CLASS_ABSENT STEP_LIMIT STALLED NO_OPTIMUM DIVERGED"
    statuses = np.array([jm.Status[name] for name in (*names.split(), "BAD_INPUT")])
    out = _values.Writer()
    node = out.status(statuses)
    assert out.arrays["0"].tolist() == list(range(9))
    assert_array_equal(_values.Reader(out.arrays, []).status(node), statuses)


@pytest.mark.parametrize("cap", [2e-6, -2e-6, 50.0, -3e4, 1e8])
def test_functions_that_differ_at_one_size_and_sign_are_told_apart(cap, path):
    def capped(cap):
        limit = jnp.minimum if cap > 0 else jnp.maximum
        # The large feature must not hide the other, which is the same beyond ten times the cap.
        return models.linear(
            1.0,
            preprocess=lambda r: jnp.append(r**2, jnp.where(abs(r) < 10 * size, limit(r, cap), 0)),
        )

    size = abs(cap)
    jm.save(jm.fit(capped(cap), X, Y), path)
    with pytest.raises(ValueError, match="differs from like"):
        jm.load(path, like=capped(3 * cap))


def test_like_may_round_otherwise(path):
    here = models.linear(preprocess=lambda row: jnp.sin(row / 7) + (jnp.exp(-abs(row)) - 1))
    there = models.linear(preprocess=lambda row: jnp.sin(row * 0.1428572) + jnp.expm1(-abs(row)))
    jm.save(fit := jm.fit(here, np.float32(X), Y), path)
    assert_array_equal(jm.load(path, like=there).params.coef, fit.params.coef)


def test_the_probe_of_integers_may_overflow_and_leave_a_table(path):
    def model(cap):
        return models.custom(
            lambda key: jnp.ones(3),
            lambda table, row: table[row[0]] * jnp.minimum(row[1] * row[1], cap),
            losses.squared_error,
            solver=jm.solvers.descent(optax.sgd(0.01), steps=1),
        )

    x = np.c_[FOLDS, FOLDS + 1]
    jm.save(fit := jm.fit(model(10**6), x, Y), path)
    assert_array_equal(jm.predict(jm.load(path, like=model(10**6)), x), jm.predict(fit, x))
    with pytest.raises(ValueError, match="differs from like"):
        jm.load(path, like=model(10**7))


@pytest.mark.parametrize("name", [pd.NaT, pd.Timestamp(np.datetime64("12000-01-01", "s"))])
def test_what_could_not_be_loaded_is_not_saved(name, path):
    with pytest.raises(ValueError, match="could not read"):
        jm.save(jm.fit(models.linear(), pd.DataFrame({name: X[:, 0]}), Y), path)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link, tmp_path):
        with pytest.raises(ValueError, match="not a regular file"):
            jm.save(released("cox"), path)
    assert pipe.is_fifo()


def test_knots_are_never_learnt_again(path):
    description, arrays = _container.read(VERSION_1 / "formula.jaxml")
    text = json.dumps(description).replace('["scale(a)", {', '["scale( a )", {')
    _container.write(path, json.loads(text), arrays)
    with pytest.raises(ValueError, match="knots and scales"):
        CASES["formula"].load(path)


def test_a_refusal_names_the_column_or_the_folder(path):
    table = pd.DataFrame(
        {"month": pd.Categorical(pd.period_range("2020", periods=3, freq="M")[FOLDS])}
    )
    with pytest.raises(ValueError, match="column 'month'"):
        jm.save(jm.fit(models.linear(), table, Y), path)
    with pytest.raises(FileNotFoundError, match=r"absent'$"):
        jm.save(released("cox"), path.parent / "absent" / "fit")
