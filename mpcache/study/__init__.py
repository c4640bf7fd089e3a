"""Training many candidates and choosing among them. Start at study.py."""
