"""The ways in which a folder or an archive gives its images their labels and splits."""
