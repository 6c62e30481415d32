"""Compiling takes nearly all of these tests' time, so most of them ask for less of it."""

import jax

OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    OPTIONS["xla_cpu_use_fusion_emitters"] = False


def jit(function):
    """`jax.jit` without the slow back-end optimisations. It cannot be nested."""
    return jax.jit(function, compiler_options=OPTIONS)
