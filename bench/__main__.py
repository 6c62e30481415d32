"""Times jaxml beside its peers, on whatever backend JAX finds."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from bench import report
from bench.contenders import PEERS
from bench.workloads import LARGE, WORKLOADS

KNOWN = WORKLOADS | LARGE


def in_a_process(*arguments, given=None, one_thread=False):
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"] * one_thread, "1")
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        input=json.dumps(given),
        env=os.environ | threads,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def run(name, only, machine):
    print(name)
    results = {"jaxml": in_a_process("bench.measure", name, "jaxml")}
    report.own(results["jaxml"], machine)
    reference = results["jaxml"].pop("reference")
    for peer in KNOWN[name].peers:
        if only and not any(word in peer for word in only):
            continue
        if not PEERS[peer].installed():
            print(f"  {peer}: not installed, skipped")
            continue
        results[peer] = in_a_process(
            "bench.measure", name, peer, given=reference, one_thread=PEERS[peer].processes
        )
        report.line(peer, results[peer], f"tolerance {results[peer]['tol']:g}")
    report.speed_ups(KNOWN[name], results)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(KNOWN)}")
    parser.add_argument("--peer", action="append", help="run only peers with this in their name")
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
    results = {name: run(name, options.peer, machine) for name in names}
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.json").write_text(
            json.dumps({"machine": machine, "results": results}, indent=1)
        )
        report.plot(machine, results, options.out / "results.png")
