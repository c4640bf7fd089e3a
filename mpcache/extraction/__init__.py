"""Running a backbone over a dataset, and storing its features in a cache."""
