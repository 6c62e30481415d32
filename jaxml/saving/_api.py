"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

from jaxml._core.fit import Fit, require_single
from jaxml._input.checks import is_traced
from jaxml.saving import _container
from jaxml.saving._fits import read_fit, write_fit
from jaxml.saving._results import read_result, write_result
from jaxml.saving._values import Reader, UnlikeError, Writer
from jaxml.selection import CrossValidation


def save(result: Fit | CrossValidation, path: str | os.PathLike[str]) -> None:
    """Writes a fit or a cross-validation to one file, which holds no code.

    An earlier file of that name stays whole until the new one is complete.

    Args:
        result: A `Fit` or a `CrossValidation`. Your own functions and formulas are left out, and
            `jm.load` then takes them from `like`. A scikit-learn transformer is refused.
        path: Where to write it.

    Examples:
        >>> import jaxml as jm, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(jm.fit(jm.models.linear(), [0, 1, 2], [1, 3, 5]), f"{folder}/line.jaxml")
        ...     jm.predict(load(f"{folder}/line.jaxml"), [10]).round(6)
        array([21.])
    """
    require_single("result", result)
    if not isinstance(result, Fit | CrossValidation):
        raise ValueError(
            f"result must be one Fit or a CrossValidation, but it is a {type(result).__name__}. "
            "The path comes second."
        )
    if is_traced(result):
        raise ValueError("result is traced. Save it outside jit, grad and vmap.")
    out = Writer()
    if isinstance(result, Fit):
        description = {"fit": write_fit(result, out)}
    else:
        description = {"cross_validation": write_result(result, out)}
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
        if "fit" in description:
            return read_fit(description["fit"], source, like)
        return read_result(description["cross_validation"], source, like)
    except UnlikeError as error:
        raise ValueError(f"{name} {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        suspect = "its description" if like is None else "like, or its description,"
        raise ValueError(f"{name} cannot be loaded, as {suspect} is wrong: {error!r}") from error
