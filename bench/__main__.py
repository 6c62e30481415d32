"""Times jaxml beside its peers, on whatever backend JAX finds."""

import argparse
import json
import sys
from pathlib import Path

from bench import report
from bench.contenders import PATHS, PEERS
from bench.measure import in_a_process, peer_in_a_process
from bench.workloads import KNOWN, WORKLOADS


def run(name, peers, machine):
    workload, results = KNOWN[name], {}
    report.heading(name)
    for path in PATHS[: workload.paths]:
        results[path] = in_a_process("bench.measure", name, path)
        report.own(path, results[path], machine)
    reference, *_ = [result.pop("reference") for result in results.values()]
    for peer in (peer for peer in workload.peers if peer in peers):
        if not PEERS[peer].installed():
            print(f"  {peer}: not installed, skipped")
            continue
        results[peer] = peer_in_a_process(name, peer, reference)
        report.line(peer, results[peer], f"tolerance {results[peer]['tol']:g}")
    report.speed_ups(workload, results)
    report.memory(workload, results)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(KNOWN)}")
    parser.add_argument(
        "--peer", action="append", help='run only peers with this in their name; "none" runs none'
    )
    parser.add_argument("--out", type=Path, help="a folder for results.json and results.png")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(KNOWN):
        parser.error(f"unknown workloads: {sorted(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    machine = in_a_process("bench.machine")
    print(
        f"{report.caption(machine)}; "
        f"peaks {machine['flops'] / 1e9:.0f} GFLOP/s and {machine['bytes'] / 1e9:.0f} GB/s"
    )
    names = options.workloads or (WORKLOADS if machine["backend"] == "cpu" else KNOWN)
    peers = [peer for peer in PEERS if any(word in peer for word in options.peer or [""])]
    results = {}
    for name in names:
        if missing := KNOWN[name].missing():
            print(f"{name}: {' and '.join(missing)} not installed, skipped")
        else:
            results[name] = run(name, peers, machine)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.json").write_text(
            json.dumps({"machine": machine, "results": results}, indent=1)
        )
        report.plot(machine, results, options.out / "results.png")
