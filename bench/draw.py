"""Draws results side by side: `python -m bench.draw one.json other.json --out both.png`."""

import argparse
import json
from pathlib import Path

from bench.contenders import ON_JAX, ON_NUMPY, PATHS
from bench.report import caption


def _times(axes, results, names, peers):
    def draw(name, call, label, **style):
        rows = enumerate(results.get(workload, {}).get(name) for workload in names)
        if places := [(result[call], row) for row, result in rows if result and result["accurate"]]:
            axes.scatter(*zip(*places, strict=True), label=label, **style)

    for name, marker, colour in (ON_NUMPY, "o", "black"), (ON_JAX, "s", "grey"):
        draw(name, "first", f"{name}, first call", marker=marker, color=colour)
        draw(name, "later", f"{name}, later", marker=marker, edgecolor=colour, facecolor="none")
    for i, name in enumerate(peers):
        # Matplotlib cycles through ten colours.
        draw(name, "later", name, marker="x" if i < 10 else "+", color=f"C{i}")
    axes.set(xscale="log", xlabel="seconds", ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(range(len(names)), names)
    axes.grid(alpha=0.3)


def _workloads(figure, runs):
    names = list(dict.fromkeys(name for run in runs for name in run["results"]))
    peers = sorted({n for run in runs for each in run["results"].values() for n in each} - {*PATHS})
    panels = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
    for number, (axes, run) in enumerate(zip(panels, runs, strict=True), 1):
        _times(axes, run["results"], names, peers)
        axes.set_title(f"{number}: {caption(run['machine'])}", fontsize=8, parse_math=False)
    marks = {mark.get_label(): mark for axes in panels for mark in axes.collections}
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=3, fontsize=8)


def _scaling(figure, runs):
    names = list(dict.fromkeys(name for run in runs for name in run["scaling"]))
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for place, run in enumerate(runs):
            if seconds := run["scaling"].get(name):
                label = f"{place + 1}: {run['machine']['device']}"
                axes.loglog([*map(int, seconds)], seconds.values(), f"o-C{place}", label=label)
        counts = sorted({int(count) for run in runs for count in run["scaling"].get(name, ())})
        axes.set_xticks(counts, map(str, counts))
        axes.set_xticks([], minor=True)
        axes.set(xlabel=name, ylabel="seconds")
        axes.legend(fontsize=8)


def draw(runs, path):
    """A panel of workloads for each run, above a panel for each kind of scaling."""
    from matplotlib.figure import Figure

    rows = len({name for run in runs for name in run["results"]})
    parts = {_workloads: 2.2 + 0.35 * rows} if rows else {}
    parts |= {_scaling: 3} if any(run["scaling"] for run in runs) else {}
    figure = Figure(figsize=(max(10, 2 + 5 * len(runs)), sum(parts.values())), layout="constrained")
    boxes = figure.subfigures(len(parts), squeeze=False, height_ratios=[*parts.values()])[:, 0]
    for part, box in zip(parts, boxes, strict=True):
        part(box, runs)
    figure.savefig(path, dpi=150)


def _read(name):
    try:
        found = json.loads(Path(name).read_text())
        return {part: found[part] for part in ("machine", "results", "scaling")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{name} is no results.json: {error}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.draw", description=__doc__)
    parser.add_argument("files", nargs="+", type=_read, help="results.json, of python -m bench")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    draw(options.files, options.out)
