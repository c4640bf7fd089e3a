"""Training models. Start at trainer.py."""
