"""Takes lme4's random effects and mgcv's smooths out of a formula. Formulaic reads the rest."""

import re
from typing import NamedTuple

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_BASIS_SIZES = range(4, 501)


class RandomSyntax(NamedTuple):
    """`(design | groups)`, with a level for each combination of the `groups`."""

    design: str
    groups: tuple[str, ...]
    correlated: bool


class SmoothSyntax(NamedTuple):
    """`s(design, k=size, by=groups)`."""

    design: str
    groups: tuple[str, ...]
    size: int


def _split(text: str, separators: str) -> list[str]:
    """At those outside all brackets and quotes. Each stays at the head of its piece."""
    depth, cuts = 0, [0]
    for place, character in enumerate(_QUOTED.sub(lambda match: "_" * len(match[0]), text)):
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return []
        cuts += [place] * (not depth and character in separators)
    return [text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]


def _column(text: str) -> str:
    """The name in a grouping, which may be quoted or marked as categorical."""
    text = text.strip()
    marked = re.fullmatch(r"(?:C|factor)\((.*)\)", text)
    return (marked[1].strip() if marked else text).strip("`'\"")


def _random(design: str, grouping: str, correlated: bool) -> list[RandomSyntax]:
    groups: tuple[str, ...] = ()
    terms = []
    for level in _split(grouping, "/"):
        groups += tuple(_column(name.lstrip(":")) for name in _split(level.lstrip("/"), ":"))
        terms.append(RandomSyntax(design.strip(), groups, correlated))
    return terms


def _smooth(text: str, arguments: list[str]) -> SmoothSyntax:
    pairs = (argument[1:].partition("=") for argument in arguments[1:])
    options = {name.strip(): value.strip() for name, _, value in pairs}
    size, by = options.pop("k", "10"), options.pop("by", None)
    if options or not size.isdigit() or int(size) not in _BASIS_SIZES:
        raise ValueError(
            f"The formula has {text}, but s takes one variable, a k from {_BASIS_SIZES[0]} to "
            f"{_BASIS_SIZES[-1]}, and a column as by."
        )
    return SmoothSyntax(arguments[0].strip(), () if by is None else (_column(by),), int(size))


def separated(text: str) -> tuple[str, list[RandomSyntax | SmoothSyntax]]:
    """The text of the fixed terms, and the others."""
    fixed = []
    others: list[RandomSyntax | SmoothSyntax] = []
    for piece in _split(text, "+-"):
        term = piece.removeprefix("+").strip()
        smooth, bracketed = (re.fullmatch(p, term, re.S) for p in (r"s\((.*)\)", r"\((.*)\)"))
        if smooth and (arguments := _split(smooth[1], ",")):
            others += [_smooth(term, arguments)]
        elif bracketed and len(sides := _split(bracketed[1], "|")) in (2, 3):
            others += _random(sides[0], sides[-1][1:], correlated=len(sides) == 2)
        else:
            fixed.append(piece)
    if len({(*term[:2], type(term)) for term in others}) < len(others):
        raise ValueError("The formula has one random effect or smooth twice.")
    return ("".join(fixed).strip().removeprefix("+") or "1") if others else text, others
