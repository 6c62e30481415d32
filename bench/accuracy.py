"""Float32 accuracy against mpmath, and cost, beside Optax and `jax.scipy.stats`.

Run as `python -m bench.accuracy`. The exit status is 1 if a target is missed.
"""

import argparse
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import optax
from jax.scipy import stats
from scipy import special

from jaxml import information, likelihoods, losses

COST_TARGET = 1.5


class Case(NamedTuple):
    """A function, its peer, its exact value for one row, and the rows to try."""

    name: str
    target: float
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    exact: Callable[..., Any]
    inputs: tuple[np.ndarray, ...]
    floor: float = 0.0


def log_uniform(rng: np.random.Generator, low: float, high: float, n: int) -> np.ndarray:
    """Every tenth value is `high`, where the formulas are under most strain."""
    return np.where(np.arange(n) % 10, np.exp(rng.uniform(np.log(low), np.log(high), n)), high)


def exact_cross_entropy(logits: list, label: Any) -> Any:
    return mp.log(mp.fsum(mp.exp(z - logits[int(label)]) for z in logits))


def exact_cross_entropy_gradient(logits: list, label: Any) -> list:
    total = mp.fsum(mp.exp(z) for z in logits)
    return [mp.exp(z) / total - (i == label) for i, z in enumerate(logits)]


def exact_kl(p: list, q: list) -> Any:
    mass_p, mass_q = mp.fsum(p), mp.fsum(q)
    return mp.fsum(a / mass_p * mp.log(a / b * mass_q / mass_p) for a, b in zip(p, q, strict=True))


def exact_binomial(y: Any, n: Any, z: Any) -> Any:
    return mp.log(mp.binomial(n, y)) + y * z - n * mp.log1p(mp.exp(z))


def exact_negative_binomial(y: Any, z: Any, r: Any) -> Any:
    choose = mp.loggamma(y + r) - mp.loggamma(r) - mp.loggamma(y + 1)
    return choose + r * mp.log(r) + y * z - (y + r) * mp.log(r + mp.exp(z))


def exact_gamma(y: Any, a: Any, rate: Any) -> Any:
    return a * mp.log(rate) + (a - 1) * mp.log(y) - rate * y - mp.loggamma(a)


def exact_t(y: Any, df: Any) -> Any:
    return -(df + 1) / 2 * mp.log1p(y * y / df) - mp.log(mp.sqrt(df) * mp.beta(df / 2, 0.5))


def loss_cases(rng: np.random.Generator, n: int) -> Iterator[Case]:
    logits, labels = rng.normal(size=(n, 5)), rng.integers(5, size=n)
    leader = np.where(rng.random(n) < 0.8, labels, rng.integers(5, size=n))
    logits[np.arange(n), leader] = logits.max(axis=1) + rng.uniform(0, 80, n)
    logits = np.maximum(logits, logits.max(axis=1, keepdims=True) - 80)
    for form, peer, given in (
        ("labels", optax.softmax_cross_entropy_with_integer_labels, lambda y: y),
        ("one-hot", optax.softmax_cross_entropy, lambda y: jax.nn.one_hot(y, 5)),
    ):
        both = [lambda z, y, f=f, given=given: f(z, given(y)) for f in (losses.cross_entropy, peer)]
        name, inputs = f"cross-entropy, {form}", (logits, labels)
        yield Case(name, 1e-5, *both, exact_cross_entropy, inputs)
        slopes = [jax.vmap(jax.grad(f)) for f in both]
        yield Case(f"{name}, gradient", 1e-5, *slopes, exact_cross_entropy_gradient, inputs)
    yield Case(
        "binary cross-entropy",
        1e-5,
        losses.binary_cross_entropy,
        optax.sigmoid_binary_cross_entropy,
        lambda z, y: mp.log1p(mp.exp(z)) - y * z,
        (rng.uniform(-80, 80, n), rng.integers(2, size=n)),
    )
    for gap in (1e-1, 1e-3, 1e-5):
        p = rng.dirichlet(np.ones(10), n)
        q = p * (1 + gap * rng.normal(size=p.shape))
        yield Case(
            f"KL, gap {gap:.0e}",
            1e-4,
            information.kl_divergence,
            lambda p, q: optax.losses.kl_divergence(jnp.log(q), p),
            exact_kl,
            (p, q / q.sum(axis=1, keepdims=True)),
        )


def likelihood_cases(rng: np.random.Generator, n: int) -> Iterator[Case]:
    def near(mean: Any, variance: Any) -> np.ndarray:
        return mean + rng.uniform(-3, 3, n) * np.sqrt(variance)

    def count(mean: Any, variance: Any, most: Any = np.inf) -> np.ndarray:
        return np.clip(near(mean, variance).round(), 0, most)

    mean = log_uniform(rng, 1e-2, 1e6, n)
    yield Case(
        "Poisson",
        1e-4,
        likelihoods.poisson,
        lambda y, z: stats.poisson.logpmf(y, jnp.exp(z)),
        lambda y, z: y * z - mp.exp(z) - mp.loggamma(y + 1),
        (count(mean, mean), np.log(mean)),
    )
    trials, logits = log_uniform(rng, 1, 1e6, n).round(), rng.normal(0, 4, n)
    p = special.expit(logits)
    yield Case(
        "binomial",
        1e-4,
        likelihoods.binomial,
        lambda y, n, z: stats.binom.logpmf(y, n, jax.nn.sigmoid(z)),
        exact_binomial,
        (count(trials * p, trials * p * (1 - p), trials), trials, logits),
    )
    r = rng.permutation(log_uniform(rng, 1e-2, 1e6, n))
    yield Case(
        "negative binomial",
        1e-4,
        likelihoods.negative_binomial,
        lambda y, z, r: stats.nbinom.logpmf(y, r, r / (r + jnp.exp(z))),
        exact_negative_binomial,
        (count(mean, mean + mean**2 / r), np.log(mean), r),
    )
    # A log-density can cross 0, where no relative error is meaningful: hence the floor.
    for name, low, rate, floor in (
        ("gamma, rate 1", 1, np.ones(n), 0.0),
        ("gamma, any rate*", 1e-2, log_uniform(rng, 1e-3, 1e3, n), 1.0),
    ):
        shape = log_uniform(rng, low, 1e6, n)
        yield Case(
            name,
            1e-4,
            likelihoods.gamma,
            lambda y, a, rate: stats.gamma.logpdf(y, a, scale=1 / rate),
            exact_gamma,
            (abs(near(shape, shape)) / rate, shape, rate),
            floor,
        )
    a, b = log_uniform(rng, 1, 1e6, n), rng.permutation(log_uniform(rng, 1, 1e6, n))
    share = a / (a + b)
    yield Case(
        "beta*",
        1e-4,
        likelihoods.beta,
        stats.beta.logpdf,
        lambda y, a, b: (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y) - mp.log(mp.beta(a, b)),
        (np.clip(near(share, share * (1 - share) / (a + b + 1)), 1e-7, 1 - 1e-7), a, b),
        1.0,
    )
    df = log_uniform(rng, 0.1, 1e6, n)
    yield Case(
        "Student t",
        1e-4,
        lambda y, df: likelihoods.student_t(y, 0.0, 1.0, df),
        stats.t.logpdf,
        exact_t,
        (near(0, df / np.maximum(df - 2, 0.01)), df),
    )


def accuracy_cases(n: int) -> list[Case]:
    rng = np.random.default_rng(0)
    cases = [*loss_cases(rng, n), *likelihood_cases(rng, n)]
    return [case._replace(inputs=tuple(map(single, case.inputs))) for case in cases]


def single(array: np.ndarray) -> np.ndarray:
    return array.astype("float32" if array.dtype.kind == "f" else "int32")


def exact_values(case: Case) -> np.ndarray:
    """mpmath's values at the inputs as rounded to float32."""
    precise = np.vectorize(lambda v: mp.mpf(float(v)), otypes=[object])
    with mp.workdps(60):
        rows = zip(*(precise(array).tolist() for array in case.inputs), strict=True)
        return np.array([case.exact(*row) for row in rows], float)


def largest_error(function: Callable[..., Any], case: Case, exact: np.ndarray) -> float:
    found = np.asarray(jax.jit(function)(*case.inputs), float)
    return np.max(abs(found - exact) / np.maximum(abs(exact), case.floor))


def print_accuracy(cases: list[Case]) -> bool:
    print("| function | target | jaxml | Optax or JAX | met |\n|---|---|---|---|---|")
    met = []
    for case in cases:
        exact = exact_values(case)
        ours, peer = (largest_error(f, case, exact) for f in (case.ours, case.peer))
        met.append(ours <= case.target)
        verdict = "yes" if met[-1] else "NO"
        print(f"| {case.name} | {case.target:.0e} | {ours:.1e} | {peer:.1e} | {verdict} |")
    print("\n* Relative to the larger of the value and 1.\n")
    for case in cases:
        if case.name.startswith("KL"):
            ours, peer = (np.mean(jax.jit(f)(*case.inputs) < 0) for f in (case.ours, case.peer))
            met.append(ours == 0)
            print(f"{case.name}: negative in {ours:.0%} of rows for jaxml, {peer:.0%} for Optax.")
    return all(met)


def seconds(
    functions: list[Callable[..., Any]], inputs: tuple, wrt: int, repeats: int
) -> np.ndarray:
    """The least time for each function's summed value and gradient, run in turn."""
    arrays = jax.device_put(inputs)
    steps = [jax.jit(jax.value_and_grad(lambda *a, f=f: f(*a).sum(), wrt)) for f in functions]
    times = np.empty((repeats, len(steps)))
    for repeat, i in np.ndindex(times.shape):
        start = time.perf_counter()
        jax.block_until_ready(steps[i](*arrays))
        times[repeat, i] = time.perf_counter() - start
    return times.min(axis=0)


def timed_losses(size: int) -> Iterator[tuple[str, Callable, Callable, tuple]]:
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, size))
    yield "squared_error", losses.squared_error, optax.squared_error, (a, b)
    table = a.reshape(-1, 10), b.reshape(-1, 10)
    yield "mse", losses.mse, lambda p, t: optax.squared_error(p, t).mean(-1), table
    yield "absolute_error†", losses.absolute_error, lambda p, t: jnp.abs(p - t), (a, b)
    yield "huber", losses.huber, optax.huber_loss, (a, b)
    yield (
        "pinball†",
        lambda p, t: losses.pinball(p, t, 0.9),
        lambda p, t: jnp.maximum(0.9 * (t - p), 0.1 * (p - t)),
        (a, b),
    )
    yield "hinge", losses.hinge, optax.hinge_loss, (a, np.sign(b))
    binary = losses.binary_cross_entropy, optax.sigmoid_binary_cross_entropy
    yield "binary_cross_entropy", *binary, (a, (b > 0) * 1.0)
    for classes in (10, 1000):
        z = a.reshape(-1, classes)
        labels, soft = rng.integers(classes, size=len(z)), rng.dirichlet(np.ones(classes), len(z))
        for name, ours, peer, target in (
            (
                "cross_entropy, labels",
                losses.cross_entropy,
                optax.softmax_cross_entropy_with_integer_labels,
                labels,
            ),
            (
                "cross_entropy, probabilities",
                losses.cross_entropy,
                optax.softmax_cross_entropy,
                soft,
            ),
            (
                "kl_divergence",
                losses.kl_divergence,
                lambda z, t: optax.losses.kl_divergence(jax.nn.log_softmax(z), t),
                soft,
            ),
        ):
            yield f"{name}, {classes} classes", ours, peer, (z, target)


def print_cost(cases: list[Case], size: int) -> bool:
    print("| function | jaxml, ms | Optax or JAX, ms | ratio | met |\n|---|---|---|---|---|")
    met = []

    def row(name: str, functions: list, inputs: tuple, wrt: int, is_loss: bool) -> None:
        ours, peer = 1e3 * seconds(functions, inputs, wrt, 100 if is_loss else 10)
        met.append(not is_loss or ours <= COST_TARGET * peer)
        verdict = ("yes" if met[-1] else "NO") if is_loss else "no target"
        print(f"| {name} | {ours:.2f} | {peer:.2f} | {ours / peer:.2f} | {verdict} |", flush=True)

    for name, ours, peer, inputs in timed_losses(size):
        row(f"losses.{name}", [ours, peer], tuple(map(single, inputs)), 0, True)
    wrt = {"KL, gap 1e-03": 1, "Poisson": 1, "binomial": 2, "negative binomial": 1}
    wrt |= {"gamma, rate 1": 2, "Student t": 0}
    for case in cases:
        if case.name in wrt:
            inputs = tuple(np.resize(a, (size // a[0].size, *a.shape[1:])) for a in case.inputs)
            row(case.name.split(",")[0], [case.ours, case.peer], inputs, wrt[case.name], False)
    print("\n† Optax has none, so the peer is the plain formula.")
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "cost"])
    parser.add_argument("--points", type=int, default=5000, help="inputs for each accuracy row")
    options = parser.parse_args()
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, Optax {optax.__version__}, {device}, {platform.machine()}")
    cases, met = accuracy_cases(options.points), True
    if options.only != "cost":
        print(f"\nLargest relative error in float32 over {options.points} inputs\n")
        met &= print_accuracy(cases)
    if options.only != "accuracy":
        print(f"\nValue and gradient of 1e6 elements; the losses' target is {COST_TARGET}x\n")
        met &= print_cost(cases, 10**6)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
