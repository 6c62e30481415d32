"""Times jaxml beside its peers, on whatever backend JAX finds."""

import argparse
import json
import sys
from pathlib import Path

from bench import report
from bench.contenders import PATHS, PEERS
from bench.draw import draw
from bench.measure import in_a_process, peer_in_a_process, reference_on_the_host
from bench.workloads import KNOWN, WORKLOADS

SCALING, MEASURES = "scaling", "measures"


def shares(result, machine):
    """Of the peaks that were measured on this machine."""
    if "flops" not in result:
        return {}
    return {
        "matmul": result["flops"] / result["later"] / machine["flops"][result["products"]],
        "bandwidth": result["bytes"] / result["later"] / machine["bytes"],
    }


def run(name, peers, machine, references):
    workload, results = KNOWN[name], {}
    if workload.make not in references:
        references[workload.make] = reference_on_the_host(name)
    reference = references[workload.make]
    report.heading(name)
    for path in PATHS[: workload.paths]:
        own = results[path] = in_a_process("bench.measure", name, path, given=reference)
        own["shares"] = shares(own, machine)
        report.own(path, own)
    for peer in (peer for peer in workload.peers if peer in peers):
        if not PEERS[peer].installed():
            print(f"  {peer}: not installed, skipped")
            continue
        results[peer] = peer_in_a_process(name, peer, reference)
        report.line(peer, results[peer], f"tolerance {results[peer]['tol']:g}")
    report.speed_ups(workload, results)
    report.on_h100(workload, results, machine)
    report.memory(workload, results)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of {', '.join([*KNOWN, SCALING, MEASURES])}"
    )
    parser.add_argument(
        "--peer", action="append", help='run only peers with this in their name; "none" runs none'
    )
    parser.add_argument("--out", type=Path, help="a folder for results.json, .md and .png")
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*KNOWN, SCALING, MEASURES}:
        parser.error(f"unknown workloads: {sorted(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    machine = in_a_process("bench.machine")
    report.peaks(machine)
    default = [*WORKLOADS, SCALING, MEASURES] if machine["backend"] == "cpu" else [*KNOWN, SCALING]
    peers = [peer for peer in PEERS if any(word in peer for word in options.peer or [""])]
    found, references = {"machine": machine, "results": {}, SCALING: {}}, {}
    for name in options.workloads or default:
        if name == SCALING:
            found[SCALING] = in_a_process("bench.parallel")
            report.scaling(found[SCALING])
        elif name == MEASURES:
            found[MEASURES] = in_a_process("bench.accelerator", JAX_PLATFORMS="cpu")
            report.measures(found[MEASURES])
        elif missing := KNOWN[name].missing():
            print(f"{name}: {' and '.join(missing)} not installed, skipped")
        elif KNOWN[name].dtype not in machine["flops"]:
            print(f"{name}: this device has no {KNOWN[name].dtype}, skipped")
        else:
            found["results"][name] = run(name, peers, machine, references)
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / "results.json").write_text(json.dumps(found, indent=1))
            (options.out / "results.md").write_text(report.table(found))
    if options.out and (found["results"] or found[SCALING]):
        draw([found], options.out / "results.png")
