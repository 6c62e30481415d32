"""Times jaxml beside its peers: `python -m bench [workload ...]`."""

import argparse
import json
import os
import subprocess
import sys

from bench.contenders import PEERS
from bench.workloads import WORKLOADS


def measure(workload, contender, reference=None):
    single = contender in PEERS and PEERS[contender].processes
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"] * single, "1")
    done = subprocess.run(
        [sys.executable, "-m", "bench.measure", workload, contender],
        input=json.dumps(reference),
        env=os.environ | threads,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def show(name, result, extra=""):
    verdict = "ok" if result["accurate"] else "NOT ACCURATE"
    print(f"  {name:30}{result['later']:9.3f} s   error {result['error']:.0e} {verdict}{extra}")


def against(ratio, target):
    aim = (
        "" if target is None else f" (target {target:g}x: {'met' if ratio >= target else 'MISSED'})"
    )
    return f"{ratio:.2f}x{aim}"


def run(name, only):
    workload = WORKLOADS[name]
    print(name, flush=True)
    ours = measure(name, "jaxml")
    cost = ours["standardized"] / ours["later"] - 1
    show("jaxml", ours, f"   first call {ours['first']:.2f} s; standardize=True {cost:+.0%}")
    accurate = {}
    for peer in workload.peers:
        if only and not any(word in peer for word in only):
            continue
        if not PEERS[peer].installed():
            print(f"  {peer}: not installed, skipped")
            continue
        result = measure(name, peer, ours["reference"])
        show(peer, result, f"   tolerance {result['tol']:g}")
        if result["accurate"]:
            accurate[peer] = result["later"]
    if accurate and ours["accurate"]:
        fastest = {min(accurate, key=accurate.get): workload.target}
        targets = workload.target if isinstance(workload.target, dict) else fastest
        for peer in (peer for peer in targets if peer in accurate):
            later = against(accurate[peer] / ours["later"], targets[peer])
            first = against(accurate[peer] / ours["first"], workload.first_target)
            print(f"  speed-up over {peer} on {ours['device']}: {later}; first call {first}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument(
        "--peer", action="append", help="run only the peers with this in their name"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {sorted(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.workloads or WORKLOADS:
        run(name, options.peer)
