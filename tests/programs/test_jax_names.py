"""The names of JAX's operations and their parameters that `_programs` compares as text.

If JAX renames one, the comparison would quietly never be true again.
"""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxml import _programs
from jaxml._programs import jaxprs


def with_jvp(x):
    function = jax.custom_jvp(jnp.sin)
    function.defjvp(lambda primals, tangents: (jnp.sin(*primals), *tangents))
    return function(x)


def with_vjp(x):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), None), lambda _, change: (change,))
    return function(x)


def key():
    return jax.random.key(0)


# Each name, a function of floats and integers that uses it, and the parameters that are read.
OPERATIONS = {
    "abs": (lambda x, i: abs(i), ""),
    "add": (lambda x, i: i + i, ""),
    "broadcast_in_dim": (lambda x, i: i[:, None], "shape broadcast_dimensions"),
    "concatenate": (lambda x, i: jnp.concatenate([i, i]), "dimension"),
    "cond": (lambda x, i: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x), ""),
    "convert_element_type": (lambda x, i: i.astype("int8"), "new_dtype"),
    "cumprod": (lambda x, i: i.cumprod(), ""),
    "cumsum": (lambda x, i: i.cumsum(), ""),
    "custom_jvp_call": (lambda x, i: with_jvp(x), "call_jaxpr num_consts"),
    "custom_vjp_call": (lambda x, i: with_vjp(x), "call_jaxpr num_consts"),
    "dot_general": (lambda x, i: i @ i, "preferred_element_type"),
    "dynamic_slice": (lambda x, i: lax.dynamic_slice(x, [i[0]], [1]), "slice_sizes"),
    "dynamic_update_slice": (lambda x, i: lax.dynamic_update_slice(x, x[:1], [i[0]]), ""),
    "eq": (lambda x, i: i**i, ""),
    "gather": (lambda x, i: x[i], "mode fill_value dimension_numbers slice_sizes"),
    "integer_pow": (lambda x, i: i**3, ""),
    "iota": (lambda x, i: jnp.arange(3), "shape dimension"),
    "jit": (lambda x, i: jax.jit(jnp.sin)(x), "jaxpr name"),
    "lt": (lambda x, i: x[i], ""),
    "mul": (lambda x, i: i * i, "out_dtype"),
    "ne": (lambda x, i: i**i, ""),
    "neg": (lambda x, i: -i, ""),
    "random_bits": (lambda x, i: jax.random.normal(key()), "bit_width"),
    "random_gamma": (lambda x, i: jax.random.gamma(key(), x), "log_space"),
    "reduce_prod": (lambda x, i: i.prod(), ""),
    "reduce_sum": (lambda x, i: i.sum(), ""),
    "remat2": (lambda x, i: jax.checkpoint(jnp.sin)(x), ""),
    "reshape": (lambda x, i: i.reshape(2, 2), "new_sizes dimensions"),
    "scan": (lambda x, i: lax.map(jnp.sin, x), ""),
    "scatter": (lambda x, i: x.at[i].set(0), "mode dimension_numbers"),
    "scatter-add": (lambda x, i: x.at[i].add(1), "mode dimension_numbers"),
    "select_n": (lambda x, i: x[i], ""),
    "shift_right_logical": (lambda x, i: i**i, ""),
    "square": (lambda x, i: jnp.square(i), ""),
    "stop_gradient": (lambda x, i: lax.stop_gradient(x), ""),
    "sub": (lambda x, i: i - i, ""),
    "while": (lambda x, i: lax.while_loop(lambda x: x[0] > 0, jnp.negative, x), ""),
}


def equations(function):
    return jaxprs.equations(jax.make_jaxpr(function)(np.ones(4, "float32"), np.ones(4, "int32")))


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_has_its_name_and_parameters(name):
    function, parameters = OPERATIONS[name]
    by_name = {eqn.primitive.name: eqn for eqn in equations(function)}
    assert set(parameters.split()) <= set(by_name[name].params)


def test_randint_is_a_jit_with_its_name():
    eqns = equations(lambda x, i: jax.random.randint(key(), (), 0, 3))
    assert "_randint" in [eqn.params.get("name") for eqn in eqns]


def names_in(node):
    """The text in a node of a syntax tree."""
    constants = (each for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {each.value for each in constants if isinstance(each.value, str)}


def test_every_name_that_is_compared_is_tested():
    compared = set()
    for path in Path(_programs.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            expression = isinstance(node, ast.Compare | ast.Call | ast.Subscript)
            about_jax = expression and ast.unparse(node).startswith(("name", "eqn.", "(one."))
            if about_jax or isinstance(node, ast.Set):
                compared |= names_in(node)
    compared |= {*jaxprs.CUSTOM_RULES, *_programs.indices._ON_CONSTANTS}
    parameters = {name for _, names in OPERATIONS.values() for name in names.split()}
    assert compared | parameters == {*OPERATIONS, *parameters, "_randint"}
