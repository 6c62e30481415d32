"""Errors for bad shapes and values.

Shapes are always known, so they always raise. Values raise when they are concrete. When they are
traced, the caller gets a mask with which to turn its result into NaN.
"""

from typing import Any

import jax
import numpy as np

# Testing for these first is several times as quick.
_CONCRETE = {np.ndarray, np.float32, np.float64, np.bool_, bool, float, int, type(None)}


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer."""
    for tree in trees:
        if type(tree) not in _CONCRETE:
            for leaf in jax.tree_util.tree_leaves(tree):
                if type(leaf) not in _CONCRETE and isinstance(leaf, jax.core.Tracer):
                    return True
    return False


def require(ok: Any, name: str, values: Any, rule: str) -> Any:
    """Raises at the first entry of `values` where a concrete `ok` is false.

    Args:
        ok: Which entries are acceptable, shaped like `values`.
        name: The argument that the user passed.
        values: Its values, for the message.
        rule: Completes "`name` must ...".

    Returns:
        `ok`, so that a traced caller can mask its result.
    """
    if is_traced(ok, values) or np.all(ok):
        return ok
    index = np.unravel_index(np.argmin(ok), np.shape(ok))
    found = np.broadcast_to(values, np.shape(ok))[index]
    shown = repr(str(found)) if isinstance(found, str) else str(found)
    if not index:
        raise ValueError(f"{name} must {rule}, but it is {shown}.")
    column = f" in column {', '.join(map(str, index[1:]))}" if index[1:] else ""
    raise ValueError(f"{name} must {rule}, but row {index[0]} holds {shown}{column}.")


def contrasted(shapes: dict[str, tuple[int, ...]]) -> str:
    """The start of a message about arguments whose shapes do not go together."""
    return " but ".join(f"{name} has shape {shape}" for name, shape in shapes.items())


def same_shape(**arrays: Any) -> None:
    """Raises unless the arrays have one shape, since `(n, 1)` against `(n,)` would broadcast."""
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"{contrasted(shapes)}; they must match.")


def callables(**functions: Any) -> None:
    """Raises unless each argument can be called, and is not a distribution."""
    for name, function in functions.items():
        refuse_distribution(name, function)
        if not callable(function):
            raise ValueError(f"{name} must be a function, but it is {type(function).__name__}.")


def refuse_distribution(name: str, value: object, is_number: bool = False) -> None:
    """Raises for another library's distribution, which may be callable but gives no density so."""
    kind = value if isinstance(value, type) else type(value)
    if hasattr(kind, "log_prob") or hasattr(kind, "logpdf") or hasattr(kind, "logpmf"):
        found = f"but it is the distribution {kind.__module__}.{kind.__name__}"
        if is_number:
            raise ValueError(f"{name} must hold real numbers, {found}.")
        raise ValueError(
            f"{name} must be a function, {found}. Write one that calls jaxml.likelihoods, or a JAX "
            "library's log_prob."
        )


def require_parameters(params: Any, name: str = "params") -> None:
    """Raises if a pytree is, or holds, a result such as a `Fit`, which is a pytree too."""

    def is_result(node: Any) -> bool:
        kind = type(node)
        return kind.__module__.startswith("jaxml.") and hasattr(kind, "_repr_html_")

    for path, node in jax.tree.leaves_with_path(params, is_result):
        if is_result(node):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be parameters, but it is a "
                f"{type(node).__name__}. Pass a fit's .params."
            )


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Returns an option that must be a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but it is {value!r}.")
    return int(value)


def one_of(name: str, value: Any, options: tuple[Any, ...]) -> None:
    """Raises unless an option has one of the listed values."""
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, but it is {value!r}.")
