"""Settings for the whole process. Only the command makes them, since a library must leave its host alone."""

import atexit
import gc
import os

import psutil

# By default, an idle PyTorch thread spins 300,000 times before it sleeps. If another program needs a core,
# that takes the time of the very thread that it waits for. But waking up costs time too.
SPINS_ON_IDLE_MACHINE, SPINS_ON_BUSY_MACHINE = 10_000, 500
SECONDS_TO_WATCH, BUSY_PERCENT_OF_A_CORE = 0.05, 50
NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # importing PyTorch and exporting make millions, but little garbage


def tune_process() -> None:
    """Call this before PyTorch is imported."""
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        is_busy = sum(psutil.cpu_percent(SECONDS_TO_WATCH, percpu=True)) >= BUSY_PERCENT_OF_A_CORE
        os.environ["GOMP_SPINCOUNT"] = str(SPINS_ON_BUSY_MACHINE if is_busy else SPINS_ON_IDLE_MACHINE)
    gc.set_threshold(NEW_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would search them all once more on its way out
