"""One file for each command: parse, call one job, print. Nothing here imports torch."""
