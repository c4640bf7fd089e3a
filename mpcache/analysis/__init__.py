"""Looking into data and predictions: the audit, and explanations."""
