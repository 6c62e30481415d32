"""Times entry points beside their peers. The worst ratio comes first."""

import argparse
import gc
import importlib
import json
import statistics
import warnings

import jax
import numpy as np

import jaxml as jm
from bench.measure import in_a_process
from bench.sweep import (
    composed,
    likelihoods,
    mixed,
    posteriors,
    reports,
    tables,
    targets,
    unsupervised,
)
from bench.tasks import Timed, timed

_MODULES = likelihoods, composed, unsupervised, targets, tables, posteriors, mixed, reports
CASES = {name: case for module in _MODULES for name, case in module.CASES.items()}
SIDES = "jaxml", "peer"


def one(name, side):
    """A side's first and later call, in this process."""
    warnings.simplefilter("ignore")
    case = CASES[name]
    for module in case.needs:
        importlib.import_module(module)
    data = case.data()
    jax.block_until_ready((jax.random.key(0), jm.fit, jm.cross_validate, jm.laplace))
    gc.collect()

    def run():
        result = getattr(case, side)(*data)
        return result if isinstance(result, Timed) else np.asarray(result, float).ravel()

    result, first = timed(run)
    later = timed(run).seconds if first < 20 else first
    return {"first": first, "later": later, "result": result.tolist()}


def compared(name, repeats):
    """The sides take turns, so that they meet the same noise."""
    turns = [
        [in_a_process("bench.sweep", name, "--side", s) for s in SIDES] for _ in range(repeats)
    ]
    own, peer = (
        {key: statistics.median(run[key] for run in runs) for key in ("first", "later")}
        for runs in zip(*turns, strict=True)
    )
    ours, theirs = (np.array(run["result"]) for run in turns[0])
    gap, case = np.abs(ours - theirs).max() / np.abs(theirs).max(), CASES[name]
    ratio = peer["first"] / own["first"]
    verdict = (
        "" if case.target is None else f"{case.target:.2g}x" + ", missed" * (ratio < case.target)
    )
    verdict += "" if gap <= case.tolerance else f" (the results differ by {gap:.1g})"
    times = [f"{each['first']:.3g} / {each['later']:.3g}" for each in (own, peer)]
    return (
        ratio,
        f"| `{name}` | {times[0]} | {case.peer_name} | {times[1]} | {ratio:.2f}x | {verdict} |",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"the beginnings of any of {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes for each side")
    parser.add_argument("--side", choices=SIDES, help="time one side of one case, as JSON")
    options = parser.parse_args()
    if options.side:
        print(json.dumps(one(options.cases[0], options.side)))
    else:
        names = [name for name in CASES if name.startswith(tuple(options.cases or [""]))]
        names = [name for name in names if CASES[name].installed()]
        print("| case | first / later call | peer | its calls | first-call speed-up | target |")
        print("|---" * 6 + "|")
        for _, line in sorted(compared(name, options.repeats) for name in names):
            print(line)
