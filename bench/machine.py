"""The hardware, the versions, and the peaks that JAX reaches here. Prints them as JSON."""

import json
import os
import platform
import re
import timeit
from importlib.metadata import distributions
from pathlib import Path

import jax
import jax.numpy as jnp

_PACKAGES = re.compile(r"jax.*|libtpu|optax|numpy|scipy|scikit-.*|glum|skglm|cvmatrix|statsmodels")
# The types of a matrix product, and its precision. The default may be TF32 or bfloat16.
_PRODUCTS = {
    "bfloat16": ("bfloat16", "default"),
    "default": ("float32", "default"),
    "float32": ("float32", "highest"),
    "float64": ("float64", "highest"),
}


def _fastest(function, argument):
    function(argument).block_until_ready()
    return min(timeit.repeat(lambda: function(argument).block_until_ready(), number=1, repeat=7))


def _flops(side, dtype, precision):
    with jax.enable_x64(dtype == "float64"):
        # A card draws less power on constant matrices, and so would run faster than it can.
        matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
        square = jax.jit(lambda a: jnp.matmul(a, a, precision=precision))
        return 2 * side**3 / _fastest(square, matrix)


def _processor():
    about = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def described():
    backend, device = jax.default_backend(), jax.devices()[0]
    side, length = (2048, 2**26) if backend == "cpu" else (8192, 2**29)
    products = [name for name in _PRODUCTS if (backend, name) != ("tpu", "float64")]
    versions = {d.name: d.version for d in distributions() if _PACKAGES.fullmatch(d.name)}
    return {
        "backend": backend,
        "device": device.device_kind,
        "devices": jax.device_count(),
        "device_memory": (device.memory_stats() or {}).get("bytes_limit"),
        "runtime": device.client.platform_version,
        "processor": f"{os.cpu_count()} cores, {_processor()}",
        "python": platform.python_version(),
        "versions": dict(sorted(versions.items())),
        "flops": {name: _flops(side, *_PRODUCTS[name]) for name in products},
        "bytes": 4 * length / _fastest(jax.jit(jnp.sum), jnp.ones(length)),
    }


if __name__ == "__main__":
    print(json.dumps(described()))
