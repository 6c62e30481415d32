"""Fits with random effects and smooths, whose strengths maximise the evidence."""
