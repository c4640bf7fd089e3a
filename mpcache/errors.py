"""The exception that users see, and the checks and wording that its messages share."""

import errno
import importlib
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

MAX_SEED = 2**63 - 1
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class MpcacheError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the remedy."""


class DivergedError(MpcacheError):
    """The training diverged, and would do so again if it were repeated."""


def import_extra(module: str, extra: str, purpose: str, error: type[MpcacheError] = MpcacheError) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        remedy = f"run `pip install '.[{extra}]'` in mpcache's folder"
        raise error(f"{purpose} needs an extra: {remedy}.") from None


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def shortlist(names: Collection[object], limit: int = 5) -> str:
    """The first few names and a count of the rest, so that a message stays short."""
    shown = ", ".join(str(name) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise MpcacheError(f"Unknown {what} {value!r}. Choose from: {', '.join(allowed)}.")


def require_at_least(minimum: int, **options: float | None) -> None:
    """Refuse any option below the minimum. None means that the option was not given."""
    for name, value in options.items():
        if value is not None and not value >= minimum:
            raise MpcacheError(f"{flag(name)} must be at least {minimum}, not {value}.")


def require_between(lowest: int, highest: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and not lowest <= value <= highest:
            raise MpcacheError(f"{flag(name)} must be from {lowest} to {highest:,}, not {value}.")


def require_known_options(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        takes = f"takes {', '.join(map(flag, known))}" if known else "has no options"
        raise MpcacheError(f"{flag(unknown[0])} is not an option of {owner}, which {takes}.")


def require_seed(seed: int | None) -> None:
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise MpcacheError(f"--seed must be at least 0 and below 2**63, not {seed}.")


def is_out_of_memory(error: Exception) -> bool:
    """Recognise an out-of-memory error. On the CPU and MPS, PyTorch raises a plain RuntimeError."""
    text = str(error)
    return isinstance(error, MemoryError) or "can't allocate memory" in text or "out of memory" in text
