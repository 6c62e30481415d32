"""One small fit of each kind that can be saved.

`python tests/stored.py FOLDER` saves them all, with what they predict and print. The files in
`tests/saving/version_*` came from that, on the oldest supported JAX, and must never change.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxml as jm
from jaxml import families, losses, models, penalties, preprocessing, solvers

STEP = np.arange(24.0)
X = np.c_[np.sin(STEP * 1.7), np.cos(STEP * 0.9) + 2]
Y = X[:, 0] - X[:, 1] + np.sin(STEP**2) + 5
COUNTS, LEVELS = (Y - 1).astype(int) ** 3 % 11, np.digitize(Y, [2.5, 3.5])
WORDS, FOLDS = np.array(["low", "middle", "très haut"])[LEVELS], np.arange(24) % 3
TABLE = pd.DataFrame(
    {"a": np.where(STEP % 7 == 3, np.nan, X[:, 0]), "b": X[:, 1], "c": ["p", None, "<q>", "p"] * 6}
)
DAYS = pd.date_range("2020-01-01", periods=24, tz="UTC")
IMPUTE = preprocessing.impute("median", indicator=True)


class Case(NamedTuple):
    model: Any
    x: Any = X
    y: Any = Y
    is_own: bool = False
    options: Any = None

    def fit(self):
        return jm.fit(self.model, self.x, self.y, key=jax.random.key(0), **self.options or {})

    def load(self, path):
        return jm.load(path, like=self.model if self.is_own else None)

    def predict(self, fit):
        return jm.predict(fit, self.x, offset=(self.options or {}).get("offset"))


def adam(**options):
    return solvers.descent(optax.adam(0.05), epochs=3, batch_size=8, **options)


def line(key):
    return {"slope": jnp.zeros(2), "level": 0.0}


def centred(params, mean, x, key, train):
    return (x - mean[None]) @ params["slope"] + params["level"], 0.9 * mean + 0.1 * x.mean(axis=0)


def lasso(l1):
    return models.linear(l1=l1, preprocess=IMPUTE)


SHRINK = preprocessing.Preprocessor(lambda x, w: {"top": w @ x}, lambda s, row: row / s["top"])
PENALTY = penalties.group(0.1) + penalties.bounds(-1, 2) + penalties.quadratic(np.eye(1), "b")
FORMULA = preprocessing.formula("bs(b, df=4, extrapolation='raise') + scale(a) * c")
LINEAR = {
    "linear": Case(models.linear(preprocess=IMPUTE), TABLE, pd.DataFrame({"u": Y, "v": Y**2})),
    "logistic": Case(models.logistic(1.0, class_weight="balanced"), X.astype("f4"), Y > 3),
    "softmax": Case(models.softmax([1, 2, 3], 0.1), TABLE.fillna({"a": 0}), WORDS),
    "poisson": Case(models.poisson(), y=COUNTS, options={"offset": STEP / 50}),
    "binomial": Case(models.glm(families.binomial(11 + STEP)), y=COUNTS),
    "probit": Case(models.glm("probit"), y=LEVELS == 1),
    "gamma": Case(models.glm("gamma", preprocess=preprocessing.polynomial(2))),
    "tweedie": Case(models.glm(families.tweedie(1.5)), y=COUNTS),
    "negative_binomial": Case(models.glm(families.negative_binomial(2.0)), y=COUNTS),
    "estimated_concentration": Case(models.glm("negative_binomial"), y=COUNTS),
    "cox": Case(models.cox(), y=(Y, FOLDS > 0)),
    "ordinal": Case(models.ordinal(), y=pd.cut(Y, 3)),
    "quantile": Case(models.quantile(0.3), TABLE["b"], pd.Series(Y, name="y")),
    "dates": Case(
        models.linear(), pd.DataFrame({"on": pd.cut(DAYS, 2), "for": pd.cut(DAYS - DAYS[0], 3)})
    ),
    "penalties": Case(models.linear(penalty=PENALTY), TABLE[["b", "c"]]),
    "tuned": Case(jm.tune(lasso, FOLDS, grid={"l1": [0.1, 1.0]}), TABLE),
    "formula": Case(models.linear(1.0, preprocess=[IMPUTE, FORMULA]), TABLE, is_own=True),
}
COMPILED = {
    "standardize": Case(models.linear(preprocess=preprocessing.standardize())),
    "steps": Case(models.linear(preprocess=[jnp.tanh, SHRINK]), is_own=True),
    "family": Case(models.glm(families.custom(losses.mse, inverse_link=jnp.exp)), is_own=True),
    "mlp": Case(
        models.mlp(3, solver=adam(holdout=0.2, average=0.9), preprocess=IMPUTE), TABLE, WORDS
    ),
    "activation": Case(models.mlp(2, activation=jnp.sin, solver=adam()), is_own=True),
    "discriminant": Case(models.discriminant(), y=WORDS),
    "naive_bayes": Case(models.naive_bayes("categorical"), np.c_[FOLDS, COUNTS], WORDS),
    "mixture": Case(models.gaussian_mixture(2), y=None, options={"init": X[:2]}),
    "kmeans": Case(models.kmeans(2), y=None, options={"init": X[:2]}),
    "distribution": Case(models.distribution("normal", scale=2.0), Y, None),
    "custom": Case(
        models.custom(
            line,
            lambda p, row: row["u"] @ p["slope"] + p["level"] * row["k"],
            losses.squared_error,
            preprocess=preprocessing.standardize(),
        ),
        {"u": pd.DataFrame(X, columns=["p", "q"]), "k": FOLDS},
        is_own=True,
    ),
    "stateful": Case(
        models.stateful(lambda key: (line(key), jnp.zeros(2)), centred, losses.mse, solver=adam()),
        is_own=True,
    ),
    "autoencoder": Case(
        models.masked_autoencoder(
            lambda k: jnp.ones((1, 2)), jnp.dot, lambda w, c: c @ w, solver=adam()
        ),
        y=None,
        is_own=True,
    ),
}
CASES = LINEAR | COMPILED
# What version 1 could not hold.
MIXED = models.linear(preprocess=preprocessing.formula("s(a, k=5) + (b | g)"))
GROUPED = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": FOLDS})
STRATA = Case(models.cox(strata="g"), GROUPED, (Y / 2, Y, STEP % 4 > 0))
LATER = {
    "mixed": (lambda: jm.fit(MIXED, GROUPED, Y + FOLDS), lambda fit: jm.predict(fit, GROUPED)),
    "strata": (STRATA.fit, lambda fit: jm.survival(fit, GROUPED, [2.5, 3])),
    "laplace": (
        lambda: jm.laplace(jm.fit(MIXED, GROUPED, Y + FOLDS), GROUPED, Y + FOLDS),
        lambda errors: errors.predict(GROUPED, observation=True).upper,
    ),
    "conformal": (
        lambda: jm.conformal(models.linear(), X, Y, FOLDS),
        lambda sets: sets.predict(X),
    ),
}
PARTS = [
    {"family": families.tweedie(1.5), "preprocess": [IMPUTE, preprocessing.polynomial(2)]},
    {"penalty": penalties.group(0.1, [[0]]) + penalties.bounds({1: -1}), "activation": jnp.tanh},
]


def assembled(family="gaussian", activation=None, **options):
    return models.glm(family, **options)


def cross_validation():
    options = {"metrics": ["mae"], "keep": ("fits", "predictions", "train")}
    return jm.cross_validate(lasso, TABLE, Y, FOLDS, grid={"l1": [0.1, 1.0]}, **options)


def summary(predict, result):
    return {"printed": str(result), "predicted": np.asarray(predict(result), float).tolist()}


def save_all(folder):
    expected = {}
    for name, case in CASES.items():
        jm.save(fit := case.fit(), folder / f"{name}.jaxml")
        expected[name] = summary(case.predict, fit)
    for name, (make, predict) in LATER.items():
        jm.save(result := make(), folder / f"{name}.jaxml")
        expected[name] = summary(predict, result)
    jm.save(result := cross_validation(), folder / "cross_validation.jaxml")
    jm.save(jm.cross_validate(assembled, X, Y, FOLDS, grid=PARTS), folder / "parts.jaxml")
    return expected | {"cross_validation": str(result)}


def load_all(folder):
    found = {n: summary(c.predict, c.load(folder / f"{n}.jaxml")) for n, c in CASES.items()}
    for name, (_, predict) in LATER.items():
        if (path := folder / f"{name}.jaxml").exists():
            like = MIXED if name in ("mixed", "laplace") else None
            found[name] = summary(predict, jm.load(path, like=like))
    return found | {"cross_validation": str(jm.load(folder / "cross_validation.jaxml"))}


if __name__ == "__main__":
    warnings.simplefilter("error", jm.FitWarning)
    folder = Path(sys.argv[1])
    (folder / "expected.json").write_text(json.dumps(save_all(folder)) + "\n")
