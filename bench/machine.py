"""The hardware, the versions, and the peaks that JAX reaches here. Prints them as JSON."""

import json
import os
import platform
import timeit
from importlib.metadata import version
from importlib.util import find_spec

import jax
import jax.numpy as jnp


def _fastest(function, argument):
    function(argument).block_until_ready()
    return min(timeit.repeat(lambda: function(argument).block_until_ready(), number=1, repeat=7))


if __name__ == "__main__":
    backend = jax.default_backend()
    side, length = (2048, 2**26) if backend == "cpu" else (8192, 2**29)
    matmul = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    packages = ["jaxml-learn", "jax", *(["scikit-learn"] if find_spec("sklearn") else [])]
    description = {
        "backend": backend,
        "device": jax.devices()[0].device_kind,
        "processor": f"{os.cpu_count()} cores, {platform.processor() or platform.machine()}",
        "python": platform.python_version(),
        "versions": {name: version(name) for name in packages},
        "flops": 2 * side**3 / _fastest(matmul, jnp.ones((side, side))),
        "bytes": 4 * length / _fastest(jax.jit(jnp.sum), jnp.ones(length)),
    }
    print(json.dumps(description))
