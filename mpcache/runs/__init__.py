"""A trained model on disk: saving it, loading it, and building its modules again."""
