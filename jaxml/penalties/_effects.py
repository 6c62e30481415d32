"""Normal priors over a formula's random effects and smooths."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, Flag, namespace
from jaxml._runtime.trees import frozen, static
from jaxml.penalties._blocks import RepeatedBlock
from jaxml.penalties._penalty import Smooth


class Span(NamedTuple):
    """Terms that are independent draws of some `columns`, one draw after another.

    A random effect's last draw stands for any new level. A smooth's are its bends, and the term
    before them is its straight line, which has no penalty.

    Attributes:
        name: The grouping, or the smooth.
    """

    name: str
    terms: range
    columns: tuple[str, ...]
    smooth: bool

    @property
    def whole(self) -> range:
        """The terms with any straight line."""
        return range(self.terms.start - self.smooth, self.terms.stop)

    @property
    def index(self) -> np.ndarray:  # type: ignore[override]
        """The terms, shape `(draws, columns)`."""
        return np.arange(self.terms.start, self.terms.stop).reshape(-1, len(self.columns))


@frozen
class Effect:
    """A span with its fitted prior.

    Attributes:
        factor: The penalty's matrix is the inverse of `factor @ factor.T`, which is never singular.
        covariance: The variances of one draw, which may be.
        rank: That of the covariance.
        squares: Each term's mean square over the training rows, shaped like the span's `index`.
        line: The mean square of a smooth's line.
        edf: The effective degrees of freedom. A smooth's include its line.
        reference_df: Those of a test, which allow for the bias of smoothing.
    """

    span: Span = static()
    factor: Array
    covariance: Array
    rank: Array
    squares: Array
    line: Array
    edf: Array
    reference_df: Array


@frozen
class Effects(Smooth):
    """The sum of some effects' penalties, in the user's units.

    Attributes:
        dispersion: The variance of the noise, if the family has one to estimate.
        size: How many terms there are in all.
        unit: If `standardized`, what the coefficients have been multiplied by.
    """

    has_log_prior = True
    each: tuple[Effect, ...]
    dispersion: Array | None
    size: int = static()
    unit: Array | None = None

    def standardized(self, unit: Array) -> "Effects":
        return dataclasses.replace(self, unit=unit)

    def value(self, coef: Array) -> Array:
        coef = (coef if self.unit is None else coef / self.unit).T
        parts = ((coef[..., b.index], b) for b in self.blocks())
        return sum((own * block.times(own)).sum(axis=(1, 2)) for own, block in parts) / 2  # type: ignore[return-value]

    def confines(self) -> Flag:
        return covered([effect.span for effect in self.each], self.size, lines=False)

    def blocks(self) -> tuple[RepeatedBlock, ...]:
        inverses = (namespace(self).linalg.inv(effect.factor) for effect in self.each)
        pairs = zip(self.each, inverses, strict=True)
        return tuple(
            RepeatedBlock(e.span.terms, (a.mT @ a)[..., None, :, :], not e.span.smooth)
            for e, a in pairs
        )

    def variances(self) -> dict[str, Any]:
        """The covariance of each grouping's columns, and any variance of the noise."""
        groups = self._by_name(smooth=False).items()
        linalg = jax.scipy.linalg if is_traced(self) else scipy.linalg
        found = {name: linalg.block_diag(*(e.covariance for e in own)) for name, own in groups}
        return found if self.dispersion is None else found | {"residual": self.dispersion[()]}

    def edf(self) -> dict[str, Any]:
        """The effective degrees of freedom of each smooth and each grouping."""
        named = self._by_name(smooth=True) | self._by_name(smooth=False)
        return {name: sum(effect.edf for effect in own) for name, own in named.items()}

    @property
    def random(self) -> list[Span]:
        """The spans that are not smooths."""
        return [effect.span for effect in self.each if not effect.span.smooth]

    def hidden(self, bases: bool) -> np.ndarray:
        """The terms that a table leaves out: new levels', and maybe smooths' `bases`."""
        spans = [effect.span for effect in self.each]
        new = [term for span in self.random for term in span.index[-1]]
        return np.array(
            new + [t for span in spans if span.smooth and bases for t in span.whole], int
        )

    def summary(self) -> list[str]:
        """A line for each effect, and one for the noise."""
        lines = list(map(_described, self.each))
        if self.dispersion is None:
            return lines
        return [*lines, f"residual: sd {self.dispersion**0.5:.6g}"]

    def _by_name(self, smooth: bool) -> dict[str, list[Effect]]:
        own = [effect for effect in self.each if effect.span.smooth == smooth]
        return {e.span.name: [each for each in own if each.span.name == e.span.name] for e in own}


def covered(spans: Any, size: int, lines: bool = True) -> np.ndarray:
    """Which of so many terms are in some span, with or without the smooths' straight `lines`."""
    flags = np.zeros(size, bool)
    for span in spans:
        flags[(span.whole if lines else span.terms).start : span.terms.stop] = True
    return flags


@np.errstate(all="ignore")
def _described(effect: Effect) -> str:
    span, spread = effect.span, np.sqrt(effect.covariance.diagonal())
    if span.smooth:
        return f"{span.name}: edf {effect.edf:.4g}" + " (a straight line)" * (not effect.rank)
    parts = [f"sd of {column} {sd:.6g}" for column, sd in zip(span.columns, spread, strict=True)]
    if len(spread) > 1 and effect.rank:
        correlations = (effect.covariance / np.outer(spread, spread))[
            np.triu_indices(len(spread), 1)
        ]
        parts.append("correlation " + " ".join(f"{each:.3g}" for each in correlations))
    edge = "a variance of 0" if not effect.rank else "a singular covariance"
    return f"{span.name}: {', '.join(parts)}" + f" (the evidence is greatest at {edge})" * bool(
        effect.rank < len(spread)
    )
