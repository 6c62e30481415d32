"""The values of a grid: data, or built-in families, penalties, activations and steps."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxml.penalties._penalty import Penalty
from jaxml.preprocessing._traced import Preprocessor, standardize
from jaxml.saving._parts import (
    ACTIVATIONS,
    FAMILIES,
    PENALTIES,
    STEPS,
    activation_name,
    name_in,
    read_part,
    write_part,
)
from jaxml.saving._values import Reader, Writer


def write_keywords(keywords: Mapping[str, Any], out: Writer) -> dict[str, Any]:
    """The JSON of a candidate, or of a grid's axes."""
    return {name: _write(value, out, f"grid[{name!r}]") for name, value in keywords.items()}


def read_keywords(node: Any, source: Reader) -> dict[str, Any]:
    """Undoes `write_keywords`."""
    return {name: _read(value, source) for name, value in node.items()}


def _write(value: Any, out: Writer, what: str) -> Any:
    if type(value) in (list, tuple):
        items = [_write(item, out, what) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    if isinstance(value, Penalty) and all(name_in(PENALTIES, part) for part in value.parts):
        return {"penalty": [write_part(PENALTIES, part, out) for part in value.parts]}
    if name_in(FAMILIES, value):
        return {"family": write_part(FAMILIES, value, out)}
    if name_in(STEPS, value):
        return {"step": write_part(STEPS, value, out)}
    if isinstance(value, Preprocessor) and value == standardize():
        return {"step": {"name": "standardize"}}
    if name := activation_name(value):
        return {"activation": name}
    return out(value, what)


def _read(node: Any, source: Reader) -> Any:
    match node:
        case list():
            return tuple(_read(item, source) for item in node)
        case {"list": items}:
            return list(_read(items, source))
        case {"penalty": parts}:
            penalties = (read_part(PENALTIES, part, source) for part in parts)
            return functools.reduce(Penalty.__add__, penalties)
        case {"family": family}:
            return read_part(FAMILIES, family, source)
        case {"step": {"name": "standardize"}}:
            return standardize()
        case {"step": step}:
            return read_part(STEPS, step, source)
        case {"activation": name}:
            return ACTIVATIONS[name]
    return source(node)
