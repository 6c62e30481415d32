"""Users' names and values as text that Matplotlib draws literally."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np

from jaxml._core.display import cell

_LONGEST = 60
_TEX = {c: "\\" + c for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def short(value: Any) -> str:
    """A value as one line. A name that would crowd out the picture loses its middle."""
    rounded = isinstance(value, float | np.floating) and not (value.is_integer() and value < 1e6)
    text, half = f"{value:.4g}" if rounded else cell(value), _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}...{text[3 - half :]}"


def distinct(values: Iterable[Any]) -> list[str]:
    """A short name for each value. Those that would repeat an earlier one are numbered."""
    names, seen = [], Counter[str]()
    for name in map(short, values):
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def literal(text: str) -> str:
    """Escapes whatever the current text engine would read as markup."""
    if matplotlib.rcParams["text.usetex"]:
        return text.translate(str.maketrans(_TEX))
    return text.replace("$", r"\$") if matplotlib.rcParams["text.parse_math"] else text


def entry(*parts: Any) -> str:
    """A legend entry of the parts that are not None, or "", which legends leave out."""
    text = literal(", ".join(short(part) for part in parts if part is not None))
    return " " * text.startswith("_") + text  # Legends would skip a leading underscore.
