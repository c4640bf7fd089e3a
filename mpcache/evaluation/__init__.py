"""Figures about a model's outputs: intervals, calibration, retrieval and distribution shift."""
