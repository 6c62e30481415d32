"""A cross-validation without its fits."""

from typing import Any

from jaxml._data.folds import Folds
from jaxml._runtime.trees import Opaque
from jaxml.saving._keywords import read_keywords, write_keywords
from jaxml.saving._values import Reader, Writer
from jaxml.selection._grid import Grid
from jaxml.selection._result import CrossValidation

_FOLDS = "ids", "k", "train", "groups"
_FIELDS = (
    *("scores", "by_seed", "curves", "weight", "reuse", "predictions"),
    *("higher_is_better", "loss_name", "targets", "is_learning_curve", "classes", "symmetric"),
)
_OPTIONAL = "by_target", "pointwise", "counts"


def write_scores(result: CrossValidation, out: Writer) -> dict[str, Any]:
    """Its description."""
    grid = result.axes
    if grid.listed:
        axes: dict[str, Any] = {"candidates": [write_keywords(c, out) for c in grid.candidates()]}
    else:
        axes = {"axes": write_keywords({k: tuple(v) for k, v in grid.values.items()}, out)}
    return {
        "grid": axes,
        "folds": out.fields(result.folds, _FOLDS),
        "train": result.train and write_scores(result.train, out),
        "status": out.status(result.status),
        **out.fields(result, _FIELDS),
        **out.fields(result, [name for name in _OPTIONAL if getattr(result, name) is not None]),
    }


def read_scores(node: Any, source: Reader) -> CrossValidation:
    """Undoes `write_scores`."""
    if (points := node["grid"].get("candidates")) is not None:
        grid = Grid.of([read_keywords(point, source) for point in points])
    else:
        axes = read_keywords(node["grid"]["axes"], source)
        grid = Grid(tuple(axes), tuple(Opaque(values) for values in axes.values()))
    folds, fields = Folds(**source.fields(node["folds"], _FOLDS)), source.fields(node, _FIELDS)
    fields["status"] = source.status(node["status"])
    if fields["status"].shape != (*grid.shape, len(folds)):
        raise ValueError("The scores are for another grid, or other folds.")
    fields |= source.fields(node, [name for name in _OPTIONAL if name in node])
    train = node["train"] and read_scores(node["train"], source)
    return CrossValidation(folds=folds, axes=grid, fits=None, train=train, **fields)
