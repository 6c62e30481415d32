"""The functions that a formula can call: formulaic's, and R's `ns` and `factor`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Coded(NamedTuple):
    """The arguments of `C`, which is called once the training rows' levels are known."""

    data: ArrayLike
    contrasts: object = None
    levels: Sequence[object] | None = None
    spans_intercept: bool = True


def factor(x: ArrayLike, levels: Sequence[object] | None = None) -> Coded:
    """R's name for `C`."""
    return Coded(x, levels=levels)


def ns(
    x: ArrayLike,
    df: int | None = None,
    knots: ArrayLike | None = None,
    intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    *,
    _state: dict[str, list[float]],
) -> dict[int, np.ndarray]:
    """R's basis of natural cubic splines, which are linear beyond the boundary knots."""
    from scipy.interpolate import BSpline

    x = np.asarray(x, float)
    if "knots" not in _state:
        low = x.min() if lower_bound is None else lower_bound
        high = x.max() if upper_bound is None else upper_bound
        if knots is None:
            count = 0 if df is None else df - 1 - intercept
            if count < 0:
                raise ValueError(f"df must be at least {1 + intercept}, but it is {df}.")
            knots = np.quantile(x[(low <= x) & (x <= high)], np.linspace(0, 1, count + 2)[1:-1])
            # As in R, a quantile that ties with an end moves an eighth of the way to the next.
            for end in low, high:
                if (others := knots[knots != end] - end).size:
                    knots[knots == end] += others[abs(others).argmin()] / 8
        inner = np.sort(np.ravel(knots))
        if not (low < high and ((low < inner) & (inner < high)).all()):
            raise ValueError(
                f"The knots {inner} must lie strictly between {low} and {high}. Lower df, or give "
                "the knots."
            )
        _state["knots"] = np.r_[[low] * 4, inner, [high] * 4].tolist()
    every = np.array(_state["knots"])
    splines = BSpline(every, np.eye(len(every) - 4)[:, 0 if intercept else 1 :], 3)
    # The combinations of the B-splines that have no curvature at either end.
    natural = np.linalg.qr(splines(every[[0, -1]], 2).T, "complete").Q[:, 2:]
    inside = x.clip(every[0], every[-1])
    basis = (splines(inside) + (x - inside)[:, None] * splines(inside, 1)) @ natural
    return dict(enumerate(basis.T, 1))


@functools.cache
def functions() -> dict[str, Any]:
    """Each name that a formula can use besides the columns."""
    from formulaic.transforms import TRANSFORMS, stateful_transform

    def bs(x: ArrayLike, *args: object, _state: dict[str, object], **options: object) -> object:
        """A held-out row may lie beyond a fold's knots, so the basis extends, as R's does."""
        return TRANSFORMS["bs"](x, *args, _state=_state, **{"extrapolation": "extend"} | options)

    added = {"bs": stateful_transform(bs), "ns": stateful_transform(ns), "factor": factor}
    return TRANSFORMS | added | {"C": Coded}


def learns(name: str) -> bool:
    """Whether a function keeps what it learns from the training rows in its `_state`."""
    return name != "Q" and hasattr(functions().get(name), "__is_stateful_transform__")
