"""Compiled programs: how many are kept, and what they need in order to be right and to end."""

from jaxml._programs.cache import Jitted, jit, nested, platform, transforming

__all__ = ["Jitted", "jit", "nested", "platform", "transforming"]
