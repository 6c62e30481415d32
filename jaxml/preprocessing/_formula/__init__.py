"""Formulas. formulaic parses them, supplies their functions, and codes their factors as terms."""
