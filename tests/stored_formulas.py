"""Formulas that version 1 of the format read in its own way.

`python tests/stored_formulas.py FOLDER` saves their fits, with what they predict. The files in
`tests/saving/version_1/formulas` came from that with jaxml 0.3.0, and must never change.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxml as jm

STEP = np.arange(36)
Y = np.sin(STEP**2) + STEP % 3 + STEP / 9
TABLE = pd.DataFrame(
    {
        "a": np.cos(STEP * 0.9),
        "my b": np.sin(STEP * 1.3),
        "k": STEP % 3,
        "year": [2007, 2008, None, 2009] * 9,
        "p": STEP % 2 == 0,
        "q": STEP % 5 < 2,
        "grade": pd.Categorical.from_codes(STEP // 2 % 3, ["low", "mid", "high"], ordered=True),
        "job": ["cook", None, "nurse", "clerk", "cook", "nurse"] * 6,
        "id": 2**60 + STEP % 4 * 130,
        "day": pd.date_range("2020-01-01", periods=36, freq="3D"),
    }
)
# The last rows have levels that no training row had.
NEW = pd.concat([TABLE, TABLE[:2].assign(k=7, job="pilot", a=2.5, year=1999)], ignore_index=True)
FORMULAS = {
    "number_and_factor": "k + C(k):a",
    "booleans": "I(p + q) + p:a + C(a > 0)",
    "boolean_levels": "C(p):a + p",
    "ordered": "grade + I(grade == 'mid'):a",
    "gaps": "C(year) + job.str.len() + I(job == 'cook'):a",
    "long_ids": "C(id)",
    "computed": "C(np.floor(a)) + C(job.map({'cook': 'x', 'clerk': 'y'})) + I(job != 'nurse'):a",
    "contrasts": "C(job, levels=['nurse', 'cook']) + C(k, contr.sum)",
    "learnt": "poly(a, 2) + cr(`my b`, df=3, constraints='center') + center(k)",
    "variables": "a.map(lambda v: v * v) + k.astype(float) + bs(a, df=4, include_intercept=True):k",
    "dates": "C(day.dt.month) + a",
}


def model(name):
    return jm.models.linear(0.5, preprocess=jm.preprocessing.formula(FORMULAS[name]))


def predicted(fit):
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        return jm.predict(fit, NEW).tolist()


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    for name in FORMULAS:
        jm.save(fit := jm.fit(model(name), TABLE, Y), folder / f"{name}.jaxml")
        expected[name] = predicted(fit)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
