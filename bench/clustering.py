"""Times k-means and the Gaussian mixture beside scikit-learn: `python -m bench.clustering`."""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np

ROWS, COLUMNS, K, RESTARTS = 100_000, 20, 10, 10
SEEDS = [1, 2, 3, 4, 5]
SPREADS = {"separated": 3.0, "overlapping": 0.7}
TARGETS = {"kmeans": 1, "mixture": 2}
# scikit-learn's algorithm and its BLAS threads. Its fastest setting is the one that counts.
SETTINGS = {"kmeans": ["lloyd:1", "elkan:1"], "mixture": ["em:1", "em:0"]}


def simulate(spread, dtype):
    """Clusters of unequal sizes, each with a covariance of its own."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(ROWS, rng.dirichlet(np.full(K, 5.0)))
    parts = []
    for size in sizes:
        mixing = np.eye(COLUMNS) + rng.normal(size=(COLUMNS, COLUMNS)) / (2 * np.sqrt(COLUMNS))
        parts.append(rng.normal(size=(size, COLUMNS)) @ mixing + spread * rng.normal(size=COLUMNS))
    return rng.permutation(np.concatenate(parts)).astype(dtype)


def ours(model, x, seed):
    import jax

    import jaxml as jm

    make = jm.models.kmeans if model == "kmeans" else jm.models.gaussian_mixture
    fit = jm.fit(make(K, restarts=RESTARTS), x, key=jax.random.key(seed))
    return lambda: fit.objective / ROWS


def theirs(model, x, seed, setting):
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    algorithm, threads = setting.split(":")
    with threadpool_limits(int(threads) or None, "blas"):
        if model == "kmeans":
            fit = KMeans(K, n_init=RESTARTS, algorithm=algorithm, random_state=seed).fit(x)
            return lambda: fit.inertia_ / ROWS
        fit = GaussianMixture(K, n_init=RESTARTS, random_state=seed).fit(x)
        return lambda: -fit.score(x)


def measure(model, data, dtype, contender):
    """Times a first call, then one for each of `SEEDS`, since some starts take far longer."""
    x, seconds, objectives = simulate(SPREADS[data], dtype), [], []
    __import__("jaxml.fitting" if contender == "jaxml" else "sklearn.mixture")
    for seed in [0] * (contender == "jaxml") + SEEDS:
        start = time.perf_counter()
        score = ours(model, x, seed) if contender == "jaxml" else theirs(model, x, seed, contender)
        seconds.append(time.perf_counter() - start)
        objectives.append(float(score()))
    later, objective = (statistics.mean(each[-len(SEEDS) :]) for each in (seconds, objectives))
    return {
        "first": seconds[0],
        "later": later,
        "slowest": max(seconds[1:]),
        "objective": objective,
    }


def compare(model, data, dtype):
    results = {}
    for contender in ["jaxml", *SETTINGS[model]]:
        command = [sys.executable, "-m", "bench.clustering", "--one", model, data, dtype, contender]
        results[contender] = json.loads(subprocess.check_output(command, text=True))
    own = results.pop("jaxml")
    setting, peer = min(results.items(), key=lambda item: item[1]["later"])
    ratio, excess = peer["later"] / own["later"], own["objective"] / peer["objective"] - 1
    verdict = "met" if ratio >= TARGETS[model] and excess < 2e-5 else "MISSED"
    print(
        f"{model}, {data}, {dtype}: jaxml {own['later']:.2f} s "
        f"(slowest {own['slowest']:.2f} s, first call {own['first']:.2f} s), "
        f"scikit-learn {peer['later']:.2f} s ({setting}); {ratio:.2f}x, objective {excess:+.0e} "
        f"(target {TARGETS[model]}x: {verdict})",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.clustering", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--data", nargs="+", choices=list(SPREADS), default=list(SPREADS))
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one)))
    else:
        for model in options.model:
            for data in options.data:
                compare(model, data, options.dtype)
