"""Measuring a model and its features: intervals, abstention and novelty."""
