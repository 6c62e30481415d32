"""Finds a term as the user typed it, since formulaic rewrites the text of each."""

import ast
import contextlib
import re
from collections.abc import Collection, Hashable

_QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""


def as_named(typed: Hashable, names: Collection[Hashable]) -> Hashable:
    """The one name that differs from `typed` only in spacing, quoting or the order of its factors.

    If there is no such name, or more than one, it is `typed` itself.
    """
    if typed in names or not isinstance(typed, str):
        return typed
    wanted = _spelling(typed)
    alike = {name for name in names if isinstance(name, str) and _spelling(name) == wanted}
    return alike.pop() if len(alike) == 1 else typed


def _spelling(term: str) -> list[tuple[str, str]]:
    """Each factor of a term and its suffix, such as a level in brackets, in a normal form."""
    factors, depth, part = [["", ""]], 0, 0
    for token in re.findall(f"{_QUOTED}|.", term, re.S):
        if token == ":" and not depth:
            factors.append(["", ""])
            part = 0
            continue
        if token == "[" and not depth:
            part = 1
        depth += (token in "([{") - (token in ")]}")
        factors[-1][part] += f"Q({token[1:-1]!r})" if token[0] == "`" else token
    return sorted((_normalised(code), _unquoted(suffix)) for code, suffix in factors)


def _normalised(code: str) -> str:
    code = code.strip().removeprefix("{").removesuffix("}").strip()
    with contextlib.suppress(SyntaxError, ValueError):  # A column's name need not be Python.
        code = ast.unparse(ast.parse(code, mode="eval"))
    return _unquoted(re.sub(rf"\bQ\(({_QUOTED})\)", r"\1", code))


def _unquoted(text: str) -> str:
    return re.sub(r"""[\s"']""", "", text)
