"""`descent` against loops written from Optax's documentation."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxml as jm
from jaxml import losses, models, solvers

KEY, STEPS = jax.random.key(0), 7
_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(12, 3)), _rng.normal(size=12)
START = {"b": _rng.normal(size=2), "w": _rng.normal(size=(3, 2))}
ONLY_W = {"b": False, "w": True}
SGD, ADAM = optax.sgd(0.1), optax.adam(0.1)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.05))


def predict(params, row):
    return jnp.tanh(row @ params["w"]) @ params["b"]


def cost(params, x=X, y=Y):
    return jnp.mean((predict(params, x) - y) ** 2)


def network(optimizer, log_prior=None, **options):
    solver = solvers.descent(optimizer, **({"steps": STEPS} | options))
    return models.custom(
        lambda key: START, predict, losses.squared_error, log_prior=log_prior, solver=solver
    )


def by_hand(optimizer, *asks, x=X, y=Y, steps=STEPS, fill=lambda part, params: part):
    """The usual loop, with what else the optimiser `asks` for. Gives the parameters and state."""

    @jax.jit
    def step(params, state):
        at = params.fast if "lookahead" in asks else params
        value, grads = jax.value_and_grad(cost)(at, x, y)

        def fun(part):
            return cost(fill(part, at), x, y)

        extra = {"value": value, "grad": grads, "value_fn": fun, "obj_fn": fun}
        extra["grad_fn"] = jax.grad(lambda part, _: fun(part))
        if "rows" in asks:
            grads = jax.vmap(jax.grad(cost), (None, 0, 0))(at, x, y)
        extra = {name: extra[name] for name in asks if name in extra}
        change, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, change), state

    with jax.enable_x64(True):
        x, y, params = jax.device_put((x, y, START))
        state = optimizer.init(params)
        params = optax.LookaheadParams.init_synced(params) if "lookahead" in asks else params
        for _ in range(steps):
            params, state = step(params, state)
        return jax.device_get(params), state


def last(*asks, **options):
    return lambda optimizer: by_hand(optimizer, *asks, **options)[0]


def slow(*asks):
    return lambda optimizer: by_hand(optimizer, "lookahead", *asks)[0].slow


def averaged(*asks, find=lambda state: state):
    def run(optimizer):
        params, state = by_hand(optimizer, *asks)
        return contrib.schedule_free_eval_params(jax.device_get(find(state)), params)

    return run


def averaged_w(optimizer):
    params, state = by_hand(optimizer)
    inner = jax.device_get(state.inner_states[True].inner_state)
    return params | {"w": (params["w"] - (1 - inner.b1) * inner.z["w"]) / inner.b1}


def dpsgd(rate=0.1, noise=0.7):
    return contrib.dpsgd(rate, 0.8, noise, 3, momentum=0.5)


def total_so_far():
    """A user's own, whose state starts as an integer."""

    def update(grads, total, params):
        total = total + optax.tree.norm(grads)
        return optax.tree.scale(-0.1 / total, grads), total

    return optax.GradientTransformation(lambda params: 0, update)


SEARCH = last("value", "grad", "value_fn")
FREE = contrib.schedule_free_sgd(0.1)
CASES = {
    "line search": (optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)), SEARCH),
    "value, in MultiSteps": (optax.MultiSteps(optax.polyak_sgd(), 2), last("value")),
    "noise": (optax.noisy_sgd(0.1, key=5), last()),
    "dpsgd": (dpsgd(), last("rows")),
    "dpsgd in lookahead": (optax.lookahead(dpsgd(), 3, 0.5), slow("rows")),
    "lookahead in chain": (optax.chain(optax.clip(0.3), optax.lookahead(ADAM, 3, 0.5)), slow()),
    # The seventh step is an adversarial one.
    "sam": (contrib.sam(ADAM, ASCENT), last(steps=6)),
    "opaque sam": (contrib.sam(ADAM, ASCENT, 3, opaque_mode=True), last("grad_fn")),
    "masked sophia": (
        optax.selective_transform(
            contrib.sophia(0.1, gamma=9, update_interval=2), freeze_mask={"b": True, "w": False}
        ),
        last("obj_fn", fill=lambda part, params: params | {"w": part["w"]}),
    ),
    "injected schedule_free": (
        optax.inject_hyperparams(contrib.schedule_free_sgd)(0.1),
        averaged(find=lambda state: state.inner_state),
    ),
    "flat schedule_free": (optax.flatten(FREE), lambda _: averaged()(FREE)),
    "schedule_free for some": (optax.partition({True: FREE, False: ADAM}, ONLY_W), averaged_w),
    "monitor": (optax.chain(optax.monitor({"norm": optax.tree.norm}), SGD), last()),
    "state that starts as 0": (total_so_far(), last()),
}


@pytest.mark.parametrize("name", CASES)
def test_each_protocol_equals_its_loop(name):
    optimizer, loop = CASES[name]
    fit = jm.fit(network(optimizer), X, Y)
    expected = loop(optimizer)
    chex.assert_trees_all_close(fit.params, expected, rtol=1e-9)
    assert_allclose(fit.objective, ((np.tanh(X @ expected["w"]) @ expected["b"] - Y) ** 2).sum())


# Each name was read in Optax's source. One that asks more of the loop needs a `Protocol`.
PLAIN = """
acprop adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan adaptive_grad_clip
add_decayed_weights ademamix adopt amsgrad centralize clip clip_by_block_rms clip_by_global_norm
cocob dadapt_adamw dog dowg ema freeze fromage galore identity keep_params_nonnegative lamb lars
lion madgrad measure_with_ema muon nadam nadamw normalize normalize_by_update_norm novograd
optimistic_adam optimistic_adam_v2 optimistic_gradient_descent prodigy radam rmsprop rprop scale
scale_by_acprop scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan scale_by_ademamix
scale_by_adopt scale_by_amsgrad scale_by_belief scale_by_cocob scale_by_distance_over_gradients
scale_by_factored_rms scale_by_galore scale_by_lbfgs scale_by_learning_rate scale_by_lion
scale_by_madgrad scale_by_muon scale_by_novograd scale_by_optimistic_gradient
scale_by_param_block_norm scale_by_param_block_rms scale_by_radam scale_by_rms scale_by_rprop
scale_by_rss scale_by_schedule scale_by_sign scale_by_simplified_ademamix scale_by_sm3
scale_by_stddev scale_by_trust_ratio scale_by_yogi set_to_zero sgd sign_sgd signum
simplified_ademamix sm3 snapshot stateless stateless_with_tree_map trace yogi zero_nans
"""
WRAPPERS = """
apply_if_finite chain conditionally_mask conditionally_transform flatten inject_hyperparams
inject_stateful_hyperparams masked multi_transform named_chain partition selective_transform
split_real_and_imaginary with_extra_args_support
"""
OF_THE_COST = """
lbfgs momo momo_adam polyak_sgd reduce_on_plateau scale_by_backtracking_linesearch scale_by_polyak
scale_by_zoom_linesearch
"""
WITH_A_PROTOCOL = """
MultiSteps add_noise apply_every differentially_private_aggregate dpsgd
hutchinson_estimator_diag_hessian lookahead mechanize monitor noisy_sgd sam schedule_free
schedule_free_adamw schedule_free_sgd sophia
"""


def test_every_optimiser_of_optax_is_classified():
    def makes_one(thing):
        thing = getattr(thing, "func", thing)
        if inspect.isclass(thing):
            return hasattr(thing, "gradient_transformation")
        return inspect.isfunction(thing) and "GradientTransformation" in inspect.getsource(thing)

    found = {
        name
        for module in (optax, contrib)
        for name, thing in vars(module).items()
        if makes_one(thing) and not name.startswith("_")
    }
    found -= {"apply_updates", "init_empty_state"}
    assert found - set((PLAIN + WRAPPERS + OF_THE_COST + WITH_A_PROTOCOL).split()) == set()
    assert len(found) > 100


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.MultiSteps(dpsgd(), 2), "dpsgd.* no meaning inside MultiSteps"),
        (optax.chain(optax.clip_by_global_norm(1), dpsgd()), "dpsgd.* must come first"),
        (optax.flatten(dpsgd()), "dpsgd"),
        (optax.masked(optax.lookahead(SGD, 2, 0.5), ONLY_W), "lookahead"),
        (optax.lookahead(optax.polyak_sgd(), 2, 0.5), "lookahead.*polyak"),
        (contrib.mechanize(FREE), "schedule_free has no meaning inside mechanize"),
        (optax.masked(optax.flatten(FREE), ONLY_W), "schedule_free"),
        (optax.chain(contrib.sam(SGD, ASCENT), contrib.reduce_on_plateau()), "sam.*plateau"),
    ],
)
def test_what_cannot_work_is_refused_by_name(optimizer, name):
    with pytest.raises(ValueError, match=name):
        jm.fit(network(optimizer), X, Y)


def test_dpsgd_refuses_rows_that_are_coupled():
    solver = solvers.descent(dpsgd(), steps=1)
    model = models.coupled(lambda key: START, predict, lambda z, y, mask: z * z[0], solver=solver)
    with pytest.raises(ValueError, match=r"dpsgd.*couples rows"):
        jm.fit(model, X, Y)


def test_dpsgd_takes_a_weight_as_so_many_rows():
    weight = np.arange(12) % 4
    fit = jm.fit(network(dpsgd()), np.where(weight[:, None], X, 1e200), Y, weight=weight)
    expected = by_hand(dpsgd(), "rows", x=X.repeat(weight, 0), y=Y.repeat(weight))[0]
    chex.assert_trees_all_close(fit.params, expected, rtol=1e-9)


def test_dpsgd_clips_neither_the_prior_nor_a_short_batch_differently():
    # Every row's gradient is clipped to 0.8, so only the noise and the prior can tell steps apart.
    def run(noise, log_prior=None):
        solver = solvers.descent(contrib.dpsgd(1.0, 0.8, noise, 3), epochs=1, batch_size=5)
        model = models.custom(
            lambda key: 1.0,
            lambda p, row: p,
            lambda z, y: 9 * z,
            log_prior=log_prior,
            solver=solver,
        )
        return np.array(
            [jm.fit(model, X, Y, weight=np.arange(12) < n, key=KEY).params for n in (2, 4, 5, 12)]
        )

    steps = np.array([1, 1, 1, 3])
    assert_allclose(run(0.0), 1 - 0.8 * steps)
    noise = (run(0.5) - run(0.0))[:3] * [2, 4, 5]
    assert_allclose(noise, noise[0])
    assert abs(noise[0]) > 1e-3
    assert_allclose(run(0.0, lambda p: -60 * p), 1 - (0.8 + 60 / np.array([2, 4, 5, 12])) * steps)


def test_a_grid_of_private_fits_has_fresh_noise_for_each_seed(compilations):
    def run(rates):
        return jm.cross_validate(
            lambda rate: network(dpsgd(rate)),
            X,
            Y,
            np.arange(12) % 2,
            grid={"rate": rates},
            seeds=2,
            keep="fits",
        ).fits

    fits = run([0.1, 0.2])
    expected = by_hand(dpsgd(0.2), "rows", x=X[1::2], y=Y[1::2])[0]
    chex.assert_trees_all_close(fits[1, 0, 0].params, expected, rtol=1e-9)
    assert not np.allclose(fits[1, 0, 1].params["w"], expected["w"], 1e-3)
    compilations.clear()
    run([0.05, 0.15])
    assert compilations == []


def test_early_stopping_judges_the_slow_parameters_and_waits_for_them():
    solver = solvers.descent(optax.lookahead(SGD, 5, 0.5), steps=12, holdout=0.25, patience=2)
    model = models.custom(lambda key: 0.0, lambda p, row: p, losses.squared_error, solver=solver)
    fit = jm.fit(model, X, np.ones(12), key=KEY)
    gaps = ((1 + 0.8**5) / 2) ** (np.arange(1, 13) // 5)
    assert_allclose(fit.validation, gaps**2)
    assert_allclose(fit.params, 1 - gaps[-1])


def test_derivatives_through_the_steps_of_second_order():
    def end(rate):
        optimizer = contrib.schedule_free(dpsgd(rate), rate)
        return jm.fit(network(optimizer, steps=3), X, Y).params["b"][0]

    low, middle, high = (end(0.1 + step) for step in (-1e-4, 0, 1e-4))
    with jax.enable_x64(True):
        first, second = jax.jvp(jax.grad(end), (0.1,), (1.0,))
    assert_allclose([first, second], [(high - low) / 2e-4, (high - 2 * middle + low) / 1e-8], 1e-4)


def test_the_derivative_of_lbfgs_includes_the_length_of_its_first_step():
    def end(target):
        solver = solvers.descent(optax.lbfgs(0.5, linesearch=None), steps=1)
        return jm.minimize(lambda v: (v - target) ** 2, 0.0, solver).params

    # The step has length 0.5, however far the target is.
    with jax.enable_x64(True):
        assert_allclose(jax.jvp(end, (3.0,), (1.0,)), [0.5, 0], atol=1e-12)
