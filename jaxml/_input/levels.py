"""Refuses text that would make a plausible but wrong categorical column."""

import collections
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._input.frames import Labels
from jaxml._input.labels import require_one_spelling
from jaxml._input.separators import separator_hint

_DIGITS = r"(\d+([.,'\u2019\s]\d{2,3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?"
_SIGN, _MONEY = r"[-+\u2212]?", r"([$\u00a3\u00a5\u20ac]\s*)?"
# A number as a spreadsheet may show it: with separators, a currency, a per cent or in brackets.
_SHOWN = re.compile(rf"[\s'(]*{_SIGN}{_MONEY}{_SIGN}{_DIGITS}\s*%?{_MONEY}[-)\s]*", re.I)
_WITH_UNIT = re.compile(rf"\s*{_SIGN}{_DIGITS}\s*(?P<unit>[^\d\s]{{1,8}})\s*", re.I)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DATE = re.compile(
    r"\s*([a-z]{3,9},? )?("
    r"\d{4}([-/.])\d\d?\3\d\d?|\d\d?([-/.]) ?\d\d?\4 ?(\d\d){1,2}|\d\d?:\d\d"
    rf"|\d\d?[-. ]+{_MONTH}[-, ]+(\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})($|[\sT:,].*)",
    re.I,
)
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum)\W*", re.I)
# Fewer distinct values than this are not taken for ids, or for measurements with a unit.
_FEW = 12
_SAMPLED = 500
_IF_MEANT = "If its values are meant as categories, give it a categorical dtype."


def require_categories(name: str, title: Any, labels: Labels, counts: Any = True) -> None:
    """Raises unless a column is a categorical, or its rows that count hold text that can be one.

    Args:
        name: What to call the column.
        title: Its own name, or None.
        labels: The column.
        counts: Which rows to look at.
    """
    if labels.declared:
        return
    codes = np.where(counts, labels.codes, -1)
    sizes = np.bincount(codes + 1, minlength=len(labels.levels) + 1)[1:]
    used = np.flatnonzero(sizes)
    levels = [labels.levels[place] for place in used]
    if not levels:
        return

    def cell(wanted: Callable[[Any], Any]) -> str:
        place = next((place for place in used if wanted(labels.levels[place])), used[0])
        return f"{labels.levels[place]!r:.60} in row {np.argmax(codes == place)}"

    if not all(isinstance(level, str) for level in levels):
        other = next(level for level in levels if not isinstance(level, str))
        raise ValueError(
            f"{name} holds {type(other).__name__} values, such as {cell(lambda v: v is other)}. "
            f"Turn them into numbers, or drop the column. {_IF_MEANT}"
        )
    sample = used[:: -(-len(used) // _SAMPLED)]

    def mostly(test: Callable[[str], Any]) -> bool:
        passes = np.array([bool(test(labels.levels[place])) for place in sample])
        return passes.mean() > 0.5 or sizes[sample] @ passes >= 0.8 * sizes[sample].sum()

    hint = separator_hint(None if title is None else (title,), levels[:100])
    if hint and isinstance(title, str) and any(mark in title for mark in ";\t|"):
        raise ValueError(f"{name} holds whole lines, such as {cell(bool)}.{hint}")
    if mostly(_DATE.fullmatch):
        raise ValueError(
            f"{name} holds dates or times, such as {cell(_DATE.fullmatch)}. Turn them into "
            f"numbers, such as the days since a start, or drop the column. {_IF_MEANT}{hint}"
        )
    if mostly(_SHOWN.fullmatch) or _share_a_unit([labels.levels[place] for place in sample]):
        stray = any(not _SHOWN.fullmatch(level) for level in levels)
        odd = cell(lambda v: not _SHOWN.fullmatch(v) if stray else not _is_plain(v))
        raise ValueError(
            f"{name} holds numbers as text, with cells such as {odd}. Convert it: read the file "
            "with its own marks for decimals, thousands and missing values, or mend those cells. "
            f"{_IF_MEANT}{hint}"
        )
    if len(levels) >= _FEW and len(levels) > 0.8 * sizes.sum():
        raise ValueError(
            f"{name} holds text that is nearly all distinct, as ids are: {len(levels):,} values in "
            f"{sizes.sum():,} rows, such as {cell(bool)}. Drop the column or, if it is prose, give "
            f"the model a text vectorizer as its preprocess. {_IF_MEANT}{hint}"
        )
    if codes[-1] >= 0 and sizes[codes[-1]] == 1 and _TOTAL.fullmatch(labels.levels[codes[-1]]):
        raise ValueError(
            f"{name} ends with {cell(_TOTAL.fullmatch)}, which looks like a row of totals. Drop "
            f"that row. {_IF_MEANT}"
        )
    if marked := set(levels) & {v.rstrip(".\0") for v in levels if v.endswith((".", "\0"))}:
        twin = cell(lambda v: v not in marked and v.rstrip(".\0") == min(marked))
        raise ValueError(
            f"{name} holds {min(marked)!r:.60}, and also {twin}. Spell them one way. {_IF_MEANT}"
        )
    require_one_spelling(name, levels, [], row_of=lambda level: cell(lambda v: v == level))


def _is_plain(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d*\.?\d*(e[-+]?\d+)?", text, re.I) is not None


def _share_a_unit(levels: list[str]) -> bool:
    units = collections.Counter(m["unit"] for m in map(_WITH_UNIT.fullmatch, levels) if m)
    return max(units.values(), default=0) >= max(2 * _FEW, len(levels) / 2)
