"""Fitting heads: feature sources, the loop, metrics and runs."""
