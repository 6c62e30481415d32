"""A fit: its model, how it ended, and where its training had got to."""

from typing import Any

from jaxml._core.baseline import Baseline
from jaxml._core.contracts import Model, Solution
from jaxml._core.fit import Fit
from jaxml._runtime.trees import Opaque, host
from jaxml.models._custom.mlp import NetworkPredictor
from jaxml.models._custom.staged import CustomPredictor
from jaxml.models._estimated import LogitsPredictor
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.saving import _custom, _estimated, _linear, _networks
from jaxml.saving._keywords import read_keywords, write_keywords
from jaxml.saving._scores import read_scores, write_scores
from jaxml.saving._values import Reader, Writer
from jaxml.selection._tune import Tuned
from jaxml.solvers._checkpoint import Checkpoint, Iterate, Point, Progress, Record
from jaxml.solvers._stepper import State

_MODELS: dict[str, tuple[type, Any]] = {
    "linear": (LinearPredictor, _linear),
    "network": (NetworkPredictor, _networks),
    "generative": (LogitsPredictor, _estimated),
    "functions": (CustomPredictor, _custom),
}
_ENDING = "steps", "objective", "history", "rank", "validation"
_COUNTS = "steps", "epochs", "ceiling"
_LOSSES = "lowest", "latest", "waited"


def write_fit(fit: Fit, out: Writer) -> dict[str, Any]:
    """Its description."""
    fit = host(fit).settled()
    solution, predictor = fit.solution, fit.predictor
    for name, (kind, format_) in _MODELS.items():
        if isinstance(predictor, kind):
            return {
                "model": {name: format_.write(predictor, solution.params, out)},
                **out.fields(fit, ("columns", "has_offset")),
                "status": out.status(solution.status),
                **out.fields(solution, _ENDING),
                "hyper": write_keywords(fit.hyper, out),
                "tuning": fit.cv and write_scores(fit.cv, out),
                "training": solution.checkpoint and _write_training(solution.checkpoint, out),
                **(
                    {"baseline": out.fields(fit.baseline, Baseline._fields)}
                    if solution.baseline
                    else {}
                ),
            }
    raise ValueError(
        f"The fit has a {type(predictor).__name__} of your own, which jm.save cannot describe. "
        "Store its params yourself."
    )


def read_fit(node: Any, source: Reader, like: Any, keywords: dict[str, Any] | None = None) -> Fit:
    """Undoes `write_fit`. `keywords` are those of its place in a grid."""
    hyper = read_keywords(node["hyper"], source)
    if keywords and callable(like):
        like = like(**keywords)
    like = like.make if isinstance(like, Tuned) else like
    if callable(like) and not isinstance(like, Model):
        like = like(**hyper)
    ((name, model),) = node["model"].items()
    predictor, params = _MODELS[name][1].read(model, source, like)
    solution = Solution(
        params,
        status=source.status(node["status"]),
        selection=node["tuning"] and read_scores(node["tuning"], source),
        checkpoint=node["training"] and _read_training(node["training"], source),
        baseline=Baseline(**source.fields(node["baseline"], Baseline._fields))
        if "baseline" in node
        else None,
        **source.fields(node, _ENDING),
    )
    choice = Opaque(tuple(hyper.items())) if hyper else None
    return Fit(solution, predictor, source(node["columns"]), node["has_offset"], choice)


def _write_training(checkpoint: Checkpoint, out: Writer) -> dict[str, Any]:
    def point(theta: list[Any], state: list[Any]) -> dict[str, Any]:
        return {"fitted": out(tuple(theta)), "state": out(tuple(state))}

    iterate, record, rounds, last_cost = checkpoint.progress
    return {
        "iterate": point(iterate.stepped.theta, iterate.state),
        "optimizer": {
            "names": out(checkpoint.layout),
            "arrays": out(tuple(iterate.stepped.optimizer)),
        },
        "average": iterate.average and point(*iterate.average),
        "early_stopping": record and {"best": point(*record.best), **out.fields(record, _LOSSES)},
        "rounds": out(rounds),
        "last_cost": out(last_cost),
        "in_epochs": checkpoint.in_epochs,
        **out.fields(iterate, _COUNTS),
    }


def _read_training(node: Any, source: Reader) -> Checkpoint:
    def point(node: Any) -> Point:
        return Point(list(source(node["fitted"])), list(source(node["state"])))

    (theta, state), stopping = point(node["iterate"]), node["early_stopping"]
    stepped = State(theta, list(source(node["optimizer"]["arrays"])))
    average = node["average"] and point(node["average"])
    iterate = Iterate(stepped, state, average, **source.fields(node, _COUNTS))
    record = stopping and Record(point(stopping["best"]), **source.fields(stopping, _LOSSES))
    progress = Progress(iterate, record, source(node["rounds"]), source(node["last_cost"]))
    return Checkpoint(progress, source(node["optimizer"]["names"]), node["in_epochs"])
