"""Prints and plots benchmark results."""


def caption(machine):
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    return f"{machine['device']} ({machine['processor']}); {versions}"


def line(name, result, extra):
    verdict = "ok" if result["accurate"] else "NOT ACCURATE"
    print(f"  {name:30}{result['later']:9.3f} s   error {result['error']:.0e} {verdict}   {extra}")


def own(result, machine):
    cost = result["standardized"] / result["later"] - 1
    line("jaxml", result, f"standardize=True {cost:+.0%}")
    flops, data = (result[key] / result["later"] / machine[key] for key in ("flops", "bytes"))
    print(
        f"    first call {result['first']:.2f} s, of which {result['first'] - result['later']:.2f}"
        f" s compiling; {flops:.0%} of the matmul peak, {data:.0%} of the bandwidth peak"
    )


def _against(ratio, target):
    verdict = "" if target is None else "met" if ratio >= target else "MISSED"
    return f"{ratio:.2f}x" + (f" (target {target:g}x: {verdict})" if verdict else "")


def speed_ups(workload, results):
    ours = results["jaxml"]
    times = {name: r["later"] for name, r in results.items() if r["accurate"] and r is not ours}
    if not times or not ours["accurate"]:
        return
    fastest = {min(times, key=times.get): workload.target}
    targets = workload.target if isinstance(workload.target, dict) else fastest
    for peer in (peer for peer in targets if peer in times):
        later = _against(times[peer] / ours["later"], targets[peer])
        first = _against(times[peer] / ours["first"], workload.first_target)
        print(f"  speed-up over {peer}: {later}; first call {first}")


def plot(machine, results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.8 + 0.35 * len(results)), layout="constrained")
    axes, points = figure.subplots(), {}
    for row, times in enumerate(results.values()):
        points.setdefault("jaxml, first call", []).append((times["jaxml"]["first"], row))
        for name, result in times.items():
            if result["accurate"]:
                points.setdefault(name, []).append((result["later"], row))
    for name, places in points.items():
        axes.scatter(*zip(*places, strict=True), label=name, marker="o" if "jaxml" in name else "x")
    axes.set(xscale="log", xlabel="seconds", ylim=(len(results) - 0.5, -0.5))
    axes.set_yticks(range(len(results)), list(results))
    axes.set_title(caption(machine), fontsize=9)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    figure.savefig(path, dpi=150)
