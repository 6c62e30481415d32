"""The array namespace, and special functions."""
