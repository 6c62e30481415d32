"""Turns labels as users hold them into class indices."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.checks import count, is_traced
from jaxml._input.columns import class_order
from jaxml._input.labels import Categories, in_order, positions, require_one_spelling
from jaxml._input.unboxing import comparable, sort_of
from jaxml._math.arrays import Array
from jaxml.metrics._rows import Rows, column

Classes: TypeAlias = int | Sequence[Any] | np.ndarray | jax.Array | None

WHOLE = domains.Domain(
    "hold class labels, not scores or NaN", lambda v: (v == v.round()) & (abs(v) < np.inf)
)


class Encoded(NamedTuple):
    """Class indices for each array, the classes in order, and False if traced labels are bad."""

    indices: list[Array]
    known: np.ndarray
    ok: Any

    @property
    def classes(self) -> int:
        """The number of classes."""
        return len(self.known)


def check_labels(rows: Rows, **arrays: Any) -> Any:
    """Checks that the arrays hold one label per row, all strings or all whole numbers."""
    ok = True
    for name, labels in arrays.items():
        if labels.ndim != 1:
            raise ValueError(f"{name} must hold one label per row, but has shape {labels.shape}.")
        if jnp.issubdtype(labels.dtype, jnp.floating):
            ok = ok & rows.check(WHOLE, name, labels)
    if len(set(map(sort_of, arrays.values()))) > 1:
        raise ValueError(f"{' and '.join(arrays)} must both hold strings or both hold numbers.")
    return ok


def check_spelling(rows: Rows, among: Any = True, **arrays: Any) -> None:
    """Checks that the text labels of the rows that count, `among` some, each have one spelling."""
    if any(labels.dtype.kind != "U" for labels in arrays.values()):
        return
    kept = among if is_traced(rows.kept) else among & rows.kept
    texts = (labels if kept is True else labels[kept] for labels in arrays.values())
    distinct = sorted(set().union(*(each.tolist() for each in texts)))
    require_one_spelling(" and ".join(arrays), distinct, _categories(rows, arrays))


def _categories(rows: Rows, names: Iterable[str]) -> list[Categories]:
    return [rows.categories[name] for name in names if name in rows.categories]


def classes_of(rows: Rows, classes: Classes, expected: int | None, **arrays: Any) -> np.ndarray:
    """The classes as the user listed them, or else the labels of the rows with weight, in order."""
    if classes is not None:
        return _listed(classes, expected)
    if is_traced(arrays):
        if expected is None:
            raise ValueError("Pass classes=, since traced labels do not reveal their classes.")
        return np.arange(expected)
    kept = slice(None) if rows.kept is True or is_traced(rows.kept) else rows.kept
    seen = np.unique(np.concatenate([labels[kept] for labels in arrays.values()]))
    categories, distinct = _categories(rows, arrays), seen.tolist()
    require_one_spelling(" and ".join(arrays), distinct, categories, listable=True)
    if expected is None or len(seen) == expected:
        if not any(each.ordered for each in categories):
            return seen
        places = {label: place for place, label in enumerate(distinct)}
        return seen[[places[label] for label in in_order(distinct, categories)]]
    for levels, ordered in categories:
        if ordered and len(levels) == expected and set(levels).issuperset(distinct):
            return comparable(levels)
    if sort_of(seen) == "numbers" and np.isin(seen, np.arange(expected)).all():
        return np.arange(expected)
    if len(seen) < expected:
        advice = "Pass all of them, in order, as classes=."
    else:
        advice = "More classes need average= for labels, or a column each for scores."
    raise ValueError(
        f"Expected {expected} classes in {' and '.join(arrays)}, but found {len(seen)}: "
        f"{seen[:10].tolist()}. {advice}"
    )


def _listed(classes: Any, expected: int | None) -> np.ndarray:
    if is_traced(classes):
        raise ValueError("classes must be concrete: close over it or make it a static argument.")
    listed = column("classes", classes if np.ndim(classes) else range(count("classes", classes)))
    if listed.ndim != 1 or len(np.unique(listed)) != len(listed):
        raise ValueError(f"classes must list each class once, but it is {listed.tolist()}.")
    if expected is not None and len(listed) != expected:
        raise ValueError(
            f"Expected {expected} classes, but there are {len(listed)}. "
            "More than two need average= for labels, or a column each for scores."
        )
    return listed


def encode(rows: Rows, classes: Classes, expected: int | None, **arrays: Any) -> Encoded:
    """Encodes label arrays against one list of classes, of length `expected` if that is given."""
    ok = check_labels(rows, **arrays)
    known = classes_of(rows, classes, expected, **arrays)
    are_indices = sort_of(known) == "numbers" and np.array_equal(known, np.arange(len(known)))
    indices = []
    for name, labels in arrays.items():
        if sort_of(labels) != sort_of(known):
            raise ValueError(f"{name} and classes must both hold strings or both hold numbers.")
        xp: Any = jnp if is_traced(labels) else np
        if are_indices:
            domain, index = domains.labels_below(len(known)), xp.nan_to_num(labels)
            index = index.astype(int) if index.dtype.kind in "biu" else index
            index = xp.clip(index, 0, len(known) - 1)
        else:
            rule = f"be one of the classes {known[:10].tolist()}"
            domain = domains.Domain(rule, lambda v, xp=xp: xp.isin(v, known))  # type: ignore[misc]
            index = positions(labels, known, xp)
        ok = ok & rows.check(domain, name, labels)
        indices.append(index.astype("int32"))
    return Encoded(indices, known, ok & rows.ok)


def encode_scored(
    name: str, scores: Any, target: Any, rows: Rows, classes: Classes
) -> tuple[Any, Encoded]:
    """The scores, with any columns that are named for the classes in order, and the targets."""
    encoded = encode(rows, classes, columns_of(name, scores, target), target=target)
    order = class_order(rows.columns, encoded.known.tolist())
    return scores if order is None else scores[:, order], encoded


def columns_of(name: str, scores: Any, target: Any) -> int:
    """The number of classes that scores of shape `(n,)` or `(n, classes)` stand for."""
    if target.ndim == 1 and scores.shape == target.shape:
        return 2
    if scores.ndim == 2 and scores.shape[:1] == target.shape and scores.shape[1] > 1:
        return scores.shape[1]
    raise ValueError(
        f"{name} has shape {scores.shape} but target has shape {target.shape}; "
        f"target must be (n,), and {name} (n,) or (n, classes)."
    )
