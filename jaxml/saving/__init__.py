"""Saves fits and cross-validations as data, and loads them. `docs/format.md` has the format."""

from jaxml.saving._api import load, save

__all__ = ["load", "save"]
