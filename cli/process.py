"""Settings for the whole process. Only the command makes them, since a library must leave its host alone."""

import atexit
import gc
import os

# By default, an idle PyTorch thread spins 300,000 times before it sleeps. If another program needs a core,
# that takes the time of the very thread that it waits for.
SPINS_BEFORE_SLEEP = 500
NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # importing PyTorch and exporting make millions, but little garbage


def tune_process() -> None:
    """Call this before PyTorch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS_BEFORE_SLEEP))
    gc.set_threshold(NEW_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would search them all once more on its way out
