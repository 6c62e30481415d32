"""The arguments of the mathematical functions: their types, shapes and allowed values."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxml._input.arrays import unmasked
from jaxml._input.checks import contrasted, is_traced, refuse_distribution, require
from jaxml._programs import transforming

A = TypeVar("A", bound=np.ndarray | jax.Array)


def as_array(values: Any, name: str = "An array") -> Any:
    """A tracer if the values are traced, else NumPy, which stays concrete inside `jit`."""
    refuse_distribution(name, values, is_number=True)
    values = unmasked(name, values)
    return jnp.asarray(values) if is_traced(values) else np.asarray(values)


def float_dtype(*values: Any) -> np.dtype:
    """The common float type of arrays or dtypes under JAX's rules, and at least float32."""
    return jnp.promote_types(jnp.result_type(float, *values), jnp.float32)


def floats(*values: Any) -> list[jax.Array]:
    """Converts to the common float type under JAX's rules, widening half precision to float32."""
    arrays = [v if isinstance(v, jax.Array | int | float) else as_array(v) for v in values]
    dtype = float_dtype(*arrays)
    # Copying keeps the caller's array out of JAX's conversion cache, which ignores x64 scopes.
    return [
        on_device(a.astype(dtype)) if isinstance(a, np.ndarray) else jnp.asarray(a, dtype)
        for a in arrays
    ]


def on_device(array: Any) -> jax.Array:
    """`jnp.asarray`, without the program that it compiles for each shape."""
    return jnp.asarray(array) if transforming() else jax.device_put(array)


def shape_of(values: Any) -> tuple[int, ...]:
    """The shape of an array, a table or a list, which may hold tracers."""
    return values.shape if hasattr(values, "shape") else as_array(values).shape


def common_shape(shapes: dict[str, tuple[int, ...]], core: dict[str, int]) -> tuple[int, ...]:
    """The broadcast shape of the arguments, leaving out the last `core[name]` axes of each.

    Arguments of different rank may be repeated to the shape of one of them, but may not combine
    into a larger one, as `(n, 1)` and `(n,)` would.
    """
    batches = [shape[: len(shape) - core.get(name, 0)] for name, shape in shapes.items()]
    try:
        full = np.broadcast_shapes(*batches)
    except ValueError:
        pass
    else:
        if full in batches or all(len(shape) in (0, len(full)) for shape in batches):
            return full
    found = contrasted({name: shape for name, shape in shapes.items() if shape})
    raise ValueError(f"{found}; they must match.")


def broadcasts_to(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether an array of one shape can be repeated to fill the other."""
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(own in (1, size) for own, size in sizes)


def with_rank(array: A, rank: int) -> A:
    """Adds leading axes up to `rank`."""
    return cast(A, array.reshape((1,) * (rank - array.ndim) + array.shape))


def aligned(**values: Any) -> list[jax.Array]:
    """Float arrays of one rank, for an elementwise function."""
    shape = common_shape({name: shape_of(value) for name, value in values.items()}, {})
    return [with_rank(array, len(shape)) for array in floats(*values.values())]


class Domain(NamedTuple):
    """A set of allowed values.

    Attributes:
        rule: Completes "`name` must ...".
        contains: An elementwise test, written with operators so that NumPy and JAX both run it.
    """

    rule: str
    contains: Callable[[Any], Any]

    def __call__(self, name: str, values: Any, rows: Any = True) -> Any:
        """Raises for a concrete value outside the set; marks traced ones False.

        Args:
            name: The argument that the user passed.
            values: Its values.
            rows: Which entries of the first axis to check.

        Returns:
            The mask, or a plain True where nothing is traced, which adds nothing to a program.
        """
        values = as_array(values, name)
        with np.errstate(invalid="ignore"):
            ok = self.contains(values)
        if rows is not True:
            ok = ok | ~rows.reshape(rows.shape + (1,) * (values.ndim - 1))
        require(ok, name, values, self.rule)
        return ok if is_traced(ok) else True

    def scalar(self, name: str, value: Any) -> Any:
        """The same check, of an argument that must be one number."""
        if shape_of(value):
            raise ValueError(f"{name} must be a scalar, but has shape {shape_of(value)}.")
        return self(name, value)


NUMBER = Domain("not be NaN", lambda v: v == v)
FINITE = Domain("be finite", lambda v: (v > -np.inf) & (v < np.inf))
POSITIVE = Domain("be positive and finite", lambda v: (v > 0) & (v < np.inf))
NONNEGATIVE = Domain("be finite and not negative", lambda v: (v >= 0) & (v < np.inf))
PROBABILITY = Domain("be between 0 and 1", lambda v: (v >= 0) & (v <= 1))
FRACTION = Domain("lie strictly between 0 and 1", lambda v: (v > 0) & (v < 1))
BELOW_ONE = Domain("be at least 0 and below 1", lambda v: (v >= 0) & (v < 1))
BELOW_INFINITY = Domain("be below infinity and not NaN", lambda v: v < np.inf)
FLAG = Domain("be true or false", lambda v: (v == 0) | (v == 1))


def labels_below(classes: int) -> Domain:
    """The class indices `0..classes - 1`, held as integers or floats."""

    def contains(labels: Any) -> Any:
        if jnp.issubdtype(labels.dtype, jnp.floating):
            return (labels >= 0) & (labels < classes) & (labels == labels.round())
        labels = labels.astype(int)
        return (labels >= 0) & (labels < classes)

    return Domain(f"be a class label from 0 to {classes - 1}", contains)


def no_nan(**arrays: Any) -> None:
    """Raises for a concrete NaN. For arguments whose traced NaN reaches the result unaided."""
    for name, values in arrays.items():
        if not is_traced(values):
            NUMBER(name, values)


def density_arguments(y: ArrayLike, **parameters: ArrayLike) -> tuple[list[jax.Array], list[Any]]:
    """`aligned` arrays, and the parameters' masks. A `loc` must be finite, any other positive."""
    no_nan(y=y)
    ok = [(FINITE if name == "loc" else POSITIVE)(name, v) for name, v in parameters.items()]
    return aligned(y=y, **parameters), ok


def all_along(ok: Any, axis: int | tuple[int, ...] | None = -1) -> Any:
    """Reduces a mask that a `Domain` returned."""
    return ok if ok is True else ok.all(axis)


def sums_to_one(name: str, values: Any, rows: Any = True) -> Any:
    """Checks that the last axis sums to 1, allowing for rounding."""
    values = as_array(values)
    slack = 1e-2 if values.dtype.itemsize == 2 else 1e-3
    unit = Domain("be 1", lambda total: abs(total - 1) <= slack)
    with np.errstate(invalid="ignore"):
        total = (values if values.dtype.itemsize > 2 else values.astype(np.float32)).sum(-1)
    return unit(f"the sum of {name}", total, rows)


def on_simplex(name: str, values: Any, rows: Any = True) -> Any:
    """Checks that the last axis holds probabilities which sum to 1."""
    return all_along(NONNEGATIVE(name, values, rows)) & sums_to_one(name, values, rows)


def has_mass(name: str, values: Any, axis: int | tuple[int, ...] = -1) -> Any:
    """Checks that the values can be normalised into probabilities along `axis`."""
    values = as_array(values)
    signs = all_along(NONNEGATIVE(name, values), axis)
    return signs & POSITIVE(f"the sum of {name}", (values * 1.0).sum(axis))


def nan_unless(value: jax.Array, *masks: Any) -> jax.Array:
    """Makes the value NaN where a mask is False, by a product so that its gradient is NaN too."""
    traced = [with_rank(mask, value.ndim) for mask in masks if mask is not True]
    if not traced:
        return value
    ok = functools.reduce(operator.and_, traced)
    return value * jnp.where(ok, jnp.ones((), value.dtype), jnp.nan)
