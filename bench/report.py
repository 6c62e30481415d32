"""Prints and plots benchmark results."""

from bench.contenders import ON_JAX, ON_NUMPY, PATHS


def caption(machine):
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    return f"{machine['device']} ({machine['processor']}); {versions}"


def heading(name):
    print(f"{name:32}{'first call':>11}{'later':>11}")


def line(name, result, extra):
    first = f"{result['first']:.3f} s" if "first" in result else ""
    verdict = "ok" if result["accurate"] else "NOT ACCURATE"
    print(
        f"  {name:30}{first:>11}{result['later']:9.3f} s   "
        f"error {result['error']:.0e} {verdict}   {extra}"
    )


def own(path, result, machine):
    notes = [f"standardize=True {result['standardized'] / result['later'] - 1:+.0%}"]
    for key, name in ("flops", "matmul"), ("bytes", "bandwidth"):
        if key in result:
            notes.append(f"{result[key] / result['later'] / machine[key]:.0%} of the {name} peak")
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


def memory(workload, results):
    if (target := workload.memory_target) is None:
        return
    for name, result in results.items():
        verdict = _verdict(f"{target:g} GB", result["peak"] <= target) if name == ON_NUMPY else ""
        print(f"  peak memory of {name}: {result['peak']:.2f} GB{verdict}")


def plot(machine, results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.2 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()

    def draw(name, call, label, **style):
        rows = enumerate(times.get(name) for times in results.values())
        if places := [(result[call], row) for row, result in rows if result and result["accurate"]]:
            axes.scatter(*zip(*places, strict=True), label=label, **style)

    for name, marker, colour in (ON_NUMPY, "o", "black"), (ON_JAX, "s", "grey"):
        draw(name, "first", f"{name}, first call", marker=marker, color=colour)
        draw(name, "later", f"{name}, later", marker=marker, edgecolor=colour, facecolor="none")
    peers = sorted({name for times in results.values() for name in times} - set(PATHS))
    for i, name in enumerate(peers):
        # Matplotlib cycles through ten colours.
        draw(name, "later", name, marker="x" if i < 10 else "+", color=f"C{i}")
    axes.set(xscale="log", xlabel="seconds", ylim=(len(results) - 0.5, -0.5))
    axes.set_yticks(range(len(results)), list(results))
    axes.set_title(caption(machine), fontsize=9)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    figure.savefig(path, dpi=150)
