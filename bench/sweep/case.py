"""One comparison of the sweep."""

from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    """Two ways to the same numbers, each a function of what `data` gives.

    `target` is the speed-up that jaxml's first call aims for, and `tolerance` how far the results
    may differ, beside the largest of them. `needs` names what to import before the clock starts.
    A case is skipped unless its peer is `installed`.
    """

    data: Callable
    jaxml: Callable
    peer: Callable
    peer_name: str
    target: float | None = None
    tolerance: float = 1e-4
    needs: tuple[str, ...] = ()
    installed: Callable = lambda: True
