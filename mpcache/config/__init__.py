"""The settings of each job, as frozen dataclasses, and the recipes that fill them in. No NumPy or torch."""
