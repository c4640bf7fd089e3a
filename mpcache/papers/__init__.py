"""All that serves only the protocol of a paper: its datasets, its metrics and its recipes."""
