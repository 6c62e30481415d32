"""Every fold's posterior."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxml as jm
from bench.sweep.case import Case

FOLDS, CHAINS, DRAWS = 10, 4, 500


def correlated(n=3000, d=25):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) + 0.8 * rng.normal(size=(n, 1))
    x[:, 0] = 1
    y = rng.logistic(size=n) < 0.3 * x @ rng.normal(size=d)
    return x.astype("f4"), y.astype("f4"), np.arange(n) % FOLDS


def at_once(x, y, ids):
    model = jm.models.logistic(1.0, standardize=False, intercept=False)
    options = {"posterior": "mcmc", "chains": CHAINS, "draws": DRAWS, "key": jax.random.key(0)}
    return jm.cross_validate(model, x, y, ids, **options).elpd


def refits(x, y, ids):
    import numpyro
    from numpyro import distributions, infer

    def model(x, y):
        coef = numpyro.sample("coef", distributions.Normal(jnp.zeros(x.shape[1])).to_event(1))
        numpyro.sample("y", distributions.Bernoulli(logits=x @ coef), obs=y)

    sizes = {"num_warmup": DRAWS, "num_samples": DRAWS, "num_chains": CHAINS}
    options = {"chain_method": "vectorized", "jit_model_args": True, "progress_bar": False}
    mcmc, elpd = infer.MCMC(infer.NUTS(model), **sizes, **options), 0.0
    for fold in range(FOLDS):
        held = ids == fold
        mcmc.run(jax.random.key(fold), x[~held], y[~held])
        logs = infer.log_likelihood(model, mcmc.get_samples(), x[held], y[held])["y"]
        elpd += (jax.nn.logsumexp(logs, axis=0) - np.log(len(logs))).sum()
    return elpd


NEEDS = "numpyro", "blackjax", "arviz_stats"
CASES = {"posterior-folds": Case(correlated, at_once, refits, "NumPyro", 5, 1e-3, NEEDS)}
