"""Labels, numbers, arrays and containers of them, as JSON."""

import contextlib
import datetime
import decimal
import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.status import Status
from jaxml._input.tables import NestedNames, SeriesName
from jaxml._runtime.trees import host, is_plain
from jaxml.saving._container import Arrays

# A list that is longer is stored once, however many fits have it.
_WORTH_SHARING = 8
# From the subclass up.
_AS_TEXT: dict[str, tuple[type, Any, Any]] = {
    # A column called NaN is found only by the identity of NumPy's.
    "float": (float, float.__repr__, lambda text: np.nan if text == "nan" else float(text)),
    "datetime": (datetime.datetime, lambda v: v.isoformat(), datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}
_NAMES = {"series": SeriesName, "tables": NestedNames}
_OF_PANDAS = {"timestamp": "Timestamp", "timedelta": "Timedelta"}
# In the order of the file's codes.
_STATUSES = (
    *(Status.CONVERGED, Status.FINISHED, Status.RANK_DEFICIENT, Status.CLASS_ABSENT),
    *(Status.STEP_LIMIT, Status.STALLED, Status.NO_OPTIMUM, Status.DIVERGED, Status.BAD_INPUT),
    *(Status.NOT_MIXED, Status.NOT_NORMAL),
)


class UnlikeError(Exception):
    """`like` is missing, or is not the model that was saved. The message follows the path."""


class Writer:
    """Gathers the arrays and the long lists that a description refers to."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.shared: list[Any] = []
        self._known: dict[Any, Any] = {}

    def __call__(self, value: Any, what: str = "The result") -> Any:
        """The JSON of a value. `what` holds it, for the message if it has none."""
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, np.str_) or (type(value) is float and math.isfinite(value)):
            return value.item() if isinstance(value, np.str_) else value
        if isinstance(value, np.ndarray | np.generic | jax.Array) and _is_numeric(value):
            return self._array(np.asarray(host(value)))
        if type(value) in (list, tuple):
            items = [self(item, what) for item in value]
            return self._once(items if isinstance(value, tuple) else {"list": items}, len(items))
        if type(value) is dict:
            return {"dict": [[self(k, what), self(v, what)] for k, v in value.items()]}
        if type(value).__name__ == "Interval" and hasattr(value, "closed"):
            return {"interval": self((value.left, value.right, value.closed), what)}
        for tag, names in _NAMES.items():
            if type(value) is names:
                return {tag: self(tuple(value), what)}
        if type(value) in (np.datetime64, np.timedelta64, datetime.timedelta):
            import pandas as pd

            value = (pd.Timestamp if isinstance(value, np.datetime64) else pd.Timedelta)(value)
        for tag, name in _OF_PANDAS.items():
            if type(value).__name__ == name:
                return _readable({tag: value.isoformat()}, value, what)
        for tag, (kind, text, _) in _AS_TEXT.items():
            if isinstance(value, kind):
                return _readable({tag: text(value)}, value, what)
        raise ValueError(
            f"{what} holds {value!r:.80}, which is not data, and jm.save stores no code. Use "
            "numbers or text there. In a grid, your own function can look an object up by name."
        )

    def fields(self, holder: Any, names: Iterable[str], what: str = "") -> dict[str, Any]:
        """The JSON of some attributes."""
        return {name: self(getattr(holder, name), what or name) for name in names}

    def status(self, status: Any) -> Any:
        """The JSON of an array of statuses."""
        return self(np.array([_STATUSES.index(each) for each in Status], np.int32)[host(status)])

    def _array(self, array: np.ndarray) -> Any:
        tag = "bfloat16" if array.dtype == jnp.bfloat16 else "array"
        array = array.view(np.uint16) if tag == "bfloat16" else array
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()
        name = self._known.setdefault(key, str(len(self.arrays)))
        self.arrays.setdefault(name, array)
        return {tag: name}

    def _once(self, node: Any, size: int) -> Any:
        if size <= _WORTH_SHARING:
            return node
        place = self._known.setdefault(json.dumps(node), len(self.shared))
        self.shared[place:place] = [node] * (place == len(self.shared))
        return {"shared": place}


def _readable(node: dict[str, str], value: Any, what: str) -> dict[str, str]:
    """The text of a value, if that can be read back. The year 12000 cannot."""
    with contextlib.suppress(ValueError, OverflowError):
        if (read := Reader({}, [])(node)) == value or (read != read and value != value):
            return node
    raise ValueError(f"{what} holds {value!r:.80}, which jm.load could not read. Use text there.")


def _is_numeric(array: Any) -> bool:
    if not is_plain(array) or array.dtype.itemsize > 8:
        return False
    return array.dtype.kind in "biuf" or array.dtype == jnp.bfloat16


class Reader:
    """Undoes a `Writer`. What that stored once is made once."""

    def __init__(self, arrays: Arrays, shared: list[Any]) -> None:
        self._arrays, self._shared = arrays, shared
        self._made: dict[int, Any] = {}

    def __call__(self, node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(self, node))
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag in ("array", "bfloat16"):
            array = self._arrays[content]
            return (array.view(jnp.bfloat16) if tag == "bfloat16" else array)[()]
        if tag == "shared":
            if content not in self._made:
                self._made[content] = self(self._shared[content])
            return self._made[content]
        if tag in ("list", "dict"):
            return (list if tag == "list" else dict)(self(content))
        if tag in _NAMES:
            return _NAMES[tag](self(content))
        if tag in _AS_TEXT:
            return _AS_TEXT[tag][2](content)
        return self._of_pandas(tag, content)

    def status(self, node: Any) -> Any:
        """Undoes `Writer.status`."""
        return np.array(_STATUSES, np.int32)[self(node)]

    def _of_pandas(self, tag: str, content: Any) -> Any:
        import pandas as pd

        if tag != "interval":
            return getattr(pd, _OF_PANDAS[tag])(content)
        left, right, closed = self(content)
        right = right.tz_convert(left.tz) if getattr(left, "tz", None) else right
        return pd.Interval(left, right, closed)

    def fields(self, node: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """Some entries of a description, as keywords."""
        return {name: self(node[name]) for name in names}
