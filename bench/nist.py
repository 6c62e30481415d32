"""Correct digits on NIST's Statistical Reference Datasets: `python -m bench.nist FOLDER`.

FOLDER holds NIST's `.dat` files in `linear/` and `nonlinear/`.
"""

import re
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares
from sklearn.linear_model import LinearRegression

import jaxml as jm


def rational(degree):
    def curve(b, x):
        top, bottom = b[: degree + 1], jnp.append(1, b[degree + 1 :])
        return jnp.polyval(top[::-1], x) / jnp.polyval(bottom[::-1], x)

    return curve


def peaks(b, x):
    bumps = b[2::3] * jnp.exp(-(((x - b[3::3]) / b[4::3]) ** 2))
    return b[0] * jnp.exp(-b[1] * x) + bumps.sum()


def cycles(b, x):
    angle = 2 * jnp.pi * x / jnp.append(12, b[3::3])
    return b[0] + b[1::3] @ jnp.cos(angle) + b[2::3] @ jnp.sin(angle)


# A name also stands for the problems that add a digit to it.
CURVES = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Chwirut": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss": peaks,
    "Hahn1": rational(3),
    "Kirby2": rational(2),
    "Lanczos": lambda b, x: b[::2] @ jnp.exp(-b[1::2] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1:3] @ jnp.exp(-x * b[3:]),
    "Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * jnp.exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
    "Thurber": rational(3),
}


def digits(found, certified):
    """The least log relative error over the parameters, between 0 and 15."""
    error = np.max(np.abs(np.asarray(found) / certified - 1))
    return float(np.clip(-np.log10(max(error, 1e-15)), 0, 15)) if np.isfinite(error) else 0.0


def linear(path):
    """The digits of jaxml on NumPy data, of jaxml on a JAX array, and of scikit-learn."""
    certified = {
        int(k): float(v) for k, v in re.findall(r"^\s+B(\d+)\s+(\S+)", path.read_text(), re.M)
    }
    data, intercept = np.loadtxt(path, skiprows=60), 0 in certified
    y, x = data[:, 0], data[:, 1:]
    if x.shape[1] == 1:
        x = x ** np.arange(1, max(certified) + 1)
    model = jm.models.linear(intercept=intercept)
    on_numpy = jm.fit(model, x, y).params
    with jax.enable_x64(True):
        on_jax = jax.device_get(jm.fit(model, jnp.array(x), y).params)
    theirs = LinearRegression(fit_intercept=intercept).fit(x, y)
    fits = [[ours.intercept, *ours.coef] for ours in (on_numpy, on_jax)]
    fits.append([theirs.intercept_, *theirs.coef_])
    return [digits(fit[not intercept :], list(certified.values())) for fit in fits]


def read_nonlinear(path):
    """The curve, the data, the two starting points and the certified parameters."""
    rows = re.findall(r"^\s+b\d+ =(.*)", path.read_text(), re.M)
    *starts, certified, _ = np.array([row.split() for row in rows], float).T
    data = np.loadtxt(path, skiprows=60)
    y = np.log(data[:, 0]) if path.stem == "Nelson" else data[:, 0]
    curve = CURVES.get(path.stem) or CURVES[path.stem[:-1]]
    return curve, data[:, 1:].squeeze(), y, starts, certified


def stationary(residual, jacobian, y):
    """Whether the residual is orthogonal to each column of the Jacobian, or mere rounding."""
    lengths = np.linalg.norm(jacobian, axis=0)
    allowed = 1e-6 * np.linalg.norm(residual) + 1e-12 * np.linalg.norm(y)
    return bool(np.all(lengths > 0) and np.all(np.abs(residual @ jacobian) <= allowed * lengths))


def nonlinear(path):
    """For each start and each library: the digits, whether it claimed success, and if rightly."""
    curve, x, y, starts, certified = read_nonlinear(path)
    residual = jax.jit(lambda b: jax.vmap(curve, (None, 0))(b, x) - y)
    jacobian = jax.jit(jax.jacfwd(residual))
    results = []
    for start in starts:
        model = jm.models.custom(lambda key, b=start: b, curve, jm.losses.squared_error)
        with warnings.catch_warnings(action="ignore"), jax.enable_x64(True):
            ours = jm.fit(model, x, y)
            functions = [lambda b, f=f: np.asarray(f(b)) for f in (residual, jacobian)]
            default = least_squares(functions[0], start, functions[1])
            tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
            tight = least_squares(functions[0], start, functions[1], max_nfev=10**4, **tolerances)
            fits = [(ours.params, ours.converged), *((f.x, f.success) for f in (default, tight))]
            for found, claimed in fits:
                sound = stationary(*(f(found) for f in functions), y)
                results.append((digits(found, certified), claimed, sound))
    return results


def show_nonlinear(paths):
    print(f"\n{'':10}{'first start':>27}{'second start':>27}")
    print(f"{'nonlinear':10}" + f"{'jaxml ':>9}{'SciPy ':>9}{'tight ':>9}" * 2)
    table = []
    for path in paths:
        table.append(nonlinear(path))
        cells = (f"{d:8.1f}{' ' if c and s else '!' if c else '*'}" for d, c, s in table[-1])
        print(f"{path.stem:10}" + "".join(cells), flush=True)
    found, claimed, sound = np.moveaxis(np.array(table, float), 2, 0)
    for name, flags in ("4 digits", found >= 4), ("*", claimed == 0), ("!", claimed > sound):
        print(f"{name:10}" + "".join(f"{count:8} " for count in flags.sum(axis=0)))
    print("* reported a failure; ! claimed convergence at a point that is not stationary")
    print("SciPy is least_squares with exact Jacobians; tight sets its tolerances to 1e-15")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print(f"{'linear':10}{'jaxml':>8}{'jaxml on JAX':>14}{'scikit-learn':>14}")
    for path in sorted(folder.glob("linear/*.dat")):
        print("{:10}{:8.1f}{:14.1f}{:14.1f}".format(path.stem, *linear(path)))
    show_nonlinear(sorted(folder.glob("nonlinear/*.dat")))
