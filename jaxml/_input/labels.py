"""What labels say beyond their values: their order, and whether two spellings are both meant."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pyarrow_chunked_array

from jaxml._input.arrays import wrap
from jaxml._input.unboxing import comparable

# So many rows are looked at first, and this few values are then looked for one by one.
_SAMPLE, _FEW = 4096, 8

# A soft hyphen, the characters of no width, and a byte-order mark.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


class Categories(NamedTuple):
    """The levels of a categorical dtype, and whether they have an order. Empty for other dtypes."""

    levels: tuple[Any, ...] = ()
    ordered: bool = False


def categories_of(name: str, labels: Any) -> Categories:
    """The categories of one column of labels."""
    if is_pandas_like_dataframe(labels):
        labels = labels.iloc[:, 0] if labels.shape[1] == 1 else None
    dtype: Any = getattr(labels, "dtype", None)
    if hasattr(dtype, "ordered"):  # pandas, where a categorical need not be a series.
        return _categories(dtype.categories.tolist(), bool(dtype.ordered))
    if hasattr(getattr(dtype, "pyarrow_dtype", None), "ordered"):
        labels = getattr(labels, "array", labels).__arrow_array__()
    series = wrap(name, labels)
    if isinstance(series, nw.DataFrame) and len(series.columns) == 1:
        (series,) = series.iter_columns()
    if not isinstance(series, nw.Series):
        return Categories()
    if isinstance(series.dtype, nw.Enum):
        return Categories(tuple(series.dtype.categories), True)
    if series.dtype != nw.Categorical:
        return Categories()
    if is_pyarrow_chunked_array(native := series.to_native()):
        levels = native.combine_chunks().dictionary.drop_null().unique().to_pylist()
        return _categories(levels, native.type.ordered)
    return Categories(tuple(series.unique().to_list()))


def _categories(levels: list[Any], ordered: bool) -> Categories:
    return Categories(tuple(comparable(levels).tolist()), ordered)


def in_order(labels: Iterable[Any], categories: Iterable[Categories]) -> list[Any]:
    """Distinct labels in their own order: that of an ordered categorical, or else sorted.

    Labels that are not among its levels come first, so that its last level stays the last class.
    """
    found = sorted(labels)
    orders = sorted((each.levels for each in categories if each.ordered), key=len)
    for levels in orders:
        places = {level: place for place, level in enumerate(levels)}
        found.sort(key=lambda label, places=places: places.get(label, -1))  # type: ignore[misc]
    for levels in orders[:-1]:
        if not agree(found, levels):
            raise ValueError(
                f"The labels are categoricals of different orders, {levels!r:.200} and "
                f"{orders[-1]!r:.200}. Give them one order, or pass classes=."
            )
    return found


def agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the labels that two lists share come in the same order."""
    shared = set(first) & set(second)
    return [a for a in first if a in shared] == [b for b in second if b in shared]


def require_own_order(classes: Sequence[Any], categories: Categories) -> None:
    """Raises unless a model's `classes=` are in the order that a metric would give the labels."""
    own = categories.levels if categories.ordered else tuple(sorted(classes))
    if not agree(classes, own):
        raise ValueError(
            f"classes lists {tuple(classes)!r:.200}, but the labels' own order is {own!r:.200}. "
            "List them in that order. To choose another, and so the positive class, make the "
            "labels an ordered categorical or a Polars Enum."
        )


def _stride(n: int) -> int:
    """It shares no factor with the usual numbers of folds, into which rows may have been dealt."""
    return next(step for step in itertools.count(1 + n // _SAMPLE) if math.gcd(step, 210) == 1)


def sampled(values: Any) -> Any:
    """A few thousand entries of the last axis, which often settle what all would."""
    return values[..., :: _stride(values.shape[-1])]


def distinct(values: Any) -> np.ndarray:
    """`np.unique`. A sample usually has all of a few values, which is quicker to confirm."""
    some = np.unique(sampled(values))
    if len(values) < _SAMPLE:
        return some
    if values.dtype.kind in "biu":
        complete = len(some) == 1 + int(values.max()) - int(values.min())
    else:
        complete = len(some) <= _FEW and bool(np.isin(values, some).all())
    return some if complete else np.unique(values)


def positions(labels: Any, known: Any, xp: Any = np) -> Any:
    """Each label's place among `known`, in any order. One that is not there gets some place."""
    order = np.argsort(known)
    return xp.take(order, xp.searchsorted(known[order], labels), mode="clip")


def _folded(text: str) -> str:
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKD", text))
        text = unicodedata.normalize("NFKD", text.casefold())
    return "".join(text.lower().split())


def require_one_spelling(
    name: str,
    labels: Sequence[Any],
    categories: Iterable[Categories],
    listable: bool = False,
    row_of: Callable[[str], str] | None = None,
) -> None:
    """Raises if two labels differ only in case, spacing or Unicode form.

    Args:
        name: The arguments that hold them.
        labels: Each label once.
        categories: Two levels of one categorical are meant to differ.
        listable: Whether the caller takes `classes=`, which says so too.
        row_of: Describes a cell that holds a label.
    """
    if not labels or not isinstance(labels[0], str):
        return
    # Groups can number millions, and folding them as one text is far quicker.
    if len(set(_folded("\0".join(labels)).split("\0"))) == len(labels):
        return
    spellings: dict[str, list[str]] = {}
    for label in labels:
        spellings.setdefault(_folded(label), []).append(label)
    meant = [set(each.levels) for each in categories]
    for twins in spellings.values():
        if len(twins) > 1 and not any(levels.issuperset(twins) for levels in meant):
            alike = len({unicodedata.normalize("NFC", twin) for twin in twins}) < len(twins)
            shown = " and ".join(map(ascii if alike else repr, twins[:4]))
            where = "" if row_of is None else f" One is {row_of(twins[0])}."
            listing = "list them in classes= or " * listable
            raise ValueError(
                f"The labels {shown} of {name} differ only in case, spacing or Unicode form."
                f"{where} Spell them one way. If they are meant to differ, {listing}use a "
                "categorical dtype."
            )
