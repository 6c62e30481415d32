"""What scoring must know of a model whose fits each choose among candidates."""

import abc
from typing import Any

from jaxml._core.contracts import Bound
from jaxml._data.rows import Data


class Choosing(Bound):
    """Its candidates may read `y` differently, as those with other numbers of trials do."""

    @abc.abstractmethod
    def targets(self, params: Any, data: Data) -> tuple[list[Any], Any]:
        """The distinct targets, and for each of a batch of fits, the position of its own."""
