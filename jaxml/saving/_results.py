"""A cross-validation with the fits that it kept."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxml._runtime.trees import host
from jaxml.saving._fits import read_fit, write_fit
from jaxml.saving._scores import read_scores, write_scores
from jaxml.saving._values import Reader, Writer
from jaxml.selection._fits import Fits, Listed
from jaxml.selection._result import CrossValidation


def write_result(result: CrossValidation, out: Writer) -> dict[str, Any]:
    """Its description."""
    result = host(result)
    fits: Any = result.fits
    if fits is not None:
        fits = [write_fit(fits[index], out) for index in np.ndindex(fits.shape)]
    return write_scores(result, out) | {"fits": fits}


def read_result(node: Any, source: Reader, like: Any) -> CrossValidation:
    """Undoes `write_result`."""
    result = read_scores(node, source)
    if node["fits"] is None:
        return result
    shape, candidates = result.by_seed["loss"].shape[-2:], result.axes.candidates()
    if len(node["fits"]) != len(candidates) * (each := math.prod(shape)):
        raise ValueError("The fits are for another grid, or other folds.")
    fits = tuple(
        read_fit(fit, source, like, candidates[j // each]) for j, fit in enumerate(node["fits"])
    )
    kept = Fits((Listed(fits, shape),), result.axes.shape, fits[0].columns, fits[0].has_offset)
    return dataclasses.replace(result, fits=kept)
