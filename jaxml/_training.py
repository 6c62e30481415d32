"""Fits a list of models to every fold: the core of both `fit` and `cross_validate`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._checks import is_traced
from jaxml._indexes import indexes_in, require_one_order
from jaxml._input.columns import column_order
from jaxml._runtime import devices, tables
from jaxml._runtime.data import Data
from jaxml._runtime.folds import Folds
from jaxml._runtime.inputs import Inputs, read_tree
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import following, to_device
from jaxml._runtime.trees import Batch, host, is_float, signature, take
from jaxml.model import Bound, Model, Predictor, Solution, Work
from jaxml.status import Status


@contextlib.contextmanager
def reading(
    x: Any,
    y: Any = None,
    weight: Any = None,
    offset: Any = None,
    labelled: Any = None,
    **others: Any,
) -> Iterator[Inputs]:
    """Reads a call's data, inside the precision that `x` calls for, and onto the current mesh.

    `others` are its further arguments with one entry per row, of which only the order is checked.
    """
    features = read_tree("x", x)
    indexes = indexes_in(x=x, y=y, weight=weight, offset=offset, labelled=labelled, **others)
    require_one_order(**indexes)
    with following(features) as precision:
        inputs = Inputs(precision, features, y, weight, offset, tables.feature_names(x), labelled)
        inputs.indexes = indexes
        if (mesh := devices.current()) is not None:
            inputs.spread(mesh)
        yield inputs


def checked_model(model: Any) -> Model:
    """Returns a model, or says what was passed in its place."""
    if isinstance(model, Model):
        return model
    hint = " Call it, or give cross_validate a grid of its keywords." if callable(model) else ""
    raise ValueError(f"model must come from jaxml.models, but it is {model!r:.60}.{hint}")


class Group(NamedTuple):
    """Candidates that differ only in numbers, and so share one compiled program.

    Attributes:
        members: Their positions among all candidates.
    """

    members: list[int]
    models: Batch[Bound]
    data: Data
    predictors: list[Predictor]


def bind(models: Sequence[Model], inputs: Inputs, init: Any = None) -> list[Group]:
    """Checks each model against the data, and groups those that can be batched."""
    found: dict[Any, list[Any]] = {}
    reordered = column_order("offset", inputs.offset_columns, "y", inputs.targets)
    for position, model in enumerate(models):
        bound, data, predictor = checked_model(model).bind(inputs, init)
        if reordered and not hasattr(predictor, "targets"):
            raise ValueError(
                "offset has the columns of y in another order, and this model takes them by "
                "position. Pass offset[y.columns]."
            )
        key = signature(bound), predictor.classes, id(data.x)
        found.setdefault(key, []).append((position, bound, data, predictor))
    groups = []
    for entries in found.values():
        members, bounds, datas, predictors = map(list, zip(*entries, strict=True))
        groups.append(Group(members, Batch.of(bounds), datas[0], predictors))
    return groups


def places(groups: Sequence[Group]) -> tuple[tuple[int, int], ...]:
    """Each candidate's group, and its position in that group."""
    found = {m: (g, i) for g, group in enumerate(groups) for i, m in enumerate(group.members)}
    return tuple(found[member] for member in range(len(found)))


def seed_keys(key: Any, seeds: int, groups: Sequence[Group]) -> Any:
    """The raw data of one key per seed. Only a random fit needs the user's key."""
    if not any(group.models[0].random for group in groups):
        return np.zeros((seeds, 2), np.uint32)
    if key is None:
        raise ValueError(
            "key is missing, and this fit is random: its init uses the key, or it draws "
            "minibatches. Pass key=jax.random.key(0)."
        )
    return host(_seed_keys(checked_key(key), np.arange(seeds, dtype=np.uint32)))


@jax.jit
def _seed_keys(key: jax.Array, seeds: jax.Array) -> jax.Array:
    return jax.vmap(lambda s: jax.random.bits(jax.random.fold_in(key, s), (2,), "uint32"))(seeds)


def train(group: Group, folds: Folds, keys: Any, valid: Any = True) -> tuple[Work, Solution]:
    """Solves a group on every fold and seed. Where `valid` is false, the result is NaN."""
    work = Work(group.models, to_device(group.data), folds, keys)
    found = group.models[0].solver.solve(work)
    if is_traced(valid, folds, group.data.weight):
        valid = (valid & (folds.training_counts(group.data.weight > 0) > 0))[None, :, None]

        def spoil(leaf: Any) -> Any:
            ok = valid.reshape(valid.shape + (1,) * (leaf.ndim - 3))
            return jnp.where(ok, leaf, jnp.nan) if is_float(leaf) else leaf

        status = jnp.where(valid, found.status, int(Status.BAD_INPUT))
        found = dataclasses.replace(jax.tree.map(spoil, found), status=status)
    return work, found


def with_objective(work: Work, found: Solution) -> Solution:
    """Fills in the objectives, if the solver did not."""
    if found.objective is not None:
        return found
    return dataclasses.replace(found, objective=_objectives(*to_device((work, found.params))))


@jax.jit
def _objectives(work: Work, params: Any) -> jax.Array:
    def of_fold(fold: jax.Array) -> jax.Array:
        def of_model(index: jax.Array) -> jax.Array:
            over_seeds = jax.vmap(work.models[index].objective, (0, None))
            return over_seeds(take(params, (index, fold)), work.training(fold))

        return jax.lax.map(of_model, jnp.arange(work.shape[0]), batch_size=32)

    return jax.lax.map(of_fold, jnp.arange(work.shape[1])).swapaxes(0, 1)
