"""A formula's random effects and smooths, and their priors."""

from jaxml._data.encoding import Levels
from jaxml.penalties._effects import Effect, Effects
from jaxml.preprocessing._features import Features
from jaxml.preprocessing._formula.grouping import Grouping
from jaxml.preprocessing._formula.mixed import (
    MixedFormula,
    MixedTerms,
    RandomTerm,
    SmoothTerm,
    Term,
)
from jaxml.preprocessing._formula.step import formula_of
from jaxml.preprocessing._formula.syntax import RandomSyntax
from jaxml.saving._formulas import Node, read_formula, write_formula
from jaxml.saving._likeness import require, required
from jaxml.saving._values import Reader, Writer

_EFFECT = "factor", "covariance", "rank", "squares", "line", "edf", "reference_df"
_KINDS = {RandomTerm: "random", SmoothTerm: "smooth"}


def write_grouping(grouping: Grouping, out: Writer) -> Node:
    """Its columns' levels, and their combinations."""
    columns = [out.fields(each, Levels._fields, "A grouping") for each in grouping.columns]
    return out.fields(grouping, ("names", "keys")) | {"columns": columns}


def read_grouping(node: Node, source: Reader) -> Grouping:
    """Undoes `write_grouping`."""
    columns = tuple(Levels(**source.fields(each, Levels._fields)) for each in node["columns"])
    return Grouping(columns=columns, **source.fields(node, ("names", "keys")))


def write_mixed(step: MixedTerms, out: Writer) -> Node:
    """Its fixed terms and each other."""

    def of_term(term: Term) -> Node:
        return {
            "kind": _KINDS[type(term)],
            "design": write_formula(term.design, out),
            "grouping": write_grouping(term.grouping, out),
            **out.fields(term, term._fields[2:]),
        }

    return {"fixed": write_formula(step.fixed, out), "terms": list(map(of_term, step.others.value))}


def read_mixed(node: Node, source: Reader, like: object) -> MixedTerms:
    """Undoes `write_mixed`."""
    (fixed, written), terms = required(like, MixedFormula, "your formula").parts, []
    require(len(written) == len(node["terms"]), "the formula's terms")
    for syntax, each in zip(written, node["terms"], strict=True):
        kind = RandomTerm if isinstance(syntax, RandomSyntax) else SmoothTerm
        grouping = read_grouping(each["grouping"], source)
        require(
            (_KINDS[kind], syntax.groups) == (each["kind"], grouping.names), "the formula's terms"
        )
        if isinstance(syntax, RandomSyntax):
            require(syntax.correlated == source(each["correlated"]), "which effects are correlated")
        else:
            require(syntax.size == len(source(each["knots"])) - 4, "a smooth's k")
        design = read_formula(each["design"], source, formula_of(syntax.design))
        terms.append(
            kind(
                design,
                grouping,
                **source.fields(each, kind._fields[2:]),
            )
        )
    return MixedTerms.of(read_formula(node["fixed"], source, fixed), terms)


def write_effects(effects: Effects, out: Writer) -> Node:
    """Their priors, in the order of the formula's spans."""
    each = [out.fields(effect, _EFFECT) for effect in effects.each]
    return {"each": each, "dispersion": out(effects.dispersion)}


def read_effects(node: Node, source: Reader, features: Features) -> Effects:
    """Undoes `write_effects`."""
    pairs = zip(features.steps[-1].spans, node["each"], strict=True)
    each = tuple(Effect(span, **source.fields(own, _EFFECT)) for span, own in pairs)
    return Effects(each, source(node["dispersion"]), features.encoding.width)
