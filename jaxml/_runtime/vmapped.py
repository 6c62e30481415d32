"""Results that came out of `jax.vmap`, and so hold a batch on the leading axes of every array."""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._runtime.copies import like
from jaxml._runtime.trees import host, take

Shape = tuple[int, ...]


class Batchable(abc.ABC):
    """A pytree whose public properties and methods are written for one result.

    On a batch, each is applied to every member with the same arguments, and gives the results
    with the batch's axes first.

    Attributes:
        _batch_aware: The names of those that take a batch as it is, and so need no loop. A
            subclass's names are added to those that it inherits.
    """

    _batch_aware: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._batch_aware += super(cls, cls)._batch_aware  # type: ignore[misc]
        for name, attribute in list(vars(cls).items()):
            if name.startswith("_") and name != "__call__":
                continue
            if isinstance(attribute, property) and attribute.fget:
                setattr(cls, name, property(_mapped(name, attribute.fget)))
            elif inspect.isfunction(attribute):
                setattr(cls, name, _mapped(name, attribute))

    @property
    @abc.abstractmethod
    def _batch_shape(self) -> Shape:
        """The axes that `jax.vmap` added."""

    def _member(self, index: Shape) -> Self:
        """One result of the batch."""
        return take(self, index)

    def _map(self, function: Callable[[Self], Any]) -> Any:
        """A function of each member, in the kind of array that the batch holds."""
        return _like(self, map_members(function, self))

    def _require_single(self, name: str) -> None:
        """Raises if the argument of this name is a batch."""
        if self._batch_shape:
            raise ValueError(f"{name} is a batch of results. {take_one(name, self._batch_shape)}")


def take_one(name: str, shape: Shape) -> str:
    """Says how to get one member of a batch."""
    return f"Take one with jax.tree.map(lambda a: a{[0] * len(shape)}, {name})."


def leading(array: Any, rank: int) -> Shape:
    """The batch's axes, given an array that has `rank` axes in a single result."""
    return np.shape(array)[: max(np.ndim(array) - rank, 0)]


def _mapped(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def mapped(self: Batchable, *args: Any, **kwargs: Any) -> Any:
        if name in self._batch_aware or not self._batch_shape:
            return method(self, *args, **kwargs)
        return self._map(lambda member: method(member, *args, **kwargs))

    return mapped


def map_members(function: Callable[..., Any], *results: Batchable) -> Any:
    """A function of single results, for each member of those that are batches.

    A concrete batch is looped over on the host, so that nothing more compiles than for one result.
    """
    shapes = [result._batch_shape for result in results]
    if not (shape := max(shapes)):
        return function(*results)
    leaves = jax.tree.leaves([result for result in results if result._batch_shape])
    if set(shapes) - {(), shape} or any(np.shape(a)[: len(shape)] != shape for a in leaves):
        raise ValueError(
            f"The batch has shape {shape}, but not all the arrays lead with that. Give every "
            "jax.vmap the same sizes, and its default out_axes."
        )
    if is_traced(results):
        axes = tuple(0 if each else None for each in shapes)
        return jax.vmap(functools.partial(map_members, function), axes)(*results)
    results = host(results)

    def at(index: Shape) -> Any:
        try:
            return function(*(r._member(index) if r._batch_shape else r for r in results))
        except ValueError as error:
            raise ValueError(f"In member {list(index)} of the batch: {error}") from error

    return map_indices(at, shape, take_one("result", shape))


def map_indices(function: Callable[[Shape], Any], shape: Shape, advice: str) -> Any:
    """A function's results for every index of a shape, with that shape's axes first."""
    outputs = [function(index) for index in np.ndindex(shape)]
    try:
        return _like(outputs[0], gathered(outputs, shape))
    except (ValueError, IndexError) as error:
        message = "The batch is empty, or its members' results differ in shape."
        raise ValueError(f"{message} {advice}") from error


def gathered(values: Sequence[Any], shape: Shape) -> Any:
    """Stacks matching pytrees. Python values, such as a grid's tuples, are kept whole."""
    first = values[0]
    if all(value is None for value in values):
        return None
    if all(type(value) is dict and value.keys() == first.keys() for value in values):
        return {key: gathered([value[key] for value in values], shape) for key in first}
    if all(np.isscalar(value) or _is_array(value) for value in values):
        values = host(values)
        return namespace(values).stack(values).reshape(shape + np.shape(first))
    if all(not _is_array(v) and any(map(_is_array, jax.tree.leaves(v))) for v in values):
        return jax.tree.map(lambda *leaves: gathered(leaves, shape), *values)
    return np.fromiter(values, object).reshape(shape)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array)


def _like(reference: Any, tree: Any) -> Any:
    """`like`, for the arrays that JAX can hold unchanged."""

    def convert(leaf: Any) -> Any:
        numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
        exact = numeric and leaf.dtype == jax.dtypes.canonicalize_dtype(leaf.dtype)
        return like(reference, leaf) if exact else leaf

    return jax.tree.map(convert, tree)
