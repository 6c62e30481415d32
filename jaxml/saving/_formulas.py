"""What a formula learnt. The formula itself is code, and comes from `like`."""

import re
from typing import TYPE_CHECKING, Any

from jaxml._data.encoding import Levels
from jaxml._runtime.trees import Identical
from jaxml.preprocessing._formula.expressions import expression
from jaxml.preprocessing._formula.factors import Factor
from jaxml.preprocessing._formula.functions import functions
from jaxml.preprocessing._formula.step import Evaluated, Formula, factors_of, parse, specification
from jaxml.preprocessing._formula.table import MISSING, Column
from jaxml.saving._likeness import require, required
from jaxml.saving._values import Reader, Writer

if TYPE_CHECKING:
    import formulaic

Node = dict[str, Any]

_FACTOR = "text", "is_name", "states", "closed"


def write_formula(step: Evaluated, out: Writer) -> Node:
    """The columns that it reads, its factors and its terms."""

    def levels(each: Levels | None, what: str) -> Node | None:
        return each and out.fields(each, ("values", "declared"), what)

    return {
        "formula": [str(term) for term in step.state.formula],
        "columns": [
            out.fields(column, ("name", "place", "dtype"))
            | {"levels": levels(column.levels, f"The column {column.name!r}")}
            for column in step.columns
        ],
        "factors": [
            out.fields(factor, _FACTOR, "The formula's state")
            | {"levels": levels(factor.levels, f"The formula's factor {factor.text}")}
            for factor in step.factors.value
        ],
        "sources": out(tuple(map(step.source, step.names))),
        **out.fields(step, ("names", "version_1", "means")),
    }


def read_formula(node: Node, source: Reader, like: object) -> Evaluated:
    """Undoes `write_formula`."""

    def levels(each: Node | None) -> Levels | None:
        return Levels(0, **source.fields(each, ("values", "declared"))) if each else None

    formula = required(like, Formula, "your formula")
    if "factors" not in node:
        return _read_version_1(node, source, formula)
    columns = tuple(
        Column(c["name"], c["place"], c["dtype"], levels(c["levels"])) for c in node["columns"]
    )
    terms = parse(formula.text, [column.name for column in columns])
    require(list(map(str, terms)) == node["formula"], "the formula's terms")
    factors = tuple(
        Factor(**source.fields(f, _FACTOR), levels=levels(f["levels"])) for f in node["factors"]
    )
    return Evaluated(
        Identical(specification(terms, factors)),
        Identical(factors),
        columns,
        sources=Identical(dict(zip(source(node["names"]), source(node["sources"]), strict=True))),
        followed=formula.followed,
        **source.fields(node, ("names", "version_1", "means")),
    )


def _read_version_1(node: Node, source: Reader, formula: Formula) -> Evaluated:
    """Version 1 gave formulaic each column as floats or, if it had levels anywhere, as those."""
    names, learnt = source(node["terms"]), source(node["learnt"])
    columns = {name: Column(name, None, "float64") for name in source(node["numeric"])}
    for each in node["levels"]:
        levels = Levels(0, **source.fields(each, ("values", "declared")))
        columns[each["name"]] = Column(each["name"], None, "filled", levels)
    terms, factors = parse(formula.text, ()), []
    require(_could_make(terms, names, learnt["categories"]), "the formula's terms")
    for text, is_name in factors_of(terms).items():
        compiled, values = expression(text, is_name), learnt["categories"].get(text)
        require(compiled.calls <= set(learnt["transforms"]), "the formula's knots and scales")
        # Columns of any other kind, such as dates, went unrecorded.
        for name in compiled.names.values():
            if name not in functions():
                columns.setdefault(name, Column(name, None, None))
        closed = tuple(
            each["name"]
            for each in node["levels"]
            if each["name"] in compiled.names.values()
            and re.search(rf"(?<!\w){re.escape(each['name'])}(?![\w.])", text)
        )
        states = {call: learnt["transforms"][call] for call in compiled.calls}
        values = values and tuple(None if value == MISSING else value for value in values)
        known = Levels(0, values, True) if values else None
        factors.append(Factor(text, is_name, states, closed, known))
    return Evaluated(
        Identical(specification(terms, factors)),
        Identical(tuple(factors)),
        tuple(columns.values()),
        names,
        Identical({name: re.sub(r"\[[^\]]*\](?=:|$)", "", name) for name in names}),
        formula.followed,
        True,
        source(node["means"]),
    )


def _could_make(
    terms: "formulaic.SimpleFormula", names: tuple[str, ...], categories: dict[str, list[object]]
) -> bool:
    """Whether each name is that of a column of some term, and each term has a column."""

    def pattern(term: "formulaic.parser.types.Term") -> str:
        # A factor that spans the intercept is left out where no other term spans the rest.
        parts = (
            rf"(:{re.escape(text)}(\[.*\])?)" + "?" * (text in categories or "intercept" in text)
            for text in factors_of([term])
        )
        return "".join(parts) or ":Intercept"

    matches = [[re.fullmatch(p, f":{name}", re.S) for name in names] for p in map(pattern, terms)]
    # A factor with one level may leave its term no column.
    single = {text for text, levels in categories.items() if len(levels) < 2}
    needed = (row for term, row in zip(terms, matches, strict=True) if not single & {*term.factors})
    return all(map(any, zip(*matches, strict=True))) and all(map(any, needed))
