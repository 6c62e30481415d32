"""Models that learn with few labels or none."""
