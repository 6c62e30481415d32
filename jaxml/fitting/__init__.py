"""Fitting one model, and using it."""

from jaxml.fitting._api import classify, fit, minimize, objective, predict

__all__ = ["classify", "fit", "minimize", "objective", "predict"]
