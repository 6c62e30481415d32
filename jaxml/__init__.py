"""Fit and cross-validate models over every fold and hyperparameter at once."""

import lazy_loader

# This adds to the key of JAX's caches, so it must not first load while a user's function is traced.
from jaxml._runtime import devices as _devices  # noqa: F401

# The public names are those of __init__.pyi. Each loads on first use.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)

# `help` and `import *` would load `plot`, which needs Matplotlib.
__all__ = sorted(
    set(_names) - {"fitting", "inference", "model", "plot", "results", "selection", "status"}
)


def __dir__() -> list[str]:
    return __all__
