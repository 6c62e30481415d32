"""Prints benchmark results."""

from bench.contenders import ON_JAX, ON_NUMPY, PATHS


def caption(machine):
    device = f"{machine['devices']} x {machine['device']}"
    return f"{device} ({machine['processor']}); JAX {machine['versions']['jax']}"


def peaks(machine):
    flops = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in machine["flops"].items())
    print(f"{caption(machine)}\nGFLOP/s: {flops}; GB/s: {machine['bytes'] / 1e9:,.0f}")


def heading(name):
    print(f"{name:32}{'first call':>11}{'compiling':>11}{'later':>11}")


def line(name, result, extra):
    first, compiling = (f"{result[k]:.3f} s" if k in result else "" for k in ("first", "compiling"))
    verdict = "ok" if result["accurate"] else "NOT ACCURATE"
    print(
        f"  {name:30}{first:>11}{compiling:>11}{result['later']:9.3f} s   "
        f"error {result['error']:.0e} {verdict}   {extra}"
    )


def own(path, result):
    notes = [f"peak {result['peak']:.2f} GB"]
    if result["device_peak"]:
        notes.append(f"{result['device_peak']:.2f} GB on the device")
    notes += [f"{share:.0%} of the {name} peak" for name, share in result["shares"].items()]
    if "standardized" in result:
        notes.append(f"standardize=True {result['standardized'] / result['later'] - 1:+.0%}")
    line(path, result, ", ".join(notes))


def _verdict(target, met):
    return f" (target {target}: {'met' if met else 'MISSED'})"


def _speed_up(seconds, peers, target):
    """Over the fastest peer, or over each of those that have a target of their own."""
    targets = target if isinstance(target, dict) else {min(peers, key=peers.get): target}
    ratios = [(peer, peers[peer] / seconds, aim) for peer, aim in targets.items() if peer in peers]
    return "; ".join(
        f"{ratio:.2f}x {peer}" + (_verdict(f"{aim:.2g}x", ratio >= aim) if aim else "")
        for peer, ratio, aim in ratios
    )


def speed_ups(workload, results):
    """The targets are for NumPy data."""
    peers = {name: r["later"] for name, r in results.items() if r["accurate"] and name not in PATHS}
    for label, path, call, target in (
        ("first call", ON_NUMPY, "first", workload.first_target),
        ("later calls", ON_NUMPY, "later", workload.later_target),
        ("on JAX, first call", ON_JAX, "first", None),
        ("on JAX, later calls", ON_JAX, "later", None),
    ):
        ours = results.get(path)
        if peers and ours and ours["accurate"] and (text := _speed_up(ours[call], peers, target)):
            print(f"  {label}: {text}")


def on_h100(workload, results, machine):
    ours = results.get(ON_JAX)
    if workload.on_h100 and ours and "H100" in machine["device"]:
        for call, target in zip(("first", "later"), workload.on_h100, strict=True):
            verdict = _verdict(f"{target:g} s", ours[call] <= target)
            print(f"  on JAX, {call} call: {ours[call]:.3f} s{verdict}")


def measures(found):
    print("programs: " + ", ".join(f"{name} {size}" for name, size in found["programs"]))
    for name, (value, target) in found["measures"].items():
        print(f"  {name}: {_number(value)}{_verdict(_number(target), value <= target)}")


def _number(value):
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def table(found):
    """All the results in Markdown, with a row for each contender."""
    head = "workload", "contender", "first call, s", "later, s", "error", "peak GB"
    rows = [head, ["---"] * len(head)]
    for name, results in found["results"].items():
        for contender, result in results.items():
            seconds = (
                _number(result[call]) if call in result else "" for call in ("first", "later")
            )
            error = f"{result['error']:.0e}" + " (not accurate)" * (not result["accurate"])
            rows.append((name, contender, *seconds, error, f"{result['peak']:.2f}"))
    tables = [rows] if found["results"] else []
    if "measures" in found:
        pairs = found["measures"]["measures"].items()
        values = [(name, *map(_number, pair)) for name, pair in pairs]
        tables.append(
            [("the accelerator's way, on a CPU", "value", "target"), ["---"] * 3, *values]
        )
    lines = ("\n".join(f"| {' | '.join(row)} |" for row in rows) for rows in tables)
    return "\n\n".join([caption(found["machine"]), *lines]) + "\n"


def memory(workload, results):
    if (target := workload.memory_target) is None:
        return
    for name, result in results.items():
        verdict = _verdict(f"{target:g} GB", result["peak"] <= target) if name == ON_NUMPY else ""
        print(f"  peak memory of {name}: {result['peak']:.2f} GB{verdict}")


def scaling(series):
    for name, seconds in series.items():
        print(f"{name}: {', '.join(f'{count} in {s:.3f} s' for count, s in seconds.items())}")
