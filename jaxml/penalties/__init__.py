"""The penalties of linear models."""

from jaxml.penalties._penalty import Penalty

__all__ = ["Penalty"]
