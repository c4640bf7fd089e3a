"""How many CPU cores this process may keep busy."""

import os

import joblib


def usable_cores() -> int:
    """Count the cores within the process's affinity and its container's quota, and share them among ranks."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
