"""Correct digits on NIST's Statistical Reference Datasets: `python -m bench.nist FOLDER`.

FOLDER holds NIST's `.dat` files in `linear/` and `nonlinear/`.
"""

import re
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LinearRegression

import jaxml as jm


def digits(found, certified):
    """The least log relative error over the parameters, between 0 and 15."""
    error = np.max(np.abs(np.asarray(found) / certified - 1))
    return float(np.clip(-np.log10(max(error, 1e-15)), 0, 15)) if np.isfinite(error) else 0.0


def linear(path):
    certified = {
        int(k): float(v) for k, v in re.findall(r"^\s+B(\d+)\s+(\S+)", path.read_text(), re.M)
    }
    data, intercept = np.loadtxt(path, skiprows=60), 0 in certified
    y, x = data[:, 0], data[:, 1:]
    if x.shape[1] == 1:
        x = x ** np.arange(1, max(certified) + 1)
    ours = jm.fit(jm.models.linear(intercept=intercept), x, y).params
    theirs = LinearRegression(fit_intercept=intercept).fit(x, y)
    fits = [ours.intercept, *ours.coef], [theirs.intercept_, *theirs.coef_]
    return [digits(fit[not intercept :], list(certified.values())) for fit in fits]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print(f"{'linear':10}{'jaxml':>8}{'scikit-learn':>14}")
    for path in sorted(folder.glob("linear/*.dat")):
        print("{:10}{:8.1f}{:14.1f}".format(path.stem, *linear(path)))
