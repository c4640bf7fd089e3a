"""Training runs and saving them with their reports: one run, a series, or a comparison."""
