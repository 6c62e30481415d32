"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

from jaxml._core.fit import Fit, require_single
from jaxml._input.checks import is_traced
from jaxml.inference import Laplace
from jaxml.saving import _container
from jaxml.saving._fits import read_fit, write_fit
from jaxml.saving._reports import read_conformal, read_laplace, write_conformal, write_laplace
from jaxml.saving._results import read_result, write_result
from jaxml.saving._values import Reader, UnlikeError, Writer
from jaxml.selection import Conformal, CrossValidation

_KINDS: dict[str, tuple[type, Any, Any]] = {
    "fit": (Fit, write_fit, read_fit),
    "cross_validation": (CrossValidation, write_result, read_result),
    "laplace": (Laplace, write_laplace, read_laplace),
    "conformal": (Conformal, write_conformal, read_conformal),
}


def save(result: Fit | CrossValidation | Laplace | Conformal, path: str | os.PathLike[str]) -> None:
    """Writes a result to one file, which holds no code.

    An earlier file of that name stays whole until the new one is complete.

    Args:
        result: A `Fit`, `CrossValidation`, `Laplace` or `Conformal`. Your own functions and
            formulas are left out, and `jm.load` then takes them from `like`. A scikit-learn
            transformer is refused.
        path: Where to write it.

    Examples:
        >>> import jaxml as jm, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(jm.fit(jm.models.linear(), [0, 1, 2], [1, 3, 5]), f"{folder}/line.jaxml")
        ...     jm.predict(load(f"{folder}/line.jaxml"), [10]).round(6)
        array([21.])
    """
    require_single("result", result)
    if not (names := [name for name, (kind, *_) in _KINDS.items() if isinstance(result, kind)]):
        raise ValueError(
            "result must be one Fit or a CrossValidation, a Laplace or a Conformal, but it is a "
            f"{type(result).__name__}. The path comes second."
        )
    if is_traced(result):
        raise ValueError("result is traced. Save it outside jit, grad and vmap.")
    out = Writer()
    description = {names[0]: _KINDS[names[0]][1](result, out)}
    _container.write(Path(path), description | {"shared": out.shared}, out.arrays)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads what `jm.save` wrote, with NumPy arrays. Nothing in the file is ever run.

    Args:
        path: The file.
        like: If the model had functions or a formula of yours, that model again. For a
            cross-validation over a grid, or a tuned fit, also the function that makes the model.

    Raises:
        ValueError: If the file is damaged or of a later version, or `like` does not match it.
    """
    name = os.fspath(path)
    description, arrays = _container.read(Path(name))
    try:
        source = Reader(arrays, description["shared"])
        kind = next((kind for kind in _KINDS if kind in description), "fit")
        return _KINDS[kind][2](description[kind], source, like)
    except UnlikeError as error:
        raise ValueError(f"{name} {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        suspect = "its description" if like is None else "like, or its description,"
        raise ValueError(f"{name} cannot be loaded, as {suspect} is wrong: {error!r}") from error
