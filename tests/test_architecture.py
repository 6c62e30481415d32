"""The layers of docs/architecture.md, and what importing the package may do."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxml"

# From the bottom up.
LAYERS = [
    "_input _math _programs",
    "losses likelihoods priors information probability metrics reinforcement",
    "_runtime",
    "_data",
    "_core",
    "families penalties preprocessing constraints",
    "_objective",
    "solvers",
    "models",
    "fitting",
    "selection inference conjugate",
    "extend plot saving sklearn",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported(path):
    """The modules that a file imports, at any depth of its code."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imported(path)) for module, path in FILES.items()}


def level(module):
    return LEVELS[module.split(".")[1]]


def test_every_module_has_a_layer():
    assert {module.split(".")[1] for module in FILES} == set(LEVELS)


def test_imports_point_down_the_layers():
    upward = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others
        if other == "jaxml" or (other in FILES and level(other) > level(module))
    ]
    assert not upward


def test_no_imports_form_a_cycle():
    assert set(FILES) <= set(graphlib.TopologicalSorter(IMPORTS).static_order())


def test_nothing_uses_the_internals_of_jax():
    assert not [module for module, others in IMPORTS.items() for o in others if "jax._src" in o]


def test_every_program_goes_through_the_bounded_cache():
    def jits(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return any(isinstance(n, ast.Attribute) and ast.unparse(n) == "jax.jit" for n in nodes)

    assert not [name for name, path in FILES.items() if "_programs" not in name and jits(path)]


def in_a_new_process(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_only_plot_loads_anything_optional_and_it_says_what_it_needs():
    done = in_a_new_process("""
import sys
import chex, jax, joblib, optax, scipy.special
before = set(sys.modules)
from jaxml import *
import jaxml
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
sys.modules["matplotlib"] = None
import pydoc
assert "cross_validate" in pydoc.render_doc(jaxml)
jaxml.plot
""")
    required = {
        "charset_normalizer",
        "jax",
        "narwhals",
        "numpy",
        "psutil",
        "scipy",
        "threadpoolctl",
    }
    assert {name for name in done.stdout.split() if name[0] != "_"} - required == {"jaxml"}
    assert "ImportError: jaxml.plot needs Matplotlib" in done.stderr
    assert "pydoc" not in done.stderr


def test_the_root_holds_no_private_file():
    assert [path.name for path in PACKAGE.glob("_*.py")] == ["__init__.py"]


def test_only_programs_reads_jaxprs():
    words = {"jaxpr", "make_jaxpr", "eval_jaxpr", "eqns", "invars", "outvars", "primitive"}

    def reads(module):
        nodes = ast.walk(ast.parse(FILES[module].read_text()))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        internals = ("jax.extend.core", "jax.interpreters")
        return words & attributes or any(name.startswith(internals) for name in IMPORTS[module])

    assert not [module for module in FILES if "_programs" not in module and reads(module)]
