"""The Python expression of one factor, such as `bs(age, df=4)`.

formulaic's own evaluator cannot say which columns an expression reads, and lets the second of two
equal calls, as in `center(a) * center(a)`, learn from whichever rows it gets.
"""

import ast
import functools
import re
from collections.abc import Collection, Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from jaxml.preprocessing._formula.functions import functions, learns

# What each call, such as "center(a)", learnt from the training rows.
States = dict[str, dict[str, object]]

_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_POWERS = {"np.power", "np.pow", "np.square", "np.multiply", "poly", "exp10"}
_GAP_TESTS = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "isfinite", "nan_to_num"}
# Functions and methods that treat each row alone, whichever of their arguments are columns.
_ELEMENTWISE = {"I", "abs", "exp10", "np.where", "np.clip", "np.round", "np.nan_to_num", "round"}
_ELEMENTWISE_METHODS = _GAP_TESTS | {"abs", "between", "clip", "mask", "round", "where", "to_numpy"}
_ELEMENTWISE_METHODS |= {"add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge"}
# Those that do so if the data come first, and the other arguments are constants.
_MAPS = {"C", "factor", "hashed", "np.asarray", "np.array", "np.digitize", "np.interp", "np.isin"}
_MAPS |= {"np.datetime64", "np.timedelta64", "np.float64"}
_MAP_METHODS = {"astype", "isin", "map", "replace"}
_SCALARS = {"np.pi", "np.e", "np.nan", "np.inf", "float", "int"}


class Expression(NamedTuple):
    """A compiled factor.

    Attributes:
        names: The column that each of its variables would be, if the table has such a column.
        calls: The keys of its `States`.
        attributes: The attributes and methods that it uses.
    """

    text: str
    tree: ast.expr
    code: CodeType
    names: dict[str, str]
    calls: frozenset[str]
    attributes: frozenset[str]

    def __call__(self, table: Any, states: States) -> Any:
        """Its value on a pandas table of the columns that it reads."""
        columns = {alias: table[name] for alias, name in self.names.items() if name in table}

        def quoted(name: str) -> object:
            if name not in table:
                raise NameError(f"x has no column {name!r}")
            return table[name]

        scope = functions() | columns | {"Q": quoted, "_states": states, "_widened": _widened}
        try:
            with np.errstate(all="ignore"):
                return eval(self.code, scope)
        except Exception as error:
            hint = ". Put a name such as `wt.loss` in backticks, and write NumPy's as np.sqrt."
            if (name := getattr(error, "name", None)) in ("strata", "offset"):
                hint = f". Pass it as {name}=, outside the formula."
            raise ValueError(
                f"The formula cannot be evaluated on x. {self.text} raises "
                f"{type(error).__name__}: {error}{hint * isinstance(error, NameError)}"
            ) from error

    @property
    def takes_gaps(self) -> bool:
        """Whether it makes a level of a missing number, or says what to do with one."""
        match self.tree:
            case ast.Call(_, [data, *_]) if (
                _is_coded(self.tree) and ast.unparse(data) in self.names
            ):
                return True
        return bool(self.attributes & _GAP_TESTS)

    def codes_by_rows(self, columns: Collection[str]) -> bool:
        """Whether it takes its levels or contrasts from the data, as `C(a, levels=a.unique())`."""
        match self.tree:
            case ast.Call(_, [_, *rest], keywords) if _is_coded(self.tree):
                nodes = (node for argument in (*rest, *keywords) for node in ast.walk(argument))
                return any(self.names.get(ast.unparse(node)) in columns for node in nodes)
        return False

    def is_rowwise(self, columns: Collection[str]) -> bool:
        """Whether it is made only of operations that are known to treat each row alone."""
        aliases = {alias for alias, name in self.names.items() if name in columns}
        return _is_rowwise(self.tree, aliases)


@functools.lru_cache(1024)
def expression(text: str, is_name: bool) -> Expression:
    """Compiles the text of a factor, which may be just the name of a column."""
    aliases: dict[str, str] = {}

    def identifier(match: re.Match[str]) -> str:
        if match[1] or match[2].isidentifier():
            return match[1] or match[2]
        alias = re.sub(r"^(?=\d)|\W", "_", match[2])
        while alias in words or aliases.setdefault(alias, match[2]) != match[2]:
            alias += "_"
        return f" {alias} "

    words = re.findall(r"\w+", text)
    source = f"Q({text!r})" if is_name else _QUOTED.sub(identifier, text).strip()
    tree = ast.parse(source, mode="eval").body
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.BinOp) and _is_caret_power(node) for node in nodes):
        raise ValueError(f"In the formula's {text}, ^ is Python's exclusive or. Write ** instead.")
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = [call.func for call in calls]
    variables = [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]
    names = {name: aliases.get(name, name) for name in variables}
    for call in calls:
        match call:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                names[ast.unparse(call)] = name
    states = frozenset(ast.unparse(call) for call in calls if learns(ast.unparse(call.func)))
    attributes = frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute))
    return Expression(text, tree, _compiled(source), names, states, attributes)


def _compiled(source: str) -> CodeType:
    """Each call that learns gets its state, and products and powers of integers cannot overflow."""

    def widened(node: ast.expr) -> ast.expr:
        return node if _is_coded(tree.body) else ast.Call(ast.Name("_widened", load), [node], [])

    tree, load = ast.parse(source, mode="eval"), ast.Load()
    # A node comes before its children, so its text is still the user's.
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Pow):
            node.left, node.right = widened(node.left), widened(node.right)
        elif isinstance(node, ast.Call):
            if learns(name := ast.unparse(node.func)):
                state = ast.parse(f"_states[{ast.unparse(node)!r}]", mode="eval").body
                node.keywords.append(ast.keyword("_state", state))
            if name in _POWERS:
                node.args = list(map(widened, node.args))
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")


def _widened(value: Any) -> object:
    is_integer = getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u")
    return value.astype(float) if is_integer else value


def _is_caret_power(node: ast.BinOp) -> bool:
    return isinstance(node.op, ast.BitXor) and isinstance(node.right, ast.Constant)


def _is_coded(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("C", "factor")


def _is_rowwise(root: ast.expr, columns: Collection[str]) -> bool:
    def is_column(node: ast.AST) -> bool:
        return isinstance(node, ast.Name | ast.Call) and ast.unparse(node) in columns

    def constant(*nodes: ast.expr) -> bool:
        return not any(is_column(part) for node in nodes for part in ast.walk(node))

    def rowwise(*nodes: ast.expr) -> bool:
        return all(is_column(n) or ast.unparse(n) in _SCALARS or operation(n) for n in nodes)

    def operation(node: ast.expr) -> bool:
        match node:
            case ast.Constant():
                return True
            case ast.UnaryOp(_, operand):
                return rowwise(operand)
            case ast.BinOp(left, operator, right):
                return not isinstance(operator, ast.MatMult) and rowwise(left, right)
            case ast.Compare(left, [operator], [right]):
                return not isinstance(operator, ast.In | ast.NotIn) and rowwise(left, right)
            case ast.Attribute(ast.Attribute(column, "cat"), "codes"):
                return is_column(column)
            case ast.Attribute(ast.Attribute(data, "dt"), _) | ast.Attribute(data, "values"):
                return rowwise(data)
            case ast.Subscript(ast.Attribute(data, "str"), index):
                return rowwise(data) and constant(index)
            case ast.Call(
                ast.Attribute(data, "apply"), [ast.Lambda() | ast.Attribute() as function], []
            ):
                return rowwise(data) and constant(function)
            case ast.Call(
                ast.Attribute(ast.Name("np"), "select"), [ast.List(tests), ast.List(values), *rest]
            ):
                return rowwise(*tests, *values, *rest, *(each.value for each in node.keywords))
            case ast.Call(function, positional, keywords):
                if any(keyword.arg in ("method", "limit") for keyword in keywords):
                    return False  # With these, pandas fills a row from its neighbours.
                return call(function, [*positional, *(keyword.value for keyword in keywords)])
        return False

    def call(function: ast.expr, arguments: list[ast.expr]) -> bool:
        match function:
            case ast.Attribute(ast.Attribute(data, "dt" | "str"), method):
                return (
                    method not in ("cat", "get_dummies") and rowwise(data) and constant(*arguments)
                )
            case ast.Attribute(data, method) if not constant(data):
                if method in _MAP_METHODS:
                    return rowwise(data) and constant(*arguments)
                return method in _ELEMENTWISE_METHODS and rowwise(data, *arguments)
        name = ast.unparse(function)
        if learns(name):
            return rowwise(*arguments[:1])
        if name in _MAPS:
            return rowwise(*arguments[:1]) and constant(*arguments[1:])
        known: Mapping[str, object] = vars(np) if name.startswith("np.") else functions()
        ufunc = known.get(name.removeprefix("np."))
        is_elementwise = isinstance(ufunc, np.ufunc) and not ufunc.signature
        return (is_elementwise or name in _ELEMENTWISE) and rowwise(*arguments)

    return rowwise(root)
