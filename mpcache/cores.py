"""How many CPU cores this process may keep busy."""

import os


def usable_cores() -> int:
    """Count the cores within the process's affinity and its container's quota, and share them among ranks."""
    import joblib  # here, since the decoding processes never need it, and start sooner without

    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
