"""Markov chains, draw by draw."""

import numpy as np
from matplotlib.axes import Axes

from jaxml._input.checks import one_of
from jaxml._runtime.trees import host
from jaxml.inference import Draws
from jaxml.plot._canvas import canvas, finish, palette
from jaxml.plot._text import short


def trace(draws: Draws, term: str | None = None, *, ax: Axes | None = None) -> Axes:
    """One parameter's value along each chain. Chains that have mixed cannot be told apart.

    Args:
        draws: The result of `jm.sample`.
        term: A name in its table. By default, the one with the smallest effective size.
        ax: Where to draw. By default, a new figure.
    """
    if not isinstance(draws, Draws):
        raise ValueError(f"draws must come from jm.sample, but it is a {type(draws).__name__}.")
    (names, order), chains = draws._layout(), host(draws.chains)
    if term is None:
        term = names[np.argmin(np.nan_to_num(chains.ess[order], nan=np.inf))]
    one_of("term", term, tuple(names))
    place, ax = order[names.index(term)], canvas(ax)
    values = draws._numbers[place]
    for number, (chain, colour) in enumerate(zip(values, palette(len(values)), strict=True)):
        ax.plot(chain, color=colour, lw=0.6, alpha=0.7, label=f"chain {number}")
    ax.margins(x=0)
    quality = f"R-hat {chains.rhat[place]:.3f}, effective size {chains.ess[place]:.0f}"
    return finish(ax, f"draw\n({quality})", short(term), beside=True)
