"""The groups of a random effect, or of a smooth that differs by group."""

from typing import NamedTuple

import numpy as np

from jaxml._data.encoding import MOST_LEVELS, Levels, as_labels, named_levels, terms_of
from jaxml._input.frames import Frame, Labels
from jaxml._input.labels import require_one_spelling
from jaxml.preprocessing._formula.table import names_of


def _labels(frame: Frame, place: int) -> Labels:
    column = frame.columns.labels.get(place) or frame.long_integers(place)
    labels = column or as_labels(frame.columns.each()[place])
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in labels.levels)
    return labels._replace(levels=tuple(whole))


class Grouping(NamedTuple):
    """The combinations of some columns' levels that the training rows have.

    Attributes:
        keys: Those combinations in order, each as its flat index among all.
    """

    names: tuple[str, ...]
    columns: tuple[Levels, ...]
    keys: np.ndarray

    @staticmethod
    def learn(names: tuple[str, ...], frame: Frame, rows: np.ndarray) -> "Grouping":
        """With no names, all the rows are one group."""
        columns, known = [], names_of(frame)
        for name in names:
            if name not in known:
                raise ValueError(f"The formula groups by {name!r}, which is not a column of x.")
            labels = _labels(frame, place := known.index(name))
            if (missing := rows & (labels.codes < 0)).any():
                raise ValueError(
                    f"{frame.called(place)} has a missing value in row {missing.argmax()}, whose "
                    "group is then unknown. Drop such rows, or give them labels."
                )
            seen = np.flatnonzero(np.bincount(labels.codes[rows]))
            columns.append(Levels(place, tuple(labels.levels[j] for j in seen), labels.declared))
            if not labels.declared and all(isinstance(v, str) for v in columns[-1].values):
                require_one_spelling(frame.called(place), columns[-1].values, [])
        grouping = Grouping(names, tuple(columns), np.zeros(0, int))
        keys = (
            np.unique(grouping._flat(frame)[rows])
            if len(names) > 1
            else np.arange(*grouping._shape or [1])
        )
        if len(keys) > MOST_LEVELS:
            raise ValueError(
                f"{grouping.name} has {len(keys):,} levels, and the limit is {MOST_LEVELS:,}."
            )
        return grouping._replace(keys=keys)

    @property
    def name(self) -> str:
        return ":".join(self.names)

    def labels(self) -> list[str]:
        """What to call each group."""
        places = np.unravel_index(self.keys, self._shape)
        each = (
            np.array(own.names(), object)[j] for own, j in zip(self.columns, places, strict=True)
        )
        return list(map(":".join, zip(*each, strict=True)))

    def codes(self, frame: Frame) -> tuple[np.ndarray, list[str]]:
        """Each row's group, or the number of groups for a new one, and words for the new ones."""
        flat = self._flat(frame)
        places = flat if len(self.names) < 2 else np.searchsorted(self.keys, flat)
        new, notes = self.keys.take(places, mode="clip") != flat, []
        if new.any():
            labels = _labels(frame, place := self.columns[-1].place)
            called = frame.called(place) if len(self.names) == 1 else self.name
            notes = [named_levels(labels, new, called)]
        return np.where(new, len(self.keys), places), notes

    def novelty(self, frame: Frame) -> list[np.ndarray]:
        """Each column's codes in the rows of a new group, and -1 in the others."""
        new = self.codes(frame)[0] == len(self.keys)
        return [np.where(new, 1 + _labels(frame, own.place).codes, -1) for own in self.columns]

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(len(column.values) for column in self.columns)

    def _flat(self, frame: Frame) -> np.ndarray:
        flat = np.zeros(len(frame), np.int64)
        for own in self.columns:
            labels = _labels(frame, own.place)
            codes = terms_of(labels, own, 0, frame.called(own.place))[labels.codes]
            flat = np.where((flat < 0) | (codes < 0), -1, flat * len(own.values) + codes)
        return flat
