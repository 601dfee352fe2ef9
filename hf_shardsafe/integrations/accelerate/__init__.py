"""Accelerate: the loaders that it prepares, and `gather_for_metrics`."""
