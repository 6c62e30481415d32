"""Reads tables and labels as users hold them, for the mathematical functions and models alike."""
