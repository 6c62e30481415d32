import gc

import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Optimises only where the tests are about rounding, and traces without interruption."""
    settings = {
        "jax_disable_most_optimizations": request.path.name != "test_extremes.py",
        "jax_traceback_in_locations_limit": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    gc.disable()
    yield
    gc.enable()
    for name, value in before.items():
        jax.config.update(name, value)
